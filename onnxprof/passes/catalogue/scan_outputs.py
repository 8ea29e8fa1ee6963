"""A Loop that appends each step's result to a list or a tensor, which it copies in every step."""

from collections.abc import Iterator, Sequence

import onnx
from onnx import helper

from onnxprof.graph.builder import LEAST_OPSET
from onnxprof.graph.file import bodies
from onnxprof.graph.graph import Graph, Node
from onnxprof.graph.shapes import Type
from onnxprof.passes.base import Pass, Screening
from onnxprof.passes.editor import Editor
from onnxprof.passes.writer import Unwritable, Writer, require
from onnxprof.profiler.diagnostic import WORTHWHILE
from onnxprof.profiler.model_context import Match, ModelContext

_APPENDING = ("Concat", "SequenceInsert")


def collecting(graph: Graph, state: str, following: str, outputs: Sequence[str]) -> list[Node]:
    """The layer that adds to a loop's state, and then any that only copy its result.

    Raises `Unwritable` unless nothing else in the body reads that state, before or after.
    """
    made = graph.origin(following)
    if not (collector := graph.producer.get(made)):
        raise Unwritable
    require(collector.op in ("Add", *_APPENDING) and graph.consumers[state] == [collector])
    require(len(collector.inputs) == 2 and collector.inputs.count(state) == 1)
    require(collector.op == "Add" or collector.inputs[0] == state)
    chain = [collector]
    for node in chain:
        require(node is collector or node.op == "Identity")
        chain += graph.consumers[node.outputs[0]]
    require([graph.origin(each) for each in outputs].count(made) == 1)
    return chain


def appended(add: Writer, collector: Node, start: str, parts: str, rank: int) -> str:
    """What the collector would make of `start` and the stacked parts, which each have that rank."""
    if collector.op == "Concat":
        axis = collector.attributes["axis"] % rank
        joined = add.merge_axes(add.move(parts, rank + 1, 0, axis), axis)
        return str(add("Concat", start, joined, axis=axis))
    require(_is_empty(add.graph, start))
    return str(add("SplitToSequence", parts, keepdims=0))


def _is_empty(graph: Graph, sequence: str) -> bool:
    return sequence in graph.producer and graph.producer[sequence].op == "SequenceEmpty"


def _appending(
    graph: Graph, types: dict[str, Type], proto: onnx.NodeProto, loop: Node
) -> Iterator[tuple[int, list[Node]]]:
    """The places of the states that only grow, by parts of one shape, and their layers."""
    ((_, body),) = bodies(proto)
    outputs = [each.name for each in body.output[1:]]
    for place, state in enumerate(body.input[2:]):
        try:
            chain = collecting(graph, state.name, outputs[place], outputs)
        except Unwritable:
            continue
        kind, shape = types.get(chain[0].inputs[1], ("", None))
        readers = graph.consumers[loop.outputs[place]]
        is_stacked = bool(readers) and all(each.attributes.get("new_axis") for each in readers)
        even = kind and ((shape is not None and -1 not in shape) or is_stacked)
        starts_empty = chain[0].op == "SequenceInsert" and _is_empty(graph, loop.inputs[2 + place])
        if even and (chain[0].op == "Concat" or starts_empty):
            yield place, chain


def find(context: ModelContext) -> Match:
    protos = {node.name: node for node in context.model.outline.graph.node}
    loops = [x for x in context.nodes("Loop") if not x.owner and context.opset >= LEAST_OPSET]
    found = (_appending(context.graph, context.sure_types, protos[x.key], x) for x in loops)
    collectors = [chain[0] for each in found for _, chain in each]
    return Match([*collectors, *dict.fromkeys(node.owner for node in collectors if node.owner)])


def apply(editor: Editor, nodes: list[Node]) -> None:
    types, add = editor.context.sure_types, Writer(editor)
    for loop in (node for node in nodes if node.op == "Loop"):
        growing = dict(_appending(editor.graph, types, editor.protos[loop.name], loop))
        body = onnx.GraphProto()
        body.CopyFrom(next(bodies(editor.protos[loop.name]))[1])
        for place in sorted(growing, reverse=True):
            del body.input[2 + place], body.output[1 + place]
        for collector, *_ in growing.values():
            kind = getattr(onnx.TensorProto, types[collector.inputs[1]][0].upper())
            part = editor.new_name("part")
            body.node.append(helper.make_node("Identity", [collector.inputs[1]], [part], part))
            body.output.append(helper.make_tensor_value_info(part, kind, None))
        inputs = [name for place, name in enumerate(loop.inputs, -2) if place not in growing]
        names = [editor.new_name("Loop") for _ in body.output[1:]]
        editor.add("Loop", *inputs, outputs=names, body=body)
        results = names[: len(names) - len(growing)]
        for (place, (collector, *_)), parts in zip(
            growing.items(), names[len(results) :], strict=True
        ):
            rank = len(types[collector.inputs[1]][1] or ())
            results.insert(place, appended(add, collector, loop.inputs[2 + place], parts, rank))
        editor.replace_each(loop, results, "Loop")


PASSES = [
    Pass(
        "scan_outputs",
        find,
        apply,
        least_share=WORTHWHILE,
        all_or_none=True,
        screening=Screening("with the steps' results as the Loop's scan output"),
    )
]
