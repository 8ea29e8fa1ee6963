"""Defines `Plan`: a configuration to benchmark, with the model and input files that it needs."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import onnx

from onnxprof.graph.model import Model, open_model
from onnxprof.results.case import Case
from onnxprof.results.measurement import Measurement
from onnxprof.runtime.host import Host
from onnxprof.runtime.session_config import GenerationSpec, SessionConfig
from onnxprof.runtime.timers.overhead import save_model

MAX_INLINE_BYTES = 500_000_000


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
    # False where only kernel times are wanted, as for a peak or for the tuner's profiles.
    needs_latency: bool = True
    # Whether it measures peak compute or bandwidth, which only undisturbed calls can show.
    is_peak: bool = False
    # With many samples, a file for each timed one. `inputs` is then the first of them.
    sample_files: tuple[Path, ...] = ()
    # Set where a call is a whole generation. `inputs` then holds the prompt.
    generation: GenerationSpec | None = None
    # For PyTorch, the saved module that the model was exported from.
    module: Path | None = None

    @property
    def case(self) -> Case:
        return self.measurement.case

    @property
    def config(self) -> SessionConfig:
        config = replace(self.host.config(self.runs, self.case), generation=self.generation)
        if self.module:
            files = {"module": str(self.module), "example": str(self.inputs), "sys_path": sys.path}
            threads = {"threads": self.case.threads}
            return replace(config, pytorch={**config.provider_options, **files, **threads})
        if (precision := self.case.precision) != self.source.precision:
            config = config.with_defaults(
                config.provider.conversion_options.get(precision or "", {})
            )
        if not config.provider.needs_fixed_sizes or self.measurement.shapes_vary or self.generation:
            return config
        sizes = {}
        for value in self.runs.outline.graph.input:
            dims, shape = value.type.tensor_type.shape.dim, self.input_shapes.get(value.name, ())
            for dim, size in zip(dims, shape, strict=False):
                if dim.dim_param:
                    sizes[dim.dim_param] = size
        return config.with_sizes(sizes)

    @property
    def has_kernels(self) -> bool:
        """Whether per-kernel times can be measured: not for text generation or `torch.compile`."""
        return not self.generation and not (self.module and self.config.provider.compiles)

    @property
    def weights_apart(self) -> bool:
        """Whether a copy of the model should store its weights as external data.

        External weights are memory-mapped, which can change a kernel's speed. So a copy follows the
        original, unless it could outgrow protobuf's size limit.
        """
        return bool(self.runs.external) or self.runs.weight_bytes > MAX_INLINE_BYTES

    @property
    def weights(self) -> list[float]:
        return [sample.weight for sample in self.measurement.timed_samples] or [1.0]

    def feed(self) -> dict[str, Any]:
        """Return the arguments for a worker's `feed` method: input files and sample weights."""
        files = self.sample_files or [self.inputs]
        return {"inputs": list(map(str, files)), "weights": self.weights}

    def knowing(self, measurement: Measurement) -> Self:
        return replace(self, measurement=measurement)


def built_plan(
    case: Case, host: Host, proto: onnx.ModelProto, inputs: Mapping[str, Any], folder: Path
) -> Plan:
    """Save a generated model and its inputs in the folder, and return a `Plan` to benchmark it."""
    files = save_model(folder, proto, inputs)
    model = open_model(files.model, case.model, folder)
    shapes = {name: list(array.shape) for name, array in inputs.items()}
    return Plan(Measurement(case), host, model, model, files.inputs, shapes)
