"""Make int8 activations unsigned, which can change the outputs a little.

Finds: On x86, a signed int8 tensor that feeds more than one layer.
Why it is slow: The integer kernels take unsigned activations, so those layers run in float.
Example: QuantizeLinear to int8 -> QuantizeLinear to uint8, with the zero point raised by 128.
"""

import numpy as np

from onnxprof.graph.file import graphs
from onnxprof.graph.graph import Node
from onnxprof.passes.base import Effect, Pass
from onnxprof.passes.editor import Editor
from onnxprof.profiler.diagnostics.signed_activations import find


def apply(editor: Editor, nodes: list[Node]) -> None:
    for node in nodes:
        if node.op in ("QuantizeLinear", "DequantizeLinear"):
            # The runtime only fuses nodes whose zero points it can see to be equal.
            if (name := node.inputs[2]) not in editor.shared:
                zero = editor.value(name).astype(np.int16) + 128
                editor.shared[name] = editor.constant(zero.astype(np.uint8))
            result = editor.add_like(node, *node.inputs[:2], editor.shared[name], output_dtype=None)
            editor.replace(node, result, node.op)
    for scope in graphs(editor.proto.graph):
        del scope.value_info[:]


PASSES = [Pass("signed_activations", find, apply, Effect.LOSSY, all_or_none=True)]
