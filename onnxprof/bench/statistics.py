"""Computes latencies and ratios of times, with 95% confidence intervals.

A benchmark runs in rounds, in which each case makes a burst of calls (a turn). Calls within a turn
are correlated, so intervals are built from rounds. A latency includes outliers and calls that other
programs disturbed. A ratio between two cases uses only undisturbed calls.
"""

import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import accumulate
from typing import Literal

import numpy as np
from msgspec.structs import replace

from onnxprof.results.measurement import Measurement, enough_clean

Verdict = Literal["faster", "slower", "same", "inconclusive"]

TAIL = 0.025
# Student's t for that tail, with 1 to 4 degrees of freedom.
_SMALL_T = 12.7062047, 4.3026527, 3.1824463, 2.7764451
# With fewer calls, the 95th percentile lies beyond the slowest one.
P95_CALLS, P99_CALLS = 20, 100
# A tail is not taken to be settled before this many calls.
SETTLED_TAIL_CALLS = 1_000
# Two processes that run the same model differ by about this much, as their memory lies differently.
SAME_WITHIN = 0.02
# The least that a machine is taken to drift between two separate runs.
DRIFT = 0.10
# Two sessions in one process can differ by nearly this much, as their memory lies differently.
SESSION_NOISE = 0.10
# Fewer processes than this say little about the variance between them, so DRIFT stands in for it.
FEW_PROCESSES = 5
STRETCHES = 6
# Two rounds can agree by chance, which would give an interval of no width.
INTERVAL_ROUNDS = 3
# A few rounds that differ can give an interval whose ends are further apart than this factor.
WIDEST = 10
# A case is busy if more than this share of its time was in disturbed calls.
BUSY = 0.3


@dataclass(frozen=True)
class Estimate:
    value: float
    low: float | None = None
    high: float | None = None

    @property
    def width(self) -> float:
        """Return the length of the interval's wider side, as a fraction of the value."""
        if self.low is None or self.high is None:
            return math.inf
        return max(self.high - self.value, self.value - self.low) / self.value

    @property
    def has_useful_interval(self) -> bool:
        """Tell whether the estimate has a confidence interval that is narrow enough to display."""
        return self.low is not None and self.high is not None and self.high <= WIDEST * self.low

    def times(self, factor: float) -> "Estimate":
        low, high = (end and end * factor for end in (self.low, self.high))
        return Estimate(self.value * factor, low, high)

    def inverse(self) -> "Estimate":
        return Estimate(1 / self.value, *(end and 1 / end for end in (self.high, self.low)))


def student_t(degrees: int, tail: float) -> float:
    """Return the critical value of Student's t distribution for an upper-tail probability."""
    if tail == TAIL and degrees <= len(_SMALL_T):
        return _SMALL_T[degrees - 1]
    # This import takes 0.15 s, which a short profile or a pass should not wait for.
    from scipy.special import stdtrit

    return float(stdtrit(degrees, 1 - tail))


def median_interval(values: Sequence[float]) -> Estimate:
    """Return the median with a 95% confidence interval from order statistics.

    Fewer than six values are too few for that, so Student's t is used.
    """
    ordered = sorted(values)
    middle = statistics.median(ordered)
    if outside := _outside(len(ordered)):
        return Estimate(middle, ordered[outside - 1], ordered[-outside])
    return _around(middle, ordered)


@cache
def _outside(count: int) -> int:
    """Return k such that the k-th smallest and k-th largest values bound the median at 95%.

    Return 0 if `count` values are too few for such an interval.
    """
    ways = accumulate(math.comb(count, below) for below in range(count))
    return sum(total / 2**count <= TAIL for total in ways)


def mean_interval(values: Sequence[float]) -> Estimate:
    """Return the geometric mean, with an interval from Student's t."""
    return _around(statistics.geometric_mean(values), values)


def _around(center: float, values: Sequence[float]) -> Estimate:
    if len(values) < 2:
        return Estimate(center)
    error = statistics.stdev(map(math.log, values)) / math.sqrt(len(values))
    factor = math.exp(student_t(len(values) - 1, TAIL) * error)
    return Estimate(center, center / factor, center * factor)


def round_medians(measurement: Measurement) -> dict[tuple[int, int], float]:
    return {(t.restart, t.round): statistics.median(t.calls_ms) for t in measurement.turns}


def latency(measurement: Measurement) -> Estimate | None:
    """Return the median of the rounds' medians, with an interval where that means something.

    On a busy machine the rounds can agree closely with each other, and all be far too slow.
    """
    if not (medians := list(round_medians(measurement).values())):
        return None
    if len(medians) < INTERVAL_ROUNDS or is_busy(measurement):
        return Estimate(statistics.median(medians))
    estimate = median_interval(medians)
    return estimate if estimate.has_useful_interval else Estimate(estimate.value)


def latency_without_copies(measurement: Measurement) -> float | None:
    turns = [turn.without_copies_ms for turn in measurement.turns if turn.without_copies_ms]
    return statistics.median(map(statistics.median, turns)) if turns else None


def copies_ms(measurement: Measurement) -> list[float | None]:
    """Return the median times to copy the inputs to the device, and to copy the outputs back."""
    turns = [turn.copies_ms for turn in measurement.turns if turn.copies_ms]
    return [statistics.median(times) for times in zip(*turns, strict=True)] or [None, None]


def idle_ms(measurement: Measurement) -> float | None:
    """Return how long the device is idle during a call, not counting host-device copies."""
    busy_us = [turn.device_busy_us for turn in measurement.overheads if turn.device_busy_us]
    call_ms = latency_without_copies(measurement)
    if not busy_us or not call_ms or is_busy(measurement):
        return None
    return max(call_ms - statistics.median(busy_us) / 1e3, 0)


def all_calls(measurement: Measurement) -> list[float]:
    """Return the duration of every timed call, in order, across all input samples."""
    turns = measurement.turns
    return [ms for turn in turns for calls in turn.samples_ms or [turn.calls_ms] for ms in calls]


def mean_ms(measurement: Measurement) -> float | None:
    calls = [time_ms for turn in measurement.turns for time_ms in turn.calls_ms]
    return statistics.fmean(calls) if calls else None


def p95(measurement: Measurement) -> float | None:
    calls = all_calls(measurement)
    if len(calls) < P95_CALLS:
        return None
    # Under load the samples are drawn by their weights already.
    if measurement.timed_samples and not measurement.load_intervals:
        weights = np.resize([sample.weight for sample in measurement.timed_samples], len(calls))
        return float(np.percentile(calls, 95, method="inverted_cdf", weights=weights))
    return float(np.percentile(calls, 95))


def p99(measurement: Measurement) -> float | None:
    """Return the p99 latency of a load test. Other benchmarks make too few calls, and give None."""
    calls = all_calls(measurement) if measurement.load_intervals else []
    return float(np.percentile(calls, 99)) if len(calls) >= P99_CALLS else None


def settled(measurements: list[Measurement]) -> bool:
    """Tell whether timing can stop, as every latency is known to within ±`SAME_WITHIN` (2%)."""
    if any(m.load_intervals and len(all_calls(m)) < SETTLED_TAIL_CALLS for m in measurements):
        return False
    estimates = map(latency, map(undisturbed, measurements))
    return all(estimate and estimate.width <= SAME_WITHIN for estimate in estimates)


def busy_share(*measurements: Measurement) -> float | None:
    """Return the fraction of call time that was in calls disturbed by other programs, or None."""
    intervals = (interval for m in measurements for interval in m.load_intervals)
    if under_load := [i.busy_share for i in intervals if i.busy_share is not None]:
        return statistics.fmean(under_load)
    turns = [turn for m in measurements for turn in m.turns if turn.disturbed is not None]
    total_ms = sum(sum(turn.calls_ms) for turn in turns)
    return max(1 - sum(sum(turn.clean_ms) for turn in turns) / total_ms, 0) if turns else None


def is_busy(*measurements: Measurement) -> bool:
    return (busy_share(*measurements) or 0) > BUSY


def undisturbed(measurement: Measurement) -> Measurement:
    """Return a copy of the measurement without the calls that other programs disturbed.

    If too few calls would remain, the copy has no calls at all.
    """
    turns = []
    for turn in measurement.turns:
        if turn.disturbed:
            passes = [ms for index, ms in enumerate(turn.samples_ms) if index not in turn.disturbed]
            turn = replace(turn, calls_ms=turn.clean_ms, samples_ms=passes, disturbed=[])
        if turn.calls_ms:
            turns.append(turn)
    enough = enough_clean(len(turns), len(measurement.turns))
    return replace(measurement, turns=turns if enough else [])


def trusted(measurement: Measurement) -> Measurement:
    """Return the measurement, without its disturbed calls if other programs disturbed many."""
    return undisturbed(measurement) if is_busy(measurement) else measurement


def were_interleaved(a: Measurement, b: Measurement) -> bool:
    return (a.case.host, a.group) == (b.case.host, b.group)


def ratio(a: Measurement, b: Measurement) -> Estimate | None:
    """Return B's latency divided by A's, or None if other programs disturbed too many calls.

    Cases timed in alternation are compared round by round. For cases timed separately, the
    confidence interval is widened for drift in the machine's speed.
    """
    first, second = round_medians(undisturbed(a)), round_medians(undisturbed(b))
    if not first or not second:
        return None
    restarts: dict[int, list[float]] = defaultdict(list)
    for key in first.keys() & second.keys() if were_interleaved(a, b) else ():
        restarts[key[0]].append(second[key] / first[key])
    if not enough_clean(sum(map(len, restarts.values())), min(len(first), len(second))):
        return _unpaired_ratio(list(first.values()), list(second.values()))
    medians = [math.exp(statistics.median(map(math.log, ratios))) for ratios in restarts.values()]
    if len(medians) > 1:
        # Each restart had new processes, so this interval covers their variance too.
        return mean_interval(medians)
    return widened(median_interval(*restarts.values()), SAME_WITHIN)


def widened(estimate: Estimate, allowance: float) -> Estimate:
    if estimate.low is None or estimate.high is None:
        return estimate
    below, above = (
        math.exp(math.hypot(math.log(end / estimate.value), math.log1p(allowance)))
        for end in (estimate.low, estimate.high)
    )
    return Estimate(estimate.value, estimate.value / below, estimate.value * above)


def _unpaired_ratio(first: list[float], second: list[float]) -> Estimate:
    value = statistics.median(second) / statistics.median(first)
    if min(len(first), len(second)) < 2:
        return Estimate(value)
    # Neighboring rounds see the same machine, so the noise is estimated from long stretches.
    logs = [
        [math.log(np.median(part)) for part in np.array_split(side, min(len(side), STRETCHES))]
        for side in (first, second)
    ]
    error = math.hypot(*(statistics.stdev(side) / math.sqrt(len(side)) for side in logs))
    factor = math.exp(student_t(sum(map(len, logs)) - 2, TAIL) * error)
    return widened(Estimate(value, value / factor, value * factor), DRIFT)


def narrower(first: Estimate | None, second: Estimate | None) -> Estimate | None:
    return second if second and (not first or second.width < first.width) else first


def one_process_ratio(a_ms: Sequence[float], b_ms: Sequence[float]) -> Estimate:
    """Return B's time divided by A's, for two sessions timed in alternation in one process."""
    ratios = [max(b, 1e-4) / max(a, 1e-4) for a, b in zip(a_ms, b_ms, strict=True)]
    return widened(median_interval(ratios), SESSION_NOISE)


def command_ratio(a_s: Sequence[float], b_s: Sequence[float]) -> Estimate | None:
    """Return B's time divided by A's, from paired runs of two commands, in seconds.

    A single pair gives no confidence interval.
    """
    ratios = [b / a for a, b in zip(a_s, b_s, strict=True) if a]
    return mean_interval(ratios) if ratios and all(ratios) else None


def command_ratio_to_decide(a_s: Sequence[float], b_s: Sequence[float]) -> Estimate | None:
    """Return B's time divided by A's from paired runs of two commands, for picking the faster.

    With few runs, the confidence interval may be narrower than that of `command_ratio`.
    """
    if not (estimate := command_ratio(a_s, b_s)) or len(a_s) >= FEW_PROCESSES:
        return estimate
    # Student's t is very wide for so few pairs, so their range and DRIFT may stand in for it.
    ratios = [b / a for a, b in zip(a_s, b_s, strict=True) if a]
    return narrower(estimate, widened(Estimate(estimate.value, min(ratios), max(ratios)), DRIFT))


def per_sample_ratio(a: Measurement, b: Measurement) -> Estimate | None:
    estimate = ratio(a, b)
    return estimate and estimate.times((a.case.batch or 1) / (b.case.batch or 1))


def verdict(estimate: Estimate | None) -> Verdict:
    if estimate is None or estimate.low is None or estimate.high is None:
        return "inconclusive"
    if estimate.low >= 1 / (1 + SAME_WITHIN) and estimate.high <= 1 + SAME_WITHIN:
        return "same"
    return "slower" if estimate.low > 1 else "faster" if estimate.high < 1 else "inconclusive"
