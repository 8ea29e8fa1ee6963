"""MatMulNBits layers that compute in float.

Finds: MatMulNBits on the CPU without `accuracy_level=4`. Reported when the affected time is at
least 5% of a call.
Why it is slow: Only that level lets the kernel compute in int8.
Example: A 4-bit language model that was quantized with the default accuracy level.
"""

from onnxprof.profiler.diagnostic import GraphDiagnostic
from onnxprof.profiler.model_context import Match, ModelContext

# The accuracy level that allows int8 arithmetic.
INT8 = 4


def find(context: ModelContext) -> Match:
    nodes = context.nodes("MatMulNBits") if context.on_cpu else []
    return Match([node for node in nodes if node.attributes.get("accuracy_level") != INT8])


DIAGNOSTICS = [
    GraphDiagnostic(
        "accuracy_level",
        find,
        "MatMulNBits lacks accuracy_level=4 in {layers}, so it computes in float",
        "Set accuracy_level=4, which lets it compute in int8.",
        fix="accuracy_level",
        lossy=True,
    )
]
