"""Run all the steps of a Loop or Scan at once.

Finds: A Loop or Scan whose steps do not depend on each other.
Why it is slow: Every step launches its own small kernels. One batched step takes more memory.
Example: Loop(Gather, MatMul, Tanh) -> Gather, MatMul, Tanh, each with an axis for the steps.
Leaves alone: A loop that can end early, or is inside another.
"""

import contextlib
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import numpy as np
import onnx

from onnxprof.errors import NothingToFix
from onnxprof.graph.builder import MIN_OPSET
from onnxprof.graph.file import bodies
from onnxprof.graph.graph import LOOPS, RANDOM, Graph, Node
from onnxprof.passes.base import CannotRewrite, Pass, Screening, require
from onnxprof.passes.batcher import Batcher, Value, can_batch, rank_of
from onnxprof.passes.catalogue.scan_outputs import appended, update_chain
from onnxprof.passes.editor import Editor
from onnxprof.passes.layer_rewrites.layer import LayerMatcher
from onnxprof.passes.layer_rewrites.matmul import broadcast_as_product
from onnxprof.profiler.model_context import Match, ModelContext, loop_steps
from onnxprof.text import some


@dataclass(frozen=True)
class _LoopBody:
    """The body of a Loop or Scan whose iterations are independent, with its own tensor names."""

    body: onnx.GraphProto
    # For each state: its name, its first value, and the layer that adds to it if it changes.
    states: list[tuple[str, str, Node | None]]
    nodes: list[Node]
    results: list[str]


def _independent(graph: Graph, proto: onnx.NodeProto, loop: Node) -> _LoopBody:
    """Describe a loop's body. Raise `CannotRewrite` if its steps are chained or can end early."""
    ((_, body),) = bodies(proto)
    inputs, outputs = ([value.name for value in side] for side in (body.input, body.output))
    firsts = loop.inputs[: len(loop.inputs) - loop.attributes.get("num_scan_inputs", 0)]
    if loop.op == "Loop":
        require(loop.inputs[0])
        for cond in filter(None, (loop.inputs[1], graph.origin(outputs[0], "Cast"))):
            constant = graph.small_values.get(graph.origin(cond, "Cast"), False)
            require(cond == inputs[1] or (np.all(constant) and graph.is_fixed(cond)))
        inputs, outputs, firsts = inputs[2:], outputs[1:], firsts[2:]
    nodes, states = [node for node in graph.nodes if node.owner is loop], []
    for name, following, first in zip(inputs, outputs, firsts, strict=False):
        accumulator = None
        if graph.origin(following) != name:
            accumulator, *copies = update_chain(graph, name, following, outputs)
            nodes = [node for node in nodes if node not in (accumulator, *copies)]
        states.append((name, first, accumulator))
    varying = {value.name for value in body.input} - {*inputs[: len(states)]}
    for node in nodes:
        require(node.op not in LOOPS | RANDOM | {"If"})
        if not varying.isdisjoint(node.inputs):
            require(can_batch(node))
            varying.update(node.outputs)
    return _LoopBody(body, states, nodes, outputs[len(states) :])


def find(context: ModelContext) -> Match:
    protos = {node.name: node for node in context.model.outline.graph.node}
    loops = []
    for loop in context.nodes("Loop", "Scan") if context.opset >= MIN_OPSET else ():
        with contextlib.suppress(CannotRewrite):
            require(not loop.owner)
            _independent(context.graph, protos[loop.key], loop)
            loops.append(loop)
    nodes = [node for node in context.graph.nodes if node in loops or node.owner in loops]
    return Match(nodes, some(map(partial(_with_steps, context), loops), 2))


def _with_steps(context: ModelContext, loop: Node) -> str:
    steps = loop_steps(context.measurement.kernels, loop.name)
    return f"the {loop.op} {loop.name}" + (f" ({steps:,.0f} in a call)" if steps else "")


def _ranks(editor: Editor, steps: _LoopBody, first: dict[str, Any]) -> dict[str, int]:
    """Return the rank of every tensor in a loop's body, by running its first step."""
    made = [name for node in steps.nodes for name in node.outputs if name]
    read = {name for node in steps.nodes for name in node.inputs if name} | {*steps.results}
    read |= {name for _, _, update in steps.states if update for name in update.inputs}
    fixed = {name: editor.value(name) for name in read - {*made} if editor.graph.is_fixed(name)}
    first = editor.observe(read - {*made, *first, *fixed}) | first | fixed
    feed = {name: x for name, x in first.items() if name in read and isinstance(x, np.ndarray)}
    require(feed.keys() >= {name for node in steps.nodes for name in node.inputs if name} - {*made})
    return {name: rank_of(x) for name, x in (feed | editor.run(steps.nodes, feed)).items()}


def _batch(editor: Editor, loop: Node) -> None:
    """Replace one Loop or Scan with nodes that compute all its steps at once."""
    steps = _independent(editor.graph, editor.protos[loop.name], loop)
    seen, names = editor.observe(loop.inputs), [declared.name for declared in steps.body.input]
    first = {name: seen[start] for name, start, _ in steps.states}
    scanned = list(zip(names, loop.inputs, strict=False))[len(steps.states) :]
    axes = loop.attributes.get("scan_input_axes", [0] * len(scanned))
    for side in ("input", "output"):
        require(not any(loop.attributes.get(f"scan_{side}_directions", ())))
    if loop.op == "Loop":
        counter, cond = steps.body.input[:2]
        for state, initial in ((counter, np.int64(0)), (cond, np.True_)):
            first[state.name] = np.full([1] * len(state.type.tensor_type.shape.dim), initial)
    else:
        for (name, x), axis in zip(scanned, axes, strict=True):
            first[name] = np.asarray(seen[x].take(0, axis))
    ranks, b = _ranks(editor, steps, first), Batcher(editor, 0)
    values = {name: Value(start, ranks.get(name, 0)) for name, start, _ in steps.states}
    if loop.op == "Loop":
        counts = b("Range", 0, b.reshape(loop.inputs[0]), 1)
        b.count, rank = b("Shape", counts), first[names[0]].ndim
        values[names[0]] = Value(b.unsqueeze(counts, *range(1, 1 + rank)), rank, True)
        values[names[1]] = Value(editor.constant(first[names[1]]), first[names[1]].ndim)
    else:
        for (name, x), axis in zip(scanned, axes, strict=True):
            values[name] = Value(b.move(x, seen[x].ndim, axis, 0), seen[x].ndim - 1, True)
        b.count = b.sizes(values[names[-1]].name, 0, 1)

    def value(name: str) -> Value:
        if name not in values and name in editor.graph.constants:
            values[name] = Value(editor.constant(editor.value(name)), ranks[name])
        return values.get(name) or Value(name, ranks.get(name, 0))

    for node in steps.nodes:
        made = b.step(node, list(map(value, node.inputs)), [ranks.get(x, 0) for x in node.outputs])
        values |= {name: new for name, new in zip(node.outputs, made, strict=True) if name}
    results = []
    for name, start, accumulator in steps.states:
        part = accumulator and value(next(x for x in accumulator.inputs if x != name))
        results.append(_accumulated(b, accumulator, start, part) if accumulator and part else start)
    output_axes = loop.attributes.get("scan_output_axes", [0] * len(steps.results))
    for result, axis in zip(map(value, steps.results), output_axes, strict=True):
        results.append(b.move(b.stack(result), result.rank + 1, 0, axis))
    editor.include(b)
    editor.replace_multi(loop, results)


def _accumulated(b: Batcher, accumulator: Node, start: str, part: Value) -> str:
    """Add nodes that compute the final value of a variable that a loop accumulates.

    That value is `start`, with each iteration's `part` added or appended, as `accumulator` does.
    """
    if accumulator.op == "Add":
        return b("Add", start, b.reduce("ReduceSum", b.stack(part), [0]))
    return appended(b, b.graph, accumulator, start, b.stack(part), part.rank)


def _without_broadcasts(editor: Editor, earlier: set[str]) -> None:
    """Rewrite the pairwise distances and dot products that batching created as MatMuls."""
    editor.reopen()
    matched = cast(LayerMatcher, broadcast_as_product.find).layers(editor.graph)
    if nodes := [node for node in matched if node.name not in earlier]:
        with contextlib.suppress(NothingToFix):
            broadcast_as_product.apply(editor, nodes)


def apply(editor: Editor, nodes: list[Node]) -> None:
    earlier, batched = set(editor.protos), 0
    editor.forget_unsure_sizes()
    for loop in (node for node in nodes if not node.owner):
        with contextlib.suppress(CannotRewrite):
            _batch(editor, loop)
            batched += 1
    if not batched:
        raise NothingToFix("its steps differ in more than their values")
    _without_broadcasts(editor, earlier)


_SCREENING = Screening("with all the steps batched into one")
PASSES = [Pass("batch_steps", find, apply, all_or_none=True, screening=_SCREENING)]
