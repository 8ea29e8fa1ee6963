"""A key-value cache that is copied in every step.

Finds: Concat and other layers that only move a decoder's cache. Reported when the affected time is
at least 2% of a step.
Why it is slow: Each new token copies all the earlier keys and values, so steps grow slower.
Example: A Llama export that appends to `past_key_values` with Concat.
"""

from onnxprof.inputs.declared import uses
from onnxprof.inputs.decoder_io import caches_of
from onnxprof.profiler.diagnostic import GraphDiagnostic
from onnxprof.profiler.model_context import Match, ModelContext

_MOVES = frozenset({"Concat", "Unsqueeze", "Expand", "Reshape", "Transpose", "Tile", "Identity"})


def find(context: ModelContext) -> Match:
    caches = caches_of(context.model)
    readers = (use for cache in caches for use in uses(context.graph, cache.name, _MOVES))
    nodes = (node for node, position in readers if node.op in _MOVES and position == 0)
    return Match(context.ran_as(nodes, lambda kernel: kernel.op_type in _MOVES))


DIAGNOSTICS = [
    GraphDiagnostic(
        "cache_copies",
        find,
        "Every step copies the whole key-value cache in {layers}, and that cost grows with the "
        "context length",
        "Use fused attention with a shared cache buffer, which writes only the new token.",
        least_share=0.02,
        fix="decoder_attention",
    )
]
