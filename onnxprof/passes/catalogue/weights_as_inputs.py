"""Take weights off the model's list of inputs.

Finds: Weights that are also listed as inputs.
Why it is slow: Any call could change them, so the runtime cannot fold or repack them.
Example: Conv whose weight is an input -> Conv whose weight is a constant.
Leaves alone: Inputs that the samples feed. An initializer of up to 4 values also stays an input, as
    it is probably a default such as a threshold, unless the model lists every initializer.
"""

from onnxprof.graph.graph import Node
from onnxprof.graph.model import drop_inputs
from onnxprof.passes.base import Pass
from onnxprof.passes.editor import Editor
from onnxprof.profiler.diagnostics.weights_as_inputs import find, listed_weights


def apply(editor: Editor, _: list[Node]) -> None:
    drop_inputs(editor.proto, listed_weights(editor.proto, editor.context.fed))


PASSES = [Pass("weights_as_inputs", find, apply)]
