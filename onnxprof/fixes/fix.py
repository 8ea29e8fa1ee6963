"""What a fix is made of."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property

from onnxprof.fixes.editing import Editor
from onnxprof.measure.providers import is_cpu
from onnxprof.measure.recipe import Loop
from onnxprof.model.graph import Graph, Node
from onnxprof.model.model import Model
from onnxprof.model.shapes import Type, infer_types
from onnxprof.results.recording import Kernel, Machine, Measurement


class Safety(Enum):
    # The outputs stay the same, but for rounding.
    EXACT = auto()
    # They change a little, so it needs --max-error.
    LOSSY = auto()
    # The model returns something else. Its gain is measured, but it is never kept.
    UNSAFE = auto()


@dataclass(frozen=True)
class Scene:
    """A model, and what was measured of it or of the model that it was made from."""

    model: Model
    measurement: Measurement
    machine: Machine
    # Set in a search for the fastest way to generate.
    loop: Loop | None = None

    @property
    def graph(self) -> Graph:
        return self.model.graph

    @cached_property
    def types(self) -> dict[str, Type]:
        return infer_types(self.model.outline)

    @property
    def on_cpu(self) -> bool:
        return is_cpu(self.measurement.case.provider)

    @property
    def on_x86(self) -> bool:
        return self.on_cpu and "avx" in self.machine.instruction_sets

    def nodes(self, *ops: str) -> list[Node]:
        return [node for node in self.graph.nodes if node.op in ops]

    def ran_as(self, nodes: Iterable[Node], test: Callable[[Kernel], bool]) -> list[Node]:
        """Those that are computed by a kernel which passes the test."""
        names = {name for k in self.measurement.kernels if test(k) for name in k.layers}
        return [node for node in nodes if node.name in names]


@dataclass(frozen=True)
class Seen:
    """The layers concerned, and words for `{detail}` in the fix's sentences."""

    nodes: list[Node]
    detail: str = ""
    # Set for a cause that lies in no layer.
    anyway: bool = False

    def __bool__(self) -> bool:
        return bool(self.nodes) or self.anyway


@dataclass(frozen=True)
class Times:
    """One case's times in ms, from which a fix works out what is at stake."""

    layers: float
    by_op_type: Mapping[str, float]
    # The latency less all the kernels.
    outside: float
    measurement: Measurement


@dataclass(frozen=True)
class Fix:
    key: str
    see: Callable[[Scene], Seen]
    # A finding's sentences on the cause and on the cure. Without them, only `tune` uses the fix.
    cause: str = ""
    advice: str = ""
    safety: Safety = Safety.EXACT
    # It cures by changing the layers that it saw, or by setting session options, or by having
    # a generation share one buffer for its cache, or not at all.
    cure: Callable[[Editor, list[Node]], None] | None = None
    options: Mapping[str, str] = field(default_factory=dict)
    shares_cache: bool = False
    # For a cause with no cure of its own, the fix whose cure also removes it.
    cured_by: str = ""
    stake: Callable[[Times], float] = lambda times: times.layers
    # It is a finding only if at least this share of a call is at stake.
    least_share: float = 0.05
    # Whether lower precisions can only be reached through it, so that it is worth having for them.
    enables: bool = False
    # Whether the other cures need it too, as they may only change weights that are constant.
    goes_first: bool = False
    # Whether it shortens the load, and not the call.
    for_load: bool = False
    # The precision that it lowers the model to. At most one such fix is kept.
    lowers_to: str = ""
    # It is not tried if a fix with one of these keys was already over the error limit.
    coarser_than: tuple[str, ...] = ()
    # Whether it runs the model on samples, which are then left out of its check.
    calibrates: bool = False
    # Adds what one layer would compute once lowered. With it, the layers that err can be found.
    imitate: Callable[[Editor, Node], str] | None = None
    # The layers that this copy of the fix leaves as they are.
    spared: frozenset[str] = frozenset()

    @property
    def name(self) -> str:
        return f"{self.key}_mixed" if self.spared else self.key
