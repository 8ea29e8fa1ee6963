"""Starts a program, or a block of this one, with the recorder in it."""

import contextlib
import importlib
import os
import shutil
import time
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from onnxprof.errors import InputError
from onnxprof.profiler.program.process import Ending, run_command, with_site
from onnxprof.profiler.program.unrecorded import looking_out
from onnxprof.runtime.recorder import (
    hooks,
    input_store,
    session_description,
    stack_sampler,
    startup,
)

# The hooks in this process, while it records itself.
_RECORDING: list[hooks.Hooks] = []


def _prepare(folder: Path, keep: str) -> None:
    """Put the recorder into the folder. `keep` is empty, or one of the marks in `keeping`."""
    source = Path(startup.__file__)
    shutil.copytree(source.parent, folder / startup.PACKAGE)
    shutil.copy(source, folder / "sitecustomize.py")
    for name in (input_store.SAMPLES, session_description.MODELS):
        (folder / name).mkdir()
    # The runs that tune a program are timed as a whole, so they are not sampled.
    startup.leave_mark(str(folder), keep or stack_sampler.SAMPLE)


def run_program(
    command: Sequence[str], folder: Path, keep: str = "", site: str = "", **more: Any
) -> Ending:
    """`site` holds a further `sitecustomize` to run. `more` is as for `run_command`."""
    _prepare(folder, keep)
    sites = os.pathsep.join(filter(None, [str(folder), site]))
    return run_command(command, sites, beside=partial(looking_out, folder), **more)


@contextlib.contextmanager
def recording_here(folder: Path, keep: str = "") -> Iterator[Ending]:
    """Records this process and those that it starts. The ending is filled in afterwards."""
    runtime = importlib.import_module(startup.SESSIONS)
    if _RECORDING:
        raise InputError("A recording is already going on. End it before you start another.")
    ending, before = Ending(), os.environ.get("PYTHONPATH")
    _prepare(folder, keep)
    os.environ["PYTHONPATH"] = with_site(str(folder))
    for mark in (startup.STARTED, startup.IMPORTED):
        startup.leave_mark(str(folder), mark)
    started = time.perf_counter()
    _RECORDING.append(
        hooks.install(runtime, str(folder), started, stack_sampler.started(str(folder)))
    )
    try:
        yield ending
    finally:
        ending.seconds = time.perf_counter() - started
        _RECORDING.pop().remove()
        del os.environ["PYTHONPATH"]
        os.environ.update({} if before is None else {"PYTHONPATH": before})
