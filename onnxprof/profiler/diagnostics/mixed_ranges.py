"""An output that joins large numbers with small ones, such as boxes in pixels with their scores.

The usual quantisers give a tensor one range, which rounds all the small numbers to one value.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from onnxprof.graph.graph import Node
from onnxprof.graph.op_types import VIEWS, is_heavy
from onnxprof.profiler.diagnostic import GraphDiagnostic
from onnxprof.profiler.model_context import Match, ModelContext

LEVELS = 255
# A part is ruined if it is left with fewer steps than this, and would have had many.
RUINED = 2


def find(context: ModelContext) -> Match:
    graph = context.graph
    if context.model.precision != "fp32" or not any(is_heavy(node.op) for node in graph.nodes):
        return Match([])
    names = (graph.origin(x.name, "Transpose", *VIEWS) for x in context.model.outline.graph.output)
    joins = (graph.producer.get(name) for name in names if not context.measurement.case.phase)
    return Match([node for node in joins if node and node.op == "Concat" and not node.owner])


def ranges(node: Node, seen: Mapping[str, Any]) -> str:
    """Words for the range of a join and that of its part which 8 bits would ruin. Else empty."""
    parts = [seen[name] for name in node.inputs if seen[name].dtype.kind == "f" and seen[name].size]
    if not parts or not all(np.isfinite(each).all() for each in parts):
        return ""
    low, high = min(each.min() for each in parts), max(each.max() for each in parts)
    ruined = [
        x
        for x in parts
        if np.ptp(x) < RUINED * (high - low) / LEVELS and len(np.unique(x)) > LEVELS
    ]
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
        "The output of {layers} joins {detail}. One 8-bit range for both cannot tell the latter "
        "apart, so quantising the whole model ruins them",
        "Leave the last layers in float, as tune's int8 does.",
        observe=ranges,
        fix="int8_static",
        lossy=True,
    )
]
