"""Runs a model that has clock (timestamp) nodes, and adds up the time between the timestamps."""

import itertools
import time
from array import array
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .call_timer import timed
from .clock_op import CLOCK, MARK, Mode, cpu_stamps, stamps

# Each sample's own times are kept for this many turns.
KEPT_TURNS = 9
Call = Callable[[], object]


class Stamps(NamedTuple):
    """One call's timestamps. The first and last mark its start and end, and have the id 0."""

    # [ns, clock node id, ns, clock node id, ...]
    wall: Any
    # The calling thread's processor time at each of them, if that was asked for.
    cpu: Any


def one_call(call: Call, mode: Mode = "plain") -> Stamps:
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
    return [one_call(call, mode) for call in calls]


class QuickestTimes:
    """Keeps the least time before each clock, over calls that other programs disturbed.

    A kernel that outlasts a time slice is never undisturbed. So its time is capped at the calling
    thread's mean processor time, which leaves out that thread's waits for a core.
    """

    def __init__(self, samples: int, clocks: int) -> None:
        # These have a row for the even passes and one for the odd passes.
        self._least_us = np.full((2, samples, clocks), np.inf)
        self._cpu_us, self._cpu_passes = np.zeros((2, samples, clocks)), np.zeros((2, 1, 1))
        self._counts, self._passes = np.zeros((samples, clocks)), 0

    def add(self, calls: list[Stamps]) -> None:
        half, clocks = self._passes % 2, self._counts.shape[1]
        us, counts = np.array([_sums([call], clocks) for call in calls]).swapaxes(0, 1)
        self._least_us[half] = np.minimum(self._least_us[half], us)
        self._counts += counts
        self._passes += 1
        if all(2 * len(call.cpu) == len(call.wall) for call in calls):
            sums_ns = [np.bincount(c.wall[3::2], np.diff(c.cpu), clocks) for c in calls]
            self._cpu_us[half] += np.array(sums_ns) / 1e3
            self._cpu_passes[half] += 1

    def reading(self, weights: list[float]) -> dict[str, Any]:
        """Return the µs before each clock over all the passes, and over each half of them."""

        def estimate(halves: slice) -> list[float]:
            us = self._least_us[halves].min(axis=0)
            if passes := self._cpu_passes[halves].sum():
                us = np.minimum(us, self._cpu_us[halves].sum(axis=0) / passes)
            return list(np.dot(weights, us))

        halves = [slice(0, 1), slice(1, 2)][: self._passes]
        return {
            "us": estimate(slice(2)),
            "halves_us": list(map(estimate, halves)),
            "counts": np.dot(weights, self._counts / self._passes).round(9).tolist(),
            "calls": self._passes,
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
            self._quickest = QuickestTimes(len(self._calls), clocks)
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
