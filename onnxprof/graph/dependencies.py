"""Finds the tensors and layers that other layers depend on."""

from collections.abc import Sequence

from onnxprof.graph.file import all_nodes, bodies
from onnxprof.graph.graph import Graph, Node
from onnxprof.graph.model import Model


def region_inputs(graph: Graph, region: Sequence[Node]) -> list[str]:
    """Return the non-constant tensors that the layers in `region` read from outside it."""
    made = {name for node in region for name in node.outputs}
    read = (name for node in region for name in node.reads if name not in graph.static)
    return [name for name in dict.fromkeys(read) if name not in made]


def layers_between(graph: Graph, region: Sequence[Node]) -> list[Node]:
    """Return the other top-level layers that lie on a path between two layers of `region`."""
    inside = set(region)
    others = [node for node in graph.nodes if not node.owner and node not in inside]
    later = {name for node in region for name in node.outputs}
    needed = set(region_inputs(graph, region))
    for node in others:
        later.update(node.outputs if later.intersection(node.reads) else ())
    for node in reversed(others):
        needed.update(node.reads if needed.intersection(node.outputs) else ())
    on_a_path = later & needed
    return [node for node in others if on_a_path.intersection(node.outputs)]


def upstream_layers(model: Model, outputs: Sequence[str], through_shapes: bool = False) -> set[str]:
    """Return the names of the layers that these outputs depend on.

    The search stops at a Shape node, unless `through_shapes` is set.
    """
    inner: dict[str, list[str]] = {}
    for node in all_nodes(model.outline.graph):
        for _, body in bodies(node):
            results = [value.name for value in body.output]
            for index, name in enumerate(node.output):
                # An If's outputs are those of its branch, one for one.
                sources = [results[index]] if node.op_type == "If" else results
                inner.setdefault(name, []).extend(sources)
    waiting, seen, layers = list(outputs), set[str](), set[str]()
    while waiting:
        if (name := waiting.pop()) not in seen and (producer := model.graph.producer.get(name)):
            seen.add(name)
            layers.add(producer.name)
            follows = through_shapes or producer.op != "Shape"
            waiting += [*inner.get(name, ()), *(producer.inputs if follows else ())]
    return layers
