"""A load that goes mostly on optimising the graph, which need only be done once."""

import onnx

from onnxprof.fixes.editing import Editor, open_session
from onnxprof.fixes.fix import Fix, Scene, Seen, Times
from onnxprof.model.exterior import exterior, with_exterior
from onnxprof.model.graph import Node
from onnxprof.model.model import save_whole
from onnxprof.model.op_types import is_heavy

# It counts if saving would spare half of the load, this long, and as long as this many calls.
LEAST_MS, LEAST_CALLS = 30.0, 300
# To rank a load among the causes of a call's time, it is spread over this many calls.
CALLS_PER_LOAD = 1000


def see(scene: Scene) -> Seen:
    found = scene.measurement
    if not (found.load_ms and found.reload_ms and found.turns):
        return Seen([])
    call_ms = min(min(turn.calls_ms) for turn in found.turns)
    if found.load_ms - found.reload_ms < max(LEAST_MS, LEAST_CALLS * call_ms, found.reload_ms):
        return Seen([])
    folded = [node for node in scene.graph.nodes if scene.graph.is_static(node)]
    detail = (
        f"{found.load_ms:,.0f} ms, as long as {found.load_ms / call_ms:,.0f} calls. The graph "
        f"that the runtime has optimised loads in {found.reload_ms:,.0f} ms"
    )
    return Seen(sorted(folded, key=lambda node: not is_heavy(node.op)), detail, anyway=True)


def stake(times: Times) -> float:
    found = times.measurement
    return ((found.load_ms or 0) - (found.reload_ms or 0)) / CALLS_PER_LOAD


def cure(editor: Editor, _: list[Node]) -> None:
    """The highest level is left for each load, as its layouts suit one processor only."""
    import onnxruntime as ort

    level = "ORT_ENABLE_EXTENDED" if editor.bench.on_cpu else "ORT_ENABLE_BASIC"
    outside, saved = exterior(editor.proto), editor.bench.folder / "saved.onnx"
    open_session(
        save_whole(editor.proto, editor.bench.folder / "unsaved.onnx")[-1],
        graph_optimization_level=getattr(ort.GraphOptimizationLevel, level),
        optimized_model_filepath=str(saved),
    )
    editor.proto = with_exterior(onnx.load(saved), outside)


FIXES = [
    Fix(
        "slow_load",
        see,
        "Loading takes {detail}",
        "Save the optimised graph once, and load that.",
        cure=cure,
        stake=stake,
        least_share=0,
        for_load=True,
    )
]
