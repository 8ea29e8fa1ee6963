"""The charts that a result offers as its `.plot`."""

from collections.abc import Callable
from typing import Any

from matplotlib.figure import Figure

from onnxprof.errors import InputError, choices
from onnxprof.profiler.tables import Tables
from onnxprof.report.charts import case as one_case
from onnxprof.report.charts import sweep
from onnxprof.report.summary import has_latency

# A row number of `.cases`, or a name from it. None stands for the first case that has the data.
CaseKey = int | str | None


def required(chart: Figure | None, what: str) -> Figure:
    """Return the chart, or if there is none, raise an error that says `what` data is missing."""
    if chart is None:
        raise InputError(f"There are no {what} to chart for that case. See .cases for why.")
    return chart


class Plots:
    """Draws a result's charts. A `case` is a row number or a name from `.cases`."""

    def __init__(self, tables: Tables[Any]) -> None:
        self._tables = tables

    def _of_case(self, draw: Callable[..., Figure | None], case: CaseKey, what: str) -> Figure:
        ids = self._tables.ids
        indices = [index for index, name in enumerate(ids) if case in (None, index, name)]
        if case is not None and not indices:
            raise InputError(f"There is no case {case}. {choices(str(case), ids)}")
        charts = (draw(self._tables, index) for index in indices)
        return required(next(filter(None, charts), None), what)

    def _across_cases(self, column: str, title: str, unit: str) -> Figure:
        tables = self._tables
        if axes := sweep.curve_axes(tables):
            return sweep.curves(tables, axes[0], throughput=column == "samples_per_s")
        chart = sweep.by_case(tables, column, title, unit) if has_latency(tables) else None
        return required(chart, "latencies")

    def latency(self) -> Figure:
        """Plot latency against the swept setting, such as batch size, or else as a bar per case."""
        return self._across_cases("latency_ms", "Latency, with 95% intervals", "ms per call")

    def throughput(self) -> Figure:
        """Plot throughput against the swept setting, such as batch size, or as a bar per case."""
        return self._across_cases("samples_per_s", "Throughput", "samples per second")

    def op_types(self, case: CaseKey = None) -> Figure:
        """Plot the time per operator type, for one case or across a sweep such as batch size."""
        if case is None and (swept := sweep.timed_series(self._tables)):
            return sweep.op_type_curves(self._tables, *swept[0])
        return self._of_case(one_case.op_type_bars, case, "kernel times")

    def layers(self, case: CaseKey = None) -> Figure:
        """Plot each kernel's time, in execution order."""
        return self._of_case(one_case.kernel_times, case, "kernel times")

    def roofline(self, case: CaseKey = None) -> Figure:
        """Plot each kernel's GFLOP/s against the machine's peak compute and peak bandwidth."""
        return self._of_case(one_case.roofline, case, "rates")

    def samples(self, case: CaseKey = None) -> Figure:
        """Plot the latency of each of your samples."""
        return self._of_case(one_case.sample_latencies, case, "samples")

    def steps(self) -> Figure:
        """Plot the time for each generated token against the length of its context."""
        return required(sweep.token_steps(self._tables, self._tables.measured), "generated tokens")

    def load(self) -> Figure:
        """Plot the latency against the rate at which calls arrive."""
        return required(sweep.latency_by_rate(self._tables), "rates")

    def memory(self, case: CaseKey = None) -> Figure:
        """Plot the size of the activations that are alive during each kernel."""
        return self._of_case(one_case.live_memory, case, "activations")

    def timeline(self, case: CaseKey = None) -> Figure:
        """Plot the latency of the calls over the course of the run."""
        return self._of_case(one_case.timeline, case, "latencies")
