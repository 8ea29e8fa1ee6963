"""Weights that are stored as integers, and turned back into floats in every call."""

from onnxprof.graph.graph import Graph
from onnxprof.profiler.diagnostic import GraphDiagnostic
from onnxprof.profiler.model_context import Match, ModelContext


def _meets_integers(graph: Graph, name: str) -> bool:
    """Whether a layer that uses the weight has a quantised activation, and so can be fused."""
    for node in graph.consumers.get(name, ()):
        makers = (graph.producer.get(each) for each in graph.dynamic_inputs(node))
        if any(maker and maker.op == "DequantizeLinear" for maker in makers):
            return True
        if graph.is_static(node) and _meets_integers(graph, node.outputs[0]):
            return True
    return False


def find(context: ModelContext) -> Match:
    graph = context.graph
    nodes = [node for node in context.nodes("DequantizeLinear") if graph.is_fixed(node.outputs[0])]
    nodes = [node for node in nodes if not _meets_integers(graph, node.outputs[0])]
    return Match(context.ran_as(nodes, lambda kernel: kernel.op_type == "DequantizeLinear"))


DIAGNOSTICS = [
    GraphDiagnostic(
        "weights_dequantised",
        find,
        "Weights are dequantised in every call, by {layers}, and the layers that use them compute "
        "in float without prepared weights",
        "Fold them into float weights once, which makes the file larger.",
        least_share=0.02,
        fix="weights_dequantised",
    )
]
