"""Inserts a clock node, which records a timestamp, after every node of a graph or subgraph."""

from collections.abc import Iterator, Sequence

import numpy as np
import onnx
from onnx import helper, numpy_helper

from onnxprof.graph.file import bodies
from onnxprof.graph.model import drop_inputs

DOMAIN = "onnxprof"
NAME_PREFIX = f"{DOMAIN}.clock"
# The clocks' numbers. The worker files the call's return under 0. A call ends on a chain of
# clocks between two marks, which shows what a clock costs.
RETURN, START, FIRST_MARK, CHAIN, LAST_MARK, FIRST_NODE = range(6)
CHAIN_CLOCKS = 16


def clock_after(node: int) -> int:
    """Return the id of the clock (timestamp) node that runs after `Graph.nodes[node]`."""
    return FIRST_NODE + 2 * node


def clock_inside(node: int) -> int:
    """Return the id of the clock (timestamp) node that starts a subgraph of `Graph.nodes[node]`."""
    return FIRST_NODE + 2 * node + 1


def add_clocks(model: onnx.ModelProto, order: Sequence[int]) -> None:
    """Add a clock (timestamp) node after each node, and make the nodes run in the given order.

    `order` lists indices into `Graph.nodes`.
    """
    if model.ir_version < 4:
        # These versions list every weight as an input, which later ones take to be replaceable.
        drop_inputs(model, {tensor.name for tensor in model.graph.initializer})
    model.opset_import.add(domain=DOMAIN, version=1)
    held = list(_nodes(model.graph))
    index = {id(node): position for position, node in enumerate(held)}
    turn_of = {node: turn for turn, node in enumerate(order)}
    chain = [("Mark", FIRST_MARK), *[("Clock", CHAIN)] * CHAIN_CLOCKS, ("Mark", LAST_MARK)]
    scopes = [(model.graph, START, chain)]
    scopes += [(g, clock_inside(at), []) for at, node in enumerate(held) for _, g in bodies(node)]
    for position, (graph, first, last) in enumerate(scopes):
        # The runtime removes a node that has neither inputs nor outputs.
        anything = f"{NAME_PREFIX}{position}"
        graph.initializer.append(numpy_helper.from_array(np.zeros(1, np.float32), anything))
        clocks = [("Clock", first, anything)]
        in_scope = [index[id(node)] for node in graph.node if id(node) in index]
        for at in sorted(in_scope, key=lambda at: turn_of.get(at, len(order))):
            clocks.append(("Clock", clock_after(at), next(filter(None, held[at].output))))
        clocks += [(op, number, anything) for op, number in last]
        # The runtime starts from the nodes that nothing reads, the last one first, and runs what
        # each of them needs. So reversed clocks make it run a node, its clock, the next node...
        for at, (op, number, tensor) in enumerate(reversed(clocks)):
            name = f"{anything}.{at}"
            graph.node.append(helper.make_node(op, [tensor], [], name, None, DOMAIN, number=number))


def _nodes(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    """Yield a graph's nodes in the order of `Graph.nodes`."""
    for node in graph.node:
        if node.output and node.op_type != "Constant":
            for _, body in bodies(node):
                yield from _nodes(body)
            yield node
