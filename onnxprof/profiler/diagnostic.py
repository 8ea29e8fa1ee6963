"""Defines `Diagnostic`, which says what is slow and why, and the `Finding` that it reports.

Choose a class by the evidence: `GraphDiagnostic` for a pattern in the model, `TimingDiagnostic` for
one case's times, `ExperimentDiagnostic` for a change that was timed, and `ResultDiagnostic` for a
whole sweep or program.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from enum import Enum, auto
from typing import TYPE_CHECKING, Any, Self

from onnxprof.bench.number_format import number, percent
from onnxprof.graph.graph import Node
from onnxprof.profiler.experiments import MIN_EFFECT, measured_text, saved_ms, winners
from onnxprof.profiler.model_context import Match, ModelContext
from onnxprof.results.measurement import Measurement
from onnxprof.text import some

# A pass imports its diagnostic, and must not wait for pandas to load.
if TYPE_CHECKING:
    from onnxprof.profiler.tables import Tables

# A finding about less than this share of a call is not worth acting on.
WORTHWHILE = 0.05


class Role(Enum):
    """The kind of statement that a finding makes, which affects where it is listed in a report."""

    # Why the time is lost.
    CAUSE = auto()
    # A fact about how the model is run, which the user can act on.
    OBSERVATION = auto()
    # Only where the time goes. It is left out where a cause explains the same time.
    DESCRIPTION = auto()
    # A description of work that is not known to be slow. It never ranks above a cause.
    WORKLOAD = auto()

    @property
    def only_describes(self) -> bool:
        return self in (Role.DESCRIPTION, Role.WORKLOAD)


@dataclass(frozen=True)
class Finding:
    """One thing that a diagnostic reports: its text, and the time and layers that it concerns."""

    # Findings are ranked by this. It is NaN for one that concerns no time.
    affected_ms: float
    text: str
    layers: Sequence[str] = ()
    # The index of the case that it is about, and a label for that case if there are others.
    case: int | None = None
    where: str = ""
    # The command that tests the remedy.
    command: str = ""
    # Its time above what the peak allows. It is ranked by this, unless it dwarfs all the others.
    lost_ms: float | None = None
    # The key of its diagnostic, which is filled in for it.
    cause: str = ""
    # The lines of source that made its layers, which are filled in for it too.
    source: Sequence[str] = ()

    def times(self, calls: float) -> Self:
        """Return the finding with its times added up over this many calls."""
        lost_ms = self.lost_ms and self.lost_ms * calls
        return replace(self, affected_ms=self.affected_ms * calls, lost_ms=lost_ms)

    @property
    def full_text(self) -> str:
        return " ".join([self.text, *self.source])


@dataclass(frozen=True)
class Diagnostic:
    # The `cause` in findings.csv. It is published, so it must not change.
    key: str
    _: KW_ONLY
    role: Role = Role.CAUSE
    # The --fix key or the flag that removes the cause, and whether that changes the outputs.
    # With a fix, a finding ends in the `onnxprof tune` command that tests it.
    fix: str = ""
    lossy: bool = False
    # The key of a diagnostic whose finding makes this one's misleading.
    hidden_by: str = ""


@dataclass(frozen=True)
class GraphDiagnostic(Diagnostic):
    """A diagnostic that looks for a slow pattern in the model's graph.

    The matched layers are saved with the measurement, because a saved result has no model in it.
    """

    find: Callable[[ModelContext], Match]
    # The finding's two sentences. The first has no full stop, and may hold {layers} and {detail}.
    message: str
    advice: str
    # It is a finding only if it affects this share of a call.
    least_share: float = WORTHWHILE
    # Returns the affected time in a case, where that is not just the matched layers' time.
    affected_ms: Callable[["Tables", int, Sequence[str]], float] | None = None
    # If it slows the load, that time is spread over this many calls.
    calls_per_load: int = 0
    # For a cause in values: returns the detail if a matched layer's inputs show it, or else "".
    # It must be a top-level function, because a child process imports it by name.
    observe: Callable[[Node, Mapping[str, Any]], str] | None = None

    def findings(self, tables: "Tables", index: int) -> Iterator[Finding]:
        latency_ms = tables.trusted_ms.get(index, 0)
        # A time that is not just the layers' own may need the latency, which can be unknown.
        lacks_latency = self.affected_ms is not None and index not in tables.trusted_ms
        for match in tables.measurements[index].causes:
            if match.key != self.key:
                continue
            affected_ms, cost = math.nan, ""
            if index in tables.timed and not self.observe and not lacks_latency:
                affected_ms = tables.layers_ms(index, match.layers)
                if self.affected_ms:
                    affected_ms = self.affected_ms(tables, index, match.layers)
                # The kernels are timed in another process, so their sum can exceed the latency.
                kernels_ms = tables.kernels_of[index]["time_ms"].sum()
                share = affected_ms / max(latency_ms, kernels_ms, 1e-9)
                if share < self.least_share:
                    continue
                if not self.calls_per_load:
                    cost = f" This affects {number(affected_ms)} ms ({percent(share)} of a call)."
            elif self.least_share > WORTHWHILE:
                # A pattern that is usually harmless is only reported with a time to show for it.
                continue
            message = self.message.format(layers=some(match.layers, 2), detail=match.detail)
            yield Finding(affected_ms, f"{message}.{cost} {self.advice}", match.layers)


@dataclass(frozen=True)
class ExperimentDiagnostic(Diagnostic):
    """A diagnostic that reports a change to the model or its settings that was timed as faster.

    It reads the experiments whose `key` equals its own.
    """

    # The finding's first and last sentences, as in a `GraphDiagnostic`.
    message: str
    advice: str | Callable[[Measurement], str]

    def findings(self, tables: "Tables", index: int) -> Iterator[Finding]:
        if index not in tables.timed or not (latency := tables.trusted[index]):
            return
        measurement = tables.measurements[index]
        wins = [
            (saved_ms(tables, index, experiment, latency.value), experiment)
            for experiment in winners(measurement.experiments)
            if experiment.key == self.key
        ]
        wins.sort(key=lambda win: -win[0])
        if (total_ms := sum(ms for ms, _ in wins)) >= MIN_EFFECT * latency.value:
            names = (name for _, won in wins for name in (*won.extracted, *won.layers))
            layers, best = list(dict.fromkeys(names)), wins[0][1]
            message = self.message.format(layers=some(layers, 2), detail=best.detail)
            advice = self.advice(measurement) if callable(self.advice) else self.advice
            yield Finding(total_ms, f"{message}. {measured_text(best)} {advice}", layers)


@dataclass(frozen=True)
class TimingDiagnostic(Diagnostic):
    """A diagnostic that examines one case's measured times, by `explain(tables, case_index)`."""

    explain: Callable[["Tables", int], Iterable[Finding]]
    needs_kernel_times: bool = True
    _: KW_ONLY
    role: Role = Role.OBSERVATION

    def findings(self, tables: "Tables", index: int) -> Iterator[Finding]:
        if index in tables.timed or not self.needs_kernel_times:
            yield from self.explain(tables, index)


# These are run on each case, and their times are for one call. Only they use `fix` and `hidden_by`.
CaseDiagnostic = GraphDiagnostic | ExperimentDiagnostic | TimingDiagnostic


@dataclass(frozen=True)
class ResultDiagnostic(Diagnostic):
    """A diagnostic that examines all the cases of a sweep together.

    If `of_program` is True, it examines a program that `onnxprof run` recorded instead.
    """

    explain: Callable[["Tables[Any]"], Iterable[Finding]]
    of_program: bool = False
    _: KW_ONLY
    role: Role = Role.OBSERVATION
