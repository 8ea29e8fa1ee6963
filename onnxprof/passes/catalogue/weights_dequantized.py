"""Weights that are stored as integers, and turned back into floats in every call."""

from onnxprof.graph.graph import Node
from onnxprof.passes.base import Pass
from onnxprof.passes.editor import Editor
from onnxprof.profiler.diagnostics.weights_dequantized import find


def apply(editor: Editor, nodes: list[Node]) -> None:
    for node in nodes:
        editor.store(node, editor.value(node.outputs[0]))


PASSES = [Pass("weights_dequantised", find, apply)]
