"""Run the rows of a batch one by one.

Finds: A batch of several rows. A profile reports it only if an experiment shows the gain.
Why it is slow: The batch's activations leave the processor's cache, where one row's would fit.
Example: model -> Loop(Gather, model).
Leaves alone: Models that reduce over their first axis, or in which a row depends on the others. A
    call that is empty, or that broadcasts a row, runs whole.
"""

from typing import Any

from onnxprof.errors import NothingToFix
from onnxprof.graph.builder import MIN_OPSET, GraphBuilder
from onnxprof.graph.graph import Node
from onnxprof.graph.op_types import REDUCTIONS
from onnxprof.graph.shapes import shape_of
from onnxprof.passes.base import UNKNOWN_RANK, CannotRewrite, Pass, Screening, axes_of
from onnxprof.passes.control_flow import dims_of, inputs_of, is_same_row, run_in_parts
from onnxprof.passes.editor import Editor
from onnxprof.profiler.model_context import Match, ModelContext

_ALONG_AN_AXIS = {"Softmax": -1, "LogSoftmax": -1, "TopK": -1, "ArgMax": 0, "ArgMin": 0}


def _mixes_rows(context: ModelContext, node: Node) -> bool:
    """Return whether a layer may combine different rows of a batch, as a sum over axis 0 does."""
    graph = context.graph
    if node.op not in REDUCTIONS and node.op not in _ALONG_AN_AXIS:
        return False
    if graph.is_static(node) or graph.is_shape_only(node):
        return False
    rank = len(shape_of(context.types, node.inputs[0]) or ()) or UNKNOWN_RANK
    if node.op in _ALONG_AN_AXIS:
        return not node.attributes.get("axis", _ALONG_AN_AXIS[node.op]) % rank
    try:
        return 0 in axes_of(graph, node, rank)
    except CannotRewrite:
        return True


def find(context: ModelContext) -> Match:
    """Match a batched model unless a layer may combine different rows of the batch.

    `apply` confirms that the rows are independent, by running some alone.
    """
    inputs, fed = inputs_of(context.model.outline), context.measurement.inputs
    firsts = {(*dims_of(value), 0)[0] for value in inputs}
    shared = len(firsts) == 1 and isinstance(name := firsts.pop(), str) and (name or not inputs[1:])
    rows = min((given.shape[0] if given.shape else 0 for given in fed), default=0)
    usable = context.on_cpu and context.opset >= MIN_OPSET and not context.graph.replaceable
    if not (usable and shared and rows > 1) or context.generation:
        return Match([])
    return Match([], anyway=not any(_mixes_rows(context, node) for node in context.graph.nodes))


def _require_independent_rows(editor: Editor, seen: dict[str, Any]) -> None:
    """Raise `NothingToFix` if a batch's first or last row gives other outputs when run alone.

    That can happen if the first axis is really time, as it is for a recurrent layer.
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
    outer, axes = GraphBuilder(editor), {value.name: 1 for value in inputs}
    rows, *others = (outer.sizes(name, 0, 1) for name in axes)
    # An empty batch, or one against which a single row is broadcast, runs whole in one step.
    splits = outer.all_true(outer("Less", [0], rows), *(outer("Equal", rows, x) for x in others))

    def cut(add: GraphBuilder, row: str) -> list[str]:
        return [add("Gather", name, add.reshape(row, 1)) for name in axes]

    steps = outer("Where", splits, rows, [1])
    run_in_parts(editor, outer, splits, steps, axes, cut, lambda b, y: b("Gather", y, 0, axis=1))


PASSES = [Pass("rows_singly", find, apply, screening=Screening("with one row at a time"))]
