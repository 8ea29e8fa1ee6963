"""A model that was exported for training. That is slow, and its outputs are almost surely wrong."""

from onnxprof.graph.graph import Graph, Node
from onnxprof.passes.base import Match, ModelContext, Rule, Safety
from onnxprof.passes.editor import Editor
from onnxprof.text import some


def _trains(graph: Graph, node: Node) -> bool:
    if node.op == "Dropout":
        ratio, training = [*node.inputs, "", ""][1:3]
        return bool(graph.small_values.get(training, False)) and bool(
            graph.small_values.get(ratio, 1)
        )
    # Before opset 14, asking for the statistics is what turns it on.
    return bool(node.attributes.get("training_mode", any(node.outputs[1:])))


def check(context: ModelContext) -> Match:
    nodes = [n for n in context.nodes("BatchNormalization", "Dropout") if _trains(context.graph, n)]
    return Match(nodes, some((node.op for node in nodes), separator=" and "))


def fix(editor: Editor, nodes: list[Node]) -> None:
    for node in nodes:
        if any(
            name in editor.graph.consumers or name in editor.results for name in node.outputs[1:]
        ):
            continue
        if node.op == "Dropout":
            editor.replace(node, node.inputs[0], "Identity")
        else:
            editor.replace(node, editor.add_like(node, *node.inputs, training_mode=None), node.op)


RULES = [
    Rule(
        "training_mode",
        check,
        "The model was exported in training mode ({detail}), which is almost surely a mistake. It "
        "changes the outputs, and keeps {layers} from being folded away",
        "Call model.eval() before exporting.",
        Safety.UNSAFE,
        fix,
        least_share=0,
    )
]
