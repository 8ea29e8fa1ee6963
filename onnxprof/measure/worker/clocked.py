"""Runs a session that has clock nodes, and adds up the time before each clock."""

import os
import time
from array import array
from collections.abc import Callable
from typing import Any

import numpy as np

from .clock_op import CLOCK, stamps
from .timing import timed

# If a whole turn was disturbed, single calls are tried for this long, or until this many are clean.
RETRY_S, RETRY_CALLS = 0.15, 2
Call = Callable[[], object]


def one_call(call: Call, muted: bool = False) -> Any:
    """Pairs of a time in nanoseconds and a clock's number. Its start and its return are 0."""
    CLOCK.mute(muted)
    stamps[:] = time.perf_counter_ns(), 0
    call()
    stamps.extend((time.perf_counter_ns(), 0))
    # Anything slower between two calls would leave the next one with colder caches.
    return array("q", stamps)


def turn(
    call: Call, lead_in: int, count: int, clocks: int, muting: bool
) -> tuple[dict[str, Any] | None, float]:
    """What a typical undisturbed call took, or None if there was none, and all calls' seconds.

    With `muting`, every second call has its clocks muted, which shows what they cost.
    """
    started, step = time.perf_counter(), 2 if muting else 1
    for _ in range(lead_in):
        one_call(call)
    made: list[Any] = []
    found = timed(lambda: made.append(one_call(call, len(made) % step == 1)), count * step)
    disturbed = {index - index % step for index in found["disturbed"] or ()}
    clean = [index for index in range(0, len(made), step) if index not in disturbed]
    calls = [made[index] for index in clean] or _retried(call, min(found["ms"]) / 1e3)
    result = _typical(calls, clocks) if calls else None
    if result and muting and clean:
        saved_us = [_total_us(made[index]) - _total_us(made[index + 1]) for index in clean]
        result["muting_saves_us"] = float(np.median(saved_us))
        marks_ns = [made[index + 1][4] - made[index + 1][2] for index in clean]
        result["between_marks_us"] = float(np.median(marks_ns)) / 1e3
    return result, time.perf_counter() - started


def _retried(call: Call, call_s: float) -> list[Any]:
    """A call that starts just as the scheduler hands over the core has the best chance."""
    clean: list[Any] = []
    last_start = time.perf_counter() + RETRY_S - 2 * call_s
    while time.perf_counter() < last_start and len(clean) < RETRY_CALLS:
        os.sched_yield()
        if timed(lambda: clean.append(one_call(call)), 1)["disturbed"]:
            clean.pop()
    return clean


def _total_us(call: Any) -> float:
    return float(call[-2] - call[0]) / 1e3


def _typical(calls: list[Any], clocks: int) -> dict[str, Any]:
    """The middle half is what the median latency describes, and a mean of it stays additive."""
    ends = (len(calls) + 1) // 4
    typical = sorted(calls, key=_total_us)[ends : len(calls) - ends]
    numbers = np.concatenate([each[3::2] for each in typical])
    gaps_ns = np.concatenate([np.diff(each[::2]) for each in typical])
    return {
        "us": (np.bincount(numbers, gaps_ns, clocks) / 1e3 / len(typical)).tolist(),
        "counts": (np.bincount(numbers, None, clocks) / len(typical)).tolist(),
    }
