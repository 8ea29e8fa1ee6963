"""What onnxprof's own process does differently on each operating system."""

import contextlib
import ctypes
import functools
import os
import platform
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from typing import Any

import psutil

# An idle thread pool spins for about 80 ms. Where a process cannot be paused, wait that out.
SPIN_S = 0.1
# Arm's extensions as Linux spells them, with their names on macOS and their numbers on Windows.
_ARM_FEATURES = {
    "asimddp": ("DotProd", 43),
    "i8mm": ("I8MM", 66),
    "asimdhp": ("FP16", 67),
    "bf16": ("BF16", 68),
}
_PROCESSOR_KEY = r"HARDWARE\DESCRIPTION\System\CentralProcessor\0"
# A Windows job's limits: their class, size and flags' offset, and the flag that ends processes.
_LIMITS_CLASS, _LIMITS_BYTES, _FLAGS_AT, _KILL_ON_CLOSE = 9, 144, 16, 0x2000
_MAY_ASSIGN = 0x0101


def sysctl(name: str) -> str:
    """Return a macOS sysctl value, or "" on another system or for an unknown name."""
    if platform.system() != "Darwin":
        return ""
    command = ["/usr/sbin/sysctl", "-n", name]
    return subprocess.run(command, capture_output=True, text=True, check=False).stdout.strip()


def processor_name() -> str:
    """Return the processor's name, on a system that has no /proc."""
    if sys.platform == "win32":
        import winreg

        root = winreg.HKEY_LOCAL_MACHINE
        with contextlib.suppress(OSError), winreg.OpenKey(root, _PROCESSOR_KEY) as key:
            return str(winreg.QueryValueEx(key, "ProcessorNameString")[0]).strip()
    return sysctl("machdep.cpu.brand_string") or platform.processor() or platform.machine()


def arm_features() -> list[str]:
    """Return the processor's Arm extensions as Linux spells them, on a system without /proc."""
    if sys.platform == "win32":
        is_present = ctypes.CDLL("kernel32").IsProcessorFeaturePresent
        return [flag for flag, (_, number) in _ARM_FEATURES.items() if is_present(number)]
    keys = {flag: f"hw.optional.arm.FEAT_{name}" for flag, (name, _) in _ARM_FEATURES.items()}
    return [flag for flag, key in keys.items() if sysctl(key) == "1"]


def resolve_executable(command: Sequence[str]) -> list[str]:
    """On Windows, replace a command's first word with its full path, as found on the PATH.

    Windows would otherwise search the folder of the running Python first.
    """
    found = shutil.which(command[0]) if sys.platform == "win32" else None
    return [found or command[0], *command[1:]]


@functools.cache
def _job() -> Any:
    """Create a Windows job object, which kills its processes when this process exits."""
    kernel = ctypes.CDLL("kernel32")
    kernel.CreateJobObjectW.restype = ctypes.c_void_p
    job = ctypes.c_void_p(kernel.CreateJobObjectW(None, None))
    limits = ctypes.create_string_buffer(_LIMITS_BYTES)
    ctypes.c_uint32.from_buffer(limits, _FLAGS_AT).value = _KILL_ON_CLOSE
    is_set = kernel.SetInformationJobObject(job, _LIMITS_CLASS, limits, _LIMITS_BYTES)
    return job if is_set else None


def _ends_with_this_process(pid: int) -> bool:
    kernel = ctypes.CDLL("kernel32")
    kernel.OpenProcess.restype = ctypes.c_void_p
    handle = ctypes.c_void_p(kernel.OpenProcess(_MAY_ASSIGN, False, pid))
    try:
        return bool(_job() and kernel.AssignProcessToJobObject(_job(), handle))
    finally:
        kernel.CloseHandle(handle)


class Pausable:
    """A child process, in its own process group, that can be paused, resumed and killed."""

    def __init__(self, child: "subprocess.Popen[bytes]") -> None:
        self._child, self._is_known, self._paused = child, False, False
        self._inner: psutil.Process | None = None

    def set_worker_pid(self, pid: int) -> None:
        """Record the worker's real pid, since on Windows a venv's python.exe is only a launcher."""
        if sys.platform == "win32" and not self._is_known:
            self._is_known = True
            with contextlib.suppress(psutil.Error):
                self._inner = psutil.Process(pid) if _ends_with_this_process(pid) else None

    def _signal(self, name: str) -> None:
        if os.name == "posix" and self._child.returncode is None:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._child.pid, getattr(signal, name))

    def pause(self) -> None:
        self._signal("SIGSTOP")
        if self._inner and not self._paused:
            with contextlib.suppress(psutil.Error):
                self._inner.suspend()
                self._paused = True
        elif os.name != "posix" and not self._paused:
            time.sleep(SPIN_S)

    def resume(self) -> None:
        self._signal("SIGCONT")
        if self._inner and self._paused:
            self._paused = False
            with contextlib.suppress(psutil.Error):
                self._inner.resume()

    def kill(self) -> None:
        self._signal("SIGKILL")
        if self._inner:
            # Until it has gone, its files cannot be removed.
            with contextlib.suppress(psutil.Error):
                self._inner.kill()
                self._inner.wait()
        self._child.kill()
        self._child.wait()
