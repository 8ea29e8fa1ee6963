"""Chooses the kernels that are worth extracting from a model, in groups of similar ones."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import replace
from typing import Any

import pandas as pd

from onnxprof.graph.graph import LOOPS, Graph, Node
from onnxprof.graph.op_types import ELEMENTWISE, is_heavy
from onnxprof.passes.base import Effect, Screening
from onnxprof.passes.layer_rewrites.layer import weight_shape
from onnxprof.passes.registry import PASSES
from onnxprof.profiler.diagnostic import WORTHWHILE
from onnxprof.profiler.kernel_rows import TINY_MS
from onnxprof.profiler.model_context import ModelContext
from onnxprof.profiler.roofline import UNDER_PEAK
from onnxprof.text import some
from onnxprof.tuner.experiments.child import Suspects
from onnxprof.tuner.fixes import MatcherError, find_match, needs_screening

MAX_GROUPS = 8
# Regions that cost this many times less than the worst are not in its group.
UNLIKE = 20
# Of a group, neighbors of the worst are extracted until they take this long, or are this many.
EXTRACTED_MS, MAX_EXTRACTED = 15.0, 12
# A group that takes less than this would be lost in the cost of a call.
MIN_MS = 0.05
# A kernel under this share of its peak has another cause than its merely slow neighbors.
FAR_UNDER = 0.1
# Without a known peak, a Conv or a MatMul is taken to lose this share of its time.
HEAVY_LOSS = 0.3
_SHAPING = ("axis", "axes", "strides", "kernel_shape", "mode", "perm")


def _kind(graph: Graph, node: Node, row: Any, rank: int) -> Hashable:
    weights = weight_shape(graph, node)
    groups = min(node.attributes.get("group", 1), 2), weights[1:2] == [1]
    window = len(weights), *weights[2:]
    speed = (row.ceiling_share < UNDER_PEAK) + (row.ceiling_share < FAR_UNDER)
    return node.op, rank, groups, window, speed, repr([node.attributes.get(x) for x in _SHAPING])


def _between(graph: Graph, region: set[Node]) -> set[Node]:
    """Return the elementwise nodes outside `region` that lie on a path between two nodes in it."""
    after, between = set(region), set[Node]()
    elementwise = [node for node in graph.nodes if node.op in ELEMENTWISE and node not in region]
    for node in elementwise:
        after |= {node} if not after.isdisjoint(map(graph.producer.get, node.inputs)) else set()
    for node in reversed(elementwise):
        readers = graph.consumers.get(node.outputs[0], ())
        if node in after and any(reader in region or reader in between for reader in readers):
            between.add(node)
    return between


def _screened(context: ModelContext, in_search: bool) -> Iterator[tuple[str, Screening, set[Node]]]:
    """Yield (name, `Screening`, matched nodes) for each pass that is timed on small subgraphs."""
    # A search reports a failed matcher in the row of that pass, and goes on without it.
    ignored = (MatcherError,) if in_search else ()
    for key, rewrite in PASSES.items():
        if rewrite.screening and rewrite.screening.on_layers:
            with contextlib.suppress(*ignored):
                yield key, rewrite.screening, set(find_match(rewrite, context).nodes)


def suspects(
    context: ModelContext, kernels: pd.DataFrame, explained: set[str], screening_only: bool
) -> list[Suspects]:
    """Return groups of similar kernels to experiment on, those that waste the most time first.

    `explained` names the layers to skip, because the cause of their slowness is already known.
    """
    graph = context.graph
    nodes = {n.name: n for n in graph.nodes if not n.owner and n.name not in explained}
    every: list[Any] = list(kernels.itertuples())
    rows = [
        (row, kernel)
        for row, kernel in zip(every, context.measurement.kernels, strict=True)
        if row.layers and all(name in nodes for name in row.layers)
    ]
    screened = list(_screened(context, screening_only))
    matched = {key: found for key, screening, found in screened if not screening.region}
    least_ms = max(WORTHWHILE * kernels["time_ms"].sum(), MIN_MS)
    kinds, chosen = defaultdict(list), list[tuple[float, Suspects]]()
    for row, kernel in rows:
        if row.time_ms >= TINY_MS / 2 and (node := nodes[row.layers[0]]).op not in LOOPS | {"If"}:
            rank = len(kernel.inputs[0][1]) if kernel.inputs else 0
            kinds[_kind(graph, node, row, rank)].append(row)
    for alike in kinds.values():
        chosen += _of_kind(graph, nodes, alike, matched) if _time_ms(alike) >= least_ms else ()
    row_of = {name: row for row, _ in rows for name in row.layers}
    for key, screening, ends in screened:
        if screening.region:
            regions = [screening.region(graph, node) for node in nodes.values() if node in ends]
            chosen += _of_regions(graph, key, regions, row_of, least_ms)
    groups = [group for _, group in sorted(chosen, key=lambda pair: -pair[0])[:MAX_GROUPS]]
    if not screening_only:
        return groups
    return [
        replace(group, passes=passes, slow=False)
        for group in groups
        if (passes := {key: x for key, x in group.passes.items() if needs_screening(PASSES[key])})
    ]


def _in_order(graph: Graph, region: set[Node]) -> list[str]:
    return [node.name for node in graph.nodes if node in region]


def _of_kind(
    graph: Graph, nodes: dict[str, Node], rows: list[Any], matched: dict[str, set[Node]]
) -> Iterator[tuple[float, Suspects]]:
    """Yield (wasted ms, `Suspects`) for the similar kernels in `rows`, if they may be improvable.

    That is so if all run well under the hardware's peak speed, or if a pass may speed them up.
    """
    extracted = _around_the_worst(rows)
    layers, main = [row.layers[0] for row in rows], [row.layers[0] for row in extracted]
    passes = {key: [name for name in main if nodes[name] in fit] for key, fit in matched.items()}
    passes = {key: names for key, names in passes.items() if names}
    slow = not any(row.ceiling_share >= UNDER_PEAK for row in rows)
    rewrites = (PASSES[key] for key in passes)
    if slow or any(needs_screening(fix) or fix.effect is Effect.LOSSY for fix in rewrites):
        region = {nodes[name] for row in extracted for name in row.layers}
        names = _in_order(graph, region | _between(graph, region))
        group = Suspects(nodes[main[0]].op, layers, main, names, passes, slow)
        yield sum(map(_lost_ms, rows)), group


def _of_regions(
    graph: Graph, key: str, regions: list[list[Node]], row_of: dict[str, Any], least_ms: float
) -> Iterator[tuple[float, Suspects]]:
    """Yield (total ms, `Suspects`) for the subgraphs that the pass `key` would replace.

    Each of `regions` lists the nodes of one subgraph, ending with the node that the pass matched.
    Nothing is yielded if they take less than `least_ms` in total.
    """

    def rows_of(*parts: list[Node]) -> list[Any]:
        rows = {row.Index: row for part in parts for n in part if (row := row_of.get(n.name))}
        return sorted(rows.values(), key=lambda row: -row.time_ms)

    regions.sort(key=lambda region: -_time_ms(rows_of(region)))
    regions = [x for x in regions if _time_ms(rows_of(x)) * UNLIKE >= _time_ms(rows_of(regions[0]))]
    if _time_ms(rows := rows_of(*regions)) < least_ms:
        return
    count = _count_to_extract(len(regions), lambda count: rows_of(*regions[:count]))
    ends, extracted = [region[-1].name for region in regions], rows_of(*regions[:count])
    layers = list(dict.fromkeys([*(row.layers[0] for row in rows), *ends]))
    names = _in_order(graph, {node for region in regions[:count] for node in region})
    ends = [name for name in names if name in ends]
    ops = some(op for row in extracted for op in row.layer_types[:1])
    main = [row.layers[0] for row in extracted]
    yield _time_ms(rows), Suspects(ops, layers, main, names, {key: ends}, False)


def _time_ms(rows: Iterable[Any]) -> float:
    return float(sum(row.time_ms for row in rows))


def _lost_ms(row: Any) -> float:
    guess = row.time_ms * (HEAVY_LOSS if is_heavy(row.op_type) else 1)
    return float(guess if pd.isna(row.lost_ms) else row.lost_ms)


def _around_the_worst(rows: list[Any]) -> list[Any]:
    """Return the slowest kernel in `rows`, and the kernels nearest to it in the list.

    The neighbors are included because a rewrite can also remove work between adjacent kernels.
    """
    worst = max(range(len(rows)), key=lambda at: rows[at].time_ms)
    nearest = [rows[at] for at in sorted(range(len(rows)), key=lambda at: abs(at - worst))]
    return nearest[: _count_to_extract(len(rows), lambda count: nearest[:count])]


def _count_to_extract(available: int, rows_of_first: Callable[[int], list[Any]]) -> int:
    """Return how many kernels or subgraphs to extract, within the limits on time and count."""
    counts = range(2, min(available, MAX_EXTRACTED) + 1)
    return max((n for n in counts if _time_ms(rows_of_first(n)) <= EXTRACTED_MS), default=1)
