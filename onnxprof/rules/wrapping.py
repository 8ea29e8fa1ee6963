"""Puts layers, or a whole model, into the body of a Loop or an If."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from onnxprof.model.file import graphs
from onnxprof.model.graph import Node
from onnxprof.rules.editing import Editor
from onnxprof.rules.writing import END


def dims_of(value: onnx.ValueInfoProto) -> list[int | str]:
    return [each.dim_value or each.dim_param for each in value.type.tensor_type.shape.dim]


def inputs_of(proto: onnx.ModelProto) -> list[onnx.ValueInfoProto]:
    weights = {tensor.name for tensor in proto.graph.initializer}
    return [value for value in proto.graph.input if value.name not in weights]


def typed_like(name: str, value: onnx.ValueInfoProto, dims: Any = None) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, value.type.tensor_type.elem_type, dims)


def rename(graph: onnx.GraphProto, names: Mapping[str, str]) -> None:
    for scope in graphs(graph):
        for node in scope.node:
            node.input[:] = [names.get(name, name) for name in node.input]
            node.output[:] = [names.get(name, name) for name in node.output]
        value: Any
        for value in (
            *scope.initializer,
            *scope.value_info,
            *(scope.output if scope is not graph else ()),
        ):
            value.name = names.get(value.name, value.name)


def typed(name: str, like: Any) -> onnx.ValueInfoProto:
    """With the type of that array."""
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(like.dtype), None)


def branch(
    nodes: Iterable[onnx.NodeProto], results: Iterable[onnx.ValueInfoProto]
) -> onnx.GraphProto:
    return helper.make_graph(list(nodes), "branch", [], list(results))


def copied(editor: Editor, layers: Iterable[Node], results: Mapping[str, Any]) -> onnx.GraphProto:
    """A branch that computes these layers under new names. Each result comes with a usual value."""
    body = branch((editor.protos[layer.name] for layer in layers), [])
    names = {x: editor.new_name("general") for node in body.node for x in node.output if x}
    rename(body, names)
    for node in body.node:
        node.name = editor.new_name(node.name)
    body.output.extend(typed(names[name], like) for name, like in results.items())
    return body


class Nodes:
    """The nodes of one graph. An input that is not a name becomes a constant of integers."""

    def __init__(self, editor: Editor) -> None:
        self._editor = editor
        self.nodes: list[onnx.NodeProto] = []

    def __call__(self, op: str, *inputs: Any, outputs: Any = 1, **attributes: Any) -> Any:
        """`outputs` is their number, or their names."""
        names = [x if isinstance(x, str) else self.constant(np.array(x, np.int64)) for x in inputs]
        made = outputs
        if isinstance(outputs, int):
            made = [self._editor.new_name(op) for _ in range(outputs)]
        name = self._editor.new_name(f"{op}_node")
        self.nodes.append(helper.make_node(op, names, made, name, **attributes))
        return made[0] if outputs == 1 else made

    def constant(self, value: Any) -> str:
        return str(self("Constant", value=numpy_helper.from_array(value)))

    def least(self, a: Any, b: Any) -> Any:
        """Min takes no integers before opset 12."""
        return self("Where", self("Less", a, b), a, b)

    def most(self, a: Any, b: Any) -> Any:
        return self("Where", self("Less", a, b), b, a)

    def all_equal(self, expected: Mapping[str, Any]) -> str:
        """Whether each of these tensors has that shape and those values."""
        counts = []
        for name, value in expected.items():
            for actual, wanted in (
                (self("Shape", name), np.array(value.shape, np.int64)),
                (name, value),
            ):
                # Equal would broadcast or fail on another size, so it is brought to this one.
                flat = self.constant(wanted.ravel())
                filled = self("Concat", self("Reshape", actual, [-1]), flat, axis=0)
                same = self("Equal", self("Slice", filled, [0], [wanted.size]), flat)
                counts.append(self("Cast", self("Not", same), to=TensorProto.INT32))
        differing = self("ReduceSum", self("Concat", *counts, axis=0), keepdims=0)
        return str(self("Not", self("Cast", differing, to=TensorProto.BOOL)))

    def take_model(self, inputs: Mapping[str, str]) -> list[str]:
        """Add the model's layers, with these tensors for its inputs. Returns its results."""
        graph = self._editor.proto.graph
        results = {value.name: self._editor.new_name("result") for value in graph.output}
        # An output can also be an input or a weight.
        rename(graph, {**results, **inputs})
        self.nodes += graph.node
        return [self("Identity", {**results, **inputs}[value.name]) for value in graph.output]

    def loop(
        self, steps: str, counter: str, inner: "Nodes", results: list[str], known: Any
    ) -> list[str]:
        """Run `inner` with the model's weights. Returns each result with its steps' rows joined."""
        graph, going = self._editor.proto.graph, self._editor.new_name("going")
        state = [
            helper.make_tensor_value_info(name, kind, [])
            for name, kind in ((counter, TensorProto.INT64), (going, TensorProto.BOOL))
        ]
        outputs = [helper.make_tensor_value_info(inner("Identity", going), TensorProto.BOOL, [])]
        outputs += map(typed_like, results, graph.output)
        body = helper.make_graph(
            inner.nodes, "rows", state, outputs, graph.initializer, value_info=known
        )
        stacks = [self._editor.new_name("steps") for _ in results]
        self("Loop", self("Reshape", steps, []), "", outputs=stacks, body=body)
        shapes = (
            self("Concat", [-1], self("Slice", self("Shape", x), [2], [END]), axis=0)
            for x in stacks
        )
        return [self("Reshape", x, shape) for x, shape in zip(stacks, shapes, strict=True)]

    def become_model(self) -> None:
        graph = self._editor.proto.graph
        for field in (graph.node, graph.initializer, graph.value_info):
            del field[:]
        graph.node.extend(self.nodes)
        self._editor.open(self._editor.proto)
