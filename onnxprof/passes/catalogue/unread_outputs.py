"""The runtime computes every output of a model, even one that the call does not ask for."""

from onnxprof.graph.graph import Node
from onnxprof.passes.base import Pass
from onnxprof.passes.editor import Editor
from onnxprof.profiler.diagnostics.unread_outputs import find


def apply(editor: Editor, _: list[Node]) -> None:
    outputs = editor.proto.graph.output
    for place in reversed(range(len(outputs))):
        if outputs[place].name in editor.context.unread:
            del outputs[place]


PASSES = [Pass("unread_outputs", find, apply, all_or_none=True)]
