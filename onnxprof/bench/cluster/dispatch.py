"""Spreads sweeps over a Dask cluster. One host measures all the cases of a model."""

import contextlib
import pkgutil
import time
import uuid
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from onnxprof.bench.cluster import remote
from onnxprof.errors import InputError
from onnxprof.graph.file import weight_files
from onnxprof.inputs.sample_files import input_files, list_files, skipped_note
from onnxprof.inputs.sources.file_names import config_files, related_files
from onnxprof.inputs.sources.model_files import example_inputs
from onnxprof.results.completeness import complete_cases, fail_model, is_missing, put_cases
from onnxprof.results.recording import ProfileRecording, Source
from onnxprof.results.settings import Settings
from onnxprof.runtime.context import Context
from onnxprof.runtime.devices.machine import host_name
from onnxprof.runtime.host import Host

CONNECT_S = 8
# How long to wait for a first worker, or for a lost one to be replaced.
WORKER_WAIT_S = 30
ATTEMPTS = 3
POLL_S = 0.5
CHUNK_BYTES = 32_000_000


@dataclass
class _Sweep:
    source: Source
    # The host that it must run on, under --each-host.
    host: str | None = None
    attempts: int = 0
    worker: str = ""
    future: Any = None


@contextlib.contextmanager
def connect(cluster: Any) -> Iterator[Any]:
    """Connect to a Dask scheduler by address. If given a Dask client, use it and leave it open."""
    if not isinstance(cluster, str):
        yield cluster
        return
    try:
        from distributed import Client
    except ImportError as error:
        raise InputError("--cluster needs Dask. Install onnxprof's cluster extra.") from error
    try:
        client = Client(cluster, timeout=CONNECT_S, set_as_default=False)
    except (OSError, ValueError, RuntimeError) as error:
        raise InputError(
            f"No Dask scheduler answers at {cluster}. Start one with dask scheduler, and give the "
            "address that it prints, such as tcp://HOST:8786."
        ) from error
    with client:
        yield client


def sweep_cluster(
    recording: ProfileRecording,
    client: Any,
    context: Context,
    measure: Callable[[ProfileRecording, Host], None],
) -> None:
    """Benchmark each model on a host of the cluster, by calling `measure` there.

    With `recording.each_host`, each model runs on every host. All hosts must be able to import
    `measure`.
    """
    dispatcher = _Dispatcher(recording, client, context, f"{measure.__module__}:{measure.__name__}")
    try:
        dispatcher.run()
    finally:
        with contextlib.suppress(Exception):
            client.cancel([sweep.future for sweep in dispatcher.running.values()])
            client.run(remote.remove_files, dispatcher.token, on_error="ignore")


@dataclass
class _Dispatcher:
    recording: ProfileRecording
    client: Any
    context: Context
    function: str
    token: str = field(default_factory=lambda: uuid.uuid4().hex)
    host_of: dict[str, str] = field(default_factory=dict)
    running: dict[str, _Sweep] = field(default_factory=dict)
    waiting: deque[_Sweep] = field(default_factory=deque)

    def _workers(self) -> dict[str, str]:
        """Return the host name of each live Dask worker, by the worker's address."""
        try:
            live = list(self.client.nthreads())
        except Exception as error:
            raise ConnectionError(0, "the Dask scheduler was lost; finish with --resume") from error
        if new := [address for address in live if address not in self.host_of]:
            try:
                self.host_of |= self.client.run(host_name, workers=new)
            except ImportError as error:
                raise InputError("The Dask workers need onnxprof installed too.") from error
            except OSError:
                pass
        return {address: self.host_of[address] for address in live if address in self.host_of}

    def _wait_for_workers(self) -> dict[str, str]:
        deadline = time.monotonic() + WORKER_WAIT_S
        while not (workers := self._workers()) and time.monotonic() < deadline:
            self.context.progress("Waiting for a Dask worker", None)
            time.sleep(POLL_S)
        return workers

    def run(self) -> None:
        recording = self.recording
        try:
            # The scheduler unpickles each task, which imports the task's function.
            self.client.run_on_scheduler(pkgutil.resolve_name, "onnxprof:__name__")
        except ImportError as error:
            raise InputError("The Dask scheduler needs onnxprof installed too.") from error
        if not (workers := self._wait_for_workers()):
            raise InputError("The cluster has no workers. Start some with dask worker ADDRESS.")
        for source in recording.sources:
            for wanted in sorted(set(workers.values())) if recording.each_host else [None]:
                if is_missing(recording, source.name, wanted):
                    self.waiting.append(_Sweep(source, wanted))
        total = len(self.waiting)
        while self.waiting or self.running:
            workers = self._wait_for_workers()
            for host, sweep in list(self.running.items()):
                if sweep.future.done() or sweep.worker not in workers:
                    self._finish(self.running.pop(host), host)
            for sweep in list(self.waiting):
                if not workers or (sweep.host and sweep.host not in workers.values()):
                    self.waiting.remove(sweep)
                    self._fail(sweep, sweep.host or "", "no Dask worker was left to run it")
            for worker, host in workers.items():
                mine = (sweep for sweep in self.waiting if sweep.host in (None, host))
                if host not in self.running and (ready := next(mine, None)):
                    self.waiting.remove(ready)
                    self._start(ready, worker, host)
            done = total - len(self.waiting) - len(self.running)
            self.context.progress(f"{done} of {total} sweeps done on the cluster", done / total)
            time.sleep(POLL_S)

    def _start(self, sweep: _Sweep, worker: str, host: str) -> None:
        sweep.attempts, sweep.worker = sweep.attempts + 1, worker
        try:
            source, settings = self._send_files(sweep.source, worker)
        except OSError as error:
            self._lost(sweep, host, f"its files could not be sent ({error})")
            return
        done = complete_cases(self.recording, source.name, host)
        part = replace(self.recording, sources=[source], peaks=[], settings=settings)
        part.measurements = [replace(m, kernels=m.kernels[:1], turns=[]) for m in done]
        sweep.future = self.client.submit(
            remote.run_sweep, self.function, msgspec.json.encode(part), workers=[worker], pure=False
        )
        self.running[host] = sweep

    def _send_files(self, source: Source, worker: str) -> tuple[Source, Settings]:
        """Copy a model's files, inputs and custom operator libraries to a Dask worker.

        Return copies of `source` and of the settings in which the paths are those on the worker.
        """
        settings, path = self.recording.settings, Path(source.file)
        folder = f"model{self.recording.sources.index(source)}"
        for part in [path, *(related_files(path).values() if settings.generate else ())]:
            for name, file in {part.name: part, **weight_files(part)}.items():
                self._send(file, f"{folder}/{name}", worker)
        for config in {file.name: file for file in config_files(path)}.values():
            self._send(config, f"{folder}/{config.name}", worker)
        model = self._send(path, f"{folder}/{path.name}", worker)
        if inputs := settings.inputs or example_inputs(source, settings.size):
            name = "inputs" if settings.inputs else f"{folder}.npz"
            inputs = self._send(Path(inputs), name, worker)
        libraries = tuple(
            self._send(library, f"ops{index}/{library.name}", worker)
            for index, library in enumerate(map(Path, settings.custom_ops))
        )
        sent = replace(source, file=model, exports=dict.fromkeys(source.exports, model))
        return sent, replace(settings, inputs=inputs, custom_ops=libraries)

    def _send(self, path: Path, name: str, worker: str) -> str:
        """Copy a file or a folder, unless the host has it already. Return its path there."""

        def ask(function: Any, *arguments: Any) -> Any:
            return self.client.run(function, self.token, name, *arguments, workers=[worker])[worker]

        there, size = ask(remote.look_up)
        if path.is_dir():
            _, skipped = list_files(path)
            if skipped:
                self.recording.note(note := skipped_note(path, skipped))
                self.context.notice(note)
            for child in input_files(path):
                self._send(child, f"{name}/{child.relative_to(path).as_posix()}", worker)
        elif size != path.stat().st_size:
            self.context.progress(f"Sending {path.name} to {self.host_of[worker]}", None)
            with path.open("rb") as file:
                for offset in range(0, path.stat().st_size or 1, CHUNK_BYTES):
                    ask(remote.write_chunk, offset, file.read(CHUNK_BYTES))
        return str(there)

    def _finish(self, sweep: _Sweep, host: str) -> None:
        try:
            if not sweep.future.done():
                sweep.future.cancel()
                raise ConnectionError
            reply = sweep.future.result(timeout=WORKER_WAIT_S)
        except InputError as error:
            self._fail(sweep, host, str(error))
        except Exception as error:
            self._lost(sweep, host, str(error) or "its Dask worker was lost")
        else:
            self._merge(msgspec.json.decode(reply, type=ProfileRecording), sweep.source, host)
            self.context.save()

    def _merge(self, part: ProfileRecording, source: Source, host: str) -> None:
        recording, first_group = self.recording, self.recording.next_group()
        regrouped = [replace(m, group=first_group + m.group) for m in part.measurements]
        put_cases(recording, source.name, host, regrouped)
        recording.machines |= part.machines
        recording.peaks += [replace(peak, group=first_group + peak.group) for peak in part.peaks]
        for note in part.notes:
            recording.note(note)
        for name in ("weights", "layers", "weight_bytes"):
            setattr(source, name, getattr(part.sources[0], name))

    def _lost(self, sweep: _Sweep, host: str, reason: str) -> None:
        if sweep.host is None and sweep.attempts < ATTEMPTS:
            self.context.notice(f"{sweep.source.name} will run again: {reason}.")
            self.waiting.appendleft(sweep)
        else:
            self._fail(sweep, host, reason)

    def _fail(self, sweep: _Sweep, host: str, reason: str) -> None:
        fail_model(self.recording, sweep.source.name, host, reason)
        self.context.save()
