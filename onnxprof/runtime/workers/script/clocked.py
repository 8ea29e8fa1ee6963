"""Runs a model that has clock (timestamp) nodes, and adds up the time between the timestamps."""

import itertools
import time
from array import array
from collections import deque
from typing import Any, NamedTuple

import numpy as np

from .call_timer import timed
from .clock_op import CLOCK, MARK, Mode, cpu_stamps, stamps
from .feeds import Call

# Each sample's own times are kept for this many turns.
KEPT_TURNS = 9
# The quickest times come from at most this many passes through the samples.
KEPT_PASSES = 96
# Times this close to a kernel's quickest were undisturbed too. The minimum would understate
# small kernels, which on several threads vary by about this much.
JITTER_US = 10.0


class Stamps(NamedTuple):
    """One call's timestamps. The first and last mark its start and end, and have the id 0."""

    # [ns, clock node id, ns, clock node id, ...]
    wall: Any
    # The calling thread's processor time at each of them, if that was asked for.
    cpu: Any


def _one_call(call: Call, mode: Mode) -> Stamps:
    CLOCK.set_mode(mode)
    MARK.set_mode("plain" if mode == "muted" else mode)
    cpu_stamps[:] = [time.thread_time_ns()] if mode == "with_cpu" else ()
    stamps[:] = time.perf_counter_ns(), 0
    call()
    stamps.extend((time.perf_counter_ns(), 0))
    cpu_stamps.extend([time.thread_time_ns()] if mode == "with_cpu" else ())
    # Anything slower between two calls would leave the next one with colder caches.
    return Stamps(array("q", stamps), array("q", cpu_stamps))


def one_pass(calls: list[Call], mode: Mode = "plain") -> list[Stamps]:
    return [_one_call(call, mode) for call in calls]


class QuickestTimes:
    """Finds the least time before each clock, over calls that other programs disturbed.

    A kernel that outlasts a time slice is never undisturbed. So its time is capped at the calling
    thread's mean processor time, which leaves out that thread's waits for a core.
    """

    def __init__(self, clocks: int) -> None:
        self._clocks = clocks
        # For each pass, these have a row for each input sample. Unknown processor times are NaN.
        self._wall_us: deque[Any] = deque(maxlen=KEPT_PASSES)
        self._cpu_us: deque[Any] = deque(maxlen=KEPT_PASSES)
        self._counts: deque[Any] = deque(maxlen=KEPT_PASSES)

    def add(self, calls: list[Stamps]) -> None:
        sums = np.array([_sums([call], self._clocks) for call in calls], np.float32)
        cpu_us = np.full_like(sums[:, 0], np.nan)
        if all(2 * len(call.cpu) == len(call.wall) for call in calls):
            cpu_us[:] = [
                np.bincount(c.wall[3::2], np.diff(c.cpu), self._clocks) / 1e3 for c in calls
            ]
        self._wall_us.append(sums[:, 0])
        self._counts.append(sums[:, 1])
        self._cpu_us.append(cpu_us)

    def reading(self, weights: list[float]) -> dict[str, Any]:
        """Return the µs before each clock over all the passes, and over each half of them."""
        wall_us, cpu_us = np.array(self._wall_us), np.array(self._cpu_us)

        def estimate(passes: slice) -> list[float]:
            wall, cpu = wall_us[passes], cpu_us[passes]
            us = wall.mean(axis=0, where=wall <= wall.min(axis=0) + JITTER_US)
            if len(cpu := cpu[~np.isnan(cpu[:, 0, 0])]):
                us = np.minimum(us, cpu.mean(axis=0))
            return list(np.dot(weights, us))

        halves = [slice(first, None, 2) for first in range(min(len(wall_us), 2))]
        return {
            "us": estimate(slice(None)),
            "halves_us": list(map(estimate, halves)),
            "counts": np.dot(weights, np.mean(self._counts, axis=0, dtype=float)).round(9).tolist(),
            "calls": len(wall_us),
        }


class ClockedCalls:
    """Times kernels with timestamp nodes, as a weighted mean over the input samples."""

    def __init__(self, calls: list[Call], weights: list[float]) -> None:
        self._calls, self._weights = calls, weights
        # For each clean turn of many samples: each sample's time before each clock, and its counts.
        self._by_sample: list[Any] = []
        self._quickest: QuickestTimes | None = None

    def order(self) -> list[int]:
        """Run each input sample once, and return the timestamp nodes' ids in order of first use."""
        calls = one_pass(self._calls)
        return list(dict.fromkeys(number for call in calls for number in call.wall[1::2]))

    def turn(self, lead_in: int, count: int, clocks: int, mode: Mode) -> dict[str, Any]:
        """Run all input samples `count` times, and return the times between their timestamps.

        "typical" has the means of the undisturbed repetitions, if there were any. "quickest" has
        the least times so far, once a whole turn has been disturbed. In the mode "muted", each
        repetition is run with timestamps and then without, to measure their overhead.
        """
        started = time.perf_counter()
        modes: list[Mode] = ["plain", mode] if mode == "muted" else [mode]
        for _ in range(lead_in):
            one_pass(self._calls)
        made: list[list[Stamps]] = []
        step, cycle = len(modes), itertools.cycle(modes)
        timings = timed(lambda: made.append(one_pass(self._calls, next(cycle))), count * step)
        disturbed = {index - index % step for index in timings["disturbed"] or ()}
        clean = [index for index in range(0, len(made), step) if index not in disturbed]
        typical = self._typical([made[index] for index in clean], clocks) if clean else None
        if typical and mode == "muted":
            saved_us = [self._total_us(made[i]) - self._total_us(made[i + 1]) for i in clean]
            typical["muting_saves_us"] = float(np.median(saved_us))
            marks_ns = [c.wall[4] - c.wall[2] for index in clean for c in made[index + 1]]
            typical["between_marks_us"] = float(np.median(marks_ns)) / 1e3
        if not clean and not self._quickest:
            self._quickest = QuickestTimes(clocks)
        if quickest := self._quickest:
            for calls in made[::step]:
                quickest.add(calls)
        return {
            "typical": typical,
            "quickest": quickest and quickest.reading(self._weights),
            "spent_s": time.perf_counter() - started,
        }

    def of_samples(self, samples: list[int]) -> Any:
        """For each of these input samples, return two lists that are indexed by timestamp node.

        They hold the median µs since the previous timestamp, and how often the node ran in a call.
        """
        if not self._by_sample:
            return None
        return np.median([turn[samples] for turn in self._by_sample], axis=0).tolist()

    def _total_us(self, calls: list[Any]) -> float:
        return float(np.dot([c.wall[-2] - c.wall[0] for c in calls], self._weights)) / 1e3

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
    numbers = np.concatenate([call.wall[3::2] for call in calls])
    gaps_ns = np.concatenate([np.diff(call.wall[::2]) for call in calls])
    return np.bincount(numbers, gaps_ns, clocks) / 1e3, np.bincount(numbers, None, clocks)
