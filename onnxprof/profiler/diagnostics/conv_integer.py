"""Convolutions that dynamic quantization turned into ConvInteger.

Finds: ConvInteger with the layers that quantize and rescale around it. Reported when the affected
time is at least 5% of a call.
Why it is slow: Its input is quantized in every call, and it has no well-tuned kernel.
Example: A ResNet that went through `quantize_dynamic`.
"""

from onnxprof.graph.graph import Graph, Node
from onnxprof.profiler.diagnostic import GraphDiagnostic
from onnxprof.profiler.model_context import Match, ModelContext


def _only_reader(graph: Graph, node: Node | None, op: str) -> Node | None:
    readers = graph.consumers.get(node.outputs[0], []) if node else []
    return readers[0] if len(readers) == 1 and readers[0].op == op else None


def quantized_chain(graph: Graph, node: Node) -> tuple[Node, Node, Node, str] | None:
    """Match `DynamicQuantizeLinear -> ConvInteger -> Cast -> Mul` around the ConvInteger `node`.

    Return the other three nodes and the name of the weights' scale, or None if there is no match.
    """
    quantize, cast = graph.producer.get(node.inputs[0]), _only_reader(graph, node, "Cast")
    scaling = _only_reader(graph, cast, "Mul")
    if not (quantize and cast and scaling) or quantize.op != "DynamicQuantizeLinear":
        return None
    for scales in filter(None, map(graph.producer.get, scaling.inputs)):
        if scales.op == "Mul" and graph.dynamic_inputs(scales) == [quantize.outputs[1]]:
            constant = next(name for name in scales.inputs if name in graph.static)
            return (quantize, cast, scaling, constant) if node.inputs[1] in graph.static else None
    return None


def find(context: ModelContext) -> Match:
    pairs = ((conv, quantized_chain(context.graph, conv)) for conv in context.nodes("ConvInteger"))
    chains = {conv: chain for conv, chain in pairs if chain}
    return Match([*chains, *dict.fromkeys(node for chain in chains.values() for node in chain[:3])])


DIAGNOSTICS = [
    GraphDiagnostic(
        "conv_integer",
        find,
        "Dynamic quantization turned {layers} into ConvInteger, which needs its input quantized in "
        "every call and has no well-tuned kernel",
        "Compute the convolutions in float, or quantize them statically.",
        fix="conv_integer",
        lossy=True,
    )
]
