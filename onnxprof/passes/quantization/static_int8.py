"""Quantizes convolutions and MatMuls to static int8, with ranges from the calibration samples.

It writes the QDQ format (QuantizeLinear and DequantizeLinear), which each provider turns into its
own integer kernels. Per-channel activation scales are slow in QDQ. So a per-channel factor is
folded into the weights of the layers that read a tensor, and its inverse into the weights of the
layer that writes the tensor, or else into one Mul.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxprof.graph.graph import LOOPS, Graph, Node
from onnxprof.graph.op_types import is_heavy
from onnxprof.passes.editor import Editor
from onnxprof.passes.quantization import ranges, weights
from onnxprof.passes.quantization.calibration import Key, TensorStats, calibrated
from onnxprof.passes.quantization.converters import has_wide_accumulators
from onnxprof.passes.quantization.ranges import Range, Weights, factors_for
from onnxprof.passes.quantization.weights import has_float_weights, input_key, weight_shape

# The runtime has integer kernels for these. The first give their results a range of their own, and
# the second only move values.
COMPUTING = {"Add", "Mul", "Concat", "Sigmoid", "LeakyRelu", "AveragePool", "GlobalAveragePool"}
MOVING = {"MaxPool", "Resize", "Split", "Slice"}
_BETWEEN = COMPUTING | MOVING


def can_quantize(graph: Graph) -> list[Node]:
    """Return the convolutions and MatMuls that static int8 can take.

    It leaves out the model's small final layers, where a detector joins boxes with scores, and the
    layers inside an If or a Loop, whose tensors cannot be calibrated.
    """
    sizes = {node: _largest_constant(graph, node) for node in graph.nodes if is_heavy(node.op)}
    large = min(weights.MIN_WEIGHTS, max(sizes.values(), default=0))
    trunk: set[Node] = set()
    for node in reversed(graph.nodes):
        readers = (reader for name in node.outputs for reader in graph.consumers.get(name, ()))
        is_large = sizes.get(node, -1) >= large or node.op in ("If", *LOOPS)
        if is_large or not trunk.isdisjoint(readers):
            trunk.add(node)
    return [
        node
        for node in graph.nodes
        if node in trunk and not node.owner and node.op in ("Conv", "MatMul", "Gemm")
        if has_float_weights(graph, node, None) and graph.dynamic_inputs(node) == [node.inputs[0]]
        if node.op == "Conv" or len(weight_shape(graph, node)) == 2
    ]


def _largest_constant(graph: Graph, node: Node) -> int:
    shapes = (graph.constants[name][1] for name in node.inputs if name in graph.constants)
    return max(map(math.prod, shapes), default=0)


@dataclass(frozen=True)
class QuantizedTensor:
    """The name of a tensor's 8-bit version, and the range that it was quantized with."""

    name: str
    range: Range


class StaticQuantizer:
    """Rewrites layers in static int8. With `fine`, elementwise layers such as Add stay in float."""

    def __init__(self, editor: Editor, nodes: Iterable[Node], fine: bool) -> None:
        self._editor, self._graph, self._results = editor, editor.graph, editor.results
        context, graph = editor.context, editor.graph
        self._symmetric = context.int8_recipe == "symmetric"
        wide = has_wide_accumulators(context.instruction_sets)
        full = wide or context.int8_recipe in ("static-full", "symmetric")
        self._top = 127 if full and context.int8_recipe != "static" else 63
        every = [n for n in can_quantize(graph) if not graph.replaceable.intersection(n.inputs)]
        self.heavy = set(every) & set(nodes)
        self._elementwise = set() if fine or self._symmetric else self._between(self.heavy)
        # Another choice of layers then finds all its tensors calibrated.
        keys = {input_key(editor, node) for node in every}
        for node in (*every, *self._between(set(every))):
            if node.op not in ("MatMul", "Gemm", *MOVING):
                keys.add((self._end(node), 0))
        self._seen = calibrated(editor, keys)
        self._stored: dict[Key, QuantizedTensor] = {}

    def _activation(self, node: Node) -> tuple[Node, float] | None:
        """Return a following Relu or Clip that QuantizeLinear can replace, and its upper bound."""
        readers = self._graph.consumers.get(node.outputs[0], [])
        is_returned = node.outputs[0] in self._results
        if len(readers) != 1 or readers[0].owner or is_returned or node.op in MOVING:
            return None
        if (reader := readers[0]).op == "Clip" and len(reader.inputs) == 3:
            low, high = (self._graph.small_values.get(name) for name in reader.inputs[1:])
            return (reader, high.item()) if high is not None and low == 0 else None
        return (reader, math.inf) if reader.op == "Relu" else None

    def _end(self, node: Node) -> str:
        """Return the name of a layer's output, taken after any Relu or Clip that is fused in."""
        activation = self._activation(node)
        return (activation[0] if activation else node).outputs[0]

    def _between(self, heavy: set[Node]) -> set[Node]:
        """Return the layers, such as Add, that lie between quantized Convs and can stay in int8."""
        graph, integers, between = self._graph, set[str](), []
        for node in graph.nodes:
            data = node.inputs if node.op in COMPUTING else node.inputs[:1]
            has_kernel = node.op == "Split" or (node.op in _BETWEEN and len(node.outputs) == 1)
            allowed = not node.owner and node.name not in self._editor.context.excluded
            if has_kernel and allowed and integers.issuperset(data):
                between.append(node)
                integers.update([self._end(node), *node.outputs[1:]])
            elif node in heavy and node.op == "Conv":
                integers.add(self._end(node))
        reaching = {node for node in heavy if node.op == "Conv"}
        for node in reversed(between):
            ends = (self._end(node), *node.outputs[1:])
            if any(reader in reaching for name in ends for reader in graph.consumers.get(name, ())):
                reaching.add(node)
        # What feeds a layer that reaches a convolution reaches it too, so no input is lost here.
        return reaching - heavy

    def _weights(self, node: Node) -> Weights:
        values = weights.grouped(self._editor, node)
        # Depthwise kernels widen to 16 bits first, so they cannot saturate.
        return Weights(values, 127 if values.shape[1:3] == (1, 1) else self._top)

    def _readers(self, key: Key) -> list[Node]:
        readers = (node for node in self._graph.consumers.get(key[0], ()) if node in self.heavy)
        return [node for node in readers if input_key(self._editor, node) == key]

    def _input_range(self, key: Key) -> Range:
        seen = self._seen[key]
        if self._symmetric:
            return Range(max(seen.magnitudes.max(), 1e-12) / 127, 0)
        readers = list(map(self._weights, self._readers(key)))
        return ranges.least_error_range(seen, factors_for(seen, readers, free=False))

    def _output_range(self, node: Node) -> Range:
        name, activation = self._end(node), self._activation(node)
        seen: TensorStats = self._seen[name, 0]
        ends = float(seen.lowest.min()), float(seen.highest.max())
        low, high = ranges.responsive_range(self._graph, name, *ends, self._results)
        seen = ranges.within(seen, low, high)
        consumers, readers = self._graph.consumers.get(name, []), self._readers((name, 0))
        factors = None
        if node.op == "Conv" and self._elementwise.isdisjoint(consumers):
            free = len(readers) == len(consumers) and name not in self._results
            factors = factors_for(seen, list(map(self._weights, readers)), free)
        return ranges.least_error_range(seen, factors, activation[1] if activation else math.inf)

    def _linear(self, op: str, x: str, range_: Range) -> str:
        zero = np.int8(0) if self._symmetric else np.uint8(range_.zero)
        return self._editor.add(op, x, np.float32(range_.scale), zero)

    def _rank(self, name: str) -> int:
        """Return the rank of a tensor that a convolution makes or reads."""
        producer = self._graph.producer.get(self._graph.origin(name, "Relu", "Clip"))
        around = (producer, *self._graph.consumers.get(name, ()))
        conv = next(node for node in around if node and node in self.heavy and node.op == "Conv")
        return len(weight_shape(self._graph, conv))

    def _by_channel(self, x: str, key: Key, factors: Any) -> str:
        shape = [-1] + [1] * (0 if key[1] else self._rank(key[0]) - 2)
        return self._editor.add("Mul", x, factors.reshape(shape))

    def _integers(self, key: Key) -> QuantizedTensor:
        """Return the 8-bit version of a tensor, adding a QuantizeLinear on first use."""
        if key not in self._stored:
            range_, x = self._input_range(key), key[0]
            x = x if range_.factors is None else self._by_channel(x, key, 1 / range_.factors)
            self._stored[key] = QuantizedTensor(self._linear("QuantizeLinear", x, range_), range_)
        return self._stored[key]

    def _store(self, name: str, x: str, range_: Range) -> str:
        """Quantize `x`, record it as the 8-bit version of `name`, and return it dequantized."""
        self._stored[name, 0] = QuantizedTensor(self._linear("QuantizeLinear", x, range_), range_)
        x = self._linear("DequantizeLinear", self._stored[name, 0].name, range_)
        return x if range_.factors is None else self._by_channel(x, (name, 0), range_.factors)

    def _heavy(self, node: Node, output: Range | None) -> str:
        """Add a convolution or a MatMul with int8 weights, and return its result in float."""
        editor, key, original = self._editor, input_key(self._editor, node), self._weights(node)
        x, values, mean = self._integers(key), original.values, self._seen[key].mean
        has_bias = node.op == "Conv" and node.input(2)
        bias = editor.value(node.inputs[2]) if has_bias else np.zeros(math.prod(values.shape[:2]))
        if x.range.factors is not None:
            values, mean = original.times(x.range.factors), mean / x.range.factors
        if output and output.factors is not None:
            values = values / output.factors.reshape(*values.shape[:2], 1, 1)
            bias = bias / output.factors
        paired = original.top < 127 and editor.context.on_cpu
        finest = weights.paired_steps(values) if paired else abs(values).max((2, 3)) / original.top
        integers, scales, bias = ranges.rounded(values, finest, bias, mean, x.range.scale)
        steps = np.float32(x.range.scale) * scales
        if node.op != "Conv" and not self._symmetric:
            zero = np.uint8(x.range.zero)
            sums = editor.add("MatMulInteger", x.name, integers[0, :, :, 0].T, zero)
            result = editor.add("Mul", editor.cast(sums, np.float32), steps)
            return weights.with_bias(editor, node, editor.add("Add", result, bias))
        data = self._linear("DequantizeLinear", x.name, x.range)
        zeros = np.zeros_like(scales, np.int8)
        if node.op != "Conv":
            weight = editor.add("DequantizeLinear", integers[0, :, :, 0].T, scales, zeros, axis=1)
            result = editor.add("MatMul", data, weight)
            return weights.with_bias(editor, node, editor.add("Add", result, bias))
        integers = integers.reshape(editor.value(node.inputs[1]).shape)
        weight = editor.add("DequantizeLinear", integers, scales, zeros, axis=0)
        if not self._symmetric:
            whole = np.round(bias / steps).clip(-(2**31) + 256, 2**31 - 256).astype(np.int32)
            bias = editor.add("DequantizeLinear", whole, steps, zeros.astype(np.int32), axis=0)
        return editor.add_like(node, data, weight, bias)

    def alone(self, node: Node) -> str:
        """Add an int8 copy of one layer that takes and returns floats, and shares no tensors."""
        self._stored = {}
        if node.op != "Conv" or self._symmetric:
            return self._heavy(node, None)
        output = self._output_range(node)
        return self._store(self._end(node), self._heavy(node, output), output)

    def quantize_all(self) -> None:
        for node in self._graph.nodes:
            if node in self.heavy and (node.op != "Conv" or self._symmetric):
                self._editor.replace(node, self._heavy(node, None), "Conv MatMul MatMulInteger")
            elif node in self.heavy:
                output = self._output_range(node)
                self._finish(node, self._heavy(node, output), output)
            elif node in self._elementwise:
                self._quantize_elementwise(node)

    def _finish(self, node: Node, result: str, output: Range) -> None:
        if activation := self._activation(node):
            self._editor.replace(node, result, node.op)
            node, result = activation[0], node.outputs[0]
        self._editor.replace(node, self._store(node.outputs[0], result, output), node.op)

    def _quantize_elementwise(self, node: Node) -> None:
        editor, count = self._editor, len(node.inputs) if node.op in COMPUTING else 1
        stored = [self._stored[name, 0] for name in node.inputs[:count]]
        inputs = (self._linear("DequantizeLinear", t.name, t.range) for t in stored)
        made = editor.add_like_multi(node, *inputs, *node.inputs[count:])
        output = stored[0].range if node.op in MOVING else self._output_range(node)
        if len(made) > 1:
            pairs = zip(node.outputs, made, strict=True)
            editor.replace_multi(node, [self._store(*pair, output) for pair in pairs], node.op)
        else:
            self._finish(node, made[0], output)


def apply(fine: bool, editor: Editor, nodes: list[Node]) -> None:
    StaticQuantizer(editor, nodes, fine).quantize_all()


def quantize_layer(fine: bool, editor: Editor, node: Node) -> str:
    """Add a quantized copy of one layer, or a plain copy if it cannot be quantized."""
    if "quantizer" not in editor.shared:
        editor.shared["quantizer"] = StaticQuantizer(editor, editor.graph.nodes, fine)
    quantizer: StaticQuantizer = editor.shared["quantizer"]
    return quantizer.alone(node) if node in quantizer.heavy else editor.add_like(node, *node.inputs)
