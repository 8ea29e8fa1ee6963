"""What runs on a Dask worker. The sweep itself runs in a child, free of Dask's settings."""

import contextlib
import importlib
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
from onnxprof.runtime.workers.process import child_environment


def _store(token: str) -> Path:
    """A run's files. All the workers of a host share them."""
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
    """Dask's nanny sets thread counts and a malloc threshold, which change what is measured."""
    import dask.config

    added = {k: str(v) for k, v in dask.config.get("distributed.nanny.pre-spawn-environ").items()}
    return {key: text for key, text in child_environment({}).items() if added.get(key) != text}


@contextlib.contextmanager
def _without_sampling(worker: Any) -> Iterator[None]:
    """A worker looks at its own threads every 10 ms, from its event loop and from a thread."""
    from distributed import profile

    sampler = worker.periodic_callbacks.get("profile")
    with profile.lock:
        try:
            if sampler:
                worker.loop.add_callback(sampler.stop)
            yield
        finally:
            if sampler:
                worker.loop.add_callback(sampler.start)


def run_sweep(function: tuple[str, str], request: bytes) -> bytes:
    """Takes and returns an encoded recording, and raises `InputError` if the model is refused."""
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


def sweep_file(path: str, function: tuple[str, str]) -> None:
    """Replace the recording in the file with one that holds only the newly measured cases."""
    measure = getattr(importlib.import_module(function[0]), function[1])
    recording = msgspec.json.decode(Path(path).read_bytes(), type=ProfileRecording)
    earlier = list(recording.measurements)
    measure(recording, working_host(recording.settings, Context(Path(path).parent)))
    recording.measurements = [m for m in recording.measurements if not any(m is e for e in earlier)]
    Path(path).write_bytes(msgspec.json.encode(recording))
