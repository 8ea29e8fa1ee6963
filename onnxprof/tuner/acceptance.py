"""Accepts a lossy candidate only if a confidence bound on its loss is within the user's limit.

A search validates several candidates on the same samples, which gives a bad one several chances.
So the 5% that the whole search may be wrong is shared out: each candidate that fails leaves a
smaller part for the next.
"""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from onnxprof.bench.number_format import drop_text, roughly, small
from onnxprof.bench.statistics import student_t
from onnxprof.inputs.dataset import samples_to_validate_on
from onnxprof.inputs.sample_files import MAX_FILES
from onnxprof.results.tune import Outcome, TuneRequest
from onnxprof.text import counted
from onnxprof.tuner.policy import POLICY
from onnxprof.tuner.verdicts import Quality, why_too_inexact


@dataclass(frozen=True)
class Refusal:
    status: Outcome
    reason: str


@dataclass(frozen=True)
class Decision:
    """Whether a candidate's outputs are acceptable."""

    refusal: Refusal | None = None
    # The upper confidence bound on its drop, if it is lossy and was validated.
    drop_bound: float | None = None
    # Whether it failed a validation that it had enough samples to pass.
    refuted: bool = False


def risk_after(failures: int) -> float:
    return POLICY.later_risks / 2.0**failures if failures else POLICY.first_risk


def decide(quality: Quality, request: TuneRequest, risk: float) -> Decision:
    """Judge a candidate's outputs on the selection set or on the validation set."""
    is_test = quality.lossy and not quality.chooses and not quality.too_few
    if reason := why_too_inexact(quality, request):
        return Decision(Refusal(Outcome.OVER_LIMIT, reason), refuted=is_test)
    if not quality.lossy:
        return Decision()
    bound = None
    if quality.chooses:
        reason = _why_unpromising(quality, request)
    elif (
        not (reason := _why_error_unproven(quality, request, risk)) and request.max_drop is not None
    ):
        bound = max((losses.bound(risk) for losses in quality.losses), default=None)
        reason = _why_drop_unproven(quality, request.max_drop, bound)
    refusal = Refusal(Outcome.NOT_PROVEN, reason) if reason else None
    return Decision(refusal, bound, refuted=is_test and bool(reason))


def _why_unpromising(quality: Quality, request: TuneRequest) -> str:
    """A candidate that is likely to fail is not validated, which would make later tests harder."""
    score, limit = quality.score, request.max_drop
    if not score or limit is None or quality.too_few or score.likely_drop <= limit:
        return ""
    drop, likely, most = (drop_text(x, score) for x in (score.drop, score.likely_drop, limit))
    return (
        f"it lost {drop} on {counted(score.samples, 'sample')}, which points to a loss of about "
        f"{likely} on others, over the limit of {most}. {_what_would_prove(quality, limit)}"
    )


def error_bound(error: float, call_errors: Sequence[float], risk: float) -> float:
    """From Student's t on the calls' squared errors. A single call has no spread to allow for."""
    squares = [call_error**2 for call_error in call_errors]
    if len(squares) < 2 or not any(squares):
        return error
    spread = statistics.stdev(squares) / statistics.fmean(squares) / math.sqrt(len(squares))
    return error * math.sqrt(1 + student_t(len(squares) - 1, risk) * spread)


def _why_error_unproven(quality: Quality, request: TuneRequest, risk: float) -> str:
    error, limit, calls = quality.error, request.max_error, len(quality.call_errors)
    if not error or limit is None:
        return ""
    if (bound := error_bound(error, quality.call_errors, risk)) <= limit:
        return ""
    # The margin shrinks with the root of the number of samples.
    factor = ((bound**2 - error**2) / max(limit**2 - error**2, 1e-30)) ** 2
    needed = math.ceil(min(factor * max(quality.samples or 0, calls), MAX_FILES))
    return (
        f"its error was {small(error)}, and {counted(calls, 'validation call')} cannot rule out "
        f"{small(bound)}, which is over {limit:g}. {_samples_sentence(quality, needed)}"
    )


def _why_drop_unproven(quality: Quality, limit: float, bound: float | None) -> str:
    if not (score := quality.score) or bound is None:
        return "no validation sample had an answer to compare. Give other --inputs"
    if not quality.samples:
        return f"generated inputs say nothing about its loss. {_what_would_prove(quality, limit)}"
    if bound <= limit:
        return ""
    drop, most, allowed = (drop_text(x, score) for x in (score.drop, bound, limit))
    return (
        f"it lost {drop}, and {counted(score.samples, 'validation sample')} cannot rule out a loss "
        f"of {most}, which is over {allowed}. {_what_would_prove(quality, limit)}"
    )


def _what_would_prove(quality: Quality, limit: float) -> str:
    counts = []
    for losses in quality.losses:
        if (needed := losses.samples_needed(limit, POLICY.first_risk)) is None:
            return _samples_sentence(quality, None)
        # A sample without an answer, such as a picture with nothing to detect, proves nothing.
        counts.append(math.ceil(needed * max(quality.distinct / len(losses), 1)))
    return _samples_sentence(quality, max(counts))


def _samples_sentence(quality: Quality, validating: int | None) -> str:
    """Say what the user can do to validate on so many samples."""
    if validating is None or (total := samples_to_validate_on(validating)) > MAX_FILES:
        return "No practical number of samples would prove the limit"
    if quality.cut_short and validating <= quality.available:
        return f"There was no time for the {roughly(validating)} that it needs. Raise --budget"
    if not quality.chooses and validating <= (quality.samples or 0):
        return "The test was stricter because an earlier candidate had failed it"
    return f"Proving the limit takes about {roughly(total)} different real samples"
