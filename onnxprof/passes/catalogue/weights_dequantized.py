"""Store as floats the weights that every call converts from integers.

Finds: Integer weights that are dequantized for a layer that runs in float.
Why it is slow: The runtime converts them again in every call.
Example: DequantizeLinear, MatMul -> MatMul.
Leaves alone: The weights of layers whose activations are quantized.
"""

from onnxprof.graph.graph import Node
from onnxprof.passes.base import Pass
from onnxprof.passes.editor import Editor
from onnxprof.profiler.diagnostics.weights_dequantized import find


def apply(editor: Editor, nodes: list[Node]) -> None:
    for node in nodes:
        editor.store(node, editor.value(node.outputs[0]))


PASSES = [Pass("weights_dequantised", find, apply)]
