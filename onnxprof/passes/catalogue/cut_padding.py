"""A batch is padded to its longest row, and the model computes every padded position.

The fix puts the whole model in a Loop. That sorts the rows by length, and runs a few at a time, cut
to the longest among them. Only the inputs that the mask covers are cut. A call that is empty, or
whose inputs do not have the mask's sizes, runs whole in one step.
"""

import contextlib
from collections.abc import Mapping, Sequence
from itertools import combinations
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper

from onnxprof.errors import NothingToFix
from onnxprof.graph.builder import LEAST_OPSET
from onnxprof.graph.graph import Graph, Node
from onnxprof.passes.base import Effect, Pass, Screening
from onnxprof.passes.control_flow import Nodes, dims_of, inputs_of, is_same_row, typed_part
from onnxprof.passes.editor import Editor
from onnxprof.passes.writer import END
from onnxprof.profiler.model_context import Match, ModelContext
from onnxprof.text import named

# A further step costs about as much as this many tokens. With N steps, one part in N of the
# padding is left, so the best N is the root of the padding over this.
STEP_TOKENS = 40
# With more tokens than this in a step, its activations leave the cache.
MOST_TOKENS = 1024
# With less padding than this, cutting it costs about what it saves.
LEAST_PADDING = 0.1
# Every subset of the inputs may have to be tried, to find those that the mask covers.
MOST_INPUTS = 8
# The lengths of the rows, and the padded length, of the call with which that is tried.
TRIAL_LENGTHS, TRIAL_WIDTH = (5, 7, 9), 11
UNREAD = "it returns 0 at padded positions, and nothing has shown that those are never read"


def mask_of(proto: onnx.ModelProto) -> str:
    """Empty unless every input has rows and positions of a free number, and one is their mask."""
    inputs = inputs_of(proto)
    masks = [x for x in inputs if named(x.name, "mask") and not named(x.name, "pad|padding")]
    free = all([type(each) for each in dims_of(x)[:2]] == [str, str] for x in inputs)
    return str(masks[0].name) if free and len(masks) == 1 and len(dims_of(masks[0])) == 2 else ""


def lengths_of(mask: Any) -> Any:
    """For each row, the positions up to the last that it keeps. One that keeps none has all."""
    return mask.shape[1] - (mask[:, ::-1] != 0).argmax(1)


def padded_share(name: str, calls: Sequence[Mapping[str, Any]]) -> float:
    masks = [call[name] for call in calls if name in call and call[name].size]
    size = sum(mask.size for mask in masks)
    return 1 - sum(int(lengths_of(mask).sum()) for mask in masks) / size if size else 0.0


def find(context: ModelContext) -> Match:
    proto = context.model.outline
    if not context.on_cpu or context.generation or not mask_of(proto) or context.graph.replaceable:
        return Match([])
    shapes = [context.types.get(value.name, ("", None))[1] or [] for value in proto.graph.output]
    pooled = all(len(dims) <= 2 and dims[1] >= 0 for dims in shapes if dims[1:])
    return Match([], "" if pooled and all(shapes) else UNREAD, anyway=True)


def _trial_call(editor: Editor, mask: str) -> dict[str, Any]:
    """Make a padded call. Its values are random at padded positions too, unlike a sample's."""
    random, feed = np.random.default_rng(0), {}
    for value in inputs_of(editor.proto):
        rest = (size if isinstance(size, int) else 1 for size in dims_of(value)[2:])
        shape = len(TRIAL_LENGTHS), TRIAL_WIDTH, *rest
        dtype = helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)
        # Any table has the rows 0 and 1.
        values = random.random(shape) if dtype.kind == "f" else random.integers(0, 2, shape)
        kept = np.arange(TRIAL_WIDTH) < np.array(TRIAL_LENGTHS)[:, None]
        feed[value.name] = (kept if value.name == mask else values).astype(dtype)
    return feed


def _per_position(
    graph: Graph, session: Any, feed: dict[str, Any], expected: list[Any], covered: Sequence[str]
) -> list[bool] | None:
    """Run each row by itself with these inputs cut, and compare it with the whole call.

    Return whether each output's second axis follows the positions, or None if any output differs.
    """
    follows = []
    for row, length in enumerate(TRIAL_LENGTHS):
        cut = {x: feed[x][row : row + 1, : length if x in covered else None] for x in feed}
        results = session.run(None, cut)
        follows.append([x.shape[1:] != y.shape[1:] for x, y in zip(results, expected, strict=True)])
        for actual, whole, is_cut in zip(results, expected, follows[-1], strict=True):
            wanted = whole[row : row + 1, :length] if is_cut else whole[row : row + 1]
            width = whole.shape[1] if is_cut else TRIAL_WIDTH
            fits = (len(whole), width) == (len(TRIAL_LENGTHS), TRIAL_WIDTH)
            if not fits or not is_same_row(graph, actual, wanted):
                return None
    return follows[0] if follows.count(follows[0]) == len(follows) else None


def _covered(editor: Editor, mask: str) -> tuple[list[str], list[int]]:
    """Find the fewest inputs that can be cut with the mask, and leave the outputs as they are.

    Names and sizes cannot tell that, as two lengths can have one name or be equal by chance. Also
    return each output's rank if its second axis follows the positions, and otherwise 0.
    """
    session, feed = editor.session(log_severity_level=4), _trial_call(editor, mask)
    expected, others = session.run(None, feed), [name for name in feed if name != mask]
    for count in range(len(others) + 1):
        for names in combinations(others, count):
            # The runtime refuses a call in which only some of the tied inputs are cut.
            with contextlib.suppress(Exception):
                if follows := _per_position(editor.graph, session, feed, expected, (mask, *names)):
                    ranks = [x.ndim * cut for x, cut in zip(expected, follows, strict=True)]
                    return [mask, *names], ranks
    raise NothingToFix("a row's outputs change when it is run by itself without its padding")


def _schedule(add: Nodes, mask: str) -> tuple[str, str, str, str]:
    """Add the nodes that sort a mask's rows by length, and share them out among the steps.

    Return the number of steps, each step's rows, each step's length, and for each row of the call
    its step and its place in that.
    """
    rows, width = (add("Gather", add("Shape", mask), [axis]) for axis in (0, 1))
    # A row whose mask keeps nothing is run whole.
    backwards = add("Slice", add("Cast", mask, to=TensorProto.INT32), [-1], [-END], [1], [-1])
    lengths = add("Sub", width, add("ArgMax", backwards, axis=1, keepdims=0))
    lengths, order = add("TopK", lengths, rows, outputs=2)
    tokens = add("ReduceSum", lengths)
    padding = add("Sub", add("Mul", rows, add("Gather", lengths, [0])), tokens)
    root = add("Sqrt", add("Cast", add("Div", padding, [STEP_TOKENS]), to=TensorProto.FLOAT))
    wanted = add.most(add("Cast", root, to=TensorProto.INT64), add("Div", tokens, [MOST_TOKENS]))
    last = add("Sub", rows, [1])
    step = add("Add", add("Div", last, add.most(wanted, [1])), [1])
    steps = add("Add", add("Div", last, step), [1])
    # The last step is filled up with the shortest row.
    places = add("Range", 0, add("Reshape", add("Mul", steps, step), []), 1)
    places = add("Reshape", add.least(places, last), add("Concat", steps, step, axis=0))
    longest = add("Gather", lengths, add("Gather", places, [0], axis=1))
    back = add("Reshape", add("TopK", order, rows, outputs=2, largest=0)[1], [-1, 1])
    back = add("Concat", add("Div", back, step), add("Mod", back, step), axis=1)
    return steps, add("Gather", order, places), longest, back


def apply(editor: Editor, _: list[Node]) -> None:
    inputs, mask, graph = inputs_of(editor.proto), mask_of(editor.proto), editor.proto.graph
    if editor.opset < LEAST_OPSET:
        raise NothingToFix(f"it needs opset {LEAST_OPSET}")
    if len(inputs) > MOST_INPUTS:
        raise NothingToFix(f"it takes a model with at most {MOST_INPUTS} inputs")
    covered, ranks = _covered(editor, mask)
    outer, inner, names = Nodes(editor), Nodes(editor), [value.name for value in inputs]
    axes = {name: 2 if name in covered else 1 for name in names}
    splits = outer.all_true(
        outer("Less", [0], outer("Shape", mask)),
        *(outer("Equal", outer.sizes(x, axes[x]), outer.sizes(mask, axes[x])) for x in names),
    )
    # A mask of one position gives one step, to whose results no padding is added.
    (kept,) = outer.either(
        splits,
        lambda add: [add("Cast", mask, to=TensorProto.BOOL)],
        lambda add: [add.constant(np.ones((1, 1), bool))],
    )
    steps, rows, lengths, back = _schedule(outer, kept)

    step = editor.new_name("step")
    chosen, length = inner("Gather", rows, step), inner("Gather", lengths, step)

    def cut(add: Nodes) -> list[str]:
        parts = {name: add("Gather", name, chosen) for name in names}
        parts |= {name: add("Slice", parts[name], [0], length, [1]) for name in covered}
        return list(parts.values())

    parts = inner.either(splits, cut, lambda _: names)
    known = [typed_part(part, x, axes[x.name]) for part, x in zip(parts, inputs, strict=True)]
    results = inner.take_model(dict(zip(names, parts, strict=True)))
    padding = inner("Sub", outer("Gather", outer("Shape", kept), [1]), length)
    for place, rank in enumerate(ranks):
        if rank:
            pads = inner("Concat", [0] * (rank + 1), padding, [0] * (rank - 2), axis=0)
            results[place] = inner("Pad", results[place], pads)
    stacks = outer.loop(steps, step, inner, results, known)
    results = outer.either(
        splits,
        lambda add: [add("GatherND", stack, back) for stack in stacks],
        lambda add: [add("Gather", stack, 0) for stack in stacks],
    )
    for value, result in zip(graph.output, results, strict=True):
        outer("Identity", result, outputs=[value.name])
    outer.become_model()


PASSES = [
    Pass(
        "cut_padding",
        find,
        apply,
        Effect.EXACT_UNPADDED,
        screening=Screening("with each row cut to its mask"),
    )
]
