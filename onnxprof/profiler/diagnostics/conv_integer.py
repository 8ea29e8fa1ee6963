"""Dynamic quantisation turns convolutions into ConvInteger, which has no well-tuned kernel."""

from onnxprof.graph.graph import Graph, Node
from onnxprof.profiler.diagnostic import GraphDiagnostic
from onnxprof.profiler.model_context import Match, ModelContext


def _only_reader(graph: Graph, node: Node | None, op: str) -> Node | None:
    readers = graph.consumers.get(node.outputs[0], []) if node else []
    return readers[0] if len(readers) == 1 and readers[0].op == op else None


def quantized_chain(graph: Graph, node: Node) -> tuple[Node, Node, Node, str] | None:
    """The nodes that quantise its input, cast its result and scale that, and its weights' scale."""
    quantise, cast = graph.producer.get(node.inputs[0]), _only_reader(graph, node, "Cast")
    scaling = _only_reader(graph, cast, "Mul")
    if not (quantise and cast and scaling) or quantise.op != "DynamicQuantizeLinear":
        return None
    for scales in filter(None, map(graph.producer.get, scaling.inputs)):
        if scales.op == "Mul" and graph.dynamic_inputs(scales) == [quantise.outputs[1]]:
            constant = next(name for name in scales.inputs if name in graph.static)
            return (quantise, cast, scaling, constant) if node.inputs[1] in graph.static else None
    return None


def find(context: ModelContext) -> Match:
    chains = {
        n: chain
        for n in context.nodes("ConvInteger")
        if (chain := quantized_chain(context.graph, n))
    }
    return Match([*chains, *dict.fromkeys(node for chain in chains.values() for node in chain[:3])])


DIAGNOSTICS = [
    GraphDiagnostic(
        "conv_integer",
        find,
        "Dynamic quantisation made ConvInteger of {layers}, which quantises in every call and "
        "has no well-tuned kernel",
        "Compute the convolutions in float, or quantise them statically.",
        fix="conv_integer",
        lossy=True,
    )
]
