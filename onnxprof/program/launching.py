"""Starts a program, or a block of this one, with the recorder in it."""

import contextlib
import importlib
import os
import shlex
import shutil
import signal
import subprocess
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from onnxprof.errors import InputError
from onnxprof.recorder import describing, hooks, keeping, startup

_PASSED_ON = "SIGINT SIGQUIT SIGTERM SIGHUP SIGUSR1 SIGUSR2".split()
# A terminal sends these to the program itself.
_TYPED = ("SIGINT", "SIGQUIT")
_STOPPING = ("SIGINT", "SIGTERM")
# The hooks in this process, while it records itself.
_RECORDING: list[hooks.Hooks] = []


@dataclass
class Ending:
    seconds: float = 0.0
    # Below 0, the signal that killed it.
    status: int = 0
    # Whether the user ended it, which is no failure.
    stopped: bool = False


def _prepare(folder: Path) -> str:
    """Put the recorder into the folder, and return the PYTHONPATH that makes Python load it."""
    source = Path(startup.__file__)
    shutil.copytree(source.parent, folder / startup.PACKAGE)
    shutil.copy(source, folder / "sitecustomize.py")
    for name in (keeping.SAMPLES, describing.MODELS):
        (folder / name).mkdir()
    return os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))


def _in_a_terminal() -> bool:
    """Whether Ctrl-C reaches this process's group."""
    if os.name != "posix":
        return True
    with contextlib.suppress(OSError), Path("/dev/tty").open("rb", buffering=0) as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False


def run_program(command: Sequence[str], folder: Path) -> Ending:
    """In a terminal the program shares it. Elsewhere it gets a group, so no signal comes twice."""
    ending, shared = Ending(), _in_a_terminal()
    env = os.environ | {"PYTHONPATH": _prepare(folder)}
    started = time.perf_counter()
    try:
        group = None if shared else 0
        process = subprocess.Popen(command, env=env, close_fds=False, process_group=group)
    except OSError as error:
        raise InputError(
            f"Cannot start {shlex.quote(command[0])}: {error.strerror}. Give the whole command "
            "after --, as in onnxprof run -- python app.py."
        ) from error

    def pass_on(number: int, _: object) -> None:
        name = signal.Signals(number).name
        ending.stopped |= name in _STOPPING
        with contextlib.suppress(ProcessLookupError):
            if not shared:
                os.killpg(process.pid, number)
            elif name not in _TYPED:
                process.send_signal(number)

    with contextlib.ExitStack() as handlers:
        for number in (getattr(signal, name) for name in _PASSED_ON if hasattr(signal, name)):
            handlers.callback(signal.signal, number, signal.signal(number, pass_on))
        ending.status = process.wait()
    ending.seconds = time.perf_counter() - started
    return ending


@contextlib.contextmanager
def recording_here(folder: Path) -> Iterator[Ending]:
    """Records this process and those that it starts. The ending is filled in afterwards."""
    runtime = importlib.import_module(startup.SESSIONS)
    if _RECORDING:
        raise InputError("A recording is already going on. End it before you start another.")
    ending, before = Ending(), os.environ.get("PYTHONPATH")
    os.environ["PYTHONPATH"] = _prepare(folder)
    for mark in (startup.STARTED, startup.IMPORTED):
        startup.leave_mark(str(folder), mark)
    started = time.perf_counter()
    _RECORDING.append(hooks.install(runtime, str(folder), started))
    try:
        yield ending
    finally:
        ending.seconds = time.perf_counter() - started
        _RECORDING.pop().remove()
        del os.environ["PYTHONPATH"]
        os.environ.update({} if before is None else {"PYTHONPATH": before})
