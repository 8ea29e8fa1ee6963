"""A model that was exported for training. That is slow, and its outputs are almost surely wrong."""

from onnxprof.graph.graph import Node
from onnxprof.passes.base import Effect, Pass
from onnxprof.passes.editor import Editor
from onnxprof.profiler.diagnostics.training_mode import find


def apply(editor: Editor, nodes: list[Node]) -> None:
    for node in nodes:
        if any(
            name in editor.graph.consumers or name in editor.results for name in node.outputs[1:]
        ):
            continue
        if node.op == "Dropout":
            editor.replace(node, node.inputs[0], "Identity")
        else:
            editor.replace(node, editor.add_like(node, *node.inputs, training_mode=None), node.op)


PASSES = [Pass("training_mode", find, apply, Effect.OTHER_OUTPUTS)]
