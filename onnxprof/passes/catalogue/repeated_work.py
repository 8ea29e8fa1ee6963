"""Store the results that are the same in every call, and skip the work behind them.

Finds: `repeated_work` finds layers that depend only on sizes or on inputs that never change, if
    they take at least 3% of a call. An input counts as unchanging if it is the same in every sample
    checked (at least 3, at most 32) while another input varies. `fixed_sizes` finds arithmetic on
    shapes, in a model whose samples all have the same sizes.
Why it is slow: The runtime cannot fold these layers, since another call might differ.
Example: For `repeated_work`, Shape, Resize -> If(stored result, else Resize). For `fixed_sizes`,
    model -> If(model with the samples' sizes, else model), which doubles the file.
Leaves alone: Decoders. `repeated_work` leaves results over 64 MB, and stores an input's values in
    the file only with `--fix repeated_work`. `fixed_sizes` leaves models over 200 MB.
"""

from collections import defaultdict
from typing import Any

import numpy as np
from onnx import helper, numpy_helper

from onnxprof.errors import NothingToFix
from onnxprof.graph.builder import GraphBuilder, typed
from onnxprof.graph.graph import SMALL_ELEMENTS, Node
from onnxprof.graph.shapes import forget_shapes
from onnxprof.passes import control_flow
from onnxprof.passes.base import Effect, Pass, Screening
from onnxprof.passes.control_flow import copied, dims_of, inline_model, inputs_of, typed_like
from onnxprof.passes.editor import Editor
from onnxprof.profiler.diagnostics.repeated_work import find, has_steady_sizes, repeated_layers
from onnxprof.profiler.model_context import Match, ModelContext
from onnxprof.text import counted

# A result that is larger than this is computed again, not stored.
MAX_STORED_BYTES = 64_000_000
# A second copy of the graph holds the weights again, so it is only made of a model up to this size.
MAX_COPIED_BYTES = 200_000_000
# Fewer layers of shape arithmetic cost less than the If that would skip them.
MIN_SHAPE_LAYERS = 10


def apply(editor: Editor, nodes: list[Node]) -> None:
    graph = editor.graph
    repeated = repeated_layers(graph, editor.context.steady, editor.context.shapes_vary)
    seen = editor.observe(x for n in repeated for x in n.outputs if x in graph.shape_only)
    # Arithmetic on shapes stays outside, so that only the sizes which matter are tested.
    inside: dict[Any, frozenset[str]] = {}
    for node in repeated:
        producers = {name: graph.producer.get(name) for name in graph.dynamic_inputs(node)}
        small = all(x in seen and np.size(seen[x]) <= SMALL_ELEMENTS for x in node.outputs)
        if node.op not in ("Shape", "Size") and (not small or inside.keys() & producers.values()):
            roots = (inside.get(producer, {x}) for x, producer in producers.items())
            inside[node] = frozenset().union(*roots)
    results, groups = editor.results, defaultdict(list)
    for node, roots_of in inside.items():
        for name in filter(None, node.outputs):
            if name in results or not inside.keys() >= {*graph.consumers[name]}:
                groups[roots_of].append(name)
    seen = editor.observe(x for roots_of, names in groups.items() for x in (*roots_of, *names))
    added, stored, allowed = GraphBuilder(editor), dict[str, str](), set(nodes)
    for roots_of, names in groups.items():
        values = [seen[name] for name in (*roots_of, *names)]
        plain = all(isinstance(x, np.ndarray) and x.dtype.kind in "bif" for x in values)
        if not plain or sum(x.nbytes for x in values) > MAX_STORED_BYTES:
            continue
        if allowed.isdisjoint(graph.producer[name] for name in names):
            continue
        layers = (node for node in inside if inside[node] <= roots_of)
        general = copied(editor, layers, {name: seen[name].dtype for name in names})
        body = GraphBuilder(editor)
        constants = (body("Constant", value=numpy_helper.from_array(seen[x])) for x in names)
        known = body.body(map(typed, constants, (seen[name].dtype for name in names)))
        same = added.all_equal({name: seen[name] for name in sorted(roots_of)})
        added.add_multi("If", same, outputs=names, then_branch=known, else_branch=general)
        stored |= {name: editor.new_name("unread") for name in names}
    if not stored:
        raise NothingToFix("what it repeats is too small to matter, or too large to store")
    for proto in editor.proto.graph.node:
        proto.output[:] = [stored.get(name, name) for name in proto.output]
    control_flow.extend_model(editor, added)


def find_sizes(context: ModelContext) -> Match:
    """Match the layers that compute with shapes, if every sample has the same sizes."""
    outline, graph = context.model.outline, context.graph
    inputs = inputs_of(outline)
    free = any(isinstance(size, str) for value in inputs for size in dims_of(value))
    tensors = all(x.type.HasField("tensor_type") for x in (*inputs, *outline.graph.output))
    steady = has_steady_sizes(context) and not context.shapes_vary
    usable = context.on_cpu and context.model.weight_bytes <= MAX_COPIED_BYTES and free and tensors
    nodes = [node for node in graph.nodes if graph.is_shape_only(node)]
    enough = steady and usable and len(nodes) >= MIN_SHAPE_LAYERS
    return Match(nodes if enough else [], counted(len(nodes), "layer"))


def apply_sizes(editor: Editor, _: list[Node]) -> None:
    """Add an If that runs a fixed-shape copy of the graph when a call has the samples' shapes.

    The runtime can constant-fold the shape arithmetic in that copy.
    """
    graph, feed = editor.proto.graph, editor.observe([])
    shapes = {x.name: np.array(feed[x.name].shape, np.int64) for x in inputs_of(editor.proto)}
    ends, inner, outer = GraphBuilder(editor), GraphBuilder(editor), GraphBuilder(editor)
    general = helper.make_graph(graph.node, "body", [], [], graph.initializer)
    own = control_flow.rename_copy(editor, general)
    for value in graph.output:
        general.output.append(typed_like(ends("Identity", own.get(value.name, value.name)), value))
    general.node.extend(ends.pop_nodes())
    results = inline_model(editor, inner, {x: inner("Reshape", x, shapes[x]) for x in shapes})
    forget_shapes(special := inner.body(map(typed_like, results, graph.output)))
    same = outer.all_equal({outer("Shape", name): shape for name, shape in shapes.items()})
    outputs = [value.name for value in graph.output]
    outer.add_multi("If", same, outputs=outputs, then_branch=special, else_branch=general)
    control_flow.replace_model(editor, outer)


_SCREENING = Screening("with the sizes fixed")
PASSES = [
    Pass(
        "repeated_work",
        find,
        apply,
        Effect.EXACT_STORING_INPUTS,
        least_share=0.03,
        summary="Precompute the results that are the same in every call.",
    ),
    Pass(
        "fixed_sizes",
        find_sizes,
        apply_sizes,
        least_share=0.03,
        screening=_SCREENING,
        summary="Add a copy of the graph that is specialized for the samples' input shapes.",
    ),
]
