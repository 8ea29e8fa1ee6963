"""Static int8: convolutions and matrix products on integers, in ranges that samples have shown.

The layers are written between QuantizeLinear and DequantizeLinear, which each provider turns into
its own integer kernels. Those two are slow with a scale for each channel, so a channel's factor
goes into the weights on one side, and into the weights or one Mul on the other.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

from onnxprof.graph.graph import LOOPS, Graph, Node
from onnxprof.graph.op_types import is_heavy
from onnxprof.passes.editor import Editor
from onnxprof.passes.quantization.calibration import Key, Seen, calibrated
from onnxprof.passes.quantization.converters import has_wide_accumulators
from onnxprof.passes.quantization.ranges import (
    Range,
    Weights,
    factors_for,
    least_error_range,
    rounded,
    within,
)
from onnxprof.passes.quantization.saturation import responsive_range
from onnxprof.passes.quantization.weights import (
    LEAST_WEIGHTS,
    grouped,
    has_float_weights,
    input_key,
    paired_steps,
    with_bias,
)

# The runtime has integer kernels for these. The first give their results a range of their own, and
# the second only move values.
COMPUTING = {"Add", "Mul", "Concat", "Sigmoid", "LeakyRelu", "AveragePool", "GlobalAveragePool"}
MOVING = {"MaxPool", "Resize", "Split", "Slice"}


def can_quantize(graph: Graph) -> list[Node]:
    """Not the small layers after the last large ones, where values of different kinds are joined.

    Nor those in a body, whose tensors cannot be calibrated.
    """
    sizes = {
        node: max(
            (math.prod(graph.constants[x][1]) for x in node.inputs if x in graph.constants),
            default=0,
        )
        for node in graph.nodes
        if is_heavy(node.op)
    }
    large = min(LEAST_WEIGHTS, max(sizes.values(), default=0))
    body: set[Node] = set()
    for node in reversed(graph.nodes):
        readers = (reader for name in node.outputs for reader in graph.consumers.get(name, ()))
        if (
            sizes.get(node, -1) >= large
            or node.op in ("If", *LOOPS)
            or not body.isdisjoint(readers)
        ):
            body.add(node)
    return [
        node
        for node in graph.nodes
        if node in body and not node.owner and node.op in ("Conv", "MatMul", "Gemm")
        if has_float_weights(graph, node, None)
        and all(x in graph.static for x in node.inputs[1:] if x)
        if node.op == "Conv"
        or len(graph.constants[graph.origin(node.inputs[1], "Transpose")][1]) == 2
    ]


@dataclass(frozen=True)
class Stored:
    """A tensor as integers."""

    name: str
    range: Range


class StaticQuantizer:
    """If it is `fine`, the layers between convolutions stay in float, which allows for factors."""

    def __init__(self, editor: Editor, nodes: Iterable[Node], fine: bool) -> None:
        self._editor, self._graph, self._results = editor, editor.graph, editor.results
        context, graph = editor.context, editor.graph
        self._symmetric = context.int8_recipe == "symmetric"
        wide = has_wide_accumulators(context.instruction_sets)
        self._top = (
            63
            if context.int8_recipe == "static"
            or (context.int8_recipe != "static-full" and not self._symmetric and not wide)
            else 127
        )
        every = [n for n in can_quantize(graph) if not graph.replaceable.intersection(n.inputs)]
        self.heavy = set(every) & set(nodes)
        self._light = set() if fine or self._symmetric else self._between(self.heavy)
        # Another choice of layers then finds all its tensors calibrated.
        keys = {input_key(editor, node) for node in every}
        keys |= {
            (self._end(n), 0)
            for n in (*every, *self._between(set(every)))
            if n.op not in ("MatMul", "Gemm", *MOVING)
        }
        self._seen = calibrated(editor, keys)
        self._stored: dict[Key, Stored] = {}

    def _activation(self, node: Node) -> tuple[Node, float] | None:
        """The Relu or Clip after a layer that rounding can stand in for, with its ceiling."""
        readers = self._graph.consumers.get(node.outputs[0], [])
        if (
            len(readers) != 1
            or readers[0].owner
            or node.outputs[0] in self._results
            or node.op in MOVING
        ):
            return None
        if (reader := readers[0]).op == "Clip" and len(reader.inputs) == 3:
            low, high = (self._graph.small_values.get(name) for name in reader.inputs[1:])
            return (reader, high.item()) if high is not None and low == 0 else None
        return (reader, math.inf) if reader.op == "Relu" else None

    def _end(self, node: Node) -> str:
        activation = self._activation(node)
        return (activation[0] if activation else node).outputs[0]

    def _between(self, heavy: set[Node]) -> set[Node]:
        """The light layers that get only integers, and whose results reach a lowered Conv."""
        graph, integers, light = self._graph, set[str](), []
        for node in graph.nodes:
            data = node.inputs if node.op in COMPUTING else node.inputs[:1]
            has_kernel = node.op in COMPUTING | MOVING and (
                node.op == "Split" or len(node.outputs) == 1
            )
            if (
                has_kernel
                and not node.owner
                and node.name not in self._editor.context.excluded
                and integers.issuperset(data)
            ):
                light.append(node)
                integers.update([self._end(node), *node.outputs[1:]])
            elif node in heavy and node.op == "Conv":
                integers.add(self._end(node))
        reaching = {node for node in heavy if node.op == "Conv"}
        for node in reversed(light):
            ends = (self._end(node), *node.outputs[1:])
            if any(reader in reaching for name in ends for reader in graph.consumers.get(name, ())):
                reaching.add(node)
        # What feeds a layer that reaches a convolution reaches it too, so no input is lost here.
        return reaching - heavy

    def _weights(self, node: Node) -> Weights:
        values = grouped(self._editor, node)
        # Depthwise kernels widen to 16 bits first, so they cannot saturate.
        return Weights(values, 127 if values.shape[1:3] == (1, 1) else self._top)

    def _readers(self, key: Key) -> list[Node]:
        readers = (node for node in self._graph.consumers.get(key[0], ()) if node in self.heavy)
        return [node for node in readers if input_key(self._editor, node) == key]

    def _input_range(self, key: Key) -> Range:
        seen = self._seen[key]
        if self._symmetric:
            return Range(max(seen.highest.max(), -seen.lowest.min(), 1e-12) / 127, 0)
        readers = list(map(self._weights, self._readers(key)))
        return least_error_range(seen, factors_for(seen, readers, free=False))

    def _output_range(self, node: Node) -> Range:
        name, activation = self._end(node), self._activation(node)
        seen: Seen = self._seen[name, 0]
        ends = float(seen.lowest.min()), float(seen.highest.max())
        seen = within(seen, *responsive_range(self._graph, name, *ends, self._results))
        consumers, readers = self._graph.consumers.get(name, []), self._readers((name, 0))
        factors = None
        if node.op == "Conv" and self._light.isdisjoint(consumers):
            free = len(readers) == len(consumers) and name not in self._results
            factors = factors_for(seen, list(map(self._weights, readers)), free)
        return least_error_range(seen, factors, activation[1] if activation else math.inf)

    def _linear(self, op: str, x: str, range_: Range) -> str:
        zero = np.int8(0) if self._symmetric else np.uint8(range_.zero)
        return str(self._editor.add(op, x, np.float32(range_.scale), zero))

    def _rank(self, name: str) -> int:
        """Of a tensor that a convolution makes or reads."""
        around = [
            self._graph.producer.get(self._graph.origin(name, "Relu", "Clip")),
            *self._graph.consumers.get(name, ()),
        ]
        return next(
            len(self._editor.value(n.inputs[1]).shape)
            for n in around
            if n in self.heavy and n and n.op == "Conv"
        )

    def _by_channel(self, x: str, key: Key, factors: Any) -> str:
        shape = [-1] + [1] * (0 if key[1] else self._rank(key[0]) - 2)
        return str(self._editor.add("Mul", x, factors.reshape(shape)))

    def _integers(self, key: Key) -> Stored:
        if key not in self._stored:
            range_, x = self._input_range(key), key[0]
            x = x if range_.factors is None else self._by_channel(x, key, 1 / range_.factors)
            self._stored[key] = Stored(self._linear("QuantizeLinear", x, range_), range_)
        return self._stored[key]

    def _store(self, name: str, x: str, range_: Range) -> str:
        """Round `x`, which stands for the tensor. Returns it in float again, for other readers."""
        self._stored[name, 0] = Stored(self._linear("QuantizeLinear", x, range_), range_)
        x = self._linear("DequantizeLinear", self._stored[name, 0].name, range_)
        return x if range_.factors is None else self._by_channel(x, (name, 0), range_.factors)

    def _heavy(self, node: Node, output: Range | None) -> str:
        editor, key, weights = self._editor, input_key(self._editor, node), self._weights(node)
        x, values, mean = self._integers(key), weights.values, self._seen[key].mean
        has_bias = node.op == "Conv" and len(node.inputs) > 2 and node.inputs[2]
        bias = editor.value(node.inputs[2]) if has_bias else np.zeros(math.prod(values.shape[:2]))
        if x.range.factors is not None:
            values, mean = weights.times(x.range.factors), mean / x.range.factors
        if output and output.factors is not None:
            values = values / output.factors.reshape(*values.shape[:2], 1, 1)
            bias = bias / output.factors
        paired = weights.top < 127 and editor.context.on_cpu
        finest = paired_steps(values) if paired else abs(values).max((2, 3)) / weights.top
        integers, scales, bias = rounded(values, finest, bias, mean, x.range.scale)
        steps = np.float32(x.range.scale) * scales
        if node.op != "Conv" and not self._symmetric:
            sums = editor.add(
                "MatMulInteger", x.name, integers[0, :, :, 0].T, np.uint8(x.range.zero)
            )
            result = editor.add("Mul", editor.add("Cast", sums, to=onnx.TensorProto.FLOAT), steps)
            return with_bias(editor, node, editor.add("Add", result, bias))
        data, zeros = (
            self._linear("DequantizeLinear", x.name, x.range),
            np.zeros_like(scales, np.int8),
        )
        if node.op != "Conv":
            weight = editor.add("DequantizeLinear", integers[0, :, :, 0].T, scales, zeros, axis=1)
            return with_bias(
                editor, node, editor.add("Add", editor.add("MatMul", data, weight), bias)
            )
        integers = integers.reshape(editor.value(node.inputs[1]).shape)
        weight = editor.add("DequantizeLinear", integers, scales, zeros, axis=0)
        if not self._symmetric:
            whole = np.round(bias / steps).clip(-(2**31) + 256, 2**31 - 256).astype(np.int32)
            bias = editor.add("DequantizeLinear", whole, steps, zeros.astype(np.int32), axis=0)
        return str(editor.add_like(node, data, weight, bias))

    def alone(self, node: Node) -> str:
        """One of the layers, with its own conversions from float and back."""
        self._stored = {}
        if node.op != "Conv" or self._symmetric:
            return self._heavy(node, None)
        output = self._output_range(node)
        return self._store(self._end(node), self._heavy(node, output), output)

    def lower(self) -> None:
        for node in self._graph.nodes:
            if node in self.heavy and (node.op != "Conv" or self._symmetric):
                main = (
                    "Conv"
                    if node.op == "Conv"
                    else "MatMul"
                    if self._symmetric
                    else "MatMulInteger"
                )
                self._editor.replace(node, self._heavy(node, None), main)
            elif node in self.heavy:
                output = self._output_range(node)
                self._finish(node, self._heavy(node, output), output)
            elif node in self._light:
                self._quantize_elementwise(node)

    def _finish(self, node: Node, result: str, output: Range) -> None:
        if activation := self._activation(node):
            self._editor.replace(node, result, node.op)
            node, result = activation[0], node.outputs[0]
        self._editor.replace(node, self._store(node.outputs[0], result, output), node.op)

    def _quantize_elementwise(self, node: Node) -> None:
        editor, count = self._editor, len(node.inputs) if node.op in COMPUTING else 1
        stored = [self._stored[name, 0] for name in node.inputs[:count]]
        inputs = (self._linear("DequantizeLinear", each.name, each.range) for each in stored)
        made = editor.add_like(node, *inputs, *node.inputs[count:], outputs=len(node.outputs))
        if len(node.outputs) > 1:
            pairs = zip(node.outputs, made, strict=True)
            editor.replace_each(
                node, [self._store(*pair, stored[0].range) for pair in pairs], node.op
            )
        else:
            self._finish(
                node, made, stored[0].range if node.op in MOVING else self._output_range(node)
            )


def fix(fine: bool, editor: Editor, nodes: list[Node]) -> None:
    StaticQuantizer(editor, nodes, fine).lower()


def quantize_layer(fine: bool, editor: Editor, node: Node) -> str:
    if "quantiser" not in editor.shared:
        editor.shared["quantiser"] = StaticQuantizer(editor, editor.graph.nodes, fine)
    quantiser: StaticQuantizer = editor.shared["quantiser"]
    return quantiser.alone(node) if node in quantiser.heavy else editor.add_like(node, *node.inputs)
