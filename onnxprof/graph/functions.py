"""Inlines a model's local functions, naming each layer `call/inner`.

The runtime inlines them too, at every optimization level, but under names of its own.
"""

import onnx
import onnx.inliner

from onnxprof.errors import InputError
from onnxprof.graph.file import bodies

MAX_NESTING = 32
MAX_INLINED_NODES = 1_000_000
# The runtime prefers its own kernel to a function that is defined in one of these domains.
RUNTIME_DOMAINS = ("", "ai.onnx", "ai.onnx.ml", "com.microsoft")


def inline_functions(model: onnx.ModelProto) -> onnx.ModelProto:
    functions = {
        (function.domain, function.name): function
        for function in model.functions
        if function.domain not in RUNTIME_DOMAINS
    }
    if not functions:
        return model

    names: list[str] = []

    def walk(nodes: list[onnx.NodeProto], path: str, depth: int) -> None:
        """Append the name that each node will have after inlining to the outer list `names`.

        A node `inner` of a function that the node `call` invokes is named `call/inner`.
        """
        if depth > MAX_NESTING or len(names) > MAX_INLINED_NODES:
            raise InputError(
                f"The model's functions nest more than {MAX_NESTING} deep or expand to over "
                f"{MAX_INLINED_NODES:,} nodes. Export it without functions."
            )
        for node in nodes:
            if function := functions.get((node.domain, node.op_type)):
                walk(list(function.node), f"{path}{node.name or node.op_type}/", depth + 1)
            else:
                names.append(f"{path}{node.name or node.op_type}" if path else node.name)
                for _, body in bodies(node):
                    walk(list(body.node), path, depth)

    walk(list(model.graph.node), "", 0)
    inlined = onnx.inliner.inline_selected_functions(model, list(functions))
    nodes = _in_order(inlined.graph)
    if len(nodes) == len(names):
        for node, name in zip(nodes, names, strict=True):
            node.name = name
    imported = {opset.domain for opset in inlined.opset_import}
    wanted = {opset.domain: opset for f in functions.values() for opset in f.opset_import}
    inlined.opset_import.extend(opset for domain, opset in wanted.items() if domain not in imported)
    return inlined


def _in_order(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    nodes = []
    for node in graph.node:
        nodes.append(node)
        for _, body in bodies(node):
            nodes += _in_order(body)
    return nodes
