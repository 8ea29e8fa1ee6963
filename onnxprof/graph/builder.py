"""Builds ONNX graphs: whole models, the bodies of If and Loop, and replacements for layers."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, MutableSequence, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, ValueInfoProto, helper, numpy_helper

from onnxprof.graph.graph import Node
from onnxprof.graph.names import Namer

Array = np.ndarray[Any, Any]
# Every supported runtime loads models of these versions.
OPSET, IR_VERSION = 19, 9
# The oldest opset in which all the builder's helpers work.
MIN_OPSET = 11
# From this opset, a 0 in the shape of a Reshape can mean a size of 0.
ALLOW_ZERO_OPSET = 14
# The opset from which each of these takes its axes or its pads as an input, not as an attribute.
_INPUTS_FROM = {"Slice": 10, "Pad": 11, "Unsqueeze": 13, "Squeeze": 13, "ReduceSum": 13}
_SPLIT_SIZES_FROM, _OTHER_REDUCTIONS_FROM = 13, 18
# As the end of a slice, this is the end of any axis.
END = 2**62


def typed(name: str, dtype: Any, shape: Any = None) -> ValueInfoProto:
    """Declare a graph's input or output with a numpy type."""
    element_type = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    return helper.make_tensor_value_info(name, element_type, shape)


class GraphBuilder:
    """Collects the nodes and constants of one graph. Its methods take and return tensor names.

    A builder with a `parent` makes a part of the parent's model, such as a branch, and never
    repeats a name of that model. `builder("Relu", x)` is short for `builder.add("Relu", x)`.
    """

    def __init__(self, parent: GraphBuilder | None = None) -> None:
        self.opset: int = parent.opset if parent else OPSET
        # The nodes that the model had already, by name.
        self.protos: dict[str, onnx.NodeProto] = parent.protos if parent else {}
        self._names: Namer = parent._names if parent else Namer(set(), "_")
        self.inputs: dict[str, Array] = {}
        self.nodes: list[onnx.NodeProto] = []
        self.initializers: MutableSequence[TensorProto] = []

    def new_name(self, stem: str) -> str:
        return self._names.new(f"fixed_{stem}")

    def input(self, array: Array) -> str:
        """Add a graph input with the array's type and shape, and store it in `self.inputs`."""
        name = f"input{len(self.inputs)}"
        self.inputs[name] = array
        return name

    def constant(self, value: Any, dtype: Any = None) -> str:
        name = self.new_name("constant")
        self.initializers.append(numpy_helper.from_array(np.asarray(value, dtype), name))
        return name

    def add(self, op: str, *inputs: Any, **attributes: Any) -> str:
        """Add a node and return its one output's name. Arrays, ints and lists become constants."""
        return self.add_multi(op, *inputs, outputs=1, **attributes)[0]

    __call__ = add

    def add_multi(
        self, op: str, *inputs: Any, outputs: int | Sequence[str], **attributes: Any
    ) -> list[str]:
        """Add a node with several outputs, given their number or their names."""
        values = (np.array(x, np.int64) if isinstance(x, int | list) else x for x in inputs)
        names = [x if isinstance(x, str) else self.constant(x) for x in values]
        if isinstance(outputs, int):
            outputs = [self.new_name(op) for _ in range(outputs)]
        self.nodes.append(helper.make_node(op, names, outputs, **attributes))
        return list(outputs)

    def node(self, op: str, *inputs: str, name: str = "", **attributes: Any) -> str:
        """Add a named node, such as `relu0`, and return the name of its one output, `relu0_out`."""
        name = name or f"{op.lower()}{len(self.nodes)}"
        return self.add_multi(op, *inputs, outputs=[f"{name}_out"], name=name, **attributes)[0]

    def add_like(self, node: Node, *inputs: Any, op: str = "", **changes: Any) -> str:
        """Add a copy of a layer with other inputs. An attribute changed to None is left out."""
        old = self.protos[node.name]
        output = self.add(op or node.op, *inputs, domain="" if op else old.domain, **changes)
        self.nodes[-1].attribute.extend(kept for kept in old.attribute if kept.name not in changes)
        return output

    def add_like_multi(self, node: Node, *inputs: Any, **changes: Any) -> list[str]:
        """Add a copy of a layer as `add_like` does, but with as many outputs as the layer has."""
        self.add_like(node, *inputs, **changes)
        self.nodes[-1].output.extend(self.new_name(node.op) for _ in node.outputs[1:])
        return list(self.nodes[-1].output)

    def add_in_opset(self, op: str, x: str, **attributes: Any) -> str:
        """Add a node, passing lists such as `axes` as attributes or inputs, as the opset needs."""
        if self.opset < _INPUTS_FROM.get(op, _OTHER_REDUCTIONS_FROM):
            return self.add(op, x, **attributes)
        lists = [name for name, value in attributes.items() if isinstance(value, list)]
        inputs = [attributes.pop(name) for name in lists]
        return self.add(op, x, *inputs, **attributes)

    def include(self, other: GraphBuilder) -> None:
        """Add all the nodes and constants of another builder."""
        self.nodes += other.nodes
        self.initializers.extend(other.initializers)

    def pop_nodes(self, stem: str = "fixed") -> list[onnx.NodeProto]:
        """Remove and return all the nodes. An unnamed node is given a name like `{stem}_Relu`."""
        nodes, self.nodes = self.nodes, []
        for node in nodes:
            node.name = node.name or self._names.new(f"{stem}_{node.op_type}")
        return nodes

    def body(
        self,
        outputs: Iterable[ValueInfoProto],
        stem: str = "fixed",
        inputs: Sequence[ValueInfoProto] = (),
    ) -> onnx.GraphProto:
        """Return the graph as the body of an If, Loop or Scan. `stem` prefixes new node names."""
        results = list(outputs)
        return helper.make_graph(self.pop_nodes(stem), "body", inputs, results, self.initializers)

    def model(self, outputs: dict[str, Any]) -> onnx.ModelProto:
        """Return the graph as a model. `outputs` gives each output's numpy type."""
        inputs = [typed(name, array.dtype, array.shape) for name, array in self.inputs.items()]
        results = [typed(name, dtype) for name, dtype in outputs.items()]
        graph = helper.make_graph(self.nodes, "operator", inputs, results, self.initializers)
        domains = {"": self.opset} | {node.domain: 1 for node in self.nodes if node.domain}
        opsets = [helper.make_opsetid(domain, version) for domain, version in domains.items()]
        return helper.make_model(graph, opset_imports=opsets, ir_version=IR_VERSION)

    def cast(self, x: str, dtype: Any) -> str:
        return self("Cast", x, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def unsqueeze(self, x: str, *axes: int) -> str:
        return self.add_in_opset("Unsqueeze", x, axes=list(axes)) if axes else x

    def squeeze(self, x: str, *axes: int) -> str:
        return self.add_in_opset("Squeeze", x, axes=list(axes)) if axes else x

    def reduce(self, op: str, x: str, axes: Sequence[int], keep: int = 0) -> str:
        return self.add_in_opset(op, x, axes=list(axes), keepdims=keep)

    def slice(self, x: str, axis: int, start: int, end: int = END, step: int = 1) -> str:
        return self("Slice", x, [start], [end], [axis], [step])

    def split(self, x: str, sizes: list[int]) -> list[str]:
        """Split a tensor along its first axis."""
        if self.opset < _SPLIT_SIZES_FROM:
            return self.add_multi("Split", x, outputs=len(sizes), split=sizes)
        return self.add_multi("Split", x, sizes, outputs=len(sizes))

    def transpose(self, x: str, order: Sequence[int]) -> str:
        return x if list(order) == sorted(order) else self("Transpose", x, perm=list(order))

    def move(self, x: str, rank: int, axis: int, to: int) -> str:
        """Move one axis of a tensor to another position, as `np.moveaxis` does."""
        order = [other for other in range(rank) if other != axis % rank]
        order.insert(to % rank, axis % rank)
        return self.transpose(x, order)

    def sizes(self, x: str, start: int, end: int = END) -> str:
        """Compute `x.shape[start:end]`."""
        return self.slice(self("Shape", x), 0, start, end)

    def product_of_sizes(self, x: str, start: int, end: int = END) -> str:
        """Compute `[prod(x.shape[start:end])]`."""
        return self.reduce("ReduceProd", self.sizes(x, start, end), [0], 1)

    def shape(self, *parts: int | str) -> str:
        """Build a shape tensor by concatenating integers and 1-D tensors of sizes."""
        if all(isinstance(part, int) for part in parts):
            return self.constant(parts, np.int64)
        return self("Concat", *(x if isinstance(x, str) else [x] for x in parts), axis=0)

    def reshape(self, x: str, *parts: int | str) -> str:
        return self("Reshape", x, self.shape(*parts))

    def reshape_exactly(self, x: str, *parts: int | str) -> str:
        """Add a Reshape in which a size of 0 means an empty axis, not "copy the input's size"."""
        shape = self.shape(*parts)
        if self.opset >= ALLOW_ZERO_OPSET:
            return self("Reshape", x, shape, allowzero=1)
        # The first 0 becomes -1, and any other becomes 1 until it is expanded.
        zeros = self.cast(self("Equal", shape, [0]), np.int64)
        is_first = self("Equal", self("Mul", self("CumSum", zeros, 0), zeros), [1])
        stand_in = self("Where", is_first, [-1], self("Add", shape, zeros))
        return self("Expand", self("Reshape", x, stand_in), shape)

    def merge_axes(self, x: str, axis: int) -> str:
        """Reshape a tensor so that `axis` and the next axis become one."""
        before, after = self.sizes(x, 0, axis), self.sizes(x, axis + 2)
        return self.reshape_exactly(x, before, self.product_of_sizes(x, axis, axis + 2), after)

    def minimum(self, a: Any, b: Any) -> str:
        """Compute the elementwise minimum with Where, as Min takes no integers before opset 12."""
        return self("Where", self("Less", a, b), a, b)

    def maximum(self, a: Any, b: Any) -> str:
        return self("Where", self("Less", a, b), b, a)

    def all_true(self, *tests: str) -> str:
        """Compute one boolean that says whether these tensors hold nothing but true."""
        failed = (self.reshape(self.cast(self("Not", test), np.int32), -1) for test in tests)
        # Older runtimes refuse to sum an empty tensor.
        counts = self("Concat", np.zeros(1, np.int32), *failed, axis=0)
        return self("Not", self.cast(self("ReduceSum", counts, keepdims=0), bool))

    def all_equal(self, expected: Mapping[str, Any]) -> str:
        """Compute one boolean that says whether each tensor has its array's shape and values."""
        tests = []
        for name, value in expected.items():
            shape = np.array(value.shape, np.int64)
            for actual, wanted in ((self("Shape", name), shape), (name, value)):
                # Equal would broadcast or fail on another size, so it is brought to this one.
                flat = self.constant(wanted.ravel())
                filled = self("Concat", self.reshape(actual, -1), flat, axis=0)
                tests.append(self("Equal", self.slice(filled, 0, 0, wanted.size), flat))
        return self.all_true(*tests)

    def if_else(self, condition: str, then: Branch, otherwise: Branch) -> list[str]:
        """Add an If node. `then` and `otherwise` each build a branch and return its outputs."""
        bodies = {}
        for name, build in (("then_branch", then), ("else_branch", otherwise)):
            branch = GraphBuilder(self)
            results = [branch("Identity", result) for result in build(branch)]
            bodies[name] = branch.body(map(helper.make_empty_tensor_value_info, results))
        return self.add_multi("If", condition, outputs=len(results), **bodies)


Branch = Callable[[GraphBuilder], Iterable[str]]


def layered_model(
    blocks: dict[str, int], batch: int, side: int = 32, activation: str = ""
) -> tuple[onnx.ModelProto, dict[str, Array]]:
    """Build a test model of chained Conv layers and a final MatMul. Return it and its inputs.

    `blocks={"a": 2}` gives the layers a.conv0 and a.conv1. `side` is the image's height and width.
    An `activation`, such as "Relu", follows the MatMul.
    """
    builder, random, channels = GraphBuilder(), np.random.default_rng(0), 2 * side
    x = builder.input(random.random((batch, channels, side, side), np.float32))
    for name, count in blocks.items():
        for index in range(count):
            weight = builder.constant(random.normal(0, 0.04, (channels, channels, 3, 3)), "f")
            x = builder.node("Conv", x, weight, name=f"{name}.conv{index}", pads=[1] * 4)
    x = builder.node("MatMul", x, builder.constant(np.eye(side), np.float32))
    x = builder.node(activation, x) if activation else x
    return builder.model({x: np.float32}), builder.inputs
