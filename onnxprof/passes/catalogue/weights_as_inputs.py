"""Weights that are also inputs can change in any call, so the runtime cannot prepare them."""

import math
from collections.abc import Iterable

import onnx

from onnxprof.graph.graph import Node
from onnxprof.graph.model import drop_inputs
from onnxprof.passes.base import Match, ModelContext, Rule
from onnxprof.passes.editor import Editor
from onnxprof.text import counted

# Among unlisted weights, a listed one this small is a setting with a default, and stays an input.
SETTING_ELEMENTS = 4


def _listed(model: onnx.ModelProto, fed: Iterable[str]) -> set[str]:
    """One that the user's calls set is a real input, whatever its size."""
    sizes = {tensor.name: math.prod(tensor.dims) for tensor in model.graph.initializer}
    names = sizes.keys() & {value.name for value in model.graph.input} - set(fed)
    if model.ir_version < 4 or max((sizes[name] for name in names), default=0) <= SETTING_ELEMENTS:
        return set()
    return {name for name in names if sizes[name] > SETTING_ELEMENTS or len(names) == len(sizes)}


def check(context: ModelContext) -> Match:
    names = _listed(context.model.outline, context.fed)
    nodes = [node for node in context.graph.nodes if names.intersection(node.inputs)]
    return Match(nodes, counted(len(names), "weight"))


def fix(editor: Editor, _: list[Node]) -> None:
    drop_inputs(editor.proto, _listed(editor.proto, editor.context.fed))


RULES = [
    Rule(
        "weights_as_inputs",
        check,
        "The file lists {detail} as inputs too, so the runtime cannot fuse or repack {layers}",
        "Take the weights off the inputs, as keep_initializers_as_inputs=False does at export.",
        fix=fix,
    )
]
