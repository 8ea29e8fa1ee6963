"""Kernel times for a busy machine, where hardly any whole call runs undisturbed.

A kernel is shorter than a call, so most kernels of a disturbed call still ran undisturbed. Each
kernel's quickest time over many calls is then close to its time on an idle machine.
"""

import numpy as np

from onnxprof.results.measurement import Quickest
from onnxprof.runtime.timers.trace import Floats

# Beside three busy programs on two cores, this many calls put under 5% of the time on the wrong
# kernels. Fewer are enough if two halves of them already agree this well, as with one thread.
ENOUGH_CALLS, FEW_CALLS, AGREED = 48, 8, 0.02
# While more calls are needed, a turn lasts about this long.
TURN_MS = 400.0


def summarize(calls: int, halves_us: Floats) -> Quickest:
    """Describe an estimate from `calls` calls. `halves_us` has a row for each half of them."""
    if calls < 2 or not np.isfinite(halves_us).all() or not halves_us.sum(axis=1).all():
        return Quickest(calls)
    first, second = halves_us / halves_us.sum(axis=1, keepdims=True)
    return Quickest(calls, round(float(abs(first - second).sum() / 2), 4))


def is_enough(estimate: Quickest) -> bool:
    agrees = estimate.disagreement is not None and estimate.disagreement <= AGREED
    return estimate.calls >= (FEW_CALLS if agrees else ENOUGH_CALLS)


def calls_per_turn(call_ms: float) -> int:
    return min(max(round(TURN_MS / call_ms), 1), ENOUGH_CALLS)
