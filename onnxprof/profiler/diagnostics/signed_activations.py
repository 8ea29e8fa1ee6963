"""Signed int8 activations that leave layers in float on x86.

Finds: Quantized convolutions and MatMuls that ran in float. Reported when the affected time is at
least 5% of a call.
Why it is slow: The x86 integer kernels take unsigned activations. The runtime converts signed ones,
but not where a tensor feeds two layers.
Example: A ResNet that went through `quantize_static` with `activation_type=QInt8`.
"""

from onnxprof.graph.file import graphs
from onnxprof.graph.graph import Graph, Node
from onnxprof.graph.op_types import is_heavy, is_integer
from onnxprof.profiler.diagnostic import GraphDiagnostic
from onnxprof.profiler.model_context import Match, ModelContext, made_by

# These move values without looking at them, or only at their order.
_PASSING = frozenset("Reshape Transpose Flatten Squeeze Unsqueeze Identity MaxPool Slice".split())


def _is_signed(graph: Graph, node: Node) -> bool:
    copy = made_by(graph, node.input(2), "Identity")
    zero = copy.inputs[0] if copy else node.input(2)
    return graph.constants.get(zero, ("", []))[0] == "int8"


def _readers(graph: Graph, name: str, results: set[str]) -> list[Node] | None:
    """Return the DequantizeLinear nodes that an int8 tensor feeds, looking past reshapes and such.

    Return None if any other node reads the tensor, or if it is among the model's outputs,
    `results`.
    """
    readers: list[Node] = []
    for node in graph.consumers.get(name, ()):
        if node.op in _PASSING and (later := _readers(graph, node.outputs[0], results)):
            readers += later
        elif node.op == "DequantizeLinear" and _is_signed(graph, node):
            readers.append(node)
        else:
            return None
    return None if name in results else readers


def find(context: ModelContext) -> Match:
    graph, pairs = context.graph, list[Node]()
    scopes = graphs(context.model.outline.graph)
    results = {value.name for scope in scopes for value in scope.output}
    for node in context.nodes("QuantizeLinear") if context.on_x86 else ():
        if _is_signed(graph, node) and not graph.is_static(node):
            readers = _readers(graph, node.outputs[0], results)
            pairs += [node, *readers] if readers else []
    users = [user for node in pairs for user in graph.consumers.get(node.outputs[0], ())]
    heavy = dict.fromkeys(user for user in users if is_heavy(user.op))
    in_float = context.ran_as(heavy, lambda k: is_heavy(k.op_type) and not is_integer(k.op_type))
    return Match(in_float + pairs if in_float else [])


DIAGNOSTICS = [
    GraphDiagnostic(
        "signed_activations",
        find,
        "The activations are quantized as signed int8, so on x86 the runtime computes {layers} in "
        "float",
        "Make the activations unsigned, as activation_type=QUInt8 does when quantizing.",
        fix="signed_activations",
        lossy=True,
    )
]
