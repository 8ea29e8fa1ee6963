"""A batch whose activations leave the cache, while those of one row would stay in it."""

from typing import Any

from onnxprof.errors import NothingToFix
from onnxprof.graph.builder import LEAST_OPSET
from onnxprof.graph.graph import Node
from onnxprof.passes.base import Pass, Screening
from onnxprof.passes.control_flow import Nodes, dims_of, inputs_of, is_same_row, typed_part
from onnxprof.passes.editor import Editor
from onnxprof.passes.layer_rewrites.layer import is_size
from onnxprof.passes.writer import REDUCTIONS, UNKNOWN_RANK, Unwritable, axes_of
from onnxprof.profiler.model_context import Match, ModelContext

_ALONG_AN_AXIS = {"Softmax": -1, "LogSoftmax": -1, "TopK": -1, "ArgMax": 0, "ArgMin": 0}


def _mixes_rows(context: ModelContext, node: Node) -> bool:
    """Such a layer can leave the samples' rows alone, and still mix those of another call."""
    graph = context.graph
    if (
        node.op not in {*REDUCTIONS, *_ALONG_AN_AXIS}
        or graph.is_static(node)
        or is_size(graph, node)
    ):
        return False
    rank = len(context.types.get(node.inputs[0], ("", None))[1] or ()) or UNKNOWN_RANK
    if node.op in _ALONG_AN_AXIS:
        return not node.attributes.get("axis", _ALONG_AN_AXIS[node.op]) % rank
    try:
        return 0 in axes_of(graph, node, rank)
    except Unwritable:
        return True


def find(context: ModelContext) -> Match:
    """Match if no layer is known to mix the rows. The fix then tries a row by itself."""
    inputs, fed = inputs_of(context.model.outline), context.measurement.inputs
    firsts = {(*dims_of(value), 0)[0] for value in inputs}
    shared = len(firsts) == 1 and isinstance(name := firsts.pop(), str) and (name or not inputs[1:])
    rows = min((each.shape[0] if each.shape else 0 for each in fed), default=0)
    usable = context.on_cpu and context.opset >= LEAST_OPSET and not context.graph.replaceable
    if not (usable and shared and rows > 1) or context.generation:
        return Match([])
    return Match([], anyway=not any(_mixes_rows(context, node) for node in context.graph.nodes))


def _require_independent_rows(editor: Editor, seen: dict[str, Any]) -> None:
    """Decline unless a usual call's first and last rows each give the same outputs by themselves.

    The first axis may be time, as it is for a recurrent layer.
    """
    session, graph = editor.session(), editor.proto.graph
    for row in (slice(0, 1), slice(-1, None)):
        results = session.run(None, {x.name: seen[x.name][row] for x in inputs_of(editor.proto)})
        for value, actual in zip(graph.output, results, strict=True):
            if not is_same_row(editor.graph, actual, seen[value.name][row]):
                raise NothingToFix("a row's outputs change when it is run by itself")


def apply(editor: Editor, _: list[Node]) -> None:
    graph, inputs = editor.proto.graph, inputs_of(editor.proto)
    seen = editor.observe(value.name for value in graph.output)
    if len({getattr(x, "shape", ())[:1] for x in seen.values()}) > 1:
        raise NothingToFix("an output does not have a part for each row")
    _require_independent_rows(editor, seen)
    outer, inner, row = Nodes(editor), Nodes(editor), editor.new_name("row")
    names = [value.name for value in inputs]
    rows, *others = (outer.sizes(name, 1) for name in names)
    # An empty batch, or one against which a single row is broadcast, runs whole in one step.
    splits = outer.all_true(outer("Less", [0], rows), *(outer("Equal", rows, x) for x in others))
    place = inner("Reshape", row, [1])
    parts = inner.either(
        splits, lambda add: [add("Gather", x, place) for x in names], lambda _: names
    )
    known = [typed_part(part, value, 1) for part, value in zip(parts, inputs, strict=True)]
    results = inner.take_model(dict(zip(names, parts, strict=True)))
    stacks = outer.loop(outer("Where", splits, rows, [1]), row, inner, results, known)
    results = outer.either(
        splits,
        lambda add: [add("Gather", stack, 0, axis=1) for stack in stacks],
        lambda add: [add("Gather", stack, 0) for stack in stacks],
    )
    for value, result in zip(graph.output, results, strict=True):
        outer("Identity", result, outputs=[value.name])
    outer.become_model()


PASSES = [Pass("rows_singly", find, apply, screening=Screening("with one row at a time"))]
