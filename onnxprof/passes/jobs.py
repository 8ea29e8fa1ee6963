"""Makes changed copies of a model. Every copy is made by a rule's fix, in a child process."""

import hashlib
import tempfile
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onnxprof.bench.output_check import Checker
from onnxprof.errors import InputError
from onnxprof.extras import require_runtime
from onnxprof.graph.graph import Node
from onnxprof.graph.model import Model, open_model, whereabouts
from onnxprof.inputs.dataset import MAX_CALIBRATION_CALLS
from onnxprof.inputs.memory_estimates import why_no_conversion
from onnxprof.passes import child
from onnxprof.passes.base import ModelContext, Rule
from onnxprof.passes.quantization import converters
from onnxprof.passes.quantization.static_int8 import can_lower
from onnxprof.passes.registry import RULES
from onnxprof.runtime.devices.providers import provider_named
from onnxprof.runtime.host import Host
from onnxprof.runtime.workers.children import call_in_child

# The rule for each kind of recipe. They hold several copies of the model in memory.
QUANTISER_RULES = {"dynamic": "int8_dynamic", "static": "int8_static"}


def fix_context(context: ModelContext, host: Host, folder: Path, call: Path) -> dict[str, Any]:
    """The fields of a `FixContext`, in a form that can be sent to a child."""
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
    """A rule, and what to apply it to. Its methods raise `WorkerError` and `InputError`."""

    rule: Rule
    context: ModelContext
    host: Host
    # The layers to change, and the names of those that must stay as they are.
    nodes: Sequence[Node]
    excluded: Collection[str] = ()
    samples: Sequence[Path] = ()
    call: Path = Path()

    def fixed(self) -> Model:
        model = self.context.model
        if reason := why_no_conversion(model, self.rule.key in QUANTISER_RULES.values()):
            raise InputError(reason)
        self.host.context.progress(f"Applying {self.rule.key}", None)
        folder = Path(tempfile.mkdtemp(dir=self.host.context.scratch))
        self._in_child("apply_fix", folder)
        return open_model(folder / child.FIXED, model.name, folder)

    def layer_errors(self, seconds: float) -> dict[str, float]:
        """The output error that each layer causes by itself, on the samples for calibrating."""
        self.host.context.progress(f"Finding the layers in which {self.rule.key} errs", None)
        with tempfile.TemporaryDirectory(dir=self.host.context.scratch) as folder:
            errors = self._in_child("find_errors", Path(folder), seconds=seconds)
        return {node.name: errors.get(node.name, 0.0) for node in self.nodes}

    def _cache(self) -> Path:
        """Fixes that start from the same model and samples share what they calibrate."""
        key = repr((self.context.model.path, self.samples, self.rule.prepare))
        folder = self.host.context.scratch / f"cache-{hashlib.sha256(key.encode()).hexdigest()}"
        folder.mkdir(exist_ok=True)
        return folder

    def _in_child(self, function: str, folder: Path, **more: Any) -> Any:
        require_runtime("Changing a model")
        own = {
            "samples": list(map(str, self.samples)),
            "excluded": sorted(self.excluded),
            "cache": str(self._cache()),
        }
        job = {
            "key": self.rule.key,
            "source": whereabouts(self.context.model),
            "layers": [node.name for node in self.nodes],
            "context": fix_context(self.context, self.host, folder, self.call) | own,
        }
        timeout_s = self.host.settings.timeout * max(len(self.samples), 1)
        return call_in_child(f"{child.__name__}:{function}", job | more, timeout_s=timeout_s)


@dataclass(frozen=True)
class Converted:
    model: Model
    # A sentence on how it was made.
    note: str
    calibrated: bool


def convert(context: ModelContext, recipe: str, checker: Checker, host: Host) -> Converted:
    """For `--precision`. `recipe` is fp16, auto, or the name of an int8 recipe."""
    if recipe == "auto":
        recipe = converters.choose_recipe(context.graph, context.machine.instruction_sets)
    # The converters only touch weights that are true constants.
    if match := (unlisting := RULES["weights_as_inputs"]).check(context):
        context = context.on(PassJob(unlisting, context, host, match.nodes).fixed())
    rule = RULES["fp16" if recipe == "fp16" else QUANTISER_RULES.get(recipe, "int8_static")]
    samples, source = checker.calibration(MAX_CALIBRATION_CALLS) if rule.calibrates else ([], "")
    model = PassJob(rule, context, host, can_lower(context.graph), samples=samples).fixed()
    note = "fp16 was converted with fp32 inputs and outputs."
    if recipe != "fp16":
        how = converters.RECIPE_NOTES[recipe] + (f", calibrated on {source}" if samples else "")
        note = f"The int8 recipe is {how}. See --int8-recipe."
    return Converted(model, note, bool(samples))
