"""Outputs that a program never asks for.

Finds: Layers that only feed outputs which a recorded program's calls leave out. Reported when the
affected time is at least 3% of a call.
Why it is slow: The runtime computes every output of a model, whichever ones a call names.
Example: A script that asks a segmentation model for `out`, and never for `aux`.
"""

from onnxprof.graph.dependencies import upstream_layers
from onnxprof.profiler.diagnostic import GraphDiagnostic
from onnxprof.profiler.model_context import Match, ModelContext
from onnxprof.text import some


def find(context: ModelContext) -> Match:
    model, unread = context.model, context.measurement.unread_outputs
    if not unread:
        return Match([])
    read = [value.name for value in model.outline.graph.output if value.name not in unread]
    idle = upstream_layers(model, unread) - upstream_layers(model, read, through_shapes=True)
    return Match([node for node in context.graph.nodes if node.name in idle], some(unread))


DIAGNOSTICS = [
    GraphDiagnostic(
        "unread_outputs",
        find,
        "The program never asks for {detail}, but the runtime still computes that, in {layers}",
        "Remove that output from the model.",
        least_share=0.03,
        fix="unread_outputs",
    )
]
