"""An STFT layer, which a convolution computes faster.

Finds: STFT of a real signal, with a constant window of up to 4,096 samples. Reported when the
affected time is at least 5% of a call.
Why it is slow: It transforms one frame at a time, and is slowest at a length that is no power of
two.
Example: Whisper's log-mel front end, with frames of 400 samples.
"""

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


def _frame_length(graph: Graph, node: Node) -> int:
    """Return the length of an STFT's frames, or 0 if the model computes it."""
    window, length = node.input(2), node.input(3)
    if window in graph.constants:
        return graph.constants[window][1][0]
    producer = graph.producer.get(window)
    size = producer.inputs[0] if producer and producer.op.endswith("Window") else length
    return int(np.ravel(graph.small_values.get(size, 0))[0])


def find(context: ModelContext) -> Match:
    graph = context.graph
    nodes = [n for n in context.nodes("STFT") if graph.dynamic_inputs(n) == [n.inputs[0]]]
    real = [node for node in nodes if _is_real(node, context)]
    return Match([node for node in real if _frame_length(graph, node) <= MAX_LENGTH])


DIAGNOSTICS = [
    GraphDiagnostic(
        "stft",
        find,
        "STFT transforms one frame at a time in {layers}, which is slowest at a length that is not "
        "a power of two",
        "Replace it with a strided Conv, which computes the same spectrum.",
        fix="stft",
    )
]
