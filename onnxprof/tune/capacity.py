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
from onnxprof.profiler.profile import measure_cases
from onnxprof.results.case import Case
from onnxprof.results.recording import Measurement, Recording
from onnxprof.results.tune import Candidate, Search
from onnxprof.runtime.deadline import Deadline, OutOfTime
from onnxprof.runtime.devices.providers import provider_named
from onnxprof.runtime.plan import Plan
from onnxprof.runtime.workers.case_workers import LOAD_INTERVAL_S
from onnxprof.tune.candidate import with_changes
from onnxprof.tune.costs import Costs
from onnxprof.tune.limits import excess, excesses
from onnxprof.tune.proposers import setting, thread_counts
from onnxprof.tune.subject import PASS_S, ModelSubject

# The shares of the time that is left for choosing the callers, for one try and for a confirmation.
CHOICE_SHARE, TRY_SHARE, CONFIRM_SHARE = 0.15, 0.12, 0.3
# The same for measuring the default at the rate that held.
DEFAULT_SHARE = 0.5
MOST_TRIES, MOST_CONFIRMATIONS = 3, 5
# Finding a rate takes at least this many short measurements.
LEAST_MEASUREMENTS = 8
# The search ends once the next rate to try would be within this factor of one that held.
CLOSE = 1.05
# After a miss, the rate falls to at most this share of itself.
BACK_OFF = 0.8
# If no rate should hold, this share of the back-to-back rate is tried, to show by how much.
TRICKLE = 0.1
# A rate has room to spare if its p99 is within this share of the limit, and if a simulated queue
# meets the limit even with calls this much slower. A shared machine often slows by that much.
ROOM, SLOWDOWN = 0.8, 1.4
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
        (_safe_rate(served, limit_ms), -sum(all_calls(served)) / len(all_calls(served)), index)
        for index, served in enumerate(measured(plans, CHOICE_SHARE))
        if served.turns and excesses(served, search).get("--max-memory", 0) <= 1
    ]
    if not able:
        return default.case, None
    rate, call_ms, index = max(able)
    plan, workers = settings[index]

    def serve(rate: float, share: float) -> Measurement:
        return measured([under_load(plan, workers, rate)], share)[0]

    if not (held := held_rate(serve, rate or TRICKLE * 1e3 / -call_ms, search, recording.note)):
        return default.case, None
    winner = under_load(plan, workers, held)
    if (other := under_load(default, 1, held)).case != winner.case:
        # The claim stands even if the default's figures at that rate are cut short.
        with contextlib.suppress(OutOfTime):
            measured([other], DEFAULT_SHARE)
    return other.case, winner


def _safe_rate(served: Measurement, limit_ms: float) -> float:
    """The highest rate that should have room to spare, for calls that run as long as these did."""
    if not served.load_intervals:
        return 0
    return min(likely_rate(served, ROOM * limit_ms), likely_rate(served, limit_ms, SLOWDOWN))


def _has_room(served: Measurement, search: Search) -> bool:
    assert search.max_p99_ms and served.case.rate
    if excess(served, search) > 1 or excesses(served, search)["--max-p99"] > ROOM:
        return False
    return served.case.rate <= CLOSE * _safe_rate(served, search.max_p99_ms)


def _tried(serve: Serve, rate: float, search: Search) -> float:
    """The rate to confirm, from a few short tries."""
    assert search.max_p99_ms
    held, missed = 0.0, math.inf
    for _ in range(MOST_TRIES):
        served = serve(rate, TRY_SHARE)
        held, missed = (rate, missed) if _has_room(served, search) else (held, rate)
        safe = _safe_rate(served, search.max_p99_ms)
        rate = max(min(safe or rate / 2, missed * BACK_OFF, 2 * rate), held)
        if rate < held * CLOSE or not served.may_run:
            break
    return held or rate


def held_rate(serve: Serve, first: float, search: Search, note: Callable[[str], None]) -> float:
    """The rate to claim, or 0. It had room to spare in two long runs in a row.

    From here on the rate only falls. Raising it until a run fails would pick out a lucky run.
    """
    assert search.max_p99_ms
    rate, runs = _tried(serve, first, search), 0
    for _ in range(MOST_CONFIRMATIONS):
        served = serve(rate, CONFIRM_SHARE)
        if excess(served, search) <= 1 and p99(served) is None:
            note(
                f"{rate:.3g} calls a second is not confirmed: too few calls for a p99. Raise "
                "--budget."
            )
            return 0
        if not _has_room(served, search):
            safe = _safe_rate(served, search.max_p99_ms)
            rate, runs = max(min(safe, BACK_OFF * rate), rate / 2), 0
        elif (runs := runs + 1) == 2:
            return rate
    note(
        f"No rate of calls met --max-p99 with a safety margin. The p99 must stay within "
        f"{ROOM * search.max_p99_ms:g} ms in two runs, and within the limit if calls take "
        f"{SLOWDOWN - 1:.0%} longer. Raise --max-p99, or close other programs."
    )
    return 0
