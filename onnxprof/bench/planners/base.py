"""The planners' base class: opens a model, converts its precision, and measures the error."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from msgspec.structs import replace as with_fields

from onnxprof.bench.output_check import Check, Checker, Evaluation, repeatable
from onnxprof.bench.planners.model_loading import loadable_model
from onnxprof.errors import InputError
from onnxprof.graph.model import Model
from onnxprof.inputs.input_planner import InputPlanner
from onnxprof.inputs.memory_estimates import why_no_conversion
from onnxprof.inputs.samples import MAX_CALLS
from onnxprof.inputs.sources.export_job import WEIGHTS_KEY
from onnxprof.inputs.workload import Point
from onnxprof.results.case import Case
from onnxprof.results.measurement import Fault
from onnxprof.results.recording import Source
from onnxprof.runtime.devices.providers import provider_named
from onnxprof.runtime.host import Host
from onnxprof.runtime.plan import Plan
from onnxprof.runtime.workers.process import WorkerError

GENERATED_ERROR = (
    "The output error compares the outputs with those of fp32 on random inputs. To test accuracy, "
    "give real samples with --inputs."
)


@dataclass(frozen=True)
class Converted:
    model: Model
    # A sentence on how it was made.
    note: str
    calibrated: bool


# Makes a copy of a plan's model for --precision, by a recipe. It may raise `WorkerError`.
Converter = Callable[[Plan, str, Checker], Converted]


def skipped(plan: Plan, reason: str) -> Plan:
    return plan.knowing(plan.measurement.skipped(reason))


def failed(plan: Plan, reason: str, fault: Fault | None = None) -> Plan:
    return plan.knowing(plan.measurement.failed(reason, fault))


class Planner(ABC):
    """Makes one model's benchmark plans. It caches its work, so `plans` is cheap to call again."""

    inputs: InputPlanner
    # The array in the user's samples that holds the right answers.
    labels: str | None = None
    # Whether the original model is scored too. Commands that check outputs themselves leave it off.
    rates_original = False
    # Whether outputs at padded positions are left out of the error. It is set before any plan.
    ignores_padding = False
    # The outputs that are left out of the error and the score.
    unread_outputs: tuple[str, ...] = ()

    def __init__(self, source: Source, path: Path, host: Host, convert: Converter) -> None:
        host.context.progress(f"Reading {source.name}", None)
        self.host, self._convert = host, convert
        self.worker = host.untimed_worker()
        try:
            model, self._loading_notes = loadable_model(path, source.name, host, self.worker)
        except BaseException:
            self.close()
            raise
        self.model = model
        source.weights = model.metadata(WEIGHTS_KEY)
        source.layers, source.weight_bytes = len(model.graph.nodes), model.weight_bytes
        self._converted: dict[tuple[Path, str], Converted | WorkerError | InputError] = {}
        # By the model that ran, and whatever in the case can change its outputs.
        self._errors: dict[tuple[Path, Case], Evaluation] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Stop the worker process used for untimed runs. It restarts when it is next needed."""
        self.worker.close()

    def plans(
        self,
        batches: Iterable[int] = (),
        precisions: Iterable[str] = (),
        pass_s: float | None = None,
    ) -> list[Plan]:
        """Return a plan for every benchmark case, including the cases that cannot run.

        `pass_s` limits how many samples are timed: running each once should take about that many
        seconds in all.
        """
        precisions = tuple(precisions) or self.host.settings.precision or (self.model.precision,)
        plans = list(self._plans(tuple(batches) or self.inputs.batches(), precisions, pass_s))
        self.close()
        return plans

    @abstractmethod
    def _plans(
        self, batches: tuple[int, ...], precisions: tuple[str, ...], pass_s: float | None
    ) -> Iterator[Plan]: ...

    def points(self) -> list[Point]:
        """Return each combination of --dim sizes and, for a decoder, of prefill or decode."""
        return self.inputs.points()

    @abstractmethod
    def checker(self, plan: Plan) -> Checker:
        """Return the checker that compares outputs with the original's, for a plan that can run."""

    def phases(self, plan: Plan) -> list[Plan]:
        """Return one plan for each phase of text generation, such as prefill, to profile it."""
        return []

    def with_phases(self, plans: list[Plan]) -> list[Plan]:
        every = [part for plan in plans for part in (plan, *self.phases(plan))]
        self.close()
        return every

    def is_calibrated(self, plan: Plan) -> bool:
        copies = (copy for copy in self._converted.values() if isinstance(copy, Converted))
        return any(copy.calibrated and copy.model.path == plan.runs.path for copy in copies)

    def checks(self, plan: Plan, calibrated: bool) -> list[Check]:
        """Return the inputs on which to compare the plan's model with the original model.

        If the model was `calibrated`, its calibration samples are left out. May raise
        `WorkerError`.
        """
        return self.checker(plan).checks(plan.case.batch, calibrated, "all", MAX_CALLS)

    def _with_quality(self, plan: Plan) -> Plan:
        """Return the plan with its model's output error and quality score, where those apply.

        They apply to a converted model, a PyTorch module, or a run with the user's labels or
        metric.
        """
        provider = provider_named(plan.case.provider)
        if provider.no_int8 and plan.runs.precision == "int8":
            note = f"The file is in int8, which does not suit {provider.name}: {provider.no_int8}."
            plan = plan.knowing(plan.measurement.noting(note))
        settings = self.host.settings
        # Labels and the user's function also tell how good the original is.
        rated = self.rates_original and (self.labels or settings.has_own_metric)
        differs = plan.module or plan.runs is not plan.source
        return self._with_error(plan) if rated or differs else plan

    def _converted_for(self, plan: Plan) -> Plan:
        source, precision = plan.source, plan.case.precision or ""
        if source.precision != "fp32":
            return skipped(plan, f"the file is in {source.precision}; only fp32 can be converted")
        provider = provider_named(plan.case.provider)
        if provider.pytorch:
            return skipped(plan, "PyTorch only runs the module as it is")
        if precision == "int8" and provider.no_int8:
            return skipped(plan, f"not in int8 on {provider.name}: {provider.no_int8}")
        int8_recipe = provider.int8_recipe or self.host.settings.int8_recipe
        key = (source.path, recipe := "fp16" if precision == "fp16" else int8_recipe)
        if key not in self._converted:
            if why := why_no_conversion(source, precision == "int8"):
                return skipped(plan, why)
            try:
                self._converted[key] = self._convert(plan, recipe, self.checker(plan))
            except (WorkerError, InputError) as error:
                self._converted[key] = error
        if isinstance(converted := self._converted[key], Exception):
            return failed(plan, f"converting to {precision} failed: {converted}")
        model, note = converted.model, converted.note
        if precision == "int8" and model.precision != "int8":
            return skipped(plan, "the int8 recipe found no layer to quantize; see --int8-recipe")
        notes = [note] if self.inputs.data else [note, GENERATED_ERROR]
        return replace(plan, measurement=plan.measurement.noting_method(*notes), runs=model)

    def _with_error(self, plan: Plan) -> Plan:
        key = plan.runs.path, with_fields(plan.case, threads=None, workers=None, rate=None)
        try:
            checks = self.checks(plan, self.is_calibrated(plan))
            if key not in self._errors:
                self.host.context.progress(f"Checking the outputs of {self.model.name}", None)
                self._errors[key] = self.checker(plan).evaluate(repeatable(plan), checks)
        except WorkerError as error:
            return failed(plan, str(error), error.fault)
        return plan.knowing(self._errors[key].noted_in(plan.measurement))
