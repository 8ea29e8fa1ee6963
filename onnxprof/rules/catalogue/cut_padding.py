"""A batch is padded to its longest row, and the model computes every padded position.

The fix puts the whole model in a Loop. That sorts the rows by length, and runs a few at a time, cut
to the longest among them.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper

from onnxprof.errors import NothingToFix
from onnxprof.model.graph import Node
from onnxprof.rules.editing import Editor
from onnxprof.rules.rule import Match, Rule, RuleContext
from onnxprof.rules.wrapping import Nodes, dims_of, inputs_of, typed_like
from onnxprof.rules.writing import END, LEAST_OPSET
from onnxprof.text import named

# A further step costs about as much as this many tokens. With N steps, one part in N of the
# padding is left, so the best N is the root of the padding over this.
STEP_TOKENS = 40
# With more tokens than this in a step, its activations leave the cache.
MOST_TOKENS = 1024
# With less padding than this, cutting it costs about what it saves.
LEAST_PADDING = 0.1
UNREAD = "it sets the outputs at padded positions to 0, so it needs a program's proof, or --fix"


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


def check(context: RuleContext) -> Match:
    proto = context.model.outline
    if not context.on_cpu or context.generation or not mask_of(proto) or context.graph.replaceable:
        return Match([])
    shapes = [context.types.get(value.name, ("", None))[1] or [] for value in proto.graph.output]
    pooled = all(len(dims) <= 2 and dims[1] >= 0 for dims in shapes if dims[1:])
    return Match([], "" if pooled and all(shapes) else UNREAD, anyway=True)


def _per_position(editor: Editor) -> list[int]:
    """For each output, its rank if its second axis follows the positions, and otherwise 0."""
    session, shapes = editor.session(), []
    for size in ((2, 7), (3, 11)):
        feed = {
            x.name: np.ones(
                [*size, *(n if isinstance(n, int) else 1 for n in dims_of(x)[2:])],
                helper.tensor_dtype_to_np_dtype(x.type.tensor_type.elem_type),
            )
            for x in inputs_of(editor.proto)
        }
        shapes.append([np.shape(each) for each in session.run(None, feed)])
    ranks = []
    for a, b in zip(*shapes, strict=True):
        follows = (a[:2], b[:2]) == ((2, 7), (3, 11))
        if (a[:1], b[:1]) != ((2,), (3,)) or a[1 + follows :] != b[1 + follows :]:
            raise NothingToFix("an output does not have a part for each row or each position")
        ranks.append(len(a) * follows)
    return ranks


def fix(editor: Editor, _: list[Node]) -> None:
    if editor.opset < LEAST_OPSET:
        raise NothingToFix(f"it needs opset {LEAST_OPSET}")
    ranks, mask, graph = _per_position(editor), mask_of(editor.proto), editor.proto.graph
    outer, inner, inputs = Nodes(editor), Nodes(editor), inputs_of(editor.proto)
    rows, width = (outer("Gather", outer("Shape", mask), [axis]) for axis in (0, 1))
    # A row whose mask keeps nothing is run whole.
    kept = outer("Cast", outer("Cast", mask, to=TensorProto.BOOL), to=TensorProto.INT32)
    backwards = outer("Slice", kept, [-1], [-END], [1], [-1])
    lengths = outer("Sub", width, outer("ArgMax", backwards, axis=1, keepdims=0))
    lengths, order = outer("TopK", lengths, rows, outputs=2)
    tokens = outer("ReduceSum", lengths)
    padding = outer("Sub", outer("Mul", rows, outer("Gather", lengths, [0])), tokens)
    root = outer("Sqrt", outer("Cast", outer("Div", padding, [STEP_TOKENS]), to=TensorProto.FLOAT))
    wanted = outer.most(
        outer("Cast", root, to=TensorProto.INT64), outer("Div", tokens, [MOST_TOKENS])
    )
    last = outer("Sub", rows, [1])
    step = outer("Add", outer("Div", last, outer.most(wanted, [1])), [1])
    steps = outer("Add", outer("Div", last, step), [1])
    # The last step is filled up with the shortest row.
    places = outer("Range", 0, outer("Reshape", outer("Mul", steps, step), []), 1)
    places = outer("Reshape", outer.least(places, last), outer("Concat", steps, step, axis=0))

    count = editor.new_name("step")
    mine = inner("Gather", places, count)
    length = inner("Gather", lengths, inner("Gather", mine, [0]))
    chosen = inner("Gather", order, mine)
    names = {
        x.name: inner("Slice", inner("Gather", x.name, chosen), [0], length, [1]) for x in inputs
    }
    # Some fusions need to know that the inputs have the same sizes.
    known = [
        typed_like(
            names[x.name], x, ["cut_rows", "cut_length", *(n or None for n in dims_of(x)[2:])]
        )
        for x in inputs
    ]
    results = inner.take_model(names)
    for place, rank in enumerate(ranks):
        if rank:
            pads = [0] * (rank + 1), inner("Sub", width, length), [0] * (rank - 2)
            results[place] = inner("Pad", results[place], inner("Concat", *pads, axis=0))
    back = outer("TopK", order, rows, outputs=2, largest=0)[1]
    for value, joined in zip(
        graph.output, outer.loop(steps, count, inner, results, known), strict=True
    ):
        outer("Gather", joined, back, outputs=[value.name])
    outer.become_model()


RULES = [
    Rule(
        "cut_padding",
        check,
        "{detail} of the positions are padding, and the mask saves none of their work",
        "Pad only to the longest row, or let tune cut the rows inside the model.",
        fix=fix,
        cuts_padding=True,
        experiment="with each row cut to its mask",
    )
]
