"""Reads the weights of convolutions and MatMuls in one common layout."""

import math
from typing import Any

import numpy as np

from onnxprof.graph.graph import Graph, Node
from onnxprof.passes.editor import Editor
from onnxprof.passes.quantization.calibration import Key

# Smaller layers gain nothing.
MIN_WEIGHTS = 1024


def weight_shape(graph: Graph, node: Node) -> list[int]:
    return graph.constants[graph.origin(node.inputs[1], "Transpose")][1]


def has_float_weights(graph: Graph, node: Node, rank: int | None = 2) -> bool:
    """Return whether a layer multiplies a computed input by constant fp32 weights.

    Unless `rank` is None, the weights must have that rank and at least `MIN_WEIGHTS` values.
    """
    kind, shape = graph.constants.get(graph.origin(node.inputs[1], "Transpose"), ("", []))
    if kind != "float" or rank not in (None, len(shape)) or node.attributes.get("transA"):
        return False
    return node.inputs[0] not in graph.static and (not rank or math.prod(shape) >= MIN_WEIGHTS)


def grouped(editor: Editor, node: Node) -> Any:
    """Return weights with the axes group, output channel, input channel and kernel position."""
    weight = editor.value(node.inputs[1])
    if node.op == "Conv":
        groups = node.attributes.get("group", 1)
        return weight.reshape(groups, len(weight) // groups, weight.shape[1], -1)
    if (alpha := node.attributes.get("alpha", 1)) != 1:
        weight = weight * np.float32(alpha)
    return (weight if node.attributes.get("transB") else weight.T)[None, :, :, None]


def paired_steps(weights: Any) -> Any:
    """Return each output channel's smallest weight scale that cannot overflow the int8 kernel.

    Without VNNI, x86 adds the products of two neighboring input channels in 16 bits, so the sum of
    each such pair of weights must fit in 8 bits. `weights` has the layout that `grouped` returns.
    """
    widest = abs(weights).max((2, 3))
    if weights.shape[2] % 2:
        return widest / np.float32(63)
    sums = abs(weights[:, :, ::2] + weights[:, :, 1::2]).max((2, 3))
    return np.maximum(widest, sums) / np.float32(127)


def input_key(editor: Editor, node: Node) -> Key:
    """Return the key under which a layer's input is calibrated: (tensor name, channel count).

    The count is given as 0 for a Conv, whose channels are on axis 1 and not on the last axis.
    """
    if node.op == "Conv":
        return node.inputs[0], 0
    stored = editor.graph.constants.get(node.inputs[1])
    shape = stored[1] if stored else editor.value(node.inputs[1]).shape
    return node.inputs[0], shape[bool(node.attributes.get("transB"))]


def with_bias(editor: Editor, node: Node, result: str) -> str:
    """Add a layer's bias, if it has one, to a result that has its channels last."""
    if not (bias := node.input(2)):
        return result
    if (beta := node.attributes.get("beta", 1)) != 1:
        bias = editor.add("Mul", bias, np.float32(beta))
    return editor.add("Add", result, bias)
