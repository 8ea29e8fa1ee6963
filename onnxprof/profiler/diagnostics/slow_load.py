"""A model whose loading time is mostly graph optimization.

Finds: Graph optimization that takes more than half of the load, at least 30 ms, and at least as
long as 300 calls. It is ranked as if each load served 1,000 calls.
Why it is slow: Every new session folds the same constants and fuses the same layers again.
Example: A model that computes its weights from other constants, in a script that makes a few calls.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from onnxprof.graph.op_types import is_heavy
from onnxprof.profiler.diagnostic import GraphDiagnostic
from onnxprof.profiler.model_context import Match, ModelContext

if TYPE_CHECKING:
    from onnxprof.profiler.tables import Tables

# It counts if saving would spare half of the load, this long, and as long as this many calls.
MIN_MS, MIN_CALLS = 30.0, 300
# To rank a load among the causes of a call's time, it is spread over this many calls.
CALLS_PER_LOAD = 1000


def find(context: ModelContext) -> Match:
    measurement = context.measurement
    load_ms, reload_ms = measurement.load_ms, measurement.reload_ms
    if not (load_ms and reload_ms and measurement.turns):
        return Match([])
    call_ms = min(min(turn.calls_ms) for turn in measurement.turns)
    if load_ms - reload_ms < max(MIN_MS, MIN_CALLS * call_ms, reload_ms):
        return Match([])
    folded = [node for node in context.graph.nodes if context.graph.is_static(node)]
    detail = (
        f"{load_ms:,.0f} ms, as long as {load_ms / call_ms:,.0f} calls. Saved after the runtime "
        f"has optimized it, the model loads in {reload_ms:,.0f} ms"
    )
    return Match(sorted(folded, key=lambda node: not is_heavy(node.op)), detail, anyway=True)


def affected_ms(tables: "Tables", index: int, _: Sequence[str]) -> float:
    measurement = tables.measurements[index]
    return ((measurement.load_ms or 0) - (measurement.reload_ms or 0)) / CALLS_PER_LOAD


DIAGNOSTICS = [
    GraphDiagnostic(
        "slow_load",
        find,
        "Loading takes {detail}",
        "Save the optimized model once, and load that file.",
        least_share=0,
        affected_ms=affected_ms,
        calls_per_load=CALLS_PER_LOAD,
        fix="slow_load",
    )
]
