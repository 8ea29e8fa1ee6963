"""Makes fp16 and int8 copies of a model."""

import tempfile
from dataclasses import dataclass
from pathlib import Path

from onnxprof.measure.children import call_in_child
from onnxprof.measure.host import Host
from onnxprof.model.model import Model, open_model, whereabouts
from onnxprof.prepare import precision as recipes
from onnxprof.prepare.checking import Checker


@dataclass(frozen=True)
class Converted:
    model: Model
    # A sentence on how it was made.
    note: str
    calibrated: bool


def convert(model: Model, recipe: str, checker: Checker, host: Host) -> Converted:
    """`recipe` is fp16, auto, or the name of an int8 recipe. Raises `WorkerError`."""
    precision = "fp16" if recipe == "fp16" else "int8"
    host.context.progress(f"Converting {model.name} to {precision}", None)
    instruction_sets = host.machine.instruction_sets
    if recipe == "auto":
        recipe = recipes.choose_recipe(model.graph, instruction_sets)
    folder = Path(tempfile.mkdtemp(dir=host.context.scratch))
    samples, source = ([], "") if recipe in ("fp16", "dynamic") else checker.calibration()
    arguments = {
        "source": whereabouts(model),
        "target": str(folder / "converted.onnx"),
        "recipe": recipe,
        "wide": recipes.has_wide_accumulators(instruction_sets),
        "samples": list(map(str, samples)),
    }
    timeout_s = host.settings.timeout * max(len(samples), 1)
    call_in_child("onnxprof.prepare.precision:convert", arguments, timeout_s=timeout_s)
    note = "fp16 was converted with fp32 inputs and outputs."
    if recipe != "fp16":
        calibrated = f", calibrated on {source}" if samples else ""
        note = f"The int8 recipe is {recipes.RECIPE_NOTES[recipe]}{calibrated}. See --int8-recipe."
    return Converted(open_model(folder / "converted.onnx", model.name, folder), note, bool(samples))
