"""The functions that run on a Dask worker.

Benchmarks run in a child process, so that Dask's environment variables do not affect them.
"""

import contextlib
import pkgutil
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
from filelock import FileLock

from onnxprof.results.recording import ProfileRecording
from onnxprof.runtime.context import Context
from onnxprof.runtime.devices.machine import host_name
from onnxprof.runtime.host import working_host
from onnxprof.runtime.workers.children import call_in_child
from onnxprof.runtime.workers.launcher import child_environment


def _store(token: str) -> Path:
    """Return the folder for one run's files, which all the workers of a host share."""
    return Path(tempfile.gettempdir()) / f"onnxprof-{token}-{host_name()}"


def look_up(token: str, name: str) -> tuple[str, int | None]:
    path = _store(token) / name
    return str(path), path.stat().st_size if path.is_file() else None


def write_chunk(token: str, name: str, offset: int, data: bytes) -> None:
    _store(token).mkdir(mode=0o700, exist_ok=True)
    path = _store(token) / name
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("ab" if offset else "wb") as file:
        file.write(data)


def remove_files(token: str) -> None:
    shutil.rmtree(_store(token), ignore_errors=True)


def environment_without_dask() -> dict[str, str]:
    """Return the environment without the thread counts and malloc threshold that Dask sets."""
    import dask.config

    added = {k: str(v) for k, v in dask.config.get("distributed.nanny.pre-spawn-environ").items()}
    return {key: text for key, text in child_environment({}).items() if added.get(key) != text}


@contextlib.contextmanager
def _without_sampling(worker: Any) -> Iterator[None]:
    """Pause the Dask worker's own profilers, which would interrupt a timed call every 10 ms."""
    from distributed import profile

    with profile.lock, contextlib.ExitStack() as afterwards:
        if sampler := worker.periodic_callbacks.get("profile"):
            afterwards.callback(worker.loop.add_callback, sampler.start)
            worker.loop.add_callback(sampler.stop)
        yield


def run_sweep(function: str, request: bytes) -> bytes:
    """Benchmark a model in a child process, once no other benchmark is running on this host.

    Takes a `ProfileRecording` as JSON, and returns one that has only the new measurements.
    """
    from distributed import get_worker

    worker = get_worker()
    key = worker.get_current_task()
    # The lock also holds back other clients' sweeps, and one that a killed client left running.
    lock = FileLock(Path(tempfile.gettempdir()) / f"onnxprof-{host_name()}.lock", mode=0o666)
    with lock, _without_sampling(worker), tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "sweep.json"
        path.write_bytes(request)
        call_in_child(
            f"{__name__}:sweep_file",
            {"path": str(path), "function": function},
            env=environment_without_dask(),
            abandoned=lambda: getattr(worker.state.tasks.get(key), "state", "") != "executing",
        )
        return path.read_bytes()


def sweep_file(path: str, function: str) -> None:
    """Run the benchmark `function` on the `ProfileRecording` in a JSON file.

    The file is then overwritten with a recording that has only the new measurements.
    """
    measure = pkgutil.resolve_name(function)
    recording = msgspec.json.decode(Path(path).read_bytes(), type=ProfileRecording)
    earlier = list(recording.measurements)
    measure(recording, working_host(recording.settings, Context(Path(path).parent)))
    recording.measurements = [m for m in recording.measurements if not any(m is e for e in earlier)]
    Path(path).write_bytes(msgspec.json.encode(recording))
