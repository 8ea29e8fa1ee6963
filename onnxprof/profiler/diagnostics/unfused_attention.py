"""Attention that runs as separate kernels.

Finds: A Softmax between two MatMuls of activations that was not fused. Reported when the affected
time is at least 33% of a call.
Why it is slow: A score for every pair of positions is written to memory and read again.
Example: A transformer encoder with hand-written attention, on 2,048 tokens.
"""

from onnxprof.graph.graph import Graph, Node
from onnxprof.profiler.diagnostic import GraphDiagnostic
from onnxprof.profiler.diagnostics import decoder_attention
from onnxprof.profiler.model_context import Match, ModelContext, neighbors

_BETWEEN = frozenset("Add Mul Div Where Cast Identity Dropout Reshape Slice".split())
# Scaling, masking and dropout put no more than this many nodes between a Softmax and a MatMul.
MAX_STEPS = 5


def _path(graph: Graph, node: Node, forwards: bool, steps: int = MAX_STEPS) -> list[Node]:
    """Return the path of nodes from `node` to a MatMul of two activations, or [] if none is near.

    The search follows consumers if `forwards` is True, and otherwise producers.
    """
    for other in neighbors(graph, node, forwards):
        if other.op == "MatMul" and len(graph.dynamic_inputs(other)) == 2:
            return [other]
        if steps and other.op in _BETWEEN and (rest := _path(graph, other, forwards, steps - 1)):
            return [other, *rest]
    return []


def find(context: ModelContext) -> Match:
    softmaxes = context.ran_as(context.nodes("Softmax"), lambda kernel: "Softmax" in kernel.op_type)
    # Those of a decoder have a pass, and so a finding of their own.
    in_decoder = set(decoder_attention.find(context).nodes)
    softmaxes = [node for node in softmaxes if node not in in_decoder]
    paths = {n: [_path(context.graph, n, way) for way in (False, True)] for n in softmaxes}
    paths = {node: both for node, both in paths.items() if all(both)}
    return Match([*paths, *(node for both in paths.values() for path in both for node in path)])


DIAGNOSTICS = [
    GraphDiagnostic(
        "unfused_attention",
        find,
        "The runtime did not fuse the attention around {layers}, so the attention scores are "
        "written to memory and read back",
        "Export with a fused operator, such as Attention from opset 23 or onnxruntime-genai's "
        "GroupQueryAttention. Then test the two files with onnxprof compare.",
        least_share=0.33,
        hidden_by="cut_padding",
    )
]
