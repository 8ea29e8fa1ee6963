"""Decides whether a candidate model's outputs are within the limits on error and accuracy loss.

A lossy candidate passes only if an upper confidence bound on its loss is within the limit. The
chance that a search wrongly passes any candidate is held to 5% in total. As all candidates are
validated on the same samples, each failed validation raises the confidence required of the next.
"""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from onnxprof.bench.metrics.loss_bound import Losses
from onnxprof.bench.number_format import drop_text, error_text, roughly, small
from onnxprof.bench.statistics import student_t
from onnxprof.inputs.dataset import samples_to_validate_on
from onnxprof.inputs.sample_files import MAX_FILES
from onnxprof.results.score import Score
from onnxprof.results.tune import Candidate, Outcome, TuneRequest
from onnxprof.runtime.output_error import ROUNDING
from onnxprof.text import counted
from onnxprof.tuner.limits import NO_DROP
from onnxprof.tuner.policy import POLICY

# The outcomes of a trial whose outputs ruled it out.
REFUSED = (Outcome.OVER_LIMIT, Outcome.NOT_PROVEN)
# The error limit on test inputs if only --max-drop is given. They are too few to measure accuracy.
VARIATION_ERROR = 0.1
# From one call to another, the same rounding gives errors that differ by up to this factor.
ERROR_SPREAD = 2


@dataclass(frozen=True)
class VariationError:
    """A candidate model's output error on altered inputs, such as with a shorter attention mask."""

    name: str
    error: float
    # The error on the unvaried samples, and how many times that error is to be expected here.
    usual: float
    noise: float = 1.0
    # For a user's own rewrite, text that follows a refusal and names the first layer that differs.
    where: str = ""


@dataclass(frozen=True)
class Quality:
    """How far a candidate model's outputs are from the original's. None means not measured."""

    # With the layers of a mixed precision filled in.
    candidate: Candidate
    error: float | None = None
    samples: int | None = None
    added_error: float | None = None
    # The error of its exact fixes alone, on the provider that the original's outputs come from.
    exact_error: float = 0.0
    # The error that the user accepts by asking for its provider.
    provider_error: float = 0.0
    variations: Sequence[VariationError] = ()
    # What rules it out whatever its error is.
    fault: str = ""
    score: Score | None = None
    # Whether the samples were the selection set, and not the validation set.
    on_selection_set: bool = False
    # Whether it may lose quality by design, so that its loss needs a confidence bound.
    lossy: bool = False
    losses: Sequence[Losses] = ()
    call_errors: Sequence[float] = ()
    # How many distinct samples were evaluated, whether or not the metric could score them.
    distinct: int = 0
    # How many validation samples there are, and whether --budget leaves time for only some.
    available: int = 0
    cut_short: bool = False
    # Whether those are too few for a confidence bound within --max-drop, even at zero loss.
    too_few: bool = False
    # As in `VariationError`, for the samples.
    where: str = ""


def error_limit(quality: Quality, request: TuneRequest) -> float:
    if request.max_error is not None:
        return request.max_error
    if request.max_drop is not None:
        return VARIATION_ERROR
    return ROUNDING + ERROR_SPREAD * quality.provider_error


def why_too_inexact(quality: Quality, request: TuneRequest) -> str:
    """Say which limit a candidate's measured outputs break, or return "" if they break none."""
    limit = error_limit(quality, request)
    if fault := why_defective(quality, request):
        return fault
    is_limited = request.max_error is not None or request.max_drop is None
    if is_limited and (quality.error or 0) > limit:
        error = error_text(quality.error, quality.samples)
        advice = "" if request.allows_loss else "; allow that with --max-drop or --max-error"
        return f"its output error of {error} is over {limit:.2g}{advice}{quality.where}"
    if (max_drop := request.max_drop) is None:
        return ""
    if not (score := quality.score):
        differs = (quality.error or 0) > ROUNDING
        return "its accuracy could not be measured on any sample" if differs else ""
    drop, most = (drop_text(x, score) for x in (score.drop, max_drop))
    is_over = score.drop > max_drop + NO_DROP
    return f"its accuracy loss of {drop} is over {most}{quality.where}" if is_over else ""


def why_defective(quality: Quality, request: TuneRequest) -> str:
    """Return a defect that rules a candidate out whatever accuracy loss is allowed, or ""."""
    limit = error_limit(quality, request)
    if quality.fault:
        return quality.fault + quality.where
    if quality.exact_error > min(ROUNDING, limit):
        error = error_text(quality.exact_error, quality.samples)
        return f"it should not change the outputs, but its output error is {error}{quality.where}"
    for varied in quality.variations:
        expected = ERROR_SPREAD * varied.noise * max(varied.usual, quality.error or 0)
        if varied.error > max(limit, expected):
            how = "fails"
            if math.isfinite(varied.error):
                how = f"has an output error of {small(varied.error)}"
            return f"with {varied.name}, which no sample has, it {how}{varied.where}"
    return ""


@dataclass(frozen=True)
class Decision:
    # One of `REFUSED` and the reason for it, unless the candidate's outputs are acceptable.
    refusal: Outcome | None = None
    reason: str = ""
    # The upper confidence bound on its accuracy loss, if it is lossy and was validated.
    drop_bound: float | None = None
    # Whether it failed a validation that it had enough samples to pass.
    refuted: bool = False


def risk_after(failures: int) -> float:
    return POLICY.later_risks / 2.0**failures if failures else POLICY.first_risk


def decide(quality: Quality, request: TuneRequest, risk: float) -> Decision:
    """Decide whether a candidate model's output error and accuracy loss are within the limits.

    `risk` is the allowed probability of accepting a candidate that is really over a limit.
    """
    could_pass = quality.lossy and not quality.on_selection_set and not quality.too_few
    if reason := why_too_inexact(quality, request):
        return Decision(Outcome.OVER_LIMIT, reason, refuted=could_pass)
    if not quality.lossy:
        return Decision()
    bound = None
    if quality.on_selection_set:
        reason = _why_unpromising(quality, request)
    else:
        reason = _why_error_bound_fails(quality, request, risk)
        if not reason and request.max_drop is not None:
            bound = max((losses.bound(risk) for losses in quality.losses), default=None)
            reason = _why_loss_bound_fails(quality, request.max_drop, bound)
    refusal = Outcome.NOT_PROVEN if reason else None
    return Decision(refusal, reason, bound, refuted=could_pass and bool(reason))


def _why_unpromising(quality: Quality, request: TuneRequest) -> str:
    """Say why a candidate model is likely to exceed --max-drop in validation, or return "".

    Such a candidate is not validated, because each failure makes later validations stricter.
    """
    score, limit = quality.score, request.max_drop
    if not score or limit is None or quality.too_few or score.likely_drop <= limit:
        return ""
    drop, likely, most = (drop_text(x, score) for x in (score.drop, score.likely_drop, limit))
    return (
        f"its accuracy loss was {drop} on {counted(score.samples, 'sample')}, which suggests about "
        f"{likely} on others, over the limit of {most}. {_samples_advice(quality, limit)}"
    )


def error_bound(error: float, call_errors: Sequence[float], risk: float) -> float:
    """Return an upper bound on a model's output error, at a confidence of 1 - `risk`.

    It uses Student's t on the squares of `call_errors`, the errors of the single inference calls.
    """
    squares = [call_error**2 for call_error in call_errors]
    if len(squares) < 2 or not any(squares):
        return error
    spread = statistics.stdev(squares) / statistics.fmean(squares) / math.sqrt(len(squares))
    return error * math.sqrt(1 + student_t(len(squares) - 1, risk) * spread)


def _why_error_bound_fails(quality: Quality, request: TuneRequest, risk: float) -> str:
    error, limit, calls = quality.error, request.max_error, len(quality.call_errors)
    if not error or limit is None:
        return ""
    if (bound := error_bound(error, quality.call_errors, risk)) <= limit:
        return ""
    # The margin shrinks with the root of the number of samples.
    factor = ((bound**2 - error**2) / max(limit**2 - error**2, 1e-30)) ** 2
    needed = math.ceil(min(factor * max(quality.samples or 0, calls), MAX_FILES))
    return (
        f"its output error was {small(error)}, and {counted(calls, 'validation call')} cannot "
        f"rule out {small(bound)}, which is over {limit:g}. {_samples_sentence(quality, needed)}"
    )


def _why_loss_bound_fails(quality: Quality, limit: float, bound: float | None) -> str:
    if not (score := quality.score) or bound is None:
        return "no validation sample had a result to compare. Give other --inputs"
    if not quality.samples:
        return f"random inputs cannot show its accuracy loss. {_samples_advice(quality, limit)}"
    if bound <= limit:
        return ""
    drop, most, allowed = (drop_text(x, score) for x in (score.drop, bound, limit))
    return (
        f"its accuracy loss was {drop}, but {counted(score.samples, 'validation sample')} cannot "
        f"rule out {most}, which is over {allowed}. {_samples_advice(quality, limit)}"
    )


def _samples_advice(quality: Quality, limit: float) -> str:
    counts = []
    for losses in quality.losses:
        if (needed := losses.samples_needed(limit, POLICY.first_risk)) is None:
            return _samples_sentence(quality, None)
        # A sample without an answer, such as an image with nothing to detect, does not count.
        counts.append(math.ceil(needed * max(quality.distinct / len(losses), 1)))
    return _samples_sentence(quality, max(counts))


def _samples_sentence(quality: Quality, validating: int | None) -> str:
    """Return advice for a user whose accuracy limit needs `validating` validation samples."""
    if validating is None or (total := samples_to_validate_on(validating)) > MAX_FILES:
        return "No practical number of samples would show that it is within the limit"
    if quality.cut_short and validating <= quality.available:
        return (
            f"There was no time for the {roughly(validating)} samples that it needs. Raise --budget"
        )
    if not quality.on_selection_set and validating <= (quality.samples or 0):
        return "The validation was stricter because an earlier candidate had failed it"
    return f"Validating it takes about {roughly(total)} different real samples"
