"""An fp16 model that the provider computes in fp32.

Finds: Convolutions and MatMuls that ran in fp32. They are always reported, with the time of the
casts.
Why it is slow: The provider has no fp16 kernels for them, so it casts to fp32 and back.
Example: A model that was converted to fp16 for a GPU, and is run on an x86 CPU.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from onnxprof.graph.op_types import is_heavy
from onnxprof.profiler.diagnostic import GraphDiagnostic
from onnxprof.profiler.model_context import Match, ModelContext

if TYPE_CHECKING:
    from onnxprof.profiler.tables import Tables


def find(context: ModelContext) -> Match:
    if context.model.precision != "fp16":
        return Match([])
    heavy = [node for node in context.graph.nodes if is_heavy(node.op)]
    return Match(context.ran_as(heavy, lambda k: [kind for kind, _ in k.inputs[:1]] == ["float"]))


def affected_ms(tables: "Tables", index: int, _: Sequence[str]) -> float:
    """Return the total time of the Cast kernels in one call of case `index`."""
    kernels = tables.kernels_of[index]
    return float(kernels["time_ms"][kernels["op_type"] == "Cast"].sum())


DIAGNOSTICS = [
    GraphDiagnostic(
        "fp16_in_fp32",
        find,
        "The file is in fp16, but this provider computes {layers} in fp32, with a Cast before and "
        "after",
        "For this provider, export in fp32.",
        least_share=0,
        affected_ms=affected_ms,
        fix="fp16_in_fp32",
        lossy=True,
    )
]
