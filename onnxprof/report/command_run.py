"""Manages a running command's output folder, and saves partial results if it is interrupted."""

import os
import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from onnxprof.inputs.sources.file_names import name_of
from onnxprof.report.folder import Folder, folder_for
from onnxprof.report.live import BusyWatch, live_table
from onnxprof.report.summary import Table
from onnxprof.results.recording import ProgramTuneRecording, Recording, TuneRecording
from onnxprof.results.settings import FilePath
from onnxprof.results.storage import PROFILE_FILE, encode
from onnxprof.runtime.context import Context, Progress

# Saving is put off for this many times as long as it took, so that it never dominates a run.
SAVE_PAUSE = 20
SCRATCH = "onnxprof-"


@dataclass
class Run:
    """The state of one running command: its output folder, files to save and progress callbacks."""

    out: FilePath | None = None
    progress: Progress = lambda text, fraction: None
    notice: Callable[[str], None] = lambda text: None
    # Puts a question to the user, and gives their yes or no. Without a terminal it is always no.
    ask: Callable[[str], bool] = lambda question: False
    # Shows the latencies so far. It is called after each round that has any.
    show: Callable[[Table], None] | None = None
    # What the user typed. A typed command is saved even without `out`, in a new folder.
    typed: str = ""
    folder: Folder | None = None
    # Files to save beside the recording. They stay in `scratch` for as long as that is held.
    files: list[Path] = field(default_factory=list)
    scratch: tempfile.TemporaryDirectory[str] | None = None
    # When the command began, from which a budget counts.
    started_s: float = field(default_factory=time.perf_counter)
    metric: Callable[[Any, Any, Any], Any] | None = None
    # What is being saved. A command may replace it with one of another kind.
    recording: Recording = field(default_factory=Recording)
    # False where the measuring happens on other machines, whose load cannot be seen from here.
    is_local: bool = True
    _due: float = 0.0

    @contextmanager
    def saving(
        self, recording: Recording, name: str, models: Sequence[Any], resume: Path | None = None
    ) -> Iterator[Context]:
        """Yield the `Context` for a command's measurements, and save the recording afterwards.

        If anything was measured, Ctrl-C does not raise, and the recording is marked as interrupted.
        """
        self.recording = recording
        recording.command = recording.command or self.typed
        recording.commit = recording.commit or _commit()
        if self.typed or self.out is not None or resume is not None:
            used = [*models, recording.settings.inputs]
            self.folder = folder_for(name, self.out, used, resume)
        self.scratch = tempfile.TemporaryDirectory(prefix=SCRATCH, ignore_cleanup_errors=True)
        scratch = Path(self.scratch.name)
        watch = BusyWatch(self.notice) if self.is_local else None

        def progress(text: str, fraction: float | None) -> None:
            self.progress(text, fraction)
            if watch:
                watch.check(self.recording)

        try:
            # A copy that is saved before the end is all that a killed run leaves behind.
            recording.interrupted = True
            # Outputs can hold NaN and inf, which the results report without numpy's warnings.
            with np.errstate(all="ignore"):
                yield Context(scratch, progress, self.notice, self.save, metric=self.metric)
            self.recording.interrupted = False
        except BaseException as error:
            if not (self.recording.has_results and isinstance(error, KeyboardInterrupt)):
                self.scratch.cleanup()
                if self.folder:
                    self.folder.release()
                raise
        self._write()
        sources = (Path(source.file) for source in self.recording.sources)
        _remove_all_but(scratch, [*self.files, *sources])
        if self.folder and self.folder.continued:
            self.folder.set_outdated_aside()

    def save(self, now: bool = False) -> None:
        """Show the latencies so far, and save the recording unless that was done just now."""
        # A search's cases are its candidates, most of which are thrown away.
        is_search = isinstance(self.recording, TuneRecording | ProgramTuneRecording)
        if self.show and not is_search and (table := live_table(self.recording)).rows:
            self.show(table)
        if (started := time.monotonic()) >= self._due or now:
            self._write()
            self._due = time.monotonic() + SAVE_PAUSE * (time.monotonic() - started)

    def _write(self) -> None:
        if self.folder and self.recording.measurements:
            self.folder.write(PROFILE_FILE, encode(self.recording))


def _commit() -> str:
    """Return the git commit that is checked out in the working folder, or an empty string."""
    if not shutil.which("git"):
        return ""
    command = ["git", "rev-parse", "--short=12", "--verify", "--quiet", "HEAD"]
    return subprocess.run(command, capture_output=True, text=True, check=False).stdout.strip()


def is_scratch(file: Path) -> bool:
    """Return whether a file is in a run's temporary folder, and so will be deleted with it."""
    temporary = Path(tempfile.gettempdir())
    return any(up.parent == temporary and up.name.startswith(SCRATCH) for up in file.parents)


def stem(model: Any) -> str:
    """Return the model's name, for naming a new result folder."""
    return name_of(Path(model)) if isinstance(model, str | os.PathLike) else "model"


def _remove_all_but(scratch: Path, needed: list[Path]) -> None:
    """Empty the folder `scratch`, except for the entries that are or hold a `needed` file."""
    for path in scratch.iterdir():
        if not any(file.is_relative_to(path) for file in needed):
            # Windows refuses to remove a file that something still has open.
            with suppress(OSError):
                shutil.rmtree(path) if path.is_dir() else path.unlink()
