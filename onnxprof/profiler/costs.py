"""Counts a layer's multiply-adds and FLOPs from its shapes.

A multiply-add is two FLOPs. Any other arithmetic on one element, `exp` included, is one. The cost
of an operator that is not listed here is unknown.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from math import prod
from typing import Any

from onnxprof.graph.graph import LOOPS, Node, Tensor
from onnxprof.graph.op_types import COPIES, ELEMENTWISE, MOVES, REORDERS, VIEWS, family, is_heavy

# Views and control flow move no data, and launch nothing on a device.
NO_WORK = VIEWS | LOOPS | {"If"}


@dataclass(frozen=True)
class Cost:
    macs: int | None = None
    flops: int | None = None


@dataclass(frozen=True)
class _ShapedNode:
    """A node with the shapes of its tensors. Asking for an unknown shape raises KeyError."""

    node: Node
    shapes: Mapping[str, Tensor]

    def has(self, index: int) -> bool:
        return bool(self.node.input(index))

    def input(self, index: int = 0) -> list[int]:
        return self.shapes[self.node.inputs[index]][1]

    def output(self) -> list[int]:
        return self.shapes[self.node.outputs[0]][1]

    def attribute(self, name: str, default: Any = None) -> Any:
        return self.node.attributes.get(name, default)

    def cost(self, macs: int, bias: int | None = None) -> Cost:
        added = prod(self.output()) if bias is not None and self.has(bias) else 0
        return Cost(macs, 2 * macs + added)


def _conv(layer: _ShapedNode) -> Cost:
    positions = {"QLinearConv": (3, 8), "ConvInteger": (1, None), "DeformConv": (1, 3)}
    weight, bias = positions.get(layer.node.op, (1, 2))
    # The weight is [outputs, inputs / groups, *kernel].
    return layer.cost(prod(layer.output()) * prod(layer.input(weight)[1:]), bias)


def _conv_transpose(layer: _ShapedNode) -> Cost:
    # Each input element is spread over [outputs / groups, *kernel].
    return layer.cost(prod(layer.input()) * prod(layer.input(1)[1:]), 2)


# The input that holds the bias, for the MatMul operators that can have one.
_BIAS = {"Gemm": 2, "FusedGemm": 2, "GemmFastGelu": 2, "GemmFloat8": 2, "QGemm": 6}
_BIAS |= {"DynamicQuantizeMatMul": 4, "MatMulNBits": 5, "MatMulIntegerToFloat": 6}


def _matmul(layer: _ShapedNode) -> Cost:
    left = layer.input()
    if layer.attribute("transBatchA"):
        # The first axis is moved to stand after the batch axes, and only then is transA applied.
        left = [*left[1:-1], left[0], left[-1]]
    inner = left[-2] if layer.attribute("transA") and len(left) > 1 else left[-1]
    return layer.cost(prod(layer.output()) * inner, _BIAS.get(layer.node.op))


def _einsum(layer: _ShapedNode) -> Cost:
    """Count an Einsum whose inputs are contracted in pairs from the left, as the runtime does."""
    left, arrow, result = layer.attribute("equation").replace(" ", "").partition("->")
    sizes: dict[str, int] = {}
    operands: list[set[str]] = []
    for index, term in enumerate(left.split(",")):
        shape = layer.input(index)
        before, dots, after = term.partition("...")
        spread = [f".{i}" for i in range(len(shape) - len(before) - len(after), 0, -1) if dots]
        labels = [*before, *spread, *after]
        for label, size in zip(labels, shape, strict=True):
            sizes[label] = max(sizes.get(label, 0), size)
        operands.append(set(labels))
    kept = {label for label in sizes if label.startswith(".") or label in result}
    kept |= {label for label in sizes if not arrow and left.count(label) == 1}
    if len(operands) == 1:
        return Cost(0, 0 if kept == operands[0] else prod(layer.input()))
    macs, current = 0, operands[0]
    for index, operand in enumerate(operands[1:], 2):
        needed = kept.union(*operands[index:])
        macs += prod(sizes[label] for label in (current & operand) | (current | operand) & needed)
        current = (current | operand) & needed
    return layer.cost(macs)


def _attention(layer: _ShapedNode) -> Cost:
    """Count the work of attention's `Q @ K` and `scores @ V`. A causal mask does not reduce it."""
    query, op = layer.input(), layer.node.op
    if "num_heads" in layer.node.attributes and op in ("Attention", "QAttention"):
        # The runtime's own operator includes the projections, and keeps its cache as one tensor.
        projected = layer.input(1)[1]
        widths = layer.attribute("qkv_hidden_sizes") or [projected // 3] * 3
        past = 4 if op == "Attention" else 8
        keys = query[1] + (layer.input(past)[3] if layer.has(past) else 0)
        macs = query[0] * query[1] * (query[2] * projected + keys * (widths[0] + widths[2]))
        return layer.cost(macs)
    past = {"Attention": 4, "MultiHeadAttention": 6, "GroupQueryAttention": 3}[op]
    key = layer.input(1) if layer.has(1) else query
    keys = key[2 if len(key) == 4 else 1] + (layer.input(past)[2] if layer.has(past) else 0)
    queried = prod(query) if layer.has(1) else prod(layer.output())
    return layer.cost(keys * (queried + prod(layer.output())))


def _recurrent(layer: _ShapedNode) -> Cost:
    steps = prod(layer.input()[:2])
    weights, recurrence = layer.input(1), layer.input(2)
    gates = weights[0] * (weights[2] if layer.node.op == "DynamicQuantizeLSTM" else weights[1])
    macs = steps * (prod(weights) + prod(recurrence))
    # Each gate adds a bias and applies an activation.
    return Cost(macs, 2 * macs + 2 * steps * gates)


def _pool(layer: _ShapedNode) -> Cost:
    return Cost(0, prod(layer.output()) * prod(layer.attribute("kernel_shape")))


def _resize(layer: _ShapedNode) -> Cost:
    mode = layer.attribute("mode", "nearest")
    taps = {"nearest": 0, "linear": 2, "bilinear": 2, "cubic": 4}[mode]
    axes = sum(a != b for a, b in zip(layer.input(), layer.output(), strict=True))
    return Cost(0, 2 * taps**axes * prod(layer.output()) if axes else 0)


def _elementwise(layer: _ShapedNode) -> Cost:
    operations = len(layer.node.inputs) - 1 if layer.node.op in ("Sum", "Min", "Max") else 1
    return Cost(0, operations * prod(layer.output()))


def _per_input(flops: int) -> Callable[[_ShapedNode], Cost]:
    return lambda layer: Cost(0, flops * prod(layer.input()))


_NO_ARITHMETIC = MOVES | VIEWS | COPIES | REORDERS | LOOPS | {"Cast", "CastLike", "If"}
_REDUCTIONS = (
    "ReduceSum ReduceMean ReduceMax ReduceMin ReduceProd ReduceL1 ReduceLogSum ArgMax ArgMin "
    "CumSum GlobalAveragePool GlobalMaxPool"
)
_COSTS: dict[str, Callable[[_ShapedNode], Cost]] = {
    **dict.fromkeys(_NO_ARITHMETIC, lambda _: Cost(0, 0)),
    **dict.fromkeys(ELEMENTWISE, _elementwise),
    **dict.fromkeys(_REDUCTIONS.split(), _per_input(1)),
    **dict.fromkeys(["ReduceL2", "ReduceSumSquare", "ReduceLogSumExp"], _per_input(2)),
    # A scale and a shift.
    **dict.fromkeys(["BatchNormalization", "QuantizeLinear", "DequantizeLinear"], _per_input(2)),
    # The same, after finding the least and the greatest value.
    "DynamicQuantizeLinear": _per_input(4),
    # Maximum, subtract, exponentiate, sum, divide.
    **dict.fromkeys(["Softmax", "LogSoftmax"], _per_input(5)),
    # Mean, subtract, square, sum, divide, scale, shift.
    **dict.fromkeys(
        ["LayerNormalization", "InstanceNormalization", "GroupNormalization"], _per_input(7)
    ),
    # Square, sum, divide, scale.
    **dict.fromkeys(["RMSNormalization", "SimplifiedLayerNormalization"], _per_input(4)),
    "LpNormalization": _per_input(3),
    "LRN": lambda layer: Cost(0, (layer.attribute("size") + 4) * prod(layer.input())),
    **dict.fromkeys(["MaxPool", "AveragePool", "LpPool"], _pool),
    **dict.fromkeys(["LSTM", "GRU", "RNN"], _recurrent),
    "Resize": _resize,
    "Conv": _conv,
    "ConvTranspose": _conv_transpose,
    "MatMul": _matmul,
    "Einsum": _einsum,
    "Attention": _attention,
}


def has_cost(op: str) -> bool:
    return family(op) in _COSTS


def layer_cost(node: Node, shapes: Mapping[str, Tensor]) -> Cost:
    if not has_cost(node.op):
        return Cost()
    try:
        return _COSTS[family(node.op)](_ShapedNode(node, shapes))
    except (KeyError, IndexError, ValueError):
        return Cost(None if is_heavy(node.op) else 0, None)


def total_cost(layers: list[Node], shapes: Mapping[str, Tensor], calls: float = 1) -> Cost:
    """Add up the layers' costs over this many calls. A total is None if any of its parts is."""

    def total(counts: list[int | None]) -> int | None:
        return None if None in counts else round(sum(filter(None, counts)) * calls)

    costs = [layer_cost(layer, shapes) for layer in layers]
    return Cost(total([cost.macs for cost in costs]), total([cost.flops for cost in costs]))
