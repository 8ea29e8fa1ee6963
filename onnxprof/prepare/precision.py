"""Converts a copy of a model to fp16 or int8 with the runtime's own tools.

Calibrating runs the model, so `convert` belongs in a child process.
"""

import contextlib
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import onnx

from onnxprof.measure.worker.arrays import load_arrays
from onnxprof.model.exterior import exterior, with_exterior
from onnxprof.model.file import graphs
from onnxprof.model.graph import Graph, sort_nodes
from onnxprof.model.model import drop_inputs, read_whole, save_whole, without_weights

# With these, 8-bit products are summed in 32 bits. Without, x86 sums pairs in 16 and can saturate.
WIDE_ACCUMULATORS = ("avx512_vnni", "avx_vnni", "amx_int8", "asimd")
# Per-channel scales need it.
PER_CHANNEL_OPSET = 13
SYMMETRIC_OPTIONS = {"ActivationSymmetric": True, "WeightSymmetric": True, "QuantizeBias": False}
RECIPE_NOTES = {
    "static": "static, unsigned activations, 7-bit weights with a scale for each channel",
    "static-full": "static, unsigned activations, 8-bit weights with a scale for each channel",
    "symmetric": "static, signed and symmetric, which is the only form that this provider takes",
    "dynamic": "dynamic, matrix products only, a weight scale for each channel",
}


def choose_recipe(graph: Graph, instruction_sets: list[str]) -> str:
    """Static suits convolutional networks, and dynamic suits transformers and recurrent ones."""
    ops = [node.op for node in graph.nodes]
    if ops.count("Conv") < max(sum(ops.count(op) for op in ("MatMul", "Gemm", "LSTM")), 1):
        return "dynamic"
    return "static-full" if has_wide_accumulators(instruction_sets) else "static"


def has_wide_accumulators(instruction_sets: list[str]) -> bool:
    return any(name in WIDE_ACCUMULATORS for name in instruction_sets)


def convert(
    source: dict[str, Any], target: str, recipe: str, wide: bool, samples: list[str]
) -> None:
    """`recipe` is fp16 or an int8 recipe. `samples` are `.npz` files of calibration inputs."""
    model = converted(read_whole(**source), Path(target).parent, recipe, wide, samples)
    save_whole(model, Path(target))


def converted(
    model: onnx.ModelProto,
    folder: Path,
    recipe: str,
    wide: bool,
    samples: list[str],
    spared: Iterable[str] = (),
) -> onnx.ModelProto:
    """The result has the model's inputs, outputs and metadata. `spared` layers stay in float."""
    weights = {tensor.name for tensor in model.graph.initializer}
    # The tools only touch true constants, and from IR version 4 an input is not one.
    drop_inputs(model, weights)
    outside = exterior(model)
    if recipe == "fp16":
        from onnxruntime.transformers.float16 import convert_float_to_float16

        # Its own shape inference would serialise the model, which fails above 2 GB.
        weightless = without_weights(model)
        with contextlib.suppress(onnx.shape_inference.InferenceError):
            weightless = onnx.shape_inference.infer_shapes(weightless)
        for scope, other in zip(graphs(model.graph), graphs(weightless.graph), strict=True):
            del scope.value_info[:]
            scope.value_info.extend(other.value_info)
        model = convert_float_to_float16(model, keep_io_types=True, disable_shape_infer=True)
        sort_nodes(model.graph)
    else:
        # Given a path, the runtime's tools write and delete files beside it. They get a copy.
        with tempfile.TemporaryDirectory(dir=folder) as own:
            _quantise(model, target := Path(own, "int8.onnx"), recipe, wide, samples, list(spared))
            model = onnx.load(target)
        nodes = [node for graph in graphs(model.graph) for node in graph.node]
        taken = {node.name for node in nodes}
        for node in nodes:
            if (name := node.name.removesuffix("_quant")) not in taken:
                node.name = name
    return with_exterior(model, outside)


def _quantise(
    model: Any, target: Path, recipe: str, wide: bool, samples: list[str], spared: list[str]
) -> None:
    from onnxruntime import quantization

    opset = max((o.version for o in model.opset_import if o.domain in ("", "ai.onnx")), default=0)
    if 0 < opset < PER_CHANNEL_OPSET:
        model = onnx.version_converter.convert_version(model, PER_CHANNEL_OPSET)
        model.ir_version = max(model.ir_version, 7)
    copy, folded = target.with_name("copy.onnx"), target.with_name("folded.onnx")
    large = len(save_whole(model, copy)) > 1
    # BatchNorm must be folded first, or it stays between integer convolutions as a float island.
    quantization.quant_pre_process(
        copy, folded, skip_symbolic_shape=True, save_as_external_data=large
    )
    options = {
        "per_channel": True,
        "weight_type": quantization.QuantType.QInt8,
        "use_external_data_format": large,
        "nodes_to_exclude": spared,
    }
    if recipe == "dynamic":
        products = ["MatMul", "Gemm", "LSTM", "Attention"]
        quantization.quantize_dynamic(
            folded,
            target,
            op_types_to_quantize=products,
            reduce_range=not wide,
            # It cannot infer the types that follow the runtime's own operators.
            extra_options={"EnableSubgraph": True, "DefaultTensorType": onnx.TensorProto.FLOAT},
            **options,
        )
        return

    symmetric = recipe == "symmetric"

    class Reader:
        feeds = (load_arrays(Path(path)) for path in samples)

        def get_next(self) -> dict[str, Any] | None:
            return next(self.feeds, None)

    quantization.quantize_static(
        folded,
        target,
        Reader(),
        activation_type=getattr(quantization.QuantType, "QInt8" if symmetric else "QUInt8"),
        extra_options=SYMMETRIC_OPTIONS if symmetric else {},
        reduce_range=recipe == "static",
        **options,
    )
