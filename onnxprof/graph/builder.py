"""Builds small ONNX graphs."""

from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

Array = np.ndarray[Any, Any]
# Every supported runtime loads these.
OPSET, IR_VERSION = 19, 9


class GraphBuilder:
    """Each node has one output, which is named after it."""

    def __init__(self) -> None:
        self.inputs: dict[str, Array] = {}
        self._nodes: list[onnx.NodeProto] = []
        self._constants: list[onnx.TensorProto] = []

    def input(self, array: Array) -> str:
        name = f"input{len(self.inputs)}"
        self.inputs[name] = array
        return name

    def constant(self, value: Any, dtype: Any = None) -> str:
        name = f"constant{len(self._constants)}"
        self._constants.append(numpy_helper.from_array(np.asarray(value, dtype), name))
        return name

    def node(
        self, op: str, *inputs: str, name: str = "", domain: str = "", **attributes: Any
    ) -> str:
        name = name or f"{op.lower()}{len(self._nodes)}"
        self._nodes.append(
            helper.make_node(op, inputs, [f"{name}_out"], name, None, domain, **attributes)
        )
        return f"{name}_out"

    def model(self, outputs: dict[str, Any]) -> onnx.ModelProto:
        """`outputs` gives each result's numpy type."""

        def value(name: str, dtype: Any, shape: Any = None) -> onnx.ValueInfoProto:
            element_type = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
            return helper.make_tensor_value_info(name, element_type, shape)

        inputs = [value(name, array.dtype, array.shape) for name, array in self.inputs.items()]
        results = [value(name, dtype) for name, dtype in outputs.items()]
        graph = helper.make_graph(self._nodes, "operator", inputs, results, self._constants)
        domains = {"": OPSET} | {node.domain: 1 for node in self._nodes if node.domain}
        opsets = [helper.make_opsetid(domain, version) for domain, version in domains.items()]
        return helper.make_model(graph, opset_imports=opsets, ir_version=IR_VERSION)


def layered_model(
    blocks: dict[str, int], batch: int, side: int = 32
) -> tuple[onnx.ModelProto, dict[str, Array]]:
    """Blocks of equal convolutions, by name and count, and then a matrix product."""
    builder, random, channels = GraphBuilder(), np.random.default_rng(0), 2 * side
    x = builder.input(random.random((batch, channels, side, side), np.float32))
    for name, count in blocks.items():
        for index in range(count):
            weight = builder.constant(
                random.normal(0, 0.04, (channels, channels, 3, 3)), np.float32
            )
            x = builder.node("Conv", x, weight, name=f"{name}.conv{index}", pads=[1] * 4)
    x = builder.node("MatMul", x, builder.constant(np.eye(side), np.float32))
    return builder.model({x: np.float32}), builder.inputs


LEAST_OPSET = 11
