"""Shows an operator benchmark: each operator's speed, and the kernels that ran it."""

from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import pandas as pd
from matplotlib.figure import Figure

from onnxprof.bench.number_format import number, percent
from onnxprof.profiler.caveats import CHECKS
from onnxprof.profiler.opbench.table import extracted_times, operator_table, row_labels
from onnxprof.profiler.roofline import AT_PEAK
from onnxprof.profiler.tables import Tables
from onnxprof.report.case_tables import status_cell
from onnxprof.report.charts import rates as rate_charts
from onnxprof.report.charts.canvas import Chart
from onnxprof.report.plots import CaseKey, Plots, on_axes, required
from onnxprof.report.result import Profile
from onnxprof.report.summary import Step, Summary, Table
from onnxprof.report.view import Frames, View
from onnxprof.text import counted, some

ABOVE_PEAK = (
    "Each data type has its own peak, measured on test kernels and main memory. An operator can "
    "exceed 100% by noise, or if its data stays in cache."
)
_NEXT = Step(
    "These are single operators. To see how much of your own model's time they take, run:",
    "onnxprof your_model.onnx",
)


class OperatorView(View):
    frames: ClassVar[Frames] = View.frames | {"ops": operator_table}
    checks = CHECKS

    def summarize(self) -> Summary:
        tables, summary = self.tables, self.start_summary()
        # Other programs only distort the whole calls, unless too few of those were undisturbed.
        if all(m.has_kernel_times and not m.quickest for m in tables.measurements if m.turns):
            summary.method, summary.busy = summary.busy + summary.method, []
        for total in extracted_times(tables):
            case = total["case"]
            where = f"{case.provider}, {counted(case.threads, 'thread')}, batch {case.batch}"
            summary.answer.append(
                f"The model's {counted(total['layers'], 'layer')} of these types take "
                f"{number(total['alone'])} ms when each is timed alone, and "
                f"{number(total['in_place'])} ms inside the model ({where})."
            )
        operators = operator_table(tables)
        rows = operators.assign(label=row_labels(operators))[operators["status"] == "ok"]
        if len(rows):
            summary.measured = " ".join(_speed_sentences(rows))
            summary.steps = [_NEXT]
            _add_tables(summary, tables, operators, rows)
        return summary

    def charts(self) -> Iterator[Chart | None]:
        yield rate_charts.achieved_rates(self.tables)
        yield from rate_charts.rooflines(self.tables)
        if rate_charts.timed_operators(self.tables)["threads"].nunique() > 1:
            yield rate_charts.thread_scaling(self.tables)
            yield rate_charts.thread_scaling(self.tables, efficiency=True)


class OperatorPlots(Plots):
    @on_axes
    def rates(self) -> Figure:
        """Plot the GFLOP/s or GB/s that each operator achieved."""
        return required(rate_charts.achieved_rates(self._tables), "rates")

    @on_axes
    def threads(self) -> Figure:
        """Plot the speed-up against the thread count."""
        return required(rate_charts.thread_scaling(self._tables), "rates")

    @on_axes
    def roofline(self, case: CaseKey = None) -> Figure:
        """Plot all the operators on one roofline, or the kernels of one case."""
        together = next(rate_charts.rooflines(self._tables), None) if case is None else None
        return together or super().roofline(case)


class OperatorBenchmark(Profile):
    _plots = OperatorPlots

    @property
    def ops(self) -> pd.DataFrame:
        """A table of each operator's time, GFLOP/s, GB/s and numerical error."""
        return operator_table(self._tables)


VIEW, RESULT = OperatorView, OperatorBenchmark


def _totals(rows: pd.DataFrame) -> list[Table]:
    """Tabulate the total time per data type. An operator shared by N layers counts N times."""
    keys = ["dtype", "pass", "provider", "threads", "batch"]
    counts = rows["layers"].map(lambda layers: len(layers) or 1)
    rows = rows.assign(total_ms=rows["time_ms"] * counts, count=counts)
    totals = rows.groupby(keys, sort=False, dropna=False)[["total_ms", "count"]].sum().reset_index()
    if len(totals) == len(rows):
        return []
    columns = {
        "<type": totals["dtype"],
        **{f"<{key}": map(str, totals[key]) for key in keys[1:] if totals[key].nunique() > 1},
        "operators": map(str, totals["count"]),
        "total ms": map(number, totals["total_ms"]),
    }
    note = "Totals over different operators cannot be compared." * (totals["count"].nunique() > 1)
    return [Table.of("Total for each data type", columns, note)]


def _span(values: "pd.Series[float]", text: Callable[[Any], str]) -> str:
    return " to ".join(dict.fromkeys([text(values.min()), text(values.max())]))


def _speed_sentences(rows: pd.DataFrame) -> Iterator[str]:
    """Say how near to the peak the operators ran, and how other data types compare with fp32."""
    if len(shares := rows["ceiling_share"].dropna()):
        span = _span(shares, percent)
        text = f"These operators run at {span} of the peak that was measured for their data type."
        worst = f" The furthest below it is {rows.nsmallest(1, 'ceiling_share')['label'].item()}."
        yield text + worst * bool(len(shares) > 1 and shares.min() < AT_PEAK)
    elif len(times_ms := rows["time_ms"].dropna()):
        yield f"These operators take {_span(times_ms, number)} ms each."
    for dtype, group in rows[rows["dtype"] != "fp32"].groupby("dtype", sort=False):
        if len(gains := group["speedup_vs_fp32"].dropna()):
            yield f"In {dtype} they are {_span(gains, number)} times as fast as in fp32."


def _add_tables(
    summary: Summary, tables: Tables, operators: pd.DataFrame, rows: pd.DataFrame
) -> None:
    rates = {
        "<operator": rows["label"],
        "layers": (str(len(layers) or "") for layers in rows["layers"]),
        "ms": map(number, rows["time_ms"]),
        "GFLOP/s": map(number, rows["gflops_per_s"]),
        "GB/s": map(number, rows["gb_per_s"]),
        "of peak": map(percent, rows["ceiling_share"]),
    }
    if operators["dtype"].nunique() > 1:
        rates["speed-up over fp32"] = map(number, rows["speedup_vs_fp32"])
    if operators["threads"].nunique() > 1:
        rates["speed-up by threads"] = map(number, rows["thread_speedup"])
        rates["efficiency"] = map(percent, rows["thread_efficiency"])
    notes = [rate_charts.explained_name(rows["name"])]
    notes += ["* has more threads than there are cores."] * int(operators["oversubscribed"].any())
    notes += [ABOVE_PEAK] * int((operators["ceiling_share"] > 1).any())
    terms = {
        "ms": "ms is the time of the operator's own kernel.",
        "layers": "Layers counts the model's layers that have this shape.",
        "of peak": "Of peak is the share of the measured peak compute or peak bandwidth.",
        "efficiency": "Efficiency is that speed-up divided by the increase in threads.",
    }
    note, members = " ".join(filter(None, notes)), list(rows["layers"])
    alone = Table.of("Each operator, timed alone", rates, note, terms=terms, members=members)
    summary.overview = [*_totals(rows), alone]
    computed = (f" in {dtype}" if isinstance(dtype, str) else "" for dtype in rows["arithmetic"])
    kernels = {
        "<operator": rows["label"],
        "<kernels": map(str.__add__, map(some, rows["kernels"]), computed),
        "<layout": rows["layout"].fillna(""),
        "layout changes ms": map(number, rows["layout_ms"]),
        "whole call ms": map(number, rows["latency_ms"]),
        "<status": (status_cell(tables, tables.ids.index(name)) for name in rows["case"]),
    }
    summary.details.append(Table.of("The kernels that the runtime chose", kernels, members=members))
