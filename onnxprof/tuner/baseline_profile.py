"""Where the baseline's time goes, which tells the search what each fix could gain."""

from collections.abc import Iterable
from dataclasses import replace

from msgspec import structs

from onnxprof.bench.planners.base import Planner
from onnxprof.bench.scheduler import Schedule
from onnxprof.profiler.correction import kernel_times
from onnxprof.profiler.experiments import is_promising, ratio_of, winners
from onnxprof.profiler.profile import profile_cases
from onnxprof.results.experiment import Experiment
from onnxprof.results.measurement import Kernel, Measurement
from onnxprof.runtime.plan import Plan
from onnxprof.tuner.fixes import Fix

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

    def _wins(self, fix: Fix) -> list[Experiment]:
        """Return its promising experiments. An exact pass need not beat a lossy one."""
        effect = "exact" if fix.effect.is_exact else "lossy"
        rivals = (tried for tried in self.measurement.experiments if tried.effect == effect)
        return [each for each in winners(rivals, is_promising) if each.key == fix.key]

    def won(self, fix: Fix) -> set[str]:
        """The layers for which an experiment showed its fix to be the best."""
        return {name for each in self._wins(fix) for name in each.layers}

    def measured_gain(self, fix: Fix) -> float:
        """The share of a call that it would save, by its experiments."""
        return sum(self.share(x.layers) * (1 - ratio_of(x).value) for x in self._wins(fix))


def profile_baseline(planner: Planner, baseline: Plan, timed: Measurement) -> BaselineProfile:
    """`timed` is the baseline's measurement, which has its latency and its time to load."""
    (traced,) = _traced(planner, [baseline], CALLS)
    return BaselineProfile(structs.replace(traced, turns=timed.turns, load_ms=timed.load_ms))


def profile_interleaved(
    planner: Planner, plans: list[Plan], call_s: float
) -> list[BaselineProfile]:
    """The difference of two times needs more calls than a share does, where those are cheap."""
    calls = int(min(max(IN_TURNS_S / call_s, CALLS), MOST_CALLS))
    return list(map(BaselineProfile, _traced(planner, plans, calls)))


def _traced(planner: Planner, plans: list[Plan], calls: int) -> list[Measurement]:
    # Of a generation's phases, the last is the one that is repeated.
    phases = [replace(planner.with_phases([plan])[-1], needs_latency=False) for plan in plans]
    return profile_cases(phases, Schedule(budget_s=1, runs=calls, warmup=0), planner.host.context)
