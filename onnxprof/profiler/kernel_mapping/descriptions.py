"""Describes a kernel in the user's terms: its kind, shapes, attributes and source line."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from msgspec.structs import replace

from onnxprof.graph.graph import Graph, Node, Tensor
from onnxprof.graph.op_types import VIEWS
from onnxprof.profiler.kinds import OTHER, Kinds
from onnxprof.results.measurement import Kernel

# A longer attribute holds a model's parameters or its vocabulary.
MAX_NUMBERS, MAX_CHARACTERS = 10, 40


def described(
    kernels: Sequence[Kernel], graph: Graph, shapes: Mapping[str, Tensor], are_modules: bool = False
) -> list[Kernel]:
    """Return the kernels with what the user's graph says of their layers."""
    kinds, nodes = Kinds(graph, shapes), {node.name: node for node in graph.nodes}

    def describe(kernel: Kernel) -> Kernel:
        layers = [nodes[name] for name in kernel.layers if name in nodes]
        kernel = replace(kernel, kind=kinds.of(kernel.op_type, layers))
        if not layers:
            # An inserted kernel is attributed to the line that makes it necessary.
            cause = nodes.get(kernel.caused_by)
            return replace(kernel, source_lines=cause.source_lines) if cause else kernel
        # The time of a PyTorch module or a compiled partition can lie in any of its layers.
        if kernel.op_type == "Partition" or are_modules:
            working = [layer for layer in layers if layer.op not in VIEWS]
            if len({layer.source_lines[:1] for layer in working}) > 1:
                return replace(kernel, kind=OTHER)
        inputs, outputs = _inputs_and_outputs(layers, graph)
        if all(name in shapes for name in inputs + outputs):
            read, written = ([shapes[name][1] for name in names] for names in (inputs, outputs))
            kernel = replace(kernel, layer_inputs=read, layer_outputs=written)
        attributes = {key: x for key, x in layers[0].attributes.items() if _is_setting(x)}
        lines = next((layer.source_lines for layer in layers if layer.source_lines), ())
        return replace(kernel, attributes=attributes, source_lines=lines)

    return list(map(describe, kernels))


def _inputs_and_outputs(layers: list[Node], graph: Graph) -> tuple[list[str], list[str]]:
    """Return the tensors that a kernel's layers read and write. Only the first's weights count."""
    made = dict.fromkeys(name for layer in layers for name in layer.outputs if name)
    read = [name for layer in layers for name in graph.dynamic_inputs(layer)]
    own = list(filter(None, layers[0].inputs))
    others = (name for name in dict.fromkeys(read) if name not in made and name not in own)
    used = {name for layer in layers for name in layer.inputs}
    return [*own, *others], [name for name in made if name not in used]


def _is_setting(value: Any) -> bool:
    if isinstance(value, list):
        return len(value) <= MAX_NUMBERS and all(isinstance(item, int) for item in value)
    if isinstance(value, str):
        return len(value) <= MAX_CHARACTERS
    return isinstance(value, int | float) and math.isfinite(value)
