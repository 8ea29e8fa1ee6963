"""What the library returns: a result's tables, charts and files."""

import json
import tempfile
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd

from onnxprof.analysis.comparison import changes_table, comparison_table
from onnxprof.analysis.scaling import scaling_table
from onnxprof.analysis.tables import Tables
from onnxprof.errors import InputError
from onnxprof.opbench.table import operator_table
from onnxprof.report import data, exports, page, terminal
from onnxprof.report.folder import Folder, folder_with
from onnxprof.report.kinds import summarise
from onnxprof.report.plots import ComparisonPlots, OperatorPlots, Plots, TuningPlots
from onnxprof.report.summary import Summary
from onnxprof.results.recording import Recording
from onnxprof.results.settings import FilePath, pick
from onnxprof.sources.zoo import sha256

EXPORTS = ("perfetto", "netron")


class Profile:
    """A measured result. It displays itself, and its tables are described in docs/format.md."""

    _plots: type[Plots] = Plots

    def __init__(
        self, recording: Recording, scratch: Any = None, files: Iterable[Path] = ()
    ) -> None:
        self._recording = recording
        self._tables = Tables(recording)
        # Files that go into the folder as they are, and the temporary folder that holds them.
        self._files, self._scratch = list(files), scratch

    @cached_property
    def _summary(self) -> Summary:
        return summarise(self._tables)

    @property
    def cases(self) -> pd.DataFrame:
        """Latency, throughput and memory, with a row for each case."""
        return self._tables.cases.copy()

    @property
    def kernels(self) -> pd.DataFrame:
        """Each kernel's time, layers and cost, in the order that they ran."""
        return self._tables.kernels.copy()

    @property
    def op_types(self) -> pd.DataFrame:
        """Time per operator type."""
        return self._tables.op_types.copy()

    @property
    def modules(self) -> pd.DataFrame:
        """Time per module, at every depth."""
        return self._tables.modules.copy()

    @property
    def patterns(self) -> pd.DataFrame:
        """Time per combination of fused layer types."""
        return self._tables.patterns.copy()

    @property
    def scaling(self) -> pd.DataFrame:
        """The fixed cost and the cost per unit of the model, each type and each kernel."""
        return scaling_table(self._tables)

    @property
    def findings(self) -> list[str]:
        """What the measurements say, the weightiest first."""
        return self._summary.headlines + self._summary.finding_texts()

    @property
    def plot(self) -> Any:
        """Charts, as matplotlib figures."""
        return self._plots(self._tables)

    def save(self, folder: FilePath, export: str | Iterable[str] = ()) -> Path:
        """Write the result folder, and return the report's path. `export`: perfetto, netron."""
        formats = pick("export", export, EXPORTS)
        return write_views(self, folder_with(self._recording, folder, ""), formats)

    def __repr__(self) -> str:
        return terminal.plain_text(self._summary)

    def _repr_html_(self) -> str:
        return page.notebook_html(self._summary)


class Comparison(Profile):
    _plots = ComparisonPlots

    @property
    def comparison(self) -> pd.DataFrame:
        """B's time over A's, with its interval and a verdict."""
        return comparison_table(self._tables)

    @property
    def changes(self) -> pd.DataFrame:
        """The change in each operator family and each layer."""
        return changes_table(self._tables)


class Tuning(Profile):
    _plots = TuningPlots

    @property
    def best(self) -> dict[str, Any] | None:
        """The winner's row of `cases`, with its code under "python". None if there is no winner."""
        return data.best_row(self._tables, self._summary)


class OperatorBenchmark(Profile):
    _plots = OperatorPlots

    @property
    def ops(self) -> pd.DataFrame:
        """Each operator's time, rates and error."""
        return operator_table(self._tables)


def wrap(recording: Recording, scratch: Any = None, files: Iterable[Path] = ()) -> Profile:
    kinds = {"profile": Profile, "compare": Comparison, "tune": Tuning, "ops": OperatorBenchmark}
    return kinds[recording.kind](recording, scratch, files)


def write_views(
    result: Profile, folder: Folder, formats: Iterable[str], model: Path | None = None
) -> Path:
    """Everything but `profile.json`. Returns the report's path."""
    tables, summary = result._tables, result._summary
    for name, frame in data.frames(tables).items():
        folder.write(f"{name}.csv", data.csv_text(frame))
    if best := data.best_row(tables, summary):
        folder.write("best.json", json.dumps(best, indent=2))
    for file in result._files:
        folder.write(file.name, file)
    report = folder.write("report.html", page.report_html(tables, summary))
    if "perfetto" in formats:
        folder.write("perfetto.json", exports.perfetto_trace(tables))
    if "netron" in formats:
        _annotate(result, folder, model)
    return report


def _annotate(result: Profile, folder: Folder, model: Path | None) -> None:
    """The given model, or else the first."""
    sources = result._recording.sources
    path = model or Path(sources[0].file)
    hashes = ("", sha256(path)) if path.is_file() else ()
    if (source := next((each for each in sources if each.sha256 in hashes), None)) is None:
        raise InputError(
            f"Annotating needs the ONNX file that was measured, and {path} is not it. "
            "Name it with onnxprof report FOLDER --export netron --model FILE."
        )
    with tempfile.TemporaryDirectory() as scratch:
        for file in exports.write_annotated(result._tables, path, source.name, Path(scratch)):
            folder.write(file.name, file)
