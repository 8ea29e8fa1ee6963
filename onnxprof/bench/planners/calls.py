"""Makes the plans for cases in which a call is one run of the model."""

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from msgspec.structs import replace as with_fields

from onnxprof.bench.output_check import CallChecker, Checker, is_random, scorer_for, seeded
from onnxprof.bench.planners.base import Converter, Planner
from onnxprof.bench.planners.feeder import Costs, Feeder
from onnxprof.bench.planners.input_resolution import Batching, Fitter, why_too_large
from onnxprof.errors import InputError
from onnxprof.graph.model import Model
from onnxprof.inputs.declared import declared_inputs, defaulted_inputs
from onnxprof.inputs.input_planner import InputPlanner
from onnxprof.inputs.memory_estimates import call_bytes, why_no_call
from onnxprof.inputs.pictures import preparation_for
from onnxprof.inputs.samples import Given, Samples
from onnxprof.inputs.sources import zoo
from onnxprof.inputs.sources.file_names import unreadable_configs
from onnxprof.inputs.sources.model_files import example_inputs
from onnxprof.inputs.sources.modules import module_file
from onnxprof.inputs.user_data import Reader
from onnxprof.inputs.workload import Guess, Point, Workload
from onnxprof.results.case import Case
from onnxprof.results.measurement import Fault, Measurement
from onnxprof.results.recording import Source
from onnxprof.runtime.devices.providers import is_pytorch
from onnxprof.runtime.host import Host
from onnxprof.runtime.plan import Plan
from onnxprof.runtime.workers.process import WorkerError
from onnxprof.text import some

# One pass through the timed samples of every case takes about this share of the budget.
PASS_SHARE, USUAL_BUDGET_S = 0.03, 25.0


@dataclass
class _Fitted:
    """What was found out for one point of the sweep."""

    workload: Workload
    samples: Samples | None
    feeder: Feeder
    # Gives the checker for a model that stands for the original: itself, or one with a free batch.
    checker: Callable[[Model], Checker]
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
        """`costs` and `survey_s` are as for `Feeder`."""
        super().__init__(source, Path(source.file), host, convert)
        model, self._survey_s, self._costs = self.model, survey_s, {} if costs is None else costs
        path = host.settings.inputs or example_inputs(source)
        inputs = [*declared_inputs(model), *defaulted_inputs(model)]
        outputs = [value.name for value in model.outline.graph.output]
        preparation = functools.partial(preparation_for, source, host.settings.weights)
        reader = Reader(
            inputs,
            host.settings.labels,
            outputs,
            preparation,
            uses_extras=host.settings.has_own_metric,
            notice=host.context.notice,
        )
        self._data = data = reader.read(Path(path)) if path else []
        self.labels = reader.labels
        self.inputs = InputPlanner(model, host.settings, data[0].arrays if data else {})
        # A torchvision export was already checked against PyTorch, on a batch.
        self._checked = (
            zoo.is_export(source.given, model.source) and not host.settings.shape and not data
        )
        self._has_data = bool(data)
        self._scorer = scorer_for(with_fields(host.settings, labels=self.labels), host.context)
        ignored = [name for each in data for name in each.extras if name != self.labels]
        self._notes = reader.notes + unreadable_configs(model.source)
        if ignored and not host.settings.has_own_metric:
            hint = "" if self.labels else " If one holds labels, name it with --labels."
            self._notes += [f"These arrays are no input, and were left out: {some(ignored)}.{hint}"]
        self._source = source
        self._fitter = Fitter(model, self.inputs, host, self.worker)
        self._fitted: dict[Point, _Fitted | InputError | WorkerError] = {}

    def _fit(self, point: Point) -> _Fitted | InputError | WorkerError:
        if point not in self._fitted:
            self.host.context.progress(f"Trying {self.model.name}", None)
            try:
                self._fitted[point] = self._fitted_at(point)
            except (InputError, WorkerError) as error:
                self._fitted[point] = error
        return self._fitted[point]

    def _fitted_at(self, point: Point) -> _Fitted:
        workload, scratch = self._workload(point), self.host.context.scratch
        given = [Given(data.name, workload, data.calls, data.extras) for data in self._data[:1]]
        for data in self._data[1:]:
            try:
                sized = self.inputs.with_data(data.arrays).workload(point, workload.guess)
            except InputError as error:
                raise InputError(f"In the sample {data.name}: {error}") from error
            sized = sized if workload.batch_axes else sized.without_batch()
            given.append(Given(data.name, sized, data.calls, data.extras))
        samples = Samples(given, scratch) if given else None
        if samples and self._scorer.labels:
            samples.check_labels(self._scorer.labels)

        @functools.cache
        def generated() -> Workload:
            if not given:
                return workload
            sized = self.inputs.without_data().workload(point, workload.guess)
            return sized if workload.batch_axes else sized.without_batch()

        checkers: dict[Path, Checker] = {}

        def checker(model: Model) -> Checker:
            if model.path not in checkers:
                original = self._fitter.config(seeded(model, scratch))
                checkers[model.path] = CallChecker(
                    generated,
                    samples,
                    self._scorer,
                    original,
                    self.worker,
                    scratch,
                    is_random(model),
                    self.ignores_padding,
                    self.unread_outputs,
                )
            return checkers[model.path]

        feeder = Feeder(workload, samples, self.worker, self._costs, self._survey_s)
        return _Fitted(workload, samples, feeder, checker)

    def _workload(self, point: Point) -> Workload:
        if self._checked:
            return self.inputs.workload(point, Guess())
        workload = self._fitter.workload(point)
        if (workload.fixed_batch or 1) > 1 and not self._fitter.first_axis_is_batch(workload):
            return workload.without_batch()
        return workload

    def plans(
        self,
        batches: Iterable[int] = (),
        precisions: Iterable[str] = (),
        pass_s: float | None = None,
    ) -> list[Plan]:
        host, points = self.host, self.inputs.points()
        asked = tuple(batches) or self.inputs.batches()
        precisions = tuple(precisions) or host.settings.precision or (self.model.precision,)
        fits = [self._fit(point) for point in points]
        if isinstance(fits[0], InputError) and all(isinstance(f, InputError) for f in fits):
            raise fits[0]
        plans = []
        for point, fitted in zip(points, fits, strict=True):
            sizes = asked or (fitted.workload.default_batch if isinstance(fitted, _Fitted) else 1,)
            partial = Case(self.model.name, dims=point.dims, phase=point.phase)
            cases = [
                with_fields(case, batch=batch, workers=workers, rate=rate)
                for precision in precisions
                for case in host.sweep(with_fields(partial, precision=precision))
                for batch in sizes
                for workers in host.settings.workers or [1 if host.settings.rate else None]
                for rate in host.settings.rate or [None]
            ]
            budget_s = (host.settings.budget or USUAL_BUDGET_S) / len(points) / len(cases)
            seconds = PASS_SHARE * budget_s if pass_s is None else pass_s
            plans += [self._plan(case, fitted, sizes, bool(asked), seconds) for case in cases]
        self.worker.close()
        return plans

    def _plan(
        self,
        case: Case,
        fitted: _Fitted | Exception,
        sizes: tuple[int, ...],
        asked: bool,
        pass_s: float,
    ) -> Plan:
        assert case.batch and case.provider
        plan = Plan(Measurement(case), self.host, self.model, self.model)
        unusable = self.host.providers[case.provider]
        if unusable or not isinstance(fitted, _Fitted):
            return plan.knowing(plan.measurement.failed(unusable or str(fitted)))
        workload = fitted.workload
        plan = plan.knowing(
            Measurement(
                case, notes=[*workload.warnings, *self._notes], inputs=workload.describe(case.batch)
            )
        )
        if reason := why_too_large(workload, case.batch):
            return plan.knowing(plan.measurement.skipped(reason))
        if (
            fitted.samples
            and fitted.samples.files > 1
            and fitted.samples.batches_differ
            and not (asked or workload.fixed_batch)
        ):
            plan = plan.knowing(with_fields(plan.measurement, case=with_fields(case, batch=None)))
        else:
            plan = self._batched(plan, fitted, sizes)
        needed = call_bytes(plan.source, workload.shapes(plan.case.batch or workload.default_batch))
        if plan.measurement.may_run and (reason := why_no_call(needed)):
            return plan.knowing(plan.measurement.skipped(reason))
        if plan.measurement.may_run and case.precision != plan.source.precision:
            plan = self._converted_for(plan)
        if not plan.measurement.may_run:
            return plan
        try:
            plan = fitted.feeder.fed(plan, self._fitter.config(plan.source), pass_s)
        except WorkerError as error:
            return plan.knowing(plan.measurement.failed(str(error), error.fault))
        except MemoryError:
            reason = "its inputs do not fit into memory; use a smaller --batch or --dim"
            return plan.knowing(plan.measurement.failed(reason, Fault.OUT_OF_MEMORY))
        if is_pytorch(case.provider):
            module = module_file(self._source, self.host.settings.weights, self.host.context)
            plan = replace(plan, module=module)
        return self._judged(replace(plan, least_bytes=max(plan.least_bytes, needed)))

    def points(self) -> list[Point]:
        return self.inputs.points()

    def checker(self, plan: Plan) -> Checker:
        fitted = self._fitted[Point(plan.case.dims, plan.case.phase)]
        assert isinstance(fitted, _Fitted)
        return fitted.checker(plan.source)

    def _batching(self, fitted: _Fitted) -> Batching:
        if fitted.batching is None:
            self.host.context.progress(f"Checking that {self.model.name} takes a batch", None)
            fitted.batching = self._fitter.batching(fitted.workload)
        return fitted.batching

    def _batched(self, plan: Plan, fitted: _Fitted, sizes: tuple[int, ...]) -> Plan:
        """Every size runs the same form of the model, as fixed and free shapes fuse differently."""
        workload, measurement, batch = fitted.workload, plan.measurement, plan.case.batch
        native = workload.fixed_batch or 1
        others = [size for size in sizes if size != native and not why_too_large(workload, size)]
        if self._checked or not others:
            return plan
        model, reason = self._batching(fitted).model, self._batching(fitted).reason
        if model is self.model and reason and batch != native:
            note = f"The file declares a free batch, but it could not be confirmed: {reason}."
            return plan.knowing(measurement.noting(note))
        if model is self.model or (model is None and batch == native):
            return plan
        if model:
            note = (
                f"The file only takes a batch of {native}. Every size ran on a copy with a free "
                "batch axis, whose outputs matched the original's sample by sample."
            )
            return replace(plan, measurement=measurement.noting(note), source=model, runs=model)
        if batch == workload.default_batch and not self.inputs.batches():
            unbatched = with_fields(measurement, case=with_fields(plan.case, batch=None))
            return plan.knowing(unbatched.noting(f"No figures per sample: {reason}."))
        return plan.knowing(measurement.skipped(f"cannot run a batch of {batch}: {reason}"))
