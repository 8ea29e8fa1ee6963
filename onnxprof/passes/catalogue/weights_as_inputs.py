"""Weights that are also inputs can change in any call, so the runtime cannot prepare them."""

from onnxprof.graph.graph import Node
from onnxprof.graph.model import drop_inputs
from onnxprof.passes.base import Pass
from onnxprof.passes.editor import Editor
from onnxprof.profiler.diagnostics.weights_as_inputs import find, listed_weights


def apply(editor: Editor, _: list[Node]) -> None:
    drop_inputs(editor.proto, listed_weights(editor.proto, editor.context.fed))


PASSES = [Pass("weights_as_inputs", find, apply)]
