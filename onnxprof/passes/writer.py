"""Short ways to add the nodes that move values about, in any opset from `LEAST_OPSET`."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx import TensorProto

from onnxprof.graph.graph import Graph, Node
from onnxprof.passes.editor import Editor

# From this opset, a softmax is along one axis and no longer over all that follow it.
SOFTMAX_OPSET = 13
# From this one, GatherND takes a batch.
BATCHED_GATHER_OPSET = 12
# From this one, a 0 in the shape of a Reshape can mean a size of 0.
ALLOW_ZERO_OPSET = 14
# As the end of a slice, this is the end of any axis.
END = 2**62
# With this for a rank, axes that count from the end stay apart from the others.
UNKNOWN_RANK = 2**16
REDUCTIONS = frozenset(
    f"Reduce{kind}" for kind in "Sum Mean Max Min Prod L1 L2 SumSquare LogSum LogSumExp".split()
)


class Unwritable(Exception):
    """The layer cannot be written in the way that was being tried."""


def require(condition: object) -> None:
    if not condition:
        raise Unwritable


def axes_of(graph: Graph, node: Node, rank: int) -> list[int]:
    """Those that an attribute or a constant second input names, from 0 up. Without any, all."""
    axes = node.attributes.get("axes")
    if axes is None and any(node.inputs[1:2]):
        require(graph.is_fixed(name := graph.origin(node.inputs[1])) and name in graph.small_values)
        axes = graph.small_values[name].ravel().tolist()
    require(rank and (axes or not node.attributes.get("noop_with_empty_axes")))
    return sorted(axis % rank for axis in axes or range(rank))


class Writer:
    def __init__(self, editor: Editor) -> None:
        self.editor, self.graph = editor, editor.graph

    def __call__(self, op: str, *inputs: Any, **attributes: Any) -> Any:
        return self.editor.add(op, *inputs, **attributes)

    def unsqueeze(self, x: str, *axes: int) -> str:
        return self.editor.add_in_opset("Unsqueeze", x, axes=list(axes)) if axes else x

    def squeeze(self, x: str, *axes: int) -> str:
        return self.editor.add_in_opset("Squeeze", x, axes=list(axes)) if axes else x

    def reduce(self, op: str, x: str, axes: Sequence[int], keep: int = 0) -> str:
        return self.editor.add_in_opset(op, x, axes=list(axes), keepdims=keep)

    def slice(self, x: str, axis: int, start: int, end: int = END, step: int = 1) -> str:
        return str(self("Slice", x, [start], [end], [axis], [step]))

    def sizes(self, x: str, start: int, end: int = END) -> str:
        """A part of its shape."""
        return self.slice(self("Shape", x), 0, start, end)

    def joined(self, *parts: int | str) -> Any:
        """A shape, from numbers and from parts of other shapes."""
        if all(isinstance(part, int) for part in parts):
            return np.array(parts, np.int64)
        return self("Concat", *(x if isinstance(x, str) else [x] for x in parts), axis=0)

    def reshape(self, x: str, *parts: int | str) -> str:
        return str(self("Reshape", x, self.joined(*parts)))

    def reshape_exactly(self, x: str, *parts: int | str) -> str:
        """Reshape to sizes that are all given, of which any may be 0 in some call.

        A plain Reshape takes a 0 for the input's size, and cannot work out a -1 beside one.
        """
        shape = self.joined(*parts)
        if self.editor.opset >= ALLOW_ZERO_OPSET:
            return str(self("Reshape", x, shape, allowzero=1))
        # The first 0 becomes -1, and any other becomes 1 until it is expanded.
        zeros = self("Cast", self("Equal", shape, [0]), to=TensorProto.INT64)
        is_first = self("Equal", self("Mul", self("CumSum", zeros, 0), zeros), [1])
        stand_in = self("Where", is_first, [-1], self("Add", shape, zeros))
        return str(self("Expand", self("Reshape", x, stand_in), shape))

    def product_of_sizes(self, x: str, start: int, end: int = END) -> str:
        """Return the product of a part of its shape, as a shape of one axis."""
        return self.reduce("ReduceProd", self.sizes(x, start, end), [0], 1)

    def merge_axes(self, x: str, axis: int) -> str:
        """Make one axis of this one and the next."""
        sizes = (
            self.sizes(x, 0, axis),
            self.product_of_sizes(x, axis, axis + 2),
            self.sizes(x, axis + 2),
        )
        return self.reshape_exactly(x, *sizes)

    def transpose(self, x: str, order: Sequence[int]) -> str:
        return x if list(order) == sorted(order) else str(self("Transpose", x, perm=list(order)))

    def move(self, x: str, rank: int, axis: int, to: int) -> str:
        order = [each for each in range(rank) if each != axis % rank]
        order.insert(to % rank, axis % rank)
        return self.transpose(x, order)
