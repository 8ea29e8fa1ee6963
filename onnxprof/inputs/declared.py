"""Reads a model's declared inputs, and infers their sizes and meaning from the graph."""

import contextlib
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx

from onnxprof.errors import InputError
from onnxprof.graph.graph import Graph, Node
from onnxprof.graph.model import Model

# Operators whose result keeps their first input's axes, and operators that keep its values.
_KEEP_AXES = frozenset({"Cast", "Identity", "Dropout", "QuantizeLinear", "DequantizeLinear"})
_KEEP_AXES |= {"Add", "Sub", "Mul", "Div", "Clip", "Relu", "BatchNormalization", "Pad"}
_KEEP_VALUES = frozenset({"Cast", "Identity", "Reshape", "Squeeze", "Unsqueeze", "Flatten"})
_KEEP_VALUES |= {"Transpose", "Slice", "Expand", "Tile", "Concat", "Split", "Gather", "Where"}
# The inputs of each operator whose values decide how much work follows.
_STEERING = {"If": (0,), "Loop": (0, 1), "NonZero": (0,), "Unique": (0,), "Compress": (1,)}
_STEERING |= {"NonMaxSuppression": (0, 1, 2), "Range": (0, 1, 2), "ConstantOfShape": (0,)}
_STEERING |= {"Expand": (1,), "Tile": (1,), "TopK": (1,), "Resize": (2, 3), "Slice": (1, 2)}
_STEERING |= {"LSTM": (4,), "GRU": (4,), "RNN": (4,), "Reshape": (1,)}
_GREEDY = {1: "max_length", 2: "min_length", 3: "penalty"}
_BEAMS = _GREEDY | {3: "num_beams", 4: "num_return_sequences", 5: "penalty", 6: "penalty"}
_GENERATION = {"GreedySearch": _GREEDY, "Sampling": _GREEDY}
_GENERATION |= {"BeamSearch": _BEAMS, "WhisperBeamSearch": _BEAMS}
_STEERING |= {op: (1, 3) if settings is _BEAMS else (1,) for op, settings in _GENERATION.items()}
# Far enough to get through preprocessing, not so far as to draw conclusions from another input.
MAX_STEPS = 64
# A generated map has at most this many entries.
MAP_KEYS = 10_000


@dataclass(frozen=True)
class Declared:
    name: str
    dtype: np.dtype[Any]
    # A size, a name, or None for each axis. The list is None if even the rank is not declared.
    dims: list[int | str | None] | None
    sequence: bool = False
    optional: bool = False
    # For a map, some keys that the model knows. Its `dtype` is that of its values.
    keys: tuple[Any, ...] = ()


def declared_inputs(model: Model) -> list[Declared]:
    """Return the inputs that must be fed, which leaves out weights that are listed as inputs."""
    return declared_in(model.outline, model.graph)


def defaulted_inputs(model: Model) -> list[Declared]:
    """Return the inputs that have a default in the file, which a caller may still feed."""
    inputs = []
    for value in model.outline.graph.input:
        if value.name in model.graph.replaceable:
            with contextlib.suppress(InputError):
                inputs.append(replace(_declared(value, model.graph), optional=True))
    return inputs


def declared_in(proto: onnx.ModelProto, graph: Graph) -> list[Declared]:
    fed = (value for value in proto.graph.input if value.name not in graph.constants)
    return [_declared(value, graph) for value in fed]


def _declared_map(value: onnx.ValueInfoProto, graph: Graph) -> Declared:
    kind = value.type.map_type
    is_text = kind.key_type == onnx.TensorProto.STRING
    words = "string_vocabulary" if is_text else "int64_vocabulary"
    readers = graph.consumers.get(value.name, ())
    known = next(filter(None, (node.attributes.get(words) for node in readers)), None)
    known = known or [b"%d" % key if is_text else key for key in range(MAP_KEYS)]
    keys = tuple(key.decode() if is_text else key for key in known[:MAP_KEYS])
    dtype = onnx.helper.tensor_dtype_to_np_dtype(kind.value_type.tensor_type.elem_type)
    return Declared(value.name, np.dtype(dtype), ["entries"], keys=keys)


def _declared(value: onnx.ValueInfoProto, graph: Graph) -> Declared:
    kind = value.type
    if kind.HasField("map_type"):
        return _declared_map(value, graph)
    if optional := kind.HasField("optional_type"):
        kind = kind.optional_type.elem_type
    if sequence := kind.HasField("sequence_type"):
        kind = kind.sequence_type.elem_type
    tensor = kind.tensor_type
    dtype = tensor.elem_type and onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
    # A worker rounds float32 arrays for such an input.
    dtype = np.dtype(np.float32) if tensor.elem_type == onnx.TensorProto.BFLOAT16 else dtype
    if not isinstance(dtype, np.dtype) or dtype.isbuiltin != 1 or dtype.kind not in "fiubO":
        raise InputError(
            f"The input {value.name} is a {dtype or kind.WhichOneof('value')}, which the runtime's "
            "Python API cannot be fed from numpy. Export the model with plain tensor inputs."
        )
    dims = [_dim(dim) for dim in tensor.shape.dim] if tensor.HasField("shape") else None
    return Declared(value.name, dtype, dims, sequence, optional)


def _dim(dim: onnx.TensorShapeProto.Dimension) -> int | str | None:
    if dim.HasField("dim_value"):
        return dim.dim_value if dim.dim_value >= 0 else None
    name = dim.dim_param.strip()
    placeholder = name.lower() in ("", "?", "-1", "none", "*") or name.startswith("unk__")
    return None if placeholder else name


def uses(graph: Graph, name: str, through: frozenset[str]) -> Iterator[tuple[Node, int]]:
    """Yield (node, input index) for each reader of a tensor, looking past the ops in `through`."""
    waiting, seen = deque([name]), {name}
    while waiting and len(seen) < MAX_STEPS:
        tensor = waiting.popleft()
        for node in graph.consumers.get(tensor, ()):
            position = node.inputs.index(tensor)
            yield node, position
            joins = node.op in ("Concat", "Add", "Mul", "Where")
            if node.op in through and (position == 0 or joins):
                waiting.extend(output for output in node.outputs if output not in seen)
                seen.update(node.outputs)


def _weight_shape(graph: Graph, name: str) -> list[int] | None:
    while name not in graph.constants:
        node = graph.producer.get(name)
        if node is None or node.op not in ("DequantizeLinear", "Cast", "Identity"):
            return None
        name = node.inputs[0]
    return graph.constants[name][1]


def _width(graph: Graph, node: Node | None) -> int | None:
    """Return the number of output features of the nearest MatMul upstream of a node, or None."""
    for _ in range(MAX_STEPS):
        if not node or not (names := graph.dynamic_inputs(node)):
            break
        if (node := graph.producer.get(names[0])) and node.op in ("MatMul", "MatMulNBits"):
            return node.attributes.get("N") or (_weight_shape(graph, node.inputs[1]) or [0])[-1]
    return None


def forced_sizes(graph: Graph, name: str) -> tuple[int | None, dict[int, int]]:
    """Infer an input's rank and axis sizes from the first layer with weights on its path.

    For example, a Conv with weights of shape [64, 3, 7, 7] gives (4, {1: 3}).
    """
    for node, position in uses(graph, name, _KEEP_AXES):
        is_cache = node.op == "GroupQueryAttention" and position in (3, 4)
        if is_cache and (width := _width(graph, node)):
            heads, shared = (node.attributes[key] for key in ("num_heads", "kv_num_heads"))
            # Without an input for the keys, the first holds the queries, keys and values.
            return 4, {3: width // (heads if node.inputs[1] else heads + 2 * shared)}
        weight = _weight_shape(graph, node.inputs[1]) if len(node.inputs) > 1 else None
        if position != 0 or not weight:
            continue
        if node.op == "Conv":
            return len(weight), {1: weight[1] * node.attributes.get("group", 1)}
        if node.op == "ConvTranspose":
            return len(weight), {1: weight[0]}
        if node.op in ("MatMul", "Gemm") and len(weight) == 2:
            return None, {-1: weight[node.attributes.get("transB", 0)]}
        if node.op in ("LSTM", "GRU", "RNN"):
            return 3, {2: weight[2]}
    return None, {}


def recurrent_batch_axis(graph: Graph, name: str) -> int | None:
    """Return the batch axis of an input that feeds an LSTM, GRU or RNN, or None for any other."""
    for node, position in uses(graph, name, _KEEP_AXES):
        if node.op in ("LSTM", "GRU", "RNN") and position in (0, 5, 6):
            return 0 if node.attributes.get("layout") else 1
    return None


def table_rows(graph: Graph, name: str) -> int | None:
    """Return the number of rows in the smallest embedding table that an integer input indexes."""
    rows = []
    for node, position in uses(graph, name, _KEEP_VALUES):
        if node.op in ("Gather", "GatherBlockQuantized") and position == 1:
            axis = node.attributes.get("axis", node.attributes.get("gather_axis", 0))
            if table := _weight_shape(graph, node.inputs[0]):
                rows.append(table[axis])
        elif node.op == "EmbedLayerNormalization" and position < 2:
            # A fused embedding takes word ids and segment ids, and their tables third and fifth.
            rows += (_weight_shape(graph, node.inputs[2 + 2 * position]) or [])[:1]
    return min(rows, default=None)


def compared_with(graph: Graph, name: str) -> Any:
    """Return the first constant that an input is tested against with Equal, or None."""
    for node, position in uses(graph, name, _KEEP_VALUES):
        other = graph.small_values.get(node.inputs[1 - position]) if node.op == "Equal" else None
        if other is not None and other.size == 1:
            return other.item()
    return None


def feeds_scales(graph: Graph, name: str) -> bool:
    """Return whether an input gives a Resize its scales, as opposed to its target sizes."""
    return any(node.op == "Resize" and at == 2 for node, at in uses(graph, name, _KEEP_VALUES))


def generation_setting(graph: Graph, name: str) -> str:
    """Return the setting that an input gives to BeamSearch or its like, such as "max_length"."""
    for node, position in uses(graph, name, _KEEP_VALUES):
        if setting := _GENERATION.get(node.op, {}).get(position):
            return setting
    return ""


def steering_inputs(graph: Graph, names: list[str]) -> dict[str, str]:
    """Find the inputs whose values affect how much work the model does, such as a Loop's count.

    Return {input name: type of an operator that it controls}.
    """
    depends = {name: frozenset([name]) for name in names}
    steering: dict[str, str] = {}
    for node in graph.nodes:
        for position in _STEERING.get(node.op, ()):
            if position < len(node.inputs):
                for name in depends.get(node.inputs[position], ()):
                    steering.setdefault(name, node.op)
        if node.op not in ("Shape", "Size"):
            sources = frozenset().union(*(depends.get(name, ()) for name in node.inputs))
            depends |= dict.fromkeys(filter(None, node.outputs), sources)
    return steering
