"""Make BatchNormalization and Dropout behave as in inference.

Finds: Such layers in training mode, as an export without `model.eval()` leaves them.
Why it is slow: They compute batch statistics or random masks, and cannot be folded away.
Example: Dropout -> Identity. The outputs change, so `tune` only measures the gain.
"""

from onnxprof.graph.graph import Node
from onnxprof.passes.base import Effect, Pass
from onnxprof.passes.editor import Editor
from onnxprof.profiler.diagnostics.training_mode import find


def apply(editor: Editor, nodes: list[Node]) -> None:
    read = editor.results | editor.graph.consumers.keys()
    for node in nodes:
        if not read.isdisjoint(node.outputs[1:]):
            continue
        if node.op == "Dropout":
            editor.replace(node, node.inputs[0], "Identity")
        else:
            editor.replace(node, editor.add_like(node, *node.inputs, training_mode=None), node.op)


PASSES = [Pass("training_mode", find, apply, Effect.OTHER_OUTPUTS)]
