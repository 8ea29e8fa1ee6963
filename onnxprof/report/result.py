"""The result object that the Python API returns, with its tables, charts and `save`."""

import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import pandas as pd

from onnxprof.errors import InputError
from onnxprof.profiler.scaling import scaling_table
from onnxprof.profiler.tables import Tables
from onnxprof.report import page, terminal
from onnxprof.report.command_run import SCRATCH
from onnxprof.report.folder import EXPORTS, folder_with
from onnxprof.report.plots import CaseKey, Plots, case_index
from onnxprof.report.result_files import write_views
from onnxprof.report.summary import Summary
from onnxprof.report.view import kind_module, view_of
from onnxprof.results.recording import Recording
from onnxprof.results.settings import FilePath, pick
from onnxprof.results.storage import PROFILE_FILE, encode, read_recording


class Profile:
    """A measured result, which prints as a summary. docs/reference/columns.md has its tables."""

    _plots: type[Plots] = Plots

    def __init__(
        self, recording: Recording, scratch: Any = None, files: Iterable[Path] = ()
    ) -> None:
        """Wrap a recording, and the `files` to save with it.

        `scratch` is their temporary folder. It is held here so that it is not deleted too soon.
        """
        self._view, self._scratch = view_of(recording, files), scratch
        self._recording = recording
        self._tables: Tables[Any] = self._view.tables

    @property
    def _summary(self) -> Summary:
        return self._view.summary

    @property
    def cases(self) -> pd.DataFrame:
        """A table of latency, throughput and memory, with a row for each case."""
        return self._tables.cases.copy()

    @property
    def kernels(self) -> pd.DataFrame:
        """A table of each kernel's time, layers and cost, in execution order."""
        return self._tables.kernels.copy()

    @property
    def op_types(self) -> pd.DataFrame:
        """A table of the time per operator type."""
        return self._tables.op_types.copy()

    @property
    def kinds(self) -> pd.DataFrame:
        """A table of the time per kind of kernel, such as depthwise convolution."""
        return self._tables.kinds.copy()

    @property
    def shapes(self) -> pd.DataFrame:
        """A table of the time per unique operator and shape."""
        return self._tables.shapes.copy()

    @property
    def lines(self) -> pd.DataFrame:
        """A table of the time per source line. It is empty unless the export recorded lines."""
        return self._tables.lines.copy()

    @property
    def modules(self) -> pd.DataFrame:
        """A table of the time per module, at every depth."""
        return self._tables.modules.copy()

    @property
    def patterns(self) -> pd.DataFrame:
        """A table of kernel time, grouped by the operator types fused, such as Conv and Relu."""
        return self._tables.patterns.copy()

    @property
    def samples(self) -> pd.DataFrame:
        """A table of the latency of each input sample. It is empty if there was only one."""
        return self._tables.samples.copy()

    @property
    def steps(self) -> pd.DataFrame:
        """A table of the generated tokens, with each one's time and context length."""
        return self._tables.steps.copy()

    @property
    def tensors(self) -> pd.DataFrame:
        """A table of the tensors that are alive when each case's activation memory peaks."""
        return self._tables.tensors.copy()

    @property
    def scaling(self) -> pd.DataFrame:
        """A table of times fitted as a fixed cost plus a cost per unit of the swept size."""
        return scaling_table(self._tables)

    @property
    def findings(self) -> list[str]:
        """The conclusions from the measurements as sentences, the most important first."""
        return self._summary.conclusions()

    @property
    def plot(self) -> Any:
        """An object whose methods draw this result's charts as matplotlib figures."""
        return self._plots(self._tables)

    def graph(self, case: CaseKey = None) -> page.GraphView:
        """Return the interactive graph of a case, colored by time, for a notebook to display."""
        index = self._view.first_case() if case is None else case_index(self._tables, case)
        if index not in self._tables.kernels_of:
            raise InputError("That case has no kernels to draw. See .cases for why.")
        return page.graph_view(self._view, index)

    def save(self, folder: FilePath, export: str | Iterable[str] = ()) -> Path:
        """Save the result in `folder`, and return the path of its HTML report.

        `export` may be "perfetto", "netron" or "model-explorer", to also write files for those.
        """
        formats = pick("export", export, EXPORTS)
        return write_views(self._view, folder_with(self._recording, folder, ""), formats)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the result with its files' contents, since the temporary files may be deleted."""
        files = {
            path.relative_to(top.parent).parts: path.read_bytes()
            for top in self._view.files
            for path in [top, *top.rglob("*")]
            if path.is_file()
        }
        return _unpickled, (encode(self._recording), files)

    def __repr__(self) -> str:
        return terminal.plain_text(self._summary)

    def _repr_html_(self) -> str:
        return page.notebook_html(self._summary)


def wrap(recording: Recording, scratch: Any = None, files: Iterable[Path] = ()) -> Profile:
    """Return the result object of the right class for a recording."""
    result: Profile = kind_module(recording.kind).RESULT(recording, scratch, files)
    return result


def _unpickled(encoded: bytes, files: dict[tuple[str, ...], bytes]) -> Profile:
    folder = Path((scratch := tempfile.TemporaryDirectory(prefix=SCRATCH)).name)
    for parts, content in {**files, (PROFILE_FILE,): encoded}.items():
        (path := folder.joinpath(*parts)).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    return wrap(read_recording(folder), scratch, [folder / top for top in {p[0] for p in files}])
