"""Compute a layer with plainer operators, or in another type.

Finds: Powers, norms, rankings, some activations, and layers in integers or in 64-bit floats.
Why it is slow: Their kernels are often less well tuned than those of plain float arithmetic.
Example: Pow(x, 3) -> Mul, Mul.
"""

from typing import Any

import numpy as np

from onnxprof.graph.graph import Graph, Node
from onnxprof.graph.op_types import ELEMENTWISE, REDUCTIONS, SOFTMAX_OPSET
from onnxprof.passes.base import require
from onnxprof.passes.layer_rewrites.layer import Layer, layer_rewrite, passes_in
from onnxprof.profiler.model_context import made_by

HIGHEST_POWER = 16
# From here on, Mish returns its input.
SATURATED = 20
# The runtime approximates a Sigmoid to within this, so nearer values can change places.
SIGMOID_ERROR = 5e-7
_COMPARING = frozenset("Equal Less Greater LessOrEqual GreaterOrEqual IsNaN IsInf".split())
_ROUNDING = (ELEMENTWISE - _COMPARING - {"Where", "Mod"}) | REDUCTIONS
_ROUNDING |= {"MatMul", "Gemm", "Einsum", "Softmax"}


def _power(layer: Layer, x: str, exponent: float) -> str:
    """Compute a power whose exponent is a multiple of 1/4 with Mul, Sqrt and Reciprocal."""
    require(exponent and abs(exponent) <= HIGHEST_POWER and not 4 * exponent % 1)
    if exponent < 0:
        return layer("Reciprocal", _power(layer, x, -exponent))
    if exponent % 1:
        return _power(layer, layer("Sqrt", x), 2 * exponent)
    if exponent == 1:
        return x
    half = _power(layer, x, exponent // 2)
    square = layer("Mul", half, half)
    return str(layer("Mul", square, x) if exponent % 2 else square)


@layer_rewrite("Pow", "with Mul and Sqrt", lambda g, n: g.is_fixed(n.inputs[1]))
def power_as_products(layer: Layer) -> str:
    """Write a small constant power as multiplications. Pow(x, 1.5) -> Sqrt, Mul, Mul."""
    exponent = layer.weight(1)
    require(layer.dtype.kind == "f" and exponent.size == 1 and exponent.ndim <= layer.rank)
    return _power(layer, layer.x, float(exponent.item()))


def _plain_sum(layer: Layer, op: str, axes: list[int], keep: int) -> str:
    x = layer("Abs", layer.x) if op == "ReduceL1" else layer("Mul", layer.x, layer.x)
    total = layer.reduce("ReduceSum", x, axes, keep)
    return layer("Sqrt", total) if op == "ReduceL2" else total


@layer_rewrite(
    "ReduceL1 ReduceL2 ReduceSumSquare ReduceLogSumExp LpNormalization Softplus Mish LRN "
    "BatchNormalization",
    "in plain arithmetic",
    lambda _, node: len(node.outputs) == 1,
)
def plain_arithmetic(layer: Layer) -> Any:
    """Write norms, Softplus, Mish, LRN and a lone BatchNormalization with plain operators.

    ReduceL2 -> Mul, ReduceSum, Sqrt.
    """
    op, x, number = layer.op, layer.x, layer.number
    require(layer.dtype == np.float32)
    if op == "ReduceLogSumExp":
        # The largest is kept finite, so that a row of -inf or one with inf comes out right.
        largest = np.finfo(np.float32).max
        top = layer.reduce("ReduceMax", x, layer.axes, 1)
        top = layer("Clip", top, number(-largest), number(largest))
        total = layer.reduce("ReduceSum", layer("Exp", layer("Sub", x, top)), layer.axes, 1)
        y = layer("Add", layer("Log", total), top)
        return y if layer["keepdims", 1] else layer.squeeze(y, *layer.axes)
    if op in REDUCTIONS:
        return _plain_sum(layer, op, layer.axes, layer["keepdims", 1])
    if op == "LpNormalization":
        norm = _plain_sum(layer, f"ReduceL{layer['p', 2]}", [layer["axis", -1]], 1)
        return layer("Div", x, layer("Max", norm, number(np.finfo(np.float32).tiny)))
    if op == "Softplus":
        small = layer("Exp", layer("Neg", layer("Abs", x)))
        near_one = layer("Add", small, number(1))
        # What that sum has rounded away is all of the result far below 0, so it is added back.
        lost = layer("Sub", small, layer("Sub", near_one, number(1)))
        return layer("Add", layer("Add", layer("Log", near_one), lost), layer("Relu", x))
    if op == "Mish":
        grown = layer("Exp", layer("Clip", x, "", number(SATURATED)))
        above = layer("Mul", grown, layer("Add", grown, number(2)))
        return layer("Mul", x, layer("Div", above, layer("Add", above, number(2))))
    if op == "LRN":
        layer.only_if_not_empty()
        size = layer["size", 1]
        window = {"kernel_shape": [size, 1], "pads": [(size - 1) // 2, 0, size // 2, 0]}
        squares = layer.reshape(layer("Mul", x, x), 0, 1, layer.sizes(x, 1, 2), -1)
        means = layer("AveragePool", squares, count_include_pad=1, **window)
        means = layer("Reshape", means, layer("Shape", x))
        scaled = layer("Mul", means, number(layer["alpha", 1e-4]))
        base = layer("Add", scaled, number(layer["bias", 1]))
        return layer("Div", x, _power(layer, base, layer["beta", 0.75]))
    require(not layer["training_mode", 0] and layer.rank > 1)
    scale, shift, mean, variance = (
        layer.weight(place).reshape(-1, *[1] * (layer.rank - 2)) for place in range(1, 5)
    )
    factor = scale / np.sqrt(variance + layer["epsilon", 1e-5])
    return layer("Add", layer("Mul", layer("Sub", x, number(mean)), number(factor)), number(shift))


def _is_top_one(graph: Graph, node: Node) -> bool:
    return np.array_equal(graph.small_values.get(node.inputs[-1], ()), [1])


@layer_rewrite("TopK", "as ArgMax or ArgMin", _is_top_one)
def top_one_as_argmax(layer: Layer) -> list[str]:
    """Find the single best value without sorting. TopK with k=1 -> ArgMax, GatherElements."""
    require(layer.weight(1) is not None)
    axis = layer["axis", -1]
    indices = layer("ArgMax" if layer["largest", 1] else "ArgMin", layer.x, axis=axis)
    return [layer("GatherElements", layer.x, indices, axis=axis), indices]


_MONOTONIC = ("Sqrt", "Sigmoid", "Softmax", "LogSoftmax")


def _follows_monotonic(graph: Graph, node: Node) -> bool:
    x = node.inputs[0]
    return bool(made_by(graph, x, *_MONOTONIC)) and graph.consumers[x] == [node]


@layer_rewrite(
    "TopK ArgMax ArgMin",
    "before the monotonic function that feeds it",
    _follows_monotonic,
    _MONOTONIC,
    saves_work=True,
)
def rank_first(layer: Layer) -> Any:
    """Move a ranking ahead of a monotonic function. Sigmoid, TopK -> TopK, Sigmoid.

    The original layers still run if a Sigmoid rounds the best scores to one value, or if a Sqrt
    gets a negative number. A Softmax is skipped only for ArgMax, where near ties may then swap.
    """
    producer, op = layer.graph.producer[layer.x], layer.op
    # In 16 bits, these functions round many different values to one.
    require(layer.dtype in (np.float32, np.float64) and all(layer.original.outputs))
    if "Softmax" in producer.op:
        # Its small results can all be 0, and so lose their order. Its largest never saturates.
        require(op == "ArgMax" and layer.opset >= SOFTMAX_OPSET)
        require(not (producer.attributes.get("axis", -1) - layer["axis", 0]) % layer.rank)
    elif producer.op == "Sigmoid":
        return _rank_unless_saturated(layer, producer.inputs[0])
    else:
        # The root of a negative number is NaN, which has no place in the order.
        lowest = layer.test("ReduceMin", producer.inputs[0], keepdims=0)
        layer.only_if(layer.test("Not", layer.test("Less", lowest, layer.number(0))))
    made = layer.like_multi(producer.inputs[0])
    return [layer(producer.op, made[0]), made[1]] if op == "TopK" else made


def _rank_unless_saturated(layer: Layer, logits: str) -> Any:
    """Run TopK, ArgMax or ArgMin on a Sigmoid's input, in calls where that gives the same order.

    A Sigmoid rounds all large logits to 1, and the original layer picks the first of such ties. So
    the top k + 1 are found, and if any of their Sigmoids tie, the original layer runs.
    """
    test, op = layer.test, layer.op
    is_top_k = op == "TopK"
    require(layer["sorted", 1])
    axis = layer["axis", -1 if is_top_k else 0] % layer.rank
    largest = layer["largest", 1] if is_top_k else int(op == "ArgMax")
    wanted = test("Reshape", layer.operand(1) if is_top_k else [1], [1])
    count = test.minimum(test("Add", wanted, [1]), test("Gather", test("Shape", logits), [axis]))
    best, indices = test.add_multi("TopK", logits, count, outputs=2, axis=axis, largest=largest)
    scores = test("Sigmoid", best)
    pairs = test.slice(scores, axis, 0, -1), test.slice(scores, axis, 1)
    gaps = test("Sub", *(pairs if largest else pairs[::-1]))
    last_gap = test.slice(gaps, axis, -1)
    zero, margin = layer.number(0), layer.number(SIGMOID_ERROR)
    layer.only_if(test.all_true(test("Less", zero, gaps), test("Less", margin, last_gap)))
    scores, indices = (layer("Slice", x, [0], wanted, [axis]) for x in (scores, indices))
    if is_top_k:
        return [scores, indices]
    return indices if layer["keepdims", 1] else layer.squeeze(indices, axis)


def _in_type(layer: Layer, dtype: Any) -> list[str]:
    """Add a copy of the layer that computes in another type, between Casts."""

    def cast(x: str, original: str, to: Any) -> str:
        return layer.cast(x, to) if original and layer.seen[original].dtype == layer.dtype else x

    made = layer.like_multi(*(cast(x, x, dtype) for x in layer.original.inputs))
    pairs = zip(made, layer.original.outputs, strict=True)
    return [cast(y, name, layer.dtype) for y, name in pairs]


def _has_no_floats(graph: Graph, node: Node) -> bool:
    return all(graph.constants.get(name, ("",))[0] != "float" for name in node.inputs)


@layer_rewrite("MatMul", "in 64-bit floats, which hold its integers exactly", _has_no_floats)
def integers_as_floats(layer: Layer) -> Any:
    """Compute an integer MatMul in 64-bit floats. MatMul -> Cast, MatMul, Cast."""
    require(layer.dtype.kind in "iu")
    test, exact = layer.test, min(np.iinfo(layer.dtype).max, 2**53)
    a, b = (test("Abs", test.cast(x, np.float64)) for x in layer.original.inputs)
    most = test("Mul", test("ReduceMax", a, keepdims=0), test("ReduceSum", b, keepdims=0))
    layer.only_if(test("Less", most, np.array(exact, np.float64)))
    return _in_type(layer, np.float64)[0]


@layer_rewrite(_ROUNDING, "in 32-bit floats, not in 64-bit ones", _has_no_floats, exact=False)
def fp64_as_fp32(layer: Layer) -> Any:
    """Compute a 64-bit layer in 32 bits. Exp -> Cast, Exp, Cast.

    This rounds, so it needs `--max-error` or `--max-drop`.
    """
    require(layer.dtype == np.float64)
    return _in_type(layer, np.float32)


PASSES = passes_in(globals())
