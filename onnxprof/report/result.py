"""What the library returns: a result's tables, charts and files."""

import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import pandas as pd

from onnxprof.profiler.scaling import scaling_table
from onnxprof.profiler.tables import Tables
from onnxprof.report import page, terminal
from onnxprof.report.folder import EXPORTS, folder_with
from onnxprof.report.plots import Plots
from onnxprof.report.result_files import write_views
from onnxprof.report.summary import Summary
from onnxprof.report.view import kind_module, view_of
from onnxprof.results.recording import Recording
from onnxprof.results.settings import FilePath, pick
from onnxprof.results.storage import PROFILE_FILE, encode, read_recording


class Profile:
    """A measured result. It displays itself, and its tables are described in docs/format.md."""

    _plots: type[Plots] = Plots

    def __init__(
        self, recording: Recording, scratch: Any = None, files: Iterable[Path] = ()
    ) -> None:
        """`scratch` is the temporary folder that holds `files`. It lives as long as the result."""
        self._view, self._scratch = view_of(recording, files), scratch
        self._recording = recording
        self._tables: Tables[Any] = self._view.tables

    @property
    def _summary(self) -> Summary:
        return self._view.summary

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
    def samples(self) -> pd.DataFrame:
        """The latency of each of your samples, where they made more than one call."""
        return self._tables.samples.copy()

    @property
    def steps(self) -> pd.DataFrame:
        """Each generated token, with its time and the length of its context."""
        return self._tables.steps.copy()

    @property
    def tensors(self) -> pd.DataFrame:
        """The tensors that are alive where each case's activations peak."""
        return self._tables.tensors.copy()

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
        return write_views(self._view, folder_with(self._recording, folder, ""), formats)

    def __reduce__(self) -> tuple[Any, ...]:
        """The temporary files do not outlive this process, so a pickle holds their contents."""
        files = {
            each.relative_to(top.parent).parts: each.read_bytes()
            for top in self._view.files
            for each in [top, *top.rglob("*")]
            if each.is_file()
        }
        return _unpickled, (encode(self._recording), files)

    def __repr__(self) -> str:
        return terminal.plain_text(self._summary)

    def _repr_html_(self) -> str:
        return page.notebook_html(self._summary)


def wrap(recording: Recording, scratch: Any = None, files: Iterable[Path] = ()) -> Profile:
    result: Profile = kind_module(recording.kind).RESULT(recording, scratch, files)
    return result


def _unpickled(encoded: bytes, files: dict[tuple[str, ...], bytes]) -> Profile:
    folder = Path((scratch := tempfile.TemporaryDirectory(prefix="onnxprof-")).name)
    for parts, content in {**files, (PROFILE_FILE,): encoded}.items():
        (path := folder.joinpath(*parts)).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    return wrap(read_recording(folder), scratch, [folder / top for top in {p[0] for p in files}])
