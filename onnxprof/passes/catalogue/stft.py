"""The runtime's STFT transforms one frame at a time, with no well-tuned kernel."""

import numpy as np

from onnxprof.errors import InputError
from onnxprof.graph.graph import Graph, Node
from onnxprof.passes.base import Match, ModelContext, Rule
from onnxprof.passes.editor import Editor

# The filters grow with the square of a frame's length. At this length they take 134 MB at most.
MAX_LENGTH = 4096


def _is_real(node: Node, context: ModelContext) -> bool:
    kind, shape = context.types.get(node.inputs[0], ("float", None))
    real = (len(shape) == 2 or shape[-1] == 1) if shape else False
    return kind == "float" and bool(real or node.attributes.get("onesided", 1))


def _length(graph: Graph, node: Node) -> int:
    """Of a frame. It is 0 where it is computed."""
    window, length = [*node.inputs, "", ""][2:4]
    if window in graph.constants:
        return graph.constants[window][1][0]
    maker = graph.producer.get(window)
    size = maker.inputs[0] if maker and maker.op.endswith("Window") else length
    return int(np.ravel(graph.small_values.get(size, 0))[0])


def check(context: ModelContext) -> Match:
    nodes = [n for n in context.nodes("STFT") if context.graph.dynamic_inputs(n) == [n.inputs[0]]]
    return Match(
        [
            node
            for node in nodes
            if _is_real(node, context) and _length(context.graph, node) <= MAX_LENGTH
        ]
    )


def fix(editor: Editor, nodes: list[Node]) -> None:
    for node in nodes:
        step, given = editor.value(node.inputs[1]), node.inputs[2]
        window = editor.value(given) if given else np.ones(editor.value(node.inputs[3]).item())
        if (size := len(window)) > MAX_LENGTH:
            raise InputError(f"the frames of {node.name} are longer than {MAX_LENGTH:,}")
        bins = size // 2 + 1 if node.attributes.get("onesided", 1) else size
        angles = -2 * np.pi / size * (np.outer(np.arange(bins), np.arange(size)) % size)
        filters = (np.stack([np.cos(angles), np.sin(angles)], 1) * window).reshape(-1, 1, size)
        # The signal may lack its last axis of size 1. A -1 would fail on an empty batch.
        signal = editor.add_in_opset("Unsqueeze", editor.add("Flatten", node.inputs[0]), axes=[1])
        spectrum = editor.add("Conv", signal, filters.astype(np.float32), strides=[step.item()])
        frames = editor.add("Transpose", spectrum, perm=[0, 2, 1])
        editor.replace(node, editor.add("Reshape", frames, [0, 0, bins, 2]), "Conv")


RULES = [
    Rule(
        "stft",
        check,
        "STFT transforms one frame at a time in {layers}, which is slowest at a length that is no "
        "power of two",
        "A strided Conv computes the same spectrum.",
        fix=fix,
    )
]
