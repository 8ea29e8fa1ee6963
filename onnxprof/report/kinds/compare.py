"""The view of a comparison: B's time over A's, and the layers that explain the difference."""

from collections.abc import Iterator
from typing import ClassVar

import pandas as pd
from matplotlib.figure import Figure

from onnxprof.bench import number_format
from onnxprof.bench.metrics import playback
from onnxprof.bench.number_format import by_rounds, error_text, factor, interval, number
from onnxprof.bench.statistics import Verdict, verdict
from onnxprof.profiler import comparison
from onnxprof.profiler.comparison import changes_table, comparison_table, pair_changes, real_changes
from onnxprof.profiler.quality_summary import quality_lines, quality_warnings
from onnxprof.profiler.tables import Tables
from onnxprof.report.case_tables import error_legend, generation_table
from onnxprof.report.charts import comparison as comparison_charts
from onnxprof.report.charts import sweep
from onnxprof.report.charts.canvas import Chart
from onnxprof.report.deployment import load_table
from onnxprof.report.plots import Plots, on_axes, required
from onnxprof.report.result import Profile
from onnxprof.report.summary import Summary, Table
from onnxprof.report.view import Frames, View
from onnxprof.results.recording import CompareRecording
from onnxprof.results.sweeps import varying
from onnxprof.text import counted, some

MOST_CHANGES = 6
MOST_PAIRS = 4
_LEVEL_NAMES = {"family": "operator family", "layer": "layer"}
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

    def summarize(self) -> Summary:
        tables, summary = self.tables, self.start_summary()
        summary.title, names = _title(tables), comparison_table(tables)["pair"]
        summary.failures = quality_warnings(tables)[:MOST_PAIRS]
        for index, estimate in enumerate(comparison.pair_ratios(tables)[:MOST_PAIRS]):
            where = f"{names[index]}: " if len(names) > 1 else ""
            sides = zip("AB", self.recording.pairs[index], strict=True)
            if over := [side for side, i in sides if tables.measurements[i].overload]:
                summary.answer.append(f"{where}{' and '.join(over)} cannot hold this rate.")
            elif estimate:
                changes, outcome = pair_changes(tables, index), verdict(estimate)
                text = f"{where}{_VERDICTS[outcome]}: B takes {factor(estimate)} A's time."
                summary.answer.append(text + _cause(changes, outcome))
                real = real_changes(changes)
                for level in real["level"].unique():
                    summary.details.append(_changes(real, level, where))
            elif set(self.recording.pairs[index]) <= tables.measured.keys():
                summary.answer.append(
                    f"{where}Which is faster cannot be told: too few calls were undisturbed. "
                    "Close other programs, or raise --budget."
                )
        if (more := len(names) - MOST_PAIRS) > 0:
            summary.answer.append(f"The table has {counted(more, 'more pair')}.")
        summary.answer += filter(None, [comparison.speed_check(tables)[1]])
        summary.evidence += quality_lines(tables)[:MOST_PAIRS]
        summary.overview = [_ratio_table(tables), load_table(tables)]
        summary.overview.append(generation_table(tables, tables.measured))
        summary.glance = summary.details[:2]
        return summary

    def report_tables(self) -> list[Table]:
        pairs = (pair_changes(self.tables, index) for index in range(len(self.recording.pairs)))
        known = [rows for rows in pairs if len(rows)]
        return [_changes(rows, "layer", f"All layers, {rows['pair'][0]}: ") for rows in known]

    def charts(self) -> Iterator[Chart | None]:
        yield comparison_charts.ratios(self.tables)
        yield sweep.token_steps(self.tables, self.tables.measured)
        for level in real_changes(changes_table(self.tables))["level"].unique():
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
    columns = {
        "<case": pairs["pair"],
        "A ms": map(number, pairs["a_ms"]),
        "B ms": map(number, pairs["b_ms"]),
        "B's time / A's": map(number, pairs["ratio"]),
        "95% interval": map(interval, comparison.pair_ratios(tables)),
        "outputs differ by": map(error_text, pairs["output_error"], pairs["error_samples"]),
        "cosine": map(number_format.cosine_text, second["cosine"]),
        "top-1": map(number_format.agreement_text, second["top1_agreement"]),
        "<verdict": pairs["verdict"],
    }
    note = max(map(by_rounds, pairs["ratio"], pairs["a_ms"], pairs["b_ms"]))
    return Table.of("Latency", columns, note, legend=error_legend(tables))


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
        words += [f"{key[2:]}={keyed[key]}" for key in keyed if key[:2].lower() == f"{side}:"]
        words += [settings.python[position]] if len(settings.python) == 2 else []
        names.append(f"{side.upper()}: {', '.join(words)}")
    return " against ".join(names)


def _cause(changes: pd.DataFrame, verdict: Verdict) -> str:
    """Name the operator family and the layer that most explain why B is faster or slower than A."""
    if changes.empty or verdict not in ("faster", "slower"):
        return ""
    real = real_changes(changes).sort_values("change_ms", ascending=verdict == "faster")
    real = real[(real["change_ms"] < 0) == (verdict == "faster")]
    parts = []
    for kind in real[real["level"] == "family"][:1].to_dict("records"):
        a, b = kind["a_op_types"], kind["b_op_types"]
        became = f", which runs as {b[0]} in B" if a and b and a[0] != b[0] else ""
        parts.append(f"in {kind['name']}{became} ({_signed(kind['change_ms'])} ms)")
    lead = "The largest change beyond the noise is" + ("" if parts else ",")
    for layer in real[real["level"] == "layer"][:1].to_dict("records"):
        parts.append(f"among layers, {layer['name']} ({_signed(layer['change_ms'])} ms)")
    return f" {lead} {'; '.join(parts)}." if parts else " No layer's change exceeds its noise."


def _signed(value: float) -> str:
    return ("+" if value > 0 else "") + number(value)


def _changes(changes: pd.DataFrame, level: str, where: str) -> Table:
    changes, name = changes[changes["level"] == level], _LEVEL_NAMES[level]
    rows = [
        [
            row["name"],
            *(number(row[f"{side}_ms"]) if row[f"{side}_op_types"] else "" for side in "ab"),
            _signed(row["change_ms"]),
            number(row["noise_ms"], 2),
            " → ".join(dict.fromkeys(some(row[f"{side}_op_types"], 2) or "none" for side in "ab")),
        ]
        for row in changes.to_dict("records")
    ]
    title, members = f"{where}Change by {name}", list(changes["members"])
    headings = [f"<{name}", "A ms", "B ms", "change", "noise", "<kernels"]
    legend = "A change is only established if it exceeds its noise."
    return Table(title, headings, rows, legend=legend, most=MOST_CHANGES, members=members)
