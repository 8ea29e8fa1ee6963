"""Run the copies of a subgraph that stand side by side as one batched subgraph.

Finds: Four or more copies of a subgraph, such as one for each column or each head.
Why it is slow: Every copy launches its own small kernels.
Example: 8 × (MatMul, Tanh) -> Concat, MatMul, Tanh, Split.
Leaves alone: Copies whose shapes agree on your samples but could differ in another call. Two
    inputs can differ even where their dynamic dimensions have the same name.
"""

import contextlib
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx

from onnxprof.errors import NothingToFix
from onnxprof.graph.builder import MIN_OPSET
from onnxprof.graph.graph import Graph, Node
from onnxprof.graph.shapes import Type, shape_of
from onnxprof.passes.base import CannotRewrite, Pass, Screening, require
from onnxprof.passes.batcher import Batcher, Value, can_batch, data_inputs, rank_of
from onnxprof.passes.control_flow import dims_of, inputs_of
from onnxprof.passes.editor import Editor
from onnxprof.passes.linear_models import linear_model_key, standardize
from onnxprof.profiler.diagnostic import WORTHWHILE
from onnxprof.profiler.model_context import Match, ModelContext
from onnxprof.text import counted, some

# With fewer, stacking the inputs and splitting the results costs what the merge saves.
MIN_COPIES = 4


def _slice_range(graph: Graph, node: Node, types: Mapping[str, Type]) -> tuple[int, range] | None:
    """Return a Slice's axis and the indices that it keeps, or None if they can vary by call."""
    given = [graph.small_values.get(graph.origin(name)) for name in node.inputs[1:]]
    if node.op != "Slice" or any(value is None or value.size != 1 for value in given) or not given:
        return None
    start, end, *rest = (int(np.ravel(value or 0)[0]) for value in given)
    axis, step = (*rest, *(0, 1)[len(rest) :])
    shape = shape_of(types, node.inputs[0])
    if not shape or shape[axis] < 0:
        return None
    return axis % len(shape), range(shape[axis])[start:end:step]


def _is_even_split(graph: Graph, node: Node) -> bool:
    """Return whether a layer splits data, and not a shape, into parts of equal size."""
    if node.op != "Split" or graph.is_shape_only(node):
        return False
    sizes = node.attributes.get("split", graph.small_values.get(node.inputs[-1], ()))
    return len(set(np.ravel(sizes).tolist())) == 1


def similar_layers(
    graph: Graph, proto: onnx.ModelProto, types: Mapping[str, Type], untied: Iterable[str] = ()
) -> list[list[Node]]:
    """Group the layers that apply the same operation to inputs of the same shape, in run order.

    No layer in a group reads another, so one node can compute them all. The model inputs named in
    `untied` are never assumed to share a shape, even if their axes have the same names.
    """
    numbers: dict[Hashable, int] = {}
    # Sizes without a name may differ between two inputs.
    keys: dict[str, Hashable] = {
        value.name: value.type.SerializeToString()
        for value in proto.graph.input
        if value.type.tensor_type.HasField("shape") and not {"", "?"} & {*dims_of(value)}
    }
    keys |= {name: name for name in (*graph.replaceable, *untied)}

    def key(name: str, by_value: bool) -> Hashable:
        source = graph.origin(name) if graph.is_fixed(name) else name
        if by_value and source in graph.small_values and graph.is_fixed(source):
            return repr(graph.constants[source]), repr(graph.small_values[source].tolist())
        if by_value and name not in graph.shape_only:
            return name
        kind, shape = types.get(name, ("", None))
        if graph.is_fixed(name) and shape is not None and -1 not in shape:
            return kind, *shape
        return keys.get(name, name)

    groups: dict[int, list[Node]] = defaultdict(list)
    for node in (n for n in graph.nodes if not n.owner and not graph.is_static(n)):
        # What is computed from shapes is only alike if it is equal.
        on_shapes = graph.is_shape_only(node) and node.op != "Shape"
        data = 0 if on_shapes else data_inputs(node)
        inputs = [key(name, place >= data) for place, name in enumerate(node.inputs)]
        if (cut := _slice_range(graph, node, types)) and data:
            inputs[1:] = [cut[0], len(cut[1])]
        linear = linear_model_key(node)
        what = node.op, linear or repr(sorted(node.attributes.items())), len(node.outputs), *inputs
        number = numbers.setdefault(what if linear or can_batch(node) else node, len(numbers))
        groups[number].append(node)
        even = _is_even_split(graph, node)
        keys |= {name: (number, 0 if even else at) for at, name in enumerate(node.outputs)}
    return [nodes for nodes in groups.values() if len(nodes) >= MIN_COPIES]


def find(context: ModelContext) -> Match:
    if not context.on_cpu or context.generation or context.opset < MIN_OPSET:
        return Match([])
    graph = context.graph
    groups = similar_layers(graph, context.model.outline, context.sure_types)
    groups = [nodes for nodes in groups if not graph.is_shape_only(nodes[0])]
    if not groups:
        return Match([])
    copies = Counter(map(len, groups)).most_common(1)[0][0]
    repeats = [nodes for nodes in groups if not len(nodes) % copies]
    size = counted(sum(map(len, repeats)) // copies, "layer")
    detail = f"{copies:,} copies of {size} ({some([nodes[0].op for nodes in repeats])})"
    return Match([node for nodes in groups for node in nodes], detail)


class _Merger:
    """Adds one batched layer to the editor for each group of layers that are alike."""

    def __init__(self, editor: Editor, seen: Mapping[str, Any]) -> None:
        self._editor, self._graph, self._seen = editor, editor.graph, seen
        # For a tensor of a merged layer: the value of all its copies, its place, and their number.
        self._merged: dict[str, tuple[Value, int, int]] = {}
        # For a tensor of copies that compute the very same value: that of the first copy.
        self._equal: dict[str, str] = {}

    def _stacked(self, b: Batcher, names: Sequence[str]) -> Value:
        """Stack the named tensors on a new first axis. If they are all equal, return just one."""
        if not names[0]:
            return Value("")
        first, rank = names[0], rank_of(self._seen[names[0]])
        distinct = {self._equal.get(name, name) for name in names}
        if len(distinct) == 1 or first in self._graph.shape_only:
            return Value(first, rank)
        if all(map(self._graph.is_fixed, names)):
            arrays = np.stack([self._editor.value(name) for name in names])
            same = (arrays == arrays[:1]).all()
            return Value(first, rank) if same else Value(self._editor.constant(arrays), rank, True)
        sources = [self._merged.get(name) for name in names]
        if all(sources) and len({source[0] for source in sources if source}) == 1:
            indices = [source[1] for source in sources if source]
            value, _, count = self._merged[first]
            in_order = indices == list(range(count))
            return value if in_order else Value(b("Gather", value.name, indices), rank, True)
        if not rank:
            return Value(b("Concat", *(b.unsqueeze(x, 0) for x in names), axis=0), 0, True)
        joined = b("Concat", *names, axis=0)
        return Value(b.reshape_exactly(joined, len(names), b("Shape", first)), rank, True)

    def merge(self, nodes: list[Node]) -> None:
        b, first = Batcher(self._editor, len(nodes)), nodes[0]
        ranks = [rank_of(self._seen[name]) if name else 0 for name in first.outputs]
        columns = list(zip(*(node.inputs for node in nodes), strict=True))
        cuts = [_slice_range(self._graph, node, self._editor.context.sure_types) for node in nodes]
        if cuts[0] and len(set(cuts)) > 1:
            require(all(cuts))
            indices = Value(self._editor.constant([list(c[1]) for c in cuts if c]), 1, True)
            gather = Node("", first.name, "Gather", ("", ""), ("",), {"axis": cuts[0][0]})
            made = b.step(gather, [self._stacked(b, columns[0]), indices], ranks)
        else:
            made = b.step(first, [self._stacked(b, names) for names in columns], ranks)
        if not any(result.stacked for result in made):
            for node in nodes:
                self._equal |= dict(zip(node.outputs, first.outputs, strict=True))
        require(all(result.stacked for result in made) and all(all(n.outputs) for n in nodes))
        for value, names in zip(made, zip(*(n.outputs for n in nodes), strict=True), strict=True):
            self._merged |= {name: (value, at, len(names)) for at, name in enumerate(names)}
            self._unstack(b, value, names)
        self._editor.include(b)

    def join(self, concat: Node) -> None:
        """Compute a Concat of all the copies from their stacked tensor, without splitting that."""
        require(concat.inputs[0] in self._merged)
        value, _, count = self._merged[concat.inputs[0]]
        in_order = [(value, at, count) for at in range(count)]
        require([self._merged.get(name) for name in concat.inputs] == in_order)
        editor, axis = self._editor, concat.attributes["axis"] % value.rank
        joined = editor.merge_axes(editor.move(value.name, value.rank + 1, 0, axis), axis)
        editor.add_multi("Identity", joined, outputs=concat.outputs)

    def _unstack(self, b: Batcher, value: Value, names: Sequence[str]) -> None:
        """Split a stacked tensor on its first axis, into tensors that have the given `names`.

        If nothing reads those tensors, the Split is removed later.
        """
        if not value.rank:
            for place, name in enumerate(names):
                b.add_multi("Gather", value.name, place, outputs=[name])
            return
        flat = b.merge_axes(value.name, 0)
        count = {"num_outputs": len(names)} if self._editor.opset >= 18 else {}
        b.add_multi("Split", flat, outputs=names, **count)


def _untied(editor: Editor) -> set[str]:
    """Find the inputs that can differ in size from another input with the same declared shape."""
    inputs, untied = inputs_of(editor.proto), set[str]()
    declared = Counter(value.type.SerializeToString() for value in inputs)
    axes = [
        (value.name, axis)
        for value in inputs
        for axis, size in enumerate(dims_of(value))
        if size and isinstance(size, str) and declared[value.type.SerializeToString()] > 1
    ]
    if not axes:
        return untied
    session, feed = editor.session(log_severity_level=4), editor.observe([])
    for name, axis in axes:
        # Where the usual size is 1, the other inputs are the ones that would be broadcast.
        for size in {1, feed[name].shape[axis] + 1} - {feed[name].shape[axis]}:
            with contextlib.suppress(Exception):
                session.run(None, feed | {name: feed[name].take(range(size), axis, mode="wrap")})
                untied.add(name)
    return untied


def _groups(editor: Editor, chosen: set[str]) -> list[list[Node]]:
    """Return the groups of `chosen` layers that can each be merged into one batched layer.

    Linear models from `ai.onnx.ml` are first rewritten with standard operators.
    """
    left_alone = {node.name for node in editor.graph.nodes} - chosen
    untied = _untied(editor)

    def allowed() -> list[list[Node]]:
        groups = similar_layers(editor.graph, editor.proto, editor.context.sure_types, untied)
        return [group for group in groups if left_alone.isdisjoint(node.name for node in group)]

    if linear := [group for group in allowed() if not can_batch(group[0])]:
        seen = editor.observe(group[0].inputs[0] for group in linear)
        for group in linear:
            for node in group if seen[group[0].inputs[0]].ndim == 2 else ():
                standardize(editor, node)
        editor.reopen()
    return allowed()


def apply(editor: Editor, nodes: list[Node]) -> None:
    editor.forget_unsure_sizes()
    groups = _groups(editor, {node.name for node in nodes})
    seen = editor.observe(x for group in groups for x in (*group[0].inputs, *group[0].outputs))
    merger, added, gone = _Merger(editor, seen), [], set()
    for group in groups:
        with contextlib.suppress(CannotRewrite):
            merger.merge(group)
            added += editor.pop_nodes(group[0].name)
            gone |= {node.name for node in group}
    if not gone:
        raise NothingToFix("the copies differ in more than their values")
    for node in editor.graph.nodes:
        with contextlib.suppress(CannotRewrite):
            require(node.op == "Concat" and not node.owner and node.name not in gone)
            require(node.name not in editor.context.excluded)
            merger.join(node)
            added += editor.pop_nodes(node.name)
            gone.add(node.name)
    kept = [node for node in editor.proto.graph.node if node.name not in gone]
    del editor.proto.graph.node[:]
    editor.proto.graph.node.extend([*kept, *added])
    editor.open(editor.proto)


_SCREENING = Screening("with the copies merged into one batched subgraph")
PASSES = [Pass("merge_copies", find, apply, least_share=WORTHWHILE, screening=_SCREENING)]
