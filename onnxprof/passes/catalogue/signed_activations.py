"""On x86 the runtime's integer kernels take unsigned activations.

It converts signed ones itself, but not where a quantised tensor feeds more than one layer.
"""

import numpy as np

from onnxprof.graph.file import graphs
from onnxprof.graph.graph import Graph, Node
from onnxprof.graph.op_types import is_heavy, is_integer
from onnxprof.passes.base import Match, ModelContext, Rule, Safety
from onnxprof.passes.editor import Editor

# These move values without looking at them, or only at their order.
_PASSING = frozenset("Reshape Transpose Flatten Squeeze Unsqueeze Identity MaxPool Slice".split())


def _is_signed(graph: Graph, node: Node) -> bool:
    zero = graph.producer.get(name := [*node.inputs, ""][2])
    name = zero.inputs[0] if zero and zero.op == "Identity" else name
    return graph.constants.get(name, ("", []))[0] == "int8"


def _readers(graph: Graph, name: str, results: set[str]) -> list[Node] | None:
    """The nodes that dequantise a tensor. None if anything else depends on its being signed."""
    readers: list[Node] = []
    for node in graph.consumers.get(name, ()):
        if node.op in _PASSING and (later := _readers(graph, node.outputs[0], results)):
            readers += later
        elif node.op == "DequantizeLinear" and _is_signed(graph, node):
            readers.append(node)
        else:
            return None
    return None if name in results else readers


def check(context: ModelContext) -> Match:
    graph, pairs = context.graph, list[Node]()
    results = {
        value.name for scope in graphs(context.model.outline.graph) for value in scope.output
    }
    for node in context.nodes("QuantizeLinear") if context.on_x86 else ():
        if _is_signed(graph, node) and not graph.is_static(node):
            readers = _readers(graph, node.outputs[0], results)
            pairs += [node, *readers] if readers else []
    users = [user for node in pairs for user in graph.consumers.get(node.outputs[0], ())]
    heavy = dict.fromkeys(user for user in users if is_heavy(user.op))
    in_float = context.ran_as(heavy, lambda k: is_heavy(k.op_type) and not is_integer(k.op_type))
    return Match(in_float and in_float + pairs)


def fix(editor: Editor, nodes: list[Node]) -> None:
    for node in nodes:
        if node.op in ("QuantizeLinear", "DequantizeLinear"):
            # The runtime only fuses nodes whose zero points it can see to be equal.
            if (name := node.inputs[2]) not in editor.shared:
                zero = editor.value(name).astype(np.int16) + 128
                editor.shared[name] = editor.constant(zero.astype(np.uint8))
            result = editor.add_like(node, *node.inputs[:2], editor.shared[name], output_dtype=None)
            editor.replace(node, result, node.op)
    for scope in graphs(editor.proto.graph):
        del scope.value_info[:]


RULES = [
    Rule(
        "signed_activations",
        check,
        "The activations are quantised as signed int8, so on x86 the runtime stays in float for "
        "{layers}",
        "Make the activations unsigned, as activation_type=QUInt8 does when quantising.",
        Safety.LOSSY,
        fix,
        all_or_none=True,
    )
]
