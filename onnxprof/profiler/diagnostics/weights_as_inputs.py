"""Weights that are also listed as inputs.

Finds: Layers whose weights are also inputs that no call sets, if they take 5% of a call or more.
Why it is slow: The runtime cannot fold, fuse or repack a weight that may change in any call.
Example: A model that was exported with `keep_initializers_as_inputs=True`.
"""

import math
from collections.abc import Iterable

import onnx

from onnxprof.profiler.diagnostic import GraphDiagnostic
from onnxprof.profiler.model_context import Match, ModelContext
from onnxprof.text import counted

# Among unlisted weights, a listed one this small is a setting with a default, and stays an input.
SETTING_ELEMENTS = 4


def listed_weights(model: onnx.ModelProto, fed: Iterable[str]) -> set[str]:
    """Return the weights that are listed as inputs, except those that the calls do feed."""
    sizes = {tensor.name: math.prod(tensor.dims) for tensor in model.graph.initializer}
    names = sizes.keys() & {value.name for value in model.graph.input} - set(fed)
    if model.ir_version < 4 or max((sizes[name] for name in names), default=0) <= SETTING_ELEMENTS:
        return set()
    return {name for name in names if sizes[name] > SETTING_ELEMENTS or len(names) == len(sizes)}


def find(context: ModelContext) -> Match:
    names = listed_weights(context.model.outline, context.fed)
    nodes = [node for node in context.graph.nodes if names.intersection(node.inputs)]
    return Match(nodes, counted(len(names), "weight"))


DIAGNOSTICS = [
    GraphDiagnostic(
        "weights_as_inputs",
        find,
        "The file lists {detail} as inputs too, so the runtime cannot fuse or repack {layers}",
        "Remove the weights from the graph's inputs, as keep_initializers_as_inputs=False does at "
        "export.",
        fix="weights_as_inputs",
    )
]
