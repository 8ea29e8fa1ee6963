"""Attention that runs as separate kernels, which write out a score for every pair of positions."""

from onnxprof.graph.graph import Graph, Node
from onnxprof.profiler.diagnostic import GraphDiagnostic
from onnxprof.profiler.diagnostics import decoder_attention
from onnxprof.profiler.model_context import Match, ModelContext

_BETWEEN = frozenset("Add Mul Div Where Cast Identity Dropout Reshape Slice".split())
MOST_STEPS = 5


def _path(graph: Graph, node: Node, forwards: bool, steps: int = MOST_STEPS) -> list[Node]:
    """The nodes from this one to the nearest product of two activations. Empty if there is none."""
    if forwards:
        neighbours = graph.consumers.get(node.outputs[0], [])
    else:
        neighbours = list(filter(None, map(graph.producer.get, graph.dynamic_inputs(node))))
    for each in neighbours:
        if each.op == "MatMul" and len(graph.dynamic_inputs(each)) == 2:
            return [each]
        if steps and each.op in _BETWEEN and (rest := _path(graph, each, forwards, steps - 1)):
            return [each, *rest]
    return []


def find(context: ModelContext) -> Match:
    softmaxes = context.ran_as(context.nodes("Softmax"), lambda kernel: "Softmax" in kernel.op_type)
    # Those of a decoder have a fix, and so a finding of their own.
    curable = set(decoder_attention.find(context).nodes)
    softmaxes = [node for node in softmaxes if node not in curable]
    paths = {n: [_path(context.graph, n, way) for way in (False, True)] for n in softmaxes}
    paths = {node: both for node, both in paths.items() if all(both)}
    return Match([*paths, *(node for both in paths.values() for path in both for node in path)])


DIAGNOSTICS = [
    GraphDiagnostic(
        "unfused_attention",
        find,
        "Attention did not fuse around {layers}, so its scores go through memory",
        "Export with a fused operator, such as Attention from opset 23 or onnxruntime-genai's "
        "GroupQueryAttention. Then test the two files with onnxprof compare.",
        least_share=0.33,
        hidden_by="cut_padding",
    )
]
