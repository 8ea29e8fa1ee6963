"""Runs a model that has clock (timestamp) nodes, and adds up the time between the timestamps."""

import os
import time
from array import array
from collections.abc import Callable
from typing import Any

import numpy as np

from .call_timer import timed
from .clock_op import CLOCK, stamps

# If a whole turn was disturbed, single calls are tried for this long, or until this many are clean.
RETRY_S, RETRY_CALLS = 0.15, 2
# Each sample's own times are kept for this many turns.
KEPT_TURNS = 9
Call = Callable[[], object]


def one_call(call: Call, muted: bool = False) -> Any:
    """Run the model once, and return its timestamps as [ns, clock node id, ns, clock node id, ...].

    The first and last pairs mark the start and end of the call, and have the id 0.
    """
    CLOCK.mute(muted)
    stamps[:] = time.perf_counter_ns(), 0
    call()
    stamps.extend((time.perf_counter_ns(), 0))
    # Anything slower between two calls would leave the next one with colder caches.
    return array("q", stamps)


def one_pass(calls: list[Call], muted: bool = False) -> list[Any]:
    return [one_call(call, muted) for call in calls]


class ClockedCalls:
    """Times kernels with timestamp nodes, as a weighted mean over the input samples."""

    def __init__(self, calls: list[Call], weights: list[float]) -> None:
        self._calls, self._weights = calls, weights
        # For each clean turn of many samples: each sample's time before each clock, and its counts.
        self._by_sample: list[Any] = []

    def order(self) -> list[int]:
        """Run each input sample once, and return the timestamp nodes' ids in order of first use."""
        calls = one_pass(self._calls)
        return list(dict.fromkeys(number for call in calls for number in call[1::2]))

    def turn(
        self, lead_in: int, count: int, clocks: int, muting: bool
    ) -> tuple[dict[str, Any] | None, float]:
        """Run all input samples `count` times. Return (mean timestamp intervals, seconds spent).

        The first item is None if other programs disturbed every repetition. With `muting`, each
        repetition is run again with timestamps off, to measure their overhead.
        """
        started, step = time.perf_counter(), 2 if muting else 1
        for _ in range(lead_in):
            one_pass(self._calls)
        made: list[Any] = []
        timings = timed(
            lambda: made.append(one_pass(self._calls, len(made) % step == 1)), count * step
        )
        disturbed = {index - index % step for index in timings["disturbed"] or ()}
        clean = [index for index in range(0, len(made), step) if index not in disturbed]
        passes = [made[index] for index in clean] or self._retried(min(timings["ms"]) / 1e3)
        result = self._typical(passes, clocks) if passes else None
        if result and muting and clean:
            saved_us = [self._total_us(made[i]) - self._total_us(made[i + 1]) for i in clean]
            result["muting_saves_us"] = float(np.median(saved_us))
            marks_ns = [call[4] - call[2] for index in clean for call in made[index + 1]]
            result["between_marks_us"] = float(np.median(marks_ns)) / 1e3
        return result, time.perf_counter() - started

    def of_samples(self, samples: list[int]) -> Any:
        """For each of these input samples, return two lists that are indexed by timestamp node.

        They hold the median µs since the previous timestamp, and how often the node ran in a call.
        """
        if not self._by_sample:
            return None
        return np.median([turn[samples] for turn in self._by_sample], axis=0).tolist()

    def _retried(self, pass_s: float) -> list[Any]:
        """Rerun the input samples briefly, and return the timestamps of the undisturbed runs."""
        clean: list[Any] = []
        last_start = time.perf_counter() + RETRY_S - 2 * pass_s
        while time.perf_counter() < last_start and len(clean) < RETRY_CALLS:
            os.sched_yield()
            if timed(lambda: clean.append(one_pass(self._calls)), 1)["disturbed"]:
                clean.pop()
        return clean

    def _total_us(self, calls: list[Any]) -> float:
        return float(np.dot([call[-2] - call[0] for call in calls], self._weights)) / 1e3

    def _typical(self, passes: list[Any], clocks: int) -> dict[str, Any]:
        """Return the mean µs before each timestamp node, and how often it runs in a call.

        The fastest and slowest quarter of the passes are left out. Unlike medians, these means add
        up to the time of a call.
        """
        ends = (len(passes) + 1) // 4
        typical = sorted(passes, key=self._total_us)[ends : len(passes) - ends]
        sums = [_sums(calls, clocks) for calls in zip(*typical, strict=True)]
        by_sample = np.array(sums) / len(typical)
        if len(by_sample) > 1:
            self._by_sample = [*self._by_sample[1 - KEPT_TURNS :], by_sample.astype(np.float32)]
        us, counts = np.tensordot(self._weights, by_sample, 1)
        return {"us": us.tolist(), "counts": counts.round(9).tolist()}


def _sums(calls: Any, clocks: int) -> Any:
    numbers = np.concatenate([call[3::2] for call in calls])
    gaps_ns = np.concatenate([np.diff(call[::2]) for call in calls])
    return np.bincount(numbers, gaps_ns, clocks) / 1e3, np.bincount(numbers, None, clocks)
