"""What every planner does: it opens a model, converts it, and finds the error of a copy."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from msgspec.structs import replace as with_fields

from onnxprof.bench.output_check import Check, Checker, Judged, repeatable
from onnxprof.errors import InputError
from onnxprof.graph.model import Model, open_model
from onnxprof.inputs.input_planner import InputPlanner
from onnxprof.inputs.memory_estimates import why_no_conversion
from onnxprof.inputs.samples import MAX_CALLS
from onnxprof.inputs.sources import zoo
from onnxprof.inputs.workload import Point
from onnxprof.results.case import Case
from onnxprof.results.measurement import Measurement
from onnxprof.results.recording import Source
from onnxprof.runtime.devices.providers import provider_named
from onnxprof.runtime.host import Host
from onnxprof.runtime.plan import Plan
from onnxprof.runtime.workers.process import WorkerError

GENERATED_ERROR = (
    "The output error is against fp32 on generated inputs, which is no accuracy test. Pass real "
    "data with --inputs."
)


@dataclass(frozen=True)
class Converted:
    model: Model
    # A sentence on how it was made.
    note: str
    calibrated: bool


# Makes a copy of a plan's model for --precision, by a recipe. It may raise `WorkerError`.
Converter = Callable[[Plan, str, Checker], Converted]


class Planner(ABC):
    """It remembers what it has found out about the model, so `plans` is cheap to call again."""

    inputs: InputPlanner
    _has_data: bool
    # The array in the user's samples that holds the right answers.
    labels: str | None = None
    # A command that judges its plans' outputs by itself leaves this off.
    rates_original = False
    # Whether outputs at padded positions are left out of the error. It is set before any plan.
    ignores_padding = False
    # The outputs that are left out of the error and the score.
    unread_outputs: tuple[str, ...] = ()

    def __init__(self, source: Source, path: Path, host: Host, convert: Converter) -> None:
        host.context.progress(f"Reading {source.name}", None)
        self.host, self._convert = host, convert
        self.model = model = open_model(path, source.name, host.context.scratch)
        source.weights = model.metadata(zoo.WEIGHTS_KEY)
        source.layers, source.weight_bytes = len(model.graph.nodes), model.weight_bytes
        self.worker = host.untimed_worker()
        self._converted: dict[tuple[Path, str], Converted | WorkerError | InputError] = {}
        self._calibrated: set[Path] = set()
        # By the model that ran, and whatever in the case can change its outputs.
        self._errors: dict[tuple[Path, Case], Judged] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Free its worker, which starts again if it is needed."""
        self.worker.close()

    @abstractmethod
    def plans(
        self,
        batches: Iterable[int] = (),
        precisions: Iterable[str] = (),
        pass_s: float | None = None,
    ) -> list[Plan]:
        """One for every case of the sweep, even if it cannot run. `pass_s` is as for `Feeder`."""

    @abstractmethod
    def points(self) -> list[Point]:
        """The sizes that are swept, and the phases that are run."""

    @abstractmethod
    def checker(self, plan: Plan) -> Checker:
        """For a plan that can run."""

    def phases(self, plan: Plan) -> list[Plan]:
        """The single calls in which the kernels of a plan with a loop are timed."""
        return []

    def with_phases(self, plans: list[Plan]) -> list[Plan]:
        every = [each for plan in plans for each in (plan, *self.phases(plan))]
        self.close()
        return every

    def is_calibrated(self, plan: Plan) -> bool:
        return plan.runs.path in self._calibrated

    def checks(self, plan: Plan, calibrated: bool) -> list[Check]:
        """The calls on which the plan's outputs may be judged. Raises `WorkerError`."""
        return self.checker(plan).checks(plan.case.batch, calibrated, "both", MAX_CALLS)

    def _judged(self, plan: Plan) -> Plan:
        """With its output error, if it is a converted copy or PyTorch's module."""
        provider = provider_named(plan.case.provider)
        if provider.no_int8 and plan.runs.precision == "int8":
            note = f"The file is in int8, which does not suit {provider.name}: {provider.no_int8}."
            plan = plan.knowing(plan.measurement.noting(note))
        settings = self.host.settings
        # Labels and the user's function also tell how good the original is.
        rated = self.rates_original and (self.labels or settings.has_own_metric)
        differs = plan.module or plan.runs is not plan.source
        return plan.knowing(self._with_error(plan)) if rated or differs else plan

    def _converted_for(self, plan: Plan) -> Plan:
        measurement, source, precision = plan.measurement, plan.source, plan.case.precision or ""
        if source.precision != "fp32":
            reason = f"the file is in {source.precision}; only fp32 can be converted"
            return plan.knowing(measurement.skipped(reason))
        provider = provider_named(plan.case.provider)
        if provider.pytorch:
            return plan.knowing(measurement.skipped("PyTorch only runs the module as it is"))
        if precision == "int8" and provider.no_int8:
            return plan.knowing(
                measurement.skipped(f"not in int8 on {provider.name}: {provider.no_int8}")
            )
        int8_recipe = provider.int8_recipe or self.host.settings.int8_recipe
        key = (source.path, recipe := "fp16" if precision == "fp16" else int8_recipe)
        if key not in self._converted and (why := why_no_conversion(source, precision == "int8")):
            return plan.knowing(measurement.skipped(why))
        if key not in self._converted:
            try:
                self._converted[key] = self._convert(plan, recipe, self.checker(plan))
            except (WorkerError, InputError) as error:
                self._converted[key] = error
        if isinstance(converted := self._converted[key], Exception):
            return plan.knowing(
                measurement.failed(f"converting to {precision} failed: {converted}")
            )
        model, note = converted.model, converted.note
        self._calibrated |= {model.path} if converted.calibrated else set()
        if precision == "int8" and model.precision != "int8":
            reason = "the int8 recipe found no layer to quantise; see --int8-recipe"
            return plan.knowing(measurement.skipped(reason))
        notes = [note] if self._has_data else [note, GENERATED_ERROR]
        return replace(plan, measurement=measurement.noting(*notes), runs=model)

    def _with_error(self, plan: Plan) -> Measurement:
        key = (
            plan.runs.path,
            with_fields(plan.case, threads=None, workers=None, rate=None),
        )
        try:
            checks = self.checks(plan, self.is_calibrated(plan))
            if key not in self._errors:
                self.host.context.progress(f"Checking the outputs of {self.model.name}", None)
                self._errors[key] = self.checker(plan).judge(repeatable(plan), checks)
        except WorkerError as error:
            return plan.measurement.failed(str(error), error.fault)
        return self._errors[key].noted_in(plan.measurement)
