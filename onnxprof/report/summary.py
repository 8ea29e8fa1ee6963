"""What a result says, as plain text and tables. The terminal, Markdown and HTML all draw it."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

from onnxprof.profiler.diagnostic import Finding
from onnxprof.profiler.tables import Tables
from onnxprof.results.measurement import Status
from onnxprof.results.sweeps import varying
from onnxprof.text import counted, some


@dataclass(frozen=True)
class Table:
    title: str
    # A heading that starts with < marks a column of text. The others hold numbers.
    headings: list[str]
    rows: list[list[str]]
    note: str = ""
    # The report leaves it out, since it shows the same for whichever case is selected.
    per_case: bool = False
    # What its terms mean. Unlike the note, the short form for the terminal leaves this out.
    legend: str = ""
    # The report shows every row, and the other formats this many.
    most: int | None = None
    # For each row, the names of further layers that it stands for, by which it can be found.
    members: Sequence[Sequence[str]] = ()

    def shortened(self) -> Self:
        if self.most is None or (more := len(self.rows) - self.most) <= 0:
            return self
        note = f"The report has {counted(more, 'more row')}. {self.note}".strip()
        return replace(self, rows=self.rows[: self.most], note=note, most=None)

    def columns(self) -> list[tuple[str, bool]]:
        return [(heading.removeprefix("<"), heading.startswith("<")) for heading in self.headings]

    @classmethod
    def of(
        cls, title: str, columns: Mapping[str, Iterable[str]], note: str = "", **more: Any
    ) -> Self:
        """From the cells under each heading. A column with only empty cells is left out."""
        used = {name: cells for name, each in columns.items() if any(cells := list(each))}
        return cls(
            title, list(used), list(map(list, zip(*used.values(), strict=True))), note, **more
        )


@dataclass
class Summary:
    title: str
    conditions: str
    # What makes the figures mislead. It is shown before any of them.
    warnings: list[str] = field(default_factory=list)
    headlines: list[str] = field(default_factory=list)
    # Faster candidates that were not handed over, each as a sentence and the command that gets it.
    offers: list[tuple[str, str]] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    # The answer, and then the tables that back it up.
    overview: list[Table] = field(default_factory=list)
    details: list[Table] = field(default_factory=list)
    # What the report also shows on its first screen.
    leading: list[Table] = field(default_factory=list)
    # What stands for the details in the short form: a few small tables, and single lines.
    glance: list[Table] = field(default_factory=list)
    lines: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    code: str = ""
    # Only the short form has one.
    footer: list[str] = field(default_factory=list)

    def finding_texts(self) -> list[str]:
        return [f"{text} {command}" for text, command in self.offers] + [
            f"{each.where}: " * bool(each.where)
            + each.text
            + f" To test: {each.command}" * bool(each.command)
            for each in self.findings
        ]


def conditions(tables: Tables) -> str:
    """What all the cases have in common."""
    recording = tables.recording
    cases = list(tables.measured.values()) or [m.case for m in tables.measurements]
    hidden = varying(cases) | {"model", "host"}
    shared = [word for name, word in cases[0].words().items() if name not in hidden]
    runtimes = some(m.runtime_name for m in tables.measurements if m.runtime)
    machines = some(f"{m.cpu}, {counted(m.cores, 'core')}" for m in recording.machines.values())
    exported = [source for source in recording.sources if source.weights]
    weights = some(source.weights for source in exported)
    whose = "" if exported == recording.sources else f" of {some(s.name for s in exported)}"
    parts = [", ".join(shared), runtimes, machines]
    return " · ".join(filter(None, [*parts, weights and f"weights{whose}: {weights}"]))


def problems(tables: Tables) -> list[str]:
    """The cases that failed or were skipped, with one line for each reason."""
    names: dict[tuple[str, str], list[str]] = {}
    for label, measurement in zip(tables.labels, tables.measurements, strict=True):
        # What became of a fix is in the table of fixes.
        if measurement.status is not Status.OK and not measurement.case.fixes:
            names.setdefault(measurement.shown_status(), []).append(label)
    return [
        f"{status.capitalize()} ({some(labels, 3, '; ')}): {reason.rstrip('.')}."
        for (status, reason), labels in names.items()
    ]
