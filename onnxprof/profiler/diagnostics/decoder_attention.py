"""A decoder's attention that is written as plain operators.

Finds: Unfused causal attention over a key-value cache, on the CPU in fp32. Reported when the
affected time is at least 5% of a step.
Why it is slow: Attention and its rotary embedding run as many small kernels over the whole cache.
Example: A Llama or Qwen model as `torch.onnx.export` writes it.
"""

import onnx

from onnxprof.graph.graph import Graph, Node
from onnxprof.inputs.declared import declared_in
from onnxprof.inputs.decoder_io import use_of
from onnxprof.inputs.dimensions import is_cache
from onnxprof.profiler.attention_patterns import Attention, find_attention, rotation
from onnxprof.profiler.diagnostic import GraphDiagnostic
from onnxprof.profiler.model_context import Match, ModelContext, made_by


def attentions(graph: Graph, model: onnx.ModelProto) -> list[Attention]:
    """Return the attention layers that GroupQueryAttention could replace."""
    inputs = declared_in(model, graph)
    caches = {value.name: value for value in inputs if is_cache(value.name, value.dims or [])}
    if not caches or not any(use_of(value.name) == "ids" for value in inputs):
        return []
    matmuls = (n for n in graph.nodes if n.op == "MatMul" and len(graph.dynamic_inputs(n)) == 2)
    return [attention for node in matmuls if (attention := find_attention(graph, node, caches))]


def layers_before(graph: Graph, name: str) -> list[Node]:
    """Return the nodes that make tensor `name` by splitting into heads and by rotary embedding."""
    nodes, name = (rotation(graph, name) or ([], name))[:2]
    swap = made_by(graph, name, "Transpose")
    if not swap or list(swap.attributes.get("perm", ())) != [0, 2, 1, 3]:
        return nodes
    split = made_by(graph, swap.inputs[0], "Reshape")
    return [*nodes, swap, split] if split else [*nodes, swap]


def rotations(graph: Graph, attention: Attention) -> list[Node]:
    """Return the nodes that split attention's Q, K and V into heads and apply rotary embedding."""
    names = [attention.query, *(node.inputs[1] for node in attention.appends)]
    return [node for name in names for node in layers_before(graph, name)]


def find(context: ModelContext) -> Match:
    matched = attentions(context.graph, context.model.outline) if context.on_cpu else []
    nodes = [node for attention in matched for node in attention.nodes if node.op == "Softmax"]
    for attention in matched:
        nodes += [*attention.nodes, *rotations(context.graph, attention)]
    return Match(list(dict.fromkeys(nodes)))


DIAGNOSTICS = [
    GraphDiagnostic(
        "decoder_attention",
        find,
        "The decoder's attention is not fused around {layers}, so each step runs many small "
        "kernels over the whole key-value cache",
        "Use GroupQueryAttention, which computes the same and can update the cache in place.",
        fix="decoder_attention",
    )
]
