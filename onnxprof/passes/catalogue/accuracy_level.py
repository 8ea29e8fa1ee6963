"""MatMulNBits computes in float unless its `accuracy_level` allows int8."""

from onnxprof.graph.graph import Node
from onnxprof.passes.base import Match, ModelContext, Rule, Safety
from onnxprof.passes.editor import Editor

INT8 = 4


def check(context: ModelContext) -> Match:
    nodes = context.nodes("MatMulNBits") if context.on_cpu else []
    return Match([node for node in nodes if node.attributes.get("accuracy_level") != INT8])


def fix(editor: Editor, nodes: list[Node]) -> None:
    for node in nodes:
        editor.replace(node, editor.add_like(node, *node.inputs, accuracy_level=INT8), node.op)


RULES = [
    Rule(
        "accuracy_level",
        check,
        "MatMulNBits lacks accuracy_level=4 in {layers}, so it computes in float",
        "Set accuracy_level=4, which lets it compute in int8.",
        Safety.LOSSY,
        fix,
    )
]
