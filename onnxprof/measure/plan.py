"""A plan is a case together with everything that is needed to run it."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import onnx

from onnxprof.measure.host import Host
from onnxprof.measure.recipe import Recipe
from onnxprof.measure.worker.arrays import save_arrays
from onnxprof.model.model import Model, open_model
from onnxprof.results.case import Case
from onnxprof.results.recording import Measurement


@dataclass(frozen=True)
class Plan:
    # What is known of the case so far. If it cannot run, this says why, and it has no inputs.
    measurement: Measurement
    host: Host
    # The model whose layers are reported, and the one that runs: the same, or a converted copy.
    source: Model
    runs: Model
    inputs: Path = Path()
    input_shapes: Mapping[str, list[int]] = field(default_factory=dict)
    # A lower bound for the memory that one session takes.
    least_bytes: int = 0

    @property
    def case(self) -> Case:
        return self.measurement.case

    @property
    def recipe(self) -> Recipe:
        return self.host.recipe(self.runs, self.case)

    def knowing(self, measurement: Measurement) -> Self:
        return replace(self, measurement=measurement)


def built_plan(
    case: Case, host: Host, proto: onnx.ModelProto, inputs: Mapping[str, Any], folder: Path
) -> Plan:
    """For a model that onnxprof has built itself. Its files go into the folder."""
    (folder / "model.onnx").write_bytes(proto.SerializeToString())
    save_arrays(folder / "inputs.npz", inputs)
    model = open_model(folder / "model.onnx", case.model, folder)
    shapes = {name: list(array.shape) for name, array in inputs.items()}
    return Plan(Measurement(case), host, model, model, folder / "inputs.npz", shapes)
