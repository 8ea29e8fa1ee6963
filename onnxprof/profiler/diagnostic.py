"""Defines `Diagnostic`, which says what is slow and why, and the `Finding` that it reports.

There is one subclass for each source of evidence: the model's graph, an experiment, one case's
timings, and a whole result.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from enum import Enum, auto
from typing import TYPE_CHECKING, Any

from onnxprof.bench.number_format import number, percent
from onnxprof.graph.graph import Node
from onnxprof.profiler.experiments import LEAST_EFFECT, measured_text, saved_ms, winners
from onnxprof.profiler.model_context import Match, ModelContext
from onnxprof.text import some

# A pass imports its diagnostic, and must not wait for pandas to load.
if TYPE_CHECKING:
    from onnxprof.profiler.tables import Tables

# A finding about less than this share of a call is not worth acting on.
WORTHWHILE = 0.05


class Role(Enum):
    # Why the time is lost.
    CAUSE = auto()
    # A fact about how the model is run, which the user can act on.
    OBSERVATION = auto()
    # Only where the time goes. It never stands above a cause.
    DESCRIPTION = auto()


@dataclass(frozen=True)
class Finding:
    """A diagnostic's sentence, with the time and the layers that it concerns."""

    affected_ms: float
    text: str
    layers: Sequence[str] = ()
    # The case that it is about, and the words for that case or its series if there are others.
    case: int | None = None
    where: str = ""
    # The command that tests the remedy.
    command: str = ""
    # The key of its diagnostic, which is filled in for it.
    cause: str = ""


@dataclass(frozen=True)
class Diagnostic(ABC):
    # The `cause` in findings.csv. It is published, so it must not change.
    key: str
    _: KW_ONLY
    role: Role = Role.CAUSE
    # The pass or the setting with which `tune` removes the cause, and whether that is lossy.
    fix: str = ""
    lossy: bool = False
    # The key of a diagnostic whose finding makes this one's misleading.
    hidden_by: str = ""


@dataclass(frozen=True)
class CaseDiagnostic(Diagnostic):
    @abstractmethod
    def findings(self, tables: "Tables", index: int) -> Iterator[Finding]:
        """Yield its findings for one case. Their times are for one call."""


def _layers_ms(tables: "Tables", index: int, layers: Sequence[str]) -> float:
    return tables.layers_ms(index, layers)


@dataclass(frozen=True)
class GraphDiagnostic(CaseDiagnostic):
    """Finds a pattern in the model's graph. The match is saved, as results hold no model."""

    find: Callable[[ModelContext], Match]
    # The finding's two sentences. The first may hold {layers} and the match's {detail}.
    cause: str
    advice: str
    # It is a finding only if it affects this share of a call.
    least_share: float = WORTHWHILE
    # Returns the affected time, from the case and the matched layers.
    affected_ms: Callable[["Tables", int, Sequence[str]], float] = _layers_ms
    # If it slows the load, that time is spread over this many calls.
    calls_per_load: int = 0
    # For a cause in values: returns the detail if a layer's inputs show the cause, or else "".
    observe: Callable[[Node, Mapping[str, Any]], str] | None = None

    def findings(self, tables: "Tables", index: int) -> Iterator[Finding]:
        latency = tables.trusted[index]
        for match in (
            saved for saved in tables.measurements[index].causes if saved.key == self.key
        ):
            affected_ms, cost = math.nan, ""
            if index in tables.timed and latency and not self.observe:
                affected_ms = self.affected_ms(tables, index, match.layers)
                # The kernels are timed in another process, so their sum can exceed the latency.
                share = affected_ms / max(latency.value, tables.kernels_of[index]["time_ms"].sum())
                if share < self.least_share:
                    continue
                if not self.calls_per_load:
                    cost = f" At stake: {number(affected_ms)} ms ({percent(share)})."
            elif self.least_share > WORTHWHILE:
                continue
            cause = self.cause.format(layers=some(match.layers, 2), detail=match.detail)
            yield Finding(affected_ms, f"{cause}.{cost} {self.advice}", match.layers)


@dataclass(frozen=True)
class ExperimentDiagnostic(CaseDiagnostic):
    """Reports the experiments with its key that were faster than the unchanged model."""

    # The finding's first and last sentences. The first may hold {layers} and {detail}.
    cause: str
    advice: str

    def findings(self, tables: "Tables", index: int) -> Iterator[Finding]:
        if index not in tables.timed or not (latency := tables.trusted[index]):
            return
        wins = [
            (saved_ms(tables, index, experiment, latency.value), experiment)
            for experiment in winners(tables.measurements[index].experiments)
            if experiment.key == self.key
        ]
        wins.sort(key=lambda win: -win[0])
        if (total_ms := sum(ms for ms, _ in wins)) >= LEAST_EFFECT * latency.value:
            names = (name for _, won in wins for name in (*won.extracted, *won.layers))
            layers, best = list(dict.fromkeys(names)), wins[0][1]
            cause = self.cause.format(layers=some(layers, 2), detail=best.detail)
            yield Finding(total_ms, f"{cause}. {measured_text(best)} {self.advice}", layers)


@dataclass(frozen=True)
class TimingDiagnostic(CaseDiagnostic):
    """Reads one case's measurements from the tables."""

    explain: Callable[["Tables", int], Finding | None]
    needs_kernel_times: bool = True
    _: KW_ONLY
    role: Role = Role.OBSERVATION

    def findings(self, tables: "Tables", index: int) -> Iterator[Finding]:
        is_timed = index in tables.timed or not self.needs_kernel_times
        if is_timed and (finding := self.explain(tables, index)):
            yield finding


@dataclass(frozen=True)
class ResultDiagnostic(Diagnostic):
    """Reads a whole result: the cases of a sweep, or a recorded program."""

    explain: Callable[["Tables[Any]"], Iterable[Finding]]
    of_program: bool = False
    _: KW_ONLY
    role: Role = Role.OBSERVATION
