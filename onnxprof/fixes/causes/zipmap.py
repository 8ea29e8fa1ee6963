"""ZipMap makes a dict for each row, and Python then converts each one outside any kernel."""

import onnx

from onnxprof.fixes.editing import Editor
from onnxprof.fixes.fix import Fix, Safety, Scene, Seen
from onnxprof.model.graph import Node


def see(scene: Scene) -> Seen:
    return Seen(scene.nodes("ZipMap"))


def cure(editor: Editor, nodes: list[Node]) -> None:
    for node in nodes:
        editor.replace(node, node.inputs[0], "Identity")
        for value in editor.proto.graph.output:
            if value.name == node.outputs[0]:
                value.type.CopyFrom(
                    onnx.helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, None)
                )


FIXES = [
    Fix(
        "zipmap",
        see,
        "ZipMap builds a dict for each row in {layers}, mostly outside any kernel",
        "Return the tensor of scores instead, as options={'zipmap': False} does in skl2onnx.",
        Safety.UNSAFE,
        cure,
        stake=lambda times: times.layers + max(times.outside, 0),
    )
]
