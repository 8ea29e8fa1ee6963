"""Spreads jobs over a Dask cluster. A job is one model's whole sweep on one host."""

import contextlib
import time
import uuid
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from onnxprof.cluster import remote
from onnxprof.commands.profile import cases_of, fail_model, is_complete, is_missing, put_cases
from onnxprof.errors import InputError
from onnxprof.measure.machine import host_name
from onnxprof.measure.turns import Bench
from onnxprof.model.file import external_files, read_model
from onnxprof.prepare.user_data import input_files
from onnxprof.results.recording import Recording, Source
from onnxprof.sources.resolving import example_inputs

CONNECT_S = 8
# How long to wait for a first worker, or for a lost one to be replaced.
WORKER_WAIT_S = 30
ATTEMPTS = 3
POLL_S = 0.5
CHUNK_BYTES = 32_000_000


@dataclass
class _Job:
    source: Source
    # The host that it must run on, under --each-host.
    host: str | None = None
    attempts: int = 0
    worker: str = ""
    future: Any = None


@contextlib.contextmanager
def connect(cluster: Any) -> Iterator[Any]:
    """A client for an address. The user's own client is used as it is, and left open."""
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


def sweep_cluster(recording: Recording, client: Any, bench: Bench) -> None:
    dispatcher = _Dispatcher(recording, client, bench)
    try:
        dispatcher.run()
    finally:
        with contextlib.suppress(Exception):
            client.cancel([job.future for job in dispatcher.running.values()])
            client.run(remote.remove_files, dispatcher.token, on_error="ignore")


class _Dispatcher:
    def __init__(self, recording: Recording, client: Any, bench: Bench) -> None:
        self.recording, self.client, self.bench = recording, client, bench
        self.token = uuid.uuid4().hex
        self.host_of: dict[str, str] = {}
        self.running: dict[str, _Job] = {}
        self.waiting: deque[_Job] = deque()

    def _workers(self) -> dict[str, str]:
        """The host of each live worker."""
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
            self.bench.progress("Waiting for a Dask worker", None)
            time.sleep(POLL_S)
        return workers

    def run(self) -> None:
        recording = self.recording
        if not (workers := self._wait_for_workers()):
            raise InputError("The cluster has no workers. Start some with dask worker ADDRESS.")
        hosts: list[str | None] = (
            [*sorted(set(workers.values()))] if recording.each_host else [None]
        )
        self.waiting.extend(
            _Job(source, host)
            for source in recording.sources
            for host in hosts
            if is_missing(recording, source.name, host)
        )
        total = len(self.waiting)
        while self.waiting or self.running:
            workers = self._wait_for_workers()
            for host, job in list(self.running.items()):
                if job.future.done() or job.worker not in workers:
                    self._finish(self.running.pop(host), host)
            for job in list(self.waiting):
                if not workers or (job.host and job.host not in workers.values()):
                    self.waiting.remove(job)
                    self._fail(job, job.host or "", "no Dask worker was left to run it")
            for worker, host in workers.items():
                mine = (job for job in self.waiting if job.host in (None, host))
                if host not in self.running and (ready := next(mine, None)):
                    self.waiting.remove(ready)
                    self._start(ready, worker, host)
            done = total - len(self.waiting) - len(self.running)
            self.bench.progress(f"{done} of {total} jobs done on the cluster", done / total)
            time.sleep(POLL_S)

    def _start(self, job: _Job, worker: str, host: str) -> None:
        job.attempts, job.worker = job.attempts + 1, worker
        source, settings = job.source, self.recording.settings
        path = Path(source.file)
        inputs = settings.inputs or example_inputs(source)
        try:
            folder = f"model{self.recording.sources.index(source)}"
            for location, file in external_files(read_model(path), path).items():
                self._send(file, f"{folder}/{location}", worker)
            source = replace(source, file=self._send(path, f"{folder}/{path.name}", worker))
            settings = replace(
                settings,
                inputs=inputs
                and self._send(
                    Path(inputs), "inputs" if settings.inputs else f"{folder}.npz", worker
                ),
                custom_ops=tuple(
                    self._send(Path(library), f"ops{index}/{Path(library).name}", worker)
                    for index, library in enumerate(settings.custom_ops)
                ),
            )
        except OSError as error:
            return self._lost(job, host, f"its files could not be sent ({error})")
        done = [m for m in cases_of(self.recording, source.name, host) if is_complete(m)]
        part = replace(
            self.recording,
            sources=[source],
            settings=settings,
            measurements=[replace(m, kernels=m.kernels[:1], turns=[]) for m in done],
        )
        job.future = self.client.submit(
            remote.run_job, msgspec.json.encode(part), workers=[worker], pure=False
        )
        self.running[host] = job
        return None

    def _send(self, path: Path, name: str, worker: str) -> str:
        """Copy a file or a folder, unless the host has it already. Returns its path there."""

        def ask(function: Any, *arguments: Any) -> Any:
            return self.client.run(function, self.token, name, *arguments, workers=[worker])[worker]

        there, size = ask(remote.look_up)
        if path.is_dir():
            for child in input_files(path):
                self._send(child, f"{name}/{child.relative_to(path).as_posix()}", worker)
        elif size != path.stat().st_size:
            self.bench.progress(f"Sending {path.name} to {self.host_of[worker]}", None)
            with path.open("rb") as file:
                for offset in range(0, path.stat().st_size, CHUNK_BYTES):
                    ask(remote.write_chunk, offset, file.read(CHUNK_BYTES))
        return str(there)

    def _finish(self, job: _Job, host: str) -> None:
        try:
            if not job.future.done():
                job.future.cancel()
                raise ConnectionError
            reply = job.future.result(timeout=WORKER_WAIT_S)
        except Exception as error:
            return self._lost(job, host, str(error) or "its Dask worker was lost")
        if isinstance(reply, str):
            return self._fail(job, host, reply)
        recording, part = self.recording, msgspec.json.decode(reply, type=Recording)
        first_group = recording.next_group()
        for measurement in part.measurements:
            measurement.group += first_group
        put_cases(recording, job.source.name, host, part.measurements)
        recording.machines |= part.machines
        recording.ceilings += [c for c in part.ceilings if c not in recording.ceilings]
        for note in part.notes:
            recording.note(note)
        for field in ("weights", "layers", "weight_bytes"):
            setattr(job.source, field, getattr(part.sources[0], field))
        return self.bench.save()

    def _lost(self, job: _Job, host: str, reason: str) -> None:
        if job.host is None and job.attempts < ATTEMPTS:
            self.bench.notice(f"{job.source.name} will run again: {reason}.")
            self.waiting.appendleft(job)
        else:
            self._fail(job, host, reason)

    def _fail(self, job: _Job, host: str, reason: str) -> None:
        fail_model(self.recording, job.source.name, host, reason)
        self.bench.save()
