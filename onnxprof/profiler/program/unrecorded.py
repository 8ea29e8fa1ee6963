"""Notices the processes of a program whose calls the recorder cannot count."""

import contextlib
import threading
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import psutil

from onnxprof.profiler.program.process import in_a_thread, process_tree
from onnxprof.runtime.recorder.startup import OTHER_USER, leave_mark

OTHER_PATH, OUTLIVED = "other-path", "outlived"
_CAUSES = {
    OTHER_USER: "A process changed to another user, who may not write the recorder's files, so its "
    "later calls may be missing. Record the program without dropping privileges.",
    OTHER_PATH: "A Python was started with another PYTHONPATH, which hid the recorder, so any "
    "calls of its own are missing. Have the program add to PYTHONPATH, not replace it.",
    OUTLIVED: "A process was still running when the command ended, as after a daemon's fork, so "
    "its later calls are missing. Keep the program in the foreground.",
}
# The processes are polled this often, unless that takes over this share of the time.
POLL_S, POLL_SHARE = 0.05, 0.01
# A pause may be this share of the time since a new process appeared, up to the longest.
PAUSE_SHARE, LONGEST_S = 0.05, 1.0
# Helpers, such as those of multiprocessing, end within this time of their program.
LINGER_S = 0.5


def unrecorded_notes(folder: Path) -> list[str]:
    return [text for mark, text in _CAUSES.items() if (folder / mark).exists()]


@contextlib.contextmanager
def watching_processes(folder: Path, pid: int) -> Iterator[None]:
    """Poll a program's processes, and note in the folder if any escapes the recorder."""
    seen = Counter[tuple[int, str]]()

    def poll(ended: threading.Event) -> None:
        pause_s, since = POLL_S, time.monotonic()
        while not ended.wait(pause_s):
            started, known = time.thread_time(), len(seen)
            for process in process_tree(pid):
                seen[process.pid, mark := _why_hidden(process, folder)] += 1
                # A process that is just being replaced by another has no environment.
                if mark and seen[process.pid, mark] == 2:
                    leave_mark(str(folder), mark)
            # A new process is looked at again soon.
            since = time.monotonic() if len(seen) > known else since
            backoff_s = min(PAUSE_SHARE * (time.monotonic() - since), LONGEST_S)
            pause_s = max(POLL_S, backoff_s, (time.thread_time() - started) / POLL_SHARE)

    with in_a_thread(poll):
        yield
    if left := [process for process in psutil.process_iter() if _is_recorded(process, folder)]:
        psutil.wait_procs(left, LINGER_S)
        if any(_is_recorded(process, folder) for process in left):
            leave_mark(str(folder), OUTLIVED)


def _is_recorded(process: psutil.Process, folder: Path) -> bool:
    with contextlib.suppress(psutil.Error, OSError):
        return str(folder) in process.environ().get("PYTHONPATH", "")
    return False


def _why_hidden(process: psutil.Process, folder: Path) -> str:
    """Return why a process's ONNX Runtime calls go unrecorded, as a key of `_CAUSES`, or ""."""
    with contextlib.suppress(psutil.Error, OSError):
        if process.username() != psutil.Process().username():
            return OTHER_USER
        is_python = "python" in Path(process.exe()).name.lower()
        # A server that renames its processes writes over their environment.
        has_log = any(folder.glob(f"{process.pid}-*.events"))
        if is_python and not has_log and not _is_recorded(process, folder):
            return OTHER_PATH
    return ""
