"""Finds the highest rate of calls, arriving at random, that a setting serves within its limits.

A simulated queue picks the number of callers and each rate to try. Only a rate that was really
held, and then held again by a new process, is claimed.
"""

from collections.abc import Sequence
from dataclasses import replace

from msgspec import structs

from onnxprof.analysis.limits import excess, excesses
from onnxprof.analysis.serving import likely_rate
from onnxprof.analysis.statistics import P99_CALLS, SETTLED_TAIL_CALLS, all_calls, p99
from onnxprof.commands.steps.cases import measure_cases
from onnxprof.commands.steps.waves import Waves
from onnxprof.measure.plan import Plan
from onnxprof.results.case import Case
from onnxprof.results.recording import Measurement

# The shares of the waves' budget for choosing the callers, for one try and for a confirmation.
CHOICE_SHARE, TRY_SHARE, CONFIRM_SHARE = 0.1, 0.1, 0.25
MOST_TRIES, MOST_CONFIRMATIONS = 4, 4
# The search ends once the next rate to try would be within this factor of one that held.
CLOSE = 1.05
# After a miss, the rate falls to at most this share of itself.
BACK_OFF = 0.93
# If no rate should hold, this share of the back-to-back rate is tried, to show by how much.
TRICKLE = 0.1


def under_load(plan: Plan, workers: int, rate: float | None) -> Plan:
    case = structs.replace(plan.case, workers=workers, rate=rate and max(float(f"{rate:.3g}"), 0.1))
    return plan.knowing(structs.replace(plan.measurement, case=case))


def _measured(waves: Waves, plans: list[Plan], share: float) -> list[Measurement]:
    waves.plans |= {plan.case: plan for plan in plans}
    schedule = waves.schedule(share, traced=False)
    # A low rate needs longer to make enough calls for its tail.
    least_s = 0 if schedule.strict else 3 * P99_CALLS / (plans[0].case.rate or SETTLED_TAIL_CALLS)
    schedule = replace(
        schedule, budget_s=max(schedule.budget_s, min(least_s, 3 * schedule.budget_s))
    )
    return measure_cases(plans, schedule, waves.context, waves.keep)


def capacity(
    waves: Waves, settings: Sequence[tuple[Plan, int]], default: Plan
) -> tuple[Case, Case | None]:
    """`settings` are plans with a count of callers. Returns the default's case and the winner's."""
    search, limit_ms = waves.search, waves.search.max_p99_ms
    assert limit_ms
    plans = [under_load(plan, workers, None) for plan, workers in settings]
    able = [
        (likely_rate(found, limit_ms), -sum(all_calls(found)) / len(all_calls(found)), index)
        for index, found in enumerate(_measured(waves, plans, CHOICE_SHARE))
        if found.turns and excesses(found, search).get("--max-memory", 0) <= 1
    ]
    if not able:
        return default.case, None
    rate, call_ms, index = max(able)
    plan, workers = settings[index]
    rate, held, missed = rate or TRICKLE * 1e3 / -call_ms, 0.0, float("inf")

    def next_rate(found: Measurement, ceiling: float) -> float:
        return min((found.spells and likely_rate(found, limit_ms)) or ceiling / 2, ceiling)

    for _ in range(MOST_TRIES):
        (found,) = _measured(waves, [under_load(plan, workers, rate)], TRY_SHARE)
        held, missed = (rate, missed) if excess(found, search) <= 1 else (held, rate)
        rate = max(next_rate(found, min(missed * BACK_OFF, 2 * rate)), held)
        if (
            rate < held * CLOSE
            or not found.may_run
            or (not held and not likely_rate(found, limit_ms))
        ):
            break
    rate = held or (rate if found.spells and likely_rate(found, limit_ms) else 0)
    for _ in range(MOST_CONFIRMATIONS if rate else 0):
        (found,) = _measured(waves, [under_load(plan, workers, rate)], CONFIRM_SHARE)
        if excess(found, search) <= 1 and p99(found) is None:
            waves.recording.note(
                f"{rate:.3g} calls a second is not confirmed: too few calls for a p99. Raise "
                "--budget."
            )
            break
        if excess(found, search) <= 1:
            if (other := under_load(default, 1, rate)).case != found.case:
                _measured(waves, [other], TRY_SHARE)
            return other.case, found.case
        rate = max(next_rate(found, rate * BACK_OFF), rate / 2)
    return default.case, None
