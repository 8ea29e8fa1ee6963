"""Turn the operators that ONNX Runtime saved after optimizing back into standard ones.

Finds: `already_optimised` finds one processor's blocked layout, and `fused_convolutions` FusedConv.
Why it is slow: Neither is slow by itself, but both rule out quantization. A blocked layout also
    gives wrong outputs, without an error, on a processor with another vector width.
Example: ReorderInput, blocked Conv, ReorderOutput -> Conv. FusedConv -> Conv, Relu.
Leaves alone: A file from a processor with another block size, which is judged from the weights. Its
    repaired copy fails validation, so tune the unoptimized model instead.
"""

from typing import Any

import numpy as np

from onnxprof.graph.graph import Node
from onnxprof.graph.shapes import shape_of
from onnxprof.passes.base import Pass
from onnxprof.passes.editor import Editor
from onnxprof.profiler.diagnostics import already_optimized as diagnostic
from onnxprof.profiler.kernel_mapping.cpu_dispatch import block_size
from onnxprof.profiler.model_context import Match

_PARAMETERS = {"LeakyRelu": ["alpha"], "HardSigmoid": ["alpha", "beta"], "Clip": ["min", "max"]}


def _activated(editor: Editor, node: Node, x: str) -> str:
    """Apply to `x`, as a separate node, any activation that is fused into the Conv `node`."""
    if not (op := node.attributes.get("activation")):
        return x
    values = node.attributes.get("activation_params", [])
    if op == "Clip" and editor.opset >= 11:
        return editor.add(op, x, *map(np.float32, values))
    if op == "HardSwish":
        return editor.add("Mul", x, editor.add("HardSigmoid", x, alpha=1 / 6, beta=0.5))
    return editor.add(op, x, **dict(zip(_PARAMETERS.get(op, []), values, strict=False)))


def _convolution(editor: Editor, node: Node, weight: Any) -> str:
    x, bias, summand = node.inputs[0], node.input(2), node.input(3)
    inputs = [x, weight, *[bias] * bool(bias)]
    result = editor.add_like(node, *inputs, op="Conv", activation=None, activation_params=None)
    return _activated(editor, node, editor.add("Add", result, summand) if summand else result)


def _unblocked(editor: Editor, node: Node, block: int) -> str:
    """Add standard nodes that compute a blocked-layout (NCHWc) operator other than Conv."""
    x, last = node.inputs[0], node.attributes.get("channels_last")
    if node.op == "ReorderOutput":
        channels = node.attributes["channels"]
        x = editor.add_in_opset("Slice", x, starts=[0], ends=[channels], axes=[1])
        return editor.add("Transpose", x, perm=[0, 2, 3, 1]) if last else x
    if node.op == "ReorderInput":
        shape = shape_of(editor.context.types, x)
        x = editor.add("Transpose", x, perm=[0, 3, 1, 2]) if last else x
        if shape and (channels := shape[-1 if last else 1]) > 0:
            return editor.add_in_opset("Pad", x, pads=[0, 0, 0, 0, 0, -channels % block, 0, 0])
        channels = editor.add("Gather", editor.add("Shape", x), [1])
        more = editor.add("Mod", editor.add("Neg", channels), [block])
        return editor.add("Pad", x, editor.add("Concat", [0] * 5, more, [0, 0], axis=0))
    if node.op == "Upsample":
        scales = np.array(node.attributes["scales"], np.float32)
        mode = node.attributes.get("mode", "nearest")
        if editor.opset < 9:
            return editor.add("Upsample", x, scales=scales.tolist(), mode=mode)
        if editor.opset < 11:
            return editor.add("Resize" if editor.opset == 10 else "Upsample", x, scales, mode=mode)
        way = node.attributes.get("coordinate_transformation_mode", "asymmetric")
        how = {"mode": mode, "nearest_mode": "floor", "coordinate_transformation_mode": way}
        return editor.add("Resize", x, scales[:0], scales, **how)
    return editor.add_like(node, x, op=node.op)


def apply(editor: Editor, nodes: list[Node]) -> None:
    filters = diagnostic.blocked_filters(editor.graph, nodes, editor.value)
    own_block = block_size(editor.context.instruction_sets)
    block = diagnostic.file_block(list(filters.values()), own_block)
    for node in nodes:
        if node in filters:
            weight, both = filters[node]
            weight = diagnostic.plain_weights(weight, block, both)
            editor.replace(node, _convolution(editor, node, weight), "Conv")
        else:
            editor.replace(node, _unblocked(editor, node, block), node.op)


def unfuse(editor: Editor, nodes: list[Node]) -> None:
    for node in nodes:
        editor.replace(node, _convolution(editor, node, node.inputs[1]), "Conv")


PASSES = [
    Pass(
        "already_optimised",
        diagnostic.find,
        apply,
        all_or_none=True,
        summary="Replace the operators of one processor's blocked layout with standard ones.",
    ),
    Pass(
        "fused_convolutions",
        lambda model: Match(model.nodes("FusedConv")),
        unfuse,
        gain=0.15,
        summary="Split each FusedConv into a Conv and its activation.",
    ),
]
