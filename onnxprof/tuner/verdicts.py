"""Decides from the timings of a trial whether its candidate replaces the best so far."""

import math
from dataclasses import dataclass

from onnxprof.bench.number_format import number
from onnxprof.bench.statistics import Estimate, is_busy, verdict
from onnxprof.results.measurement import Measurement
from onnxprof.results.tune import Outcome, TuneRequest
from onnxprof.tuner.limits import cost_ratio, excess, excesses, has_same_pool, over_limits
from onnxprof.tuner.policy import POLICY


@dataclass(frozen=True)
class TrialOutcome:
    status: Outcome
    reason: str = ""
    ratio: Estimate | None = None
    # Whether it won by so little that noise between processes could explain it.
    slight: bool = False


def overrules_fix(ratio: Estimate | None, rounds: int) -> bool:
    """Return whether a change is so clearly slower that it is rejected although --fix names it.

    `ratio` is the time with the change divided by the time without, measured over `rounds` rounds.
    """
    is_slower = (
        ratio is not None and verdict(ratio) == "slower" and ratio.value >= POLICY.process_noise
    )
    return rounds >= POLICY.least_rounds and is_slower


def loads_sooner(before: Measurement, after: Measurement, ratio: Estimate | None) -> bool:
    """Return whether a candidate loads clearly sooner, and its calls are no slower."""
    if not ratio or verdict(ratio) == "slower" or ratio.value >= POLICY.worthwhile:
        return False
    return (after.load_ms or math.inf) * POLICY.load_gain < (before.load_ms or 0)


def judge_trial(
    best: Measurement,
    candidate: Measurement,
    request: TuneRequest,
    for_load: bool,
    forced: bool,
    brief: Estimate | None = None,
) -> TrialOutcome:
    """Decide whether `candidate` replaces `best`, by its speed and the user's limits.

    It normally has to be faster and within the limits. It also wins if `best` breaks a limit and it
    comes nearer to meeting it, if `for_load` is true and it loads faster, or if `forced` is true
    and it is not clearly slower. If the machine is too busy for a verdict, `brief`, the ratio from
    its short trial, decides.
    """
    if not candidate.may_run or not best.may_run:
        reason = candidate.reason or f"the best so far failed: {best.reason}"
        return TrialOutcome(Outcome.FAILED, reason)
    ratio, basis = cost_ratio(best, candidate, request)
    speed, by = verdict(ratio), basis and f"judged by {basis}, as the machine was busy"
    before, after = excess(best, request), excess(candidate, request)
    if before > 1 and (after <= 1 or after * POLICY.worthwhile < before):
        return TrialOutcome(Outcome.KEPT, "it comes closer to meeting the limits", ratio)
    if after > 1:
        over = {flag for flag, multiple in excesses(candidate, request).items() if multiple > 1}
        by_noise = over == {"--max-p95"} and after < POLICY.noisy_tail and speed != "slower"
        status = Outcome.INCONCLUSIVE if by_noise else Outcome.OVER_OTHER_LIMIT
        return TrialOutcome(status, f"it is {over_limits(candidate, request)}", ratio)
    if ratio and speed == "faster":
        is_slight = ratio.value * POLICY.process_noise > 1 and not forced
        return TrialOutcome(Outcome.KEPT, by, ratio, is_slight)
    if for_load and loads_sooner(best, candidate, ratio):
        loads = f"it loads in {number(candidate.load_ms)} ms instead of {number(best.load_ms)}"
        return TrialOutcome(Outcome.KEPT, loads, ratio)
    if forced and not overrules_fix(ratio, len(candidate.turns)):
        return TrialOutcome(Outcome.KEPT, "--fix asked for it; no gain was established", ratio)
    if ratio and (ratio.low or 0) * POLICY.worthwhile > 1:
        return TrialOutcome(Outcome.NO_GAIN, by, ratio)
    is_masked = is_busy(best, candidate) and has_same_pool(best.case, candidate.case)
    if is_masked and brief and brief.value * POLICY.worthwhile < 1:
        reason = "judged by its short trial, as the machine was busy"
        return TrialOutcome(Outcome.KEPT, reason, brief)
    why = "too noisy to tell" if ratio else "other programs disturbed too many of its calls"
    return TrialOutcome(Outcome.INCONCLUSIVE, why, ratio)
