"""Works out which tensors are in memory while each node of a graph runs."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from onnxprof.graph.graph import Node
from onnxprof.graph.op_types import VIEWS

# These return their input's memory under another shape.
_ALIASES = VIEWS - {"Shape", "Size"}


@dataclass
class Buffer:
    """One tensor's memory, which is in use from node index `first` through node index `last`."""

    tensor: str
    size: int
    first: int
    last: int
    readers: set[int] = field(default_factory=set)


def buffers_of(
    nodes: Sequence[Node],
    sizes: Mapping[str, int],
    results: Collection[str],
    in_place: Mapping[Node, int],
) -> list[Buffer]:
    """Return the size and lifetime of each tensor's memory when the nodes run in this order.

    A subgraph's nodes must come before their If or Loop. `in_place` maps a node to the index of the
    input that it may overwrite.
    """
    place, buffers = {node: index for index, node in enumerate(nodes)}, dict[str, Buffer]()
    for index, node in enumerate(nodes):
        for buffer in filter(None, map(buffers.get, node.inputs)):
            # A tensor from outside a body is held until the body's owner has finished.
            reader = node
            while reader.owner in place and reader.owner is not nodes[buffer.first].owner:
                assert reader.owner
                reader = reader.owner
            buffer.last = max(buffer.last, place[reader])
            buffer.readers.add(place[reader])
        for position, name in enumerate(node.outputs):
            if node.op in _ALIASES and not position and name not in results:
                if node.inputs[0] in buffers:
                    buffers[name] = buffers[node.inputs[0]]
            elif name in sizes:
                last = len(nodes) if name in results else index
                buffers[name] = Buffer(name, sizes[name], index, last)
    for node, position in in_place.items():
        old = buffers.get(node.input(position))
        new = buffers.get(node.outputs[0])
        if old and new and old is not new and (old.last, old.size) == (place[node], new.size):
            old.last -= 1
    return list({id(buffer): buffer for buffer in buffers.values()}.values())


def live_bytes(buffers: list[Buffer], count: int) -> list[int]:
    """Return the bytes that are in use while each of `count` nodes runs."""
    changes = np.zeros(count + 2)
    for buffer in buffers:
        changes[buffer.first] += buffer.size
        changes[buffer.last + 1] -= buffer.size
    return list(map(int, changes.cumsum()[:count]))
