"""Hashes what each layer computes, to tell which layers a rewrite has changed."""

import hashlib
from typing import Any

import onnx
from onnx import helper, numpy_helper

from onnxprof.graph.file import all_nodes, graphs


def fingerprints(model: onnx.ModelProto) -> dict[str, str]:
    """Return a hash for each layer's name, of its operator, attributes, weights and tensors' names.

    It ignores what tools change in passing: the names of nodes and weights, how a weight is stored,
    and optional outputs that nothing reads.
    """
    scopes, nodes = list(graphs(model.graph)), all_nodes(model.graph)
    values = {tensor.name: _text(tensor) for scope in scopes for tensor in scope.initializer}
    constants = [node for node in nodes if node.op_type == "Constant" and node.attribute]
    values |= {n.output[0]: _text(helper.get_attribute_value(n.attribute[0])) for n in constants}
    read = {name for node in nodes for name in node.input if name}
    read |= {value.name for scope in scopes for value in scope.output}

    def fingerprint(node: onnx.NodeProto) -> str:
        inputs = [(at, values.get(name, name)) for at, name in enumerate(node.input) if name]
        outputs = [(at, name) for at, name in enumerate(node.output) if name in read]
        attributes = sorted((a.name, _text(helper.get_attribute_value(a))) for a in node.attribute)
        operator = node.domain.removeprefix("ai.onnx"), node.op_type
        return hashlib.sha256(repr((operator, inputs, outputs, attributes)).encode()).hexdigest()

    return {node.name: fingerprint(node) for node in nodes if node.op_type != "Constant"}


def _text(value: Any) -> str:
    if isinstance(value, onnx.GraphProto):
        return repr([result.name for result in value.output])
    if not isinstance(value, onnx.TensorProto):
        return repr(value)
    array = numpy_helper.to_array(value)
    content = repr(array.tolist()).encode() if array.dtype.kind == "O" else array.tobytes()
    return f"{array.dtype}{array.shape}{hashlib.sha256(content).hexdigest()}"
