"""ZipMap makes a dict for each row, and Python then converts each one outside any kernel."""

import onnx

from onnxprof.graph.graph import Node
from onnxprof.passes.base import Match, ModelContext, Rule, Safety
from onnxprof.passes.editor import Editor


def check(context: ModelContext) -> Match:
    return Match(context.nodes("ZipMap"))


def fix(editor: Editor, nodes: list[Node]) -> None:
    for node in nodes:
        editor.replace(node, node.inputs[0], "Identity")
        for value in editor.proto.graph.output:
            if value.name == node.outputs[0]:
                value.type.CopyFrom(
                    onnx.helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, None)
                )


RULES = [
    Rule(
        "zipmap",
        check,
        "ZipMap builds a dict for each row in {layers}, mostly outside any kernel",
        "Return the tensor of scores instead, as options={'zipmap': False} does in skl2onnx.",
        Safety.UNSAFE,
        fix,
        affected_ms=lambda times: times.layers + max(times.outside, 0),
    )
]
