"""A classifier that returns a dict for each row.

Finds: ZipMap, if it and the time outside the kernels take 5% of a call.
Why it is slow: The runtime builds a map for each row, and Python then converts each one to a dict.
Example: A scikit-learn classifier that was converted with skl2onnx's defaults.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from onnxprof.profiler.diagnostic import GraphDiagnostic
from onnxprof.profiler.model_context import Match, ModelContext

if TYPE_CHECKING:
    from onnxprof.profiler.tables import Tables


def find(context: ModelContext) -> Match:
    return Match(context.nodes("ZipMap"))


def affected_ms(tables: "Tables", index: int, layers: Sequence[str]) -> float:
    """Return the time of the ZipMap `layers`, plus the time that a call spends in no kernel."""
    outside_ms: float = tables.trusted_ms.get(index, 0) - tables.kernels_of[index]["time_ms"].sum()
    return tables.layers_ms(index, layers) + max(outside_ms, 0)


DIAGNOSTICS = [
    GraphDiagnostic(
        "zipmap",
        find,
        "ZipMap builds a dict for each row in {layers}, mostly outside any kernel",
        "Return the tensor of scores instead, as options={'zipmap': False} does in skl2onnx.",
        affected_ms=affected_ms,
        fix="zipmap",
    )
]
