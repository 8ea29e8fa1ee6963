"""A load that goes mostly on optimising the graph, which need only be done once."""

import onnx

from onnxprof.graph.graph import Node
from onnxprof.graph.model import save_whole
from onnxprof.graph.signature import signature_of, with_signature
from onnxprof.passes.base import Pass
from onnxprof.passes.catalogue.transformer_fusions import LAYER_NORM_OPSET
from onnxprof.passes.editor import Editor, open_session
from onnxprof.profiler.diagnostics.slow_load import (
    find,
)


def apply(editor: Editor, _: list[Node]) -> None:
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


PASSES = [Pass("slow_load", find, apply, all_or_none=True, for_load=True)]
