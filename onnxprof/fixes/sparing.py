"""Finds the layers to leave in float, so that a lower precision meets the error limit."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace

from onnxprof.errors import InputError
from onnxprof.fixes.fix import Fix
from onnxprof.measure.plan import Plan
from onnxprof.measure.process import WorkerError

# It aims this far under the limit, which must also hold on samples that were never seen.
MARGIN = 0.88
MOST_TRIES = 3
# With less of the layers' time than this left to lower, there is too little to gain.
LEAST_SHARE = 0.15


def to_spare(
    errors: Mapping[str, float], times_ms: Mapping[str, float], error_share: float
) -> frozenset[str]:
    """The layers that err most for their time, until only this share of the error is left.

    Rounding errors are nearly independent, so it is their squares that add up.
    """
    squares = {layer: error**2 for layer, error in errors.items()}
    order = sorted(squares, key=lambda layer: squares[layer] / max(times_ms[layer], 1e-6))
    room, spared = error_share**2 * math.fsum(squares.values()), set()
    for layer in order:
        if squares[layer] <= room:
            room -= squares[layer]
        else:
            spared.add(layer)
    return frozenset(spared)


def mixed(
    fix: Fix,
    whole: Plan,
    limit: float,
    errors: Callable[[], dict[str, float]],
    times_ms: Mapping[str, float],
    build: Callable[[Fix], Plan],
    has_time: Callable[[], bool],
) -> tuple[Fix, Plan] | str:
    """The last mixture that was built, or why there is none. `whole` has every layer lowered."""
    if not has_time():
        return "--budget ran out"
    try:
        by_layer = errors()
    except (WorkerError, InputError) as failure:
        return f"the layers that err could not be found: {failure}"
    found: tuple[Fix, Plan] | str = "too few layers could be lowered within the limit"
    plan, share = whole, 1.0
    for _ in range(MOST_TRIES):
        if not (error := plan.measurement.output_error) or error <= limit:
            break
        # The estimate only ranks the layers. Each mixture's own error corrects its scale.
        share *= MARGIN * limit / error
        spared = to_spare(by_layer, times_ms, share)
        left_ms = sum(ms for layer, ms in times_ms.items() if layer not in spared)
        if not spared or left_ms <= LEAST_SHARE * sum(times_ms.values()):
            break
        found = (mixture := replace(fix, spared=spared)), (plan := build(mixture))
        if not has_time():
            break
    return found
