"""A load that goes mostly on optimising the graph, which need only be done once."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from onnxprof.graph.op_types import is_heavy
from onnxprof.profiler.diagnostic import GraphDiagnostic
from onnxprof.profiler.model_context import Match, ModelContext

if TYPE_CHECKING:
    from onnxprof.profiler.tables import Tables


# It counts if saving would spare half of the load, this long, and as long as this many calls.
LEAST_MS, LEAST_CALLS = 30.0, 300
# To rank a load among the causes of a call's time, it is spread over this many calls.
CALLS_PER_LOAD = 1000


def find(context: ModelContext) -> Match:
    measurement = context.measurement
    if not (measurement.load_ms and measurement.reload_ms and measurement.turns):
        return Match([])
    call_ms = min(min(turn.calls_ms) for turn in measurement.turns)
    if measurement.load_ms - measurement.reload_ms < max(
        LEAST_MS, LEAST_CALLS * call_ms, measurement.reload_ms
    ):
        return Match([])
    folded = [node for node in context.graph.nodes if context.graph.is_static(node)]
    detail = (
        f"{measurement.load_ms:,.0f} ms, as long as {measurement.load_ms / call_ms:,.0f} calls. "
        f"The graph that the runtime has optimised loads in {measurement.reload_ms:,.0f} ms"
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
        "Save the optimised graph once, and load that.",
        least_share=0,
        affected_ms=affected_ms,
        calls_per_load=CALLS_PER_LOAD,
        fix="slow_load",
    )
]
