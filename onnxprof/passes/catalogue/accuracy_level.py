"""Let MatMulNBits compute in int8, which changes the outputs a little.

Finds: MatMulNBits layers whose `accuracy_level` does not allow int8.
Why it is slow: They compute in float.
Example: MatMulNBits -> MatMulNBits with `accuracy_level=4`.
"""

from onnxprof.graph.graph import Node
from onnxprof.passes.base import Effect, Pass
from onnxprof.passes.editor import Editor
from onnxprof.profiler.diagnostics.accuracy_level import INT8, find


def apply(editor: Editor, nodes: list[Node]) -> None:
    for node in nodes:
        editor.replace(node, editor.add_like(node, *node.inputs, accuracy_level=INT8), node.op)


PASSES = [Pass("accuracy_level", find, apply, Effect.LOSSY)]
