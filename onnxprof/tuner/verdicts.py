"""Decides whether a candidate's outputs are within the limits, and whether it won its race."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from onnxprof.bench.metrics.loss_bound import Losses
from onnxprof.bench.number_format import drop_text, error_text, number, small
from onnxprof.bench.statistics import Estimate, verdict
from onnxprof.results.measurement import Measurement
from onnxprof.results.score import Score
from onnxprof.results.tune import Candidate, Outcome, TuneRequest
from onnxprof.runtime.output_error import ROUNDING
from onnxprof.tuner.limits import NO_DROP, cost_ratio, excess, excesses, over_limits
from onnxprof.tuner.policy import POLICY

# Where only the drop is limited, a probe may err by this much, since a few calls tell no drop.
VARIATION_ERROR = 0.1
# From one call to another, the same rounding gives errors that differ by up to this factor.
ERROR_SPREAD = 2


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


def error_limit(quality: Quality, request: TuneRequest) -> float:
    if request.max_error is not None:
        return request.max_error
    if request.max_drop is not None:
        return VARIATION_ERROR
    return ROUNDING + ERROR_SPREAD * quality.provider_error


def why_too_inexact(quality: Quality, request: TuneRequest) -> str:
    """Empty if it is within the limits."""
    limit = error_limit(quality, request)
    if fault := why_unfit(quality, request):
        return fault
    is_limited = request.max_error is not None or request.max_drop is None
    if is_limited and (quality.error or 0) > limit:
        advice = "" if request.allows_loss else "; allow that with --max-drop or --max-error"
        return f"{error_text(quality.error, quality.samples)} is over {limit:.2g}{advice}"
    return "" if request.max_drop is None else _why_worse(quality, request.max_drop)


def _why_worse(quality: Quality, limit: float) -> str:
    if not (score := quality.score):
        return "no sample could tell its quality" if (quality.error or 0) > ROUNDING else ""
    drop, most = (drop_text(each, score) for each in (score.drop, limit))
    return f"its drop of {drop} is over {most}" if score.drop > limit + NO_DROP else ""


def why_unfit(quality: Quality, request: TuneRequest) -> str:
    """What rules it out however much the user would lose. Empty if nothing does."""
    limit = error_limit(quality, request)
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
    is_slower = ratio is not None and verdict(ratio) == "slower" and ratio.value >= POLICY.luck
    return rounds >= POLICY.least_rounds and is_slower


def loads_sooner(before: Measurement, after: Measurement, ratio: Estimate | None) -> bool:
    """Whether it loads clearly sooner, while its calls were measured to be no slower."""
    keeps_pace = (
        ratio is not None and verdict(ratio) != "slower" and ratio.value < POLICY.worthwhile
    )
    return keeps_pace and (after.load_ms or math.inf) * POLICY.load_gain < (before.load_ms or 0)


def judge_trial(
    best: Measurement, candidate: Measurement, request: TuneRequest, for_load: bool, forced: bool
) -> TrialOutcome:
    """A fix `for_load` may win by loading sooner. A `forced` one wins unless it is slower."""
    if not candidate.may_run or not best.may_run:
        return TrialOutcome(
            Outcome.FAILED, candidate.reason or f"the best so far failed: {best.reason}"
        )
    ratio, basis = cost_ratio(best, candidate, request)
    speed, by = verdict(ratio), basis and f"judged by {basis}, as the machine was busy"
    before, after = excess(best, request), excess(candidate, request)
    if before > 1 and (after <= 1 or after * POLICY.worthwhile < before):
        return TrialOutcome(Outcome.KEPT, "it comes nearer to the limits", ratio)
    if after > 1:
        over = {flag for flag, multiple in excesses(candidate, request).items() if multiple > 1}
        by_noise = over == {"--max-p95"} and after < POLICY.noisy_tail and speed != "slower"
        status = Outcome.INCONCLUSIVE if by_noise else Outcome.OVER_OTHER_LIMIT
        return TrialOutcome(status, f"it is {over_limits(candidate, request)}", ratio)
    if ratio and speed == "faster":
        return TrialOutcome(
            Outcome.KEPT, by, ratio, slight=ratio.value * POLICY.luck > 1 and not forced
        )
    if for_load and loads_sooner(best, candidate, ratio):
        loads = f"it loads in {number(candidate.load_ms)} ms against {number(best.load_ms)}"
        return TrialOutcome(Outcome.KEPT, loads, ratio)
    if forced and not overrules_fix(ratio, len(candidate.turns)):
        return TrialOutcome(Outcome.KEPT, "--fix asked for it; no gain was established", ratio)
    if ratio and (ratio.low or 0) * POLICY.worthwhile > 1:
        return TrialOutcome(Outcome.NO_GAIN, by, ratio)
    why = "too noisy to tell" if ratio else "other programs disturbed too many of its calls"
    return TrialOutcome(Outcome.INCONCLUSIVE, why, ratio)
