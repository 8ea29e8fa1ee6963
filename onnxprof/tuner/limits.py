"""Compares measurements by latency or throughput, and checks them against the user's limits."""

import math

from msgspec.structs import replace

from onnxprof.bench import statistics
from onnxprof.bench.number_format import percent
from onnxprof.bench.statistics import DRIFT, FEW_PROCESSES, Estimate
from onnxprof.results.case import Case
from onnxprof.results.measurement import Measurement, Status
from onnxprof.results.tune import TuneRequest
from onnxprof.runtime.devices.providers import CPU, is_cpu
from onnxprof.runtime.output_error import ROUNDING
from onnxprof.tuner.fixes import SPINNING

# An accuracy loss up to this is rounding.
NO_DROP = 1e-6
# A limit of 0, or a figure that is unknown, gives a multiple that is not worth printing.
FAR_OVER = 1e6


def cost_ratio(a: Measurement, b: Measurement, request: TuneRequest) -> tuple[Estimate | None, str]:
    """Return (time of `b` / time of `a`, the name of any fallback used to compute that ratio).

    Times are per sample if the goal is throughput, and otherwise per call. The name is normally "".
    If other programs disturbed too many calls, it can be "processor time" or "disturbed calls".
    Both fallbacks need the same pool of threads.
    """
    estimate, basis = statistics.ratio(a, b), ""
    if 1 < len({turn.restart for turn in b.turns}) < FEW_PROCESSES:
        # So few processes say little about the noise, so a fixed allowance is made for it.
        pooled = statistics.ratio(_as_one_process(a), _as_one_process(b))
        estimate = statistics.narrower(estimate, pooled and statistics.widened(pooled, DRIFT))
    alike = has_same_pool(a.case, b.case)
    is_open = statistics.verdict(estimate) == "inconclusive"
    if is_open and (statistics.is_busy(a) or statistics.is_busy(b)) and alike:
        one_thread = a.case.threads == 1 and is_cpu(a.case.provider)
        by_processor = one_thread and all(turn.cpu_ms for turn in a.turns)
        other = statistics.ratio(_as_clean(a, by_processor), _as_clean(b, by_processor))
        if other and not by_processor:
            other = statistics.widened(other, DRIFT)
        if statistics.narrower(estimate, other) is not estimate:
            estimate, basis = other, "processor time" if by_processor else "disturbed calls"
    per_sample = (a.case.batch or 1) / (b.case.batch or 1) if request.goal == "throughput" else 1.0
    return estimate and estimate.times(per_sample), basis


def has_same_pool(a: Case, b: Case) -> bool:
    """Return whether two cases use threads alike. A busy machine favours few, and sleeping ones."""
    pools = {(x.provider, x.threads, dict(x.options).get(SPINNING)) for x in (a, b)}
    return len(pools) == 1


def _as_one_process(timed: Measurement) -> Measurement:
    turns = [replace(t, restart=0, round=t.round * FEW_PROCESSES + t.restart) for t in timed.turns]
    return replace(timed, turns=turns)


def _as_clean(measurement: Measurement, by_processor: bool) -> Measurement:
    turns = [
        replace(turn, calls_ms=[turn.cpu_ms] if by_processor else turn.calls_ms, disturbed=None)
        for turn in measurement.turns
    ]
    return replace(measurement, turns=turns)


def tail_ms(measurement: Measurement) -> float:
    """Return the p95 latency, or the slowest call's latency if there are too few calls."""
    calls = measurement if lacks_clean_calls(measurement) else statistics.trusted(measurement)
    return statistics.p95(calls) or max(statistics.all_calls(calls), default=math.inf)


def excess(measurement: Measurement, request: TuneRequest) -> float:
    """Return the largest ratio of a measured value to its limit. At most 1 means all are met."""
    return max(excesses(measurement, request).values(), default=0.0)


def excesses(measurement: Measurement, request: TuneRequest) -> dict[str, float]:
    """Map each limit's flag to measured value / limit, as in {"--max-p95": 1.2}."""
    if measurement.status is not Status.OK or measurement.overload:
        return {"": math.inf}
    error = measurement.output_error
    if error is None:
        # The user's own file on the CPU is what errors are measured against. A fix that leaves the
        # file alone sets one session option instead.
        case = measurement.case
        unchanged = is_cpu(case.provider or CPU.name) and len(case.fixes) == len(case.options)
        error = 0.0 if unchanged else math.inf
    multiples = {}
    if request.max_p95_ms:
        multiples["--max-p95"] = tail_ms(measurement) / request.max_p95_ms
    if request.max_p99_ms and measurement.case.rate:
        calls_ms = statistics.all_calls(measurement)
        slowest_ms = statistics.p99(measurement) or max(calls_ms, default=math.inf)
        multiples["--max-p99"] = slowest_ms / request.max_p99_ms
    if request.max_error is not None:
        multiples["--max-error"] = error / max(request.max_error, 1e-30)
    if request.max_drop is not None:
        drop = measurement.score.drop if measurement.score else 0 if error <= ROUNDING else math.inf
        multiples["--max-drop"] = drop / (request.max_drop + NO_DROP)
    if request.max_memory_mb:
        multiples["--max-memory"] = (measurement.peak_rss_mb or math.inf) / request.max_memory_mb
    return multiples


def over_limits(measurement: Measurement, request: TuneRequest) -> str:
    """Say which limits a measurement breaks and by how much, or return "" if it meets them all."""
    texts = []
    for flag, factor in excesses(measurement, request).items():
        if factor >= FAR_OVER:
            texts.append(f"far over {flag}" if flag else "not usable")
        elif factor > 1:
            texts.append(f"over {flag} by {percent(factor - 1)}")
    return " and ".join(texts)


def lacks_clean_calls(measurement: Measurement) -> bool:
    """Return whether a benchmark ran, but other programs disturbed too many of its calls."""
    ran = measurement.status is Status.OK and not measurement.overload
    return ran and not statistics.undisturbed(measurement).turns


def latency_pareto_front(measurements: dict[int, Measurement]) -> list[int]:
    """Return the keys of the measurements that are Pareto-optimal in latency and throughput.

    The one with the lowest latency comes first.
    """
    points = sorted(
        (estimate.value, (m.case.batch or 1) / estimate.value, index)
        for index, m in measurements.items()
        if (estimate := statistics.latency(statistics.trusted(m)))
    )
    kept, best_rate = [], 0.0
    for _, rate, index in points:
        if rate > best_rate:
            kept.append(index)
            best_rate = rate
    return kept
