"""A model's structure without its weights: one sorted list of all nodes, subgraphs included."""

from __future__ import annotations

import graphlib
import math
import re
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper

from onnxprof.errors import InputError
from onnxprof.graph.file import bodies, graphs
from onnxprof.graph.source_lines import SourceLines, recorded_lines

# Shapes, axes and thresholds are this small. Anything larger is a weight.
SMALL_ELEMENTS = 128
SCOPES_KEY = "pkg.torch.onnx.name_scopes"
RANDOM = frozenset({"RandomNormal", "RandomUniform", "RandomNormalLike", "RandomUniformLike"})
RANDOM |= {"Bernoulli", "Multinomial"}
LOOPS = frozenset({"Loop", "Scan", "SequenceMap", "BeamSearch", "GreedySearch", "Sampling"})

# An element type as the runtime spells it (float, int64), and a shape.
Tensor = tuple[str, list[int]]
_BITS = {"float": 32, "double": 64, "bool": 8, "string": 64}


def type_name(element_type: int) -> str:
    return onnx.TensorProto.DataType.Name(element_type).lower()


def tensor_bytes(tensor: Tensor) -> int:
    digits = re.search(r"\d+", tensor[0])
    return math.prod(tensor[1]) * (int(digits[0]) if digits else _BITS.get(tensor[0], 32)) // 8


@dataclass(frozen=True, eq=False)
class Node:
    """A layer of a model, with the names of its tensors and its attributes as Python values."""

    # `key` is its name for the runtime, and `name` the one that the user knows.
    key: str
    name: str
    op: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: dict[str, Any]
    module: str = ""
    # The If, Loop or Scan that runs it, and which of its bodies.
    owner: Node | None = None
    body: str = ""
    source_lines: SourceLines = ()
    # The tensors that its bodies read from outside them.
    captured: tuple[str, ...] = ()

    @property
    def reads(self) -> list[str]:
        """The names of all the tensors that it needs: its inputs, and those that it captures."""
        return [name for name in (*self.inputs, *self.captured) if name]

    def input(self, index: int) -> str:
        """Return the name of an optional input, or "" if it is left out."""
        return self.inputs[index] if index < len(self.inputs) else ""


@dataclass
class Graph:
    """A model's nodes, with tables that say what is known about each tensor."""

    # A body's nodes stand before their owner.
    nodes: list[Node] = field(default_factory=list)
    constants: dict[str, Tensor] = field(default_factory=dict)
    small_values: dict[str, np.ndarray[Any, Any]] = field(default_factory=dict)
    producer: dict[str, Node] = field(default_factory=dict)
    consumers: dict[str, list[Node]] = field(default_factory=lambda: defaultdict(list))
    # Tensors that are the same in every run: constants, and what is computed from them alone.
    static: set[str] = field(default_factory=set)
    # Tensors that depend on other tensors' shapes, but not on their values.
    shape_only: set[str] = field(default_factory=set)
    # The static tensors that a caller can change, as they come from an initializer in the inputs.
    replaceable: set[str] = field(default_factory=set)

    def is_fixed(self, name: str) -> bool:
        """Return whether a tensor is the same in every call, and no caller can change it."""
        return name in self.static and name not in self.replaceable

    def origin(self, name: str, *through: str) -> str:
        """Follow a tensor back through Identity and the given operators, and return its source."""
        while (producer := self.producer.get(name)) and producer.op in ("Identity", *through):
            name = producer.inputs[0]
        return name

    def is_static(self, node: Node) -> bool:
        """Return whether a layer is computed from constants alone."""
        return node.outputs[0] in self.static

    def is_shape_only(self, node: Node) -> bool:
        """Return whether a layer computes with shapes, and reads no tensor's values."""
        return node.outputs[0] in self.shape_only

    def dynamic_inputs(self, node: Node) -> list[str]:
        return [name for name in node.inputs if name and name not in self.static]


def sort_nodes(root: onnx.GraphProto) -> None:
    """Put producers before consumers. The runtime accepts any order; shape inference does not."""
    for graph in list(graphs(root))[::-1]:
        position = {name: i for i, node in enumerate(graph.node) for name in node.output if name}
        needs = {
            i: {position[name] for name in _reads(node) if name in position}
            for i, node in enumerate(graph.node)
        }
        if all(other < i for i, others in needs.items() for other in others):
            continue
        try:
            order = list(graphlib.TopologicalSorter(needs).static_order())
        except graphlib.CycleError as error:
            raise InputError("The model's graph has a cycle. Export it again.") from error
        nodes = [onnx.NodeProto.FromString(graph.node[i].SerializeToString()) for i in order]
        del graph.node[:]
        graph.node.extend(nodes)


def _reads(node: onnx.NodeProto) -> list[str]:
    """Return the tensors that a node reads, including those that its bodies read."""
    return [*node.input, *(name for _, body in bodies(node) for name in outer_reads(body))]


def outer_reads(graph: onnx.GraphProto) -> list[str]:
    """Return the tensors that a graph reads or returns without defining them."""
    defined = {"", *(name for node in graph.node for name in node.output)}
    defined.update(value.name for values in (graph.input, graph.initializer) for value in values)
    defined.update(sparse.values.name for sparse in graph.sparse_initializer)
    read = [name for node in graph.node for name in _reads(node)]
    read += [value.name for value in graph.output]
    return [name for name in dict.fromkeys(read) if name not in defined]


def read_graph(
    model: onnx.ModelProto,
    shown: dict[str, str] | None = None,
    lines: dict[str, SourceLines] | None = None,
) -> Graph:
    """Return a model's `Graph`. Its nodes must be sorted, and its tensor names unique.

    `shown` gives the user's names of renamed layers, and `lines` the source lines by those names.
    """
    graph, root = Graph(), model.graph
    if model.ir_version >= 4:
        graph.replaceable = {t.name for t in root.initializer} & {v.name for v in root.input}
    _add_scope(graph, root, shown or {}, lines or {}, None, "")
    return graph


def _add_scope(
    graph: Graph,
    scope: onnx.GraphProto,
    shown: dict[str, str],
    lines: dict[str, SourceLines],
    owner: Node | None,
    body: str,
) -> None:
    for tensor in scope.initializer:
        _add_constant(graph, tensor.name, tensor)
    for proto in scope.node:
        if not proto.output:
            continue
        attributes = {given.name: _attribute(given) for given in proto.attribute}
        if proto.op_type == "Constant" and proto.attribute:
            value = proto.attribute[0]
            tensor = value.t if value.HasField("t") else _as_tensor(attributes[value.name])
            _add_constant(graph, proto.output[0], tensor)
            continue
        name = shown.get(proto.name, proto.name)
        inner = list(bodies(proto))
        node = Node(
            key=proto.name,
            name=name,
            op=proto.op_type,
            inputs=tuple(proto.input),
            outputs=tuple(proto.output),
            attributes=attributes,
            module=module_of(proto, name),
            owner=owner,
            body=body,
            source_lines=lines.get(name) or recorded_lines(proto),
            captured=tuple(_reads(proto)[len(proto.input) :]) if inner else (),
        )
        for attribute, subgraph in inner:
            _add_scope(graph, subgraph, shown, lines, node, attribute)
        _add_node(graph, node, predictable=not inner and node.op not in RANDOM)


def _add_node(graph: Graph, node: Node, predictable: bool) -> None:
    graph.nodes.append(node)
    for name in dict.fromkeys(filter(None, node.inputs)):
        graph.consumers[name].append(node)
    graph.producer |= dict.fromkeys(filter(None, node.outputs), node)
    dynamic = graph.dynamic_inputs(node)
    if predictable and not dynamic:
        graph.static.update(node.outputs)
        if graph.replaceable.intersection(node.inputs):
            graph.replaceable.update(node.outputs)
    elif node.op in ("Shape", "Size") or (predictable and graph.shape_only.issuperset(dynamic)):
        graph.shape_only.update(node.outputs)


def _add_constant(graph: Graph, name: str, tensor: onnx.TensorProto) -> None:
    graph.constants[name] = (type_name(tensor.data_type), list(tensor.dims))
    graph.static.add(name)
    if is_small(tensor):
        try:
            graph.small_values[name] = numpy_helper.to_array(tensor)
        except (ValueError, TypeError) as error:
            raise InputError(f"The constant {name} is damaged. Export the model again.") from error


def is_small(tensor: onnx.TensorProto) -> bool:
    inside = tensor.data_location != onnx.TensorProto.EXTERNAL
    return inside and math.prod(tensor.dims) <= SMALL_ELEMENTS


def _as_tensor(value: Any) -> onnx.TensorProto:
    array = np.asarray(0 if value is None else value)
    return numpy_helper.from_array(array.astype(object) if array.dtype.kind in "SU" else array)


def _attribute(attribute: onnx.AttributeProto) -> Any:
    kind = onnx.AttributeProto
    if attribute.type == kind.STRING:
        return attribute.s.decode(errors="replace")
    if attribute.type == kind.TENSOR:
        return attribute.t.SerializeToString() if is_small(attribute.t) else None
    if attribute.type in (kind.INT, kind.FLOAT, kind.INTS, kind.FLOATS, kind.STRINGS):
        return onnx.helper.get_attribute_value(attribute)
    return None


def scopes_of(node: onnx.NodeProto) -> list[str] | None:
    """Return a node's PyTorch name scopes: its enclosing modules, then the node's own name.

    Return None if PyTorch's exporter stored none in the node's metadata.
    """
    text = next((item.value for item in node.metadata_props if item.key == SCOPES_KEY), None)
    return None if text is None else re.findall(r"'([^']*)'", text)


def module_of(node: onnx.NodeProto, name: str) -> str:
    """Return the dotted path of the module that a layer belongs to, or "" at the top level."""
    if scopes := scopes_of(node):
        # Nodes that the exporter adds itself have a placeholder for a root.
        return scopes[-2] if len(scopes) > 1 and scopes[0] == "" else ""
    if "/" not in name:
        # Paddle's exporter only numbers the nodes of each type: Conv.3, or p2o.Conv.3.
        is_counter = re.search(rf"(^|\.){re.escape(node.op_type)}\.\d+$", name)
        return "" if is_counter else name.rpartition(".")[0]
    parts: list[str] = []
    for part in filter(None, name.split("/")[:-1]):
        # PyTorch's older exporter repeats a container's name: /layer1/layer1.0/conv1/Conv.
        if parts and part.startswith(parts[-1] + "."):
            parts.pop()
        parts.append(part)
    return ".".join(parts)
