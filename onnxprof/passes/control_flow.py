"""Puts layers, or a whole model, into the body of a Loop or an If."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from onnxprof.graph.file import graphs
from onnxprof.graph.graph import Graph, Node
from onnxprof.graph.op_types import QUANTIZING, is_integer
from onnxprof.passes.editor import Editor
from onnxprof.runtime.output_error import ROUNDING, relative_error


def dims_of(value: onnx.ValueInfoProto) -> list[int | str]:
    return [each.dim_value or each.dim_param for each in value.type.tensor_type.shape.dim]


def inputs_of(proto: onnx.ModelProto) -> list[onnx.ValueInfoProto]:
    weights = {tensor.name for tensor in proto.graph.initializer}
    return [value for value in proto.graph.input if value.name not in weights]


def typed_like(name: str, value: onnx.ValueInfoProto, dims: Any = None) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, value.type.tensor_type.elem_type, dims)


def typed_part(name: str, value: onnx.ValueInfoProto, axes: int) -> onnx.ValueInfoProto:
    """Describe a part of an input that is cut along its first axes.

    Some fusions need to know which inputs have the same sizes, so those keep a name in common.
    """
    dims = [f"part_of_{x}" if x and at < axes else x or None for at, x in enumerate(dims_of(value))]
    return typed_like(name, value, dims)


def is_same_row(graph: Graph, alone: Any, in_batch: Any) -> bool:
    """Compare a row's output when it is run by itself with that in its batch.

    Only the shapes count for a model in a lower precision, whose rounding depends on the batch.
    """
    quantised = any(is_integer(n.op) or n.op in {*QUANTIZING, "MatMulNBits"} for n in graph.nodes)
    is_coarse = quantised or any(kind == "float16" for kind, _ in graph.constants.values())
    same_shape = alone.shape == in_batch.shape
    return same_shape and (is_coarse or relative_error(alone, in_batch) <= ROUNDING)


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
        tests = []
        for name, value in expected.items():
            for actual, wanted in (
                (self("Shape", name), np.array(value.shape, np.int64)),
                (name, value),
            ):
                # Equal would broadcast or fail on another size, so it is brought to this one.
                flat = self.constant(wanted.ravel())
                filled = self("Concat", self("Reshape", actual, [-1]), flat, axis=0)
                tests.append(self("Equal", self("Slice", filled, [0], [wanted.size]), flat))
        return self.all_true(*tests)

    def all_true(self, *tests: str) -> str:
        """Return one boolean that says whether these tensors hold nothing but true."""
        failed = (self("Cast", self("Not", test), to=TensorProto.INT32) for test in tests)
        # Older runtimes refuse to sum an empty tensor.
        zero = self.constant(np.zeros(1, np.int32))
        counts = self("Concat", zero, *(self("Reshape", x, [-1]) for x in failed), axis=0)
        return str(
            self("Not", self("Cast", self("ReduceSum", counts, keepdims=0), to=TensorProto.BOOL))
        )

    def sizes(self, x: str, count: int) -> str:
        """Return the sizes of a tensor's first axes."""
        return str(self("Slice", self("Shape", x), [0], [count]))

    def either(
        self,
        condition: str,
        then: Callable[["Nodes"], Iterable[str]],
        otherwise: Callable[["Nodes"], Iterable[str]],
    ) -> list[str]:
        """Add an If. Each function adds the nodes of one branch, and returns its results."""
        bodies = {}
        for name, build in (("then_branch", then), ("else_branch", otherwise)):
            inner = Nodes(self._editor)
            results = [inner("Identity", result) for result in build(inner)]
            bodies[name] = branch(inner.nodes, map(helper.make_empty_tensor_value_info, results))
        outputs = [self._editor.new_name("If") for _ in results]
        self("If", condition, outputs=outputs, **bodies)
        return outputs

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
        """Run `inner` with the model's weights. Return each result with its steps stacked."""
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
        return stacks

    def become_model(self) -> None:
        graph = self._editor.proto.graph
        for field in (graph.node, graph.initializer, graph.value_info):
            del field[:]
        graph.node.extend(self.nodes)
        self._editor.open(self._editor.proto)
