"""Work that is the same in every call, as it depends only on sizes or inputs that never change.

Both fixes test that in each call, and fall back to the general form.
"""

from collections import defaultdict
from typing import Any

import numpy as np

from onnxprof.errors import NothingToFix
from onnxprof.graph.file import graphs
from onnxprof.graph.graph import SMALL_ELEMENTS, Node
from onnxprof.graph.shapes import forget_shapes
from onnxprof.passes.base import Effect, Pass, Screening
from onnxprof.passes.control_flow import (
    Nodes,
    branch,
    copied,
    dims_of,
    inputs_of,
    rename,
    typed,
    typed_like,
)
from onnxprof.passes.editor import Editor
from onnxprof.profiler.diagnostics.repeated_work import find, has_steady_sizes, repeated_layers
from onnxprof.profiler.model_context import Match, ModelContext
from onnxprof.text import counted

# A result that is larger than this is computed again, not stored.
MOST_STORED_BYTES = 64_000_000
# A second copy of the graph holds the weights again, so it is only made of a model up to this size.
MOST_COPIED_BYTES = 200_000_000
# Fewer layers of shape arithmetic cost less than the If that would skip them.
LEAST_SHAPE_LAYERS = 10


def apply(editor: Editor, nodes: list[Node]) -> None:
    graph = editor.graph
    repeated = repeated_layers(graph, editor.context.steady, editor.context.shapes_vary)
    seen = editor.observe(x for n in repeated for x in n.outputs if x in graph.shape_only)
    # Arithmetic on shapes stays outside, so that only the sizes which matter are tested.
    inside: dict[Any, frozenset[str]] = {}
    for node in repeated:
        makers = {name: graph.producer.get(name) for name in graph.dynamic_inputs(node)}
        small = all(x in seen and np.size(seen[x]) <= SMALL_ELEMENTS for x in node.outputs)
        if node.op not in ("Shape", "Size") and (not small or inside.keys() & makers.values()):
            roots = (inside.get(maker, {x}) for x, maker in makers.items())
            inside[node] = frozenset().union(*roots)
    results, groups = editor.results, defaultdict(list)
    for node, roots_of in inside.items():
        for name in filter(None, node.outputs):
            if name in results or not inside.keys() >= {*graph.consumers[name]}:
                groups[roots_of].append(name)
    seen = editor.observe(x for roots_of, names in groups.items() for x in (*roots_of, *names))
    added, stored, allowed = [], dict[str, str](), set(nodes)
    for roots_of, names in groups.items():
        values = [seen[name] for name in (*roots_of, *names)]
        plain = all(isinstance(x, np.ndarray) and x.dtype.kind in "bif" for x in values)
        if not plain or sum(x.nbytes for x in values) > MOST_STORED_BYTES:
            continue
        if allowed.isdisjoint(graph.producer[name] for name in names):
            continue
        test, known = Nodes(editor), Nodes(editor)
        layers = (node for node in inside if inside[node] <= roots_of)
        general = copied(editor, layers, {name: seen[name] for name in names})
        outputs = [typed(known.constant(seen[name]), seen[name]) for name in names]
        same = test.all_equal({name: seen[name] for name in sorted(roots_of)})
        test(
            "If",
            same,
            outputs=names,
            then_branch=branch(known.nodes, outputs),
            else_branch=general,
        )
        added += test.nodes
        stored |= {name: editor.new_name("unread") for name in names}
    if not added:
        raise NothingToFix("what it repeats is too small to matter, or too large to store")
    for each in editor.proto.graph.node:
        each.output[:] = [stored.get(name, name) for name in each.output]
    editor.proto.graph.node.extend(added)
    editor.open(editor.proto)


def find_sizes(context: ModelContext) -> Match:
    inputs, graph = inputs_of(context.model.outline), context.graph
    free = any(isinstance(size, str) for value in inputs for size in dims_of(value))
    tensors = all(
        x.type.HasField("tensor_type") for x in (*inputs, *context.model.outline.graph.output)
    )
    usable = (
        has_steady_sizes(context)
        and context.on_cpu
        and context.model.weight_bytes <= MOST_COPIED_BYTES
    )
    nodes = [node for node in graph.nodes if node.outputs[0] in graph.shape_only]
    enough = (
        usable and not context.shapes_vary and free and tensors and len(nodes) >= LEAST_SHAPE_LAYERS
    )
    return Match(nodes if enough else [], counted(len(nodes), "layer"))


def apply_sizes(editor: Editor, _: list[Node]) -> None:
    """Once its inputs have fixed shapes, the runtime folds the rest by itself."""
    graph, feed = editor.proto.graph, editor.observe([])
    shapes = {x.name: np.array(feed[x.name].shape, np.int64) for x in inputs_of(editor.proto)}
    general = branch(graph.node, [])
    general.initializer.extend(graph.initializer)
    names = [x.name for scope in graphs(general) for x in scope.initializer]
    names += [x for node in general.node for x in node.output if x]
    own = {name: editor.new_name("general") for name in names}
    rename(general, own)
    for node in (node for scope in graphs(general) for node in scope.node):
        node.name = editor.new_name(node.name)
    last, inner, outer = Nodes(editor), Nodes(editor), Nodes(editor)
    general.output.extend(
        typed_like(last("Identity", own.get(x.name, x.name)), x) for x in graph.output
    )
    general.node.extend(last.nodes)
    results = inner.take_model(
        {name: inner("Reshape", name, shape) for name, shape in shapes.items()}
    )
    special = branch(inner.nodes, map(typed_like, results, graph.output))
    special.initializer.extend(graph.initializer)
    forget_shapes(special)
    same = outer.all_equal({outer("Shape", name): shape for name, shape in shapes.items()})
    outer(
        "If", same, outputs=[x.name for x in graph.output], then_branch=special, else_branch=general
    )
    outer.become_model()


PASSES = [
    Pass("repeated_work", find, apply, Effect.EXACT_STORING_INPUTS, least_share=0.03),
    Pass(
        "fixed_sizes",
        find_sizes,
        apply_sizes,
        least_share=0.03,
        screening=Screening("with the sizes fixed"),
    ),
]
