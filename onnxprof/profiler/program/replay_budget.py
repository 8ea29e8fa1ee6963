"""Divides one time budget among the replays of a program's models, by what was recorded of them."""

from collections.abc import Sequence

from onnxprof.inputs.samples import MIN_TIMED
from onnxprof.results.program import SessionStats

# Reading, loading and copying a model for its replay take as long as this many loads. The shortest
# replay makes this many calls: to try the inputs, to warm up two workers, and for two rounds.
MIN_LOADS, MIN_CALLS = 6, 12
# What starting the workers and measuring the machine's peaks add to a replay.
START_S = 2.0
# One pass through the timed samples takes about this share of a replay.
PASS_SHARE = 0.02


def _call_s(stats: SessionStats) -> float:
    return stats.total_ms / max(stats.calls, 1) / 1e3


def least_s(stats: SessionStats) -> float:
    """Estimate the time that the shortest replay of a model spends on loads and calls."""
    return MIN_LOADS * stats.load_ms / max(stats.loads, 1) / 1e3 + MIN_CALLS * _call_s(stats)


def replay_s(stats: SessionStats, later: Sequence[SessionStats], left_s: float) -> float:
    """Return the seconds for a model's replay, or 0 if it does not fit into those that are left.

    The models that come `later` are left what they need, as far as that fits too. The rest of the
    time is divided by the time that each took in the program.
    """
    spare_s, sharing_ms = left_s - least_s(stats) - START_S, stats.total_ms
    if spare_s < 0:
        return 0
    for other in later:
        if (needed_s := least_s(other) + START_S) <= spare_s:
            spare_s, sharing_ms = spare_s - needed_s, sharing_ms + other.total_ms
    share = stats.total_ms / sharing_ms if stats.total_ms else 1
    return least_s(stats) + START_S + spare_s * share


def replay_pass_s(stats: SessionStats, seconds: float) -> float:
    """Return the time for a pass through the timed samples, or 0 to time only a typical one."""
    several_s = least_s(stats) + (MIN_TIMED - 1) * MIN_CALLS * _call_s(stats)
    return PASS_SHARE * seconds if several_s + START_S <= seconds else 0
