"""A file that the runtime saved after optimising it, with weights laid out for one processor.

A processor with another block size reads them in the wrong order, and reports no error.
"""

from typing import Any

import numpy as np

from onnxprof.graph.graph import Node
from onnxprof.passes.base import Pass
from onnxprof.passes.editor import Editor
from onnxprof.profiler.diagnostics.already_optimized import (
    blocked_tensors,
    file_block,
    find,
    plain_weights,
)
from onnxprof.profiler.diagnostics.unaligned_channels import block_size
from onnxprof.profiler.model_context import Match

_PARAMETERS = {"LeakyRelu": ["alpha"], "HardSigmoid": ["alpha", "beta"], "Clip": ["min", "max"]}


def _activated(editor: Editor, node: Node, x: str) -> str:
    if not (op := node.attributes.get("activation")):
        return x
    values = node.attributes.get("activation_params", [])
    if op == "Clip" and editor.opset >= 11:
        return str(editor.add(op, x, *map(np.float32, values)))
    if op == "HardSwish":
        return str(editor.add("Mul", x, editor.add("HardSigmoid", x, alpha=1 / 6, beta=0.5)))
    return str(editor.add(op, x, **dict(zip(_PARAMETERS.get(op, []), values, strict=False))))


def _convolution(editor: Editor, node: Node, weight: Any) -> str:
    x, _, bias, summand = [*node.inputs, "", ""][:4]
    inputs = [x, weight, *[bias] * bool(bias)]
    result = editor.add_like(node, *inputs, op="Conv", activation=None, activation_params=None)
    return _activated(editor, node, editor.add("Add", result, summand) if summand else result)


def _unblocked(editor: Editor, node: Node, block: int) -> str:
    x, last = node.inputs[0], node.attributes.get("channels_last")
    if node.op == "ReorderOutput":
        x = editor.add_in_opset(
            "Slice", x, starts=[0], ends=[node.attributes["channels"]], axes=[1]
        )
        return editor.add("Transpose", x, perm=[0, 2, 3, 1]) if last else x
    if node.op == "ReorderInput":
        shape = editor.context.types.get(x, ("", None))[1]
        x = editor.add("Transpose", x, perm=[0, 3, 1, 2]) if last else x
        if shape and (channels := shape[-1 if last else 1]) > 0:
            return editor.add_in_opset("Pad", x, pads=[0, 0, 0, 0, 0, -channels % block, 0, 0])
        channels = editor.add("Gather", editor.add("Shape", x), [1])
        more = editor.add("Mod", editor.add("Neg", channels), [block])
        return str(editor.add("Pad", x, editor.add("Concat", [0] * 5, more, [0, 0], axis=0)))
    if node.op == "Upsample":
        scales = np.array(node.attributes["scales"], np.float32)
        if editor.opset < 11:
            plain = {"mode": node.attributes.get("mode", "nearest")}
            if editor.opset < 9:
                return str(editor.add("Upsample", x, scales=scales.tolist(), **plain))
            return str(
                editor.add("Resize" if editor.opset == 10 else "Upsample", x, scales, **plain)
            )
        way = node.attributes.get("coordinate_transformation_mode", "asymmetric")
        mode = {"mode": node.attributes.get("mode", "nearest"), "nearest_mode": "floor"}
        return str(
            editor.add("Resize", x, scales[:0], scales, coordinate_transformation_mode=way, **mode)
        )
    return str(editor.add_like(node, x, op=node.op))


def apply(editor: Editor, nodes: list[Node]) -> None:
    blocked = blocked_tensors(editor.graph, {node.name for node in nodes})
    convs = [node for node in nodes if node.op == "Conv"]
    filters = {node: (editor.value(node.inputs[1]), node.inputs[0] in blocked) for node in convs}
    block = file_block(list(filters.values()), block_size(editor.context.instruction_sets))
    for node in nodes:
        if node in filters:
            weight, both = filters[node]
            editor.replace(
                node, _convolution(editor, node, plain_weights(weight, block, both)), "Conv"
            )
        else:
            editor.replace(node, _unblocked(editor, node, block), node.op)


def unfuse(editor: Editor, nodes: list[Node]) -> None:
    for node in nodes:
        editor.replace(node, _convolution(editor, node, node.inputs[1]), "Conv")


PASSES = [
    Pass("already_optimised", find, apply, all_or_none=True),
    Pass(
        "fused_convolutions", lambda context: Match(context.nodes("FusedConv")), unfuse, gain=0.15
    ),
]
