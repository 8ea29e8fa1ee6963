"""Turns a model and the settings into a plan for each case."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from msgspec.structs import replace as with_fields

from onnxprof.errors import InputError
from onnxprof.measure.host import Host
from onnxprof.measure.outputs import Agreement, with_agreement
from onnxprof.measure.plan import Plan
from onnxprof.measure.process import WorkerError
from onnxprof.measure.providers import is_cpu, provider_named
from onnxprof.model.model import open_model
from onnxprof.prepare import conversion
from onnxprof.prepare.checking import Check, Checker, is_random, repeatable, seeded
from onnxprof.prepare.conversion import Converted
from onnxprof.prepare.declared import declared_inputs
from onnxprof.prepare.feeding import Costs, Feeder
from onnxprof.prepare.fitting import Batching, Fitter, why_too_large
from onnxprof.prepare.guessing import InputPlanner
from onnxprof.prepare.samples import Given, Samples
from onnxprof.prepare.user_data import read_inputs
from onnxprof.prepare.workload import Guess, Point, Workload
from onnxprof.results.case import Case
from onnxprof.results.recording import Measurement, Source
from onnxprof.sources import zoo
from onnxprof.sources.resolving import example_inputs

GENERATED_ERROR = (
    "output_error is the relative L2 error against fp32 on generated inputs, which is no accuracy "
    "test. Pass real data with --inputs."
)


# One pass through the timed samples of every case takes about this share of the budget.
PASS_SHARE, USUAL_BUDGET_S = 0.03, 25.0


@dataclass
class _Fitted:
    """What was found out for one point of the sweep."""

    workload: Workload
    samples: Samples | None
    feeder: Feeder
    checker: Checker
    batching: Batching | None = None
    # By the model that ran, and whatever in the case can change its outputs.
    errors: dict[tuple[Path, Case], Agreement | None] = field(default_factory=dict)


class Planner:
    """It remembers what it has found out about the model, so `plans` is cheap to call again."""

    def __init__(
        self,
        source: Source,
        host: Host,
        all_errors: bool = False,
        pass_s: float | None = None,
        costs: Costs | None = None,
    ) -> None:
        """`all_errors` is for a search, which must know the error of whatever it may choose.

        Every other provider is then checked against the CPU, and a case whose error
        cannot be measured is skipped. `pass_s` and `costs` are as for `Feeder`.
        """
        self._all_errors, self._pass_s = all_errors, pass_s
        self._costs = {} if costs is None else costs
        host.context.progress(f"Reading {source.name}", None)
        self.host = host
        self.model = model = open_model(Path(source.file), source.name, host.context.scratch)
        source.weights = model.metadata(zoo.WEIGHTS_KEY)
        source.layers, source.weight_bytes = len(model.graph.nodes), model.weight_bytes
        path = host.settings.inputs or example_inputs(source)
        self._data = data = read_inputs(Path(path), declared_inputs(model)) if path else []
        self.inputs = InputPlanner(model, host.settings, data[0].arrays if data else {})
        # A torchvision export was already checked against PyTorch, on a batch.
        self._checked = (
            zoo.is_export(source.given, model.source) and not host.settings.shape and not data
        )
        self._worker = host.untimed_worker()
        self._fitter = Fitter(model, self.inputs, host, self._worker)
        self._fitted: dict[Point, _Fitted | InputError | WorkerError] = {}
        self._converted: dict[tuple[Path, str], Converted | WorkerError] = {}
        self._calibrated: set[Path] = set()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Free its worker, which starts again if it is needed."""
        self._worker.close()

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
        given = [Given(data.name, workload, data.calls) for data in self._data[:1]]
        for data in self._data[1:]:
            try:
                own = self.inputs.with_data(data.arrays).workload(point, workload.guess)
            except InputError as error:
                raise InputError(f"In the sample {data.name}: {error}") from error
            given.append(
                Given(data.name, own if workload.batch_axes else own.without_batch(), data.calls)
            )
        samples = Samples(given, scratch) if given else None

        @functools.cache
        def generated() -> Workload:
            if not given:
                return workload
            own = self.inputs.without_data().workload(point, workload.guess)
            return own if workload.batch_axes else own.without_batch()

        original = self._fitter.recipe(seeded(self.model, scratch))
        checker = Checker(
            generated, samples, original, self._worker, scratch, is_random(self.model)
        )
        return _Fitted(
            workload,
            samples,
            Feeder(workload, samples, self._worker, self._costs, self._all_errors),
            checker,
        )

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
        **defaults: tuple[Any, ...],
    ) -> list[Plan]:
        """One for every case of the sweep, even if it cannot run. `defaults` is as for `sweep`."""
        host, points = self.host, self.inputs.points()
        asked = tuple(batches) or self.inputs.batches()
        precisions = tuple(precisions) or host.settings.precision or (self.model.precision,)
        found = [self._fit(point) for point in points]
        if isinstance(found[0], InputError) and all(isinstance(f, InputError) for f in found):
            raise found[0]
        plans = []
        for point, fitted in zip(points, found, strict=True):
            sizes = asked or (fitted.workload.default_batch if isinstance(fitted, _Fitted) else 1,)
            partial = Case(self.model.name, dims=point.dims, phase=point.phase)
            cases = [
                with_fields(case, batch=batch)
                for precision in precisions
                for case in host.sweep(with_fields(partial, precision=precision), **defaults)
                for batch in sizes
            ]
            budget_s = (host.settings.budget or USUAL_BUDGET_S) / len(points) / len(cases)
            pass_s = self._pass_s or PASS_SHARE * budget_s
            plans += [self._plan(case, fitted, sizes, bool(asked), pass_s) for case in cases]
        self._worker.close()
        return plans

    def smallest_batch(self) -> int | None:
        """1 if the user's data is one file of many samples that can be run apart."""
        fitted = self._fit(self.inputs.points()[0])
        if not isinstance(fitted, _Fitted) or not fitted.samples or fitted.samples.files > 1:
            return None
        apart = fitted.workload.default_batch > 1 and not fitted.workload.fixed_batch
        return 1 if apart and self._batching(fitted).model else None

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
            Measurement(case, notes=workload.warnings, inputs=workload.describe(case.batch))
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
        if plan.measurement.may_run and case.precision != plan.source.precision:
            plan = self._converted_for(plan, fitted)
        if not plan.measurement.may_run:
            return plan
        try:
            plan = fitted.feeder.fed(plan, self._fitter.recipe(plan.source), pass_s)
        except WorkerError as error:
            return plan.knowing(plan.measurement.failed(str(error), error.fault))
        provider = provider_named(case.provider)
        if provider.no_int8 and plan.runs.precision == "int8":
            note = f"The file is in int8, which does not suit {provider.name}: {provider.no_int8}."
            plan = plan.knowing(plan.measurement.noting(note))
        checked = plan.runs is not plan.source or (self._all_errors and not is_cpu(provider.name))
        return plan.knowing(self._with_error(plan, fitted)) if checked else plan

    def tweaked(self, plan: Plan, tweaks: Iterable[tuple[str, str]]) -> Plan:
        """The plan with further provider options, and with the output error that those give."""
        case = with_fields(plan.case, tweaks=tuple(tweaks))
        return self.checked(plan.knowing(with_fields(plan.measurement, case=case)))

    def checked(self, plan: Plan, calibrated: bool = False) -> Plan:
        """With its output error. If its model was `calibrated`, those samples are left out."""
        self._calibrated |= {plan.runs.path} if calibrated else set()
        plan = plan.knowing(self._with_error(plan, self._fitted_for(plan)))
        self._worker.close()
        return plan

    def calibration(self, plan: Plan) -> list[Path]:
        """The inputs that the plan's model may be calibrated on. Raises `WorkerError`."""
        return self._fitted_for(plan).checker.calibration()[0]

    def _fitted_for(self, plan: Plan) -> _Fitted:
        fitted = self._fitted[Point(plan.case.dims, plan.case.phase)]
        assert isinstance(fitted, _Fitted)
        return fitted

    def checks(self, plan: Plan) -> list[Check]:
        """The calls on which the plan's outputs may be judged. Raises `WorkerError`."""
        return self._fitted_for(plan).checker.checks(plan.runs.path in self._calibrated)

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

    def _converted_for(self, plan: Plan, fitted: _Fitted) -> Plan:
        measurement, source, precision = plan.measurement, plan.source, plan.case.precision or ""
        if source.precision != "fp32":
            reason = f"the file is in {source.precision}; only fp32 can be converted"
            return plan.knowing(measurement.skipped(reason))
        provider = provider_named(plan.case.provider)
        if precision == "int8" and provider.no_int8:
            return plan.knowing(
                measurement.skipped(f"not in int8 on {provider.name}: {provider.no_int8}")
            )
        int8_recipe = provider.int8_recipe or self.host.settings.int8_recipe
        key = (source.path, recipe := "fp16" if precision == "fp16" else int8_recipe)
        if key not in self._converted:
            try:
                self._converted[key] = conversion.convert(source, recipe, fitted.checker, self.host)
            except WorkerError as error:
                self._converted[key] = error
        if isinstance(converted := self._converted[key], WorkerError):
            return plan.knowing(
                measurement.failed(f"converting to {precision} failed: {converted}")
            )
        model, note = converted.model, converted.note
        self._calibrated |= {model.path} if converted.calibrated else set()
        if precision == "int8" and model.precision != "int8":
            reason = "the int8 recipe found no layer to quantise; see --int8-recipe"
            return plan.knowing(measurement.skipped(reason))
        notes = [note] if fitted.samples else [note, GENERATED_ERROR]
        return replace(plan, measurement=measurement.noting(*notes), runs=model)

    def _with_error(self, plan: Plan, fitted: _Fitted) -> Measurement:
        key = (plan.runs.path, with_fields(plan.case, batch=None, threads=None))
        try:
            checks = self.checks(plan)
            if key not in fitted.errors:
                self.host.context.progress(f"Checking the outputs of {self.model.name}", None)
                fitted.errors[key] = fitted.checker.agreement(repeatable(plan), checks)
        except WorkerError as error:
            return plan.measurement.failed(str(error), error.fault)
        if found := fitted.errors[key]:
            return with_agreement(plan.measurement, found, sum(check.samples for check in checks))
        if self._all_errors:
            return plan.measurement.skipped("its outputs have other shapes than the original's")
        return plan.measurement
