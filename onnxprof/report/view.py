"""A view decides what is shown of a recording. Each kind of result has a subclass of it."""

import importlib
from collections.abc import Callable, Iterable
from functools import cached_property
from operator import attrgetter
from pathlib import Path
from typing import Any, ClassVar, Generic, get_args

import pandas as pd

from onnxprof.profiler.caveats import (
    MODEL_CHECKS,
    busy_warning,
    caveats,
    guess_warning,
    simulation_warning,
)
from onnxprof.profiler.tables import Tables
from onnxprof.report.charts.canvas import Chart
from onnxprof.report.pytorch import export_warning
from onnxprof.report.summary import Summary, Table, conditions, problems
from onnxprof.results.recording import AnyRecording, Kind, Recording
from onnxprof.results.shareable import shareable
from onnxprof.text import some

Frames = dict[str, Callable[[Tables[Any]], pd.DataFrame]]
_WARNINGS = (simulation_warning, export_warning, guess_warning)


class View(Generic[Kind]):
    # The CSV files by name, and the other files that a result of this kind can have.
    frames: ClassVar[Frames] = {
        name: attrgetter(name)
        for name in "cases kernels op_types modules patterns samples steps tensors".split()
    }
    file_names: ClassVar[tuple[str, ...]] = ()
    charts_heading, code_heading = "Charts", "To reproduce it"
    checks = MODEL_CHECKS

    def __init__(self, recording: Kind, files: Iterable[Path] = ()) -> None:
        """`files` go into the result's folder as they are."""
        recording = shareable(recording)
        self.recording, self.tables, self.files = recording, Tables(recording), list(files)
        self.folder: Path | None = None

    def place_in(self, folder: Path) -> None:
        """From now on, its code opens the files in that folder."""
        self.folder = folder
        vars(self).pop("summary", None)

    @cached_property
    def summary(self) -> Summary:
        summary = Summary(
            some((source.name for source in self.recording.sources), 4),
            conditions(self.tables),
            warnings=[x for warning in _WARNINGS for x in warning(self.tables)],
            problems=problems(self.tables),
            notes=caveats(self.tables, self.notes(), self.checks),
        )
        self.describe(summary)
        summary.headlines[:0] = busy_warning(self.tables)
        return summary

    def describe(self, summary: Summary) -> None:
        """Add the headlines, findings and tables."""
        raise NotImplementedError

    def notes(self) -> Iterable[str]:
        return ()

    def documents(self) -> dict[str, Any]:
        """Values for `--format json`. Each one that is not None is also saved as NAME.json."""
        return {}

    def texts(self) -> dict[str, str]:
        """Further files, by their names."""
        return {}

    def other_languages(self) -> dict[str, str]:
        """The summary's code in further languages, which only the report shows."""
        return {}

    def charts(self) -> list[Chart]:
        """The report's charts across the cases. It is only called if some case has a latency."""
        return []

    def report_tables(self) -> list[Table]:
        """Tables that are too long for the terminal."""
        return []

    def first_case(self) -> int:
        """The case that the report opens on."""
        return next(iter(self.tables.timed or self.tables.measured), 0)


def kind_module(kind: str) -> Any:
    return importlib.import_module(f"onnxprof.report.kinds.{kind}")


def all_views() -> list[type[View]]:
    return [kind_module(kind.__struct_config__.tag).VIEW for kind in get_args(AnyRecording)]


def view_of(recording: Recording, files: Iterable[Path] = ()) -> View:
    view: View = kind_module(recording.kind).VIEW(recording, files)
    return view
