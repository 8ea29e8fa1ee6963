"""Makes a candidate into a plan, by applying its fixes to copies of the model."""

import math
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from msgspec import structs

from onnxprof.bench.planners.base import Planner
from onnxprof.errors import InputError
from onnxprof.graph.dependencies import feeding
from onnxprof.graph.model import Model
from onnxprof.inputs.decoder_io import can_share
from onnxprof.passes.base import Pass, Quantizer
from onnxprof.passes.catalogue.cut_padding import mask_of, padded_share
from onnxprof.passes.jobs import PassJob
from onnxprof.profiler.model_context import Match, ModelContext
from onnxprof.results.case import Case
from onnxprof.results.measurement import Measurement
from onnxprof.results.tune import Candidate, Change, TuneRequest, in_slot, with_changes, without
from onnxprof.runtime.output_error import flatten, holds_numbers
from onnxprof.runtime.plan import Plan
from onnxprof.runtime.workers.process import WorkerError
from onnxprof.runtime.workers.script.arrays import load_arrays
from onnxprof.tuner.baseline_profile import BaselineProfile, profile_interleaved
from onnxprof.tuner.costs import Costs
from onnxprof.tuner.fixes import (
    FIXES,
    Fix,
    applied_before,
    calibrates,
    fixes_of,
    needs_screening,
    passes_of,
    precision_of,
    settings_of,
)
from onnxprof.tuner.mixed_precision import Savings, measured_savings, to_exclude
from onnxprof.tuner.scope import LayerScope, never_run
from onnxprof.tuner.trial_log import TrialLog

# This many calls are read to see what the samples vary.
SURVEYED_CALLS = 32
_SETTINGS = ("provider", "threads", "opt")


class CandidateBuilder:
    """Its methods raise `WorkerError` or `InputError` for a candidate that cannot be made."""

    def __init__(
        self,
        planner: Planner,
        baseline: Plan,
        request: TuneRequest,
        log: TrialLog,
        costs: Costs,
        pass_s: float,
    ) -> None:
        """`pass_s` is the one that the baseline was planned with."""
        self.planner, self.baseline, self.costs = planner, baseline, costs
        self.request, self.log, self._pass_s = request, log, pass_s
        self.profile = BaselineProfile(baseline.measurement)
        self._plain: dict[tuple[int | None, float], Plan] = {
            (baseline.case.batch, pass_s): baseline
        }
        # Each copy, by the file that it was made from and the change that made it.
        self._copies: dict[tuple[Path, str, tuple[str, ...]], Model | Exception] = {}
        self._matches: dict[tuple[Path, Case, str], Match] = {}
        self._layer_errors: dict[tuple[Path, str], dict[str, float]] = {}
        self._savings: dict[tuple[Path, str, Case], Savings] = {}

    def plain(self, candidate: Candidate, pass_s: float | None = None) -> Plan:
        """With its settings, but none of its fixes."""
        planner, change = self.planner, in_slot(candidate, "batch")
        batch = int(change.value or 1) if change else self.baseline.case.batch
        if (key := (batch, self._pass_s if pass_s is None else pass_s)) not in self._plain:
            batches = [batch] if batch and (change or planner.inputs.batches()) else []
            plans = planner.plans(batches, [planner.model.precision], key[1])
            wanted = structs.replace(self.baseline.case, batch=batch)
            self._plain[key] = next(plan for plan in plans if plan.case == wanted)
        plan = self._plain[key]
        if not plan.measurement.may_run:
            raise InputError(plan.measurement.reason)
        if change and plan.least_bytes > (self.request.max_memory_mb or math.inf) * 1e6:
            raise InputError(f"it needs about {plan.least_bytes / 1e6:,.0f} MB, over --max-memory")
        return plan.knowing(structs.replace(plan.measurement, case=self.case(candidate, False)))

    def case(self, candidate: Candidate, with_fixes: bool = True) -> Case:
        """But for its precision, which is only known once it is built."""
        fixed = candidate if with_fixes else ()
        return structs.replace(
            self.baseline.case,
            **{c.slot: c.value for c in candidate if c.slot in (*_SETTINGS, "batch")},
            tweaks=tuple(option for each in candidate for option in each.provider_options),
            fixes=tuple(change.name for _, change in fixes_of(fixed)),
            options=tuple(
                option for setting in settings_of(fixed) for option in setting.options.items()
            ),
        )

    def plan(self, candidate: Candidate, pass_s: float | None = None) -> Plan:
        plan, model = self.plain(candidate, pass_s), self.model(candidate)
        change = in_slot(candidate, "precision")
        lowered = precision_of(FIXES[change.fix]) if change else model.precision
        case = structs.replace(self.case(candidate), precision=lowered)
        plan = replace(plan, measurement=structs.replace(plan.measurement, case=case), runs=model)
        shares = any(setting.shares_cache for setting in settings_of(candidate))
        if plan.generation and (shares or plan.generation.wiring["shared"]):
            plan = replace(plan, generation=plan.generation.sharing(can_share(model)))
        return plan

    def model(self, candidate: Candidate) -> Model:
        model = self.plain(candidate).source
        for fix, change in passes_of(candidate):
            if (key := (model.path, fix.key, change.excluded)) not in self._copies:
                try:
                    self._copies[key] = self._fixed(candidate, model, fix, change)
                except (WorkerError, InputError) as error:
                    self._copies[key] = error
            if isinstance(copy := self._copies[key], Exception):
                raise copy
            model = copy
        return model

    def unbuilt(self, candidate: Candidate) -> list[Change]:
        """The changes whose copies would have to be made."""
        changes = [change for _, change in passes_of(candidate)]
        batch = self.case(candidate).batch
        model = self._plain.get((batch, self._pass_s), self.baseline).source
        for index, change in enumerate(changes):
            copy = self._copies.get((model.path, change.fix, change.excluded))
            if copy is None or (change.is_mixed and not change.excluded):
                return changes[index:]
            model = copy if isinstance(copy, Model) else model
        return []

    def _fixed(self, candidate: Candidate, model: Model, fix: Pass, change: Change) -> Model:
        # An earlier fix can have left this one nothing to do.
        if not self._match(candidate, model, fix):
            return model
        with self.costs.learning(fix):
            return self._job(candidate, model, fix, change).fixed()

    def _job(self, candidate: Candidate, model: Model, fix: Pass, change: Change) -> PassJob:
        excluded = self.scope.excluded(model.graph) | set(change.excluded)
        nodes = [n for n in self._match(candidate, model, fix).nodes if n.name not in excluded]
        checker = self.planner.checker(self.baseline)
        samples = checker.calibration(self.costs.calibration_calls)[0] if calibrates(fix) else []
        context, call = self._context(candidate, model), self.plain(candidate).inputs
        return PassJob(fix, context, self.planner.host, nodes, excluded, samples, call)

    def _context(self, candidate: Candidate, model: Model) -> ModelContext:
        measurement: Measurement = self.profile.measurement
        case, unread = self.case(candidate, False), self.request.unread_outputs
        measurement = structs.replace(measurement, case=case, unread_outputs=unread)
        return ModelContext(model, measurement, self.planner.host.machine, self.baseline.generation)

    def _match(self, candidate: Candidate, model: Model, fix: Fix) -> Match:
        if (key := (model.path, self.case(candidate, False), fix.key)) not in self._matches:
            match = fix.find(self._context(candidate, model))
            # A resumed search keeps the layers of its saved trials, whatever is measured now.
            saved = (t.layers for t in self.log.trials if t.name == fix.key and t.ratio)
            won = set(next(saved, ())) or self.profile.won(fix)
            if needs_screening(fix) and (won or fix.key not in self.request.fixes):
                match = Match([node for node in match.nodes if node.name in won])
            self._matches[key] = match
        return self._matches[key]

    def match(self, candidate: Candidate, fix: Fix) -> Match:
        """What the rule would meet if it were added to the candidate."""
        return self._match(candidate, self.model(applied_before(candidate, fix)), fix)

    def resolved(self, candidate: Candidate) -> Candidate:
        """With the layers filled in that a mixed precision leaves in float."""
        for fix, change in passes_of(candidate):
            if change.is_mixed and not change.excluded:
                model = self.model(applied_before(candidate, fix))
                job = self._job(candidate, model, fix, change)
                if (
                    key := (model.path, fix.key)
                ) not in self._layer_errors and change.error_share < 1:
                    self._layer_errors[key] = job.layer_errors(self.costs.ranking_s)
                if (place := (*key, self.case(candidate, False))) not in self._savings:
                    self._savings[place] = self._measure_savings(candidate, change, job)
                errors = self._layer_errors.get(key, {})
                excluded = to_exclude(errors, self._savings[place], change.error_share)
                candidate = with_changes(candidate, structs.replace(change, excluded=excluded))
        return candidate

    def _measure_savings(self, candidate: Candidate, change: Change, job: PassJob) -> Savings:
        """Matrix products save in proportion to their time. Convolutions can even lose."""
        layers = [node.name for node in job.nodes]
        if any(node.op == "Conv" for node in job.nodes):
            whole = structs.replace(change, name=change.fix, error_share=1)
            both = (without(candidate, change.slot), with_changes(candidate, whole))
            self.planner.host.context.progress(f"Timing each layer with {change.fix}", None)
            plain, lowered = profile_interleaved(
                self.planner, list(map(self.plan, both)), self.costs.pass_s
            )
            if plain.times_ms and lowered.times_ms:
                chains = isinstance(job.rewrite, Quantizer) and job.rewrite.chains
                return measured_savings(job.context.graph, layers, plain, lowered, chains)
        return Savings({layer: max(self.profile.share([layer]), 1e-6) for layer in layers})

    def has_errors(self, fix: Fix) -> bool:
        """Whether its layers have been ranked already."""
        return any(key == fix.key for _, key in self._layer_errors)

    @cached_property
    def calls(self) -> list[dict[str, Any]]:
        """The inputs of calls that stand for all the user's."""
        plan = self.baseline
        checks = self.planner.checker(plan).checks(plan.case.batch, False, "both", SURVEYED_CALLS)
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
            return LayerScope(self.request, set(), set(), [])
        checker, graph = self.planner.checker(plan), plan.source.graph
        checks = checker.checks(plan.case.batch, False, "choose", self.costs.selection_calls)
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
        return LayerScope(self.request, unrun, feeding(plan.source, blank), blank)
