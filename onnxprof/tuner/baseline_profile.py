"""Profiles the untuned model (the baseline), to estimate the time that each pass could save."""

from collections.abc import Iterable
from dataclasses import replace

from msgspec import structs

from onnxprof.bench.planners.base import Planner
from onnxprof.bench.scheduler import Schedule
from onnxprof.profiler.correction import kernel_times
from onnxprof.profiler.experiments import is_promising, ratio_of, winners
from onnxprof.profiler.profile import profile_cases
from onnxprof.results.measurement import Experiment, Kernel, Measurement
from onnxprof.runtime.plan import Plan
from onnxprof.tuner.costs import PROFILED_CALLS
from onnxprof.tuner.fixes import Fix

# Two profiles that are compared take about this many seconds each, with at most this many calls.
COMPARED_S, MAX_CALLS = 0.5, 60
# What any layers are taken to cost, as a share of a call, if nothing is known.
UNKNOWN_SHARE = 0.5


class BaselineProfile:
    """Each layer's share of inference time, from kernel times or, without those, from FLOPs."""

    def __init__(self, measurement: Measurement) -> None:
        self.measurement, kernels = measurement, measurement.kernels
        costs = [float(kernel.flops or 0) for kernel in kernels]
        # The kernels in the order in which they ran. It is empty if they were not timed.
        self.times_ms: list[tuple[Kernel, float]] = []
        if measurement.has_kernel_times and measurement.timing != "launch":
            costs = kernel_times(measurement).time_ms.tolist()
            self.times_ms = list(zip(kernels, costs, strict=True))
        total, self.is_known = sum(costs), any(costs)
        self._shares = [(k, cost / total) for k, cost in zip(kernels, costs, strict=True) if cost]

    def share(self, layers: Iterable[str]) -> float:
        """Return the share of a call's time that these layers take."""
        names = set(layers)
        shares = (share for kernel, share in self._shares if not names.isdisjoint(kernel.layers))
        return sum(shares) if self._shares else UNKNOWN_SHARE

    def _wins(self, fix: Fix) -> list[Experiment]:
        """Return the timing experiments in which `fix` sped up some layers more than other fixes.

        Exact fixes are compared only with exact ones, and lossy fixes only with lossy ones.
        """
        effect = "exact" if fix.effect.is_exact else "lossy"
        rivals = (tried for tried in self.measurement.experiments if tried.effect == effect)
        return [win for win in winners(rivals, is_promising) if win.key == fix.key]

    def won(self, fix: Fix) -> set[str]:
        """Return the names of the layers for which `fix` was the fastest fix that was timed."""
        return {name for win in self._wins(fix) for name in win.layers}

    def best_ratio(self, layer: str) -> float:
        """Return the share of a layer's time that its best screened exact pass leaves."""
        exact = (tried for tried in self.measurement.experiments if tried.effect == "exact")
        return min((1, *(ratio_of(tried).value for tried in exact if layer in tried.layers)))

    @property
    def input_shapes(self) -> dict[str, list[int]]:
        """The shape of the first input, for each layer with which a kernel starts."""
        kernels = (kernel for kernel in self.measurement.kernels if kernel.layer_inputs)
        return {kernel.layers[0]: kernel.layer_inputs[0] for kernel in kernels}

    def measured_gain(self, fix: Fix) -> float:
        """Estimate the fraction of inference time that `fix` saves, from its timing experiments."""
        return sum(self.share(win.layers) * (1 - ratio_of(win).value) for win in self._wins(fix))


def profile_baseline(planner: Planner, baseline: Plan, timed: Measurement) -> BaselineProfile:
    """Profile the untuned model's kernels, and copy its latency and load time from `timed`."""
    (traced,) = _traced(planner, [baseline], PROFILED_CALLS)
    return BaselineProfile(structs.replace(traced, turns=timed.turns, load_ms=timed.load_ms))


def profile_interleaved(
    planner: Planner, plans: list[Plan], call_s: float
) -> list[BaselineProfile]:
    """Time the kernels of several plans, interleaved, with enough calls to compare them."""
    calls = int(min(max(COMPARED_S / call_s, PROFILED_CALLS), MAX_CALLS))
    return list(map(BaselineProfile, _traced(planner, plans, calls)))


def _traced(planner: Planner, plans: list[Plan], calls: int) -> list[Measurement]:
    # Of a generation's phases, the last is the one that is repeated.
    phases = [replace(planner.with_phases([plan])[-1], needs_latency=False) for plan in plans]
    return profile_cases(phases, Schedule(budget_s=1, runs=calls, warmup=0), planner.host.context)
