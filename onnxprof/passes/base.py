"""Defines `Pass`, a rewrite of a model with its preconditions and its effect on the outputs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto

from onnxprof.graph.graph import Graph, Node
from onnxprof.passes.editor import Editor
from onnxprof.profiler.model_context import Match, ModelContext

# With this for a rank, axes that count from the end stay apart from the others.
UNKNOWN_RANK = 2**16


class Effect(Enum):
    """How a pass changes a model's outputs, which decides whether the user must opt in to it."""

    # The outputs stay the same, but for rounding.
    EXACT = auto()
    # They stay the same at unpadded positions. The match's detail says if others are returned.
    EXACT_UNPADDED = auto()
    # They stay the same, but the file may come to hold the values of an input.
    EXACT_STORING_INPUTS = auto()
    # They change a little, so it needs --max-drop or --max-error.
    LOSSY = auto()
    # The model returns something else. Its gain is measured, but it is never kept.
    OTHER_OUTPUTS = auto()

    @property
    def is_exact(self) -> bool:
        return self not in (Effect.LOSSY, Effect.OTHER_OUTPUTS)


@dataclass(frozen=True)
class Screening:
    """Settings for the experiment in which a profile tries a pass to see if it is faster.

    The profile reports the pass only if it is.
    """

    # Completes "a call takes 3 ms ...", as in "written as a MatMul".
    change: str
    # Whether the experiment runs on extracted layers rather than on the whole model.
    on_layers: bool = False
    # Whether `tune` applies the pass only to the layers on which it won, unless --fix names it.
    required: bool = False
    # For a pass that replaces several layers, returns those that end in a matched one.
    region: Callable[[Graph, Node], list[Node]] | None = None


@dataclass(frozen=True)
class Pass:
    """A graph rewrite: `find` matches the layers that it can change, and `apply` changes them."""

    # The value of --fix. It is published, so it must not change.
    key: str
    # Returns the layers that meet its preconditions. It sees the graph, but no large weights.
    find: Callable[[ModelContext], Match]
    # Rewrites those layers. It runs in a child process, and may raise `NothingToFix`.
    apply: Callable[[Editor, list[Node]], None]
    effect: Effect = Effect.EXACT
    # A guess at the share of its layers' time that it saves. It only orders the trials.
    gain: float = 0.6
    # It is not tried on layers that take less than this share of a call.
    least_share: float = 0.0
    # Whether it changes all the layers that it matched or none, and so cannot skip some.
    all_or_none: bool = False
    # The precision outside which it gains nothing, if there is one.
    needs_precision: str = ""
    # Whether it shortens the load rather than the call.
    for_load: bool = False
    screening: Screening | None = None
    # For a pass that can rewrite a layer in several ways, returns those to time for an input of
    # this shape. `apply` gets the layers on which one won, and finds it in `PassContext.variants`.
    variants: Callable[[Graph, Node, Sequence[int]], list[str]] | None = None
    # Brings the model into the state that `apply` starts from. Its layers keep their names.
    prepare: Callable[[Editor], None] | None = None
    # One sentence on what it does. A pass that has a file to itself uses the header's first line.
    summary: str = ""


@dataclass(frozen=True)
class Quantizer(Pass):
    """A pass that converts a model to fewer bits. A model gets at most one of them."""

    effect: Effect = Effect.LOSSY
    gain: float = 0.3
    precision: str = "int8"
    # Whether it runs the model on the calibration set.
    calibrates: bool = False
    # Whether it holds several copies of the model in memory.
    copies_model: bool = False
    # Adds a quantized copy of one layer. With it, sensitive layers can be found and left in float.
    quantize_layer: Callable[[Editor, Node], str] | None = None
    # Whether its layers hand integers to each other, so that a float layer costs conversions.
    chains: bool = False
    # The share of `gain` to expect from one layer.
    suits: Callable[[Graph, Node], float] = lambda graph, node: 1.0
    # The keys of more accurate quantizers. It is not tried once one of those has erred too much.
    finer: tuple[str, ...] = ()


class CannotRewrite(Exception):
    """A layer cannot be rewritten in the way that was being tried."""


def require(condition: object) -> None:
    """Raise `CannotRewrite` unless the condition holds."""
    if not condition:
        raise CannotRewrite


def axes_of(graph: Graph, node: Node, rank: int) -> list[int]:
    """Return a layer's axes from its attribute or constant input, sorted and counted from 0."""
    axes = node.attributes.get("axes")
    if axes is None and node.input(1):
        require(graph.is_fixed(name := graph.origin(node.inputs[1])) and name in graph.small_values)
        axes = graph.small_values[name].ravel().tolist()
    require(rank and (axes or not node.attributes.get("noop_with_empty_axes")))
    return sorted(axis % rank for axis in axes or range(rank))
