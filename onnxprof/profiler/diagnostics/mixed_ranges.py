"""An output that joins large values with small ones.

Finds: A final Concat in an fp32 model, where one input's values would span fewer than 2 of the 255
steps of the output's int8 range.
Why it is slow: The model must stay in float, as the usual int8 rounds all the small values alike.
Example: A YOLO detector whose output holds boxes in pixels and scores from 0 to 1.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from onnxprof.graph.graph import Node
from onnxprof.graph.op_types import VIEWS, is_heavy
from onnxprof.profiler.diagnostic import GraphDiagnostic
from onnxprof.profiler.model_context import Match, ModelContext, made_by

# The steps in an 8-bit range.
LEVELS = 255
# A part is ruined if it is left with fewer steps than this, and would have had many.
MIN_STEPS = 2


def find(context: ModelContext) -> Match:
    graph = context.graph
    if context.model.precision != "fp32" or not any(is_heavy(node.op) for node in graph.nodes):
        return Match([])
    outputs = context.model.outline.graph.output
    names = (graph.origin(output.name, "Transpose", *VIEWS) for output in outputs)
    joins = (made_by(graph, name, "Concat") for name in names if not context.measurement.case.phase)
    return Match([node for node in joins if node and not node.owner])


def ranges(node: Node, seen: Mapping[str, Any]) -> str:
    """Return text on a Concat input whose values are too close together to survive int8, or "".

    All the inputs would share one quantization range. `seen` maps tensor names to their values.
    """
    parts = [seen[name] for name in node.inputs if seen[name].dtype.kind == "f" and seen[name].size]
    if not parts or not all(np.isfinite(part).all() for part in parts):
        return ""
    low, high = min(part.min() for part in parts), max(part.max() for part in parts)
    narrow = MIN_STEPS * (high - low) / LEVELS
    ruined = [part for part in parts if np.ptp(part) < narrow and np.unique(part).size > LEVELS]
    if not ruined:
        return ""
    return (
        f"values from {low:.3g} to {high:.3g} with others that only go from "
        f"{ruined[0].min():.2g} to {ruined[0].max():.2g}"
    )


DIAGNOSTICS = [
    GraphDiagnostic(
        "mixed_ranges",
        find,
        "The output of {layers} concatenates {detail}. One 8-bit scale for both is too coarse for "
        "the narrow range, so quantizing the whole model ruins those values",
        "Leave the last layers in float, as onnxprof tune does for int8.",
        observe=ranges,
        fix="int8_static",
        lossy=True,
    )
]
