"""A comparison: B's time over A's, and the layers that explain it."""

from functools import partial
from typing import ClassVar

import pandas as pd
from matplotlib.figure import Figure

from onnxprof.bench.metrics import playback
from onnxprof.bench.number_format import (
    agreement_text,
    by_rounds,
    cosine_text,
    error_text,
    factor,
    interval,
    number,
)
from onnxprof.bench.statistics import verdict
from onnxprof.profiler.comparison import (
    changes_table,
    comparison_table,
    pair_changes,
    pair_ratios,
    real_changes,
    speed_check,
)
from onnxprof.profiler.quality_summary import quality_lines, quality_warnings
from onnxprof.profiler.tables import Tables
from onnxprof.report.case_tables import error_legend, generation_tables
from onnxprof.report.charts import decisions, tokens
from onnxprof.report.charts.canvas import Chart
from onnxprof.report.deployment import load_tables
from onnxprof.report.plots import Plots
from onnxprof.report.result import Profile
from onnxprof.report.summary import Summary, Table
from onnxprof.report.view import Frames, View
from onnxprof.results.recording import CompareRecording
from onnxprof.results.sweeps import varying
from onnxprof.text import counted, some

MOST_CHANGES = 6
MOST_PAIRS = 4
_VERDICTS = {
    "faster": "B is faster",
    "slower": "B is slower",
    "same": "A and B are the same, to within 2%",
    "inconclusive": "No difference is established",
}


class ComparisonView(View[CompareRecording]):
    frames: ClassVar[Frames] = View.frames | {
        "comparison": comparison_table,
        "changes": changes_table,
    }
    file_names = playback.FILE_NAMES

    def describe(self, summary: Summary) -> None:
        summary.title, pairs = _title(self.tables), comparison_table(self.tables)
        ratios = pair_ratios(self.tables)
        for index, estimate in enumerate(ratios[:MOST_PAIRS]):
            where = f"{pairs['pair'][index]}: " if len(pairs) > 1 else ""
            sides = zip("AB", self.recording.pairs[index], strict=True)
            if over := [side for side, i in sides if self.tables.measurements[i].overload]:
                summary.headlines.append(f"{where}{' and '.join(over)} cannot hold this rate.")
            elif not estimate and set(self.recording.pairs[index]) <= self.tables.measured.keys():
                summary.headlines.append(
                    f"{where}Which is faster cannot be told: too few calls were undisturbed. "
                    "Close other programs, or raise --budget."
                )
            elif estimate:
                changes, outcome = pair_changes(self.tables, index), verdict(estimate)
                beyond_noise = real_changes(changes)
                text = f"{where}{_VERDICTS[outcome]}: B takes {factor(estimate)} A's time."
                summary.headlines.append(text + _cause(changes, outcome))
                summary.details += [
                    _changes(beyond_noise, level, where) for level in beyond_noise["level"].unique()
                ]
        second = self.tables.cases.iloc[[b for _, b in self.recording.pairs]]
        second = (
            second if self.recording.paired else second.assign(cosine=None, top1_agreement=None)
        )
        columns = {
            "<case": pairs["pair"],
            "A ms": map(number, pairs["a_ms"]),
            "B ms": map(number, pairs["b_ms"]),
            "B's time / A's": map(number, pairs["ratio"]),
            "95% interval": map(interval, ratios),
            "outputs differ by": map(error_text, pairs["output_error"], pairs["error_samples"]),
            "cosine": map(cosine_text, second["cosine"]),
            "top-1": map(agreement_text, second["top1_agreement"]),
            "<verdict": pairs["verdict"],
        }
        summary.overview.append(
            Table.of(
                "Latency",
                columns,
                max(map(by_rounds, pairs["ratio"], pairs["a_ms"], pairs["b_ms"])),
                legend=error_legend(self.tables),
            )
        )
        summary.glance = summary.details[:2]
        if len(pairs) > MOST_PAIRS:
            summary.headlines.append(
                f"The table has {counted(len(pairs) - MOST_PAIRS, 'more pair')}."
            )
        summary.headlines += filter(None, [speed_check(self.tables)[1]])
        summary.headlines[:0] = quality_warnings(self.tables)[:MOST_PAIRS]
        summary.headlines += quality_lines(self.tables)[:MOST_PAIRS]
        summary.overview += load_tables(self.tables, self.tables.measured)
        summary.overview += generation_tables(self.tables, self.tables.measured)

    def report_tables(self) -> list[Table]:
        return [
            _changes(each, "layer", f"All layers, {each['pair'][0]}: ")
            for each in map(partial(pair_changes, self.tables), range(len(self.recording.pairs)))
            if len(each)
        ]

    def charts(self) -> list[Chart]:
        tables = self.tables
        charts = [decisions.ratios(tables)] if any(pair_ratios(tables)) else []
        if generating := tokens.generating(tables):
            charts.append(tokens.steps(tables, generating))
        levels = dict.fromkeys(real_changes(changes_table(tables))["level"])
        return charts + [decisions.changes(tables, level) for level in levels]


class ComparisonPlots(Plots):
    def changes(self) -> Figure:
        """The layers that changed most."""
        self._index(None, range(len(changes_table(self._tables))), "kernel times")
        return decisions.changes(self._tables)


class Comparison(Profile):
    _plots = ComparisonPlots

    @property
    def comparison(self) -> pd.DataFrame:
        """B's time over A's, with its interval and a verdict."""
        return comparison_table(self._tables)

    @property
    def changes(self) -> pd.DataFrame:
        """The change in each operator family and each layer."""
        return changes_table(self._tables)


VIEW, RESULT = ComparisonView, Comparison


def _title(tables: Tables[CompareRecording]) -> str:
    recording = tables.recording
    cases = [tables.measurements[index].case for index in recording.pairs[0]]
    shown = varying(cases) - {"variant"}
    settings = recording.settings
    keyed = settings.provider_option | settings.session_option | settings.env
    names = []
    for position, (side, case) in enumerate(zip("ab", cases, strict=True)):
        words = [word for name, word in case.words().items() if name in shown | {"model"}]
        words[0] = some(tables.measurements[pair[position]].case.model for pair in recording.pairs)
        words += [
            f"{k[2:]}={text}" for k, text in keyed.items() if k.lower().startswith(f"{side}:")
        ]
        words += [settings.python[position]] if len(settings.python) == 2 else []
        names.append(f"{side.upper()}: {', '.join(words)}")
    return " against ".join(names)


def _cause(changes: pd.DataFrame, verdict: str) -> str:
    if changes.empty or verdict not in ("faster", "slower"):
        return ""
    real = real_changes(changes).sort_values("change_ms", ascending=verdict == "faster")
    real = real[(real["change_ms"] < 0) == (verdict == "faster")]
    parts = []
    for kind in real[real["level"] == "family"][:1].to_dict("records"):
        a, b = kind["a_op_types"], kind["b_op_types"]
        became = f", which runs as {b[0]} in B" if a and b and a[0] != b[0] else ""
        parts.append(f"in {kind['name']}{became} ({_signed(kind['change_ms'])} ms)")
    for layer in real[real["level"] == "layer"][:1].to_dict("records"):
        parts.append(f"among layers, {layer['name']} ({_signed(layer['change_ms'])} ms)")
    if not parts:
        return " No layer's change exceeds its noise."
    lead = "The largest change beyond the noise is" + "," * (not parts[0].startswith("in "))
    return f" {lead} {'; '.join(parts)}."


def _signed(value: float) -> str:
    return ("+" if value > 0 else "") + number(value)


def _changes(changes: pd.DataFrame, level: str, where: str) -> Table:
    rows = [
        [
            row["name"],
            *(number(row[f"{side}_ms"]) if row[f"{side}_op_types"] else "" for side in "ab"),
            _signed(row["change_ms"]),
            number(row["noise_ms"], 2),
            " → ".join(dict.fromkeys(some(row[f"{side}_op_types"], 2) or "none" for side in "ab")),
        ]
        for row in changes[changes["level"] == level].to_dict("records")
    ]
    name = "operator family" if level == "family" else "layer"
    return Table(
        f"{where}Change by {name}",
        [f"<{name}", "A ms", "B ms", "change", "noise", "<kernels"],
        rows,
        legend="A change is only established if it exceeds its noise.",
        most=MOST_CHANGES,
        members=list(changes[changes["level"] == level]["members"]),
    )
