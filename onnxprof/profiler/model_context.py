"""Defines what a diagnostic or a pass sees of a model, and the `Match` that it returns."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from onnxprof.graph.graph import Graph, Node
from onnxprof.graph.model import Model
from onnxprof.graph.shapes import Type, infer_types, sure_types
from onnxprof.results.measurement import Kernel, Measurement
from onnxprof.results.recording import Machine
from onnxprof.runtime.devices.providers import is_cpu
from onnxprof.runtime.session_config import GenerationSpec


@dataclass(frozen=True)
class ModelContext:
    """What a diagnostic or a pass examines: a model, its measurement and the machine.

    After a pass has rewritten the model, the measurement is still that of the original.
    """

    model: Model
    measurement: Measurement
    machine: Machine
    # Set in a search for the fastest way to generate.
    generation: GenerationSpec | None = None

    @property
    def graph(self) -> Graph:
        return self.model.graph

    @property
    def fed(self) -> set[str]:
        """The names of the inputs that the calls set."""
        return {value.name for value in self.measurement.inputs}

    def on(self, model: Model) -> "ModelContext":
        return replace(self, model=model)

    @cached_property
    def types(self) -> dict[str, Type]:
        return infer_types(self.model.outline)

    @cached_property
    def sure_types(self) -> dict[str, Type]:
        return sure_types(self.model.outline)

    @property
    def shapes_vary(self) -> bool:
        return len({sample.shapes for sample in self.measurement.samples}) > 1

    @property
    def opset(self) -> int:
        imports = self.model.outline.opset_import
        return max((used.version for used in imports if used.domain in ("", "ai.onnx")), default=0)

    @property
    def on_cpu(self) -> bool:
        return is_cpu(self.measurement.case.provider)

    @property
    def on_x86(self) -> bool:
        return self.on_cpu and "avx" in self.machine.instruction_sets

    def nodes(self, *ops: str) -> list[Node]:
        return [node for node in self.graph.nodes if node.op in ops]

    def ran_as(self, nodes: Iterable[Node], test: Callable[[Kernel], bool]) -> list[Node]:
        """Return the layers in `nodes` that were computed by a kernel for which `test` is True."""
        names = {name for k in self.measurement.kernels if test(k) for name in k.layers}
        return [node for node in nodes if node.name in names]


@dataclass(frozen=True)
class Match:
    """The layers that a diagnostic or a pass matched, and text for `{detail}` in its message."""

    nodes: list[Node]
    detail: str = ""
    # Set for a cause that lies in no layer.
    anyway: bool = False

    def __bool__(self) -> bool:
        return bool(self.nodes) or self.anyway


def made_by(graph: Graph, name: str, *ops: str) -> Node | None:
    """Return the layer that makes a tensor, if it is of one of these types."""
    producer = graph.producer.get(name)
    return producer if producer and producer.op in ops else None


def neighbors(graph: Graph, node: Node, forwards: bool) -> list[Node]:
    """Return the consumers of a node's first output, or else the producers of its activations."""
    if forwards:
        return graph.consumers.get(node.outputs[0], [])
    return [graph.producer[name] for name in graph.dynamic_inputs(node) if name in graph.producer]


def in_body(kernel: Kernel, loop: str) -> bool:
    return kernel.within == loop or kernel.within.startswith(f"{loop} (")


def loop_steps(kernels: Sequence[Kernel], loop: str) -> float:
    """Return a loop's iterations in one call of the model, or 0 if its body was not timed."""
    return max((kernel.calls for kernel in kernels if in_body(kernel, loop)), default=0)
