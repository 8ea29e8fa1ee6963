"""Which layers a result depends on."""

from collections.abc import Sequence

from onnxprof.graph.file import bodies, graphs
from onnxprof.graph.graph import Graph, Node
from onnxprof.graph.model import Model


def entering(graph: Graph, region: Sequence[Node]) -> list[str]:
    """The tensors that these layers read from others, but for constants."""
    made = {name for node in region for name in node.outputs}
    read = (name for node in region for name in graph.dynamic_inputs(node))
    return [name for name in dict.fromkeys(read) if name not in made]


def feeding(model: Model, outputs: Sequence[str], through_shapes: bool = False) -> set[str]:
    """The layers whose results go into these outputs: their values, or also their shapes."""
    inner: dict[str, list[str]] = {}
    for node in (node for scope in graphs(model.outline.graph) for node in scope.node):
        for _, body in bodies(node):
            results = [value.name for value in body.output]
            for index, name in enumerate(node.output):
                # An If's outputs are those of its branch, one for one.
                inner.setdefault(name, []).extend(
                    [results[index]] if node.op_type == "If" else results
                )
    waiting, seen, layers = list(outputs), set[str](), set[str]()
    while waiting:
        if (name := waiting.pop()) not in seen and (maker := model.graph.producer.get(name)):
            seen.add(name)
            layers.add(maker.name)
            follows = through_shapes or maker.op != "Shape"
            waiting += [*inner.get(name, ()), *(maker.inputs if follows else ())]
    return layers
