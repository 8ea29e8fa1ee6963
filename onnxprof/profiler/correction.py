"""Subtracts profiling overhead from kernel times, without rescaling them to sum to the latency."""

from dataclasses import dataclass
from operator import attrgetter

import numpy as np

from onnxprof.bench.statistics import round_medians, undisturbed
from onnxprof.profiler.costs import NO_WORK
from onnxprof.results.measurement import Measurement
from onnxprof.runtime.devices.providers import is_cpu
from onnxprof.runtime.timers.overhead import LARGE_ITEMS, SMALL_ITEMS
from onnxprof.runtime.timers.trace import Floats, Ints

# What is left of a kernel means little once it is under this share of what was subtracted.
RESOLUTION = 0.5
# A kernel's turn that is this many times its median, and this much longer, included a pause that
# the scheduler did not report, such as the hypervisor's.
PAUSE_FACTOR, PAUSE_US = 2.0, 20.0
# With fewer turns than this, leaving out half of them would cost more than it gains.
MANY_TURNS = 12


@dataclass(frozen=True)
class KernelTimes:
    """A case's kernel times in one call. Each array has a value for each kernel."""

    time_ms: Floats
    raw_ms: Floats
    # Half the interquartile range over turns. NaN with a single turn.
    spread_ms: Floats
    resolved: Floats
    # The time that a call spends before and after its kernels, where clocks measured it.
    call_ms: float | None


def measured_by_onnxprof(measurement: Measurement) -> bool:
    """Return whether onnxprof timed a case's kernels itself, and so knows the timer's overhead."""
    return bool(measurement.overheads or measurement.clockings)


def kernel_times(measurement: Measurement) -> KernelTimes:
    corrected, cost = corrected_us(measurement) / 1e3, _cost_us(measurement) / 1e3
    turns, middle = corrected.shape[1], _typical_turns(measurement, corrected.sum(axis=0))
    time_ms = np.maximum(corrected[:, middle].mean(axis=1), 0)
    low, high = np.percentile(corrected, [25, 75], axis=1)
    calls_us = np.array([turn.call_us for turn in measurement.clockings])
    return KernelTimes(
        time_ms=time_ms,
        raw_ms=(corrected + cost)[:, middle].mean(axis=1),
        spread_ms=(high - low) / 2 if turns > 1 else np.full(len(cost), np.nan),
        resolved=time_ms >= RESOLUTION * cost[:, middle].mean(axis=1),
        call_ms=float(calls_us[middle].mean()) / 1e3 if len(calls_us) else None,
    )


def shifted_share(measurement: Measurement) -> tuple[float, float]:
    """Compare the kernel times of a case's slowest third of turns with its quickest third.

    Return (slow total / quick total, the fraction of the total that shifts between kernels). A
    large shift suggests that another program shared the core or cache, which slows kernels
    unevenly.
    """
    times = np.maximum(corrected_us(measurement), 0)
    order, third = np.argsort(times.sum(axis=0)), times.shape[1] // 3
    quick, slow = (times[:, turns].sum(axis=1) for turns in (order[:third], order[::-1][:third]))
    if not quick.sum():
        return 1, 0
    return slow.sum() / quick.sum(), abs(slow / slow.sum() - quick / quick.sum()).sum() / 2


def _typical_turns(measurement: Measurement, totals: Floats) -> Ints:
    """Return the indices of the turns to average kernel times over, leaving out the extreme ones.

    `totals` is each turn's summed kernel time. The caller takes means because, unlike medians, the
    kernels' means add up to the mean total.
    """
    turns = np.arange(len(totals))
    if not measured_by_onnxprof(measurement):
        # An imported trace has no latency to agree with.
        return turns
    rounds = round_medians(undisturbed(measurement))
    if measurement.clockings and rounds and len(turns) >= MANY_TURNS:
        # A machine's speed can jump between levels. The latency is that of one level, so the
        # kernels are taken from the rounds in which the machine was nearest to it.
        usual_ms = np.median(list(rounds.values()))
        keys = ((turn.restart, turn.round) for turn in measurement.clockings)
        round_ms = [rounds.get(key, np.inf) for key in keys]
        turns = np.argsort(abs(np.log(round_ms / usual_ms)), kind="stable")[: len(turns) // 2]
    ends = (len(turns) + 1) // 4
    return turns[np.argsort(totals[turns], kind="stable")][ends : len(turns) - ends]


def corrected_us(measurement: Measurement) -> Floats:
    """Return kernel times in µs minus profiling overhead: a row per kernel, a column per turn."""
    times: Floats = np.array([kernel.turns_us for kernel in measurement.kernels], float)
    if measurement.clockings:
        usual = np.median(times, axis=1, keepdims=True)
        times = np.where(times > PAUSE_FACTOR * usual + PAUSE_US, usual, times)
    return times - _cost_us(measurement)


def _cost_us(measurement: Measurement) -> Floats:
    if measurement.overheads:
        return _profiler_cost_us(measurement)
    clocks = [kernel.calls + kernel.nested_calls for kernel in measurement.kernels]
    unmeasured = [0.0] * len(measurement.kernels[0].turns_us)
    return np.outer(clocks, [turn.clock_us for turn in measurement.clockings] or unmeasured)


def _profiler_cost_us(measurement: Measurement) -> Floats:
    """Return the overhead that ONNX Runtime's profiler added to each kernel in each timed run."""
    fields = attrgetter("small_us", "large_us", "gap_us", "model_gap_us", "body_gap_us")
    small, large, gap, model_gap, body_gap = np.array(list(map(fields, measurement.overheads))).T
    # Real kernels push the profiler's code out of the caches. The gaps between nodes, in which
    # only the profiler runs, show how much slower that makes it than in the chain.
    cold = np.maximum(model_gap / np.maximum(gap, 1e-3), 1)
    kernels = measurement.kernels
    items = np.array([sum(1 + len(shape) for _, shape in k.inputs + k.outputs) for k in kernels])
    calls = np.array([0 if kernel.from_device else kernel.calls for kernel in kernels])
    nested = [kernel.nested_calls for kernel in kernels]
    slope = np.maximum(large - small, 0) / (LARGE_ITEMS - SMALL_ITEMS)
    per_call = np.maximum(small + np.outer(items - SMALL_ITEMS, slope), 0)
    # Recording a body's node happens outside that node, but inside its owner.
    cost: Floats = calls[:, None] * per_call * cold + np.outer(nested, np.maximum(body_gap, gap))
    # Views and control flow launch nothing. Any other node on the device launches at least once.
    launches = [k.calls * (not is_cpu(k.provider) and k.op_type not in NO_WORK) for k in kernels]
    return cost + np.outer(launches, [turn.launch_us for turn in measurement.overheads])
