"""Recognizes a decoder's attention where it is written as plain operators around a cache."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial

import numpy as np
from onnx import TensorProto

from onnxprof.graph.graph import Graph, Node
from onnxprof.inputs.declared import Declared, forced_sizes
from onnxprof.inputs.decoder_io import use_of
from onnxprof.profiler.model_context import made_by

# A mask is taken to be causal if it is made by comparing positions.
_CAUSAL = {"Trilu", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"}
_MASK_INPUTS = ("mask", "positions", "cache_positions")
# What PyTorch computes the scale with, from the size of a head.
_SCALING = {"Shape", "Slice", "Gather", "Cast", "Sqrt", "Div", "Pow", "Reciprocal", "Identity"}
# The fused kernel takes heads whose size is a multiple of this.
HEAD_MULTIPLE = 8


class PatternMismatch(Exception):
    """Raised when the nodes do not match the attention pattern."""


def _expect(condition: object) -> None:
    if not condition:
        raise PatternMismatch


@dataclass
class Attention:
    """One attention layer of a decoder, filled in while its nodes are matched.

    Queries and new keys and values have the axes batch, head, token and channel.
    """

    graph: Graph
    # The MatMul with the values, and everything that the fused kernel replaces.
    last: Node
    nodes: list[Node] = field(default_factory=list)
    query: str = ""
    # The nodes between the queries and their MatMul with the keys.
    query_scaling: list[Node] = field(default_factory=list)
    bias: str = ""
    scale: float = 1.0
    # Further factors of the scores, which the model computes from shapes.
    factors: list[tuple[str, str]] = field(default_factory=list)
    # The Concat that appends to the keys' cache, and that for the values.
    appends: list[Node] = field(default_factory=list)
    # Copies of the cache with four axes: whether each is repeated for every head, and transposed.
    copies: dict[str, tuple[bool, bool]] = field(default_factory=dict)
    heads: int = 0
    cache_heads: int = 0
    size: int = 0

    def take(self, name: str, op: str) -> Node:
        """Add the producer of tensor `name` to the match. It must be of type `op`."""
        node = self.producer_of(name)
        _expect(node.op == op)
        self.nodes.append(node)
        return node

    def producer_of(self, name: str) -> Node:
        """Return the producer of tensor `name`, skipping Identity, Dropout and casts to float."""
        while (node := self.graph.producer.get(name)) and _is_plain_copy(node):
            self.nodes.append(node)
            name = node.inputs[0]
        if not node or (node.owner, node.body) != (self.last.owner, self.last.body):
            raise PatternMismatch
        return node

    def unscaled(self, name: str) -> str:
        """Walk back from a tensor through Mul and Div by scalars, and return the unscaled tensor.

        The scalars are recorded in `scale`, or in `factors` if their values are not known.
        """
        while (node := self.producer_of(name)).op in ("Mul", "Div"):
            positions = (1, 0) if node.op == "Mul" else (1,)
            at = next((at for at in positions if _is_number(self.graph, node.inputs[at])), None)
            if at is None:
                break
            if (value := self.graph.small_values.get(node.inputs[at])) is None:
                self.factors.append((node.op, node.inputs[at]))
            else:
                self.scale *= value.item() ** (1 if node.op == "Mul" else -1)
            self.nodes.append(node)
            name = node.inputs[1 - at]
        return node.outputs[0] if len(node.outputs) == 1 else name


def _is_plain_copy(node: Node) -> bool:
    to_float = node.op == "Cast" and node.attributes["to"] == TensorProto.FLOAT
    return to_float or node.op in ("Identity", "Dropout")


def cone(graph: Graph, name: str) -> Iterator[Node]:
    """Yield every node that a tensor is computed from, without going back past a Shape node."""
    waiting, seen = [name], set()
    while waiting:
        if (node := graph.producer.get(waiting.pop())) and node not in seen:
            seen.add(node)
            waiting += node.inputs if node.op != "Shape" else ()
            yield node


def _is_number(graph: Graph, name: str) -> bool:
    if name in graph.constants:
        return graph.is_fixed(name) and all(size == 1 for size in graph.constants[name][1])
    if name not in graph.shape_only and not graph.is_fixed(name):
        return False
    ops = {node.op for node in cone(graph, name)}
    return bool(ops & {"Sqrt", "Pow"}) and ops <= _SCALING


def find_attention(graph: Graph, last: Node, caches: dict[str, Declared]) -> Attention | None:
    """Match the attention layer whose final MatMul (probabilities @ V) is `last`, if any."""
    attention = Attention(graph, last, [last])
    try:
        keys = _scores(attention, _probabilities(attention))
        for name, transposed in ((keys, True), (last.inputs[1], False)):
            _cache(attention, name, transposed, caches)
        _check(attention)
    except PatternMismatch:
        return None
    return attention


def _probabilities(attention: Attention) -> Node:
    name = attention.last.inputs[0]
    if attention.producer_of(name).op == "Where":
        # PyTorch zeroes the rows that are masked out altogether.
        guard = attention.take(name, "Where")
        attention.take(guard.inputs[0], "IsNaN")
        name = guard.inputs[2]
    softmax = attention.take(name, "Softmax")
    _expect(softmax.attributes.get("axis", -1) in (-1, 3))
    return softmax


def _scores(attention: Attention, softmax: Node) -> str:
    """Match `Q @ K + mask`, the input of attention's Softmax, and return the name of K."""
    graph, add = attention.graph, attention.take(softmax.inputs[0], "Add")
    masks = [name for name in add.inputs if all(n.op != "MatMul" for n in cone(graph, name))]
    _expect(len(masks) == 1 and any(node.op in _CAUSAL for node in cone(graph, masks[0])))
    # The fused kernel is always causal. A mask that depends on other inputs may not be.
    read = {name for node in cone(graph, masks[0]) if node.op != "Shape" for name in node.inputs}
    inputs = (name for name in read - graph.static if name and name not in graph.producer)
    _expect(all(use_of(name) in _MASK_INPUTS for name in inputs))
    attention.bias, scores = masks[0], add.inputs[1 - add.inputs.index(masks[0])]
    matmul = attention.take(attention.unscaled(scores), "MatMul")
    before = len(attention.nodes)
    attention.query = attention.unscaled(matmul.inputs[0])
    # Whatever else reads the queries can go on doing so.
    attention.query_scaling, attention.nodes = attention.nodes[before:], attention.nodes[:before]
    return attention.unscaled(matmul.inputs[1])


def _cache(attention: Attention, name: str, transposed: bool, caches: dict[str, Declared]) -> None:
    """Match the nodes that append new keys or values to the KV cache and yield the tensor `name`.

    Record them, with the head count and head size, in `attention`, or raise `PatternMismatch`.
    """
    if transposed:
        node = attention.take(name, "Transpose")
        _expect(list(node.attributes.get("perm", ())) == [0, 1, 3, 2])
        attention.copies[node.outputs[0]], name = (True, True), node.inputs[0]
    if repeated := attention.producer_of(name).op == "Reshape":
        node = attention.take(name, "Reshape")
        attention.copies[node.outputs[0]] = (True, False)
        node = attention.take(attention.take(node.inputs[0], "Expand").inputs[0], "Unsqueeze")
        axes = node.attributes.get("axes") or attention.graph.small_values.get(node.inputs[-1], ())
        _expect(list(axes) == [2])
        name = node.inputs[0]
    append = attention.take(name, "Concat")
    past = caches.get(append.inputs[0])
    if len(append.inputs) != 2 or append.attributes["axis"] not in (2, -2) or not past:
        raise PatternMismatch
    heads, size = (past.dims or [])[1::2] if len(past.dims or []) == 4 else (None, None)
    if not isinstance(heads, int) or not isinstance(size, int) or past.dtype != "float32":
        raise PatternMismatch
    total = _width(attention) // size if repeated else heads
    of_keys = attention.heads, attention.cache_heads, attention.size
    _expect(not attention.appends or (total, heads, size) == of_keys)
    attention.copies[append.outputs[0]] = (False, False)
    attention.appends.append(append)
    attention.heads, attention.cache_heads, attention.size = total, heads, size


def _width(attention: Attention) -> int:
    """Return heads times head size, read from the output projection that follows attention."""
    node, graph = attention.last, attention.graph
    while readers := [n for n in graph.consumers.get(node.outputs[0], ()) if n.op != "Shape"]:
        _, sizes = forced_sizes(graph, node.outputs[0])
        if width := readers[0].attributes.get("K") or sizes.get(-1):
            return int(width)
        if (node := readers[0]).op == "MatMulInteger" and node.inputs[1] in graph.constants:
            return graph.constants[node.inputs[1]][1][0]
        if node.op not in ("Transpose", "Reshape", "Cast", "DynamicQuantizeLinear"):
            break
    raise PatternMismatch


def _check(attention: Attention) -> None:
    """Raise `PatternMismatch` if the fused attention kernel cannot replace the matched nodes.

    It cannot if the head size or count is unsupported, or if a node outside the match reads one of
    the match's intermediate tensors.
    """
    inside = set(attention.nodes)
    for name in (name for node in inside - {attention.last} for name in node.outputs):
        for reader in set(attention.graph.consumers.get(name, ())) - inside:
            _expect(reader.op == "Shape" and name in attention.copies)
    _expect(attention.size % HEAD_MULTIPLE == 0)
    _expect(attention.heads and attention.heads % attention.cache_heads == 0)


def rotation(graph: Graph, name: str) -> tuple[list[Node], str, str, str] | None:
    """Match `x * cos + rotate_half(x) * sin`, and return its nodes, x, cos and sin."""
    made = partial(made_by, graph)

    def is_table(name: str, op: str) -> bool:
        """Return whether a tensor is a rotary embedding's Cos or Sin table, shared by all heads.

        The table must be `op(concat(angles, angles))`.
        """
        angles = (node.inputs[0] for node in cone(graph, name) if node.op == op)
        joins = [made(graph.origin(angle, "Cast"), "Concat") for angle in angles]
        halves = all(join and join.inputs == join.inputs[:1] * 2 for join in joins)
        return bool(made(name, "Unsqueeze") and joins) and halves

    add = made(name, "Add")
    straight, rotated = (made(term, "Mul") for term in add.inputs) if add else (None, None)
    joined = made(rotated.inputs[0], "Concat") if rotated else None
    if not (add and straight and rotated and joined and len(joined.inputs) == 2):
        return None
    negated, lower = made(joined.inputs[0], "Neg"), made(joined.inputs[1], "Slice")
    upper = made(negated.inputs[0], "Slice") if negated else None
    (x, cos), sin = straight.inputs, rotated.inputs[1]
    if not (negated and lower and upper and lower.inputs[0] == upper.inputs[0] == x):
        return None
    starts = np.ravel(graph.small_values.get(lower.input(1), [])).tolist()
    steps = np.ravel(graph.small_values.get(lower.input(4), 1)).tolist()
    if starts != [0] or steps != [1] or not (is_table(cos, "Cos") and is_table(sin, "Sin")):
        return None
    return [add, straight, rotated, joined, negated, lower, upper], x, cos, sin
