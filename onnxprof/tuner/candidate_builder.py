"""Builds the model and run settings of each candidate (a set of changes) that the tuner tries."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from msgspec import structs

from onnxprof.bench.planners.base import Planner
from onnxprof.errors import InputError, NothingToFix
from onnxprof.graph.dependencies import upstream_layers
from onnxprof.graph.model import Model
from onnxprof.inputs.decoder_io import can_share
from onnxprof.passes.base import Effect, Pass, Quantizer
from onnxprof.passes.catalogue.cut_padding import mask_of, padded_share
from onnxprof.passes.jobs import PassJob
from onnxprof.profiler.model_context import Match, ModelContext
from onnxprof.results.case import Case
from onnxprof.results.recording import TuneRecording
from onnxprof.results.tune import Candidate, Change, TuneRequest, in_slot, with_changes, without
from onnxprof.runtime.deadline import Deadline
from onnxprof.runtime.output_error import flatten, holds_numbers
from onnxprof.runtime.plan import Plan
from onnxprof.runtime.workers.process import WorkerError
from onnxprof.runtime.workers.script.arrays import load_arrays
from onnxprof.tuner.baseline_profile import BaselineProfile, profile_interleaved
from onnxprof.tuner.costs import StepCosts
from onnxprof.tuner.fixes import (
    FIXES,
    Fix,
    SessionSetting,
    applied_before,
    find_match,
    fixes_of,
    needs_screening,
    passes_of,
    precision_of,
    uses_calibration_set,
    with_effect,
)
from onnxprof.tuner.mixed_precision import Savings, fp16_savings, measured_savings, to_exclude
from onnxprof.tuner.policy import POLICY
from onnxprof.tuner.scope import LayerScope, never_run
from onnxprof.tuner.short_trials import ShortTrials
from onnxprof.tuner.trial_log import TrialLog
from onnxprof.tuner.variants import fastest_variants

# This many calls are read to see what the samples vary.
SURVEYED_CALLS = 32
_SETTINGS = ("provider", "threads", "opt", "batch")
# The file that a copy was made from, and the pass, excluded layers and variants that made it.
_CopyKey = tuple[Path, str, tuple[str, ...], tuple[tuple[str, str], ...]]


def _copy_key(model: Model, change: Change) -> _CopyKey:
    return model.path, change.fix, change.excluded, change.variants


def with_case(plan: Plan, case: Case, **fields: Any) -> Plan:
    """Return a copy of `plan` that runs `case`, with `fields` (such as threads=1) overridden."""
    return plan.knowing(structs.replace(plan.measurement, case=structs.replace(case, **fields)))


@dataclass(eq=False)
class CandidateBuilder:
    """Builds and caches the models and plans of candidates.

    Its methods raise `WorkerError` or `InputError` for a candidate that cannot be built.
    """

    planner: Planner
    baseline: Plan
    recording: TuneRecording
    log: TrialLog
    costs: StepCosts
    baseline_pass_s: float

    def __post_init__(self) -> None:
        self.profile = BaselineProfile(self.baseline.measurement)
        self._plain = {(self.baseline.case.batch, self.baseline_pass_s): self.baseline}
        self._copies: dict[_CopyKey, Model | Exception] = {}
        self._matches: dict[tuple[Path, Case, str], Match] = {}
        self._layer_errors: dict[tuple[Path, str], dict[str, float]] = {}
        self._savings: dict[tuple[Path, str, Case], Savings] = {}
        self._variants: dict[tuple[str, Case], tuple[tuple[str, str], ...]] = {}
        self.short_trials = ShortTrials(self.planner.host.interpreter)

    @property
    def request(self) -> TuneRequest:
        return self.recording.request

    def use_profile(self, profile: BaselineProfile) -> None:
        self.profile = profile
        # A pass may match other layers, now that more is known of them.
        self._matches.clear()

    def _plain_case(self, candidate: Candidate) -> Case:
        """Return a candidate's provider, threads and other run settings, without its fixes."""
        values = {change.slot: change.value for change in candidate if change.slot in _SETTINGS}
        tweaks = tuple(option for change in candidate for option in change.provider_options)
        return structs.replace(self.baseline.case, **values, tweaks=tweaks, fixes=(), options=())

    def case(self, candidate: Candidate) -> Case:
        """Return a candidate's run configuration (`Case`) without building its model.

        The `precision` field is the baseline's, even if the candidate quantizes the model.
        """
        fixes = fixes_of(candidate)
        names = tuple(change.name for _, change in fixes)
        settings = (fix for fix, _ in fixes if isinstance(fix, SessionSetting))
        options = tuple(option for setting in settings for option in setting.options.items())
        return structs.replace(self._plain_case(candidate), fixes=names, options=options)

    def precision(self, candidate: Candidate, model: Model) -> str:
        """Return the precision that a candidate converts to, or else that of `model`."""
        change = in_slot(candidate, "precision")
        return precision_of(FIXES[change.fix]) if change else model.precision

    def _plain_plan(self, candidate: Candidate, pass_s: float | None = None) -> Plan:
        """Return the plan for the unchanged model at a candidate's batch size."""
        planner, change = self.planner, in_slot(candidate, "batch")
        batch = int(change.value or 1) if change else self.baseline.case.batch
        if (key := (batch, self.baseline_pass_s if pass_s is None else pass_s)) not in self._plain:
            batches = [batch] if batch and (change or planner.inputs.batches()) else []
            plans = planner.plans(batches, [planner.model.precision], key[1])
            wanted = structs.replace(self.baseline.case, batch=batch)
            self._plain[key] = next(plan for plan in plans if plan.case == wanted)
        plan = self._plain[key]
        if not plan.measurement.may_run:
            raise InputError(plan.measurement.reason)
        if change and plan.least_bytes > (self.request.max_memory_mb or math.inf) * 1e6:
            raise InputError(f"it needs about {plan.least_bytes / 1e6:,.0f} MB, over --max-memory")
        return plan

    def plan(self, candidate: Candidate, pass_s: float | None = None) -> Plan:
        """Apply a candidate's passes to the model, and return a `Plan` to benchmark the result.

        `pass_s` limits the number of input samples: running each once takes about that many
        seconds.
        """
        plan, model = self._plain_plan(candidate, pass_s), self._model(candidate)
        precision = self.precision(candidate, model)
        plan = with_case(replace(plan, runs=model), self.case(candidate), precision=precision)
        fixes = (fix for fix, _ in fixes_of(candidate))
        shares = any(isinstance(fix, SessionSetting) and fix.shares_cache for fix in fixes)
        if plan.generation and (shares or plan.generation.wiring["shared"]):
            plan = replace(plan, generation=plan.generation.sharing(can_share(model)))
        return plan

    def _model(self, candidate: Candidate) -> Model:
        model = self._plain_plan(candidate).source
        for fix, change in passes_of(candidate):
            if (key := _copy_key(model, change)) not in self._copies:
                try:
                    self._copies[key] = self._fixed(candidate, model, fix, change)
                except (WorkerError, InputError) as error:
                    self._copies[key] = error
            if isinstance(copy := self._copies[key], Exception):
                raise copy
            model = copy
        return model

    def unbuilt(self, candidate: Candidate) -> list[Change]:
        """Return the passes that would still have to be applied to build a candidate."""
        changes = [change for _, change in passes_of(candidate)]
        batch = self.case(candidate).batch
        model = self._plain.get((batch, self.baseline_pass_s), self.baseline).source
        for index, change in enumerate(changes):
            copy = self._copies.get(_copy_key(model, change))
            if copy is None or (change.is_mixed and not change.excluded):
                return changes[index:]
            model = copy if isinstance(copy, Model) else model
        return []

    def _fixed(self, candidate: Candidate, model: Model, fix: Pass, change: Change) -> Model:
        # An earlier fix can have left this one nothing to do.
        if not self._changes_anything(candidate, model, fix, change):
            return model
        with self.costs.learning(fix):
            return self._job(candidate, model, fix, change).fixed()

    def _changes_anything(
        self, candidate: Candidate, model: Model, fix: Pass, change: Change
    ) -> bool:
        match, won = self._match(candidate, model, fix), dict(change.variants)
        return any(node.name in won for node in match.nodes) if won else bool(match)

    def _job(self, candidate: Candidate, model: Model, fix: Pass, change: Change) -> PassJob:
        excluded = {node.name for node in model.graph.nodes if self.scope.why_left_alone(node)}
        excluded.update(change.excluded)
        nodes = [n for n in self._match(candidate, model, fix).nodes if n.name not in excluded]
        if variants := dict(change.variants):
            nodes = [node for node in nodes if node.name in variants]
        checker = self.planner.checker(self.baseline)
        most = self.costs.calibration_calls
        samples = checker.calibration(most)[0] if uses_calibration_set(change) else []
        context, call = self._context(candidate, model), self._plain_plan(candidate).inputs
        return PassJob(
            fix, context, self.planner.host, nodes, excluded, samples, call, change.variants
        )

    def _context(self, candidate: Candidate, model: Model) -> ModelContext:
        case, unread = self._plain_case(candidate), self.request.unread_outputs
        measurement = structs.replace(self.profile.measurement, case=case, unread_outputs=unread)
        return ModelContext(model, measurement, self.planner.host.machine, self.baseline.generation)

    def _match(self, candidate: Candidate, model: Model, fix: Fix) -> Match:
        if (key := (model.path, self._plain_case(candidate), fix.key)) not in self._matches:
            match = find_match(fix, self._context(candidate, model))
            # A resumed search keeps the layers of its saved trials, whatever is measured now.
            timed = (trial for trial in self.log.trials if trial.ratio and not trial.short)
            joined = (trial for trial in self.log.trials if trial.change in self.log.best)
            saved = (trial.layers for trial in (*timed, *joined) if trial.name == fix.key)
            won = set(next(saved, ())) or self.profile.won(fix)
            if needs_screening(fix) and (won or fix.key not in self.request.fixes):
                match = Match([node for node in match.nodes if node.name in won])
            self._matches[key] = match
        return self._matches[key]

    def match(self, candidate: Candidate, fix: Fix) -> Match:
        """Return the layers that a fix would change if it were added to a candidate."""
        return self._match(candidate, self._model(applied_before(candidate, fix)), fix)

    def alters_padding(self, candidate: Candidate) -> Change | None:
        """Return the change in `candidate` that alters outputs at padding tokens, or None."""
        cutting = with_effect(candidate, Effect.EXACT_UNPADDED)
        provider = tuple(change for change in candidate if change.slot == "provider")
        return next((c for c in cutting if self.match(provider, FIXES[c.fix]).detail), None)

    def resolved(self, candidate: Candidate) -> Candidate:
        """Fill in what must be measured to build a candidate, and drop passes that are left idle.

        That is each layer's variant of a pass, and the layers that mixed precision leaves in float.
        """
        for fix, change in passes_of(candidate):
            if fix.variants:
                candidate = self._with_variants(candidate, fix, change)
            elif change.is_mixed and not change.excluded:
                model = self._model(applied_before(candidate, fix))
                job, key = self._job(candidate, model, fix, change), (model.path, fix.key)
                if key not in self._layer_errors and change.error_share < 1:
                    self._layer_errors[key] = job.layer_errors(self.costs.ranking_s)
                if (place := (*key, self._plain_case(candidate))) not in self._savings:
                    self._savings[place] = self._measure_savings(candidate, change, job)
                errors = self._layer_errors.get(key, {})
                excluded = to_exclude(errors, self._savings[place], change.error_share)
                candidate = with_changes(candidate, structs.replace(change, excluded=excluded))
        return candidate

    def _with_variants(self, candidate: Candidate, fix: Pass, change: Change) -> Candidate:
        model = self._model(applied_before(candidate, fix))
        if change.variants or change in self.log.best:
            # A quantizer that came later in the search may have taken all its layers.
            is_used = self._changes_anything(candidate, model, fix, change)
            return candidate if is_used else without(candidate, change.slot)
        # Without variants, the pass estimates which are best.
        if not self.profile.input_shapes:
            return candidate
        if (key := (fix.key, self._plain_case(candidate))) not in self._variants:
            self.planner.host.context.progress(f"Timing each layer with {fix.key}", None)
            # The profile has the shapes of the original's layers, so those are preferred.
            timed = self.baseline.source if self._match((), self.baseline.source, fix) else model
            plan = replace(with_case(self._plain_plan(candidate), key[1]), source=timed)
            nodes = self._job(candidate, timed, fix, change).nodes
            until = Deadline().within(POLICY.variants_share * self.costs.budget_s)
            chosen = fastest_variants(fix, nodes, plan, self.profile, self.short_trials, until)
            self._variants[key] = tuple(chosen.items())
        if not self._variants[key] and fix.key not in self.request.fixes:
            raise NothingToFix("no layer was found on which it is faster")
        return with_changes(candidate, structs.replace(change, variants=self._variants[key]))

    def _measure_savings(self, candidate: Candidate, change: Change, job: PassJob) -> Savings:
        """Estimate the time that quantizing each layer saves.

        If any layer is a Conv, which can be slower in int8, both models are profiled.
        Otherwise the saving is taken to be proportional to the layer's time.
        """
        layers = [node.name for node in job.nodes]
        if precision_of(job.rewrite) == "fp16":
            return fp16_savings({layer: self.profile.share([layer]) for layer in layers})
        if any(node.op == "Conv" for node in job.nodes):
            whole = structs.replace(change, name=change.fix, error_share=1)
            self.planner.host.context.progress(f"Timing each layer with {change.fix}", None)
            before = applied_before(candidate, job.rewrite)
            both = (before, with_changes(before, whole))
            plans = list(map(self.plan, both))
            plain, quantized = profile_interleaved(self.planner, plans, self.costs.pass_s)
            if plain.times_ms and quantized.times_ms:
                chains = isinstance(job.rewrite, Quantizer) and job.rewrite.chains
                return measured_savings(job.context.graph, layers, plain, quantized, chains)
        return Savings({layer: max(self.profile.share([layer]), 1e-6) for layer in layers})

    def has_layer_errors(self, fix: Fix) -> bool:
        return any(key == fix.key for _, key in self._layer_errors)

    @cached_property
    def calls(self) -> list[dict[str, Any]]:
        """The input feeds of a few inference calls, chosen to represent the user's samples."""
        plan = self.baseline
        checks = self.planner.checker(plan).checks(plan.case.batch, False, "all", SURVEYED_CALLS)
        return [load_arrays(check.inputs) for check in checks]

    @property
    def shapes_vary(self) -> bool:
        shapes = ({name: x.shape for name, x in flatten(call).items()} for call in self.calls)
        return len(set(map(repr, shapes))) > 1

    @cached_property
    def padded_share(self) -> float:
        return padded_share(mask_of(self.baseline.source.outline), self.calls)

    @cached_property
    def scope(self) -> LayerScope:
        plan, worker = self.baseline, self.planner.worker
        # A generation runs both branches of a merged decoder, and is judged by its tokens.
        if plan.generation:
            return LayerScope(self.request)
        checker, graph = self.planner.checker(plan), plan.source.graph
        checks = checker.checks(plan.case.batch, False, "selection", self.costs.selection_calls)
        files, unrun = [check.inputs for check in checks], set[str]()
        held: dict[str, bool] = {}
        for file in files:
            for name, array in flatten(load_arrays(checker.expected(file))).items():
                held[name] = held.get(name, False) or holds_numbers(array)
        if any(node.op == "If" for node in graph.nodes):
            case = structs.replace(plan.case, provider=checker.provider, opt="none")
            kernels = worker.kernels(plan.host.config(plan.source, case), *files)
            unrun = never_run(graph, (kernel.name for kernel in kernels))
        worker.close()
        blank = [name for name, numbers in held.items() if not numbers]
        return LayerScope(self.request, unrun, blank, upstream_layers(plan.source, blank))
