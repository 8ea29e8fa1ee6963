"""Finds the highest rate of calls, arriving at random, that a setting serves within its limits.

A simulated queue picks the number of callers and each rate to try. A rate is claimed only if it
holds with room to spare in two separate runs, each in a new process.
"""

import contextlib
import math
from collections.abc import Callable

from msgspec import structs

from onnxprof.bench.load_statistics import likely_rate
from onnxprof.bench.statistics import P99_CALLS, all_calls, p99
from onnxprof.profiler.profile import profile_cases
from onnxprof.results.case import Case
from onnxprof.results.measurement import Measurement
from onnxprof.results.recording import TuneRecording
from onnxprof.results.tune import Candidate, TuneRequest, with_changes
from onnxprof.runtime.deadline import Deadline, OutOfTime
from onnxprof.runtime.devices.providers import provider_named
from onnxprof.runtime.plan import Plan
from onnxprof.runtime.workers.case_workers import LOAD_INTERVAL_S
from onnxprof.tuner.costs import Costs
from onnxprof.tuner.limits import excess, excesses
from onnxprof.tuner.policy import POLICY
from onnxprof.tuner.proposers import setting, thread_counts
from onnxprof.tuner.subject import PASS_S, ModelSubject

# Finding a rate takes at least this many short measurements.
LEAST_MEASUREMENTS = 8
# If no rate should hold, this share of the back-to-back rate is tried, to show by how much.
TRICKLE = 0.1
# Measures a rate for a share of the time that is left.
Serve = Callable[[float, float], Measurement]


def least_s(costs: Costs) -> float:
    """The time without which no rate can be found."""
    return LEAST_MEASUREMENTS * (costs.start_s() + 2 * (LOAD_INTERVAL_S + costs.turn_s()))


def under_load(plan: Plan, workers: int, rate: float | None) -> Plan:
    case = structs.replace(plan.case, workers=workers, rate=rate and max(float(f"{rate:.3g}"), 0.1))
    return plan.knowing(structs.replace(plan.measurement, case=case))


def _callers(
    subject: ModelSubject, best: Candidate, recording: TuneRecording
) -> list[tuple[Plan, int]]:
    """The best at each thread count, with each number of callers that is worth trying."""
    cores, settings = subject.builder.planner.host.machine.cores, recording.settings
    case = subject.builder.case(best)
    on_device = provider_named(case.provider).asynchronous
    counts = settings.threads or ([case.threads or 1] if on_device else thread_counts(cores))
    return [
        (subject.plan(with_changes(best, setting("threads", threads)), PASS_S), workers)
        for threads in counts
        for workers in settings.workers
        or ({1, 2, 4} if on_device else {max(cores // threads, 1), 2})
    ]


def capacity(
    subject: ModelSubject, best: Candidate, recording: TuneRecording, deadline: Deadline
) -> tuple[Case, Plan | None]:
    """The default's case and the winner's plan, each under the load that was held."""
    request, default = recording.request, subject.plan((), PASS_S)
    assert request.max_p99_ms
    limit_ms, settings = request.max_p99_ms, _callers(subject, best, recording)

    def measured(plans: list[Plan], share: float) -> list[Measurement]:
        # A low rate needs longer to make enough calls for its tail.
        tail_s = 1.5 * P99_CALLS / (plans[0].case.rate or math.inf)
        seconds = max(share * deadline.left_s, min(tail_s, 2 * share * deadline.left_s))
        return profile_cases(plans, subject.schedule(seconds), default.host.context, subject.keep)

    plans = [under_load(plan, workers, None) for plan, workers in settings]
    able = [
        (_safe_rate(served, limit_ms), -sum(all_calls(served)) / len(all_calls(served)), index)
        for index, served in enumerate(measured(plans, POLICY.rate_try_share))
        if served.turns and excesses(served, request).get("--max-memory", 0) <= 1
    ]
    if not able:
        return default.case, None
    rate, call_ms, index = max(able)
    plan, workers = settings[index]

    def serve(rate: float, share: float) -> Measurement:
        return measured([under_load(plan, workers, rate)], share)[0]

    if not (held := held_rate(serve, rate or TRICKLE * 1e3 / -call_ms, request, recording.note)):
        return default.case, None
    winner = under_load(plan, workers, held)
    if (other := under_load(default, 1, held)).case != winner.case:
        # The claim stands even if the default's figures at that rate are cut short.
        with contextlib.suppress(OutOfTime):
            measured([other], POLICY.rate_confirmation_share)
    return other.case, winner


def _safe_rate(served: Measurement, limit_ms: float) -> float:
    """The highest rate that should have room to spare, for calls that run as long as these did."""
    if not served.load_intervals:
        return 0
    return min(
        likely_rate(served, POLICY.p99_headroom * limit_ms),
        likely_rate(served, limit_ms, POLICY.slowdown),
    )


def _has_room(served: Measurement, request: TuneRequest) -> bool:
    assert request.max_p99_ms and served.case.rate
    if excess(served, request) > 1 or excesses(served, request)["--max-p99"] > POLICY.p99_headroom:
        return False
    return served.case.rate <= POLICY.close_rates * _safe_rate(served, request.max_p99_ms)


def _tried(serve: Serve, rate: float, request: TuneRequest) -> float:
    """The rate to confirm, from a few short tries."""
    assert request.max_p99_ms
    held, missed = 0.0, math.inf
    for _ in range(POLICY.most_rate_tries):
        served = serve(rate, POLICY.rate_try_share)
        held, missed = (rate, missed) if _has_room(served, request) else (held, rate)
        safe = _safe_rate(served, request.max_p99_ms)
        rate = max(min(safe or rate / 2, missed * POLICY.back_off, 2 * rate), held)
        if rate < held * POLICY.close_rates or not served.may_run:
            break
    return held or rate


def held_rate(
    serve: Serve, first: float, request: TuneRequest, note: Callable[[str], None]
) -> float:
    """The rate to claim, or 0. It had room to spare in two long runs in a row.

    From here on the rate only falls. Raising it until a run fails would pick out a lucky run.
    """
    assert request.max_p99_ms
    rate, runs = _tried(serve, first, request), 0
    for _ in range(POLICY.most_rate_confirmations):
        served = serve(rate, POLICY.rate_confirmation_share)
        if excess(served, request) <= 1 and p99(served) is None:
            note(
                f"{rate:.3g} calls a second is not confirmed: too few calls for a p99. Raise "
                "--budget."
            )
            return 0
        if not _has_room(served, request):
            safe = _safe_rate(served, request.max_p99_ms)
            rate, runs = max(min(safe, POLICY.back_off * rate), rate / 2), 0
        elif (runs := runs + 1) == 2:
            return rate
    note(
        f"No rate of calls met --max-p99 with a safety margin. The p99 must stay within "
        f"{POLICY.p99_headroom * request.max_p99_ms:g} ms in two runs, and within the limit "
        f"if calls take {POLICY.slowdown - 1:.0%} longer. Raise --max-p99, or close other programs."
    )
    return 0
