"""Give fp16 attention on CUDA each row's length instead of a mask, which allows fused kernels.

Finds: An fp16 transformer on the CUDA provider that has a padding mask. Attention that is not yet
    one operator is fused first, as by `transformer_fusions`. It has not run on a real GPU.
Why it is slow: With a mask of batch by tokens, CUDA's attention writes the whole matrix of scores
    to memory. Its fused kernels only take a length for each row.
Example: MultiHeadAttention(mask) -> If(padded on the right, MultiHeadAttention(ReduceSum(mask)),
    MultiHeadAttention(mask)). So a mask that is padded on the left, or has gaps, stays right.
Leaves alone: Attention with a bias or a key-value cache, which those kernels do not take. They give
    other values at padded positions, and the If rules out a CUDA graph.
"""

import numpy as np
from onnx import helper

from onnxprof.errors import NothingToFix
from onnxprof.graph.builder import GraphBuilder, typed
from onnxprof.graph.graph import Node
from onnxprof.passes.base import Effect, Pass
from onnxprof.passes.catalogue import transformer_fusions
from onnxprof.passes.catalogue.cut_padding import has_token_outputs, mask_of
from onnxprof.passes.editor import Editor
from onnxprof.profiler.model_context import Match, ModelContext, made_by
from onnxprof.runtime.devices.providers import provider_named

# Which input is the mask. Those after it are a bias and a cache.
MASK_OF = {"MultiHeadAttention": 4, "Attention": 3}
UNREAD = (
    "it returns other values at padded positions, and nothing has shown that those are never read"
)


def _masked(nodes: list[Node]) -> list[Node]:
    """Return the fused attention layers that have a mask, and nothing that a fused kernel lacks."""
    return [
        node
        for node in nodes
        # The standard operator Attention has no such attribute.
        if node.op in MASK_OF and "num_heads" in node.attributes and node.input(MASK_OF[node.op])
        if not any([*node.inputs[MASK_OF[node.op] + 1 :], *node.outputs[1:]])
    ]


def find(context: ModelContext) -> Match:
    provider = provider_named(context.measurement.case.provider)
    if not provider.nvidia or provider.compiles or not mask_of(context.model.outline):
        return Match([])
    nodes = _masked(context.graph.nodes) or transformer_fusions.find(context).nodes
    return Match(nodes, UNREAD * has_token_outputs(context))


def _lengths(add: GraphBuilder, mask: str) -> tuple[str, str]:
    """Add the nodes for each row's length, and for whether those lengths say all about the mask."""
    lengths = add.reduce("ReduceSum", mask, [1], 1)
    positions = add.cast(add("Range", 0, add("Gather", add("Shape", mask), 1), 1), np.int32)
    implied = add.cast(add("Less", positions, lengths), np.int32)
    differences = add("ReduceMax", add("Abs", add("Sub", implied, mask)), keepdims=0)
    is_right_padded = add("Equal", differences, np.int32(0))
    # A fused kernel has nothing to attend to in a row that is all padding.
    shortest = add("ReduceMin", lengths, keepdims=0)
    usable = add("And", is_right_padded, add("Greater", shortest, np.int32(0)))
    return add("Reshape", lengths, [-1]), usable


def apply(editor: Editor, nodes: list[Node]) -> None:
    if not _masked(editor.graph.nodes):
        transformer_fusions.apply(editor, nodes)
        editor.open(editor.finished())
    layers = _masked(editor.graph.nodes)
    values = editor.observe(x for n in layers for x in (n.inputs[MASK_OF[n.op]], n.outputs[0]))
    if not (layers := [n for n in layers if values[n.inputs[MASK_OF[n.op]]].ndim == 2]):
        raise NothingToFix("no fused attention layer has a mask of batch by tokens")
    known: dict[tuple[str, tuple[int, ...]], tuple[str, str]] = {}
    for node in layers:
        place, dtype, branches = MASK_OF[node.op], values[node.outputs[0]].dtype, {}
        # Each If's condition makes the host wait for the GPU, so layers with one mask share it.
        expand = made_by(editor.graph, mask := node.inputs[place], "Expand")
        if (key := (expand.inputs[0] if expand else mask, values[mask].shape)) not in known:
            known[key] = _lengths(editor, mask)
        (lengths, usable), shared = known[key], editor.pop_nodes(node.name)
        for name, given in (("then", lengths), ("else", mask)):
            output = editor.new_name(name)
            body = editor.take(node, editor.add_like(node, *node.inputs[:place], given), output)
            branches[f"{name}_branch"] = helper.make_graph(body, name, [], [typed(output, dtype)])
        editor.nodes += shared
        editor.replace(node, editor.add("If", usable, **branches))


PASSES = [
    Pass(
        "attention_lengths",
        find,
        apply,
        Effect.EXACT_UNPADDED,
        gain=0.4,
        all_or_none=True,
        needs_precision="fp16",
    )
]
