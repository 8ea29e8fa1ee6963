"""Folds a copy of a model, or converts it to dynamic int8, with the runtime's own tools.

They open sessions, so they belong in a child process.
"""

import tempfile
from pathlib import Path

import onnx

from onnxprof.graph.file import all_nodes
from onnxprof.graph.graph import Graph, Node
from onnxprof.graph.model import save_whole
from onnxprof.graph.signature import signature_of, with_signature
from onnxprof.passes.editor import Editor, open_session

# With these, 8-bit products are summed in 32 bits. Without, x86 sums pairs in 16 and can saturate.
WIDE_ACCUMULATORS = ("avx512_vnni", "avx_vnni", "amx_int8", "asimd")
# Per-channel scales need this opset.
PER_CHANNEL_OPSET = 13
# DynamicQuantizeLinear needs this opset.
DYNAMIC_OPSET = 11
_WEIGHTS_FILE = "session.optimized_model_external_initializers_file_name"
RECIPE_NOTES = {
    "static": "static, unsigned activations, weights of 7 to 8 bits with a scale for each channel",
    "static-full": "static, unsigned activations, 8-bit weights with a scale for each channel",
    "symmetric": "static, signed and symmetric, which is the only scheme that this provider takes",
    "dynamic": "dynamic, MatMuls only, a weight scale for each channel",
}


def choose_recipe(graph: Graph, instruction_sets: list[str]) -> str:
    """Choose static int8 for a convolutional network, and dynamic int8 for any other model."""
    ops = [node.op for node in graph.nodes]
    if ops.count("Conv") < max(sum(ops.count(op) for op in ("MatMul", "Gemm", "LSTM")), 1):
        return "dynamic"
    return "static-full" if has_wide_accumulators(instruction_sets) else "static"


def has_wide_accumulators(instruction_sets: list[str]) -> bool:
    """Return whether the processor sums 8-bit products in 32 bits, and so cannot saturate."""
    return any(name in WIDE_ACCUMULATORS for name in instruction_sets)


def settable_layers(graph: Graph) -> set[str]:
    """Return the layers that read an input's default, which a converter takes for a weight."""
    return {node.name for node in graph.nodes if graph.replaceable.intersection(node.inputs)}


def dynamic_int8(editor: Editor, _: list[Node]) -> None:
    """Quantize a model dynamically, apart from the excluded layers. Its signature stays."""
    from onnxruntime import quantization

    context, signature = editor.context, signature_of(editor.proto)
    excluded = {*context.excluded, *settable_layers(editor.graph)}
    # Given a path, the runtime's tools write and delete files beside it. They get a copy.
    with tempfile.TemporaryDirectory(dir=context.folder) as scratch:
        files = save_whole(_folded(editor), Path(scratch, "source.onnx"))
        target = Path(scratch, "int8.onnx")
        quantization.quantize_dynamic(
            files[-1],
            target,
            op_types_to_quantize=["MatMul", "Gemm", "LSTM", "Attention"],
            per_channel=True,
            reduce_range=not has_wide_accumulators(context.instruction_sets),
            weight_type=quantization.QuantType.QInt8,
            # It turns a Gemm into a MatMul first, under this name.
            nodes_to_exclude=sorted(excluded | {f"{name}_MatMul" for name in excluded}),
            use_external_data_format=len(files) > 1,
            # It cannot infer the types that follow the runtime's own operators.
            extra_options={"EnableSubgraph": True, "DefaultTensorType": onnx.TensorProto.FLOAT},
        )
        model = onnx.load(target)
    nodes = all_nodes(model.graph)
    taken = {node.name for node in nodes}
    for node in nodes:
        if (name := node.name.removesuffix("_quant")) not in taken:
            node.name = name
    editor.proto = with_signature(model, signature)


def in_recent_opset(editor: Editor) -> None:
    """Upgrade and constant-fold the model, if its opset is too old or it has BatchNorms."""
    ops = {node.op for node in editor.graph.nodes}
    if editor.opset < DYNAMIC_OPSET or "BatchNormalization" in ops:
        fold(editor)


def fold(editor: Editor) -> None:
    """Raise the model's opset for per-channel scales, and fold its constants and BatchNorms."""
    editor.open(with_signature(_folded(editor), signature_of(editor.proto)))


def _folded(editor: Editor) -> onnx.ModelProto:
    """Upgrade a model to an opset with per-channel scales, and fold its constants and BatchNorms.

    An unfolded BatchNorm would run in float between int8 convolutions. ONNX Runtime's own
    preprocessing for quantization is not used, as in 1.24 to 1.30 it discards the folded model.
    """
    model = editor.proto
    if editor.opset < PER_CHANNEL_OPSET:
        model = onnx.version_converter.convert_version(model, PER_CHANNEL_OPSET)
        model.ir_version = max(model.ir_version, 7)
    with tempfile.TemporaryDirectory(dir=editor.context.folder) as folder:
        files, saved = save_whole(model, Path(folder, "copy.onnx")), Path(folder, "folded.onnx")
        entries = {_WEIGHTS_FILE: "folded.data"} if len(files) > 1 else {}
        # This fusion renames layers, which could then not be excluded.
        off = ["MatMulAddFusion"]
        open_session(files[-1], off, entries, "ENABLE_BASIC", optimized_model_filepath=str(saved))
        folded = onnx.load(saved)
    # The runtime leaves the nodes that it makes unnamed, and only names can be excluded.
    for index, node in enumerate(all_nodes(folded.graph)):
        node.name = node.name or f"{node.op_type}_unnamed_{index}"
    # It also lists every domain that it knows.
    used = {"", *(node.domain for node in all_nodes(folded.graph))}
    imports = [opset for opset in folded.opset_import if opset.domain in used]
    del folded.opset_import[:]
    folded.opset_import.extend(imports)
    return folded
