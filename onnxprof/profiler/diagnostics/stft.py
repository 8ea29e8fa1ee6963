"""The runtime's STFT transforms one frame at a time, with no well-tuned kernel."""

import numpy as np

from onnxprof.graph.graph import Graph, Node
from onnxprof.profiler.diagnostic import GraphDiagnostic
from onnxprof.profiler.model_context import Match, ModelContext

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


def find(context: ModelContext) -> Match:
    nodes = [n for n in context.nodes("STFT") if context.graph.dynamic_inputs(n) == [n.inputs[0]]]
    return Match(
        [
            node
            for node in nodes
            if _is_real(node, context) and _length(context.graph, node) <= MAX_LENGTH
        ]
    )


DIAGNOSTICS = [
    GraphDiagnostic(
        "stft",
        find,
        "STFT transforms one frame at a time in {layers}, which is slowest at a length that is no "
        "power of two",
        "A strided Conv computes the same spectrum.",
        fix="stft",
    )
]
