"""The folder that a result is saved in, where no file is ever lost or left half written."""

import functools
import itertools
import os
import re
import shutil
import tempfile
import weakref
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from datetime import datetime
from pathlib import Path

from filelock import FileLock, Timeout

from onnxprof.bench.metrics.playback import FILE_NAMES
from onnxprof.errors import InputError
from onnxprof.report.view import all_views, kind_module
from onnxprof.results.program import KEPT_FOLDER
from onnxprof.results.program_validation import MODELS_FOLDER
from onnxprof.results.recording import ProgramTuneRecording, Recording, TuneRecording
from onnxprof.results.settings import FilePath
from onnxprof.results.storage import PROFILE_FILE, encode, is_result_file, read_recording
from onnxprof.results.tune import EXACT_FOLDER

REPORTS = Path("reports")
LOCK = ".onnxprof.lock"
EXPORTS = {
    "perfetto": "perfetto.json",
    "netron": "annotated.onnx",
    "model-explorer": "model-explorer.json",
}
EXPORT_FILES = (*EXPORTS.values(), f"{EXPORTS['netron']}.data")


@functools.cache
def _result_names() -> list[str]:
    """Return the name of every file that a result of any kind can have."""
    tables = (f"{name}.csv" for view in all_views() for name in view.frames)
    return list(dict.fromkeys([PROFILE_FILE, "report.html", *tables, *_extra_names()]))


def _extra_names() -> list[str]:
    return [*(name for view in all_views() for name in view.file_names), *EXPORT_FILES]


class Folder:
    """The folder of one result. It is locked until `release`, and removed if it stays empty.

    An earlier result in the same folder is moved to a subfolder at the first write. With `update`,
    the folder's own result is being continued or redrawn, and its files are replaced in place.
    """

    def __init__(self, path: Path | None, name: str, update: bool = False) -> None:
        self._fresh = path is None
        stem = re.sub(r"[^\w.-]+", "-", name)[:60]
        self.path = path or REPORTS / f"{stem}-{datetime.now():%Y%m%d-%H%M%S}"
        self.continued = self._opened = update
        self._check()
        self._held = ExitStack()
        # Also unlocks the folder if a command fails before it calls this.
        self.release = weakref.finalize(self, self._held.close)
        if not self._fresh:
            self._lock()

    def _lock(self) -> None:
        """Create and lock the folder, so that two runs cannot overwrite each other's results."""
        for folder in reversed([p for p in (self.path, *self.path.parents) if not p.exists()]):
            folder.mkdir(exist_ok=True)
            self._held.callback(_quietly, folder.rmdir)
        try:
            self._held.enter_context(FileLock(self.path / LOCK, timeout=0))
        except Timeout:
            raise InputError(
                f"Another run is saving to {self.path}. Wait for it, or choose another --out."
            ) from None
        self._held.callback(_quietly, (self.path / LOCK).unlink)

    def _check(self) -> None:
        try:
            existing = next(p for p in (self.path, *self.path.absolute().parents) if p.exists())
            tempfile.TemporaryFile(dir=existing).close()
        except OSError as error:
            raise InputError(
                f"Cannot write to {self.path}: {error.strerror}. Choose another folder with --out."
            ) from error
        clashes = self.result_files()
        if clashes and not self._fresh and not self._holds_result():
            raise InputError(
                f"{self.path} already holds {clashes[0].name}, which is not part of an onnxprof "
                "result and would be overwritten. Choose another folder with --out."
            )

    def _holds_result(self) -> bool:
        return is_result_file(self.path / PROFILE_FILE)

    def result_files(self) -> list[Path]:
        return [self.path / name for name in _result_names() if (self.path / name).exists()]

    def _open(self) -> None:
        if self._fresh:
            self.path = _make_new(self.path)
            self._lock()
        else:
            self._set_aside(self.result_files())
        self._opened = True

    def _set_aside(self, files: list[Path]) -> None:
        if files:
            kept = _make_new(self.path / "earlier")
            for file in files:
                file.rename(kept / file.name)

    def set_outdated_aside(self) -> None:
        """Move the exports and tuned models that a resumed run has made stale to a subfolder."""
        names = set(_extra_names()) - {KEPT_FOLDER}
        self._set_aside([file for file in self.result_files() if file.name in names])

    def write(self, name: str, content: bytes | str | Path) -> Path:
        """Write text or bytes, or copy a file or a folder, into the folder."""
        if not self._opened:
            self._open()
        try:
            return self._write(name, content)
        except OSError as error:
            # A copy's error names its source, and a write's its temporary name.
            reason = error.strerror or str(error)
            raise OSError(error.errno, reason, str(self.path / name)) from error

    def _write(self, name: str, content: bytes | str | Path) -> Path:
        target = self.path / name
        if isinstance(content, Path) and content.is_dir():
            if content.resolve() == target.resolve():
                return content
            # shutil.copytree would go on after an error, and leave files half written.
            target.mkdir(exist_ok=True)
            for child in sorted(content.iterdir()):
                self._write(f"{name}/{child.name}", child)
            return target
        # A file only gets its name once it is complete.
        partial = target.with_name(f".{target.name}.{os.getpid()}.partial")
        try:
            if isinstance(content, Path):
                shutil.copyfile(content, partial)
            else:
                partial.write_bytes(content.encode() if isinstance(content, str) else content)
            return partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)


class PlainFolder(Folder):
    """A folder for other files than a result, like an extracted model. It moves nothing aside."""

    def __init__(self, path: Path | None, name: str, file_names: Iterable[str]) -> None:
        for file in (path / file_name for file_name in file_names) if path else ():
            if os.path.lexists(file):
                raise InputError(
                    f"{file} already exists, and is never overwritten. Choose another folder with "
                    "--out."
                )
        super().__init__(path, name)

    def result_files(self) -> list[Path]:
        return []


def _quietly(remove: Callable[[], None]) -> None:
    with suppress(OSError):
        remove()


def _make_new(wanted: Path) -> Path:
    """Create a new folder and return it. If the name is taken, append -2, -3 and so on."""
    path, numbers = wanted, itertools.count(2)
    while True:
        with suppress(FileExistsError):
            path.mkdir(parents=True)
            return path
        path = wanted.with_name(f"{wanted.name}-{next(numbers)}")


def folder_for(
    name: str, out: FilePath | None, models: Iterable[object], resume: FilePath | None = None
) -> Folder:
    """Return a command's output folder: `out`, or else the `resume` folder, or else a new one."""
    if resume is not None and (out is None or Path(out).resolve() == _folder_of(resume).resolve()):
        return Folder(_folder_of(resume), name, update=True)
    folder = Folder(None if out is None else Path(out), name)
    taken = [file.resolve() for file in folder.result_files() if file.suffix in (".onnx", "")]
    for model in (Path(given) for given in models if isinstance(given, str | os.PathLike)):
        if any(map(model.resolve().is_relative_to, taken)):
            folder.release()
            raise InputError(
                f"{model} is part of the result in {out}, which a new one would move aside. "
                "Choose another folder with --out."
            )
    return folder


def folder_with(recording: Recording, out: FilePath | None, name: str) -> Folder:
    """Save the recording in the folder `out`, unless it is already there. Return the folder."""
    with suppress(InputError, OSError):
        if out is not None and encode(read_recording(Path(out))) == encode(recording):
            return Folder(Path(out), name, update=True)
    folder = Folder(None if out is None else Path(out), name)
    folder.write(PROFILE_FILE, encode(recording))
    return folder


def saved_files(recording: Recording, path: FilePath) -> list[Path]:
    """Return the files beside a saved result that cannot be rebuilt from it, like best.onnx."""
    folder, own_names = _folder_of(path).absolute(), kind_module(recording.kind).VIEW.file_names
    playback = (folder / name for name in FILE_NAMES if name in own_names)
    files = [file for file in playback if file.is_file()]
    if isinstance(recording, ProgramTuneRecording) and (folder / MODELS_FOLDER).is_dir():
        files.append(folder / MODELS_FOLDER)
    if EXACT_FOLDER in own_names and (folder / EXACT_FOLDER).is_dir():
        files.append(folder / EXACT_FOLDER)
    changed = isinstance(recording, TuneRecording) and recording.result.changed_model
    return files + (sorted(folder.glob("best.onnx*")) if changed else [])


def _folder_of(result: FilePath) -> Path:
    return Path(result).parent if Path(result).is_file() else Path(result)
