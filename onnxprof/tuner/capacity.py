"""Finds the highest request rate that a model can serve within limits such as --max-p99.

Requests arrive at random times. A queue simulation picks the number of concurrent callers and each
rate to try. A rate is reported only if it meets the limits with a safety margin in two load tests,
each in a new process.
"""

import contextlib
import math
import statistics
from collections.abc import Callable

from onnxprof.bench.load_statistics import likely_rate
from onnxprof.bench.statistics import P99_CALLS, all_calls, p99
from onnxprof.profiler.profile import profile_cases
from onnxprof.results.case import Case
from onnxprof.results.measurement import Measurement
from onnxprof.results.tune import Candidate, TuneRequest, with_changes
from onnxprof.runtime.deadline import Deadline, OutOfTime
from onnxprof.runtime.devices.providers import provider_named
from onnxprof.runtime.plan import Plan
from onnxprof.runtime.workers.case_workers import LOAD_INTERVAL_S
from onnxprof.tuner.candidate_builder import with_case
from onnxprof.tuner.costs import StepCosts
from onnxprof.tuner.limits import excess, excesses
from onnxprof.tuner.policy import POLICY
from onnxprof.tuner.proposers import setting, thread_counts
from onnxprof.tuner.subject import ModelSubject

# Finding a rate takes at least this many short measurements.
MIN_MEASUREMENTS = 8
# If no rate is predicted to meet the limits, this share of the back-to-back rate shows by how much.
LOW_RATE_SHARE = 0.1
# Measures a rate for a share of the time that is left.
Serve = Callable[[float, float], Measurement]


def least_s(costs: StepCosts) -> float:
    """Estimate the minimum seconds needed to find the highest sustainable request rate."""
    return MIN_MEASUREMENTS * (costs.start_s() + 2 * (LOAD_INTERVAL_S + costs.turn_s()))


def _under_load(plan: Plan, rate: float | None, workers: int | None = None) -> Plan:
    rate = rate and max(float(f"{rate:.3g}"), 0.1)
    return with_case(plan, plan.case, workers=workers or plan.case.workers, rate=rate)


def _callers(subject: ModelSubject, best: Candidate) -> list[Plan]:
    """Return plans that run `best` with different numbers of threads and concurrent callers."""
    cores, settings = subject.builder.planner.host.machine.cores, subject.recording.settings
    case, plans = subject.builder.case(best), list[Plan]()
    on_device = provider_named(case.provider).asynchronous
    for threads in settings.threads or ([case.threads or 1] if on_device else thread_counts(cores)):
        plan = subject.plan(with_changes(best, setting("threads", threads)), POLICY.pass_s)
        counts = settings.workers or ({1, 2, 4} if on_device else {max(cores // threads, 1), 2})
        plans += (_under_load(plan, None, workers) for workers in counts)
    return plans


def capacity(
    subject: ModelSubject, best: Candidate, deadline: Deadline
) -> tuple[Case, Plan | None]:
    """Find the most calls per second that the tuned model `best` can serve within the limits.

    Return the untuned model's `Case` and the tuned model's `Plan`, both set to that request rate.
    The plan is None if no rate met the limits.
    """
    request, default = subject.request, subject.plan((), POLICY.pass_s)

    def measured(plans: list[Plan], share: float) -> list[Measurement]:
        # A low rate needs longer to make enough calls for its tail.
        tail_s = 1.5 * P99_CALLS / (plans[0].case.rate or math.inf)
        seconds = max(share * deadline.left_s, min(tail_s, 2 * share * deadline.left_s))
        return profile_cases(plans, subject.schedule(seconds), subject.context, subject.keep)

    def serve(rate: float, share: float) -> Measurement:
        return measured([_under_load(plans[index], rate)], share)[0]

    plans = _callers(subject, best)
    able = [
        (_safe_rate(served, request), -statistics.fmean(all_calls(served)), index)
        for index, served in enumerate(measured(plans, POLICY.rate_try_share))
        if served.turns and excesses(served, request).get("--max-memory", 0) <= 1
    ]
    if not able:
        return default.case, None
    safe_rate, minus_call_ms, index = max(able)
    first_rate = safe_rate or LOW_RATE_SHARE * 1e3 / -minus_call_ms
    if not (rate := confirmed_rate(serve, first_rate, request, subject.recording.note)):
        return default.case, None
    winner, default = _under_load(plans[index], rate), _under_load(default, rate, workers=1)
    if default.case != winner.case:
        # The claim stands even if the default's figures at that rate are cut short.
        with contextlib.suppress(OutOfTime):
            measured([default], POLICY.rate_confirmation_share)
    return default.case, winner


def _safe_rate(served: Measurement, request: TuneRequest) -> float:
    """Return the most calls per second that meet --max-p99 with a margin in a queue simulation."""
    if not (served.load_intervals and (limit_ms := request.max_p99_ms)):
        return 0
    with_headroom = likely_rate(served, POLICY.p99_headroom * limit_ms)
    return min(with_headroom, likely_rate(served, limit_ms, POLICY.slowdown))


def _has_margin(served: Measurement, request: TuneRequest) -> bool:
    assert served.case.rate
    if excess(served, request) > 1 or excesses(served, request)["--max-p99"] > POLICY.p99_headroom:
        return False
    return served.case.rate <= POLICY.close_rates * _safe_rate(served, request)


def _estimated_rate(serve: Serve, rate: float, request: TuneRequest) -> float:
    """Estimate the highest sustainable calls per second by short load tests, starting at `rate`."""
    passed, missed = 0.0, math.inf
    for _ in range(POLICY.most_rate_tries):
        served = serve(rate, POLICY.rate_try_share)
        passed, missed = (rate, missed) if _has_margin(served, request) else (passed, rate)
        safe = _safe_rate(served, request)
        rate = max(min(safe or rate / 2, missed * POLICY.back_off, 2 * rate), passed)
        if rate < passed * POLICY.close_rates or not served.may_run:
            break
    return passed or rate


def confirmed_rate(
    serve: Serve, first: float, request: TuneRequest, note: Callable[[str], None]
) -> float:
    """Return a rate, in calls per second, that met the limits with a margin in two load tests.

    Return 0 if no rate passed twice in a row. The rate is estimated by short tests and then only
    lowered, because raising it until a test fails would favour lucky runs.
    """
    assert request.max_p99_ms
    rate, runs = _estimated_rate(serve, first, request), 0
    for _ in range(POLICY.most_rate_confirmations):
        served = serve(rate, POLICY.rate_confirmation_share)
        if excess(served, request) <= 1 and p99(served) is None:
            why = "too few calls for a p99. Raise --budget"
            note(f"{rate:.3g} calls a second is not confirmed: {why}.")
            return 0
        if not _has_margin(served, request):
            safe = _safe_rate(served, request)
            rate, runs = max(min(safe, POLICY.back_off * rate), rate / 2), 0
        elif (runs := runs + 1) == 2:
            return rate
    note(
        f"No rate of calls met --max-p99 with a safety margin. The p99 must stay within "
        f"{POLICY.p99_headroom * request.max_p99_ms:g} ms in two runs, and within the limit "
        f"if calls take {POLICY.slowdown - 1:.0%} longer. Raise --max-p99, or close other programs."
    )
    return 0
