"""Makes the plans for cases in which a call is one run of the model."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from msgspec.structs import replace as with_fields

from onnxprof.errors import InputError
from onnxprof.measure.host import Host
from onnxprof.measure.plan import Plan
from onnxprof.measure.process import WorkerError
from onnxprof.prepare.checking import CallChecker, Checker, is_random, seeded
from onnxprof.prepare.declared import declared_inputs
from onnxprof.prepare.feeding import Costs, Feeder
from onnxprof.prepare.fitting import Batching, Fitter, why_too_large
from onnxprof.prepare.guessing import InputPlanner
from onnxprof.prepare.planner import Planner
from onnxprof.prepare.room import call_bytes, why_no_call
from onnxprof.prepare.samples import Given, Samples
from onnxprof.prepare.user_data import read_inputs
from onnxprof.prepare.workload import Guess, Point, Workload
from onnxprof.results.case import Case
from onnxprof.results.recording import Measurement, Source
from onnxprof.sources import zoo
from onnxprof.sources.resolving import example_inputs
from onnxprof.text import some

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


class CallPlanner(Planner):
    def __init__(
        self,
        source: Source,
        host: Host,
        all_errors: bool = False,
        pass_s: float | None = None,
        costs: Costs | None = None,
    ) -> None:
        """`pass_s` and `costs` are as for `Feeder`."""
        super().__init__(source, Path(source.file), host, all_errors)
        model, self._pass_s, self._costs = self.model, pass_s, {} if costs is None else costs
        path = host.settings.inputs or example_inputs(source)
        self._data = data = read_inputs(Path(path), declared_inputs(model)) if path else []
        self.inputs = InputPlanner(model, host.settings, data[0].arrays if data else {})
        # A torchvision export was already checked against PyTorch, on a batch.
        self._checked = (
            zoo.is_export(source.given, model.source) and not host.settings.shape and not data
        )
        self._has_data = bool(data)
        ignored = some(name for each in data for name in each.ignored)
        self._notes = [f"These arrays are no input, and were left out: {ignored}."] * bool(ignored)
        self._fitter = Fitter(model, self.inputs, host, self._worker)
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
        checker = CallChecker(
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
                with_fields(case, batch=batch, workers=workers, rate=rate)
                for precision in precisions
                for case in host.sweep(with_fields(partial, precision=precision), **defaults)
                for batch in sizes
                for workers in host.settings.workers or [1 if host.settings.rate else None]
                for rate in host.settings.rate or [None]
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
        return (
            1
            if apart and self._batching(fitted).model and not self._batching(fitted).reason
            else None
        )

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
            plan = fitted.feeder.fed(plan, self._fitter.recipe(plan.source), pass_s)
        except WorkerError as error:
            return plan.knowing(plan.measurement.failed(str(error), error.fault))
        return self._judged(replace(plan, least_bytes=max(plan.least_bytes, needed)))

    def points(self) -> list[Point]:
        return self.inputs.points()

    def checker(self, plan: Plan) -> Checker:
        fitted = self._fitted[Point(plan.case.dims, plan.case.phase)]
        assert isinstance(fitted, _Fitted)
        return fitted.checker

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
