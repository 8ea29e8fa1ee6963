"""Performs a piece of work, saving as it goes and keeping what an interrupt leaves."""

import shutil
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from onnxprof.api.work import Work
from onnxprof.measure.turns import Bench, Progress
from onnxprof.report.folder import Folder
from onnxprof.report.result import Profile, wrap
from onnxprof.results.storage import PROFILE_FILE, encode

# Saving is put off for this many times as long as it took, so that it never dominates a run.
SAVE_PAUSE = 20


def run(
    work: Work, folder: Folder | None, progress: Progress, notice: Callable[[str], None]
) -> Profile:
    """An interrupt is raised again only if nothing was measured. Otherwise the result is marked."""
    recording = work.recording
    due = 0.0

    def save(now: bool = False) -> None:
        nonlocal due
        started = time.monotonic()
        if folder and recording.measurements and (now or started >= due):
            folder.write(PROFILE_FILE, encode(recording))
            due = time.monotonic() + SAVE_PAUSE * (time.monotonic() - started)

    scratch = tempfile.TemporaryDirectory(prefix="onnxprof-")
    try:
        # Until the end, a saved copy is what a run that is killed leaves behind.
        recording.interrupted = True
        work.perform(Bench(Path(scratch.name), progress, notice, save))
        recording.interrupted = False
    except BaseException as error:
        if not isinstance(error, KeyboardInterrupt) or not any(
            m.turns for m in recording.measurements
        ):
            scratch.cleanup()
            raise
    # The result can outlive the run: it keeps only what it may be asked to save.
    needed = [*work.files, *(Path(source.file) for source in recording.sources)]
    for path in Path(scratch.name).iterdir():
        if not any(file.is_relative_to(path) for file in needed):
            shutil.rmtree(path) if path.is_dir() else path.unlink()
    save(now=True)
    if folder and folder.continued:
        folder.set_exports_aside()
    return wrap(recording, scratch, work.files)
