"""Finds the highest rate of calls, arriving at random, that a setting serves within its limits.

A simulated queue picks the number of callers and each rate to try. Only a rate that was really
held, and then held again by a new process, is claimed.
"""

import contextlib
import math
from collections.abc import Callable

from msgspec import structs

from onnxprof.analysis.limits import excess, excesses
from onnxprof.analysis.serving import likely_rate
from onnxprof.analysis.statistics import P99_CALLS, all_calls, p99
from onnxprof.engine.cases import measure_cases
from onnxprof.measure.deadline import Deadline, OutOfTime
from onnxprof.measure.devices.providers import provider_named
from onnxprof.measure.plan import Plan
from onnxprof.measure.workers.case_workers import LOAD_INTERVAL_S
from onnxprof.results.case import Case
from onnxprof.results.recording import Measurement, Recording
from onnxprof.results.search import Candidate, Search
from onnxprof.search.candidate import with_changes
from onnxprof.search.costs import Costs
from onnxprof.search.proposers import setting, thread_counts
from onnxprof.search.subjects import PASS_S, ModelSubject

# The shares of the time that is left for choosing the callers, for one try and for a confirmation.
CHOICE_SHARE, TRY_SHARE, CONFIRM_SHARE = 0.15, 0.09, 0.3
# The same for measuring the default at the rate that held.
DEFAULT_SHARE = 0.5
MOST_TRIES, MOST_CONFIRMATIONS = 3, 4
# Finding a rate takes at least this many short measurements.
LEAST_MEASUREMENTS = 8
# The search ends once the next rate to try would be within this factor of one that held.
CLOSE = 1.05
# After a miss, the rate falls to at most this share of itself.
BACK_OFF = 0.93
# If no rate should hold, this share of the back-to-back rate is tried, to show by how much.
TRICKLE = 0.1
# A p99 under the first share of the limit has room. The next rate then aims at the second share,
# and is higher by at least the factor.
ROOMY, AIM, RAISE = 0.65, 0.8, 1.15
# Measures a rate for a share of the time that is left.
Serve = Callable[[float, float], Measurement]


def least_s(costs: Costs) -> float:
    """The time without which no rate can be found."""
    return LEAST_MEASUREMENTS * (costs.start_s() + 2 * (LOAD_INTERVAL_S + costs.turn_s()))


def under_load(plan: Plan, workers: int, rate: float | None) -> Plan:
    case = structs.replace(plan.case, workers=workers, rate=rate and max(float(f"{rate:.3g}"), 0.1))
    return plan.knowing(structs.replace(plan.measurement, case=case))


def _callers(
    subject: ModelSubject, best: Candidate, recording: Recording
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
    subject: ModelSubject, best: Candidate, recording: Recording, deadline: Deadline
) -> tuple[Case, Plan | None]:
    """The default's case and the winner's plan, each under the load that was held."""
    search, default = recording.search, subject.plan((), PASS_S)
    assert search and search.max_p99_ms
    limit_ms, settings = search.max_p99_ms, _callers(subject, best, recording)

    def measured(plans: list[Plan], share: float) -> list[Measurement]:
        # A low rate needs longer to make enough calls for its tail.
        tail_s = 1.5 * P99_CALLS / (plans[0].case.rate or math.inf)
        seconds = max(share * deadline.left_s, min(tail_s, 2 * share * deadline.left_s))
        return measure_cases(plans, subject.schedule(seconds), default.host.context, subject.keep)

    plans = [under_load(plan, workers, None) for plan, workers in settings]
    able = [
        (likely_rate(served, limit_ms), -sum(all_calls(served)) / len(all_calls(served)), index)
        for index, served in enumerate(measured(plans, CHOICE_SHARE))
        if served.turns and excesses(served, search).get("--max-memory", 0) <= 1
    ]
    if not able:
        return default.case, None
    rate, call_ms, index = max(able)
    plan, workers = settings[index]

    def serve(rate: float, share: float) -> Measurement:
        return measured([under_load(plan, workers, rate)], share)[0]

    rate = _tried(serve, rate or TRICKLE * 1e3 / -call_ms, search)
    if not (held := confirmed(serve, rate, search, recording.note)):
        return default.case, None
    winner = under_load(plan, workers, held)
    if (other := under_load(default, 1, held)).case != winner.case:
        # The claim stands even if the default's figures at that rate are cut short.
        with contextlib.suppress(OutOfTime):
            measured([other], DEFAULT_SHARE)
    return other.case, winner


def _likely(served: Measurement, limit_ms: float) -> float:
    return likely_rate(served, limit_ms) if served.load_intervals else 0


def _tried(serve: Serve, rate: float, search: Search) -> float:
    """The rate to confirm, from a few short tries. It is 0 if none is likely to hold."""
    assert search.max_p99_ms
    held, missed = 0.0, math.inf
    for _ in range(MOST_TRIES):
        served = serve(rate, TRY_SHARE)
        held, missed = (rate, missed) if excess(served, search) <= 1 else (held, rate)
        likely, ceiling = _likely(served, search.max_p99_ms), min(missed * BACK_OFF, 2 * rate)
        rate = max(min(likely or ceiling / 2, ceiling), held)
        if rate < held * CLOSE or not served.may_run or not (held or likely):
            break
    return held or (rate if likely else 0)


def confirmed(serve: Serve, rate: float, search: Search, note: Callable[[str], None]) -> float:
    """The highest rate that held in a long measurement, or 0.

    One pause can spoil a short try, so a rate that holds with room to spare is raised again.
    """
    assert search.max_p99_ms
    held, missed, limit_ms = 0.0, math.inf, search.max_p99_ms
    for _ in range(MOST_CONFIRMATIONS if rate else 0):
        try:
            served = serve(rate, CONFIRM_SHARE)
        except OutOfTime:
            if not held:
                raise
            break
        if excess(served, search) > 1:
            missed, ceiling = rate, rate * BACK_OFF
            lower = max(min(_likely(served, limit_ms) or ceiling / 2, ceiling), rate / 2)
            rate = math.sqrt(held * missed) or lower
        elif (tail_ms := p99(served)) is None:
            if not held:
                note(
                    f"{rate:.3g} calls a second is not confirmed: too few calls for a p99. Raise "
                    "--budget."
                )
            break
        elif (held := rate) and tail_ms < ROOMY * limit_ms:
            higher = max(_likely(served, AIM * limit_ms), RAISE * rate)
            rate = min(higher, 2 * rate, math.sqrt(held * missed))
        if rate < held * CLOSE:
            break
    return held
