"""A model that was exported in training mode.

Finds: BatchNormalization or Dropout that behaves as in training. It is always reported.
Why it is slow: These layers cannot be folded away, and they almost surely make the outputs wrong.
Example: A PyTorch model that was exported without calling `model.eval()`.
"""

from onnxprof.graph.graph import Graph, Node
from onnxprof.profiler.diagnostic import GraphDiagnostic
from onnxprof.profiler.model_context import Match, ModelContext
from onnxprof.text import some


def _trains(graph: Graph, node: Node) -> bool:
    if node.op == "Dropout":
        ratio, training = node.input(1), node.input(2)
        values = graph.small_values
        return bool(values.get(training, False)) and bool(values.get(ratio, 1))
    # Before opset 14, asking for the statistics is what turns it on.
    return bool(node.attributes.get("training_mode", any(node.outputs[1:])))


def find(context: ModelContext) -> Match:
    nodes = [n for n in context.nodes("BatchNormalization", "Dropout") if _trains(context.graph, n)]
    return Match(nodes, some((node.op for node in nodes), separator=" and "))


DIAGNOSTICS = [
    GraphDiagnostic(
        "training_mode",
        find,
        "The model was exported in training mode ({detail}), which is almost surely a mistake. It "
        "changes the outputs, and keeps {layers} from being folded away",
        "Call model.eval() before exporting.",
        least_share=0,
        fix="training_mode",
    )
]
