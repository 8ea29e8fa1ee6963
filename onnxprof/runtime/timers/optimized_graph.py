"""Reads the optimized graph that the runtime saves, and finds a trace's kernels in it."""

from collections import defaultdict, deque
from pathlib import Path

import onnx

from onnxprof.graph.file import read_model
from onnxprof.graph.graph import Graph, Node, read_graph, sort_nodes
from onnxprof.graph.names import name_tensors
from onnxprof.runtime.timers.trace import TracedKernel


def read_optimized(path: Path) -> tuple[onnx.ModelProto, Graph]:
    proto = read_model(path)
    name_tensors(proto.graph)
    sort_nodes(proto.graph)
    return proto, read_graph(proto)


def match_kernels(kernels: list[TracedKernel], graph: Graph) -> list[Node | None]:
    """Return the node of the optimized graph for each kernel of a profiler trace, or None.

    Kernels are matched by operator and name. Those without a name are matched in order.
    """
    bodies: dict[Node | None, dict[str, list[Node]]] = defaultdict(lambda: defaultdict(list))
    for node in graph.nodes:
        bodies[node.owner][node.body].append(node)
    children: dict[int | None, list[int]] = defaultdict(list)
    for index, kernel in enumerate(kernels):
        children[kernel.parent].append(index)
    matched: list[Node | None] = [None] * len(kernels)
    for parent, indices in children.items():
        owner = None if parent is None else matched[parent]
        if parent is not None and owner is None:
            continue
        names = {kernels[index].name for index in indices}
        # Where both branches of an If have a node of one name, prefer the branch that ran.
        likeliest = sorted(
            bodies[owner].values(), key=lambda body: sum(n.key not in names for n in body if n.key)
        )
        waiting: dict[tuple[str, str], deque[Node]] = defaultdict(deque)
        for node in (node for body in likeliest for node in body):
            waiting[node.op, node.key].append(node)
        for index in indices:
            kernel = kernels[index]
            unnamed = kernel.name.removeprefix(f"{kernel.op_type}_").isdigit()
            named = waiting[kernel.op_type, kernel.name]
            candidates = waiting[kernel.op_type, ""] if unnamed and not named else named
            matched[index] = candidates.popleft() if candidates else None
    return matched
