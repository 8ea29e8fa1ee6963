"""Judges the settings that `tune` tried against its goal and its limits."""

import math

from onnxprof.analysis.statistics import all_calls, latency, p95
from onnxprof.analysis.wording import number
from onnxprof.results.recording import Measurement, Search

# A winner whose time moved by more than this factor can look beaten by a trial that it beat.
DRIFT = 1.05


def cost_ms(measurement: Measurement, search: Search) -> float:
    """What the goal minimises: the time for a call, or for a sample."""
    estimate = latency(measurement)
    samples = measurement.case.batch or 1 if search.goal == "throughput" else 1
    return estimate.value / samples if estimate else math.inf


def tail_ms(measurement: Measurement) -> float:
    """The 95th percentile. With too few calls for one, the slowest call stands in."""
    return p95(measurement) or max(all_calls(measurement), default=math.inf)


def excess(measurement: Measurement, search: Search) -> float:
    """The largest of its figures as a multiple of the limit on it. Up to 1 meets them all."""
    if measurement.status != "ok":
        return math.inf
    error = measurement.output_error or 0.0
    return max(
        tail_ms(measurement) / search.max_p95_ms if search.max_p95_ms else 0.0,
        error / max(search.max_error, 1e-30) if search.max_error is not None else 0.0,
    )


def drift_note(trial: Measurement, confirmed: Measurement) -> str | None:
    """Warns when the winner's confirmed time is no longer comparable with the short trials."""
    before, after = latency(trial), latency(confirmed)
    if not before or not after or 1 / DRIFT <= after.value / before.value <= DRIFT:
        return None
    return (
        f"Speed drifted: the best took {number(before.value)} ms in its short trial and "
        f"{number(after.value)} ms when confirmed. It was chosen in turns with its rivals, so "
        "do not rank it against their rows."
    )


def frontier(measurements: dict[int, Measurement]) -> list[int]:
    """The cases that no other beats in both latency and throughput, the quickest first."""
    points = sorted(
        (estimate.value, (m.case.batch or 1) / estimate.value, index)
        for index, m in measurements.items()
        if (estimate := latency(m))
    )
    kept, best_rate = [], 0.0
    for _, rate, index in points:
        if rate > best_rate:
            kept.append(index)
            best_rate = rate
    return kept
