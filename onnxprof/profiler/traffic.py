"""Counts the bytes that one call of a kernel reads and writes."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from math import prod

from onnxprof.graph.graph import Graph, Node, Tensor, tensor_bytes
from onnxprof.results.measurement import Kernel


@dataclass(frozen=True)
class Traffic:
    read: int
    written: int
    # The whole size of its weights, even where it reads only a part of them.
    parameters: int


# Gives the most elements that are read, from the shapes of that input and of the first output.
_Part = Callable[[list[int], list[int]], int]


def _times_output(factor: int) -> _Part:
    return lambda _, output: factor * prod(output)


def _row_for_each_token(table: list[int], output: list[int]) -> int:
    """Count the elements that a kernel reads from a lookup table if it reads one row per token.

    `table` and `output` are shapes. `output` is [batch, tokens, width], or [batch, heads, tokens,
    width].
    """
    return output[0] * output[-2] * table[-1] if len(output) > 2 and table else prod(table)


def _scales_of_rows(scales: list[int], output: list[int]) -> int:
    return prod(output[:-1]) * prod(scales[-1:])


_SELECTS = _times_output(1)
# The operators that read only a part of some inputs, by the positions of those inputs.
_PARTS: dict[str, dict[int, _Part]] = {
    **{op: {0: _SELECTS} for op in "Slice Gather GatherND GatherElements Compress Pad".split()},
    "GatherBlockQuantized": {0: _SELECTS, 2: _scales_of_rows, 3: _scales_of_rows},
    "ArrayFeatureExtractor": {0: _SELECTS},
    "EmbedLayerNormalization": dict.fromkeys((2, 3, 4), _SELECTS),
    "QEmbedLayerNormalization": dict.fromkeys((2, 3, 4), _SELECTS),
    # ONNX's own operator has its tables at 1 and 2, and the runtime's has them at 2 and 3.
    "RotaryEmbedding": dict.fromkeys((1, 2, 3), _row_for_each_token),
    "GroupQueryAttention": dict.fromkeys((7, 8), _row_for_each_token),
    # An output is made from at most 4 by 4 inputs.
    **{op: {0: _times_output(16)} for op in ("Resize", "GridSample", "RoiAlign")},
    # These take only the shape or the type of that input.
    **{op: {0: _times_output(0)} for op in ("EyeLike", "RandomNormalLike", "RandomUniformLike")},
    "CastLike": {1: _times_output(0)},
}


def _read_bytes(node: Node, position: int | None, tensor: Tensor, output: Tensor | None) -> int:
    part = None if position is None else _PARTS.get(node.op, {}).get(position)
    if not part or not output:
        return tensor_bytes(tensor)
    return tensor_bytes((tensor[0], [min(part(tensor[1], output[1]), prod(tensor[1]))]))


def traced_traffic(record: Kernel, node: Node, graph: Graph) -> Traffic:
    """Count a kernel's bytes from its traced shapes and its node in the optimized graph.

    Weights are taken from the graph, as the trace omits those that a kernel has repacked.
    """
    named = [(position, name) for position, name in enumerate(node.inputs) if name]
    weights = [(at, graph.constants[name]) for at, name in named if name in graph.constants]
    positions: list[int | None] = [at for at, name in named if name not in graph.constants]
    constants = Counter(repr(tensor) for _, tensor in weights)
    spare, activations = len(record.inputs) - len(positions), list[Tensor]()
    for tensor in reversed(record.inputs):
        if spare > 0 and constants[repr(tensor)]:
            constants[repr(tensor)] -= 1
            spare -= 1
        else:
            activations.insert(0, tensor)
    if len(positions) != len(activations):
        # The trace also omits what is not a tensor, and then the positions are unknown.
        positions = [None] * len(activations)
    inputs = [*weights, *zip(positions, activations, strict=True)]
    output = record.outputs[0] if record.outputs else None
    return Traffic(
        read=sum(_read_bytes(node, position, tensor, output) for position, tensor in inputs),
        written=sum(map(tensor_bytes, record.outputs)),
        parameters=sum(tensor_bytes(tensor) for _, tensor in weights),
    )


def source_traffic(
    layers: list[Node], graph: Graph, shapes: Mapping[str, Tensor]
) -> Traffic | None:
    """Count the bytes that a kernel reads and writes, from the shapes of the layers that it fuses.

    Tensors that pass between those layers are not counted. Return None if a shape is unknown.
    """
    made = {name for layer in layers for name in layer.outputs if name}
    used = {name for layer in layers for name in layer.inputs if name}
    if not layers or not all(name in shapes for name in made ^ used):
        return None
    read = dict.fromkeys(used - made, 0)
    for layer in layers:
        for position, name in enumerate(layer.inputs):
            if name in read:
                part = _read_bytes(layer, position, shapes[name], shapes.get(layer.outputs[0]))
                read[name] = max(read[name], part)
    return Traffic(
        read=sum(read.values()),
        written=sum(tensor_bytes(shapes[name]) for name in made - used),
        parameters=sum(tensor_bytes(shapes[name]) for name in read.keys() & graph.static),
    )
