"""Plans ordinary benchmarks, which time single inference calls and not text generation."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from msgspec.structs import replace as with_fields

from onnxprof.bench.output_check import CallChecker, Checker, is_random, scorer_for, seeded
from onnxprof.bench.planners.base import Converter, Planner, failed, skipped
from onnxprof.bench.planners.feeder import Costs, Feeder
from onnxprof.bench.planners.input_resolution import Batching, InputResolver, why_too_large
from onnxprof.errors import InputError
from onnxprof.graph.model import Model
from onnxprof.inputs.declared import declared_inputs, defaulted_inputs
from onnxprof.inputs.images import preprocessing_for
from onnxprof.inputs.input_planner import InputPlanner
from onnxprof.inputs.memory_estimates import call_bytes, why_no_call
from onnxprof.inputs.padding import padding_of
from onnxprof.inputs.samples import Samples
from onnxprof.inputs.sources.file_names import unreadable_configs
from onnxprof.inputs.sources.model_files import example_inputs, is_torchvision, module_file
from onnxprof.inputs.user_data import Reader
from onnxprof.inputs.workload import Guess, Point, Workload
from onnxprof.results.case import Case
from onnxprof.results.measurement import Fault, Measurement
from onnxprof.results.recording import Source
from onnxprof.results.settings import Settings
from onnxprof.runtime.devices.providers import is_pytorch
from onnxprof.runtime.host import Host
from onnxprof.runtime.plan import Plan
from onnxprof.runtime.workers.process import WorkerError
from onnxprof.text import some

# One pass through the timed samples of every case takes about this share of the budget.
PASS_SHARE, USUAL_BUDGET_S = 0.03, 25.0


@dataclass
class _ResolvedPoint:
    """The inputs that the model was found to accept for one combination of --dim sizes."""

    workload: Workload
    samples: Samples | None
    feeder: Feeder
    # By the model that stands for the original: itself, or a copy with a free batch axis.
    checkers: dict[Path, Checker] = field(default_factory=dict)
    batching: Batching | None = None


class CallPlanner(Planner):
    def __init__(
        self,
        source: Source,
        host: Host,
        convert: Converter,
        costs: Costs | None = None,
        survey_s: float | None = None,
    ) -> None:
        super().__init__(source, source.file_at(host.settings.size), host, convert)
        self._source, self._survey_s, self._costs = source, survey_s, {} if costs is None else costs
        model, settings = self.model, host.settings
        path = settings.inputs or example_inputs(source, settings.size)
        reader = Reader(
            [*declared_inputs(model), *defaulted_inputs(model)],
            settings.labels,
            [value.name for value in model.outline.graph.output],
            functools.partial(preprocessing_for, source, settings),
            uses_extras=settings.has_own_metric,
            notice=host.context.notice,
        )
        self._data = data = reader.read(Path(path)) if path else []
        self.labels, self._padding = reader.labels, padding_of(data, reader.inputs)
        is_sized = bool(source.exports and settings.size)
        shaped = with_fields(settings, shape=_at_size(settings, model)) if is_sized else settings
        self.inputs = InputPlanner(model, shaped, data[0].arrays if data else {}, is_sized)
        # A torchvision export was already checked against PyTorch, at another batch size.
        is_plain = is_torchvision(source) and not (settings.shape or data)
        self._checked = is_plain and "batch" in self.inputs.roles
        self._scorer = scorer_for(with_fields(settings, labels=self.labels), host.context)
        ignored = [name for file in data for name in file.extras if name != self.labels]
        self._notes = self._loading_notes + reader.notes + unreadable_configs(model.source)
        if ignored and not settings.has_own_metric:
            hint = "" if self.labels else " If one holds labels, name it with --labels."
            self._notes += [
                "These arrays are not inputs of the model, and were ignored: "
                f"{some(ignored)}.{hint}"
            ]
        self._resolver = InputResolver(model, self.inputs, host, self.worker)
        self._resolved: dict[Point, _ResolvedPoint | InputError | WorkerError] = {}

    def _resolve(self, point: Point) -> _ResolvedPoint | InputError | WorkerError:
        if point not in self._resolved:
            self.host.context.progress(f"Checking that {self.model.name} runs", None)
            try:
                workload = self._workload(point)
                samples = self._samples(point, workload) if self._data else None
                feeder = Feeder(workload, samples, self.worker, self._costs, self._survey_s)
                self._resolved[point] = _ResolvedPoint(workload, samples, feeder)
            except (InputError, WorkerError) as error:
                self._resolved[point] = error
        return self._resolved[point]

    def _workload(self, point: Point) -> Workload:
        if self._checked:
            return self.inputs.workload(point, Guess())
        workload = self._resolver.workload(point)
        if (workload.fixed_batch or 1) > 1 and not self._resolver.first_axis_is_batch(workload):
            return workload.without_batch()
        return workload

    def _samples(self, point: Point, workload: Workload) -> Samples:
        workloads = [workload]
        for data in self._data[1:]:
            try:
                workloads += [_workload_like(workload, self.inputs.with_data(data.arrays), point)]
            except InputError as error:
                raise InputError(f"In the sample {data.name}: {error}") from error
        samples = Samples(self._data, workloads, self.host.context.scratch)
        if self.labels:
            samples.check_labels(self.labels)
        return samples

    def _plans(
        self, batches: tuple[int, ...], precisions: tuple[str, ...], pass_s: float | None
    ) -> Iterator[Plan]:
        settings, points = self.host.settings, self.points()
        found = list(map(self._resolve, points))
        if isinstance(found[0], InputError) and all(isinstance(f, InputError) for f in found):
            raise found[0]
        for point, resolved in zip(points, found, strict=True):
            default = 1 if isinstance(resolved, Exception) else resolved.workload.default_batch
            partial = Case(self.model.name, dims=point.dims, phase=point.phase, size=point.size)
            cases = [
                with_fields(case, batch=batch, workers=workers, rate=rate)
                for precision in precisions
                for case in self.host.sweep(with_fields(partial, precision=precision))
                for batch in batches or (default,)
                for workers in settings.workers or [1 if settings.rate else None]
                for rate in settings.rate or [None]
            ]
            budget_s = (settings.budget or USUAL_BUDGET_S) / len(points) / len(cases)
            seconds = PASS_SHARE * budget_s if pass_s is None else pass_s
            yield from (self._plan(case, resolved, batches, seconds) for case in cases)

    def _plan(
        self, case: Case, resolved: _ResolvedPoint | Exception, asked: Sequence[int], pass_s: float
    ) -> Plan:
        assert case.batch and case.provider
        plan = Plan(Measurement(case), self.host, self.model, self.model)
        unusable = self.host.providers[case.provider]
        if unusable or isinstance(resolved, Exception):
            return failed(plan, unusable or str(resolved))
        workload, samples = resolved.workload, resolved.samples
        notes = [*workload.warnings, *self._notes]
        # With --batch, the rows are regrouped, so the files' padding is not that of the calls.
        inputs, padding = workload.describe(case.batch), None if asked else self._padding
        plan = plan.knowing(Measurement(case, notes=notes, inputs=inputs, padding=padding))
        if reason := why_too_large(workload, case.batch):
            return skipped(plan, reason)
        batch_is_free = not asked and not workload.fixed_batch
        if batch_is_free and samples and samples.files > 1 and samples.batches_differ:
            plan = plan.knowing(with_fields(plan.measurement, case=with_fields(case, batch=None)))
        else:
            plan = self._batched(plan, resolved, asked or [workload.default_batch])
        needed = call_bytes(plan.source, workload.shapes(plan.case.batch or workload.default_batch))
        if plan.measurement.may_run and (reason := why_no_call(needed)):
            return skipped(plan, reason)
        if plan.measurement.may_run and case.precision != plan.source.precision:
            plan = self._converted_for(plan)
        if not plan.measurement.may_run:
            return plan
        try:
            plan = resolved.feeder.fed(plan, self._resolver.config(plan.source), pass_s)
        except WorkerError as error:
            return failed(plan, str(error), error.fault)
        except MemoryError:
            reason = "its inputs do not fit into memory; use a smaller --batch or --dim"
            return failed(plan, reason, Fault.OUT_OF_MEMORY)
        if is_pytorch(case.provider):
            module = module_file(self._source, self.host.settings, self.host.context)
            plan = replace(plan, module=module)
        return self._with_quality(replace(plan, least_bytes=max(plan.least_bytes, needed)))

    def checker(self, plan: Plan) -> Checker:
        point, model = Point(plan.case.dims, plan.case.phase, plan.case.size), plan.source
        resolved, scratch = self._resolved[point], self.host.context.scratch
        assert isinstance(resolved, _ResolvedPoint)

        def generated() -> Workload:
            if not self._data:
                return resolved.workload
            return _workload_like(resolved.workload, self.inputs.without_data(), point)

        if model.path not in resolved.checkers:
            resolved.checkers[model.path] = CallChecker(
                self._resolver.config(seeded(model, scratch)),
                self.worker,
                scratch,
                is_random(model),
                workload=functools.cache(generated),
                samples=resolved.samples,
                scorer=self._scorer,
                ignores_padding=self.ignores_padding,
                unread_outputs=self.unread_outputs,
            )
        return resolved.checkers[model.path]

    def _batched(self, plan: Plan, resolved: _ResolvedPoint, sizes: Sequence[int]) -> Plan:
        """Set the plan's model to one that accepts all the batch sizes, or mark the plan skipped.

        All sizes run the same copy, because the runtime fuses fixed and dynamic shapes differently.
        """
        workload, measurement, batch = resolved.workload, plan.measurement, plan.case.batch
        native = workload.fixed_batch or 1
        others = [size for size in sizes if size != native and not why_too_large(workload, size)]
        if self._checked or not others:
            return plan
        if resolved.batching is None:
            self.host.context.progress(f"Checking that {self.model.name} takes a batch", None)
            resolved.batching = self._resolver.batching(workload)
        model, reason = resolved.batching.model, resolved.batching.reason
        if model is self.model and reason and batch != native:
            note = (
                "The file declares a dynamic batch axis, but batching could not be confirmed to "
                f"work: {reason}."
            )
            return plan.knowing(measurement.noting(note))
        if model is self.model or (model is None and batch == native):
            return plan
        if model:
            note = (
                f"The file only takes a batch of {native}. Every batch size ran on a copy with a "
                "dynamic batch axis, whose outputs matched the original's sample by sample."
            )
            return replace(plan, measurement=measurement.noting(note), source=model, runs=model)
        if batch == workload.default_batch and not self.inputs.batches():
            unbatched = with_fields(measurement, case=with_fields(plan.case, batch=None))
            return plan.knowing(unbatched.noting(f"Throughput per sample is unknown: {reason}."))
        return skipped(plan, f"cannot run a batch of {batch}: {reason}")


def _at_size(settings: Settings, model: Model) -> dict[str, tuple[int, ...]]:
    """Return the shapes from --shape, with the images' resolution as the model was exported."""
    shapes = dict(settings.shape)
    for declared in declared_inputs(model):
        given, dims = shapes.get(declared.name, ()), declared.dims or []
        if len(given) == len(dims) > 3:
            pairs = zip(given, dims, strict=True)
            shapes[declared.name] = tuple(dim if isinstance(dim, int) else n for n, dim in pairs)
    return shapes


def _workload_like(known: Workload, inputs: InputPlanner, point: Point) -> Workload:
    """Describe the model's inputs at the --dim sizes in `point`.

    Guessed sizes, and whether there is a batch axis, are taken from `known`, which already ran.
    """
    workload = inputs.workload(point, known.guess)
    return workload if known.batch_axes else workload.without_batch()
