"""Finds int8 weights that overflow on an x86 processor without VNNI.

Such a processor multiplies two neighboring weights by activations of up to 255, and adds the two
products in 16 bits.
"""

import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from onnxprof.graph.file import all_nodes, graphs, read_model
from onnxprof.passes.quantization.converters import has_wide_accumulators
from onnxprof.passes.user_rewrite import location
from onnxprof.runtime.plan import Plan

# 255 times this is the last multiple that fits in 16 bits with either sign.
LARGEST_PAIR = 128
_CONVOLUTIONS = ("Conv", "ConvInteger", "QLinearConv")
# These sum over the second last axis of their weights, or with `transB` over the last.
_MATMULS = frozenset(
    "MatMul Gemm QGemm MatMulInteger QLinearMatMul MatMulIntegerToFloat DynamicQuantizeMatMul "
    "DynamicQuantizeLSTM QAttention".split()
)


def needs_wide_sums(plan: Plan) -> bool:
    """Return whether an int8 model that was validated on this CPU may overflow without VNNI."""
    config = plan.config
    quantized = any(fix.startswith(("int8_", "signed_activations")) for fix in plan.case.fixes)
    # The user's own rewrite may have quantized the model too.
    has_user_rewrite = any(map(location, plan.case.fixes))
    quantized |= has_user_rewrite and plan.source.precision != plan.runs.precision
    # On a processor without VNNI, any overflow was part of what was validated.
    unseen = has_wide_accumulators(plan.host.machine.instruction_sets)
    on_cpu = config.provider.on_cpu(config.provider_options)
    return quantized and unseen and on_cpu and can_overflow(plan.runs.source)


@functools.lru_cache(maxsize=64)
def can_overflow(path: Path) -> bool:
    """Return whether any pair of the model's int8 weights can saturate a 16-bit sum."""
    graph = read_model(path).graph
    weights = {tensor.name: tensor for scope in graphs(graph) for tensor in scope.initializer}
    readers: dict[str, list[onnx.NodeProto]] = {}
    for node in all_nodes(graph):
        if node.op_type == "Constant":
            weights[node.output[0]] = node.attribute[0].t
        for name in node.input:
            readers.setdefault(name, []).append(node)

    def summed_rows(name: str, values: Any) -> Iterator[Any]:
        """Yield the weight `values` for each layer that reads them, with the summed axis last."""
        for node in readers.get(name, ()):
            attributes = {item.name: item.i for item in node.attribute}
            if node.op_type in ("DequantizeLinear", "Identity"):
                yield from summed_rows(node.output[0], values) if node.input[0] == name else ()
            elif node.op_type in _CONVOLUTIONS:
                # Depthwise kernels widen to 16 bits first. Others take the channels last.
                if values.shape[:2] != (attributes.get("group", 1), 1) or len(values) == 1:
                    yield np.moveaxis(values, 1, -1).reshape(len(values), -1)
            elif node.op_type in _MATMULS:
                yield values if attributes.get("transB") else values.swapaxes(-1, -2)
            elif node.op_type != "Gather":
                # Any two of them could end up side by side.
                yield np.array([[values.min()] * 2, [values.max()] * 2])

    return any(
        _has_large_pair(rows)
        for name, tensor in weights.items()
        if tensor.data_type == onnx.TensorProto.INT8 and len(tensor.dims) > 1 and all(tensor.dims)
        for rows in summed_rows(name, onnx.numpy_helper.to_array(tensor, str(path.parent)))
    )


def _has_large_pair(rows: Any) -> bool:
    # Two weights of opposite signs cannot overflow, and their sum is small too.
    sums = rows[..., :-1:2].astype(np.int16) + rows[..., 1::2]
    return bool((abs(sums) > LARGEST_PAIR).any())
