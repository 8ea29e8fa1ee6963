"""Takes the profiler's own cost out of kernel times. Nothing is ever scaled to add up."""

from dataclasses import dataclass

import numpy as np

from onnxprof.measure.probe import LARGE_ITEMS, SMALL_ITEMS
from onnxprof.measure.trace import Floats
from onnxprof.results.recording import Measurement

# What is left of a kernel means little once it is under this share of what was subtracted.
RESOLUTION = 0.5
# Gaps any longer than this, against the chain's, hold something other than the profiler.
MAX_SLOWDOWN = 2.5


@dataclass(frozen=True)
class KernelTimes:
    """One value for each kernel, per inference call."""

    time_ms: Floats
    raw_ms: Floats
    # Half the interquartile range over turns. NaN with a single turn.
    spread_ms: Floats
    resolved: Floats


def kernel_times(measurement: Measurement) -> KernelTimes:
    raw = np.array([kernel.turns_us for kernel in measurement.kernels]) / 1e3
    cost = _profiler_cost_us(measurement) / 1e3 if measurement.probes else np.zeros_like(raw)
    corrected = raw - cost
    # The middle half of the turns, as the latency is a median. Means keep the times additive.
    turns = raw.shape[1]
    # An imported trace has no latency to agree with, and keeps plain means.
    ends = (turns + 1) // 4 if measurement.probes else 0
    middle = np.argsort(corrected.sum(axis=0), kind="stable")[ends : turns - ends]
    time_ms = np.maximum(corrected[:, middle].mean(axis=1), 0)
    lower, upper = np.percentile(corrected, [25, 75], axis=1)
    return KernelTimes(
        time_ms=time_ms,
        raw_ms=raw[:, middle].mean(axis=1),
        spread_ms=(upper - lower) / 2 if turns > 1 else np.full(len(raw), np.nan),
        resolved=time_ms >= RESOLUTION * cost[:, middle].mean(axis=1),
    )


def _profiler_cost_us(measurement: Measurement) -> Floats:
    """A row for each kernel and a column for each turn."""
    small, large, gap, model_gap, body_gap = np.array(
        [
            (p.small_us, p.large_us, p.gap_us, p.model_gap_us, p.body_gap_us)
            for p in measurement.probes
        ]
    ).T
    # Real kernels push the profiler's code out of the caches. The gaps between nodes, in which
    # only the profiler runs, show how much slower that makes it than in the chain.
    cold = np.clip(model_gap / np.maximum(gap, 1e-3), 1, MAX_SLOWDOWN)
    items, calls, nested = np.array(
        [
            (
                sum(1 + len(shape) for _, shape in (*kernel.inputs, *kernel.outputs)),
                0 if kernel.from_device else kernel.calls,
                kernel.nested_calls,
            )
            for kernel in measurement.kernels
        ]
    ).T
    slope = np.maximum(large - small, 0) / (LARGE_ITEMS - SMALL_ITEMS)
    each = np.maximum(small + np.outer(items - SMALL_ITEMS, slope), 0)
    # Recording a body's node happens outside that node, but inside its owner.
    cost: Floats = calls[:, None] * each * cold + np.outer(nested, np.maximum(body_gap, gap))
    return cost
