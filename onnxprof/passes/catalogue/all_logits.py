"""A language model's head scores every position, and generation reads only the last."""

import numpy as np

from onnxprof.graph.file import graphs
from onnxprof.graph.graph import Node
from onnxprof.graph.shapes import forget_shapes
from onnxprof.passes.base import Effect, Pass
from onnxprof.passes.editor import Editor
from onnxprof.profiler.diagnostics.all_logits import find


def apply(editor: Editor, nodes: list[Node]) -> None:
    for node in nodes:
        ends = [np.iinfo(np.int64).max]
        last = editor.add_in_opset("Slice", node.inputs[0], starts=[-1], ends=ends, axes=[-2])
        editor.replace(node, editor.add_like(node, last, *node.inputs[1:]), node.op)
    for scope in graphs(editor.proto.graph):
        forget_shapes(scope)


PASSES = [Pass("all_logits", find, apply, Effect.OTHER_OUTPUTS)]
