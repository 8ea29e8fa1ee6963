"""A key-value cache that is copied in every step, and the shared buffer that spares the copy."""

from onnxprof.fixes.fix import Fix, Scene, Seen
from onnxprof.prepare.declared import uses
from onnxprof.prepare.wiring import caches_of, can_share

_MOVES = frozenset({"Concat", "Unsqueeze", "Expand", "Reshape", "Transpose", "Tile", "Identity"})


def see(scene: Scene) -> Seen:
    readers = (x for cache in caches_of(scene.model) for x in uses(scene.graph, cache.name, _MOVES))
    nodes = (node for node, position in readers if node.op in _MOVES and position == 0)
    return Seen(scene.ran_as(nodes, lambda kernel: kernel.op_type in _MOVES))


def _unshared(scene: Scene) -> Seen:
    possible = scene.loop and not scene.loop.wiring["shared"] and can_share(scene.model)
    return Seen([], anyway=bool(possible))


FIXES = [
    Fix(
        "cache_copies",
        see,
        "Every step copies the whole cache, in {layers}, and that grows with the context",
        "Fused attention with a shared buffer only writes the new token.",
        cured_by="decoder_attention",
        least_share=0.02,
    ),
    Fix("shared_cache", _unshared, shares_cache=True),
]
