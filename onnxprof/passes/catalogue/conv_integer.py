"""Compute dynamically quantized convolutions in float, which changes the outputs a little.

Finds: The ConvInteger layers that dynamic quantization makes of convolutions.
Why it is slow: ConvInteger has no well-tuned kernel.
Example: DynamicQuantizeLinear, ConvInteger, Cast, Mul -> Conv. `tune` then tries `int8_static`.
"""

import numpy as np

from onnxprof.graph.graph import Node
from onnxprof.passes.base import Effect, Pass
from onnxprof.passes.editor import Editor
from onnxprof.profiler.diagnostics.conv_integer import find, quantized_chain


def apply(editor: Editor, nodes: list[Node]) -> None:
    for node in nodes:
        if node.op == "ConvInteger" and (chain := quantized_chain(editor.graph, node)):
            quantize, _, scaling, scale = chain
            weight = editor.value(node.inputs[1]).astype(np.float32)
            by_filter = [-1] + [1] * (weight.ndim - 1)
            if zero := node.input(3):
                weight -= editor.value(zero).reshape(by_filter)
            weight *= editor.value(scale).reshape(by_filter)
            result = editor.add_like(node, quantize.inputs[0], weight, op="Conv")
            editor.replace(scaling, result, "Conv", named=node)


PASSES = [Pass("conv_integer", find, apply, Effect.LOSSY)]
