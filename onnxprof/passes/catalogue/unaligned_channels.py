"""Pad the channels of convolutions with zeros, to a whole block of the CPU's layout.

Finds: On x86, a channel count that is no multiple of 4, as pruning often leaves.
Why it is slow: The fast kernels for the blocked layout do not take such a convolution.
Example: Conv, Relu, Conv with 57 channels between them -> the same with 64.
Leaves alone: Grouped convolutions, and 1-D or 3-D ones.
"""

from typing import Any

import numpy as np

from onnxprof.graph.graph import Node
from onnxprof.graph.op_types import ACTIVATIONS
from onnxprof.passes.base import Pass
from onnxprof.passes.editor import Editor
from onnxprof.profiler.diagnostics import unaligned_channels as diagnostic
from onnxprof.profiler.kernel_mapping.cpu_dispatch import ALIGNMENT, block_size

_POOLS = frozenset("MaxPool AveragePool GlobalAveragePool GlobalMaxPool Identity".split())
_JOINS = frozenset("Add Sub Mul Max Min Sum PRelu".split())


class _Padder:
    """Adds extra channels to convolutions, and keeps them through the layers in between.

    The extra channels may hold any finite values: a convolution that reads them has zero weights
    for them, and they are sliced off before any layer that would be affected.
    """

    def __init__(self, editor: Editor, targets: list[Node]) -> None:
        self._editor, self._graph, self._targets = editor, editor.graph, set(targets)
        self._block = block_size(editor.context.instruction_sets)
        # For a tensor that has a padded copy: that copy, and its own count of channels.
        self._padded_copies: dict[str, tuple[str, int]] = {}
        # The tensors whose channels reach a convolution that is to be padded.
        self._wanted: set[str] = set()
        for node in reversed(self._graph.nodes):
            if node in self._targets or (node.outputs[0] in self._wanted and self._carries(node)):
                self._wanted.update(self._graph.dynamic_inputs(node))

    def _carries(self, node: Node) -> bool:
        """Return whether each output channel of a layer comes from the same input channel."""
        if node.op == "ReduceMean":
            given: Any = self._graph.small_values.get(node.inputs[-1], [])
            axes = [axis % 4 for axis in node.attributes.get("axes", given)]
            return bool(axes) and min(axes) > 1 and node.attributes.get("keepdims", 1) == 1
        if node.op == "Resize" and len(node.inputs) < 4 and "axes" not in node.attributes:
            return list(self._graph.small_values.get(node.inputs[-1], [])[:2]) == [1, 1]
        known = node.op in ACTIVATIONS | _POOLS | _JOINS | {"BatchNormalization"}
        return known and len(node.outputs) == 1

    def _padded(self, array: Any, *axes: int, value: float = 0) -> Any:
        widths = [(0, -size % self._block * (i in axes)) for i, size in enumerate(array.shape)]
        return np.pad(array, widths, constant_values=value)

    def visit(self, node: Node) -> None:
        if channels := diagnostic.channel_counts(self._graph, node):
            self._convolution(node, *channels)
        elif node.outputs[0] in self._wanted and self._carries(node):
            self._carry(node)

    def _convolution(self, node: Node, inputs: int, outputs: int, depthwise: bool) -> None:
        editor, x, reads = self._editor, node.inputs[0], node in self._targets
        wanted = node.outputs[0] in self._wanted and outputs % ALIGNMENT > 0
        if not reads and (depthwise or not wanted):
            return
        writes, more = depthwise or wanted, -inputs % self._block
        if reads and x in self._padded_copies:
            x = self._padded_copies[x][0]
        elif reads:
            x = editor.add_in_opset("Pad", x, pads=[0, 0, 0, 0, 0, more, 0, 0])
        axes = [0] * writes + [1] * (reads and not depthwise)
        weight, *bias = (editor.value(name) for name in node.inputs[1:] if name)
        arrays = [self._padded(weight, *axes), *(self._padded(array, *axes) for array in bias)]
        result = editor.add_like(node, x, *arrays, group=inputs + more if depthwise else 1)
        self._finish(node, result, outputs if writes else None)

    def _carry(self, node: Node) -> None:
        copies = [self._padded_copies.get(name) for name in self._graph.dynamic_inputs(node)]
        if None in copies or len(counts := {copy[1] for copy in copies if copy}) != 1:
            return
        count = counts.pop()
        inputs: list[Any] = []
        for name in node.inputs:
            value = self._editor.value(name) if name in self._graph.static else None
            if node.op == "BatchNormalization" and value is not None:
                inputs.append(self._padded(value, 0, value=1))
            elif node.op in _JOINS and value is not None and value.ndim > 4:
                return
            elif node.op in _JOINS and value is not None and value.shape[-3:-2] == (count,):
                inputs.append(self._padded(value, value.ndim - 3))
            else:
                inputs.append(self._padded_copies.get(name, [name])[0])
        self._finish(node, self._editor.add_like(node, *inputs), count)

    def _finish(self, node: Node, result: str, count: int | None) -> None:
        """Replace a layer with `result`, sliced back to `count` channels if it was padded."""
        if count:
            self._padded_copies[node.outputs[0]] = result, count
            result = self._editor.add_in_opset("Slice", result, starts=[0], ends=[count], axes=[1])
        self._editor.replace(node, result, node.op)


def apply(editor: Editor, nodes: list[Node]) -> None:
    padder = _Padder(editor, nodes)
    for node in editor.graph.nodes:
        padder.visit(node)


PASSES = [Pass("unaligned_channels", diagnostic.find, apply, all_or_none=True)]
