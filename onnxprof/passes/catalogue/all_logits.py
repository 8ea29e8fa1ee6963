"""A language model's head scores every position, and generation reads only the last."""

import math

import numpy as np

from onnxprof.graph.file import graphs
from onnxprof.graph.graph import Node
from onnxprof.graph.op_types import family
from onnxprof.graph.shapes import forget_shapes
from onnxprof.inputs.declared import table_rows
from onnxprof.passes.base import Match, ModelContext, Rule, Safety
from onnxprof.passes.editor import Editor
from onnxprof.results.recording import Kernel
from onnxprof.text import named

LEAST_WORDS = 1000
# A head may be padded to a round size.
PADDING = 256
# No other layer widens its input this much.
WIDER = 8


def check(context: ModelContext) -> Match:
    graph, batch = context.graph, context.measurement.case.batch or 1
    inputs = [value.name for value in context.model.outline.graph.input]
    words = max((table_rows(graph, name) or 0 for name in inputs), default=0)
    embedded = any(named(name, "inputs?_embed(ding)?s") for name in inputs)

    def scores_many(kernel: Kernel) -> bool:
        *leading, width = (kernel.outputs and kernel.outputs[0][1]) or [0]
        # A model that is fed embeddings has no table to tell its vocabulary by.
        hidden = min((shape[-1] for _, shape in kernel.inputs[:1] if shape), default=width)
        is_head = width > WIDER * hidden if embedded else words <= width <= words + PADDING
        return is_head and width >= LEAST_WORDS and math.prod(leading) > batch

    last = {(n.owner, n.body): n for n in graph.nodes if family(n.op) == "MatMul"}
    nodes = context.ran_as(last.values(), scores_many)
    names = {node.name for node in nodes}
    widths = [
        k.outputs[0][1][-1]
        for k in context.measurement.kernels
        if names & {*k.layers} and scores_many(k)
    ]
    return Match(nodes, f"{max(widths, default=0):,}")


def fix(editor: Editor, nodes: list[Node]) -> None:
    for node in nodes:
        ends = [np.iinfo(np.int64).max]
        last = editor.add_in_opset("Slice", node.inputs[0], starts=[-1], ends=ends, axes=[-2])
        editor.replace(node, editor.add_like(node, last, *node.inputs[1:]), node.op)
    for scope in graphs(editor.proto.graph):
        forget_shapes(scope)


RULES = [
    Rule(
        "all_logits",
        check,
        "The head, {layers}, computes {detail} logits for every position, and generation reads "
        "only the last position's",
        "If you generate, slice out the last position before the head, as logits_to_keep=1 does "
        "in transformers.",
        Safety.UNSAFE,
        fix,
    )
]
