"""Defines `View`, which decides what is shown of a recording, and finds the subclass to use."""

import importlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from operator import attrgetter
from pathlib import Path
from typing import Any, ClassVar, Generic, get_args

import pandas as pd

from onnxprof.profiler import caveats
from onnxprof.profiler.tables import Tables
from onnxprof.report.charts.canvas import Chart
from onnxprof.report.pytorch import export_warning
from onnxprof.report.summary import Summary, Table, conditions, problems, with_rows
from onnxprof.results.recording import AnyRecording, Kind, Recording, compared_pairs
from onnxprof.results.shareable import shareable
from onnxprof.text import some

Frames = dict[str, Callable[[Tables[Any]], pd.DataFrame]]
_TABLES = "cases kernels op_types kinds shapes lines modules patterns samples steps tensors"
_WARNINGS = (
    caveats.simulation_warning,
    caveats.throttling_warning,
    export_warning,
    caveats.guess_warning,
)


@dataclass(frozen=True)
class Deliverable:
    """The best configuration that `tune` found, as data and as code. Empty if it found none."""

    # The contents of best.json and of best.py.
    data: dict[str, Any] | None = None
    module: str = ""
    # The winner's case, on which the report opens.
    case: int | None = None
    # The code that opens the winner in languages other than Python, by language.
    snippets: dict[str, str] = field(default_factory=dict)


class View(Generic[Kind]):
    """Decides what is shown of a recording. Each kind of result has a subclass."""

    # The CSV files by name, and the other files that a result of this kind can have.
    frames: ClassVar[Frames] = {name: attrgetter(name) for name in _TABLES.split()}
    file_names: ClassVar[tuple[str, ...]] = ()
    checks = caveats.MODEL_CHECKS
    # Whether the report's first tab has the module chart.
    opens_with_modules = False

    def __init__(self, recording: Kind, files: Iterable[Path] = ()) -> None:
        recording = shareable(recording)
        self.recording, self.tables = recording, Tables(recording)
        # These are copied into the result's folder as they are.
        self.files = list(files)
        self.folder: Path | None = None

    def place_in(self, folder: Path) -> None:
        """Set the folder that the result is saved in, for the paths in the summary's code."""
        self.folder = folder
        vars(self).pop("summary", None)

    @cached_property
    def summary(self) -> Summary:
        """The result of `summarize`, with short layer names and no empty sentences or tables."""
        summary = self.summarize()
        for texts in (
            summary.answer,
            summary.evidence,
            summary.lines,
            summary.notes,
            summary.method,
        ):
            texts[:] = [self.tables.with_short_names(text) for text in texts if text]
        summary.overview = with_rows(*summary.overview)
        summary.details = with_rows(*summary.details)
        return summary

    def start_summary(self, notes: Iterable[str] = ()) -> Summary:
        """Return a new summary with the title, conditions, warnings and notes, plus `notes`."""
        return Summary(
            some((source.name for source in self.recording.sources), 4),
            conditions(self.tables),
            warnings=[text for warnings in _WARNINGS for text in warnings(self.tables)],
            busy=caveats.busy_warning(self.tables),
            problems=problems(self.tables),
            notes=caveats.caveats(self.tables, notes, self.checks),
            method=caveats.method_notes(self.tables),
        )

    def summarize(self) -> Summary:
        """Return `start_summary()` with this kind's answer, findings and tables added."""
        raise NotImplementedError

    def charts(self) -> Iterable[Chart | None]:
        """Return the charts of the whole result. It is called only if some case was timed.

        The first three stand under the answer, and the others among the details.
        """
        raise NotImplementedError

    @property
    def opens_with_roofline(self) -> bool:
        """Whether `charts` has the kernels' roofline, so that the tab of layers leaves it out."""
        return False

    def memory_charts(self) -> Iterable[Chart | None]:
        """Return the charts that compare the cases' memory."""
        return []

    def first_case(self) -> int:
        """Return the case on which the report opens: the winner, unless only others have layers."""
        tables, best = self.tables, self.deliverable().case
        wanted = [b for _, b in compared_pairs(self.recording)] if best is None else [best]
        with_layers = (index for index in wanted if index in tables.timed)
        return next(chain(with_layers, tables.timed, wanted, tables.measured), 0)

    def layer_tables(self) -> list[Table]:
        """Return the tables that compare the layers of several cases."""
        return []

    def report_tables(self) -> list[Table]:
        """Return the tables that only the report shows, as they are too long for the terminal."""
        return []

    def deliverable(self) -> Deliverable:
        """Return the best tuned configuration and its code. Only `tune` results have one."""
        return Deliverable()


def kind_module(kind: str) -> Any:
    return importlib.import_module(f"onnxprof.report.kinds.{kind}")


def all_views() -> list[type[View]]:
    return [kind_module(kind.__struct_config__.tag).VIEW for kind in get_args(AnyRecording)]


def view_of(recording: Recording, files: Iterable[Path] = ()) -> View:
    view: View = kind_module(recording.kind).VIEW(recording, files)
    return view
