"""A key-value cache that is copied in every step, and the shared buffer that spares the copy."""

from onnxprof.inputs.declared import uses
from onnxprof.inputs.decoder_io import caches_of, can_share
from onnxprof.passes.base import Match, ModelContext, Rule

_MOVES = frozenset({"Concat", "Unsqueeze", "Expand", "Reshape", "Transpose", "Tile", "Identity"})


def check(context: ModelContext) -> Match:
    readers = (
        x for cache in caches_of(context.model) for x in uses(context.graph, cache.name, _MOVES)
    )
    nodes = (node for node, position in readers if node.op in _MOVES and position == 0)
    return Match(context.ran_as(nodes, lambda kernel: kernel.op_type in _MOVES))


def _unshared(context: ModelContext) -> Match:
    possible = (
        context.generation and not context.generation.wiring["shared"] and can_share(context.model)
    )
    return Match([], anyway=bool(possible))


RULES = [
    Rule(
        "cache_copies",
        check,
        "Every step copies the whole cache, in {layers}, and that grows with the context",
        "Fused attention with a shared buffer only writes the new token.",
        fixed_by="decoder_attention",
        least_share=0.02,
    ),
    Rule("shared_cache", _unshared, shares_cache=True),
]
