"""Dynamic quantisation turns convolutions into ConvInteger, which has no well-tuned kernel."""

import numpy as np

from onnxprof.graph.graph import Graph, Node
from onnxprof.passes.base import Match, ModelContext, Rule, Safety
from onnxprof.passes.editor import Editor


def _only_reader(graph: Graph, node: Node | None, op: str) -> Node | None:
    readers = graph.consumers.get(node.outputs[0], []) if node else []
    return readers[0] if len(readers) == 1 and readers[0].op == op else None


def _chain(graph: Graph, node: Node) -> tuple[Node, Node, Node, str] | None:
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


def check(context: ModelContext) -> Match:
    chains = {n: chain for n in context.nodes("ConvInteger") if (chain := _chain(context.graph, n))}
    return Match([*chains, *dict.fromkeys(node for chain in chains.values() for node in chain[:3])])


def fix(editor: Editor, nodes: list[Node]) -> None:
    for node in nodes:
        if node.op == "ConvInteger" and (chain := _chain(editor.graph, node)):
            quantise, _, scaling, scale = chain
            weight = editor.value(node.inputs[1]).astype(np.float32)
            by_filter = [-1] + [1] * (weight.ndim - 1)
            if zero := [*node.inputs, "", ""][3]:
                weight -= editor.value(zero).reshape(by_filter)
            weight *= editor.value(scale).reshape(by_filter)
            result = editor.add_like(node, quantise.inputs[0], weight, op="Conv")
            editor.replace(scaling, result, "Conv", named=node)


RULES = [
    Rule(
        "conv_integer",
        check,
        "Dynamic quantisation made ConvInteger of {layers}, which quantises in every call and "
        "has no well-tuned kernel",
        "Compute the convolutions in float, or quantise them statically.",
        Safety.LOSSY,
        fix,
    )
]
