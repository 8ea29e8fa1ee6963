"""Set tiny weights to zero in the file.

Finds: Float weights under 1e-30. A profile reports them only if an experiment shows the gain.
Why it is slow: Multiplying by them gives denormal numbers, which many Intel processors compute very
    slowly.
Example: Conv with a weight of 1e-35 -> Conv with 0 in its place.
"""

import numpy as np
from onnx import numpy_helper

from onnxprof.errors import NothingToFix
from onnxprof.graph.file import graphs
from onnxprof.graph.graph import Node
from onnxprof.graph.op_types import is_heavy
from onnxprof.passes.base import Pass, Screening
from onnxprof.passes.editor import Editor
from onnxprof.profiler.model_context import Match, ModelContext

# Floats are denormal below 1.2e-38, which a weight of this size reaches with a small activation.
# The runtime's option that flushes denormals only works in a process's first session, and changes
# the arithmetic of the program around it. Zeros in the file have neither fault.
TINY = 1e-30


def find(context: ModelContext) -> Match:
    """Match every Conv, MatMul or similar layer with float weights, when running on the CPU.

    The weights' values are not available here, so `apply` is what looks for the tiny ones.
    """
    constants = context.graph.constants
    nodes = [node for node in context.graph.nodes if is_heavy(node.op) and context.on_cpu]
    return Match([n for n in nodes if any(constants.get(x, [""])[0] == "float" for x in n.inputs)])


def apply(editor: Editor, nodes: list[Node]) -> None:
    scopes, changing = list(graphs(editor.proto.graph)), set(nodes)
    stored = {tensor.name: tensor for scope in scopes for tensor in scope.initializer}
    constants = (node for scope in scopes for node in scope.node if node.op_type == "Constant")
    stored |= {node.output[0]: node.attribute[0].t for node in constants}
    zeroed = 0
    for name in {name for node in nodes for name in node.inputs} & stored.keys():
        is_float = editor.graph.constants[name][0] == "float" and stored[name].data_type
        if is_float and changing.issuperset(editor.graph.consumers[name]):
            weight = numpy_helper.to_array(stored[name])
            if (tiny := (abs(weight) < TINY) & (weight != 0)).any():
                stored[name].CopyFrom(numpy_helper.from_array(np.where(tiny, 0, weight), name))
                zeroed += 1
    if not zeroed:
        raise NothingToFix(f"no weight is under {TINY:g}")


_SCREENING = Screening(f"with the weights under {TINY:g} set to 0", on_layers=True)
PASSES = [Pass("denormals_as_zero", find, apply, gain=0.15, screening=_SCREENING)]
