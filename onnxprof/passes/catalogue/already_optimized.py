"""A file that the runtime saved after optimising it, with weights laid out for one processor.

A processor with another block size reads them in the wrong order, and reports no error.
"""

from typing import Any

import numpy as np
from onnx import numpy_helper

from onnxprof.graph.file import graphs, tensors
from onnxprof.graph.graph import Graph, Node
from onnxprof.graph.model import load_whole
from onnxprof.passes.base import Match, ModelContext, Rule
from onnxprof.passes.catalogue.unaligned_channels import block_size
from onnxprof.passes.editor import Editor

BLOCKED = "com.microsoft.nchwc"
BLOCKS = (8, 16)
# Another block size is only believed if it makes the filters' lengths this much more varied.
CLEARER = 1.1
_PARAMETERS = {"LeakyRelu": ["alpha"], "HardSigmoid": ["alpha", "beta"], "Clip": ["min", "max"]}


def _blocked_tensors(graph: Graph, names: set[str]) -> set[str]:
    blocked: set[str] = set()
    for node in graph.nodes:
        inside = node.name in names or blocked.intersection(node.inputs)
        if inside and node.op not in ("ReorderOutput", "Shape"):
            blocked.update(node.outputs)
    return blocked


def _plain(weight: Any, block: int, both: bool) -> Any:
    """From blocks of outputs, and with `both` of inputs too, back to ONNX's own order."""
    outputs, inputs, *size = weight.shape
    inner = block if both and inputs > 1 else 1
    blocks = weight.reshape(outputs // block, inputs // inner, *size, inner, block)
    return blocks.transpose(0, 5, 1, 4, 2, 3).reshape(weight.shape)


def file_block(filters: list[tuple[Any, bool]], native_block: int) -> int:
    """The file does not say. Trained filters differ in length, and a wrong order evens that out."""

    def evidence(block: int) -> tuple[int, float]:
        if any(
            len(w) % block or (both and w.shape[1] > 1 and w.shape[1] % block)
            for w, both in filters
        ):
            return -1, 0
        squares = [(_plain(w, block, both) ** 2).sum(axis=(1, 2, 3)) for w, both in filters]
        # Only the right order keeps the filters of zeros that fill the last block apart.
        padding = sum(int(np.argmax(each[::-1] > 0)) for each in squares)
        # Random filters of n weights vary by 2/n, and that is no evidence.
        spreads = [np.log(s[s > 0]).var() if s.any() else 0 for s in squares]
        variety = sum(max(v, 8 / w[0].size) for v, (w, _) in zip(spreads, filters, strict=True))
        return padding, variety * (CLEARER if block == native_block else 1)

    return max(BLOCKS, key=evidence)


def check(context: ModelContext) -> Match:
    protos = (node for scope in graphs(context.model.outline.graph) for node in scope.node)
    keys = {node.name for node in protos if node.domain == BLOCKED}
    nodes = [node for node in context.graph.nodes if node.key in keys]
    if not nodes:
        return Match([])
    blocked = _blocked_tensors(context.graph, {node.name for node in nodes})
    stored = {tensor.name: tensor for tensor in tensors(load_whole(context.model))}
    convs = [node for node in nodes if node.op == "Conv"]
    filters = [(numpy_helper.to_array(stored[n.inputs[1]]), n.inputs[0] in blocked) for n in convs]
    native_block = block_size(context.machine.instruction_sets)
    detail = "A processor with another vector width computes wrong outputs from it"
    if (block := file_block(filters, native_block)) != native_block:
        detail = (
            f"Its weights look laid out in blocks of {block} channels, and this processor reads "
            f"blocks of {native_block}, so its outputs here are probably wrong"
        )
    return Match(convs + [node for node in nodes if node.op != "Conv"], detail)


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


def fix(editor: Editor, nodes: list[Node]) -> None:
    blocked = _blocked_tensors(editor.graph, {node.name for node in nodes})
    convs = [node for node in nodes if node.op == "Conv"]
    filters = {node: (editor.value(node.inputs[1]), node.inputs[0] in blocked) for node in convs}
    block = file_block(list(filters.values()), block_size(editor.context.instruction_sets))
    for node in nodes:
        if node in filters:
            weight, both = filters[node]
            editor.replace(node, _convolution(editor, node, _plain(weight, block, both)), "Conv")
        else:
            editor.replace(node, _unblocked(editor, node, block), node.op)


def unfuse(editor: Editor, nodes: list[Node]) -> None:
    for node in nodes:
        editor.replace(node, _convolution(editor, node, node.inputs[1]), "Conv")


RULES = [
    Rule(
        "already_optimised",
        check,
        "The file was already optimised for one machine, in {layers}. {detail}. Nor can it be "
        "quantised, or run on another provider",
        "Start from the original file, or turn the layers back into standard ones.",
        fix=fix,
        all_or_none=True,
        least_share=0,
    ),
    # A lower level of optimisation leaves these, which the quantiser passes over.
    Rule(
        "fused_convolutions",
        lambda context: Match(context.nodes("FusedConv")),
        fix=unfuse,
    ),
]
