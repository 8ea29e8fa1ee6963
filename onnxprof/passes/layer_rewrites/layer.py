"""What a form is, and what it may know of the layer that it writes."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxprof.errors import NothingToFix
from onnxprof.graph.builder import LEAST_OPSET
from onnxprof.graph.dependencies import entering
from onnxprof.graph.graph import Graph, Node
from onnxprof.passes.base import Effect, Pass, Screening
from onnxprof.passes.control_flow import Nodes, branch, copied, typed
from onnxprof.passes.editor import Editor
from onnxprof.passes.writer import Unwritable, Writer, axes_of, require
from onnxprof.profiler.model_context import Match, ModelContext

# A form takes in layers up to this far before its own.
MOST_DEPTH = 12


class Layer(Writer):
    """`seen` has tensors of a usual call, and `region` the layer after those that it absorbs.

    A form must be right at any sizes, unless it is marked as only for the usual ones.
    """

    def __init__(self, editor: Editor, region: list[Node], seen: Mapping[str, Any]) -> None:
        super().__init__(editor)
        self.region, node = region, region[-1]
        self.node, self.seen, self.x = node, seen, node.inputs[0]
        # The nodes that test a call, and what they must give for the form to be used in it.
        self.test, self.expected = Nodes(editor), dict[str, Any]()
        self.earlier_constants = len(editor.proto.graph.initializer)
        self.dtype, self.rank = seen[self.x].dtype, seen[self.x].ndim

    def __getitem__(self, attribute: tuple[str, Any]) -> Any:
        """`layer["group", 1]` is an attribute with its default."""
        return self.node.attributes.get(*attribute)

    def input(self, place: int) -> str:
        return "".join(self.node.inputs[place : place + 1])

    def weight(self, place: int) -> Any:
        """None if the input is left out."""
        if not (name := self.input(place)):
            return None
        require(self.graph.is_fixed(name))
        return self.editor.value(name)

    def number(self, value: Any) -> Any:
        return np.asarray(value, self.dtype)

    def declared(self, name: str) -> list[int]:
        """Its shape in every call, in which -1 is a size that may vary."""
        shape, rank = self.editor.context.sure_types.get(name, ("", None))[1], self.seen[name].ndim
        if self.graph.is_fixed(name):
            return list(self.seen[name].shape)
        return shape if shape is not None and len(shape) == rank else [-1] * rank

    @property
    def axes(self) -> list[int]:
        return axes_of(self.graph, self.node, self.rank)

    def only_if(self, condition: str) -> None:
        """`condition` is one boolean that `test` has made. Any other call gets the layer itself."""
        self.expected[condition] = np.array(True)

    def only_if_finite(self) -> None:
        """For a form with zeros in its weights, which would spread an infinity or a NaN."""
        total = self.test("ReduceSum", self.x, keepdims=0)
        self.only_if(
            self.test("Equal", self.test("Sub", total, total), self.test.constant(self.number(0)))
        )

    def only_if_not_empty(self) -> None:
        """Keep the layer itself for an empty input, on which a Reshape to 0 or -1 goes wrong."""
        self.only_if_at_least([1] * self.rank)

    def only_if_at_least(self, sizes: Sequence[int]) -> None:
        """Keep the layer itself for a call in which an axis of its input is smaller than this."""
        declared = self.declared(self.x)
        if any(max(own, 0) < size for own, size in zip(declared, sizes, strict=True)):
            is_large = self.test("Less", np.subtract(sizes, 1), self.test("Shape", self.x))
            self.only_if(self.test.all_true(is_large))

    def like(self, *inputs: Any, **changes: Any) -> Any:
        """The same operator. The inputs after those that are given are its own."""
        rest = self.node.inputs[len(inputs) :]
        return self.editor.add_like(
            self.node, *inputs, *rest, outputs=len(self.node.outputs), **changes
        )


def is_size(graph: Graph, node: Node) -> bool:
    return node.outputs[0] in graph.shape_only


def _guarded(layer: Layer, results: list[str], at_usual_sizes: bool) -> list[str]:
    """Puts the nodes that were added into an If, where they do not hold for every call."""
    editor, graph, test, expected = layer.editor, layer.graph, layer.test, layer.expected
    for name in entering(graph, layer.region) if at_usual_sizes else ():
        if name in graph.shape_only:
            expected[name] = layer.seen[name]
        elif -1 in layer.declared(name):
            expected[test("Shape", name)] = np.array(layer.seen[name].shape, np.int64)
    if not expected:
        return results
    likes = {name: layer.seen[name] for name in layer.node.outputs}
    pairs = zip(results, likes.values(), strict=True)
    outputs = [typed(layer("Identity", result), like) for result, like in pairs]
    usual = branch(editor.added(layer.node.name), outputs)
    # The runtime only gives a convolution its blocked layout if the weights are in the same graph.
    constants = editor.proto.graph.initializer
    usual.initializer.extend(constants[layer.earlier_constants :])
    del constants[layer.earlier_constants :]
    general, same = copied(editor, layer.region, likes), test.all_equal(expected)
    editor.adopt(test.nodes)
    names = [editor.new_name("If") for _ in results]
    layer("If", same, outputs=names, then_branch=usual, else_branch=general)
    return names


def weight_shape(graph: Graph, node: Node) -> list[int]:
    """Of its second input. Empty unless that is stored in the file, in floats."""
    kind, shape = graph.constants.get(graph.origin("".join(node.inputs[1:2])), ("", []))
    return shape if kind == "float" else []


@dataclass(frozen=True)
class LayerMatcher:
    """Finds the layers that a rewrite fits, by a test that needs no weights and no call."""

    ops: frozenset[str]
    fits: Callable[[Graph, Node], object]
    # The operators that the rewrite also takes in, where they make the layer's input.
    absorbs: frozenset[str]

    def __call__(self, context: ModelContext) -> Match:
        if not context.on_cpu or context.opset < LEAST_OPSET or context.generation:
            return Match([])
        return Match(self.layers(context.graph))

    def layers(self, graph: Graph) -> list[Node]:
        nodes = (node for node in graph.nodes if node.op in self.ops and not node.owner)
        nodes = (node for node in nodes if not (graph.is_static(node) or is_size(graph, node)))
        return [node for node in nodes if self.fits(graph, node)]

    def region(self, graph: Graph, node: Node) -> list[Node]:
        """Return the layers that are absorbed with this one, each after those that it reads."""
        inside: dict[Node, None] = {}

        def visit(reader: Node, depth: int) -> None:
            for maker in map(graph.producer.get, graph.dynamic_inputs(reader)):
                is_new = maker not in inside and depth < MOST_DEPTH
                if maker and maker.op in self.absorbs and is_new and not is_size(graph, maker):
                    visit(maker, depth + 1)
            inside[reader] = None

        visit(node, 0)
        return list(inside)


def layer_rewrite(
    ops: str | frozenset[str],
    words: str,
    fits: Callable[[Graph, Node], object] = lambda *_: True,
    absorbs: Iterable[str] = (),
    exact: bool = True,
    at_usual_sizes: bool = False,
    saves_work: bool = False,
) -> Callable[[Callable[[Layer], Any]], Pass]:
    """Make a pass from a function that returns a layer's results, or raises `Unwritable`.

    The function's name becomes the pass's key. `words` follow "written", as in "as a MatMul".
    A rewrite that only holds `at_usual_sizes` goes into an If, which keeps the layer for others.
    One that `saves_work` is tried without having won an experiment.
    """
    types = frozenset(ops.split()) if isinstance(ops, str) else ops
    find = LayerMatcher(types, fits, frozenset(absorbs))

    def make(write: Callable[[Layer], Any]) -> Pass:
        def apply(editor: Editor, nodes: list[Node]) -> None:
            regions = [find.region(editor.graph, node) for node in nodes]
            layers = (node for region in regions for node in region)
            seen = editor.observe(x for node in layers for x in (*node.inputs, *node.outputs))
            editor.forget_unsure_sizes()
            if not sum(_rewrite(editor, region, seen, write, at_usual_sizes) for region in regions):
                raise NothingToFix(f"no layer can be written {words}")

        region = find.region if find.absorbs else None
        screening = Screening(f"written {words}", True, not saves_work, region)
        effect = Effect.EXACT if exact else Effect.LOSSY
        return Pass(write.__name__, find, apply, effect, screening=screening)

    return make


def _rewrite(
    editor: Editor,
    region: list[Node],
    seen: Mapping[str, Any],
    write: Callable[[Layer], Any],
    at_usual_sizes: bool,
) -> bool:
    """Replace the region's last layer, and return whether that was possible."""
    node = region[-1]
    try:
        require(isinstance(seen[node.inputs[0]], np.ndarray))
        results = write(layer := Layer(editor, region, seen))
        results = _guarded(
            layer, [results] if isinstance(results, str) else results, at_usual_sizes
        )
    except Unwritable:
        editor.added()
        return False
    editor.replace_each(node, results, f"{node.op} Conv MatMul")
    return True
