"""Builds the ONNX model that benchmarks a single operator, and computes its expected output."""

from collections.abc import Callable
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np
import onnx

from onnxprof.graph.builder import Array, GraphBuilder
from onnxprof.profiler.opbench import reference, shapes
from onnxprof.profiler.opbench.shapes import Addition, Convolution, MatMulShape, Shape, Sizes

ADD_SCALE, ADD_ZERO = 0.1, 5
ZERO_POINT = 128
# Weights of 7 bits cannot saturate the 16-bit sums of processors without VNNI.
WEIGHT_LIMIT = 64
RELATIVE_TOLERANCE = {"fp32": 1e-3, "fp16": 1e-1, "fp16-mixed": 1e-1}
_QUANTIZED = {"int8": "QLinear{}", "int8-int32": "{}Integer"}
_RESULT_TYPES = {"fp32": np.float32, "int8": np.uint8, "int8-int32": np.int32}
_Add = Callable[..., str]


@dataclass(frozen=True)
class Benchmark:
    """One operator's model and inputs, with the expected output at a sample of positions."""

    model: onnx.ModelProto
    inputs: dict[str, Array]
    # Both operands and the result.
    bytes: int
    output_shape: Sizes
    positions: list[Sizes]
    expected: Array
    # Relative L2 error for floats, and steps for integers.
    tolerance: float

    def error(self, output: Array) -> float:
        if output.shape != self.output_shape:
            return float("inf")
        difference = output[*zip(*self.positions, strict=True)].astype(np.float64) - self.expected
        if output.dtype.kind != "f":
            return float(np.abs(difference).max())
        return float(np.linalg.norm(difference)) / max(float(np.linalg.norm(self.expected)), 1e-30)


def why_unavailable(shape: Shape, pass_: str, dtype: str) -> str | None:
    if dtype not in (shapes.ADD_DTYPES if isinstance(shape, Addition) else shapes.DTYPES):
        return f"this operator is not available in {dtype}"
    if pass_ != "forward" and (not isinstance(shape, Convolution) or shape.transposed):
        return "only convolutions have backward passes here"
    if dtype in _QUANTIZED and _real_pass(shape, pass_) == "backward-data":
        return "the runtime has no quantised ConvTranspose"
    return None


def _real_pass(shape: Shape, pass_: str) -> str:
    return "backward-data" if isinstance(shape, Convolution) and shape.transposed else pass_


def build(shape: Shape, pass_: str, dtype: str) -> Benchmark:
    if isinstance(shape, Addition):
        return _addition(shape, dtype)
    pass_ = _real_pass(shape, pass_)
    if isinstance(shape, MatMulShape):
        sizes, weighted = (shape.left, shape.right, shape.output), shape.weighted
    else:
        weighted = pass_ != "backward-filter"
        sizes = {
            "forward": (shape.input, shape.weight, shape.output),
            "backward-data": (shape.output, shape.weight, shape.input),
            "backward-filter": (shape.input, shape.output, shape.weight),
        }[pass_]
    first, second = _operands(sizes[0], sizes[1], dtype)
    positions = reference.sample_positions(sizes[2])
    if isinstance(shape, MatMulShape):
        expected = reference.matmul_at(shape, first, second, positions)
    else:
        expected = reference.convolution_at(shape, pass_, first, second, positions)
    builder = GraphBuilder()
    step = max(float(np.abs(expected).max()) / (ZERO_POINT - 1), 1.0)
    stored = _stored(first, second, dtype)
    names = builder.input(stored[0]), (builder.constant if weighted else builder.input)(stored[1])
    add = _operator_adder(builder, dtype, step)
    if isinstance(shape, MatMulShape):
        result = add("MatMul", *names)
    else:
        result = _convolution(builder, add, shape, pass_, *names)
    result_type = _RESULT_TYPES.get(dtype, np.float16)
    if dtype == "int8":
        expected = np.clip(np.rint(expected / np.float32(step)) + ZERO_POINT, 0, 255)
    size = sum(array.nbytes for array in stored) + prod(sizes[2]) * np.dtype(result_type).itemsize
    tolerance = RELATIVE_TOLERANCE.get(dtype, float(dtype == "int8"))
    model = builder.model({result: result_type})
    return Benchmark(model, builder.inputs, size, sizes[2], positions, expected, tolerance)


def _operands(first: Sizes, second: Sizes, dtype: str) -> tuple[Array, Array]:
    """Return two random arrays of the given shapes. Quantized ones are int8, centered on zero."""
    random = np.random.default_rng(0)
    if dtype in _QUANTIZED:
        weights = random.integers(1 - WEIGHT_LIMIT, WEIGHT_LIMIT, second, np.int8)
        return random.integers(-128, 128, first, np.int8), weights
    kind = np.float32 if dtype == "fp32" else np.float16
    data, weights = (random.random(size, np.float32) - 0.5 for size in (first, second))
    return data.astype(kind), weights.astype(kind)


def _stored(first: Array, second: Array, dtype: str) -> tuple[Array, Array]:
    def unsigned(array: Array) -> Array:
        return array.view(np.uint8) ^ np.uint8(ZERO_POINT)

    if dtype not in _QUANTIZED:
        return first, second
    # Older runtimes have ConvInteger only for two unsigned operands.
    return unsigned(first), second if dtype == "int8" else unsigned(second)


def _operator_adder(builder: GraphBuilder, dtype: str, step: float) -> _Add:
    """Return a function that adds an operator to the graph in `dtype`: QLinearConv for int8 Conv.

    `step` is the quantization scale of an int8 output.
    """

    def add(op: str, first: str, second: str, **attributes: Any) -> str:
        operands = [first, second]
        if dtype == "fp16-mixed":
            operands = [builder.node("Cast", name, to=onnx.TensorProto.FLOAT) for name in operands]
        elif dtype == "int8-int32":
            operands += [builder.constant(ZERO_POINT, np.uint8)] * 2
        elif dtype == "int8":
            one, scale = (builder.constant(value, np.float32) for value in (1, step))
            zero, signed = builder.constant(ZERO_POINT, np.uint8), builder.constant(0, np.int8)
            operands = [first, one, zero, second, one, signed, scale, zero]
        name = _QUANTIZED.get(dtype, "{}").format(op)
        result = builder.node(name, *operands, name="operator", **attributes)
        if dtype == "fp16-mixed":
            return builder.node("Cast", result, to=onnx.TensorProto.FLOAT16)
        return result

    return add


def _convolution(
    builder: GraphBuilder, add: _Add, shape: Convolution, pass_: str, first: str, second: str
) -> str:
    shared = {"pads": shape.pads, "group": shape.groups}
    if pass_ == "forward":
        return add("Conv", first, second, strides=shape.stride, dilations=shape.dilation, **shared)
    if pass_ == "backward-data":
        # The input's last rows, which no window of a strided convolution starts on.
        unused = [slack % stride for slack, stride in zip(shape.slack, shape.stride, strict=True)]
        steps = {"strides": shape.stride, "dilations": shape.dilation, "output_padding": unused}
        return add("ConvTranspose", first, second, **steps, **shared)
    # The batch is what is summed over, so it takes the channels' place, group by group.
    axes = len(shape.size)
    swap = [1, 0, *range(2, 2 + axes)]
    if shape.groups == 1:
        data = builder.node("Transpose", first, perm=swap)
    else:
        split = builder.constant([shape.batch, shape.groups, -1, prod(shape.size)], np.int64)
        data = builder.node("Transpose", builder.node("Reshape", first, split), perm=[2, 1, 0, 3])
        joined = builder.constant([-1, shape.groups * shape.batch, *shape.size], np.int64)
        data = builder.node("Reshape", data, joined)
    gradient = builder.node("Transpose", second, perm=swap)
    result = add("Conv", data, gradient, strides=shape.dilation, dilations=shape.stride, **shared)
    crop = (builder.constant(values, np.int64) for values in ([0] * axes, shape.kernel, swap[2:]))
    return builder.node("Transpose", builder.node("Slice", result, *crop), perm=swap)


def _addition(shape: Addition, dtype: str) -> Benchmark:
    builder, random = GraphBuilder(), np.random.default_rng(0)
    kind = np.dtype("float32" if dtype == "fp32" else dtype)
    arrays = [random.integers(0, 100, shape.output, np.int8).astype(kind) for _ in range(2)]
    first, second = map(builder.input, arrays)
    positions = reference.sample_positions(shape.output)
    values = [array[*zip(*positions, strict=True)].astype(np.float64) for array in arrays]
    expected = values[0] + values[1]
    scale = builder.constant(ADD_SCALE, np.float32) if dtype != "fp32" else ""
    if dtype == "fp32":
        result = builder.node("Add", first, second, name="operator")
    elif dtype == "int32":
        zero = builder.constant(ADD_ZERO, np.float32)
        casts = (builder.node("Cast", name, to=onnx.TensorProto.FLOAT) for name in (first, second))
        real = [builder.node("Mul", builder.node("Sub", name, zero), scale) for name in casts]
        steps = builder.node("Div", builder.node("Add", *real, name="operator"), scale)
        shifted = builder.node("Add", builder.node("Round", steps), zero)
        result = builder.node("Cast", shifted, to=onnx.TensorProto.INT32)
    else:
        quantization = scale, builder.constant(ADD_ZERO, kind)
        operands = (first, *quantization, second, *quantization, *quantization)
        result = builder.node("QLinearAdd", *operands, name="operator", domain="com.microsoft")
    if dtype != "fp32":
        real_sum = sum((value - ADD_ZERO) * ADD_SCALE for value in values)
        limits = np.iinfo(kind)
        expected = np.clip(np.rint(real_sum / ADD_SCALE) + ADD_ZERO, limits.min, limits.max)
    model, tolerance = builder.model({result: kind}), RELATIVE_TOLERANCE.get(dtype, 1.0)
    size = 3 * arrays[0].nbytes
    return Benchmark(model, builder.inputs, size, shape.output, positions, expected, tolerance)
