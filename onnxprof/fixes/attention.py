"""Recognises a decoder's attention where it is written as plain operators around a cache."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from onnx import TensorProto

from onnxprof.model.graph import Graph, Node
from onnxprof.prepare.declared import Declared, forced_sizes

# A mask is taken to be causal if it is made by comparing positions.
_CAUSAL = {"Trilu", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"}
# What PyTorch computes the scale with, from the size of a head.
_SCALING = {"Shape", "Slice", "Gather", "Cast", "Sqrt", "Div", "Pow", "Reciprocal", "Identity"}
# The fused kernel takes heads whose size is a multiple of this.
HEAD_MULTIPLE = 8


class Unlike(Exception):
    """The nodes are not what was looked for."""


@dataclass
class Attention:
    """Queries and new keys and values have the axes batch, head, token and channel."""

    graph: Graph
    # The product with the values, and everything that the fused kernel replaces.
    last: Node
    nodes: list[Node] = field(default_factory=list)
    query: str = ""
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
        if (node := self.maker(name)).op != op:
            raise Unlike
        self.nodes.append(node)
        return node

    def maker(self, name: str) -> Node:
        """Past the nodes that change nothing."""
        while (node := self.graph.producer.get(name)) and _is_plain_copy(node):
            self.nodes.append(node)
            name = node.inputs[0]
        if not node or (node.owner, node.body) != (self.last.owner, self.last.body):
            raise Unlike
        return node

    def unscaled(self, name: str) -> str:
        while (node := self.maker(name)).op in ("Mul", "Div"):
            places = (1, 0) if node.op == "Mul" else (1,)
            at = next((at for at in places if _is_number(self.graph, node.inputs[at])), None)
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
    """The nodes whose values go into a tensor. Reading a shape ends the search."""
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
    found = Attention(graph, last, [last])
    try:
        keys = _scores(found, _probabilities(found))
        for name, transposed in ((keys, True), (last.inputs[1], False)):
            _cache(found, name, transposed, caches)
        _check(found)
    except Unlike:
        return None
    return found


def _probabilities(found: Attention) -> Node:
    name = found.last.inputs[0]
    if found.maker(name).op == "Where":
        # PyTorch zeroes the rows that are masked out altogether.
        guard = found.take(name, "Where")
        found.take(guard.inputs[0], "IsNaN")
        name = guard.inputs[2]
    softmax = found.take(name, "Softmax")
    if softmax.attributes.get("axis", -1) not in (-1, 3):
        raise Unlike
    return softmax


def _scores(found: Attention, softmax: Node) -> str:
    """Returns the product's keys."""
    add = found.take(softmax.inputs[0], "Add")
    masks = [name for name in add.inputs if all(n.op != "MatMul" for n in cone(found.graph, name))]
    if len(masks) != 1 or not any(node.op in _CAUSAL for node in cone(found.graph, masks[0])):
        raise Unlike
    found.bias = masks[0]
    product = found.take(found.unscaled(add.inputs[1 - add.inputs.index(masks[0])]), "MatMul")
    before = len(found.nodes)
    found.query = found.unscaled(product.inputs[0])
    # Whatever else reads the queries can go on doing so.
    del found.nodes[before:]
    return found.unscaled(product.inputs[1])


def _cache(found: Attention, name: str, transposed: bool, caches: dict[str, Declared]) -> None:
    if transposed:
        node = found.take(name, "Transpose")
        if list(node.attributes.get("perm", ())) != [0, 1, 3, 2]:
            raise Unlike
        found.copies[node.outputs[0]], name = (True, True), node.inputs[0]
    if repeated := found.maker(name).op == "Reshape":
        node = found.take(name, "Reshape")
        found.copies[node.outputs[0]] = (True, False)
        node = found.take(found.take(node.inputs[0], "Expand").inputs[0], "Unsqueeze")
        axes = node.attributes.get("axes") or found.graph.small_values.get(node.inputs[-1], ())
        if list(axes) != [2]:
            raise Unlike
        name = node.inputs[0]
    append = found.take(name, "Concat")
    past = caches.get(append.inputs[0])
    if len(append.inputs) != 2 or append.attributes["axis"] not in (2, -2) or not past:
        raise Unlike
    heads, size = (past.dims or [])[1::2] if len(past.dims or []) == 4 else (None, None)
    if not isinstance(heads, int) or not isinstance(size, int) or past.dtype != "float32":
        raise Unlike
    total = _width(found) // size if repeated else heads
    if found.appends and (total, heads, size) != (found.heads, found.cache_heads, found.size):
        raise Unlike
    found.copies[append.outputs[0]] = (False, False)
    found.appends.append(append)
    found.heads, found.cache_heads, found.size = total, heads, size


def _width(found: Attention) -> int:
    """All the heads together, as the projection that follows takes them."""
    node, graph = found.last, found.graph
    while readers := [n for n in graph.consumers.get(node.outputs[0], ()) if n.op != "Shape"]:
        if width := readers[0].attributes.get("K") or forced_sizes(graph, node.outputs[0])[1].get(
            -1
        ):
            return int(width)
        if (node := readers[0]).op == "MatMulInteger" and node.inputs[1] in graph.constants:
            return graph.constants[node.inputs[1]][1][0]
        if node.op not in ("Transpose", "Reshape", "Cast", "DynamicQuantizeLinear"):
            break
    raise Unlike


def _check(found: Attention) -> None:
    """Nothing else may need what is replaced, except for a shape that can be worked out."""
    inside = set(found.nodes)
    for name in (name for node in inside - {found.last} for name in node.outputs):
        for reader in set(found.graph.consumers.get(name, ())) - inside:
            if reader.op != "Shape" or name not in found.copies:
                raise Unlike
    if found.size % HEAD_MULTIPLE or not found.heads or found.heads % found.cache_heads:
        raise Unlike


def rotation(graph: Graph, name: str) -> tuple[list[Node], str, str, str] | None:
    """For x * cos + rotate_half(x) * sin: its nodes, x, cos and sin."""

    def made(name: str, op: str) -> Node | None:
        return node if (node := graph.producer.get(name)) and node.op == op else None

    def is_table(name: str, op: str) -> bool:
        """Both halves of a head must have the same angles, and all heads too."""
        angles = (node.inputs[0] for node in cone(graph, name) if node.op == op)
        joins = [made(graph.origin(each, "Cast"), "Concat") for each in angles]
        halves = all(each and each.inputs == each.inputs[:1] * 2 for each in joins)
        return bool(made(name, "Unsqueeze") and joins) and halves

    add = made(name, "Add")
    straight, turned = (made(each, "Mul") for each in add.inputs) if add else (None, None)
    joined = made(turned.inputs[0], "Concat") if turned else None
    if not (add and straight and turned and joined and len(joined.inputs) == 2):
        return None
    negated, lower = made(joined.inputs[0], "Neg"), made(joined.inputs[1], "Slice")
    upper = made(negated.inputs[0], "Slice") if negated else None
    (x, cos), sin = straight.inputs, turned.inputs[1]
    if not (negated and lower and upper and lower.inputs[0] == upper.inputs[0] == x):
        return None
    starts, steps = (graph.small_values.get([*lower.inputs, *[""] * 4][at]) for at in (1, 4))
    if starts != 0 or steps not in (None, 1) or not (is_table(cos, "Cos") and is_table(sin, "Sin")):
        return None
    return [add, straight, turned, joined, negated, lower, upper], x, cos, sin
