"""Summarizes a load test, and estimates how many requests per second a model can serve."""

import heapq
import statistics
from collections.abc import Sequence

import numpy as np

from onnxprof.results.measurement import Measurement

SIMULATED_CALLS = 20_000


def runs_ms(measurement: Measurement) -> list[float]:
    return [ms for interval in measurement.load_intervals for ms in interval.runs_ms]


def load_figures(measurement: Measurement) -> dict[str, float | None]:
    """Return a load test's table columns: throughput, queueing and run times, and CPU use."""
    if not (intervals := measurement.load_intervals):
        names = "served_per_s waiting_ms running_ms back_to_back_ms cpu_cores"
        return dict.fromkeys(names.split())
    span_s = sum(interval.span_s for interval in intervals)
    waits_ms = [ms for interval in intervals for ms in interval.waits_ms]
    return {
        "served_per_s": len(waits_ms) / span_s,
        "waiting_ms": None if measurement.overload else statistics.fmean(waits_ms),
        "running_ms": statistics.fmean(runs_ms(measurement)),
        "back_to_back_ms": statistics.median(interval.back_to_back_ms for interval in intervals),
        "cpu_cores": sum(interval.cpu_s for interval in intervals) / span_s,
    }


def simulated_p99(times_ms: Sequence[float], workers: int, rate: float) -> float:
    """Return the p99 latency in ms of a simulated queue that gets `rate` requests per second.

    `times_ms` holds the time that each request takes to run, in order of arrival.
    """
    due = np.random.default_rng(0).exponential(1e3 / rate, SIMULATED_CALLS).cumsum()
    free, ends = [0.0] * workers, []
    for due_ms, run_ms in zip(due.tolist(), np.resize(times_ms, len(due)).tolist(), strict=True):
        ends.append(max(due_ms, free[0]) + run_ms)
        heapq.heapreplace(free, ends[-1])
    return float(np.percentile(ends - due, 99))


def likely_rate(measurement: Measurement, max_p99_ms: float, slowdown: float = 1) -> float:
    """Return the most requests per second at which the simulated p99 latency is within the limit.

    Each measured call time is first multiplied by `slowdown`.
    """
    times_ms = [slowdown * ms for ms in runs_ms(measurement)]
    workers = measurement.case.workers or 1
    low, high = 0.0, workers * 1e3 / statistics.fmean(times_ms)
    for _ in range(8):
        rate = (low + high) / 2
        within = simulated_p99(times_ms, workers, rate) <= max_p99_ms
        low, high = (rate, high) if within else (low, rate)
    return low
