"""Remove the outputs that a program never asks for, and the layers that only they need.

Finds: Outputs that a recorded program leaves out when it names the ones that it wants.
Why it is slow: The runtime computes every output of a model in every call.
Example: Outputs `logits`, `attentions` -> `logits`. If a later call asks for a removed output,
    `best.py` opens the original model.
Leaves alone: A program that asks for all the outputs and ignores some.
"""

from onnxprof.graph.graph import Node
from onnxprof.passes.base import Pass
from onnxprof.passes.editor import Editor
from onnxprof.profiler.diagnostics.unread_outputs import find


def apply(editor: Editor, _: list[Node]) -> None:
    outputs = editor.proto.graph.output
    for place in reversed(range(len(outputs))):
        if outputs[place].name in editor.context.unread:
            del outputs[place]


PASSES = [Pass("unread_outputs", find, apply, all_or_none=True)]
