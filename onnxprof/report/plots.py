"""The charts on a result's `.plot`. `case` is a row number or a name from `.cases`."""

from collections.abc import Collection
from typing import Any

from matplotlib.figure import Figure

from onnxprof.errors import InputError, choices
from onnxprof.profiler.tables import Tables
from onnxprof.report.charts import case as one_case
from onnxprof.report.charts import deployment, sweep, tokens
from onnxprof.report.charts.samples import spread
from onnxprof.results.sweeps import series


class Plots:
    def __init__(self, tables: Tables[Any]) -> None:
        self._tables = tables

    def _index(self, case: int | str | None, able: Collection[int], what: str) -> int:
        ids = self._tables.ids
        if case is not None and case not in (*ids, *range(len(ids))):
            raise InputError(f"There is no case {case}. {choices(str(case), ids)}")
        index = ids.index(case) if isinstance(case, str) else case
        index = next(iter(able), None) if index is None else index
        if index is None or index not in able:
            raise InputError(f"There are no {what} to chart for that case. See .cases for why.")
        return index

    def _across_cases(self, column: str, title: str, unit: str) -> Figure:
        tables = self._tables
        self._index(None, [i for i in tables.measured if tables.latencies[i]], "latencies")
        if axes := sweep.curve_axes(tables):
            return sweep.curves(tables, axes[0], throughput=column == "samples_per_s")
        return sweep.by_case(tables, column, title, unit)

    def latency(self) -> Figure:
        """Against the swept size, or else case by case."""
        return self._across_cases("latency_ms", "Latency, with 95% intervals", "ms per call")

    def throughput(self) -> Figure:
        """Against the swept size, or else case by case."""
        return self._across_cases("samples_per_s", "Throughput", "samples per second")

    def op_types(self, case: int | str | None = None) -> Figure:
        """Time per operator type: against the swept size, or for one case."""
        tables = self._tables
        swept = [(a, g) for a in sweep.curve_axes(tables) for g in series(tables.timed, a)]
        if case is None and swept:
            return sweep.op_type_curves(tables, *swept[0])
        return one_case.op_type_bars(tables, self._index(case, tables.timed, "kernel times"))

    def layers(self, case: int | str | None = None) -> Figure:
        """Each kernel's time, in execution order."""
        return one_case.layers(self._tables, self._index(case, self._tables.timed, "kernel times"))

    def roofline(self, case: int | str | None = None) -> Figure:
        """Each kernel's rate against the measured ceilings."""
        able = [index for index in self._tables.timed if len(one_case.rated(self._tables, index))]
        return one_case.roofline(self._tables, self._index(case, able, "rates"))

    def samples(self, case: int | str | None = None) -> Figure:
        """The latency of each of your samples."""
        able = [index for index, m in enumerate(self._tables.measurements) if m.samples_ms()]
        return spread(self._tables, self._index(case, able, "samples"))

    def steps(self) -> Figure:
        """The time for each generated token, against the length of its context."""
        self._index(None, indices := tokens.generating(self._tables), "generated tokens")
        return tokens.steps(self._tables, indices)

    def load(self) -> Figure:
        """Latency against the rate of calls."""
        self._index(None, deployment.paced(self._tables), "rates")
        return deployment.latency_by_rate(self._tables)

    def memory(self, case: int | str | None = None) -> Figure:
        """The size of the activations that are alive during each kernel."""
        index = self._index(case, deployment.with_live(self._tables), "activations")
        return deployment.live_memory(self._tables, index)

    def timeline(self, case: int | str | None = None) -> Figure:
        """The calls' latencies as the run went on."""
        able = [index for index, m in enumerate(self._tables.measurements) if m.turns]
        return one_case.timeline(self._tables, self._index(case, able, "latencies"))
