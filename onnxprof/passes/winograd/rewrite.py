"""Compute convolutions with fewer multiplications, by Winograd's method.

Finds: fp32 convolutions with one group, a kernel of 3 or more, and at least 16 channels.
Why it is slow: The CPU provider multiplies every weight by every pixel. A tile of 4×4 outputs of a
    3×3 convolution needs only a quarter of those multiplications.
Example: Conv -> Scan over blocks of tiles, with Gather and MatMuls in its body. `tune` times a few
    tile sizes for each layer. The model still takes any batch and image size. The rewritten
    weights are two to five times as large, and a NaN spreads to all outputs of its tile.
Leaves alone: Layers with computed weights, and those in an If or a Loop.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np

from onnxprof.graph.builder import GraphBuilder, typed
from onnxprof.graph.graph import Graph, Node
from onnxprof.graph.op_types import ACTIVATIONS
from onnxprof.graph.shapes import shape_of
from onnxprof.passes.base import Pass
from onnxprof.passes.editor import Editor
from onnxprof.passes.layer_rewrites.layer import weight_shape
from onnxprof.passes.quantization.converters import in_recent_opset
from onnxprof.passes.winograd.layout import Indexer, Layout
from onnxprof.passes.winograd.tiling import ConvAxis, Tiling, axes_of, ranked, worth_timing
from onnxprof.profiler.model_context import Match, ModelContext

# With fewer channels, the transforms cost more than the multiplications that they save.
MIN_CHANNELS = 16
# These compute each element from the elements at the same place, in whatever layout.
_CARRIED = ACTIVATIONS | {"Add", "Sub", "Mul", "Div", "Max", "Min", "Sum", "Erf", "Identity"}


def _axes(graph: Graph, node: Node) -> list[ConvAxis]:
    """Return a convolution's axes, or [] if this pass cannot rewrite it."""
    shape = weight_shape(graph, node)
    is_plain = node.attributes.get("group", 1) == 1 and 3 <= len(shape) <= 5 and not node.owner
    is_fixed = all(map(graph.is_fixed, filter(None, node.inputs[1:]))) and not graph.is_static(node)
    if not (is_plain and is_fixed and min(shape[:2]) >= MIN_CHANNELS):
        return []
    axes = axes_of(node, shape[2:])
    # An output that sees only padding is exactly the bias, without its neighbors' rounding.
    if any(max(axis.pads) > (axis.kernel - 1) * axis.dilation for axis in axes):
        return []
    return axes if any(axis.kernel > max(axis.stride, 2) for axis in axes) else []


def find(context: ModelContext) -> Match:
    nodes = context.nodes("Conv") if context.on_cpu else []
    return Match([node for node in nodes if _axes(context.graph, node)])


def _ranked(graph: Graph, node: Node, shape: Sequence[int]) -> list[tuple[float, Tiling]]:
    return ranked(_axes(graph, node), [max(n, 1) for n in shape], weight_shape(graph, node)[0])


def variants(graph: Graph, node: Node, shape: Sequence[int]) -> list[str]:
    return [msgspec.json.encode(x).decode() for x in worth_timing(_ranked(graph, node, shape))]


def _along(b: GraphBuilder, matrices: list[Any], x: str, at: int, before: list[int]) -> str:
    """Multiply axis `at` of `x` by its matrix. `before` holds the sizes of the axes before it."""
    matrix = matrices[at].astype(np.float32)
    return b("MatMul", matrix, b.reshape(x, math.prod(before[:at]), matrix.shape[1], -1))


def _transformed(weight: Any, matrices: Sequence[Any]) -> Any:
    """Return a matrix of [short filters × inputs, outputs] for each point of a tile."""
    # Each of `matrices` has the axes filter, point and tap, and so has their Kronecker product.
    whole = functools.reduce(np.kron, matrices).swapaxes(0, 1)
    taps = weight.reshape(*weight.shape[:2], -1).T.reshape(whole.shape[-1], -1)
    return (whole.astype(np.float32) @ taps).reshape(len(whole), -1, len(weight))


def _block(
    b: GraphBuilder, x: str, axes: Sequence[ConvAxis], tiling: Tiling, weight: Any, bias: Any
) -> str:
    """Compute the output rows of one block of tiles, from the gathered input rows `x`."""
    weights = _transformed(weight, [axis.transforms()[1] for axis in axes])
    tiled = [axis for axis in axes if axis.overlaps]
    to_points, _, to_outputs = map(list, zip(*map(ConvAxis.transforms, tiled), strict=True))
    points = [axis.points for axis in tiled]
    for at in range(len(tiled)):
        x = _along(b, to_points, x, at, points)
    if tiling.prepacked:
        x = b.reshape(x, -1, weights.shape[1])
        parts = b.split(x, [tiling.block] * len(weights))
        x = b("Concat", *map(functools.partial(b, "MatMul"), parts, weights), axis=0)
    else:
        x = b("MatMul", b.reshape(x, len(weights), tiling.block, -1), weights)
    for at in reversed(range(1, len(tiled))):
        x = _along(b, to_outputs, x, at, points)
    # The runtime folds this Tile when it loads the model.
    repeats = tiling.block * math.prod(axis.outputs for axis in tiled[1:])
    biases = [] if bias is None else [b("Tile", bias, [repeats])]
    return b("Gemm", to_outputs[0].astype(np.float32), b.reshape(x, points[0], -1), *biases)


class _Rewriter:
    """Rewrites convolutions, and keeps their results as rows through the elementwise layers."""

    def __init__(self, editor: Editor, tilings: dict[Node, Tiling]) -> None:
        self._editor, self._graph, self._tilings = editor, editor.graph, tilings
        self._indexer = Indexer(editor)
        # For a tensor: its copy as rows, and their layout.
        self._rows: dict[str, tuple[str, Layout]] = {}
        # The tensors that reach a rewritten convolution through elementwise layers alone.
        self._wanted: set[str] = set()
        for node in reversed(self._graph.nodes):
            if node in tilings or (node.op in _CARRIED and node.outputs[0] in self._wanted):
                self._wanted.update(node.inputs)

    def visit(self, node: Node) -> None:
        excluded = self._editor.context.excluded
        if node in self._tilings:
            self._convolution(node, self._tilings[node])
        elif node.op in _CARRIED and not node.owner and node.name not in excluded:
            self._elementwise(node)

    def _as_rows(self, name: str, rank: int) -> tuple[str, Layout]:
        if name not in self._rows:
            x = self._editor.move(name, rank, 1, -1)
            rows = self._editor("Flatten", x, axis=rank - 1)
            self._rows[name] = rows, self._indexer.channels_last(x, rank)
        return self._rows[name]

    def _with_zeros(self, rows: str) -> str:
        """Append a row of zeros, which the index -1 then reads."""
        return self._editor("Pad", rows, [0, 0, 1, 0])

    def _channels_last(self, rows: str, layout: Layout) -> str:
        if layout.tile:
            return self._editor("Gather", rows, self._indexer.rows(layout))
        return self._editor.reshape_exactly(rows, *layout.sizes, self._editor.sizes(rows, 1))

    def _finish(self, node: Node, rows: str, layout: Layout) -> None:
        """Replace a layer. If only rewritten layers read it, its usual layout is never computed."""
        self._rows[node.outputs[0]] = rows, layout
        plain = self._editor.move(self._channels_last(rows, layout), len(layout.sizes) + 1, -1, 1)
        self._editor.replace(node, plain, "Scan Conv" if node.op == "Conv" else "")

    def _convolution(self, node: Node, tiling: Tiling) -> None:
        editor, weight = self._editor, self._editor.value(node.inputs[1])
        bias = editor.value(node.inputs[2]) if node.input(2) else None
        axes = tuple(tiling.applied_to(axes_of(node, weight.shape[2:])))
        rows, source = self._as_rows(node.inputs[0], weight.ndim)
        target = self._indexer.after(source, axes, tiling.block)
        windows = self._indexer.windows(source, target, axes)
        padded = self._with_zeros(rows)
        body, window = GraphBuilder(editor), editor.new_name("window")
        block = _block(body, body("Gather", padded, window), axes, tiling, weight, bias)
        filters = math.prod(len(axis.starts) for axis in axes)
        shape = [math.prod(axis.points for axis in axes), tiling.block, filters]
        graph = body.body([typed(block, "f")], node.name, [typed(window, np.int64, shape)])
        blocks = editor("Scan", windows, num_scan_inputs=1, body=graph)
        self._finish(node, editor.reshape(blocks, -1, len(weight)), target)

    def _elementwise(self, node: Node) -> None:
        editor, names = self._editor, self._graph.dynamic_inputs(node)
        known = [self._rows[name][1] for name in names if name in self._rows]
        if not known:
            return
        layout = next((layout for layout in known if layout.tile), known[0])
        rank = len(layout.sizes) + 1
        constants = [name for name in node.inputs if name and name not in names]
        inputs: dict[str, Any] = {name: self._per_channel(name, rank) for name in constants}
        if any(value is None for value in inputs.values()):
            return
        if [other.sizes for other in known] == [layout.sizes] * len(names):
            inputs |= {name: self._in_layout(name, layout) for name in names}
            rows = editor.add_like(node, *(inputs.get(name, "") for name in node.inputs))
            self._finish(node, rows, layout)
        elif node.outputs[0] in self._wanted and all(self._has_rank(x, rank) for x in names):
            # Sizes that are not sure to be equal may broadcast, which needs the spatial axes.
            inputs |= {name: self._channels_last(*self._as_rows(name, rank)) for name in names}
            x = editor.add_like(node, *(inputs.get(name, "") for name in node.inputs))
            rows = editor("Flatten", x, axis=rank - 1)
            self._finish(node, rows, self._indexer.channels_last(x, rank))

    def _has_rank(self, name: str, rank: int) -> bool:
        if name in self._rows:
            return len(self._rows[name][1].sizes) + 1 == rank
        return len(shape_of(self._editor.context.sure_types, name) or ()) == rank

    def _in_layout(self, name: str, layout: Layout) -> str:
        rows, own = self._rows[name]
        if own == layout:
            return rows
        return self._editor("Gather", self._with_zeros(rows), self._indexer.reordering(own, layout))

    def _per_channel(self, name: str, rank: int) -> Any:
        """Return a constant as a scalar or a vector of channels, or None if it is neither."""
        if not self._graph.is_fixed(name) or (value := self._editor.value(name)).ndim > rank:
            return None
        channels = (1,) * (rank - value.ndim) + value.shape
        return None if value.size != channels[1] else value.ravel() if value.ndim else name


def _estimated(editor: Editor, nodes: list[Node]) -> dict[Node, Tiling]:
    """Choose tilings without timing. Layers that should lose are left out, unless all should."""
    seen = editor.observe(node.inputs[0] for node in nodes)
    best = {node: _ranked(editor.graph, node, seen[node.inputs[0]].shape)[0] for node in nodes}
    gaining = [node for node in nodes if best[node][0] < 1]
    return {node: best[node][1] for node in gaining or nodes}


def apply(editor: Editor, nodes: list[Node]) -> None:
    if chosen := editor.context.variants:
        tilings = {node: msgspec.json.decode(chosen[node.name], type=Tiling) for node in nodes}
    else:
        tilings = _estimated(editor, nodes)
    # An earlier pass may have given a layer other axes than those that it was timed with.
    tilings = {node: x for node, x in tilings.items() if x.fits(_axes(editor.graph, node))}
    editor.forget_unsure_sizes()
    rewriter = _Rewriter(editor, tilings)
    for node in editor.graph.nodes:
        rewriter.visit(node)


PASSES = [Pass("winograd", find, apply, gain=0.4, variants=variants, prepare=in_recent_opset)]
