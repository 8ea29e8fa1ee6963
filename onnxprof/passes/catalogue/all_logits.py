"""Score only the last position of a language model's input.

Finds: A head that scores every position, though generation reads only the last.
Why it is slow: The head is a large MatMul, and most of its results are dropped.
Example: MatMul -> Slice, MatMul. The output's shape changes, so `tune` only measures the gain.
"""

from onnxprof.graph.builder import END
from onnxprof.graph.file import graphs
from onnxprof.graph.graph import Node
from onnxprof.graph.shapes import forget_shapes
from onnxprof.passes.base import Effect, Pass
from onnxprof.passes.editor import Editor
from onnxprof.profiler.diagnostics.all_logits import find


def apply(editor: Editor, nodes: list[Node]) -> None:
    for node in nodes:
        last = editor.add_in_opset("Slice", node.inputs[0], starts=[-1], ends=[END], axes=[-2])
        editor.replace(node, editor.add_like(node, last, *node.inputs[1:]), node.op)
    for scope in graphs(editor.proto.graph):
        forget_shapes(scope)


PASSES = [Pass("all_logits", find, apply, Effect.OTHER_OUTPUTS)]
