"""Converts a copy of a model to fp16 or int8 with the runtime's own tools.

Calibrating runs the model, so `convert` belongs in a child process.
"""

from pathlib import Path
from typing import Any

import onnx

from onnxprof.measure.worker.arrays import load_arrays
from onnxprof.model.graph import Graph
from onnxprof.model.model import save_whole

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
    source: str, data_folder: str, target: str, recipe: str, wide: bool, samples: list[str]
) -> None:
    """`recipe` is fp16 or an int8 recipe. `samples` are `.npz` files of calibration inputs."""
    # Given a path, the runtime's tools write and delete files beside it. They get a copy.
    model = onnx.load(source, format="protobuf", load_external_data=False)
    onnx.load_external_data_for_model(model, data_folder)
    if recipe == "fp16":
        from onnxruntime.transformers.float16 import convert_float_to_float16

        save_whole(convert_float_to_float16(model, keep_io_types=True), Path(target))
    else:
        _quantise(model, Path(target), recipe, wide, samples)


def _quantise(model: Any, target: Path, recipe: str, wide: bool, samples: list[str]) -> None:
    from onnxruntime import quantization

    opset = max((o.version for o in model.opset_import if o.domain in ("", "ai.onnx")), default=0)
    if 0 < opset < PER_CHANNEL_OPSET:
        model = onnx.version_converter.convert_version(model, PER_CHANNEL_OPSET)
        # The quantiser only touches true constants, and from version 4 an input is not one.
        weights = {tensor.name for tensor in model.graph.initializer}
        inputs = [value for value in model.graph.input if value.name not in weights]
        del model.graph.input[:]
        model.graph.input.extend(inputs)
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
    }
    if recipe == "dynamic":
        products = ["MatMul", "Gemm", "LSTM", "Attention"]
        quantization.quantize_dynamic(
            folded, target, op_types_to_quantize=products, reduce_range=not wide, **options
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
