"""Starts worker processes, some of them ahead of need, so that their imports overlap with ours."""

import contextlib
import os
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, NamedTuple

WORKER_SCRIPT = Path(__file__).parent / "script" / "__main__.py"
# About the time that a worker takes to start. Spares start one by one, to leave us a core.
START_S = 0.1


class Launched(NamedTuple):
    process: "subprocess.Popen[bytes]"
    # The file that takes what the process prints.
    log: IO[bytes]


# Workers that nothing uses yet, with the Python and the environment that each was started with.
_spares: list[tuple[str, dict[str, str], Launched]] = []
_in_demand = threading.Event()


def child_environment(extra: Mapping[str, str]) -> dict[str, str]:
    return {**os.environ, "ORT_DISABLE_TELEMETRY": "1", **extra}


def _start(python: str, environment: dict[str, str]) -> Launched:
    log = tempfile.TemporaryFile()  # noqa: SIM115
    # In its own process group, the worker survives Ctrl-C and can still hand over its trace.
    process = subprocess.Popen(
        [python, str(WORKER_SCRIPT), str(os.getpid())],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=log,
        env=environment,
        process_group=0 if os.name == "posix" else None,
        creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
    )
    return Launched(process, log)


def launch(python: str, env: Mapping[str, str]) -> Launched:
    """Return a worker with these extra variables: a spare one if that matches, or a new one."""
    _in_demand.set()
    environment = child_environment(env)
    if _spares and _spares[0][:2] == (python, environment):
        return _spares.pop(0)[2]
    return _start(python, environment)


@contextlib.contextmanager
def spare_workers(most: int) -> Iterator[None]:
    """Start workers in the background until the first is needed, and end the unused ones after."""
    environment, ended = child_environment({}), threading.Event()

    def start_spares() -> None:
        with contextlib.suppress(OSError):
            for _ in range(most):
                _spares.append((sys.executable, environment, _start(sys.executable, environment)))
                if _in_demand.wait(START_S):
                    break
        # On Linux a worker dies with the thread that started it.
        ended.wait()

    _in_demand.clear()
    (thread := threading.Thread(target=start_spares, daemon=True)).start()
    try:
        yield
    finally:
        _in_demand.set()
        ended.set()
        thread.join()
        while _spares:
            process, log = _spares.pop()[2]
            with process, log:
                process.kill()
