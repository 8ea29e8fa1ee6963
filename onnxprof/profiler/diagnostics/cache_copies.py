"""A key-value cache that is copied in every step, and the shared buffer that spares the copy."""

from onnxprof.inputs.declared import uses
from onnxprof.inputs.decoder_io import caches_of
from onnxprof.profiler.diagnostic import GraphDiagnostic
from onnxprof.profiler.model_context import Match, ModelContext

_MOVES = frozenset({"Concat", "Unsqueeze", "Expand", "Reshape", "Transpose", "Tile", "Identity"})


def find(context: ModelContext) -> Match:
    readers = (
        x for cache in caches_of(context.model) for x in uses(context.graph, cache.name, _MOVES)
    )
    nodes = (node for node, position in readers if node.op in _MOVES and position == 0)
    return Match(context.ran_as(nodes, lambda kernel: kernel.op_type in _MOVES))


DIAGNOSTICS = [
    GraphDiagnostic(
        "cache_copies",
        find,
        "Every step copies the whole cache, in {layers}, and that grows with the context",
        "Fused attention with a shared buffer only writes the new token.",
        least_share=0.02,
        fix="decoder_attention",
    )
]
