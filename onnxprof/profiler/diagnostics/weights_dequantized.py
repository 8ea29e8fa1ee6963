"""Integer weights that are turned back into floats in every call.

Finds: `weights_dequantised` reports DequantizeLinear on the weights of float layers. Reported when
the affected time is at least 2% of a call.
Why it is slow: Every call converts the weights, and their layers cannot pack them ahead of time.
Example: A model whose weights alone were quantized, to make its file smaller.
"""

from onnxprof.graph.graph import Graph
from onnxprof.profiler.diagnostic import GraphDiagnostic
from onnxprof.profiler.model_context import Match, ModelContext, made_by


def _meets_integers(graph: Graph, name: str) -> bool:
    """Return whether a layer that reads the weight `name` also reads a quantized activation.

    The runtime can fuse such a layer into an integer kernel.
    """
    for node in graph.consumers.get(name, ()):
        if any(made_by(graph, x, "DequantizeLinear") for x in graph.dynamic_inputs(node)):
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
        "Weights are dequantized in every call by {layers}, and the layers that use them compute "
        "in float without prepacked weights",
        "Fold them into float weights once, which makes the file larger.",
        least_share=0.02,
        fix="weights_dequantised",
    )
]
