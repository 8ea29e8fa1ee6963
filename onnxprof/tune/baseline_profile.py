"""Where the baseline's time goes, which tells the search what each fix could gain."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace

from msgspec import structs

from onnxprof.bench.planners.base import Planner
from onnxprof.bench.scheduler import Schedule
from onnxprof.passes.base import Rule, Times
from onnxprof.passes.registry import RULES
from onnxprof.profiler.correction import kernel_times
from onnxprof.profiler.experiments import is_promising, ratio_of, winners
from onnxprof.profiler.profile import measure_cases
from onnxprof.results.experiment import Experiment
from onnxprof.results.recording import Kernel, Measurement
from onnxprof.runtime.plan import Plan

CALLS, MOST_CALLS, IN_TURNS_S = 3, 60, 0.5
# What any layers are taken to cost, as a share of a call, if nothing is known.
UNKNOWN_SHARE = 0.5


class BaselineProfile:
    def __init__(self, measurement: Measurement) -> None:
        """Without true kernel times, arithmetic stands in for them."""
        self.measurement, kernels = measurement, measurement.kernels
        costs = [float(kernel.flops or 0) for kernel in kernels]
        # In the order in which they ran. It is empty without true times.
        self.times_ms: list[tuple[Kernel, float]] = []
        if measurement.has_kernel_times and measurement.timing != "launch":
            costs = kernel_times(measurement).time_ms.tolist()
            self.times_ms = list(zip(kernels, costs, strict=True))
        self._shares = [
            (k, cost / sum(costs)) for k, cost in zip(kernels, costs, strict=True) if cost
        ]

    @property
    def is_known(self) -> bool:
        return bool(self._shares)

    def share(self, layers: Iterable[str]) -> float:
        """Of a call's time."""
        names = set(layers)
        shares = (share for kernel, share in self._shares if not names.isdisjoint(kernel.layers))
        return sum(shares) if self._shares else UNKNOWN_SHARE

    def _wins(self, rule: Rule) -> list[Experiment]:
        """An exact form need not beat one that rounds."""
        tried = self.measurement.experiments
        rivals = (each for each in tried if RULES[each.key].safety is rule.safety)
        return [each for each in winners(rivals, is_promising) if each.key == rule.key]

    def won(self, rule: Rule) -> set[str]:
        """The layers for which an experiment showed its fix to be the best."""
        return {name for each in self._wins(rule) for name in each.layers}

    def measured_gain(self, rule: Rule) -> float:
        """The share of a call that it would save, by its experiments."""
        return sum(self.share(x.layers) * (1 - ratio_of(x).value) for x in self._wins(rule))

    def affected_share(self, rule: Rule, layers: Iterable[str]) -> float:
        by_op_type: dict[str, float] = Counter()  # type: ignore[assignment]
        for kernel, share in self._shares:
            by_op_type[kernel.op_type] += share
        times = Times(self.share(layers), by_op_type, 0.0, self.measurement)
        return min(rule.affected_ms(times), 1) if self._shares else UNKNOWN_SHARE


def diagnose(planner: Planner, baseline: Plan, timed: Measurement) -> BaselineProfile:
    """`timed` is the baseline's measurement, which has its latency and its time to load."""
    (traced,) = _traced(planner, [baseline], CALLS)
    return BaselineProfile(structs.replace(traced, turns=timed.turns, load_ms=timed.load_ms))


def diagnose_in_turns(planner: Planner, plans: list[Plan], call_s: float) -> list[BaselineProfile]:
    """The difference of two times needs more calls than a share does, where those are cheap."""
    calls = int(min(max(IN_TURNS_S / call_s, CALLS), MOST_CALLS))
    return list(map(BaselineProfile, _traced(planner, plans, calls)))


def _traced(planner: Planner, plans: list[Plan], calls: int) -> list[Measurement]:
    # Of a generation's phases, the last is the one that is repeated.
    phases = [replace(planner.with_phases([plan])[-1], needs_latency=False) for plan in plans]
    return measure_cases(phases, Schedule(budget_s=1, runs=calls, warmup=0), planner.host.context)
