"""Vectorizes a layer, like `vmap`: one node does the work of many independent runs of the layer.

Each run, such as a loop iteration, is called a step. The steps' tensors are stacked along a new
first axis.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxprof.graph.builder import GraphBuilder
from onnxprof.graph.graph import Node
from onnxprof.graph.op_types import BATCHED_GATHER_OPSET, ELEMENTWISE, REDUCTIONS, SOFTMAX_OPSET
from onnxprof.passes.base import UNKNOWN_RANK, CannotRewrite, axes_of, require
from onnxprof.passes.editor import Editor


@dataclass(frozen=True)
class Value:
    """A tensor in a computation that is vectorized over steps, such as a loop's iterations.

    It either is `stacked`, with one slice per step on its first axis, or is the same in all steps.
    """

    name: str
    # The rank in one step.
    rank: int = 0
    stacked: bool = False


class Batcher(GraphBuilder):
    """Builds nodes that compute many steps, such as a loop's iterations, at once.

    `count` is the number of steps, or the name of a 1-D tensor that holds that number.
    """

    def __init__(self, editor: Editor, count: int | str) -> None:
        super().__init__(editor)
        self.graph, self.count = editor.graph, count

    def step(self, node: Node, inputs: Sequence[Value], ranks: Sequence[int]) -> list[Value]:
        """Add nodes that compute a layer for all the steps at once, or raise `CannotRewrite`.

        `ranks` holds the rank of each of the layer's outputs in a single step.
        """
        stacked = any(value.stacked for value in inputs)
        if not stacked:
            made: Any = self.add_like_multi(node, *_names(inputs))
        elif node.op == "Shape":
            require(not node.attributes)
            made, stacked = self.sizes(inputs[0].name, 1), False
        else:
            require(node.op in _RULES)
            require(not any(value.stacked for value in inputs[data_inputs(node) :]))
            made = _RULES[node.op](self, node, *inputs)
        names = [made] if isinstance(made, str) else made
        return [Value(name, rank, stacked) for name, rank in zip(names, ranks, strict=True)]

    def stack(self, x: Value) -> str:
        """Return `x` with a leading axis for the steps, repeating it if all steps share it."""
        if x.stacked:
            return x.name
        return self("Expand", x.name, self.shape(self.count, *[1] * x.rank))

    def aligned(self, x: Value, rank: int) -> str:
        """Insert axes of size 1 after a stacked tensor's first axis, until each slice has `rank`.

        It then broadcasts correctly against other stacked tensors.
        """
        return self.unsqueeze(x.name, *range(1, 1 + rank - x.rank)) if x.stacked else x.name


_Rule = Callable[..., Any]
# For each operator, the function that adds its batched version.
_RULES: dict[str, _Rule] = {}
# How many of an operator's first inputs may differ between the steps. None stands for all.
_DATA_INPUTS: dict[str, int | None] = {}


def can_batch(node: Node) -> bool:
    return node.op in _RULES or node.op == "Shape"


def data_inputs(node: Node) -> int:
    """Return how many leading inputs of a layer are data, rather than settings such as axes."""
    return _DATA_INPUTS.get(node.op, 1) or len(node.inputs)


def _batches(*ops: str, data: int | None = 1) -> Callable[[_Rule], _Rule]:
    """Return a decorator that registers a function as the way to vectorize the operators `ops`.

    Only an operator's first `data` inputs may have the added batch axis, or all if `data` is None.
    """

    def register(rule: _Rule) -> _Rule:
        _RULES.update(dict.fromkeys(ops, rule))
        _DATA_INPUTS.update(dict.fromkeys(ops, data))
        return rule

    return register


def _names(values: Sequence[Value]) -> list[str]:
    return [value.name for value in values]


@_batches(*ELEMENTWISE - {"Clip", "PRelu", "BiasGelu", "FastGelu"}, data=None)
@_batches("Clip", "PRelu", "Cast", "Identity", "Trilu")
def _elementwise(b: Batcher, node: Node, *inputs: Value) -> Any:
    rank = max(value.rank for value in inputs)
    return b.add_like(node, *(b.aligned(value, rank) for value in inputs))


_DEFAULT_AXIS = dict.fromkeys(("ArgMax", "ArgMin", "Split"), 0)


@_batches(*_DEFAULT_AXIS, "Softmax", "LogSoftmax", "TopK", "LpNormalization", "LayerNormalization")
def _along_an_axis(b: Batcher, node: Node, x: Value, *rest: Value) -> Any:
    old_softmax = "Softmax" in node.op and b.opset < SOFTMAX_OPSET
    axis = node.attributes.get("axis", _DEFAULT_AXIS.get(node.op, 1 if old_softmax else -1))
    return b.add_like_multi(node, x.name, *_names(rest), axis=axis % x.rank + 1)


@_batches("Concat", data=None)
def _concat(b: Batcher, node: Node, *inputs: Value) -> Any:
    axis = node.attributes["axis"] % inputs[0].rank
    return b.add_like(node, *map(b.stack, inputs), axis=axis + 1)


@_batches(*REDUCTIONS)
def _reduce(b: Batcher, node: Node, x: Value, *_: Value) -> Any:
    axes = [axis + 1 for axis in axes_of(b.graph, node, x.rank)]
    return b.reduce(node.op, x.name, axes, node.attributes.get("keepdims", 1))


@_batches("Squeeze", "Unsqueeze")
def _squeeze_or_unsqueeze(b: Batcher, node: Node, x: Value, *_: Value) -> Any:
    require("axes" in node.attributes or any(node.inputs[1:]))
    if node.op == "Squeeze":
        return b.squeeze(x.name, *(axis + 1 for axis in axes_of(b.graph, node, x.rank)))
    # Its axes count in the result, whose rank is only known once they are.
    rank = x.rank + len(axes_of(b.graph, node, UNKNOWN_RANK))
    return b.unsqueeze(x.name, *(axis + 1 for axis in axes_of(b.graph, node, rank)))


@_batches("Transpose")
def _transpose(b: Batcher, node: Node, x: Value) -> Any:
    order = node.attributes.get("perm", range(x.rank)[::-1])
    return b.transpose(x.name, [0, *(axis + 1 for axis in order)])


@_batches("Reshape")
def _reshape(b: Batcher, node: Node, x: Value, shape: Value) -> Any:
    return b.add_like(node, x.name, b.shape(b.count, shape.name))


@_batches("Flatten")
def _flatten(b: Batcher, node: Node, x: Value) -> Any:
    require(node.attributes.get("axis", 1) == 1)
    return b.reshape_exactly(x.name, b.sizes(x.name, 0, 2), b.product_of_sizes(x.name, 2))


def _shifted(b: Batcher, axes: str) -> str:
    """Renumber `axes` for a tensor that gained a first axis: add 1 to the non-negative ones."""
    return b("Where", b("Less", axes, 0), axes, b("Add", axes, 1))


@_batches("Slice")
def _slice(b: Batcher, node: Node, x: Value, starts: Value, ends: Value, *rest: Value) -> Any:
    axes, steps = (*_names(rest), "", "")[:2]
    axes = axes or b("Range", 0, b("Size", starts.name), 1)
    wide = (name and b.cast(name, np.int64) for name in (starts.name, ends.name, axes, steps))
    first, last, axes, steps = wide
    return b.add_like(node, x.name, first, last, _shifted(b, axes), steps)


@_batches("CumSum")
def _cumsum(b: Batcher, node: Node, x: Value, axis: Value) -> Any:
    return b.add_like(node, x.name, _shifted(b, b.cast(axis.name, np.int64)))


@_batches("Gather", "ArrayFeatureExtractor", data=2)
def _gather(b: Batcher, node: Node, x: Value, indices: Value) -> Any:
    axis = node.attributes.get("axis", 0) % x.rank
    if node.op != "Gather":
        require(x.rank > 1 and indices.rank == 1)
        axis = x.rank - 1
    if not indices.stacked:
        return b("Gather", x.name, indices.name, axis=axis + 1)
    if not x.stacked:
        return b.move(b("Gather", x.name, indices.name, axis=axis), x.rank + indices.rank, axis, 0)
    require(axis == 0 and b.opset >= BATCHED_GATHER_OPSET)
    return b("GatherND", x.name, b.cast(b.unsqueeze(indices.name, -1), np.int64), batch_dims=1)


@_batches("MatMul", data=2)
def _matmul(b: Batcher, _: Node, x: Value, y: Value) -> Any:
    if not y.stacked and y.rank <= 2:
        return b("MatMul", x.name, y.name)
    if not x.stacked and y.rank <= 2:
        # The steps' matrices stand side by side in one.
        wide = b.move(y.name, y.rank + 1, 0, 1)
        made = b("MatMul", x.name, b.merge_axes(wide, 1) if y.rank == 2 else wide)
        if y.rank == 2:
            made = b.reshape_exactly(made, b.sizes(made, 0, -1), b.sizes(wide, 1))
        return b.move(made, x.rank + y.rank - 1, x.rank - 1, 0)
    left = Value(b.unsqueeze(x.name, -2), 2, x.stacked) if x.rank == 1 else x
    right = Value(b.unsqueeze(y.name, -1), 2, y.stacked) if y.rank == 1 else y
    rank = max(left.rank, right.rank)
    made = b("MatMul", b.aligned(left, rank), b.aligned(right, rank))
    return b.squeeze(made, *(axis for axis, value in ((-2, x), (-1, y)) if value.rank == 1))


@_batches("Gemm", data=3)
def _gemm(b: Batcher, node: Node, x: Value, y: Value, *bias: Value) -> Any:
    require(node.attributes.get("alpha", 1) == node.attributes.get("beta", 1) == 1)
    require(x.stacked or y.stacked)
    left, right = (
        Value(b.move(value.name, 2 + value.stacked, -1, -2), 2, value.stacked)
        if node.attributes.get(flag)
        else value
        for value, flag in ((x, "transA"), (y, "transB"))
    )
    made = _matmul(b, node, left, right)
    return b("Add", made, b.aligned(bias[0], 2)) if bias and bias[0].name else made


@_batches(
    *"ConvTranspose MaxPool AveragePool GlobalAveragePool GlobalMaxPool BatchNormalization".split(),
    *"InstanceNormalization LRN DepthToSpace SpaceToDepth".split(),
)
def _per_sample(b: Batcher, node: Node, x: Value, *rest: Value) -> Any:
    """Batch a layer that treats each sample alone, by merging the steps into its batch axis."""
    require(len(node.outputs) == 1)
    made = b.add_like(node, b.merge_axes(x.name, 0), *_names(rest))
    return b.reshape_exactly(made, b.sizes(x.name, 0, 2), b.sizes(made, 1))


@_batches("Conv", data=3)
def _convolve(b: Batcher, node: Node, x: Value, *weights: Value) -> Any:
    weights = tuple(weight for weight in weights if weight.name)
    if not any(weight.stacked for weight in weights):
        return _per_sample(b, node, x, *weights)
    groups, source = node.attributes.get("group", 1), x.name
    if x.stacked or groups > 1:
        # Each step becomes a group of the channels.
        require(isinstance(b.count, int))
        groups *= b.count
        source = b.merge_axes(b.move(b.stack(x), x.rank + 1, 0, 1), 1)
    stacks = [b.stack(weight) for weight in weights]
    made = b.add_like(node, source, *(b.merge_axes(stack, 0) for stack in stacks), group=groups)
    made = b.reshape_exactly(made, b.sizes(made, 0, 1), b.sizes(stacks[0], 0, 2), b.sizes(made, 2))
    return b.move(made, x.rank + 1, 1, 0)


def rank_of(value: Any) -> int:
    """Return an array's rank, or raise `CannotRewrite` for a sequence or a map."""
    if not isinstance(value, np.ndarray):
        raise CannotRewrite
    return value.ndim
