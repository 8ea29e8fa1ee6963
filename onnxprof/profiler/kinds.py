"""Sorts layers into kinds that say more than an operator type, such as `depthwise conv`."""

from collections.abc import Mapping, Sequence
from functools import cache

from onnxprof.graph import op_types
from onnxprof.graph.graph import LOOPS, Graph, Node, Tensor
from onnxprof.graph.op_types import ELEMENTWISE, REDUCTIONS, VIEWS, family, is_heavy
from onnxprof.profiler.model_context import neighbors

NORMALIZATION, CONTROL_FLOW, OTHER = "normalisation", "control flow", "other"

_OPERATORS = {
    "elementwise": ELEMENTWISE,
    "activation": op_types.ACTIVATIONS | {"Erf", "BiasSplitGelu"},
    "reduction": REDUCTIONS | {"ArgMax", "ArgMin", "CumSum"},
    "data movement": op_types.MOVES | VIEWS | op_types.COPIES | op_types.REORDERS,
    "type conversion": op_types.TYPE_CHANGES | {"CastLike"},
    "softmax": {"Softmax", "LogSoftmax", "BiasSoftmax"},
    NORMALIZATION: {"LRN", "GroupNorm", "SkipGroupNorm"},
    "resampling": {"Resize", "GridSample", "RoiAlign"},
    "conv": {"Conv"},
    "transposed conv": {"ConvTranspose"},
    "MatMul": {"MatMul", "Einsum"},
    "fused attention": {"Attention"},
    "recurrent": {"LSTM", "GRU", "RNN"},
    CONTROL_FLOW: LOOPS | {"If"},
}
_KINDS = {op: kind for kind, ops in _OPERATORS.items() for op in ops}

# What scales, masks or reshapes the scores between an attention's Softmax and its MatMuls.
_AROUND_SOFTMAX = VIEWS | {"Add", "Sub", "Mul", "Div", "Where", "Cast", "Slice", "IsNaN", "Tanh"}
_MAX_STEPS = 8
# What turns a mean or a sum into a divisor, and what is applied to a tensor before it is summed.
_ON_STATISTICS = VIEWS | set("Add Sub Mul Div Pow Sqrt Reciprocal Max Clip Cast Expand".split())
_BEFORE_REDUCING = frozenset({"Mul", "Pow", "Abs", "Cast"})


@cache
def kind_of_operator(op: str) -> str:
    """Return the kind as far as the operator type alone tells it."""
    if op.endswith("Normalization"):
        return NORMALIZATION
    return "pooling" if op.endswith("Pool") else _KINDS.get(family(op), OTHER)


def _second_operand(node: Node) -> str:
    """Return a convolution's weight, or a MatMul's right side. A scale and zero point may lead."""
    return node.input(3 if node.op in ("QLinearConv", "QLinearMatMul", "QGemm") else 1)


class Kinds:
    """Gives the kind of each kernel of one model, from the layers that the kernel computes."""

    def __init__(self, graph: Graph, shapes: Mapping[str, Tensor]) -> None:
        self._graph, self._shapes = graph, shapes
        reductions = (node for node in graph.nodes if node.op in REDUCTIONS)
        self._normalizing = {node for x in reductions for node in _normalization(graph, x)}

    def of(self, op: str, layers: Sequence[Node]) -> str:
        """Return the kind of a kernel of type `op`. The main one of its `layers` is the first."""
        kind = kind_of_operator(op)
        if not layers or op == "Partition" or family(op) == "Attention":
            return kind
        main = next((layer for layer in layers if is_heavy(layer.op)), layers[0])
        # A fusion such as SiLU is known by its kernel. A BatchNormalization can run as a Conv.
        if len(layers) > 1 and not (is_heavy(op) or is_heavy(main.op)) and kind != OTHER:
            return kind
        if family(main.op) == "Conv":
            return self._of_conv(main)
        if family(main.op) in ("MatMul", "Einsum"):
            return self._of_matmul(main)
        return NORMALIZATION if main in self._normalizing else kind_of_operator(main.op)

    def _of_conv(self, conv: Node) -> str:
        graph, name = self._graph, _second_operand(conv)
        stored = graph.constants.get(graph.origin(name, "DequantizeLinear", "Cast"))
        if not (weight := stored or self._shapes.get(name)):
            return "conv"
        channels, window = weight[1][1:2], weight[1][2:]
        if conv.attributes.get("group", 1) > 1:
            return "depthwise conv" if channels == [1] else "grouped conv"
        return "pointwise conv" if set(window) == {1} else "dense conv"

    def _of_matmul(self, matmul: Node) -> str:
        if not self._graph.static.isdisjoint([matmul.input(0), _second_operand(matmul)]):
            return "weight MatMul"
        is_attention = any(_meets_softmax(self._graph, matmul, way) for way in (True, False))
        return "attention MatMul" if is_attention else "MatMul"


def _meets_softmax(graph: Graph, node: Node, forwards: bool) -> bool:
    nodes = {node}
    for _ in range(_MAX_STEPS):
        nodes = {other for node in nodes for other in neighbors(graph, node, forwards)}
        if any(family(node.op) == "Softmax" for node in nodes):
            return True
        nodes = {node for node in nodes if node.op in _AROUND_SOFTMAX | op_types.QUANTIZING}
    return False


def _normalization(graph: Graph, reduction: Node) -> list[Node]:
    """Return the layers of a normalization that is written out around a reduction, or [].

    That is a reduction whose result is subtracted from the reduced tensor, or divides it.
    """
    layers, reduced = [reduction], {name := reduction.inputs[0]}
    while (producer := graph.producer.get(name)) and producer.op in _BEFORE_REDUCING:
        if len(inputs := set(graph.dynamic_inputs(producer))) != 1:
            break
        layers.append(producer)
        reduced.add(name := inputs.pop())
    paths = [[reduction]]
    for _ in range(_MAX_STEPS):
        readers = (
            (path, x) for path in paths for x in graph.consumers.get(path[-1].outputs[0], ())
        )
        paths = list({x: [*path, x] for path, x in readers if x.op in _ON_STATISTICS}.values())
        for path in paths:
            divides = not {node.op for node in path}.isdisjoint(("Div", "Reciprocal", "Pow"))
            is_applied = path[-1].op in ("Sub", "Div") or (path[-1].op == "Mul" and divides)
            if is_applied and reduced.intersection(path[-1].inputs):
                return [*layers, *path, *_scale_and_shift(graph, path[-1])]
    return []


def _scale_and_shift(graph: Graph, node: Node) -> list[Node]:
    """Return the layers after `node` that only multiply by constants and add constants."""
    layers = []
    while len(readers := graph.consumers.get(node.outputs[0], [])) == 1:
        node = readers[0]
        is_affine = node.op in ("Mul", "Add") and len(graph.dynamic_inputs(node)) == 1
        if not is_affine and node.op not in ("Reshape", "Cast"):
            break
        layers += [node] * is_affine
    return layers
