"""Simplify the layers that only move values, or pick some of them.

Finds: Chains of such layers, lookups written the long way, and slices that drop most of a result.
Why it is slow: Each layer copies its whole tensor, or computes values that are then dropped.
Example: Transpose, Slice, Concat -> Gather.
"""

import math
from typing import Any

import numpy as np

from onnxprof.graph.dependencies import region_inputs
from onnxprof.graph.graph import Graph, Node
from onnxprof.graph.op_types import BATCHED_GATHER_OPSET, ELEMENTWISE, VIEWS
from onnxprof.passes.base import require
from onnxprof.passes.layer_rewrites.layer import Layer, layer_rewrite, passes_in, weight_shape
from onnxprof.profiler.model_context import made_by

_RESHAPING = VIEWS - {"Shape", "Size", "Dropout"}
# Each operator with the inputs whose values it moves. Concat moves them all.
_MOVED: dict[str, tuple[int, ...]] = dict.fromkeys(["ScatterND", "ScatterElements"], (0, 2))
_MOVED |= dict.fromkeys([*_RESHAPING, "Transpose", "Slice", "Split", "Expand", "Tile", "Pad"], (0,))
_MOVED |= dict.fromkeys("Gather GatherND GatherElements DepthToSpace SpaceToDepth".split(), (0,))
MOVES = frozenset({*_MOVED, "Concat"})
# Floats count exactly up to here.
MAX_VALUES = 2**24
# An index table with more entries than this is too large to store.
MAX_INDICES = 2**21


def _ends_moves(graph: Graph, node: Node) -> bool:
    """Return whether a layer is the last in a chain of layers such as Transpose, Slice and Concat.

    A lone layer that only reshapes does not count.
    """
    readers = graph.consumers.get(node.outputs[0], ())
    is_last = not readers or any(reader.op not in MOVES | {"Shape"} for reader in readers)
    works = node.op not in _RESHAPING or bool(made_by(graph, node.inputs[0], *MOVES))
    return is_last and works and len(node.outputs) == 1


def _source_indices(layer: Layer) -> tuple[list[str], Any]:
    """Return a data-movement chain's source tensors, and where each output element comes from.

    That is an index into the flattened sources, found by running the chain on the indices.
    """
    graph, seen, sources = layer.graph, layer.seen, {}
    outside = region_inputs(graph, layer.region)
    for node in layer.region:
        require(node.attributes.get("reduction", "none") == "none")
        for place, name in enumerate(node.inputs):
            if place not in _MOVED.get(node.op, [place]):
                require(not name or graph.is_fixed(name) or name in graph.shape_only)
            elif name in outside or name in graph.static:
                sources[name] = seen[name]
    starts = np.cumsum([0, *(source.size for source in sources.values())])
    require(starts[-1] < MAX_VALUES and all(x.dtype == np.float32 for x in sources.values()))
    # They are negative, so that the zeros of a Pad cannot be taken for one.
    ids = {
        name: -np.arange(start + 1, start + 1 + x.size, dtype=np.float32).reshape(x.shape)
        for start, (name, x) in zip(starts, sources.items(), strict=False)
    }
    read = {name: seen[name] for node in layer.region for name in node.inputs if name}
    indices = -layer.editor.run(layer.region, {**read, **ids})[layer.original.outputs[0]] - 1
    filled = any(node.op == "Pad" and node.input(2) for node in layer.region)
    require(indices.size and indices.min() >= 0 and not filled)
    return list(sources), indices.astype(np.int64)


@layer_rewrite(
    MOVES, "as one Gather, or as nothing where the layers cancel out", _ends_moves, MOVES
)
def moves_as_one(layer: Layer) -> str:
    """Replace a chain of data-movement layers with at most one Gather. Tile, Slice -> Gather."""
    layer.only_at_sample_shapes()
    sources, indices = _source_indices(layer)
    shape, indices, start, kept = indices.shape, indices.ravel(), 0, list[str]()
    for name in sources:
        size = layer.seen[name].size
        if ((start <= indices) & (indices < start + size)).any():
            kept, start = [*kept, name], start + size
        else:
            indices = np.where(indices < start, indices, indices - size)
    flat = [layer.reshape(name, -1) for name in kept]
    values = layer("Concat", *flat, axis=0) if flat[1:] else flat[0]
    # The longest runs that stay together are moved whole.
    breaks = np.flatnonzero(np.diff(indices) != 1) + 1
    common = int(np.gcd.reduce([*breaks, *indices[breaks]] or [0]))
    run = math.gcd(start, len(indices), int(indices[0]), common)
    if run < start or len(indices) != start:
        require(len(indices) // run <= MAX_INDICES)
        runs = (indices[::run] // run).astype(np.int32)
        values = layer("Gather", layer.reshape(values, -1, run), runs)
    return layer.reshape(values, *shape)


def _is_nearest(_: Graph, node: Node) -> bool:
    return bool(node.attributes.get("mode", "nearest") == "nearest")


@layer_rewrite("Resize", "as plain repetition by a whole factor", _is_nearest)
def resize_as_repeats(layer: Layer) -> str:
    """Set a Resize that only repeats values to asymmetric mode. half_pixel -> asymmetric."""
    layer.only_at_sample_shapes()
    graph, x, y = layer.graph, layer.seen[layer.x], layer.seen[layer.original.outputs[0]]
    require(all(graph.is_fixed(n) or n in graph.shape_only for n in layer.original.inputs[1:] if n))
    require(x.size and x.size < MAX_VALUES and x.dtype == np.float32)
    ids = np.arange(x.size, dtype=np.float32).reshape(x.shape)
    made = layer.editor.run(layer.region, {**layer.seen, layer.x: ids})[layer.original.outputs[0]]
    factors = np.floor_divide(y.shape, x.shape)
    for axis, factor in enumerate(factors):
        ids = ids.repeat(factor, axis)
    require(np.array_equal(made, ids))
    how = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    return layer("Resize", layer.x, np.zeros(0, np.float32), factors.astype(np.float32), **how)


@layer_rewrite(
    "GatherElements",
    "for whole rows, without the expanded index",
    lambda g, n: made_by(g, n.inputs[1], "Expand", "Tile"),
    ("Expand", "Tile"),
)
def whole_rows(layer: Layer) -> str:
    """Select whole rows by the index before it is expanded. Expand, GatherElements -> GatherND."""
    # ScatterElements has no such rewrite: on several threads, ScatterND loses repeated updates.
    layer.only_at_sample_shapes()
    graph, seen, expand = layer.graph, layer.seen, layer.graph.producer[layer.operand(1)]
    require(expand in layer.region and layer.opset >= BATCHED_GATHER_OPSET)
    require(graph.is_fixed(expand.inputs[1]) or expand.inputs[1] in graph.shape_only)
    axis = layer["axis", 0] % layer.rank
    data, wide = seen[layer.x].shape, seen[layer.operand(1)].shape
    own = ((1,) * layer.rank + seen[expand.inputs[0]].shape)[-layer.rank :]
    require(set(own[axis + 1 :]) == {1} and data[axis + 1 :] == wide[axis + 1 :])
    require(data[:axis] == wide[:axis] and own[axis] == wide[axis])
    require(all(size in (1, full) for size, full in zip(own, wide, strict=True)))
    indices = layer.reshape(layer.cast(expand.inputs[0], np.int64), *own[: axis + 1], 1)
    indices = layer("Expand", indices, [*wide[: axis + 1], 1])
    return layer("GatherND", layer.x, indices, batch_dims=axis)


@layer_rewrite(
    "MatMul",
    "as a Gather of rows, without the one-hot vectors",
    lambda g, n: made_by(g, n.inputs[0], "OneHot") and len(weight_shape(g, n)) == 2,
    ("OneHot",),
)
def one_hot_as_gather(layer: Layer) -> str:
    """Replace a MatMul of one-hot vectors with a table lookup. OneHot, MatMul -> Gather."""
    hot, table = layer.graph.producer[layer.x], layer.weight(1)
    require(hot.attributes.get("axis", -1) in (-1, layer.rank - 1))
    require(layer.graph.is_fixed(hot.inputs[2]))
    require(layer.editor.value(hot.inputs[2]).tolist() == [0, 1])
    # An index that is out of range gives zeros. Here it gets a row of them after the table.
    size, indices = np.int64(len(table)), layer.cast(hot.inputs[0], np.int64)
    indices = layer("Where", layer("Less", indices, 0), layer("Add", indices, size), indices)
    outside = layer("Or", layer("Less", indices, 0), layer("Greater", indices, size))
    return layer("Gather", np.pad(table, [(0, 1), (0, 0)]), layer("Where", outside, size, indices))


_BY_ROW = ELEMENTWISE | {"MatMul", "LayerNormalization", "ReduceMean"}


def _cuts_a_result(graph: Graph, node: Node) -> bool:
    readers = (reader for reader in graph.consumers[node.inputs[0]] if reader.op != "Shape")
    return bool(made_by(graph, node.inputs[0], *_BY_ROW)) and list(readers) == [node]


@layer_rewrite(
    "Slice Gather",
    "with the Slice or Gather done first, so that dropped values are not computed",
    _cuts_a_result,
    _BY_ROW,
)
def cut_first(layer: Layer) -> str:
    """Slice or Gather earlier, so dropped values are not computed. Relu, Slice -> Slice, Relu."""
    node, seen, graph = layer.original, layer.seen, layer.graph
    if node.op == "Slice":
        require(layer.operand(3) and layer.weight(3).size == 1)
        axis = layer.weight(3).item() % layer.rank - layer.rank
    else:
        require(seen[layer.operand(1)].ndim <= 1)
        axis = layer["axis", 0] % layer.rank - layer.rank
    size, cuts, whole = seen[layer.x].shape[axis], dict[str, str](), list[str]()
    require(2 * seen[node.outputs[0]].size <= seen[layer.x].size)

    def picked(name: str) -> str:
        if node.op == "Gather":
            return layer("Gather", name, layer.reshape(layer.operand(1), -1), axis=axis)
        return layer.like(name, *node.inputs[1:3], layer.weight(3) * 0 + axis)

    def cut(name: str) -> str:
        if not name or seen[name].ndim < -axis or layer.declared(name)[axis] == 1:
            return name
        require(seen[name].shape[axis] == size)
        if name not in cuts:
            producer = graph.producer.get(name)
            inputs = cut_inputs(producer) if producer and producer in layer.region else None
            cuts[name] = layer.add_like(producer, *inputs) if producer and inputs else picked(name)
            whole.extend([] if inputs else [name])
        return cuts[name]

    def cut_inputs(producer: Node) -> list[str] | None:
        """Apply the Slice or Gather to a layer's inputs. None if that would change its result."""
        first, *rest = producer.inputs
        if producer.op in ELEMENTWISE:
            return list(map(cut, producer.inputs))
        if producer.op == "MatMul" and len(weight_shape(graph, producer)) == 2:
            return [first, picked(rest[0])] if axis == -1 else [cut(first), *rest]
        given = producer.attributes.get("axes", [producer.attributes.get("axis", -1)])
        on_last = producer.op != "MatMul" and list(given) in ([-1], [seen[first].ndim - 1])
        keeps_axis = "axes" in producer.attributes and producer.attributes.get("keepdims", 1)
        plain = producer.op == "LayerNormalization" or keeps_axis
        by_row = on_last and plain and axis < -1 and not producer.outputs[1:]
        return [cut(first), *rest] if by_row else None

    y = cut(layer.x)
    require(len(cuts) > 1 or graph.producer[layer.x].op == "MatMul")
    # In another call, one of them might have a size of 1 there and be broadcast.
    if any(layer.declared(name)[axis] < 0 for name in whole):
        sizes = [layer.test("Gather", layer.test("Shape", name), axis) for name in whole]
        for other in sizes[1:]:
            layer.only_if(layer.test("Equal", sizes[0], other))
    return layer.squeeze(y, axis) if node.op == "Gather" and not seen[layer.operand(1)].ndim else y


PASSES = passes_in(globals())
