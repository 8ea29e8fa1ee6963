"""Return a classifier's scores as a tensor, and not as dicts.

Finds: ZipMap.
Why it is slow: It builds a dict for each row, which Python then converts outside any kernel.
Example: ZipMap -> Identity. The output's type changes, so `tune` only measures the gain.
"""

from onnxprof.graph.builder import typed
from onnxprof.graph.graph import Node
from onnxprof.passes.base import Effect, Pass
from onnxprof.passes.editor import Editor
from onnxprof.profiler.diagnostics.zipmap import find


def apply(editor: Editor, nodes: list[Node]) -> None:
    for node in nodes:
        editor.replace(node, node.inputs[0], "Identity")
        for value in editor.proto.graph.output:
            if value.name == node.outputs[0]:
                value.type.CopyFrom(typed(value.name, "float32").type)


PASSES = [Pass("zipmap", find, apply, Effect.OTHER_OUTPUTS)]
