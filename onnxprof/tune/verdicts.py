"""Decides whether a candidate's outputs are within the limits, and whether it won its race."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from onnxprof.bench.metrics.loss_bound import Losses
from onnxprof.bench.number_format import drop_text, error_text, number, small
from onnxprof.bench.statistics import Estimate, undisturbed, verdict
from onnxprof.results.recording import Measurement
from onnxprof.results.score import Score
from onnxprof.results.tune import Candidate, Outcome, Search
from onnxprof.runtime.output_error import ROUNDING
from onnxprof.tune.limits import NO_DROP, cost_ratio, excess, excesses, over_limits
from onnxprof.tune.outcomes import MISSED_GAIN

# Where only the drop is limited, a probe may err by this much, since a few calls tell no drop.
PROBE_ERROR = 0.1
# From one call to another, the same rounding gives errors that differ by up to this factor.
ERROR_SPREAD = 2
# One process can be this much faster than another by luck, so a smaller gain is measured twice.
LUCK = 1.15
# A fix for the load is kept if it shortens that by this factor.
LOAD_GAIN = 1.5
# While the best is over a limit, a change is kept if it comes nearer by this factor.
NEARER = 1.05
# The tail of a short race can be over its limit by this factor through noise alone.
NOISY_TAIL = 1.3
# A race lasts for the first number of rounds at least. After the second, any verdict ends it.
LEAST_ROUNDS, VERDICT_ROUNDS, ENOUGH_ROUNDS = 3, 6, 14


@dataclass(frozen=True)
class VariationError:
    name: str
    error: float
    # The error on the same samples as they were, and how many times that is to be expected.
    usual: float
    noise: float = 1.0


@dataclass(frozen=True)
class Quality:
    """What was found out about a candidate's outputs. An error of None was not measured."""

    # With the layers of a mixed precision filled in.
    candidate: Candidate
    error: float | None = None
    samples: int | None = None
    added_error: float | None = None
    # The error of its exact fixes alone, on the provider that the original's outputs come from.
    exact_error: float = 0.0
    # The error that the user accepts by asking for its provider.
    provider_error: float = 0.0
    probes: tuple[VariationError, ...] = ()
    # What rules it out whatever its error is.
    fault: str = ""
    score: Score | None = None
    # Whether the samples were the selection set, and not the validation set.
    chooses: bool = False
    # Whether it may lose quality by design, so that its loss needs a confidence bound.
    lossy: bool = False
    losses: Sequence[Losses] = ()
    call_errors: Sequence[float] = ()
    # How many different samples were judged, whether or not they had an answer.
    distinct: int = 0
    # How many validation samples there are, and whether --budget leaves time for only some.
    available: int = 0
    cut_short: bool = False
    # Whether those are too few to prove --max-drop, even if none of them loses anything.
    too_few: bool = False


def error_limit(quality: Quality, search: Search) -> float:
    if search.max_error is not None:
        return search.max_error
    if search.max_drop is not None:
        return PROBE_ERROR
    return ROUNDING + ERROR_SPREAD * quality.provider_error


def why_too_inexact(quality: Quality, search: Search) -> str:
    """Empty if it is within the limits."""
    limit = error_limit(quality, search)
    if fault := why_unfit(quality, search):
        return fault
    is_limited = search.max_error is not None or search.max_drop is None
    if is_limited and (quality.error or 0) > limit:
        advice = "" if search.allows_loss else "; allow that with --max-drop or --max-error"
        return f"{error_text(quality.error, quality.samples)} is over {limit:.2g}{advice}"
    return "" if search.max_drop is None else _why_worse(quality, search.max_drop)


def _why_worse(quality: Quality, limit: float) -> str:
    if not (score := quality.score):
        return "no sample could tell its quality" if (quality.error or 0) > ROUNDING else ""
    drop, most = (drop_text(each, score) for each in (score.drop, limit))
    return f"its drop of {drop} is over {most}" if score.drop > limit + NO_DROP else ""


def why_unfit(quality: Quality, search: Search) -> str:
    """What rules it out however much the user would lose. Empty if nothing does."""
    limit = error_limit(quality, search)
    if quality.fault:
        return quality.fault
    if quality.exact_error > min(ROUNDING, limit):
        error = error_text(quality.exact_error, quality.samples)
        return f"it should keep the outputs, but moves them by {error}"
    for probe in quality.probes:
        if probe.error > max(
            limit, ERROR_SPREAD * probe.noise * max(probe.usual, quality.error or 0)
        ):
            how = f"errs by {small(probe.error)}" if math.isfinite(probe.error) else "fails"
            return f"with {probe.name}, which no sample has, it {how}"
    return ""


@dataclass(frozen=True)
class TrialOutcome:
    status: Outcome
    reason: str = ""
    ratio: Estimate | None = None
    # Whether it won by so little that one process's luck could explain it.
    slight: bool = False


def overrules_fix(ratio: Estimate | None, rounds: int) -> bool:
    """Whether a change that `--fix` names was slower by more than chance explains."""
    is_slower = ratio is not None and verdict(ratio) == "slower" and ratio.value >= LUCK
    return rounds >= LEAST_ROUNDS and is_slower


def loads_sooner(before: Measurement, after: Measurement, ratio: Estimate | None) -> bool:
    """Whether it loads clearly sooner, while its calls were measured to be no slower."""
    keeps_pace = ratio is not None and verdict(ratio) != "slower" and ratio.value < MISSED_GAIN
    return keeps_pace and (after.load_ms or math.inf) * LOAD_GAIN < (before.load_ms or 0)


def judge(
    best: Measurement, candidate: Measurement, search: Search, for_load: bool, forced: bool
) -> TrialOutcome:
    """A fix `for_load` may win by loading sooner. A `forced` one wins unless it is slower."""
    if not candidate.may_run or not best.may_run:
        return TrialOutcome(
            Outcome.FAILED, candidate.reason or f"the best so far failed: {best.reason}"
        )
    ratio, basis = cost_ratio(best, candidate, search)
    speed, by = verdict(ratio), basis and f"judged by {basis}, as the machine was busy"
    before, after = excess(best, search), excess(candidate, search)
    if before > 1 and (after <= 1 or after * NEARER < before):
        return TrialOutcome(Outcome.KEPT, "it comes nearer to the limits", ratio)
    if after > 1:
        over = {flag for flag, multiple in excesses(candidate, search).items() if multiple > 1}
        by_noise = over == {"--max-p95"} and after < NOISY_TAIL and speed != "slower"
        status = Outcome.INCONCLUSIVE if by_noise else Outcome.OVER_OTHER_LIMIT
        return TrialOutcome(status, f"it is {over_limits(candidate, search)}", ratio)
    if ratio and speed == "faster":
        return TrialOutcome(Outcome.KEPT, by, ratio, slight=ratio.value * LUCK > 1 and not forced)
    if for_load and loads_sooner(best, candidate, ratio):
        loads = f"it loads in {number(candidate.load_ms)} ms against {number(best.load_ms)}"
        return TrialOutcome(Outcome.KEPT, loads, ratio)
    if forced and not overrules_fix(ratio, len(candidate.turns)):
        return TrialOutcome(Outcome.KEPT, "--fix asked for it; no gain was established", ratio)
    if ratio and (ratio.low or 0) * MISSED_GAIN > 1:
        return TrialOutcome(Outcome.NO_GAIN, by, ratio)
    why = "too noisy to tell" if ratio else "other programs disturbed too many of its calls"
    return TrialOutcome(Outcome.INCONCLUSIVE, why, ratio)


def is_decided(best: Measurement, candidate: Measurement, search: Search, effort: int) -> bool:
    """Whether a race needs no more rounds. Each `effort` past the first allows for more."""
    if len(candidate.turns) < LEAST_ROUNDS:
        return False
    ratio, _ = cost_ratio(best, candidate, search)
    low, high = (ratio.low or 0, ratio.high or math.inf) if ratio else (0, math.inf)
    if low > LUCK or high * LUCK < 1:
        return True
    if len(candidate.turns) >= VERDICT_ROUNDS and (high < 1 or low * MISSED_GAIN > 1):
        return True
    return min(len(undisturbed(each).turns) for each in (best, candidate)) >= ENOUGH_ROUNDS * effort
