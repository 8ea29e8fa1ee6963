"""Measures a candidate's output error, and tells what part of that each change adds."""

from dataclasses import replace

from msgspec import structs

from onnxprof.engine.checking import Judged, repeatable
from onnxprof.errors import InputError
from onnxprof.inputs.dataset import Split
from onnxprof.measure.outputs import ALL_BLANK, Agreement
from onnxprof.measure.plan import Plan
from onnxprof.results.search import Candidate, Change
from onnxprof.rules.catalogue import RULES
from onnxprof.rules.rule import Safety
from onnxprof.search.building import Builder
from onnxprof.search.candidate import without
from onnxprof.search.judging import Quality

# The error that is accepted of a provider which is used without being asked for, as CUDA's TF32 is.
DEFAULT_PROVIDER_ERROR = 0.01
OTHER_SHAPES = "its outputs have other shapes than the original's, which only --max-drop can judge"


def bearing(candidate: Candidate) -> Candidate:
    """Without the changes that cannot move an output."""

    def moves(change: Change) -> bool:
        if not (rule := RULES.get(change.rule)):
            return change.slot != "threads"
        return not rule.options or rule.safety is not Safety.EXACT

    return tuple(filter(moves, candidate))


def _is_exact(change: Change) -> bool:
    return bool(change.rule) and RULES[change.rule].safety is Safety.EXACT


class Inspector:
    """Its methods raise `WorkerError` and `InputError` as the builder's do."""

    def __init__(self, builder: Builder) -> None:
        self._builder = builder
        # By the candidate, the split and the provider.
        self._agreed: dict[tuple[Candidate, Split, str], Judged] = {}
        self.reference = builder.planner.checker(builder.baseline).provider

    def needs_check(self, candidate: Candidate) -> bool:
        """Not if it runs the very file and provider that the original's outputs come from."""
        changes = without(bearing(candidate), "batch")
        return bool(changes) or self._builder.case(candidate).provider != self.reference

    def is_checked(self, candidate: Candidate, split: Split) -> bool:
        return not self.needs_check(candidate) or (bearing(candidate), split, "") in self._agreed

    def judged(self, candidate: Candidate, split: Split, provider: str = "") -> Judged:
        if (key := (bearing(candidate), split, provider)) not in self._agreed:
            builder, costs = self._builder, self._builder.costs
            plan = builder.plan(candidate)
            if provider:
                case = structs.replace(plan.case, provider=provider, tweaks=())
                plan = plan.knowing(structs.replace(plan.measurement, case=case))
            plan.host.context.progress("Checking the outputs", None)
            most = costs.choosing_calls if split == "choose" else costs.reporting_calls
            most = max(round(most * (builder.baseline.case.batch or 1) / (plan.case.batch or 1)), 1)
            calibrated = any(RULES[each.rule].calibrates for each in candidate if each.rule)
            checker = builder.planner.checker(plan)
            checks = checker.checks(plan.case.batch, calibrated, split, most)
            config = repeatable(plan) if self.needs_check(candidate) else None
            self._agreed[key] = checker.judge(config, checks)
        return self._agreed[key]

    def _exact_error(self, candidate: Candidate) -> float:
        """On the reference provider, so that no fix is charged with another provider's rounding."""
        if not any(map(_is_exact, bearing(candidate))):
            return 0.0
        exact = tuple(c for c in candidate if _is_exact(c) or c.slot in ("batch", "provider"))
        elsewhere = self._builder.case(candidate).provider != self.reference
        agreed = self.judged(exact, "choose", self.reference if elsewhere else "").agreed
        return agreed.error if agreed else float("inf")

    def _of_provider(self, candidate: Candidate) -> Agreement | None:
        """How the unchanged file agrees on the candidate's provider, if the user chose that."""
        host, name = self._builder.planner.host, self._builder.case(candidate).provider
        if name == self.reference or name not in host.providers:
            return None
        plain = tuple(c for c in candidate if c.slot == "provider")
        agreed = self.judged(plain, "choose").agreed
        if agreed and not host.settings.provider:
            return Agreement(min(agreed.error, DEFAULT_PROVIDER_ERROR), None, None)
        return agreed

    def quality(self, candidate: Candidate, split: Split, change: Change | None = None) -> Quality:
        """With the error that `change` adds, if one is given."""
        if not self.needs_check(candidate):
            return Quality(candidate)
        judged, search = self.judged(candidate, split), self._builder.search
        agreed, samples, score = judged.agreed, judged.samples, judged.score
        if agreed is None:
            # Sizes that depend on the data can change. A metric can judge that, and no error can.
            fault = (
                ""
                if score and search.max_drop is not None and search.max_error is None
                else OTHER_SHAPES
            )
            return Quality(
                candidate,
                None,
                samples,
                None,
                self._exact_error(candidate),
                fault=fault,
                score=score,
                chooses=split == "choose",
            )
        if agreed.all_blank:
            raise InputError(f"{ALL_BLANK}; give --inputs")
        provider = self._of_provider(candidate) or Agreement(0, None, None)
        fault = "" if provider.flattened else agreed.flattened
        exact_error = self._exact_error(candidate)
        quality = Quality(
            candidate,
            agreed.error,
            samples,
            None,
            exact_error,
            provider.error,
            (),
            fault,
            score,
            split == "choose",
        )
        if change is None or not bearing((change,)):
            return quality
        rest = without(candidate, change.slot)
        if _is_exact(change):
            known = self._agreed.keys() & {
                (bearing(rest), "choose", x) for x in ("", self.reference)
            }
            added = exact_error - (self._exact_error(rest) if known else 0)
        else:
            earlier = self._agreed.get((bearing(rest), "choose", ""), Judged(None, None, 0)).agreed
            added = agreed.error - (earlier.error if earlier else exact_error)
        return replace(quality, added_error=max(added, 0))

    def with_error(self, plan: Plan, candidate: Candidate) -> Plan:
        """With the figures from the samples that report, or else from those that choose."""
        splits: tuple[Split, ...] = ("report", "choose")
        for split in splits:
            if judged := self._agreed.get((bearing(candidate), split, "")):
                return plan.knowing(judged.noted_in(plan.measurement))
        return plan
