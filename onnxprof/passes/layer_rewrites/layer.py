"""Defines the `layer_rewrite` decorator, which turns a one-layer rewrite function into a pass."""

import contextlib
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxprof.errors import NothingToFix
from onnxprof.graph.builder import MIN_OPSET, GraphBuilder, typed
from onnxprof.graph.dependencies import region_inputs
from onnxprof.graph.graph import Graph, Node
from onnxprof.graph.shapes import shape_of
from onnxprof.passes.base import CannotRewrite, Effect, Pass, Screening, axes_of, require
from onnxprof.passes.control_flow import copied
from onnxprof.passes.editor import Editor
from onnxprof.profiler.model_context import Match, ModelContext

# A rewrite absorbs layers up to this far before its own.
MAX_DEPTH = 12


class Layer(GraphBuilder):
    """Builds the nodes that replace one layer, and describes that layer, the `original`.

    `x` is the layer's first input, and `seen` maps tensor names to their values on sample inputs.
    `region` lists all the layers to replace, ending with the original. The new nodes must be
    correct for every input that is not ruled out with `only_if`.
    """

    def __init__(self, editor: Editor, region: list[Node], seen: Mapping[str, Any]) -> None:
        super().__init__(editor)
        self.editor, self.graph, self.region, self.seen = editor, editor.graph, region, seen
        self.original, self.op, self.x = region[-1], region[-1].op, region[-1].inputs[0]
        self.dtype, self.rank = seen[self.x].dtype, seen[self.x].ndim
        # The nodes that test a call, and what they must give for the replacement to run in it.
        self.test, self.expected = GraphBuilder(editor), dict[str, Any]()

    def __getitem__(self, attribute: tuple[str, Any]) -> Any:
        """Return an attribute or its default, as in `layer["group", 1]`."""
        return self.original.attributes.get(*attribute)

    def operand(self, index: int) -> str:
        """Return the name of one of the layer's inputs, or "" if it is left out."""
        return self.original.input(index)

    def weight(self, place: int) -> Any:
        """Return the value of an input that must be constant, or None if it is left out."""
        if not (name := self.operand(place)):
            return None
        require(self.graph.is_fixed(name))
        return self.editor.value(name)

    def number(self, value: Any) -> Any:
        """Return a value as an array of the same type as the layer's input."""
        return np.asarray(value, self.dtype)

    def declared(self, name: str) -> list[int]:
        """Return the shape that a tensor has in every call, in which -1 is a size that may vary."""
        shape, rank = shape_of(self.editor.context.sure_types, name), self.seen[name].ndim
        if self.graph.is_fixed(name):
            return list(self.seen[name].shape)
        return shape if shape is not None and len(shape) == rank else [-1] * rank

    @property
    def axes(self) -> list[int]:
        return axes_of(self.graph, self.original, self.rank)

    def only_if(self, condition: str) -> None:
        """Use the rewrite only in calls where the boolean tensor `condition` is true.

        Build `condition` with `self.test`. Other calls run the original layer.
        """
        self.expected[condition] = np.array(True)

    def only_if_finite(self) -> None:
        """Use the rewrite only in calls whose input has no inf or NaN, as 0 * inf gives NaN."""
        total = self.test("ReduceSum", self.x, keepdims=0)
        self.only_if(self.test("Equal", self.test("Sub", total, total), self.number(0)))

    def only_if_not_empty(self) -> None:
        """Use the rewrite only in calls whose input is not empty, which would break a Reshape."""
        self.only_if_at_least([1] * self.rank)

    def only_if_at_least(self, sizes: Sequence[int]) -> None:
        """Use the rewrite only in calls whose input shape is at least `sizes` on each axis."""
        declared = self.declared(self.x)
        if any(max(own, 0) < size for own, size in zip(declared, sizes, strict=True)):
            is_large = self.test("Less", np.subtract(sizes, 1), self.test("Shape", self.x))
            self.only_if(self.test.all_true(is_large))

    def like(self, *inputs: Any, **changes: Any) -> str:
        """Add a copy of the layer, with its first inputs and the given attributes replaced."""
        return self.like_multi(*inputs, **changes)[0]

    def like_multi(self, *inputs: Any, **changes: Any) -> list[str]:
        """Add a copy of the layer as `like` does, and return all its outputs."""
        rest = self.original.inputs[len(inputs) :]
        return self.add_like_multi(self.original, *inputs, *rest, **changes)

    def only_at_sample_shapes(self) -> None:
        """Use the rewrite only in calls whose shapes equal those seen with the sample inputs."""
        for name in region_inputs(self.graph, self.region):
            if name in self.graph.shape_only:
                self.expected[name] = self.seen[name]
            elif -1 in self.declared(name):
                self.expected[self.test("Shape", name)] = np.array(self.seen[name].shape, np.int64)

    def commit(self, made: str | list[str]) -> None:
        """Replace the layer with the new nodes, whose outputs are `made`.

        If `only_if` set any conditions, an If chooses between the new nodes and the original.
        """
        editor, node = self.editor, self.original
        results = [made] if isinstance(made, str) else made
        if self.expected:
            dtypes = {name: self.seen[name].dtype for name in node.outputs}
            outputs = map(typed, [self("Identity", x) for x in results], dtypes.values())
            # The weights go into the branch, or a convolution would not get its blocked layout.
            usual, general = self.body(outputs, node.name), copied(editor, self.region, dtypes)
            same = self.test.all_equal(self.expected)
            results = self.test.add_multi(
                "If", same, outputs=len(results), then_branch=usual, else_branch=general
            )
        editor.include(self.test if self.expected else self)
        editor.replace_multi(node, results, f"{node.op} Conv MatMul")


def weight_shape(graph: Graph, node: Node) -> list[int]:
    """Return the shape of a layer's second input if that is a float constant, or else []."""
    kind, shape = graph.constants.get(graph.origin(node.input(1)), ("", []))
    return shape if kind == "float" else []


@dataclass(frozen=True)
class LayerMatcher:
    """Finds the layers that a rewrite applies to, without reading weights or running the model."""

    ops: frozenset[str]
    matches: Callable[[Graph, Node], object]
    # The operators that the rewrite also takes in, where they make the layer's input.
    absorbs: frozenset[str]

    def __call__(self, context: ModelContext) -> Match:
        if not context.on_cpu or context.opset < MIN_OPSET or context.generation:
            return Match([])
        return Match(self.layers(context.graph))

    def layers(self, graph: Graph) -> list[Node]:
        nodes = (node for node in graph.nodes if node.op in self.ops and not node.owner)
        nodes = (node for node in nodes if not (graph.is_static(node) or graph.is_shape_only(node)))
        return [node for node in nodes if self.matches(graph, node)]

    def region(self, graph: Graph, node: Node) -> list[Node]:
        """Return the layers that the rewrite replaces, in topological order, ending with `node`."""
        inside: dict[Node, None] = {}

        def visit(reader: Node, depth: int) -> None:
            for producer in filter(None, map(graph.producer.get, graph.dynamic_inputs(reader))):
                is_new = producer not in inside and depth < MAX_DEPTH
                if producer.op in self.absorbs and is_new and not graph.is_shape_only(producer):
                    visit(producer, depth + 1)
            inside[reader] = None

        visit(node, 0)
        return list(inside)


def layer_rewrite(
    ops: str | frozenset[str],
    description: str,
    matches: Callable[[Graph, Node], object] = lambda *_: True,
    absorbs: Iterable[str] = (),
    exact: bool = True,
    saves_work: bool = False,
) -> Callable[[Callable[[Layer], Any]], Pass]:
    """Decorate a function that rewrites one layer, to make a pass with the function's name.

    The function returns the layer's new outputs, or raises `CannotRewrite`. Reports show
    `description`, such as "as a MatMul". If `saves_work`, it is tried without a prior benchmark.
    """
    types = frozenset(ops.split()) if isinstance(ops, str) else ops
    find = LayerMatcher(types, matches, frozenset(absorbs))

    def make(rewrite: Callable[[Layer], Any]) -> Pass:
        def apply(editor: Editor, nodes: list[Node]) -> None:
            regions = [find.region(editor.graph, node) for node in nodes]
            layers = (node for region in regions for node in region)
            seen = editor.observe(x for node in layers for x in (*node.inputs, *node.outputs))
            editor.forget_unsure_sizes()
            rewritten = 0
            for region in regions:
                with contextlib.suppress(CannotRewrite):
                    require(isinstance(seen[region[-1].inputs[0]], np.ndarray))
                    layer = Layer(editor, region, seen)
                    layer.commit(rewrite(layer))
                    rewritten += 1
            if not rewritten:
                raise NothingToFix(f"no layer can be written {description}")

        apply.__doc__ = rewrite.__doc__
        region = find.region if find.absorbs else None
        screening = Screening(f"written {description}", True, not saves_work, region)
        effect = Effect.EXACT if exact else Effect.LOSSY
        summary = re.split(r"(?<=\.)\s", rewrite.__doc__ or "")[0]
        return Pass(rewrite.__name__, find, apply, effect, screening=screening, summary=summary)

    return make


def passes_in(module: Mapping[str, Any]) -> list[Pass]:
    """Return the passes among a module's globals, in the order of their definitions."""
    return [value for value in module.values() if isinstance(value, Pass)]
