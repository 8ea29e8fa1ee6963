"""Finds where each kernel's inputs come from, so that a saved result can be drawn as a graph."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import chain

import onnx
from msgspec.structs import replace

from onnxprof.graph.graph import Graph, Node, Tensor
from onnxprof.results.measurement import Edge, Kernel


def with_runtime_edges(
    kernels: Sequence[Kernel],
    nodes: Sequence[Node | None],
    graph: Graph,
    interface: onnx.GraphProto,
) -> list[Kernel]:
    """Connect kernels as their `nodes` are connected in the runtime's optimized `graph`."""
    traced = {
        name: tensor
        for kernel, node in zip(kernels, nodes, strict=True)
        if node and len(names := list(filter(None, node.outputs))) == len(kernel.outputs)
        for name, tensor in zip(names, kernel.outputs, strict=True)
    }
    return _connected(kernels, [[node] if node else [] for node in nodes], graph, traced, interface)


def with_layer_edges(
    kernels: Sequence[Kernel],
    graph: Graph,
    shapes: Mapping[str, Tensor],
    interface: onnx.GraphProto,
) -> list[Kernel]:
    """Connect kernels as their layers are connected in the user's `graph`."""
    named = {node.name: node for node in graph.nodes}
    layers = [[named[name] for name in kernel.layers if name in named] for kernel in kernels]
    return _connected(kernels, layers, graph, shapes, interface)


def _connected(
    kernels: Sequence[Kernel],
    nodes: list[list[Node]],
    graph: Graph,
    shapes: Mapping[str, Tensor],
    interface: onnx.GraphProto,
) -> list[Kernel]:
    index_of = {node: index for index, own in enumerate(nodes) for node in own}
    # What no node reads is the result of its body, and goes to the If or Loop that owns it.
    body_results: dict[Node, list[str]] = {}
    for node in index_of:
        if node.owner and not any(map(graph.consumers.get, node.outputs)):
            body_results.setdefault(node.owner, []).append(node.outputs[0])

    inputs = {value.name for value in interface.input}

    def edges(index: int) -> Iterator[Edge]:
        own = ([*graph.dynamic_inputs(node), *body_results.get(node, ())] for node in nodes[index])
        for name in dict.fromkeys(chain(*own)):
            # A layer that no kernel ran passes its first input through.
            while (producer := graph.producer.get(name)) and producer not in index_of:
                name = [*graph.dynamic_inputs(producer), ""][0]
            if producer and index_of[producer] != index:
                yield Edge(index_of[producer], shapes.get(name))
            elif name in inputs:
                yield Edge(name, shapes.get(name))

    written: dict[int, list[Edge]] = {}
    for name in (value.name for value in interface.output):
        if (producer := graph.producer.get(name)) not in index_of:
            producer = graph.producer.get(graph.origin(name))
        if producer in index_of:
            written.setdefault(index_of[producer], []).append(Edge(name, shapes.get(name)))
    return [
        replace(kernel, reads=list(edges(index)), writes=written.get(index, []))
        for index, kernel in enumerate(kernels)
    ]
