"""Decides when a benchmark without a `--budget` has an answer that more time would not change."""

from collections.abc import Sequence
from itertools import pairwise

from msgspec.structs import replace

from onnxprof.bench.statistics import (
    BUSY,
    DRIFT,
    SAME_WITHIN,
    Estimate,
    busy_share,
    is_busy,
    latency,
)
from onnxprof.results.measurement import Measurement

# Fewer rounds than this, or a shorter time, could all fall within one brief disturbance.
MIN_ROUNDS, MIN_S = 3, 0.15
# A latency is known once its interval is this narrow.
KNOWN_WITHIN = 0.05
# From this many rounds on, it is also known if the last quarter of them hardly moved it. What is
# left of its interval is then the machine's drift, which more rounds do not average out.
STEADY_ROUNDS = 6
# After ENOUGH_S, more time hardly improves a latency. Timing then only goes on, up to the other
# two limits, while it is unclear which of two cases is faster.
ENOUGH_S, MAX_S, MAX_ROUNDS = 3.0, 6.0, 24
# Two disturbed turns of four make a case look busy. Unless this share of its time was disturbed,
# it takes this many turns to tell that from a brief disturbance.
CLEARLY_BUSY, BUSY_TURNS = 0.9, 12


def may_be_transient(turns: int, *measurements: Measurement) -> bool:
    """Tell whether measurements look busy, but more than these `turns` might show otherwise."""
    return turns < BUSY_TURNS and BUSY < (busy_share(*measurements) or 0) < CLEARLY_BUSY


def is_conclusive(measurements: Sequence[Measurement], measuring_s: float) -> bool:
    """Tell whether each latency is known, and the cases that differ clearly are in a sure order."""
    rounds = min(len(measurement.turns) for measurement in measurements)
    if rounds < MIN_ROUNDS or measuring_s < MIN_S:
        return False
    if any(may_be_transient(rounds, measurement) for measurement in measurements):
        return False
    # On a busy machine, the latency follows the other programs and never settles.
    undisturbed = [measurement for measurement in measurements if not is_busy(measurement)]
    estimates = sorted(filter(None, map(latency, undisturbed)), key=lambda estimate: estimate.value)
    ordered = not any(_may_swap(*pair) for pair in pairwise(estimates))
    # The fewest rounds are only enough if they agree.
    spent_s = measuring_s if rounds > MIN_ROUNDS else 0
    known = spent_s >= ENOUGH_S or all(map(_is_known, undisturbed))
    return rounds >= MAX_ROUNDS or spent_s >= MAX_S or (ordered and known)


def _is_known(measurement: Measurement) -> bool:
    turns = measurement.turns
    now = latency(measurement)
    before = latency(replace(measurement, turns=turns[: len(turns) * 3 // 4]))
    assert now and before
    is_steady = len(turns) >= STEADY_ROUNDS and abs(now.value / before.value - 1) <= SAME_WITHIN
    return (is_steady and now.width <= DRIFT) or now.width <= KNOWN_WITHIN


def _may_swap(quicker: Estimate, slower: Estimate) -> bool:
    """Tell whether two latencies differ by enough to act on, while their intervals overlap."""
    overlap = quicker.high is None or slower.low is None or quicker.high >= slower.low
    return overlap and slower.value > (1 + DRIFT) * quicker.value
