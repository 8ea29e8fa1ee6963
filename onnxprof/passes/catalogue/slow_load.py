"""Save the graph as the runtime has optimized it, so that it loads sooner.

Finds: Graph optimization that takes more than half of the load, at least 30 ms, and at least as
    long as 300 calls.
Why it is slow: The runtime folds constants and fuses layers again in every load.
Example: MatMul and Tanh of constants -> their stored result.
Leaves alone: The layouts that suit only one processor, which each load still chooses.
"""

import onnx

from onnxprof.graph.graph import Node
from onnxprof.graph.model import save_whole
from onnxprof.graph.signature import signature_of, with_signature
from onnxprof.passes.base import Pass
from onnxprof.passes.catalogue.transformer_fusions import LAYER_NORM_OPSET
from onnxprof.passes.editor import Editor, open_session
from onnxprof.profiler.diagnostics.slow_load import find


def apply(editor: Editor, _: list[Node]) -> None:
    """Replace the model with the runtime's optimized graph, without CPU-specific layouts."""
    # In an older opset, the extended level would write a LayerNormalization that is not valid.
    ops, folder = {node.op for node in editor.graph.nodes}, editor.context.folder
    normalizes = editor.opset < LAYER_NORM_OPSET and "ReduceMean" in ops
    level = "ENABLE_EXTENDED" if editor.context.on_cpu and not normalizes else "ENABLE_BASIC"
    outside, saved = signature_of(editor.proto), folder / "saved.onnx"
    source = save_whole(editor.proto, folder / "unsaved.onnx")[-1]
    open_session(source, level=level, optimized_model_filepath=str(saved))
    editor.proto = with_signature(onnx.load(saved), outside)


PASSES = [Pass("slow_load", find, apply, all_or_none=True, for_load=True)]
