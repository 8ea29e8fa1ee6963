"""Finds the layer that makes each inserted layout change, cast or copy necessary.

The runtime keeps tensors in its preferred format: blocked or channels-last, in a narrow type, on
the device. A layer that cannot use that format needs its input converted out of it, and its output
converted back. Both conversions are attributed to that layer.
"""

from collections import deque
from collections.abc import Mapping

from onnxprof.graph.graph import Graph, Node
from onnxprof.results.measurement import Kernel

_INTO_PREFERRED = ("ReorderInput", "MemcpyFromHost", "QuantizeLinear")


def cause_of(conversion: Node, kernels: Mapping[Node, Kernel], graph: Graph) -> str:
    """Return the name of the layer that forces a conversion in the optimized `graph`, or ""."""
    before, after = (_nearest_layer(conversion, kernels, graph, way) for way in (False, True))
    if _is_into_preferred(conversion, kernels[conversion]):
        return before or after
    return after or before


def _is_into_preferred(node: Node, kernel: Kernel) -> bool:
    if node.op == "Cast":
        return any(dtype == "float16" for dtype, _ in kernel.outputs)
    to_channels_last = node.op == "Transpose" and node.attributes.get("perm", [])[-1:] == [1]
    return to_channels_last or node.op in _INTO_PREFERRED


def _nearest_layer(
    start: Node, kernels: Mapping[Node, Kernel], graph: Graph, forwards: bool
) -> str:
    """Return the nearest layer after or before a node, looking through other inserted kernels."""
    waiting = deque([start])
    while waiting:
        node = waiting.popleft()
        if forwards:
            neighbors = graph.consumers.get(node.outputs[0], [])
        else:
            neighbors = list(filter(None, [graph.producer.get(node.input(0))]))
        # A Shape reads any layout, and only shares the conversion that another layer needs.
        for neighbor in sorted(neighbors, key=lambda other: other.op == "Shape"):
            if (kernel := kernels.get(neighbor)) and kernel.layers:
                return kernel.layers[0]
            if kernel and kernel.origin == "inserted":
                waiting.append(neighbor)
    return ""
