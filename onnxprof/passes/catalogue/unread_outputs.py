"""The runtime computes every output of a model, even one that the call does not ask for."""

from onnxprof.graph.dependencies import feeding
from onnxprof.graph.graph import Node
from onnxprof.passes.base import Match, ModelContext, Rule
from onnxprof.passes.editor import Editor
from onnxprof.text import some


def check(context: ModelContext) -> Match:
    model, unread = context.model, context.measurement.unread_outputs
    read = [value.name for value in model.outline.graph.output if value.name not in unread]
    idle = feeding(model, unread) - feeding(model, read, through_shapes=True) if unread else ()
    return Match([node for node in context.graph.nodes if node.name in idle], some(unread))


def fix(editor: Editor, _: list[Node]) -> None:
    outputs = editor.proto.graph.output
    for place in reversed(range(len(outputs))):
        if outputs[place].name in editor.context.unread:
            del outputs[place]


RULES = [
    Rule(
        "unread_outputs",
        check,
        "The program never asks for {detail}, but the runtime still computes that, in {layers}",
        "Take that output out of the model.",
        fix=fix,
        least_share=0.03,
        all_or_none=True,
    )
]
