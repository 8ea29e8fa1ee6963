"""A language model's head scores every position, and generation reads only the last."""

import math

import numpy as np

from onnxprof.fixes.editing import Editor
from onnxprof.fixes.fix import Fix, Safety, Scene, Seen
from onnxprof.model.file import graphs
from onnxprof.model.graph import Node
from onnxprof.model.op_types import family
from onnxprof.model.shapes import forget_shapes
from onnxprof.prepare.declared import table_rows
from onnxprof.results.recording import Kernel

LEAST_WORDS = 1000
# A head may be padded to a round size.
PADDING = 256


def see(scene: Scene) -> Seen:
    graph, batch = scene.graph, scene.measurement.case.batch or 1
    inputs = (value.name for value in scene.model.outline.graph.input)
    words = max((table_rows(graph, name) or 0 for name in inputs), default=0)

    def scores_many(kernel: Kernel) -> bool:
        *leading, width = (kernel.outputs and kernel.outputs[0][1]) or [0]
        return abs(width - words) <= PADDING and math.prod(leading) > batch

    last = {(n.owner, n.body): n for n in graph.nodes if family(n.op) == "MatMul"}
    return Seen(
        scene.ran_as(last.values(), scores_many) if words >= LEAST_WORDS else [], f"{words:,}"
    )


def cure(editor: Editor, nodes: list[Node]) -> None:
    for node in nodes:
        ends = [np.iinfo(np.int64).max]
        last = editor.add_in_opset("Slice", node.inputs[0], starts=[-1], ends=ends, axes=[-2])
        editor.replace(node, editor.add_like(node, last, *node.inputs[1:]), node.op)
    for scope in graphs(editor.proto.graph):
        forget_shapes(scope)


FIXES = [
    Fix(
        "all_logits",
        see,
        "The head, {layers}, computes {detail} logits for every position, and generation reads "
        "only the last position's",
        "If you generate, slice out the last position before the head, as logits_to_keep=1 does "
        "in transformers.",
        Safety.UNSAFE,
        cure,
    )
]
