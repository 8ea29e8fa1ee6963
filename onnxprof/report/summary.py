"""A result's text and tables, in a form that can be rendered for the terminal, Markdown or HTML."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from itertools import compress
from typing import Any, Self

from onnxprof.profiler.diagnostic import Finding
from onnxprof.profiler.tables import Tables
from onnxprof.results.case import AXES, Case
from onnxprof.results.measurement import Status
from onnxprof.results.sweeps import labels, varying
from onnxprof.text import counted, short, some

TRY_FIX = "To search for a faster version, run:"


class Tone(StrEnum):
    """Whether an answer is good news or bad news. It decides the answer's color."""

    NEUTRAL = "neutral"
    GOOD = "good"
    BAD = "bad"


@dataclass(frozen=True)
class Table:
    """A titled table of text cells. One that has no rows is not shown."""

    title: str
    # A heading that starts with < marks a column of text, and one with $ a column of commands,
    # which only the report shows. The others hold numbers.
    headings: list[str]
    rows: list[list[str]]
    note: str = ""
    # Whether the report has it on the tab of layers or of memory, and so not among the details.
    per_case: bool = False
    # Explains the columns. Unlike the note, the terminal only shows this with --verbose.
    legend: str = ""
    # The report shows every row, and the other formats this many.
    most: int | None = None
    # For each row, the other layers that it covers. The report's filter matches these too.
    members: Sequence[Sequence[str]] = ()
    # For each row, whether it is good or bad news. The report marks it in that color.
    tones: Sequence[Tone] = ()

    def shortened(self) -> Self:
        """Return the table with at most `most` rows, short names, and no column of commands."""
        kept = [not heading.startswith("$") for heading in self.headings]
        listed = (compress(row, kept) for row in self.rows[: self.most])
        rows = [[_short_words(name), *cells] for name, *cells in listed]
        note = self.note
        if more := len(self.rows) - len(rows):
            note = f"The report has {counted(more, 'more row')}. {note}".strip()
        return replace(
            self, headings=[*compress(self.headings, kept)], rows=rows, note=note, most=None
        )

    def columns(self) -> list[tuple[str, bool]]:
        """Return each heading, with whether its column holds text rather than numbers."""
        return [
            (name[1:], True) if name[:1] in ("<", "$") else (name, False) for name in self.headings
        ]

    @classmethod
    def of(
        cls,
        title: str,
        columns: Mapping[str, Iterable[str]],
        note: str = "",
        legend: str = "",
        terms: Mapping[str, str] | None = None,
        **more: Any,
    ) -> Self:
        """Build a table from the cells under each heading, leaving out columns that are empty.

        `terms` explains columns by their headings. Those of the columns that stay join the legend.
        """
        used = {name: cells for name, column in columns.items() if any(cells := list(column))}
        rows = [list(row) for row in zip(*used.values(), strict=True)]
        explained = dict.fromkeys([legend, *((terms or {}).get(name) for name in used)])
        return cls(title, list(used), rows, note, legend=" ".join(filter(None, explained)), **more)


def with_rows(*tables: Table | None) -> list[Table]:
    """Return the tables that have anything to show."""
    return [table for table in tables if table and table.rows]


def _short_words(text: str) -> str:
    return " ".join(map(short, text.split(" ")))


@dataclass(frozen=True)
class Step:
    """Something that the reader can do next: a sentence, and any command or code that does it."""

    text: str
    code: str = ""


@dataclass
class Summary:
    """All that a result says, as plain text and tables."""

    title: str
    conditions: str
    # Reasons to distrust the figures, which are shown before them. `busy` is a conclusion too.
    warnings: list[str] = field(default_factory=list)
    busy: list[str] = field(default_factory=list)
    # A limit that is broken, or outputs that are wrong.
    failures: list[str] = field(default_factory=list)
    # The result opens with its main measurement, if that needs no conclusion, and with its answer.
    measured: str = ""
    answer: list[str] = field(default_factory=list)
    tone: Tone = Tone.NEUTRAL
    # The sentences that back the answer up or qualify it.
    evidence: list[str] = field(default_factory=list)
    # Faster candidates that `tune` passed over, each with the command that takes it.
    offers: list[Step] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)
    # The main tables, and those that back them up.
    overview: list[Table] = field(default_factory=list)
    details: list[Table] = field(default_factory=list)
    # Without --verbose, the terminal shows these tables and lines in place of the details.
    glance: list[Table] = field(default_factory=list)
    lines: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    # Notes that can change what the reader should do, and those that only explain the method.
    notes: list[str] = field(default_factory=list)
    method: list[str] = field(default_factory=list)
    # The closing lines, which only the terminal shows.
    footer: list[str] = field(default_factory=list)

    @property
    def opening(self) -> str:
        return " ".join(filter(None, [self.measured, *self.answer]))

    def conclusions(self) -> list[str]:
        """Return all that was concluded from the measurements, the most important first."""
        return [*self.busy, *self.failures, *self.answer, *self.evidence, *self.finding_texts()]

    def finding_texts(self) -> list[str]:
        """Return each offer and finding as one line, followed by any command to try."""
        offers = [f"{offer.text} {offer.code}".rstrip() for offer in self.offers]
        return offers + list(map(_one_line, self.findings))


def _one_line(finding: Finding) -> str:
    text = prefixed(finding.where, finding.full_text)
    return f"{text} {TRY_FIX} {finding.command}" if finding.command else text


def prefixed(label: str, text: str) -> str:
    return f"{label}: {text}" if label else text


def titled(title: str, tables: Tables, index: int) -> str:
    """Add a case's label to a title, in brackets, if the result has more than one case."""
    return f"{title} ({tables.labels[index]})" if len(tables.ids) > 1 else title


def labels_without(cases: Mapping[int, Case], setting: str) -> dict[int, str]:
    """Label each case by what sets it apart from the others, ignoring one setting."""
    return dict(zip(cases, labels(list(cases.values()), without=setting), strict=True))


def has_latency(tables: Tables) -> bool:
    return any(tables.latencies[index] for index in tables.measured)


def conditions(tables: Tables) -> str:
    """Return one line on what all the cases share: settings, runtime, machine and weights."""
    recording = tables.recording
    cases = list(tables.measured.values()) or [m.case for m in tables.measurements]
    hidden = varying(cases) | {"model", "host"}
    hidden |= {axis.name for axis in AXES if getattr(cases[0], axis.name) == axis.default}
    shared = [word for name, word in cases[0].shown_words().items() if name not in hidden]
    runtimes = some(m.runtime_name for m in tables.measurements if m.runtime)
    machines = some(f"{m.cpu}, {counted(m.cores, 'core')}" for m in recording.machines.values())
    exported = [source for source in recording.sources if source.weights]
    weights = some(source.weights for source in exported)
    whose = "" if exported == recording.sources else f" of {some(s.name for s in exported)}"
    gpus = some(m.gpu.model for m in tables.measurements if m.gpu)
    parts = [", ".join(shared), runtimes, machines, gpus]
    return " · ".join(filter(None, [*parts, weights and f"weights{whose}: {weights}"]))


def problems(tables: Tables) -> list[str]:
    """Return a line for each reason why cases failed or were skipped."""
    names: dict[tuple[str, str], list[str]] = {}
    for label, measurement in zip(tables.labels, tables.measurements, strict=True):
        # What became of a fix is in the table of fixes.
        if measurement.status is not Status.OK and not measurement.case.fixes:
            names.setdefault(measurement.shown_status(), []).append(label)
    return [
        f"{status.capitalize()} ({some(cases, 3, '; ')}): {reason.rstrip('.')}."
        for (status, reason), cases in names.items()
    ]
