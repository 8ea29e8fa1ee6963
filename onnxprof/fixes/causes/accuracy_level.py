"""MatMulNBits computes in float unless its `accuracy_level` allows int8."""

from onnxprof.fixes.editing import Editor
from onnxprof.fixes.fix import Fix, Safety, Scene, Seen
from onnxprof.model.graph import Node

INT8 = 4


def see(scene: Scene) -> Seen:
    nodes = scene.nodes("MatMulNBits") if scene.on_cpu else []
    return Seen([node for node in nodes if node.attributes.get("accuracy_level") != INT8])


def cure(editor: Editor, nodes: list[Node]) -> None:
    for node in nodes:
        editor.replace(node, editor.add_like(node, *node.inputs, accuracy_level=INT8), node.op)


FIXES = [
    Fix(
        "accuracy_level",
        see,
        "MatMulNBits lacks accuracy_level=4 in {layers}, so it computes in float",
        "Set accuracy_level=4, which lets it compute in int8.",
        Safety.LOSSY,
        cure,
    )
]
