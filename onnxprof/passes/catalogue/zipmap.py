"""ZipMap makes a dict for each row, and Python then converts each one outside any kernel."""

import onnx

from onnxprof.graph.graph import Node
from onnxprof.passes.base import Effect, Pass
from onnxprof.passes.editor import Editor
from onnxprof.profiler.diagnostics.zipmap import find


def apply(editor: Editor, nodes: list[Node]) -> None:
    for node in nodes:
        editor.replace(node, node.inputs[0], "Identity")
        for value in editor.proto.graph.output:
            if value.name == node.outputs[0]:
                value.type.CopyFrom(
                    onnx.helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, None)
                )


PASSES = [Pass("zipmap", find, apply, Effect.OTHER_OUTPUTS)]
