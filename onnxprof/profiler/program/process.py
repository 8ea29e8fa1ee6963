"""Runs a user's command as a shell would have: in this process group, and with its signals."""

import contextlib
import os
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import oslex
import psutil

from onnxprof.errors import InputError
from onnxprof.system import resolve_executable

_FORWARDED = "INT QUIT TERM HUP USR1 USR2".split()
# The numbers of those that this system has, and of the ones among them that ask a program to stop.
_SIGNALS = [number for number in signal.Signals if number.name.removeprefix("SIG") in _FORWARDED]
_STOPPING = [number for number in _SIGNALS if not number.name.startswith("SIGUSR")]
# A signal that was sent to the whole process group ends the sentinel within this time.
SENTINEL_S = 0.1


@dataclass
class Ending:
    """How long a command ran, and how it ended."""

    seconds: float = 0.0
    # Below 0, the signal that killed it.
    status: int = 0
    # Whether the user ended it, which is no failure.
    stopped: bool = False
    timed_out: bool = False


@contextlib.contextmanager
def handling(numbers: Sequence[signal.Signals], handler: Callable[..., None]) -> Iterator[None]:
    """Handle these signals during the block, if this is the main thread."""
    with contextlib.ExitStack() as earlier:
        for number in numbers if threading.current_thread() is threading.main_thread() else ():
            # Under nohup, SIGHUP is ignored and must stay so.
            if number.name != "SIGHUP" or signal.getsignal(number) != signal.SIG_IGN:
                earlier.callback(signal.signal, number, signal.signal(number, handler))
        yield


@contextlib.contextmanager
def interrupts_deferred() -> Iterator[Callable[[], bool]]:
    """Delay any interrupt until the block ends. Yield a function that says if one has come."""
    received: list[int] = []
    with handling(_STOPPING, lambda number, _: received.append(number)):
        yield lambda: bool(received)
    if received:
        raise KeyboardInterrupt


@contextlib.contextmanager
def in_a_thread(work: Callable[[threading.Event], None]) -> Iterator[None]:
    """Run `work(event)` in a thread during a `with` block. At the end, set the event and join."""
    ended = threading.Event()
    (thread := threading.Thread(target=work, args=[ended], daemon=True)).start()
    try:
        yield
    finally:
        ended.set()
        thread.join()


def process_tree(pid: int) -> list[psutil.Process]:
    """Return a process and all its descendants, or nothing if it has ended."""
    with contextlib.suppress(psutil.Error):
        parent = psutil.Process(pid)
        return [parent, *parent.children(recursive=True)]
    return []


class _Sentinel:
    """An idle process that shows whether a signal went to our whole process group, or only to us.

    A signal that went to the whole group has already reached the user's program.
    """

    def __init__(self) -> None:
        script = f"trap exit {' '.join(_FORWARDED)}; read line"
        self._process = subprocess.Popen(["/bin/sh", "-c", script], stdin=subprocess.PIPE)

    def was_reached(self) -> bool:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(SENTINEL_S)
        return self._process.returncode is not None

    def close(self) -> None:
        self._process.kill()
        self._process.communicate()


@contextlib.contextmanager
def _forwarding_signals_to(process: "subprocess.Popen[bytes]", ending: Ending) -> Iterator[None]:
    """Forward the signals that onnxprof gets to the child `process`, unless it got them as well."""
    sentinels: list[_Sentinel] = []

    def forward(number: int, _: object) -> None:
        ending.stopped |= number in _STOPPING
        # A Windows console sends Ctrl-C to the program itself.
        had_it = os.name != "posix" and number == signal.SIGINT
        with contextlib.suppress(ProcessLookupError):
            if sentinels and sentinels[-1].was_reached():
                sentinels.append(_Sentinel())
                had_it = os.getpgid(process.pid) == os.getpgrp()
            if not had_it:
                process.send_signal(number)

    with handling(_SIGNALS, forward):
        sentinels += [_Sentinel()] if os.name == "posix" else []
        try:
            yield
        finally:
            for sentinel in sentinels:
                sentinel.close()


def _kill(pid: int, ending: Ending) -> None:
    ending.timed_out = True
    for process in process_tree(pid):
        with contextlib.suppress(psutil.Error):
            process.kill()


def run_command(
    command: Sequence[str] | str,
    site: str,
    timeout_s: float | None = None,
    monitor: Callable[[int], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext,
    **streams: Any,
) -> Ending:
    """Run a command, in a shell if it is a string, with the folder `site` on its PYTHONPATH.

    The command is awaited inside `with monitor(pid)`.
    """
    ending, env = Ending(), os.environ | ({"PYTHONPATH": with_site(site)} if site else {})
    started, shell = time.perf_counter(), isinstance(command, str)
    try:
        words = command if isinstance(command, str) else resolve_executable(command)
        process = subprocess.Popen(words, shell=shell, env=env, close_fds=False, **streams)
    except OSError as error:
        raise InputError(
            f"Cannot start {oslex.quote(command[0])}: {error.strerror}. Give the whole command "
            "after --, as in -- python app.py."
        ) from error
    timer = threading.Timer(timeout_s or threading.TIMEOUT_MAX, _kill, [process.pid, ending])
    with _forwarding_signals_to(process, ending), monitor(process.pid):
        timer.start()
        try:
            ending.status = process.wait()
            ending.seconds = time.perf_counter() - started
        finally:
            timer.cancel()
    return ending


def with_site(folder: str) -> str:
    """Return this process's PYTHONPATH with the folder in front."""
    return os.pathsep.join(filter(None, [folder, os.environ.get("PYTHONPATH")]))
