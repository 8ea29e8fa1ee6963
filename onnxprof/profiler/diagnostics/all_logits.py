"""A language model's head that scores every position.

Finds: A last MatMul that gives 1,000 or more logits for each position. Reported when the affected
time is at least 5% of a call.
Why it is slow: Generation reads only the logits of the last position.
Example: A causal language model that was exported without `logits_to_keep=1`.
"""

import math

from onnxprof.graph.graph import LOOPS
from onnxprof.graph.op_types import family
from onnxprof.inputs.declared import table_rows
from onnxprof.profiler.diagnostic import GraphDiagnostic
from onnxprof.profiler.model_context import Match, ModelContext
from onnxprof.results.measurement import Kernel
from onnxprof.text import named

# A narrower last layer is more likely to be a classifier.
MIN_VOCABULARY = 1000
# A head may be padded to a round size.
PADDING = 256
# No other layer widens its input this much.
WIDER = 8


def find(context: ModelContext) -> Match:
    graph, batch = context.graph, context.measurement.case.batch or 1
    inputs = [value.name for value in context.model.outline.graph.input]
    words = max((table_rows(graph, name) or 0 for name in inputs), default=0)
    embedded = any(named(name, "inputs?_embed(ding)?s") for name in inputs)

    def scores_many(kernel: Kernel) -> bool:
        *leading, width = (kernel.outputs and kernel.outputs[0][1]) or [0]
        # A model that is fed embeddings has no table to tell its vocabulary by.
        hidden = min((shape[-1] for _, shape in kernel.inputs[:1] if shape), default=width)
        is_head = width > WIDER * hidden if embedded else words <= width <= words + PADDING
        return is_head and width >= MIN_VOCABULARY and math.prod(leading) > batch

    # In a loop, only the first step has many positions, so the head's time says little.
    once = (node for node in graph.nodes if not (node.owner and node.owner.op in LOOPS))
    last = {(n.owner, n.body): n for n in once if family(n.op) == "MatMul"}
    nodes = context.ran_as(last.values(), scores_many)
    names = {node.name for node in nodes}
    heads = (k for k in context.measurement.kernels if names & {*k.layers} and scores_many(k))
    return Match(nodes, f"{max((head.outputs[0][1][-1] for head in heads), default=0):,}")


DIAGNOSTICS = [
    GraphDiagnostic(
        "all_logits",
        find,
        "The language-model head, {layers}, computes {detail} logits for every position, but "
        "generation reads only the last position's",
        "If you generate, slice out the last position before the head, as logits_to_keep=1 does "
        "in transformers.",
        fix="all_logits",
    )
]
