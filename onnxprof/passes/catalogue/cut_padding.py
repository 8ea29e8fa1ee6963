"""Cut the rows of a padded batch down to their lengths.

Finds: A model with a padding mask, whose samples are at least 10% padding.
Why it is slow: A batch is padded to its longest row, and every position is computed.
Example: model -> Loop(Gather, Slice, model, Pad), which runs rows of like length together. Outputs
    at padded positions become 0, and the others stay the same. If a model has such outputs, the
    pass is only kept if you name it in `--fix`, or `--rerun` or `--check` shows that it is safe.
Leaves alone: Models with over 8 inputs, with an input that has no rows and positions, or whose
    outputs depend on the padding or on other rows. The pass runs the model on a small padded batch
    to find which inputs are padded along with the mask, such as `input_ids`, and cuts only those.
    A call that is empty, or that broadcasts an input, runs whole.
"""

import contextlib
from collections.abc import Mapping, Sequence
from itertools import combinations
from typing import Any

import numpy as np
import onnx
from onnx import helper

from onnxprof.errors import NothingToFix
from onnxprof.graph.builder import END, MIN_OPSET, GraphBuilder
from onnxprof.graph.graph import Graph, Node
from onnxprof.graph.shapes import shape_of
from onnxprof.passes.base import Effect, Pass, Screening
from onnxprof.passes.control_flow import dims_of, inputs_of, is_same_row, run_in_parts
from onnxprof.passes.editor import Editor
from onnxprof.profiler.model_context import Match, ModelContext
from onnxprof.text import named

# A further step costs about as much as this many tokens. With N steps, one part in N of the
# padding is left, so the best N is the root of the padding over this.
STEP_TOKENS = 40
# With more tokens than this in a step, its activations leave the cache.
MAX_TOKENS = 1024
# Every subset of the inputs may have to be tried, to find those that the mask covers.
MAX_INPUTS = 8
# The lengths of the rows, and the padded length, of the call with which that is tried.
TEST_LENGTHS, TEST_WIDTH = (5, 7, 9), 11
UNREAD = "it returns 0 at padded positions, and nothing has shown that those are never read"


def mask_of(proto: onnx.ModelProto) -> str:
    """Return the name of the model's padding mask input, such as `attention_mask`, or "".

    The result is also "" unless the first two axes of every input, batch and sequence, are dynamic.
    """
    inputs = inputs_of(proto)
    masks = [x for x in inputs if named(x.name, "mask") and not named(x.name, "pad|padding")]
    free = all([type(dim) for dim in dims_of(x)[:2]] == [str, str] for x in inputs)
    return str(masks[0].name) if free and len(masks) == 1 and len(dims_of(masks[0])) == 2 else ""


def lengths_of(mask: Any) -> Any:
    """Return each row's length without its trailing padding: the mask [1, 1, 0] gives 2.

    A row that is all padding gets the full length.
    """
    return mask.shape[1] - (mask[:, ::-1] != 0).argmax(1)


def padded_share(name: str, calls: Sequence[Mapping[str, Any]]) -> float:
    """Return the share of the positions in these calls that the named mask marks as padding."""
    masks = [call[name] for call in calls if name in call and call[name].size]
    size = sum(mask.size for mask in masks)
    return 1 - sum(int(lengths_of(mask).sum()) for mask in masks) / size if size else 0.0


def has_token_outputs(context: ModelContext) -> bool:
    """Return whether an output may have a value for each position, padded ones included."""
    shapes = [shape_of(context.types, out.name) or [] for out in context.model.outline.graph.output]
    pooled = all(len(dims) <= 2 and dims[1] >= 0 for dims in shapes if dims[1:])
    return not (pooled and all(shapes))


def find(context: ModelContext) -> Match:
    proto = context.model.outline
    if not context.on_cpu or context.generation or not mask_of(proto) or context.graph.replaceable:
        return Match([])
    return Match([], UNREAD * has_token_outputs(context), anyway=True)


def _test_input(editor: Editor, mask: str) -> dict[str, Any]:
    """Make a padded batch of random test inputs. The padded positions hold random values too."""
    random, feed = np.random.default_rng(0), {}
    for value in inputs_of(editor.proto):
        rest = (size if isinstance(size, int) else 1 for size in dims_of(value)[2:])
        shape = len(TEST_LENGTHS), TEST_WIDTH, *rest
        dtype = helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)
        # Any table has the rows 0 and 1.
        values = random.random(shape) if dtype.kind == "f" else random.integers(0, 2, shape)
        kept = np.arange(TEST_WIDTH) < np.array(TEST_LENGTHS)[:, None]
        feed[value.name] = (kept if value.name == mask else values).astype(dtype)
    return feed


def _per_position(
    graph: Graph, session: Any, feed: dict[str, Any], expected: list[Any], covered: Sequence[str]
) -> list[bool] | None:
    """Check that each row of `feed` gives its `expected` outputs when run alone and unpadded.

    Only the inputs named in `covered` lose their padding. Return None if the check fails. Otherwise
    return, for each output, whether its second axis is the sequence axis.
    """
    follows = []
    for row, length in enumerate(TEST_LENGTHS):
        cut = {x: feed[x][row : row + 1, : length if x in covered else None] for x in feed}
        results = session.run(None, cut)
        follows.append([x.shape[1:] != y.shape[1:] for x, y in zip(results, expected, strict=True)])
        for actual, whole, is_cut in zip(results, expected, follows[-1], strict=True):
            wanted = whole[row : row + 1, :length] if is_cut else whole[row : row + 1]
            width = whole.shape[1] if is_cut else TEST_WIDTH
            fits = (len(whole), width) == (len(TEST_LENGTHS), TEST_WIDTH)
            if not fits or not is_same_row(graph, actual, wanted):
                return None
    return follows[0] if follows.count(follows[0]) == len(follows) else None


def _covered(editor: Editor, mask: str) -> tuple[list[str], list[int]]:
    """Find which inputs must be trimmed along with the padding mask to keep the outputs the same.

    It runs the model, since unrelated axes can share a name or a size. Return the inputs' names,
    and a number for each output: its rank if its second axis is the sequence axis, or else 0.
    """
    session, feed = editor.session(log_severity_level=4), _test_input(editor, mask)
    expected, others = session.run(None, feed), [name for name in feed if name != mask]
    for count in range(len(others) + 1):
        for names in combinations(others, count):
            # The runtime refuses a call in which only some of the tied inputs are cut.
            with contextlib.suppress(Exception):
                if follows := _per_position(editor.graph, session, feed, expected, (mask, *names)):
                    ranks = [x.ndim * cut for x, cut in zip(expected, follows, strict=True)]
                    return [mask, *names], ranks
    raise NothingToFix("a row's outputs change when it is run by itself without its padding")


def _schedule(add: GraphBuilder, mask: str) -> tuple[str, str, str, str]:
    """Add nodes that sort a padded batch's rows by length, and divide them into smaller batches.

    Return four tensors: the number of small batches, the row indices in each, the longest length in
    each, and for each original row its small batch and its position there.
    """
    rows, width = (add("Gather", add("Shape", mask), [axis]) for axis in (0, 1))
    # A row whose mask keeps nothing is run whole.
    backwards = add.slice(add.cast(mask, np.int32), 1, -1, -END, -1)
    lengths = add("Sub", width, add("ArgMax", backwards, axis=1, keepdims=0))
    lengths, order = add.add_multi("TopK", lengths, rows, outputs=2)
    tokens = add("ReduceSum", lengths)
    padding = add("Sub", add("Mul", rows, add("Gather", lengths, [0])), tokens)
    root = add("Sqrt", add.cast(add("Div", padding, [STEP_TOKENS]), np.float32))
    wanted = add.maximum(add.cast(root, np.int64), add("Div", tokens, [MAX_TOKENS]))
    last = add("Sub", rows, [1])
    step = add("Add", add("Div", last, add.maximum(wanted, [1])), [1])
    steps = add("Add", add("Div", last, step), [1])
    # The last step is filled up with the shortest row.
    places = add("Range", 0, add("Reshape", add("Mul", steps, step), []), 1)
    places = add("Reshape", add.minimum(places, last), add("Concat", steps, step, axis=0))
    longest = add("Gather", lengths, add("Gather", places, [0], axis=1))
    back = add("Reshape", add.add_multi("TopK", order, rows, outputs=2, largest=0)[1], [-1, 1])
    back = add("Concat", add("Div", back, step), add("Mod", back, step), axis=1)
    return steps, add("Gather", order, places), longest, back


def apply(editor: Editor, _: list[Node]) -> None:
    inputs, mask = inputs_of(editor.proto), mask_of(editor.proto)
    if editor.opset < MIN_OPSET:
        raise NothingToFix(f"it needs opset {MIN_OPSET}")
    if len(inputs) > MAX_INPUTS:
        raise NothingToFix(f"it takes a model with at most {MAX_INPUTS} inputs")
    covered, ranks = _covered(editor, mask)
    outer = GraphBuilder(editor)
    axes = {value.name: 2 if value.name in covered else 1 for value in inputs}
    agree = (outer("Equal", outer.sizes(x, 0, n), outer.sizes(mask, 0, n)) for x, n in axes.items())
    splits = outer.all_true(outer("Less", [0], outer("Shape", mask)), *agree)
    # A mask of one position gives one step, to whose results no padding is added.
    (kept,) = outer.if_else(
        splits, lambda add: [add.cast(mask, bool)], lambda add: [add.constant([[True]])]
    )
    steps, rows, lengths, back = _schedule(outer, kept)

    def cut(add: GraphBuilder, step: str) -> list[str]:
        chosen, length = add("Gather", rows, step), add("Gather", lengths, step)
        parts = {name: add("Gather", name, chosen) for name in axes}
        parts |= {name: add("Slice", parts[name], [0], length, [1]) for name in covered}
        return list(parts.values())

    def pad(add: GraphBuilder, step: str, results: list[str]) -> list[str]:
        padding = add("Sub", outer.sizes(kept, 1), add("Gather", lengths, step))
        return [
            add("Pad", y, add.shape(*[0] * (rank + 1), padding, *[0] * (rank - 2))) if rank else y
            for y, rank in zip(results, ranks, strict=True)
        ]

    run_in_parts(editor, outer, splits, steps, axes, cut, lambda b, y: b("GatherND", y, back), pad)


_SCREENING = Screening("with each row cut to its mask")
PASSES = [Pass("cut_padding", find, apply, Effect.EXACT_UNPADDED, screening=_SCREENING)]
