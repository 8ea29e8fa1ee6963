"""Makes fp16 and int8 copies of a model."""

import tempfile
from pathlib import Path

import numpy as np

from onnxprof.measure.children import call_in_child
from onnxprof.measure.host import Host
from onnxprof.model.model import Model, open_model
from onnxprof.prepare import precision as recipes
from onnxprof.prepare.workload import Workload

GENERATED_CALIBRATION_CALLS = 8
MAX_CALIBRATION_CALLS = 256


def convert(model: Model, recipe: str, workload: Workload, host: Host) -> tuple[Model, str]:
    """The converted copy, and a note on how it was made. Raises `WorkerError`.

    `recipe` is fp16, auto, or the name of an int8 recipe.
    """
    precision = "fp16" if recipe == "fp16" else "int8"
    host.context.progress(f"Converting {model.name} to {precision}", None)
    instruction_sets = host.machine.instruction_sets
    if recipe == "auto":
        recipe = recipes.choose_recipe(model.graph, instruction_sets)
    folder = Path(tempfile.mkdtemp(dir=host.context.scratch))
    batch = workload.fixed_batch or 1
    given = workload.given_samples
    calls = (
        min(max(given // batch, 1), MAX_CALIBRATION_CALLS) if given else GENERATED_CALIBRATION_CALLS
    )
    samples = (
        [folder / f"{seed}.npz" for seed in range(calls)]
        if recipe not in ("fp16", "dynamic")
        else []
    )
    for seed, path in enumerate(samples, 1):
        np.savez(path, **workload.arrays(batch, seed))
    arguments = {
        "source": str(model.path),
        "data_folder": str(model.data_folder or model.path.parent),
        "target": str(folder / "converted.onnx"),
        "recipe": recipe,
        "wide": recipes.has_wide_accumulators(instruction_sets),
        "samples": list(map(str, samples)),
    }
    timeout_s = host.settings.timeout * max(len(samples), 1)
    call_in_child("onnxprof.prepare.precision:convert", arguments, timeout_s=timeout_s)
    note = "fp16 was converted with fp32 inputs and outputs."
    if recipe != "fp16":
        source = f"{calls * batch} {'of your' if given else 'generated'} samples"
        calibrated = f", calibrated on {source}" if samples else ""
        note = f"The int8 recipe is {recipes.RECIPE_NOTES[recipe]}{calibrated}. See --int8-recipe."
    return open_model(folder / "converted.onnx", model.name, folder), note
