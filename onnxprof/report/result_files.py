"""Writes a result's tables, report and exports into its folder."""

import json
import shutil
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from onnxprof.errors import InputError
from onnxprof.inputs.sources.zoo import sha256
from onnxprof.report import data, exports, page
from onnxprof.report.command_run import is_scratch
from onnxprof.report.folder import EXPORTS, Folder
from onnxprof.report.view import View
from onnxprof.text import some


def write_views(
    view: View, folder: Folder, formats: Iterable[str], model: Path | None = None
) -> Path:
    """Everything but `profile.json`, and then release the folder. Returns the report's path."""
    try:
        # These come first, since they alone cannot be drawn again from the recording.
        _save_files(view, folder)
        view.place_in(folder.path)
        return _write(view, folder, formats, model)
    finally:
        folder.release()


def _save_files(view: View, folder: Folder) -> None:
    """If the folder has no room, those that are only temporary are moved to one that lasts."""
    try:
        for file in view.files:
            folder.write(file.name, file)
    except OSError as error:
        if not all(map(is_scratch, view.files)):
            raise
        kept = Path(tempfile.mkdtemp(prefix="kept-by-onnxprof-"))
        view.files = [Path(shutil.move(file, kept / file.name)) for file in view.files]
        with suppress(OSError):
            for name, text in view.texts().items():
                (kept / name).write_text(text, encoding="utf-8")
        names = some((each.name for each in sorted(kept.iterdir())), 4)
        raise OSError(
            error.errno, f"{error.strerror}. Instead, {kept} holds {names}", error.filename
        ) from error


def _write(view: View, folder: Folder, formats: Iterable[str], model: Path | None) -> Path:
    for name, frame in view.frames.items():
        folder.write(f"{name}.csv", data.csv_text(frame(view.tables)))
    for name, document in view.documents().items():
        if document is not None:
            folder.write(f"{name}.json", json.dumps(document, indent=2))
    for name, text in view.texts().items():
        folder.write(name, text)
    report = folder.write("report.html", page.report_html(view))
    if "perfetto" in formats:
        folder.write(EXPORTS["perfetto"], exports.perfetto_trace(view.tables))
    if "netron" in formats:
        _annotate(view, folder, model)
    return report


def _annotate(view: View, folder: Folder, model: Path | None) -> None:
    """Annotate the given model, or else the first one that was measured."""
    sources = view.recording.sources
    path = model or Path(sources[0].file).expanduser()
    hashes = ("", sha256(path)) if path.is_file() else ()
    if (source := next((each for each in sources if each.sha256 in hashes), None)) is None:
        raise InputError(
            f"Annotating needs the ONNX file that was measured, and {path} is not it. "
            "Name it with onnxprof report FOLDER --export netron --model FILE."
        )
    with tempfile.TemporaryDirectory() as scratch:
        for file in exports.write_annotated(view.tables, path, source.name, Path(scratch)):
            folder.write(file.name, file)
