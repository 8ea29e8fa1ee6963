"""Judges the settings that `tune` tried against its goal and its limits."""

import math

from onnxprof.analysis.statistics import all_calls, latency, p95, p99, trusted, undisturbed
from onnxprof.analysis.wording import number, percent
from onnxprof.measure.providers import CPU, is_cpu
from onnxprof.results.recording import Measurement, Search, Status

# If the winner's time changes by more than this factor when it is confirmed, the row of a case
# that it beat earlier can look better than its own.
DRIFT = 1.05
# A case this much worse than the best, or this far over a limit, has clearly lost.
LOSER_FACTOR = 1.3
# Within this factor of the best, the simpler setting wins.
TIE = 1.03
# A limit of 0, or a figure that is unknown, gives a multiple that is not worth printing.
FAR_OVER = 1e6


def cost_ms(measurement: Measurement, search: Search) -> float:
    """What the goal minimises: the time for a call, or for a sample."""
    estimate = latency(undisturbed(measurement))
    samples = measurement.case.batch or 1 if search.goal == "throughput" else 1
    return estimate.value / samples if estimate else math.inf


def tail_ms(measurement: Measurement) -> float:
    """The 95th percentile. With too few calls for one, the slowest call stands in."""
    calls = trusted(measurement)
    return p95(calls) or max(all_calls(calls), default=math.inf)


def excess(measurement: Measurement, search: Search) -> float:
    """Its worst figure as a multiple of that figure's limit. At 1 or less it meets every limit."""
    return max(excesses(measurement, search).values(), default=0.0)


def excesses(measurement: Measurement, search: Search) -> dict[str, float]:
    """Each limit's flag, with the figure as a multiple of that limit."""
    if measurement.status is not Status.OK or measurement.overload:
        return {"": math.inf}
    error = measurement.output_error
    if error is None:
        # The user's own model on the CPU is what errors are measured against.
        unchanged = is_cpu(measurement.case.provider or CPU.name) and not measurement.case.fixes
        error = 0.0 if unchanged else math.inf
    found = {}
    if search.max_p95_ms:
        found["--max-p95"] = tail_ms(measurement) / search.max_p95_ms
    if search.max_p99_ms and measurement.case.rate:
        slowest_ms = p99(measurement) or max(all_calls(measurement), default=math.inf)
        found["--max-p99"] = slowest_ms / search.max_p99_ms
    if search.max_error is not None:
        found["--max-error"] = error / max(search.max_error, 1e-30)
    if search.max_memory_mb:
        found["--max-memory"] = (measurement.peak_rss_mb or math.inf) / search.max_memory_mb
    return found


def over_limits(measurement: Measurement, search: Search) -> str:
    """Which limits it breaks, and by how much. Empty if it meets them all."""
    return " and ".join(
        f"over {flag} by {percent(factor - 1)}"
        if factor < FAR_OVER
        else f"far over {flag}"
        if flag
        else "not usable"
        for flag, factor in excesses(measurement, search).items()
        if factor > 1
    )


def _least_ms(measurements: list[Measurement], search: Search) -> float | None:
    return min((cost_ms(m, search) for m in measurements if excess(m, search) <= 1), default=None)


def ranked(measurements: list[Measurement], search: Search) -> list[Measurement]:
    """The best first. Those that tie keep their order, with smaller batches ahead."""
    level_ms = TIE * (_least_ms(measurements, search) or 0)

    def key(m: Measurement) -> tuple[float, ...]:
        return max(excess(m, search), 1), max(cost_ms(m, search), level_ms), m.case.batch or 1

    return sorted(measurements, key=key)


def is_untold(measurement: Measurement) -> bool:
    """Whether it ran, but with too few undisturbed calls to be judged."""
    ran = measurement.status is Status.OK and not measurement.overload
    return ran and not undisturbed(measurement).turns


def clear_losers(measurements: list[Measurement], search: Search) -> list[Measurement]:
    if not (measurements := [each for each in measurements if not is_untold(each)]):
        return []
    least_ms = _least_ms(measurements, search) or math.inf
    nearest = max(min(excess(m, search) for m in measurements), 1)
    return [
        m
        for m in measurements
        if cost_ms(m, search) > LOSER_FACTOR * least_ms
        or excess(m, search) > LOSER_FACTOR * nearest
    ]


def drift_note(searched: Measurement, confirmed: Measurement) -> str | None:
    """Warns when the winner's confirmed time is no longer comparable with the short trials."""
    before, after = latency(trusted(searched)), latency(trusted(confirmed))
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
        if (estimate := latency(trusted(m)))
    )
    kept, best_rate = [], 0.0
    for _, rate, index in points:
        if rate > best_rate:
            kept.append(index)
            best_rate = rate
    return kept
