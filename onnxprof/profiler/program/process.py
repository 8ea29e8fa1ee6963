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
from onnxprof.system import as_a_shell_finds

_PASSED_ON = "INT QUIT TERM HUP USR1 USR2".split()
_STOPPING = [getattr(signal, f"SIG{x}") for x in _PASSED_ON[:4] if hasattr(signal, f"SIG{x}")]
# A signal for the whole group has ended the witness by this time.
WITNESS_S = 0.1


@dataclass
class Ending:
    seconds: float = 0.0
    # Below 0, the signal that killed it.
    status: int = 0
    # Whether the user ended it, which is no failure.
    stopped: bool = False
    timed_out: bool = False


@contextlib.contextmanager
def handling(numbers: Sequence[int], handler: Callable[[int, Any], None]) -> Iterator[None]:
    """Only the main thread can have handlers. Under nohup, SIGHUP stays ignored."""
    with contextlib.ExitStack() as earlier:
        for number in numbers if threading.current_thread() is threading.main_thread() else ():
            is_nohup = (
                signal.Signals(number).name == "SIGHUP"
                and signal.getsignal(number) == signal.SIG_IGN
            )
            if not is_nohup:
                earlier.callback(signal.signal, number, signal.signal(number, handler))
        yield


@contextlib.contextmanager
def interrupts_put_off() -> Iterator[Callable[[], bool]]:
    """The block can ask whether one has come. It is raised once the block has ended."""
    received: list[int] = []
    with handling(_STOPPING, lambda number, _: received.append(number)):
        yield lambda: bool(received)
    if received:
        raise KeyboardInterrupt


@contextlib.contextmanager
def in_a_thread(work: Callable[[threading.Event], None]) -> Iterator[None]:
    """`work` runs beside the block, and must return soon after its event is set."""
    ended = threading.Event()
    (thread := threading.Thread(target=work, args=[ended], daemon=True)).start()
    try:
        yield
    finally:
        ended.set()
        thread.join()


def process_tree(pid: int) -> list[psutil.Process]:
    """The process and all its descendants. Empty if it has gone."""
    with contextlib.suppress(psutil.Error):
        parent = psutil.Process(pid)
        return [parent, *parent.children(recursive=True)]
    return []


class _Witness:
    """An idle process in this group. If a signal reached it too, the program has had it already."""

    def __init__(self) -> None:
        script = f"trap exit {' '.join(_PASSED_ON)}; read line"
        self._process = subprocess.Popen(["/bin/sh", "-c", script], stdin=subprocess.PIPE)

    def was_reached(self) -> bool:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(WITNESS_S)
        return self._process.returncode is not None

    def close(self) -> None:
        self._process.kill()
        self._process.communicate()


@contextlib.contextmanager
def _passing_signals_to(process: "subprocess.Popen[bytes]", ending: Ending) -> Iterator[None]:
    witnesses: list[_Witness] = []

    def pass_on(number: int, _: object) -> None:
        ending.stopped |= number in _STOPPING
        # A Windows console sends Ctrl-C to the program itself.
        had_it = os.name != "posix" and number == signal.SIGINT
        with contextlib.suppress(ProcessLookupError):
            if witnesses and witnesses[-1].was_reached():
                witnesses.append(_Witness())
                had_it = os.getpgid(process.pid) == os.getpgrp()
            if not had_it:
                process.send_signal(number)

    numbers = [getattr(signal, f"SIG{x}") for x in _PASSED_ON if hasattr(signal, f"SIG{x}")]
    with handling(numbers, pass_on):
        witnesses += [_Witness()] if os.name == "posix" else []
        try:
            yield
        finally:
            for each in witnesses:
                each.close()


def _kill(pid: int, ending: Ending) -> None:
    ending.timed_out = True
    for each in process_tree(pid):
        with contextlib.suppress(psutil.Error):
            each.kill()


def run_command(
    command: Sequence[str] | str,
    site: str,
    timeout_s: float | None = None,
    beside: Callable[[int], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext,
    **streams: Any,
) -> Ending:
    """Text is run by the shell. Each Python in it runs the `sitecustomize` in the folder `site`.

    `beside` gets the process's id, and lasts while it runs.
    """
    ending, env = Ending(), os.environ | ({"PYTHONPATH": with_site(site)} if site else {})
    started, shell = time.perf_counter(), isinstance(command, str)
    try:
        words = command if isinstance(command, str) else as_a_shell_finds(command)
        process = subprocess.Popen(words, shell=shell, env=env, close_fds=False, **streams)
    except OSError as error:
        raise InputError(
            f"Cannot start {oslex.quote(command[0])}: {error.strerror}. Give the whole command "
            "after --, as in -- python app.py."
        ) from error
    timer = threading.Timer(timeout_s or threading.TIMEOUT_MAX, _kill, [process.pid, ending])
    with _passing_signals_to(process, ending), beside(process.pid):
        timer.start()
        try:
            ending.status = process.wait()
            ending.seconds = time.perf_counter() - started
        finally:
            timer.cancel()
    return ending


def with_site(folder: str) -> str:
    return os.pathsep.join(filter(None, [folder, os.environ.get("PYTHONPATH")]))
