"""Writes a result's tables, report and exports into its folder."""

import json
import tempfile
from collections.abc import Iterable
from pathlib import Path

from onnxprof.errors import InputError
from onnxprof.report import data, exports, page
from onnxprof.report.folder import EXPORTS, Folder
from onnxprof.report.view import View
from onnxprof.sources.zoo import sha256


def write_views(
    view: View, folder: Folder, formats: Iterable[str], model: Path | None = None
) -> Path:
    """Everything but `profile.json`, and then release the folder. Returns the report's path."""
    try:
        return _write(view, folder, formats, model)
    finally:
        folder.release()


def _write(view: View, folder: Folder, formats: Iterable[str], model: Path | None) -> Path:
    for name, frame in view.frames.items():
        folder.write(f"{name}.csv", data.csv_text(frame(view.tables)))
    for name, document in view.documents().items():
        if document is not None:
            folder.write(f"{name}.json", json.dumps(document, indent=2))
    for name, text in view.texts().items():
        folder.write(name, text)
    for file in view.files:
        folder.write(file.name, file)
    report = folder.write("report.html", page.report_html(view))
    if "perfetto" in formats:
        folder.write(EXPORTS["perfetto"], exports.perfetto_trace(view.tables))
    if "netron" in formats:
        _annotate(view, folder, model)
    return report


def _annotate(view: View, folder: Folder, model: Path | None) -> None:
    """Annotate the given model, or else the first one that was measured."""
    sources = view.recording.sources
    path = model or Path(sources[0].file)
    hashes = ("", sha256(path)) if path.is_file() else ()
    if (source := next((each for each in sources if each.sha256 in hashes), None)) is None:
        raise InputError(
            f"Annotating needs the ONNX file that was measured, and {path} is not it. "
            "Name it with onnxprof report FOLDER --export netron --model FILE."
        )
    with tempfile.TemporaryDirectory() as scratch:
        for file in exports.write_annotated(view.tables, path, source.name, Path(scratch)):
            folder.write(file.name, file)
