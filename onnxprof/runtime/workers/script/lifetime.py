"""How a child process starts and ends: quickly, with its parent, and first if memory runs out."""

import contextlib
import ctypes
import importlib
import os
import signal
import sys
import threading
import time
from pathlib import Path

PR_SET_PDEATHSIG = 1
SYNCHRONIZE, FOR_EVER = 0x100000, 0xFFFFFFFF


def import_numpy_without_pool() -> None:
    """Import numpy with one BLAS thread, since a new pool spins on every core for 0.1 s."""
    if "OPENBLAS_NUM_THREADS" not in os.environ:
        os.environ["OPENBLAS_NUM_THREADS"] = "1"
        importlib.import_module("numpy")
        del os.environ["OPENBLAS_NUM_THREADS"]


def die_with_parent(parent: int) -> None:
    if sys.platform == "linux":
        # The kernel delivers this even to a process that is paused or stuck in native code.
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
        # When memory runs out, lose one case rather than the run.
        with contextlib.suppress(OSError):
            Path("/proc/self/oom_score_adj").write_text("1000")
        if not Path(f"/proc/{parent}").exists():
            os._exit(1)
    elif sys.platform == "win32":
        threading.Thread(target=_wait_on_windows, args=(parent,), daemon=True).start()
    else:
        threading.Thread(target=_watch, args=(os.getppid(),), daemon=True).start()


def _wait_on_windows(parent: int) -> None:
    """Exit when the parent does. Polling cannot work, as Windows keeps a dead parent's id."""
    kernel = ctypes.CDLL("kernel32")
    kernel.OpenProcess.restype = ctypes.c_void_p
    if handle := kernel.OpenProcess(SYNCHRONIZE, False, parent):
        kernel.WaitForSingleObject(ctypes.c_void_p(handle), ctypes.c_uint32(FOR_EVER))
    os._exit(1)


def _watch(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(1)
    os._exit(1)
