"""Weights that are also inputs can change in any call, so the runtime cannot prepare them."""

import math

import onnx

from onnxprof.fixes.editing import Editor
from onnxprof.fixes.fix import Fix, Scene, Seen
from onnxprof.model.graph import Node
from onnxprof.model.model import drop_inputs
from onnxprof.text import counted

# Among unlisted weights, a listed one this small is a setting with a default, and stays an input.
SETTING_ELEMENTS = 4


def _listed(model: onnx.ModelProto) -> set[str]:
    sizes = {tensor.name: math.prod(tensor.dims) for tensor in model.graph.initializer}
    names = sizes.keys() & {value.name for value in model.graph.input}
    if model.ir_version < 4 or max((sizes[name] for name in names), default=0) <= SETTING_ELEMENTS:
        return set()
    return {name for name in names if sizes[name] > SETTING_ELEMENTS or len(names) == len(sizes)}


def see(scene: Scene) -> Seen:
    names = _listed(scene.model.outline)
    nodes = [node for node in scene.graph.nodes if names.intersection(node.inputs)]
    return Seen(nodes, counted(len(names), "weight"))


def cure(editor: Editor, _: list[Node]) -> None:
    drop_inputs(editor.proto, _listed(editor.proto))


FIXES = [
    Fix(
        "weights_as_inputs",
        see,
        "The file lists {detail} as inputs too, so the runtime cannot fuse or repack {layers}",
        "Take the weights off the inputs, as keep_initializers_as_inputs=False does at export.",
        cure=cure,
        enables=True,
        goes_first=True,
    )
]
