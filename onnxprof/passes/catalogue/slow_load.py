"""A load that goes mostly on optimising the graph, which need only be done once."""

import onnx

from onnxprof.graph.graph import Node
from onnxprof.graph.model import save_whole
from onnxprof.graph.op_types import is_heavy
from onnxprof.graph.signature import signature_of, with_signature
from onnxprof.passes.base import Match, ModelContext, Rule, Times
from onnxprof.passes.catalogue.transformer_fusions import LAYER_NORM_OPSET
from onnxprof.passes.editor import Editor, open_session

# It counts if saving would spare half of the load, this long, and as long as this many calls.
LEAST_MS, LEAST_CALLS = 30.0, 300
# To rank a load among the causes of a call's time, it is spread over this many calls.
CALLS_PER_LOAD = 1000


def check(context: ModelContext) -> Match:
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


def affected_ms(times: Times) -> float:
    measurement = times.measurement
    return ((measurement.load_ms or 0) - (measurement.reload_ms or 0)) / CALLS_PER_LOAD


def fix(editor: Editor, _: list[Node]) -> None:
    """The highest level is left for each load, as its layouts suit one processor only."""
    import onnxruntime as ort

    # In an older opset, the extended level would write a LayerNormalization that is not valid.
    normalises = editor.opset < LAYER_NORM_OPSET and "ReduceMean" in {
        n.op for n in editor.graph.nodes
    }
    level = (
        "ORT_ENABLE_EXTENDED" if editor.context.on_cpu and not normalises else "ORT_ENABLE_BASIC"
    )
    outside, saved = signature_of(editor.proto), editor.context.folder / "saved.onnx"
    open_session(
        save_whole(editor.proto, editor.context.folder / "unsaved.onnx")[-1],
        graph_optimization_level=getattr(ort.GraphOptimizationLevel, level),
        optimized_model_filepath=str(saved),
    )
    editor.proto = with_signature(onnx.load(saved), outside)


RULES = [
    Rule(
        "slow_load",
        check,
        "Loading takes {detail}",
        "Save the optimised graph once, and load that.",
        fix=fix,
        all_or_none=True,
        affected_ms=affected_ms,
        least_share=0,
        for_load=True,
    )
]
