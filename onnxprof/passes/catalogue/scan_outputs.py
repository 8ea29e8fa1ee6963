"""Return what a Loop appends to a list or a tensor as the Loop's scan output.

Finds: A Loop that adds each step's result to its state with SequenceInsert or Concat.
Why it is slow: Every step copies all the results so far.
Example: Loop(MatMul, SequenceInsert) -> Loop(MatMul), SplitToSequence.
Leaves alone: Results that may differ in shape from step to step.
"""

import copy
from collections.abc import Iterator, Sequence

import onnx
from onnx import helper

from onnxprof.graph.builder import MIN_OPSET, GraphBuilder
from onnxprof.graph.file import bodies
from onnxprof.graph.graph import Graph, Node
from onnxprof.graph.shapes import Type
from onnxprof.passes.base import CannotRewrite, Pass, Screening, require
from onnxprof.passes.editor import Editor
from onnxprof.profiler.diagnostic import WORTHWHILE
from onnxprof.profiler.model_context import Match, ModelContext, made_by

_APPENDING = ("Concat", "SequenceInsert")


def update_chain(graph: Graph, state: str, following: str, outputs: Sequence[str]) -> list[Node]:
    """Return the Add, Concat or SequenceInsert that updates a loop state, and its Identity copies.

    Raises `CannotRewrite` if anything else in the loop's body reads the old or the new state.
    """
    made = graph.origin(following)
    if not (accumulator := graph.producer.get(made)):
        raise CannotRewrite
    require(accumulator.op in ("Add", *_APPENDING) and graph.consumers[state] == [accumulator])
    require(len(accumulator.inputs) == 2 and accumulator.inputs.count(state) == 1)
    require(accumulator.op == "Add" or accumulator.inputs[0] == state)
    chain = [accumulator]
    for node in chain:
        require(node is accumulator or node.op == "Identity")
        chain += graph.consumers[node.outputs[0]]
    require([graph.origin(name) for name in outputs].count(made) == 1)
    return chain


def appended(
    add: GraphBuilder, graph: Graph, accumulator: Node, start: str, parts: str, rank: int
) -> str:
    """Add nodes that append all of a loop's per-iteration results to `start` at once.

    `parts` stacks those results, each of rank `rank`. `accumulator` is the Concat or SequenceInsert
    that appended them one by one.
    """
    if accumulator.op == "Concat":
        axis = accumulator.attributes["axis"] % rank
        joined = add.merge_axes(add.move(parts, rank + 1, 0, axis), axis)
        return add("Concat", start, joined, axis=axis)
    require(made_by(graph, start, "SequenceEmpty"))
    return add("SplitToSequence", parts, keepdims=0)


def _appending(
    graph: Graph, types: dict[str, Type], proto: onnx.NodeProto, loop: Node
) -> Iterator[tuple[int, list[Node]]]:
    """Yield each loop state to which every step appends a tensor of the same shape.

    Each item is the state's index and the layers that do the appending.
    """
    ((_, body),) = bodies(proto)
    outputs = [value.name for value in body.output[1:]]
    for place, state in enumerate(body.input[2:]):
        try:
            chain = update_chain(graph, state.name, outputs[place], outputs)
        except CannotRewrite:
            continue
        kind, shape = types.get(chain[0].inputs[1], ("", None))
        readers = graph.consumers[loop.outputs[place]]
        is_stacked = bool(readers) and all(node.attributes.get("new_axis") for node in readers)
        even = kind and ((shape is not None and -1 not in shape) or is_stacked)
        starts_empty = made_by(graph, loop.inputs[2 + place], "SequenceEmpty")
        if even and (chain[0].op == "Concat" or (chain[0].op == "SequenceInsert" and starts_empty)):
            yield place, chain


def find(context: ModelContext) -> Match:
    protos = {node.name: node for node in context.model.outline.graph.node}
    loops = [x for x in context.nodes("Loop") if not x.owner and context.opset >= MIN_OPSET]
    found = (_appending(context.graph, context.sure_types, protos[x.key], x) for x in loops)
    accumulators = [chain[0] for states in found for _, chain in states]
    return Match([*accumulators, *dict.fromkeys(node.owner for node in accumulators if node.owner)])


def apply(editor: Editor, nodes: list[Node]) -> None:
    types, graph = editor.context.sure_types, editor.graph
    for loop in (node for node in nodes if node.op == "Loop"):
        growing = dict(_appending(graph, types, editor.protos[loop.name], loop))
        body = copy.deepcopy(next(bodies(editor.protos[loop.name]))[1])
        for place in sorted(growing, reverse=True):
            del body.input[2 + place], body.output[1 + place]
        for accumulator, *_ in growing.values():
            kind = getattr(onnx.TensorProto, types[accumulator.inputs[1]][0].upper())
            part = editor.new_name("part")
            body.node.append(helper.make_node("Identity", [accumulator.inputs[1]], [part], part))
            body.output.append(helper.make_tensor_value_info(part, kind, None))
        inputs = [name for place, name in enumerate(loop.inputs, -2) if place not in growing]
        outputs = editor.add_multi("Loop", *inputs, outputs=len(body.output) - 1, body=body)
        results = outputs[: len(outputs) - len(growing)]
        for place, parts in zip(growing, outputs[len(results) :], strict=True):
            accumulator, start = growing[place][0], loop.inputs[2 + place]
            rank = len(types[accumulator.inputs[1]][1] or ())
            results.insert(place, appended(editor, graph, accumulator, start, parts, rank))
        editor.replace_multi(loop, results, "Loop")


_SCREEN = Screening("with the steps' results as the Loop's scan output")
PASSES = [
    Pass("scan_outputs", find, apply, least_share=WORTHWHILE, all_or_none=True, screening=_SCREEN)
]
