"""A model of the kernels that a provider runs best, for the roofline's ceilings."""

from typing import Any

import numpy as np
import onnx

from onnxprof.graph.builder import Array, GraphBuilder

STREAM = "stream"
# Three tensors of 48 MB, which is more than a core's share of any cache.
STREAM_ELEMENTS = 12_000_000


def peak_model(precisions: set[str], scale: int) -> tuple[onnx.ModelProto, dict[str, Array]]:
    """A convolution can beat a plain matrix product, so there is one of each for each precision."""
    builder, random = GraphBuilder(), np.random.default_rng(0)
    stream = [builder.input(np.broadcast_to(np.float32(1), STREAM_ELEMENTS)) for _ in range(2)]
    outputs: dict[str, Any] = {builder.node("Add", *stream, name=STREAM): np.float32}
    work = {
        "Conv": ((scale, 128, 42, 42), (128, 128, 3, 3)),
        "MatMul": ((512 * scale, 768), (768, 768)),
    }
    for op, shapes in work.items():
        data, weights = (random.random(shape, np.float32) for shape in shapes)
        for dtype in [np.float32] + ([np.float16] if "fp16" in precisions else []):
            operands = builder.input(data.astype(dtype)), builder.constant(weights / 64, dtype)
            outputs[builder.node(op, *operands)] = dtype
        if "int8" in precisions:
            unsigned = builder.constant(0.01, np.float32), builder.constant(128, np.uint8)
            signed = unsigned[0], builder.constant(0, np.int8)
            left, right = (
                builder.input((data * 255).astype(np.uint8)),
                builder.constant(weights * 63, np.int8),
            )
            outputs[builder.node(f"QLinear{op}", left, *unsigned, right, *signed, *unsigned)] = (
                np.uint8
            )
    return builder.model(outputs), builder.inputs


def device_peak_model(precisions: set[str], scale: int) -> tuple[onnx.ModelProto, dict[str, Array]]:
    """For a GPU. At scale 4 each kernel does over 200 GFLOP, or moves 768 MB.

    The large tensors are made on the device, from one row of each.
    """
    builder, random = GraphBuilder(), np.random.default_rng(0)

    def large(shape: tuple[int, ...], dtype: Any) -> str:
        row = builder.input(random.random((1, *shape[1:])).astype(dtype))
        return builder.node("Expand", row, builder.constant(shape, np.int64))

    stream = [large((4096 * scale, 4096), np.float32) for _ in range(2)]
    outputs: dict[str, Any] = {builder.node("Add", *stream, name=STREAM): np.float32}
    work = {
        "Conv": ((16 * scale, 256, 58, 58), (256, 256, 3, 3)),
        "MatMul": ((8192 * scale, 2048), (2048, 2048)),
    }
    for op, (data, weights) in work.items():
        for dtype in [np.float32] + ([np.float16] if "fp16" in precisions else []):
            operands = large(data, dtype), builder.constant(random.random(weights) / 1024, dtype)
            outputs[builder.node(op, *operands)] = dtype
    return builder.model(outputs), builder.inputs
