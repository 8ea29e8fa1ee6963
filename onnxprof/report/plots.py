"""The charts that a result offers as its `.plot`."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from onnxprof.errors import InputError, choices
from onnxprof.profiler.tables import Tables
from onnxprof.report.charts import case as one_case
from onnxprof.report.charts import models, sweep
from onnxprof.report.charts.canvas import drawing_on
from onnxprof.report.model_tables import quickest_cases
from onnxprof.report.summary import has_latency
from onnxprof.text import some

# A row number of `.cases`, or a name from it. None stands for the first case that has the data.
CaseKey = int | str | None


def _settings_in(name: str) -> set[str]:
    return {part.strip() for part in name.lower().split(",")}


def case_index(tables: Tables, case: int | str) -> int:
    """Find a case by its row, its full name, or the settings that tell it from the others."""
    ids, labels = tables.ids, tables.labels
    found = [index for index, name in enumerate(ids) if case in (index, name)]
    wanted = _settings_in(str(case))
    found = found or [i for i, label in enumerate(labels) if wanted == _settings_in(label)]
    found = found or [i for i, name in enumerate(ids) if wanted <= _settings_in(name)]
    if not found:
        raise InputError(f"There is no case {case}. {choices(str(case), labels)}")
    if len(found) > 1:
        several = some((ids[index] for index in found), 3, "; ")
        raise InputError(f"{case} fits several cases: {several}. Name one of them.")
    return found[0]


def required(chart: Figure | None, what: str) -> Figure:
    """Return the chart, or if there is none, raise an error that says `what` data is missing."""
    if chart is None:
        raise InputError(f"There are no {what} to chart for that case. See .cases for why.")
    return chart


def on_axes(plot: Callable[..., Figure]) -> Callable[..., Figure]:
    """Give a plotting method the keyword `ax`: axes to draw on, whose figure is returned."""

    @functools.wraps(plot)
    def draw(*args: Any, ax: Axes | None = None, **kwargs: Any) -> Figure:
        if ax is None:
            return plot(*args, **kwargs)
        if not isinstance(ax, Axes):
            raise InputError(f"ax takes one matplotlib Axes, not a {type(ax).__name__}.")
        with drawing_on(ax):
            plot(*args, **kwargs)
        return ax.figure.figure

    signature = inspect.signature(plot)
    ax = inspect.Parameter("ax", inspect.Parameter.KEYWORD_ONLY, default=None)
    vars(draw)["__signature__"] = signature.replace(parameters=[*signature.parameters.values(), ax])
    return draw


class Plots:
    """Draws a result's charts. A `case` is a row number or a name as it is printed."""

    def __init__(self, tables: Tables[Any]) -> None:
        self._tables = tables

    def _of_case(self, draw: Callable[..., Figure | None], case: CaseKey, what: str) -> Figure:
        indices = range(len(self._tables.ids)) if case is None else [case_index(self._tables, case)]
        charts = (draw(self._tables, index) for index in indices)
        return required(next(filter(None, charts), None), what)

    def _across_cases(self, column: str, title: str, unit: str) -> Figure:
        tables = self._tables
        if axes := sweep.curve_axes(tables):
            return sweep.curves(tables, axes[0], throughput=column == "samples_per_s")
        chart = sweep.by_case(tables, column, title, unit) if has_latency(tables) else None
        return required(chart, "latencies")

    @on_axes
    def latency(self) -> Figure:
        """Plot latency against the swept setting, such as batch size, or else as a bar per case."""
        return self._across_cases("latency_ms", "Latency", "ms per call")

    @on_axes
    def throughput(self) -> Figure:
        """Plot throughput against the swept setting, such as batch size, or as a bar per case."""
        return self._across_cases("samples_per_s", "Throughput", "samples per second")

    @on_axes
    def op_types(self, case: CaseKey = None) -> Figure:
        """Plot the time per operator type, for one case, for each model, or across a sweep."""
        if case is None and len({x.model for x in self._tables.timed.values()}) > 1:
            cases = quickest_cases(self._tables)
            return required(models.stacked_times(self._tables, "op_type", cases), "kernel times")
        if case is None and (swept := sweep.timed_series(self._tables)):
            return sweep.op_type_curves(self._tables, *swept[0])
        return self._of_case(one_case.op_type_bars, case, "kernel times")

    @on_axes
    def kinds(self, case: CaseKey = None) -> Figure:
        """Plot the time by kind of kernel as stacked bars, for one case or for all of them."""
        cases = list(self._tables.timed) if case is None else [case_index(self._tables, case)]
        return required(models.stacked_times(self._tables, "kind", cases), "kernel times")

    @on_axes
    def efficiency(self) -> Figure:
        """Plot each model's latency against its multiply-adds, with its efficiency."""
        return required(models.latency_against_macs(self._tables), "multiply-adds")

    @on_axes
    def layers(self, case: CaseKey = None) -> Figure:
        """Plot each kernel's time, in execution order."""
        return self._of_case(one_case.kernel_times, case, "kernel times")

    @on_axes
    def roofline(self, case: CaseKey = None) -> Figure:
        """Plot each kernel's GFLOP/s against the machine's peak compute and peak bandwidth."""
        return self._of_case(one_case.roofline, case, "rates")

    @on_axes
    def samples(self, case: CaseKey = None) -> Figure:
        """Plot the latency of each of your samples."""
        return self._of_case(one_case.sample_latencies, case, "samples")

    @on_axes
    def steps(self) -> Figure:
        """Plot the time for each generated token against the length of its context."""
        return required(sweep.token_steps(self._tables, self._tables.measured), "generated tokens")

    @on_axes
    def load(self) -> Figure:
        """Plot the latency against the rate at which calls arrive."""
        return required(sweep.latency_by_rate(self._tables), "rates")

    @on_axes
    def memory(self, case: CaseKey = None) -> Figure:
        """Plot the size of the activations that are alive during each kernel."""
        return self._of_case(one_case.live_memory, case, "activations")

    @on_axes
    def timeline(self, case: CaseKey = None) -> Figure:
        """Plot the latency of the calls over the course of the run."""
        return self._of_case(one_case.timeline, case, "latencies")
