"""A model under study: turns the settings into cases that are ready to be measured."""

import itertools
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from msgspec.structs import replace as with_fields

from onnxprof.commands.steps.cases import Job
from onnxprof.errors import InputError
from onnxprof.measure.case_workers import Task
from onnxprof.measure.host import Host
from onnxprof.measure.process import WorkerError
from onnxprof.measure.worker.arrays import save_arrays
from onnxprof.model.graph import LOOPS
from onnxprof.model.model import Model, open_model
from onnxprof.prepare import conversion
from onnxprof.prepare.declared import declared_inputs
from onnxprof.prepare.fitting import Batching, Fitter, why_too_large
from onnxprof.prepare.user_data import read_inputs
from onnxprof.prepare.workload import Guess, InputPlanner, Point, Workload
from onnxprof.results.case import Case
from onnxprof.results.recording import NOT_MEASURED, Measurement, Source
from onnxprof.sources import zoo
from onnxprof.sources.resolving import example_inputs

GENERATED_ERROR = (
    "output_error is the relative L2 error against fp32 on generated inputs, which is no accuracy "
    "test. Pass real data with --inputs."
)


@dataclass
class _Fitted:
    """What was found out for one point of the sweep."""

    workload: Workload
    batching: Batching | None = None
    inputs: dict[int, Path] = field(default_factory=dict)
    reference: dict[str, Any] | None = None
    errors: dict[tuple[Path, str, str], float | None] = field(default_factory=dict)


class Subject:
    def __init__(self, source: Source, host: Host) -> None:
        host.bench.progress(f"Reading {source.name}", None)
        self.host = host
        self.model = model = open_model(Path(source.file), source.name, host.bench.scratch)
        source.weights = model.metadata(zoo.WEIGHTS_KEY)
        source.layers, source.weight_bytes = len(model.graph.nodes), model.weight_bytes
        path = host.settings.inputs or example_inputs(source)
        data = read_inputs(Path(path), declared_inputs(model)) if path else {}
        self.planner = InputPlanner(model, host.settings, data)
        # A torchvision export was already checked against PyTorch, on a batch.
        self._checked = (
            zoo.is_export(source.given, model.source) and not host.settings.shape and not data
        )
        self.trial = host.trial()
        self._fitter = Fitter(model, self.planner, host, self.trial)
        self._fitted: dict[Point, _Fitted | InputError | WorkerError] = {}
        self._converted: dict[tuple[Path, str], tuple[Model, str] | WorkerError] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.trial.close()

    def _fit(self, point: Point) -> _Fitted | InputError | WorkerError:
        if point not in self._fitted:
            self.host.bench.progress(f"Trying {self.model.name}", None)
            try:
                self._fitted[point] = _Fitted(self._workload(point))
            except (InputError, WorkerError) as error:
                self._fitted[point] = error
        return self._fitted[point]

    def _workload(self, point: Point) -> Workload:
        if self._checked:
            return self.planner.workload(point, Guess())
        workload = self._fitter.workload(point)
        if (workload.fixed_batch or 1) > 1 and not self._fitter.first_axis_is_batch(workload):
            return workload.without_batch()
        return workload

    def jobs(self, batches: Iterable[int] = (), precisions: Iterable[str] = ()) -> list[Job]:
        """Every case of the sweep. One that cannot run has its reason and no task."""
        host, points = self.host, self.planner.points()
        providers = host.providers
        asked = tuple(batches) or self.planner.batches()
        precisions = tuple(precisions) or host.settings.precision or (self.model.precision,)
        found = [self._fit(point) for point in points]
        if isinstance(found[0], InputError) and all(isinstance(f, InputError) for f in found):
            raise found[0]
        jobs = []
        for point, fitted in zip(points, found, strict=True):
            sizes = asked or (fitted.workload.default_batch if isinstance(fitted, _Fitted) else 1,)
            grid = itertools.product(precisions, providers, host.threads, host.opts, sizes)
            for precision, provider, threads, opt, batch in grid:
                case = Case(self.model.name, provider, batch, threads, precision, opt, point.dims)
                case = with_fields(case, variant=point.phase, host=host.name)
                job = Job(Measurement(case, reason=NOT_MEASURED), self.host, self.model, self.model)
                if not isinstance(fitted, _Fitted) or providers[provider]:
                    job.measurement.fail(providers[provider] or str(fitted))
                else:
                    self._prepare(job, fitted, sizes)
                jobs.append(job)
        self.trial.close()
        return jobs

    def _prepare(self, job: Job, fitted: _Fitted, sizes: tuple[int, ...]) -> None:
        measurement, workload = job.measurement, fitted.workload
        case = measurement.case
        assert case.batch and case.provider and case.threads and case.opt
        measurement.inputs = workload.describe(case.batch)
        measurement.notes += workload.warnings
        if reason := why_too_large(workload, case.batch):
            return measurement.skip(reason)
        if (source := self._for_batch(measurement, fitted, sizes)) is None:
            return None
        job.source = job.runs = source
        if case.precision != source.precision and not self._convert(job, workload):
            return None
        if case.batch not in fitted.inputs:
            fitted.inputs[case.batch] = (
                Path(tempfile.mkdtemp(dir=self.host.bench.scratch)) / "x.npz"
            )
            save_arrays(fitted.inputs[case.batch], workload.arrays(case.batch))
        job.input_shapes = workload.shapes(case.batch)
        job.task = Task(
            measurement,
            self.host.spec(job.runs, case.provider, case.threads, case.opt),
            self.host.interpreter,
            fitted.inputs[case.batch],
            nodes=len(job.runs.graph.nodes),
            has_loops=any(node.op in LOOPS for node in job.runs.graph.nodes),
            least_bytes=job.runs.weight_bytes + workload.size_bytes(case.batch),
        )
        if job.runs is not source:
            self._measure_error(job, fitted)
        return None

    def _for_batch(
        self, measurement: Measurement, fitted: _Fitted, sizes: tuple[int, ...]
    ) -> Model | None:
        """The whole sweep runs one form of the model: fixed and free shapes fuse differently."""
        workload, batch = fitted.workload, measurement.case.batch
        native = workload.fixed_batch or 1
        others = [size for size in sizes if size != native and not why_too_large(workload, size)]
        if self._checked or not others:
            return self.model
        if fitted.batching is None:
            self.host.bench.progress(f"Checking that {self.model.name} takes a batch", None)
            fitted.batching = self._fitter.batching(workload)
        if (model := fitted.batching.model) is None:
            if batch == native:
                return self.model
            if batch == workload.default_batch and not self.planner.batches():
                measurement.case = with_fields(measurement.case, batch=None)
                measurement.notes.append(f"No figures per sample: {fitted.batching.reason}.")
                return self.model
            measurement.skip(f"cannot run a batch of {batch}: {fitted.batching.reason}")
        elif model is not self.model:
            measurement.notes.append(
                f"The file only takes a batch of {native}. Every size ran on a copy with a free "
                "batch axis, whose outputs matched the original's sample by sample."
            )
        return model

    def _convert(self, job: Job, workload: Workload) -> bool:
        measurement, precision = job.measurement, job.measurement.case.precision or ""
        if job.source.precision != "fp32":
            measurement.skip(f"the file is in {job.source.precision}; only fp32 can be converted")
            return False
        key = (job.source.path, precision)
        if key not in self._converted:
            try:
                self._converted[key] = conversion.convert(
                    job.source, precision, workload, self.host
                )
            except WorkerError as error:
                self._converted[key] = error
        if isinstance(converted := self._converted[key], WorkerError):
            measurement.fail(f"converting to {precision} failed: {converted}")
            return False
        job.runs, note = converted
        if precision == "int8" and job.runs.precision != "int8":
            measurement.skip("the int8 recipe found no layer to quantise; see --int8-recipe")
            return False
        measurement.notes += [note, *([] if workload.given_samples else [GENERATED_ERROR])]
        return True

    def _measure_error(self, job: Job, fitted: _Fitted) -> None:
        assert job.task
        workload, spec = fitted.workload, job.task.spec
        key = (spec.model, spec.provider, spec.opt)
        try:
            if key not in fitted.errors:
                arrays = workload.arrays(workload.default_batch)
                if fitted.reference is None:
                    fitted.reference = self.trial.outputs(self._fitter.spec(job.source), arrays)
                outputs = self.trial.outputs(spec, arrays)
                fitted.errors[key] = conversion.output_error(outputs, fitted.reference)
            job.measurement.output_error = fitted.errors[key]
        except WorkerError as error:
            job.measurement.fail(str(error))
            job.task = None
