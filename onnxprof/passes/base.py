"""What a rule is made of: a check for one cause of slowness, a message, and a fix."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from functools import cached_property
from typing import Any

from onnxprof.graph.graph import Graph, Node
from onnxprof.graph.model import Model
from onnxprof.graph.shapes import Type, infer_types, sure_types
from onnxprof.passes.editor import Editor
from onnxprof.results.recording import Kernel, Machine, Measurement
from onnxprof.runtime.devices.providers import is_cpu
from onnxprof.runtime.session_config import GenerationSpec


class Safety(Enum):
    # The outputs stay the same, but for rounding.
    EXACT = auto()
    # They change a little, so it needs --max-drop or --max-error.
    LOSSY = auto()
    # The model returns something else. Its gain is measured, but it is never kept.
    UNSAFE = auto()


@dataclass(frozen=True)
class ModelContext:
    """A model, and what was measured of it or of the model that it was made from."""

    model: Model
    measurement: Measurement
    machine: Machine
    # Set in a search for the fastest way to generate.
    generation: GenerationSpec | None = None

    @property
    def graph(self) -> Graph:
        return self.model.graph

    @property
    def fed(self) -> set[str]:
        """The inputs that the calls set."""
        return {each.name for each in self.measurement.inputs}

    def on(self, model: Model) -> "ModelContext":
        return replace(self, model=model)

    @cached_property
    def types(self) -> dict[str, Type]:
        return infer_types(self.model.outline)

    @cached_property
    def sure_types(self) -> dict[str, Type]:
        return sure_types(self.model.outline)

    @property
    def shapes_vary(self) -> bool:
        return len({sample.shapes for sample in self.measurement.samples}) > 1

    @property
    def opset(self) -> int:
        imports = self.model.outline.opset_import
        return max((each.version for each in imports if each.domain in ("", "ai.onnx")), default=0)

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
class Match:
    """The layers concerned, and words for `{detail}` in the rule's sentences."""

    nodes: list[Node]
    detail: str = ""
    # Set for a cause that lies in no layer.
    anyway: bool = False

    def __bool__(self) -> bool:
        return bool(self.nodes) or self.anyway


@dataclass(frozen=True)
class Times:
    """One case's times in ms, from which a rule works out the time that its cause affects."""

    layers: float
    by_op_type: Mapping[str, float]
    # The latency less all the kernels.
    outside: float
    measurement: Measurement


@dataclass(frozen=True)
class Rule:
    key: str
    check: Callable[[ModelContext], Match]
    # A finding's sentences on the cause and on the fix. Without them, only `tune` uses the rule.
    cause: str = ""
    advice: str = ""
    safety: Safety = Safety.EXACT
    # It fixes by changing the layers that it matched, or by setting session options, or by having
    # a generation share one buffer for its cache, or not at all.
    fix: Callable[[Editor, list[Node]], None] | None = None
    options: Mapping[str, str] = field(default_factory=dict)
    shares_cache: bool = False
    # For a cause with no fix of its own, the rule whose fix also removes it.
    fixed_by: str = ""
    affected_ms: Callable[[Times], float] = lambda times: times.layers
    # It is a finding only if it affects at least this share of a call.
    least_share: float = 0.05
    # Whether `tune` leaves it untried too where it affects less. Most models match such a rule.
    only_if_costly: bool = False
    # Whether it changes all the layers that it matched or none, and so cannot leave some alone.
    all_or_none: bool = False
    # Whether it shortens the load, and not the call.
    for_load: bool = False
    # The precision that it lowers the model to.
    lowers_to: str = ""
    # Whether it runs the model on samples, which are then left out of its check.
    calibrates: bool = False
    # Turns the model into the form that the fix starts from. Its layers keep their names.
    prepare: Callable[[Editor], None] | None = None
    # Adds one layer as the fix would lower it. With it, the layers that err can be found.
    lower_one: Callable[[Editor, Node], str] | None = None
    # Whether its lowered layers hand integers to each other, so that a gap costs conversions.
    chains: bool = False
    # Whether its options are the runtime's defaults, and so only undo what a program has set.
    restores: bool = False
    # Whether it saves the time of padded positions. Its match's detail then says why it must not
    # be used where those are read.
    cuts_padding: bool = False
    # Words for its change. With them, it is a finding only if an experiment shows the gain.
    experiment: str = ""
    # Whether that experiment changes layers that were lifted out of the model.
    lifted: bool = False
    # Whether `tune` only tries it on the layers where it won that experiment, unless it is named.
    needs_experiment: bool = False
    # Whether `tune` removes the cause with settings of its own, where the rule has no fix.
    tuned: bool = False
    # For a cause that lies in values: from those of a layer's inputs, its detail if it holds.
    observe: Callable[[Node, Mapping[str, Any]], str] | None = None

    @property
    def has_fix(self) -> bool:
        return bool(self.fix or self.options or self.shares_cache)
