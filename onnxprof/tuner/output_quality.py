"""Measures a candidate's output error and accuracy loss, and the error that each change adds."""

import functools
from dataclasses import replace

from onnxprof.bench.metrics.loss_bound import least_samples
from onnxprof.bench.output_check import Evaluation, repeatable
from onnxprof.errors import InputError
from onnxprof.inputs.dataset import Split
from onnxprof.passes.base import Effect
from onnxprof.results.score import Score
from onnxprof.results.tune import Candidate, Change, in_slot, without
from onnxprof.runtime.output_error import ALL_BLANK, ROUNDING, Agreement
from onnxprof.runtime.plan import Plan
from onnxprof.tuner.acceptance import Quality, why_too_inexact
from onnxprof.tuner.candidate_builder import CandidateBuilder, with_case
from onnxprof.tuner.first_difference import where_it_differs
from onnxprof.tuner.fixes import FIXES, is_users, uses_calibration_set, with_effect
from onnxprof.tuner.policy import POLICY
from onnxprof.tuner.trial_log import output_changes

# The error that is accepted of a provider which is used without being asked for, as CUDA's TF32 is.
DEFAULT_PROVIDER_ERROR = 0.01
# And of one that is named after another. That leaves room for 16-bit arithmetic, but not for a bug.
NAMED_PROVIDER_ERROR = 0.05
OTHER_SHAPES = "its outputs have other shapes than the original's, which only --max-drop can judge"


def _is_exact(change: Change) -> bool:
    return bool(change.fix) and FIXES[change.fix].effect.is_exact


def _is_calibrated(candidate: Candidate) -> bool:
    return any(map(uses_calibration_set, candidate))


class OutputInspector:
    """Compares candidates' outputs with the original model's.

    Its methods raise `WorkerError` or `InputError` for a candidate that cannot be built.
    """

    def __init__(self, builder: CandidateBuilder) -> None:
        self._builder = builder
        # By the candidate, the split and the provider.
        self._evaluations: dict[tuple[Candidate, Split, str], Evaluation] = {}
        checker = builder.planner.checker(builder.baseline)
        self._reference, self._count = checker.provider, functools.cache(checker.count)

    def needs_check(self, candidate: Candidate) -> bool:
        """Return whether a candidate's outputs can differ from the original's at all."""
        changes = without(output_changes(candidate), "batch")
        return bool(changes) or self._builder.case(candidate).provider != self._reference

    def _known(self, candidate: Candidate, split: Split, provider: str = "") -> Evaluation | None:
        return self._evaluations.get((output_changes(candidate), split, provider))

    def is_validated(self, candidate: Candidate) -> bool:
        return not self.needs_check(candidate) or self._known(candidate, "validation") is not None

    def is_lossy(self, candidate: Candidate) -> bool:
        """Return whether a candidate has a lossy fix, or a provider that may be lossy."""
        if with_effect(candidate, Effect.LOSSY):
            return True
        seen = self._known(candidate, "selection")
        is_exact = seen and seen.agreed and seen.agreed.error <= ROUNDING
        moved = in_slot(candidate, "provider") and self.needs_check(candidate) and not is_exact
        return bool(moved and self._builder.request.allows_loss)

    def _validation_samples(self, candidate: Candidate) -> tuple[int, int]:
        """Return (number of validation samples, number of them that there is time to run)."""
        builder = self._builder
        available = self._count(_is_calibrated(candidate), "validation")
        baseline = builder.baseline.measurement
        rows = max((baseline.given_samples or 1) // max(len(baseline.samples), 1), 1)
        return available, min(available, builder.costs.bound_calls * (baseline.case.batch or rows))

    def _has_too_few(self, candidate: Candidate, validated: Score | None = None) -> bool:
        """Return whether the validation set is too small to validate --max-drop at zero loss."""
        if (limit := self._builder.request.max_drop) is None:
            return False
        # The range of the user's own metric is unknown, so no count is too few for that.
        has_own_metric = self._builder.planner.host.settings.has_own_metric
        least = 1 if has_own_metric else least_samples(limit, POLICY.first_risk)
        return (validated.samples if validated else self._validation_samples(candidate)[1]) < least

    def calls(self, candidate: Candidate, split: Split) -> int:
        """Return the maximum number of inference calls for checking outputs on the data `split`.

        The number is fixed in advance, and does not depend on what those calls return.
        """
        costs, limits_loss = self._builder.costs, self._builder.request.max_drop is not None
        if split == "validation" and limits_loss and self.is_lossy(candidate):
            return costs.validation_calls if self._has_too_few(candidate) else costs.bound_calls
        return costs.selection_calls if split == "selection" else costs.validation_calls

    def evaluation(self, candidate: Candidate, split: Split, provider: str = "") -> Evaluation:
        if (key := (output_changes(candidate), split, provider)) not in self._evaluations:
            builder = self._builder
            plan = builder.plan(candidate)
            if provider:
                plan = with_case(plan, plan.case, provider=provider, tweaks=())
            plan.host.context.progress("Checking the outputs", None)
            most = self.calls(candidate, split)
            most = max(round(most * (builder.baseline.case.batch or 1) / (plan.case.batch or 1)), 1)
            checker = builder.planner.checker(plan)
            checks = checker.checks(plan.case.batch, _is_calibrated(candidate), split, most)
            config = repeatable(plan) if self.needs_check(candidate) else None
            self._evaluations[key] = checker.evaluate(config, checks)
        return self._evaluations[key]

    def _exact_error(self, candidate: Candidate) -> float:
        """Return the output error of the lossless fixes alone, on the reference provider."""
        if not any(map(_is_exact, output_changes(candidate))):
            return 0.0
        exact = tuple(c for c in candidate if _is_exact(c) or c.slot in ("batch", "provider"))
        elsewhere = self._builder.case(candidate).provider != self._reference
        agreed = self.evaluation(exact, "selection", self._reference if elsewhere else "").agreed
        return agreed.error if agreed else float("inf")

    def _of_provider(self, candidate: Candidate) -> Agreement | None:
        """Measure the output error from just running the original model on a candidate's provider.

        Return None if that provider computed the expected outputs, or if it is neither requested by
        the user nor used by default. The error is capped, unless the user put that provider first.
        """
        host, name = self._builder.planner.host, self._builder.case(candidate).provider
        if name == self._reference or name not in host.providers:
            return None
        plain = tuple(c for c in candidate if c.slot == "provider")
        agreed = self.evaluation(plain, "selection").agreed
        if not agreed or (host.settings.provider and not plain):
            return agreed
        most = NAMED_PROVIDER_ERROR if host.settings.provider else DEFAULT_PROVIDER_ERROR
        return Agreement(min(agreed.error, most), None, None)

    def quality(self, candidate: Candidate, split: Split, change: Change | None = None) -> Quality:
        """Measure a candidate model's output error and accuracy loss on the data `split`.

        If `change`, one of the candidate's changes, is given, also measure the error that it adds.
        """
        quality = self._quality(candidate, split, change)
        blamed = [change] if change else candidate
        if not (any(map(is_users, blamed)) and why_too_inexact(quality, self._builder.request)):
            return quality
        inputs = self.evaluation(candidate, split).worst_inputs
        where = where_it_differs(self._builder, candidate, inputs) if inputs else ""
        return replace(quality, where=where)

    def _quality(self, candidate: Candidate, split: Split, change: Change | None) -> Quality:
        if not self.needs_check(candidate):
            return Quality(candidate)
        evaluation, request = self.evaluation(candidate, split), self._builder.request
        agreed, score = evaluation.agreed, evaluation.score
        if agreed and agreed.all_blank:
            raise InputError(f"{ALL_BLANK}; give --inputs")
        available, affordable = self._validation_samples(candidate)
        exact_error = self._exact_error(candidate)
        quality = Quality(
            candidate,
            samples=evaluation.samples,
            exact_error=exact_error,
            score=score,
            on_selection_set=split == "selection",
            lossy=self.is_lossy(candidate),
            losses=evaluation.losses,
            call_errors=evaluation.call_errors,
            distinct=min(evaluation.samples, available)
            if split == "validation"
            else evaluation.samples,
            available=available,
            cut_short=affordable < available,
            too_few=self._has_too_few(candidate, score if split == "validation" else None),
        )
        if agreed is None:
            # Sizes that depend on the data can change. A metric can judge that, and no error can.
            has_metric = score and request.max_drop is not None and request.max_error is None
            return quality if has_metric else replace(quality, fault=OTHER_SHAPES)
        provider = self._of_provider(candidate) or Agreement(0, None, None)
        fault = "" if provider.flattened else agreed.flattened
        quality = replace(quality, error=agreed.error, provider_error=provider.error, fault=fault)
        if change is None or not output_changes((change,)):
            return quality
        rest = without(candidate, change.slot)
        if _is_exact(change):
            known = self._known(rest, "selection") or self._known(
                rest, "selection", self._reference
            )
            added = exact_error - (self._exact_error(rest) if known else 0)
        else:
            known = self._known(rest, "selection")
            added = agreed.error - (known.agreed.error if known and known.agreed else exact_error)
        return replace(quality, added_error=max(added, 0))

    def with_error(self, plan: Plan, candidate: Candidate) -> Plan:
        """Return `plan` with the candidate's measured output error, preferably from validation."""
        evaluation = self._known(candidate, "validation") or self._known(candidate, "selection")
        return plan.knowing(evaluation.noted_in(plan.measurement)) if evaluation else plan
