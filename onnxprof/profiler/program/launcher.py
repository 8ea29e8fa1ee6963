"""Starts the recorder, either in a user's command or in a `with` block of this process."""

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
from onnxprof.profiler.program.unrecorded import watching_processes
from onnxprof.runtime.recorder import hooks, stack_sampler, startup
from onnxprof.runtime.recorder.input_store import SAMPLES
from onnxprof.runtime.recorder.session_description import MODELS

# The hooks in this process, while it records itself.
_RECORDING: list[hooks.Hooks] = []


def _prepare(folder: Path, keep: str) -> None:
    """Copy the code that records a program's sessions into `folder`, as a `sitecustomize`.

    `keep` names the `input_store` mode for saving model inputs. If empty, stacks are sampled too.
    """
    source = Path(startup.__file__)
    shutil.copytree(source.parent, folder / startup.PACKAGE)
    shutil.copy(source, folder / "sitecustomize.py")
    for name in (SAMPLES, MODELS):
        (folder / name).mkdir()
    # The runs that tune a program are timed as a whole, so they are not sampled.
    startup.leave_mark(str(folder), keep or stack_sampler.SAMPLE)


def run_program(
    command: Sequence[str], folder: Path, keep: str = "", site: str = "", **more: Any
) -> Ending:
    """Run a command, and log its use of ONNX Runtime to `folder`.

    `site` is a further folder for its PYTHONPATH, which may hold another `sitecustomize`.
    """
    _prepare(folder, keep)
    sites = os.pathsep.join(filter(None, [str(folder), site]))
    return run_command(command, sites, monitor=partial(watching_processes, folder), **more)


@contextlib.contextmanager
def recording_here(folder: Path, keep: str) -> Iterator[Ending]:
    """Log to `folder` how this process and its children use ONNX Runtime during a `with` block.

    The block's duration is stored in the yielded object's `seconds` when it ends.
    """
    runtime = importlib.import_module(startup.SESSIONS)
    if _RECORDING:
        raise InputError("A recording is already going on. End it before you start another.")
    ending, before = Ending(), os.environ.get("PYTHONPATH")
    _prepare(folder, keep)
    os.environ["PYTHONPATH"] = with_site(str(folder))
    for mark in (startup.STARTED, startup.IMPORTED):
        startup.leave_mark(str(folder), mark)
    started = time.perf_counter()
    sampler = stack_sampler.started(str(folder))
    _RECORDING.append(hooks.install(runtime, str(folder), started, sampler))
    try:
        yield ending
    finally:
        ending.seconds = time.perf_counter() - started
        _RECORDING.pop().remove()
        del os.environ["PYTHONPATH"]
        os.environ.update({} if before is None else {"PYTHONPATH": before})
