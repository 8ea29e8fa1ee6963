"""Makes changed copies of a model. Every copy is made by a pass, in a child process."""

import hashlib
import tempfile
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onnxprof.bench.output_check import Checker
from onnxprof.bench.planners.base import Converted
from onnxprof.errors import InputError
from onnxprof.extras import require_runtime
from onnxprof.graph.graph import Node
from onnxprof.graph.model import Model, load_arguments, open_model
from onnxprof.inputs.dataset import MAX_CALIBRATION_CALLS
from onnxprof.inputs.memory_estimates import why_no_conversion
from onnxprof.passes import child
from onnxprof.passes.base import Pass, Quantizer
from onnxprof.passes.quantization import converters
from onnxprof.passes.quantization.static_int8 import can_quantize
from onnxprof.passes.registry import BEFORE_ALL, PASSES
from onnxprof.profiler.model_context import ModelContext
from onnxprof.runtime.devices.providers import provider_named
from onnxprof.runtime.host import Host
from onnxprof.runtime.plan import Plan
from onnxprof.runtime.workers.children import call_in_child


def pass_context(context: ModelContext, host: Host, folder: Path, call: Path) -> dict[str, Any]:
    """Return the fields of a `PassContext` as plain values, to send to a child process."""
    measurement = context.measurement
    provider = provider_named(measurement.case.provider)
    return {
        "folder": str(folder),
        "instruction_sets": context.machine.instruction_sets,
        "types": context.types,
        "sure_types": context.sure_types,
        "int8_recipe": provider.int8_recipe or host.settings.int8_recipe,
        "on_cpu": context.on_cpu,
        "fed": sorted(context.fed),
        "call": str(call),
        "steady": list(measurement.steady_inputs),
        "unread": list(measurement.unread_outputs),
        "shapes_vary": context.shapes_vary,
    }


@dataclass(frozen=True)
class PassJob:
    """A pass, with the model and the layers to apply it to.

    Its methods may raise `WorkerError` or `InputError`.
    """

    rewrite: Pass
    context: ModelContext
    host: Host
    # The layers to change, and the names of those that must stay as they are.
    nodes: Sequence[Node]
    excluded: Collection[str] = ()
    samples: Sequence[Path] = ()
    call: Path = Path()
    variants: Sequence[tuple[str, str]] = ()

    def fixed(self) -> Model:
        """Apply the pass in a child process, and open the changed copy."""
        model = self.context.model
        copies = isinstance(self.rewrite, Quantizer) and self.rewrite.copies_model
        if reason := why_no_conversion(model, copies):
            raise InputError(reason)
        self.host.context.progress(f"Applying {self.rewrite.key}", None)
        folder = Path(tempfile.mkdtemp(dir=self.host.context.scratch))
        self._in_child("apply_pass", folder)
        return open_model(folder / child.FIXED, model.name, folder)

    def layer_errors(self, seconds: float) -> dict[str, float]:
        """Return the output error that quantizing each layer causes, on the calibration set."""
        context = self.host.context
        context.progress(f"Finding the layers that are sensitive to {self.rewrite.key}", None)
        with tempfile.TemporaryDirectory(dir=context.scratch) as folder:
            errors = self._in_child("find_errors", Path(folder), seconds=seconds)
        return {node.name: errors.get(node.name, 0.0) for node in self.nodes}

    def _cache(self) -> Path:
        """Return the folder in which passes with the same model and samples share calibration."""
        key = repr((self.context.model.path, self.samples, self.rewrite.prepare))
        folder = self.host.context.scratch / f"cache-{hashlib.sha256(key.encode()).hexdigest()}"
        folder.mkdir(exist_ok=True)
        return folder

    def _in_child(self, function: str, folder: Path, **more: Any) -> Any:
        require_runtime("Changing a model")
        context = pass_context(self.context, self.host, folder, self.call)
        context |= {"samples": list(map(str, self.samples)), "cache": str(self._cache())}
        context |= {"excluded": sorted(self.excluded), "variants": dict(self.variants)}
        source, layers = load_arguments(self.context.model), [node.name for node in self.nodes]
        job = {"key": self.rewrite.key, "source": source, "layers": layers, "context": context}
        timeout_s = self.host.settings.timeout * max(len(self.samples), 1)
        return call_in_child(f"{child.__name__}:{function}", job | more, timeout_s=timeout_s)


def convert(plan: Plan, recipe: str, checker: Checker) -> Converted:
    """Convert a plan's model for --precision. `recipe` is fp16, auto, or an int8 recipe."""
    host = plan.host
    context = ModelContext(plan.source, plan.measurement, host.machine)
    if recipe == "auto":
        recipe = converters.choose_recipe(context.graph, context.machine.instruction_sets)
    # The converters only touch weights that are true constants.
    for first in map(PASSES.__getitem__, BEFORE_ALL):
        if match := first.find(context):
            context = context.on(PassJob(first, context, host, match.nodes).fixed())
    quantizer = PASSES[{"fp16": "fp16", "dynamic": "int8_dynamic"}.get(recipe, "int8_static")]
    calibrates = isinstance(quantizer, Quantizer) and quantizer.calibrates
    samples, source = checker.calibration(MAX_CALIBRATION_CALLS) if calibrates else ([], "")
    model = PassJob(quantizer, context, host, can_quantize(context.graph), samples=samples).fixed()
    note = "fp16 was converted with fp32 inputs and outputs."
    if recipe != "fp16":
        how = converters.RECIPE_NOTES[recipe] + (f", calibrated on {source}" if samples else "")
        note = f"The int8 recipe is {how}. See --int8-recipe."
    return Converted(model, note, bool(samples))
