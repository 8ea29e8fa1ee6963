"""Chooses the kernels that are worth lifting out of a model, in groups of like ones."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import pandas as pd

from onnxprof.graph.graph import LOOPS, Graph, Node
from onnxprof.graph.op_types import ELEMENTWISE, is_heavy
from onnxprof.passes.base import Effect
from onnxprof.passes.layer_rewrites.layer import weight_shape
from onnxprof.passes.registry import PASSES
from onnxprof.profiler.diagnostic import WORTHWHILE
from onnxprof.profiler.diagnostics.slowest_operators import UNDER_PEAK
from onnxprof.profiler.kernel_rows import TINY_MS
from onnxprof.profiler.model_context import ModelContext
from onnxprof.text import some
from onnxprof.tuner.fixes import needs_screening

MOST_GROUPS = 8
UNLIKE = 20
# Of a group, neighbours of the worst are extracted until they take this long, or are this many.
EXTRACTED_MS, MOST_EXTRACTED = 15.0, 12
# A group that takes less than this would be lost in the cost of a call.
LEAST_MS = 0.05
# A kernel under this share of its ceiling has another cause than its merely slow neighbours.
FAR_UNDER = 0.1
# Without a ceiling, a convolution or a product is taken to lose this share of its time.
HEAVY_LOSS = 0.3
_SHAPING = ("axis", "axes", "strides", "kernel_shape", "mode", "perm")


@dataclass(frozen=True)
class Suspects:
    op: str
    # The main layer of each kernel in the group, and of those among them that are extracted.
    layers: list[str]
    extracted: list[str]
    # Every layer of the extracted model.
    region: list[str]
    # The passes to try on it with their layers, and whether it may be far under its ceiling.
    passes: dict[str, list[str]]
    slow: bool


def _kind(graph: Graph, node: Node, row: Any, rank: int) -> Hashable:
    weights = weight_shape(graph, node)
    groups = min(node.attributes.get("group", 1), 2), weights[1:2] == [1]
    window = len(weights), *weights[2:]
    speed = (row.ceiling_share < UNDER_PEAK) + (row.ceiling_share < FAR_UNDER)
    return node.op, rank, groups, window, speed, repr([node.attributes.get(x) for x in _SHAPING])


def _between(graph: Graph, region: set[Node]) -> set[Node]:
    """The elementwise layers that lead from one of these to another."""
    after, between = set(region), set[Node]()
    light = [node for node in graph.nodes if node.op in ELEMENTWISE and node not in region]
    for node in light:
        after |= {node} if not after.isdisjoint(map(graph.producer.get, node.inputs)) else set()
    for node in reversed(light):
        readers = graph.consumers.get(node.outputs[0], ())
        if node in after and any(each in region or each in between for each in readers):
            between.add(node)
    return between


def suspects(
    context: ModelContext, kernels: pd.DataFrame, explained: set[str], screening_only: bool
) -> list[Suspects]:
    """Those that lose most come first. The `explained` layers have a known cause already."""
    graph = context.graph
    nodes = {n.name: n for n in graph.nodes if not n.owner and n.name not in explained}
    every: list[Any] = list(kernels.itertuples())
    rows = [
        (row, kernel)
        for row, kernel in zip(every, context.measurement.kernels, strict=True)
        if row.layers and all(name in nodes for name in row.layers)
    ]
    screened = {
        key: (screening, set(rewrite.find(context).nodes))
        for key, rewrite in PASSES.items()
        if (screening := rewrite.screening) and screening.on_layers
    }
    matched = {key: found for key, (screening, found) in screened.items() if not screening.region}
    least_ms = max(WORTHWHILE * kernels["time_ms"].sum(), LEAST_MS)
    kinds, chosen = defaultdict(list), list[tuple[float, Suspects]]()
    for row, kernel in rows:
        if row.time_ms >= TINY_MS / 2 and (node := nodes[row.layers[0]]).op not in LOOPS | {"If"}:
            rank = len(kernel.inputs[0][1]) if kernel.inputs else 0
            kinds[_kind(graph, node, row, rank)].append(row)
    for group in (each for each in kinds.values() if _time_ms(each) >= least_ms):
        chosen += _of_kind(graph, nodes, group, matched)
    row_of = {name: row for row, _ in rows for name in row.layers}
    for key, (screening, ends) in screened.items():
        if screening.region:
            regions = [screening.region(graph, node) for node in nodes.values() if node in ends]
            chosen += _of_regions(graph, key, regions, row_of, least_ms)
    groups = [group for _, group in sorted(chosen, key=lambda pair: -pair[0])[:MOST_GROUPS]]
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
    """Kernels that are near their ceiling are only extracted if another form may beat that."""
    extracted = _around_the_worst(rows)
    layers, main = ([row.layers[0] for row in each] for each in (rows, extracted))
    passes = {
        key: names
        for key, fit in matched.items()
        if (names := [x for x in main if nodes[x] in fit])
    }
    slow = not any(row.ceiling_share >= UNDER_PEAK for row in rows)
    if slow or any(
        needs_screening(PASSES[key]) or PASSES[key].effect is Effect.LOSSY for key in passes
    ):
        region = {nodes[name] for row in extracted for name in row.layers}
        names = _in_order(graph, region | _between(graph, region))
        yield (
            sum(map(_lost_ms, rows)),
            Suspects(nodes[main[0]].op, layers, main, names, passes, slow),
        )


def _of_regions(
    graph: Graph, key: str, regions: list[list[Node]], row_of: dict[str, Any], least_ms: float
) -> Iterator[tuple[float, Suspects]]:
    """For a form that takes in other layers. Each region ends in the one that it replaces."""

    def rows_of(*some: list[Node]) -> list[Any]:
        rows = {row.Index: row for each in some for n in each if (row := row_of.get(n.name))}
        return sorted(rows.values(), key=lambda row: -row.time_ms)

    regions.sort(key=lambda region: -_time_ms(rows_of(region)))
    # Regions that cost far less than the worst are unlike it.
    regions = [x for x in regions if _time_ms(rows_of(x)) * UNLIKE >= _time_ms(rows_of(regions[0]))]
    if _time_ms(rows := rows_of(*regions)) < least_ms:
        return
    count = 1
    while (
        count < min(len(regions), MOST_EXTRACTED)
        and _time_ms(rows_of(*regions[: count + 1])) <= EXTRACTED_MS
    ):
        count += 1
    ends, extracted = [region[-1].name for region in regions], rows_of(*regions[:count])
    layers = list(dict.fromkeys([*(row.layers[0] for row in rows), *ends]))
    names = _in_order(graph, {node for region in regions[:count] for node in region})
    ends = [name for name in names if name in ends]
    ops = some(op for row in extracted for op in row.layer_types[:1])
    yield (
        _time_ms(rows),
        Suspects(ops, layers, [row.layers[0] for row in extracted], names, {key: ends}, False),
    )


def _time_ms(rows: Iterable[Any]) -> float:
    return float(sum(row.time_ms for row in rows))


def _lost_ms(row: Any) -> float:
    guess = row.time_ms * (HEAVY_LOSS if is_heavy(row.op_type) else 1)
    return float(guess if pd.isna(row.lost_ms) else row.lost_ms)


def _around_the_worst(rows: list[Any]) -> list[Any]:
    """Neighbours are extracted together, since a form can gain by what it saves between them."""
    worst = max(range(len(rows)), key=lambda at: rows[at].time_ms)
    nearest, count = sorted(range(len(rows)), key=lambda at: abs(at - worst)), 1
    while count < min(len(rows), MOST_EXTRACTED):
        if _time_ms(rows[at] for at in nearest[: count + 1]) > EXTRACTED_MS:
            break
        count += 1
    return [rows[at] for at in nearest[:count]]
