"""The view of a comparison: B's time over A's, and the layers that explain the difference."""

from collections.abc import Iterator
from functools import cached_property
from typing import ClassVar

import pandas as pd
from matplotlib.figure import Figure

from onnxprof.bench import number_format
from onnxprof.bench.metrics import playback
from onnxprof.bench.number_format import by_rounds, interval, number, signed
from onnxprof.bench.statistics import Estimate, Verdict, verdict
from onnxprof.profiler import comparison
from onnxprof.profiler.comparison import changes_table, comparison_table, pair_changes, real_changes
from onnxprof.profiler.quality_summary import other_model_notes, quality_lines, quality_warnings
from onnxprof.profiler.tables import Tables
from onnxprof.report.case_tables import (
    LATENCY_TERMS,
    error_legend,
    generation_table,
    random_inputs_note,
)
from onnxprof.report.charts import comparison as comparison_charts
from onnxprof.report.charts import sweep
from onnxprof.report.charts.canvas import Chart
from onnxprof.report.charts.comparison import LEVEL_NAMES
from onnxprof.report.deployment import load_table
from onnxprof.report.plots import Plots, on_axes, required
from onnxprof.report.result import Profile
from onnxprof.report.speeds import UNKNOWN, speed_sentence
from onnxprof.report.summary import Step, Summary, Table, Tone
from onnxprof.report.view import Frames, View
from onnxprof.results.recording import CompareRecording
from onnxprof.results.sweeps import varying
from onnxprof.text import counted, some

MAX_CHANGES = 6
MAX_PAIRS = 4
_TONES = {"faster": Tone.GOOD, "slower": Tone.BAD}


class ComparisonView(View[CompareRecording]):
    frames: ClassVar[Frames] = View.frames | {
        "comparison": comparison_table,
        "changes": changes_table,
    }
    file_names = playback.FILE_NAMES

    def summarize(self) -> Summary:
        tables, summary = self.tables, self.start_summary()
        summary.title, pairs = _title(tables), comparison_table(tables)
        summary.failures = quality_warnings(tables)[:MAX_PAIRS]
        for index, estimate in enumerate(comparison.pair_ratios(tables)[:MAX_PAIRS]):
            where = f"{pairs['pair'][index]}: " if len(pairs) > 1 else ""
            summary.answer += [where + text for text in self._speed(index, estimate)]
            if estimate:
                changes = self._changes[index]
                summary.evidence += [where + text for text in _cause(changes, verdict(estimate))]
                real = real_changes(changes)
                summary.details += [_change_table(real, x, where) for x in real["level"].unique()]
        if (more := len(pairs) - MAX_PAIRS) > 0:
            summary.answer.append(f"The table has {counted(more, 'more pair')}.")
        outcome, text = comparison.speed_check(tables)
        is_tripped = outcome is comparison.SpeedCheck.TRIPPED
        (summary.failures if is_tripped else summary.evidence).extend(filter(None, [text]))
        summary.evidence.append(max(map(by_rounds, pairs["ratio"], pairs["a_ms"], pairs["b_ms"])))
        summary.evidence += other_model_notes(tables)[:MAX_PAIRS]
        summary.evidence += quality_lines(tables)[:MAX_PAIRS]
        verdicts = set(pairs["verdict"])
        if len(verdicts) == 1 and not (summary.failures and "faster" in verdicts):
            summary.tone = _TONES.get(min(verdicts), Tone.NEUTRAL)
        summary.steps = list(self._steps(verdicts, has_failed=bool(summary.failures)))
        summary.overview = [_ratio_table(tables), load_table(tables)]
        summary.overview.append(generation_table(tables, tables.measured))
        summary.glance = summary.details[:2]
        return summary

    def _speed(self, index: int, estimate: Estimate | None) -> Iterator[str]:
        """Yield the sentence on how B's speed compares with A's, if both sides ran."""
        tables, pair = self.tables, self.recording.pairs[index]
        sides = zip("AB", pair, strict=True)
        if over := [side for side, case in sides if tables.measurements[case].overload]:
            yield f"{' and '.join(over)} cannot keep up with this request rate."
        elif estimate:
            yield speed_sentence(tables, ("A", "B"), pair, estimate)
        elif set(pair) <= tables.measured.keys():
            yield f"{UNKNOWN}: other programs disturbed too many of the calls."

    def _steps(self, verdicts: set[str], has_failed: bool) -> Iterator[Step]:
        tables, recording = self.tables, self.recording
        if not {index for pair in recording.pairs for index in pair} <= tables.measured.keys():
            return
        b_sides = [tables.measurements[b] for _, b in recording.pairs]
        is_random = any(m.output_error and not m.error_samples for m in b_sides)
        if has_failed:
            retry = " To check it on real data, compare again with --inputs."
            yield Step("Do not replace A with B, since B failed a check." + retry * is_random)
        elif "inconclusive" in verdicts:
            how = "with a larger --budget" if recording.paired else "on the two model files"
            yield Step(f"For a clear answer, close other programs and compare again {how}.")
        elif other_model_notes(tables):
            yield Step(
                "Their outputs differ, so compare their accuracy with --inputs and --labels."
            )
        elif verdicts == {"faster"}:
            if is_random or any(m.output_error is None for m in b_sides):
                yield Step("Before you use B, check its outputs on your own data with --inputs.")
            elif recording.paired:
                yield Step("Use B, if the difference in its outputs is acceptable to you.")
        elif verdicts == {"slower"}:
            yield Step("For speed, keep A.")
        if any(len(real_changes(rows)) for rows in self._changes):
            yield Step("To see where the time changed, open the report's Graph tab.")

    @cached_property
    def _changes(self) -> list[pd.DataFrame]:
        return [pair_changes(self.tables, index) for index in range(len(self.recording.pairs))]

    def layer_tables(self) -> list[Table]:
        known, several = [rows for rows in self._changes if len(rows)], len(self._changes) > 1
        return [
            _change_table(rows, level, f"{rows['pair'][0]}: " * several)
            for rows in known
            for level in LEVEL_NAMES
        ]

    def charts(self) -> Iterator[Chart | None]:
        yield comparison_charts.latencies(self.tables)
        yield sweep.token_steps(self.tables, self.tables.measured)
        levels = (level for rows in self._changes for level in real_changes(rows)["level"])
        for level in dict.fromkeys(levels):
            yield comparison_charts.changes(self.tables, level)


class ComparisonPlots(Plots):
    @on_axes
    def changes(self) -> Figure:
        """Plot the layers whose time changed most from A to B."""
        return required(comparison_charts.changes(self._tables), "kernel times")


class Comparison(Profile):
    _plots = ComparisonPlots

    @property
    def comparison(self) -> pd.DataFrame:
        """A table of B's time over A's, with its confidence interval and a verdict."""
        return comparison_table(self._tables)

    @property
    def changes(self) -> pd.DataFrame:
        """A table of the change in time of each operator family and each layer."""
        return changes_table(self._tables)


VIEW, RESULT = ComparisonView, Comparison


def _ratio_table(tables: Tables[CompareRecording]) -> Table:
    pairs, b_cases = comparison_table(tables), [b for _, b in tables.recording.pairs]
    second = tables.cases.iloc[b_cases]
    if not tables.recording.paired:
        second = second.assign(cosine=None, top1_agreement=None)
    speeds = [
        (ratio.inverse(), "{}× as fast")
        if ratio and ratio.value < 1
        else (ratio, "takes {}× as long")
        for ratio in comparison.pair_ratios(tables)
    ]
    columns = {
        "<configuration": pairs["pair"],
        "A ms": map(number, pairs["a_ms"]),
        "B ms": map(number, pairs["b_ms"]),
        "<B's speed": (text.format(number(x.value)) if x else "" for x, text in speeds),
        "95% interval": (interval(estimate) for estimate, _ in speeds),
        "output error": map(number_format.small, pairs["output_error"]),
        "cosine": map(number_format.cosine_text, second["cosine"]),
        "same top-1": map(number_format.agreement_text, second["top1_agreement"]),
        "<B is": pairs["verdict"],
    }
    note = random_inputs_note(tables, b_cases if tables.recording.paired else ())
    terms = LATENCY_TERMS | {"output error": error_legend(tables)}
    terms["cosine"] = "Cosine is the cosine similarity of A's and B's outputs."
    tones = [_TONES.get(verdict, Tone.NEUTRAL) for verdict in pairs["verdict"]]
    return Table.of("Latency", columns, note, terms=terms, tones=tones)


def _title(tables: Tables[CompareRecording]) -> str:
    recording = tables.recording
    cases = [tables.measurements[index].case for index in recording.pairs[0]]
    shown = varying(cases) - {"variant"}
    settings = recording.settings
    keyed = settings.provider_option | settings.session_option | settings.env
    names = []
    for position, (side, case) in enumerate(zip("ab", cases, strict=True)):
        words = [word for name, word in case.shown_words().items() if name in shown | {"model"}]
        words[0] = some(tables.measurements[pair[position]].case.model for pair in recording.pairs)
        words += [f"{key[2:]}={keyed[key]}" for key in keyed if key[:2].lower() == f"{side}:"]
        words += [settings.python[position]] if len(settings.python) == 2 else []
        names.append(f"{side.upper()}: {', '.join(words)}")
    return " versus ".join(names)


def _cause(changes: pd.DataFrame, verdict: Verdict) -> Iterator[str]:
    """Name the operator type and the layer that most explain why B is faster or slower than A."""
    if changes.empty or verdict not in ("faster", "slower"):
        return
    real = real_changes(changes).sort_values("change_ms", ascending=verdict == "faster")
    real = real[(real["change_ms"] < 0) == (verdict == "faster")]
    verb, parts = "saves" if verdict == "faster" else "adds", []
    for kind in real[real["level"] == "family"][:1].to_dict("records"):
        a, b = kind["a_op_types"], kind["b_op_types"]
        became = f", which it runs as {b[0]}" if a and b and a[0] != b[0] else ""
        ms = signed(kind["change_ms"])
        parts.append(f"B {verb} the most time in {kind['name']} ({ms} ms){became}.")
    for layer in real[real["level"] == "layer"][:1].to_dict("records"):
        ms = signed(layer["change_ms"])
        parts.append(f"Among single layers, it {verb} the most in {layer['name']} ({ms} ms).")
    yield " ".join(parts) or "No single layer's change exceeds the noise."


def _change_table(changes: pd.DataFrame, level: str, where: str) -> Table:
    rows, name = changes[changes["level"] == level], LEVEL_NAMES[level]
    types = zip(rows["a_op_types"], rows["b_op_types"], strict=True)
    is_real = rows.index.isin(real_changes(rows).index)
    verdicts = [
        "within noise" if not real else "slower" if ms > 0 else "faster"
        for real, ms in zip(is_real, rows["change_ms"], strict=True)
    ]
    columns = {
        f"<{name}": rows["name"],
        **{
            f"{side} ms": map(number, rows[f"{key}_ms"].where(rows[f"{key}_op_types"].map(bool)))
            for side, key in ("Aa", "Bb")
        },
        "change ms": map(signed, rows["change_ms"]),
        "<B is": verdicts,
        "<runs as": (_kernel_change(some(a, 2), some(b, 2)) for a, b in types),
    }
    return Table.of(
        f"{where}Change by {name}",
        columns,
        per_case=True,
        most=MAX_CHANGES,
        members=list(rows["members"]) if level == "layer" else (),
        tones=[_TONES.get(text, Tone.NEUTRAL) for text in verdicts],
    )


def _kernel_change(a: str, b: str) -> str:
    if a and b:
        return a if a == b else f"{a} → {b}"
    return f"{a}, only in A" if a else f"{b}, only in B"
