"""What every planner does: it opens a model, converts it, and finds the error of a copy."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from msgspec.structs import replace as with_fields

from onnxprof.measure.host import Host
from onnxprof.measure.outputs import Agreement, with_agreement
from onnxprof.measure.plan import Plan
from onnxprof.measure.process import WorkerError
from onnxprof.measure.providers import is_cpu, provider_named
from onnxprof.model.model import open_model
from onnxprof.prepare import conversion
from onnxprof.prepare.checking import Check, Checker, repeatable
from onnxprof.prepare.conversion import Converted
from onnxprof.prepare.guessing import InputPlanner
from onnxprof.prepare.room import why_no_conversion
from onnxprof.prepare.workload import Point
from onnxprof.results.case import Case
from onnxprof.results.recording import Measurement, Source
from onnxprof.sources import zoo

GENERATED_ERROR = (
    "The output error is against fp32 on generated inputs, which is no accuracy test. Pass real "
    "data with --inputs."
)


class Planner(ABC):
    """It remembers what it has found out about the model, so `plans` is cheap to call again."""

    inputs: InputPlanner
    _has_data: bool

    def __init__(self, source: Source, path: Path, host: Host, all_errors: bool) -> None:
        """`all_errors` is for a search, which must know the error of whatever it may choose.

        Every other provider is then checked against the CPU, and a case whose error
        cannot be measured is skipped.
        """
        host.context.progress(f"Reading {source.name}", None)
        self.host, self._all_errors = host, all_errors
        self.model = model = open_model(path, source.name, host.context.scratch)
        source.weights = model.metadata(zoo.WEIGHTS_KEY)
        source.layers, source.weight_bytes = len(model.graph.nodes), model.weight_bytes
        self._worker = host.untimed_worker()
        self._converted: dict[tuple[Path, str], Converted | WorkerError] = {}
        self._calibrated: set[Path] = set()
        # By the model that ran, and whatever in the case can change its outputs.
        self._errors: dict[tuple[Path, Case], Agreement | None] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Free its worker, which starts again if it is needed."""
        self._worker.close()

    @abstractmethod
    def plans(
        self,
        batches: Iterable[int] = (),
        precisions: Iterable[str] = (),
        **defaults: tuple[Any, ...],
    ) -> list[Plan]:
        """One for every case of the sweep, even if it cannot run. `defaults` is as for `sweep`."""

    @abstractmethod
    def points(self) -> list[Point]:
        """The sizes that are swept, and the phases that are run."""

    @abstractmethod
    def checker(self, plan: Plan) -> Checker:
        """For a plan that can run."""

    def smallest_batch(self) -> int | None:
        """Where that is not the default one."""
        return None

    def phases(self, plan: Plan) -> list[Plan]:
        """The single calls in which the kernels of a plan with a loop are timed."""
        return []

    def with_phases(self, plans: list[Plan]) -> list[Plan]:
        found = [each for plan in plans for each in (plan, *self.phases(plan))]
        self.close()
        return found

    def tweaked(self, plan: Plan, tweaks: Iterable[tuple[str, str]]) -> Plan:
        """The plan with further provider options, and with the output error that those give."""
        case = with_fields(plan.case, tweaks=tuple(tweaks))
        return self.checked(plan.knowing(with_fields(plan.measurement, case=case)))

    def checked(self, plan: Plan, calibrated: bool = False) -> Plan:
        """With its output error. If its model was `calibrated`, those samples are left out."""
        self._calibrated |= {plan.runs.path} if calibrated else set()
        plan = plan.knowing(self._with_error(plan))
        self._worker.close()
        return plan

    def calibration(self, plan: Plan) -> list[Path]:
        """The inputs that the plan's model may be calibrated on. Raises `WorkerError`."""
        return self.checker(plan).calibration()[0]

    def checks(self, plan: Plan) -> list[Check]:
        """The calls on which the plan's outputs may be judged. Raises `WorkerError`."""
        return self.checker(plan).checks(plan.runs.path in self._calibrated)

    def _judged(self, plan: Plan) -> Plan:
        """With its output error, if it can have one."""
        provider = provider_named(plan.case.provider)
        if provider.no_int8 and plan.runs.precision == "int8":
            note = f"The file is in int8, which does not suit {provider.name}: {provider.no_int8}."
            plan = plan.knowing(plan.measurement.noting(note))
        checked = plan.runs is not plan.source or (self._all_errors and not is_cpu(provider.name))
        return plan.knowing(self._with_error(plan)) if checked else plan

    def _converted_for(self, plan: Plan) -> Plan:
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
        if key not in self._converted and (why := why_no_conversion(source, precision == "int8")):
            return plan.knowing(measurement.skipped(why))
        if key not in self._converted:
            try:
                self._converted[key] = conversion.convert(
                    source, recipe, self.checker(plan), self.host
                )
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
        notes = [note] if self._has_data else [note, GENERATED_ERROR]
        return replace(plan, measurement=measurement.noting(*notes), runs=model)

    def _with_error(self, plan: Plan) -> Measurement:
        key = (
            plan.runs.path,
            with_fields(plan.case, batch=None, threads=None, workers=None, rate=None),
        )
        try:
            checks = self.checks(plan)
            if key not in self._errors:
                self.host.context.progress(f"Checking the outputs of {self.model.name}", None)
                self._errors[key] = self.checker(plan).agreement(repeatable(plan), checks)
        except WorkerError as error:
            return plan.measurement.failed(str(error), error.fault)
        if found := self._errors[key]:
            return with_agreement(plan.measurement, found, sum(check.samples for check in checks))
        if self._all_errors:
            return plan.measurement.skipped("its outputs have other shapes than the original's")
        return plan.measurement
