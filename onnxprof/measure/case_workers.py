"""One case's pair of workers: one with the profiler off, for latency, and one with it on."""

import contextlib
import math
import statistics
import tempfile
import time
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from onnxprof.errors import InputError
from onnxprof.measure import nvidia, probe
from onnxprof.measure.process import Interpreter, WorkerError, WorkerProcess
from onnxprof.measure.providers import COMPILING, DEVICE_MEMORY, NVIDIA, SessionSpec, short_name
from onnxprof.measure.timing import device_finished, judge_timing
from onnxprof.measure.trace import Averages, Traced, read_trace
from onnxprof.results.recording import Measurement, Turn

# Long enough to get past cold caches, short enough that neighbouring turns see the same machine.
TURN_MS = 100.0
MAX_CALLS_PER_TURN = 200
# A call longer than this is not measurably slowed by the caches that another case left behind.
COLD_CACHE_MS = 100.0
WARMUP_MS = 200.0
# A quarter of the runtime's cap, and about 150 MB of trace.
EVENT_BUDGET = 250_000
# The event budget is spread so that it lasts for this many turns.
TRACED_TURNS = 60
# No traced event has been seen to take less, which bounds the events in a run with loops.
FASTEST_EVENT_MS = 0.002


@dataclass
class Tracing:
    """What the profiled session saw."""

    kernels: list[Traced]
    averages: Averages
    graph: Path | None = None
    partitions: list[tuple[str, list[str]]] | None = None


@dataclass
class Task:
    """A case that is ready to run. Measuring fills in `measurement` and `tracing`."""

    measurement: Measurement
    spec: SessionSpec
    interpreter: Interpreter
    inputs: Path
    # The model's node count. None leaves the profiler off altogether.
    nodes: int | None = None
    has_loops: bool = False
    tracing: Tracing | None = None
    # A lower bound for the memory that one session takes.
    least_bytes: int = 0


@dataclass
class _Tracer:
    worker: WorkerProcess
    graph: Path | None
    partitions: list[tuple[str, list[str]]] | None
    runs_done: int = 0
    runs_allowed: int = 0
    turns: list[range] = field(default_factory=list)
    rounds: list[int] = field(default_factory=list)


class Lane:
    """Runs one task's turns. Any method may raise `WorkerError`."""

    def __init__(self, task: Task, scratch: Path, warmup: int | None) -> None:
        self.task = task
        self.measurement = task.measurement
        self._provider = short_name(task.spec.provider)
        self._blocking = self._provider in NVIDIA
        self._scratch = scratch
        self._warmup = warmup
        self._workers = contextlib.ExitStack()
        self._tracer: _Tracer | None = None
        self._call_ms = TURN_MS
        self._bound = False
        self._probe_ms = 0.0

    def start(self) -> None:
        self.measurement.started_at = self.measurement.started_at or round(time.time(), 3)
        free_before = nvidia.free_bytes() if self._blocking else []
        self._timer = self._workers.enter_context(WorkerProcess(self.task.interpreter))
        with self._timer.awake():
            loaded = self._timer.ask("load", spec=self.task.spec.message())
            self._check_placement(loaded["partitions"])
            self._timer.ask("feed", inputs=str(self.task.inputs))
            first_ms, self._call_ms, _ = self._warm_up(self._timer)
            self._record_start(loaded, first_ms, free_before)
            self._bind()
            if self.task.nodes is not None:
                self._load_probe(self._timer, None)
                self._probe_ms = statistics.median(self._timer.ask("run_probe", calls=50))
                self._timer.ask("drop_probe")
        if self.task.nodes is not None:
            self._start_tracer(self.task.nodes)

    def _check_placement(self, partitions: list[tuple[str, list[str]]] | None) -> None:
        if partitions and all(name != self.task.spec.provider for name, _ in partitions):
            raise WorkerError(f"{self._provider} took none of the model's nodes; all ran elsewhere")

    def _record_start(self, loaded: dict[str, Any], first_ms: float, free: list[int]) -> None:
        measurement = self.measurement
        measurement.load_ms, measurement.first_run_ms = loaded["load_ms"], first_ms
        measurement.runtime = loaded["version"]
        measurement.provider_options = loaded["provider_options"]
        measurement.peak_rss_mb = self._timer.ask("peak_rss_mb")
        if measurement.peak_rss_mb is None:
            peak = getattr(psutil.Process(loaded["pid"]).memory_info(), "peak_wset", None)
            measurement.peak_rss_mb = peak and peak / 1e6
        if free:
            # The runtime's arena never shrinks, so what it holds after warm-up is its peak.
            taken = max(before - now for before, now in zip(free, nvidia.free_bytes(), strict=True))
            held = nvidia.process_bytes(loaded["pid"]) or taken
            measurement.peak_device_mb = held / 1e6 if held > 0 else None

    def _run(self, worker: WorkerProcess, calls: int, bound: bool = False) -> list[float]:
        # The timeout is for one call. Many calls get that on top of the time they should take.
        wait_s = self.task.interpreter.timeout_s + (calls - 1) * self._call_ms / 500
        times_ms: list[float] = worker.ask("run", round(wait_s, 1), calls=calls, bound=bound)
        self.measurement.inference_s += sum(times_ms) / 1e3
        return times_ms

    def _warm_up(self, worker: WorkerProcess, most: int | None = None) -> tuple[float, float, int]:
        """The first call's time, a warm call's time, and the number of calls made."""
        times_ms = self._run(worker, 1)
        calls = self._warmup
        if calls is None:
            # The second call allocates too: the runtime plans its memory from the first.
            calls = min(max(math.ceil(WARMUP_MS / times_ms[0]), 1), 20)
        if calls := min(calls, calls if most is None else most):
            times_ms += self._run(worker, calls)
        return times_ms[0], min(times_ms), len(times_ms)

    def _bind(self) -> None:
        if (device := DEVICE_MEMORY.get(self._provider)) is None:
            return
        device_id = int(self.task.spec.provider_options.get("device_id", 0))
        try:
            self._bound = device_finished(
                self._timer.ask("bind", device=device, device_id=device_id)
            )
            why = "the device had not finished when a bound call returned"
        except WorkerError as error:
            if error.fatal:
                raise
            why = f"inputs and outputs could not be bound to the device ({error})"
        if not self._bound:
            self.measurement.notes.append(f"No latency without copies on {self._provider}: {why}.")

    def _load_probe(self, worker: WorkerProcess, trace: Path | None) -> None:
        files = probe.write_probe(self._scratch)
        own = replace(self.task.spec, model=files.model, opt="none", data_folder=None)
        # Waiting for each launch is part of the cost. Other providers add nothing to the CPU's.
        if self._provider != "cuda":
            own = replace(own, provider=SessionSpec.provider, provider_options={})
        prefix = trace and str(trace)
        worker.ask("load_probe", spec=own.message(), inputs=str(files.inputs), trace=prefix)

    def _start_tracer(self, nodes: int) -> None:
        folder = Path(tempfile.mkdtemp(dir=self._scratch))
        env = {"CUDA_LAUNCH_BLOCKING": "1"} if self._blocking else {}
        worker = self._workers.enter_context(WorkerProcess(self.task.interpreter, env))
        graph = None if self._provider in COMPILING else folder / "kernels.onnx"
        request: dict[str, Any] = {"spec": self.task.spec.message(), "trace": str(folder / "trace")}
        with worker.awake():
            try:
                loaded = worker.ask("load", **request, graph=graph and str(graph))
            except WorkerError as error:
                if error.fatal or error.out_of_memory or graph is None:
                    raise
                graph, loaded = None, worker.ask("load", **request)
            with contextlib.suppress(OSError):
                (folder / "weights").unlink()
            tracer = _Tracer(worker, graph, loaded["partitions"])
            # Up to 1.20 each node writes three events.
            events = (nodes + 2) * (3 if loaded["version"].startswith("1.20") else 1)
            if self.task.has_loops:
                events += int(self._call_ms / FASTEST_EVENT_MS)
            tracer.runs_allowed = max(EVENT_BUDGET // events, 8)
            worker.ask("feed", inputs=str(self.task.inputs))
            tracer.runs_done = self._warm_up(worker, most=tracer.runs_allowed // 8)[2]
            self._load_probe(worker, folder / "probe")
        self._tracer = tracer

    def calls_per_turn(self) -> int:
        return min(max(round(TURN_MS / self._call_ms), 1), MAX_CALLS_PER_TURN)

    def _lead_in(self, calls: int) -> int:
        return 0 if self._call_ms > COLD_CACHE_MS else 1 + min(calls, MAX_CALLS_PER_TURN) // 10

    def time_turn(self, turn: Turn, calls: int) -> None:
        lead_in = self._lead_in(calls)
        with self._timer.awake():
            turn.calls_ms = _rounded(self._run(self._timer, lead_in + calls)[lead_in:])
            if self._bound:
                bound_ms = self._run(self._timer, lead_in + calls, bound=True)
                turn.without_copies_ms = _rounded(bound_ms[lead_in:])
        self.measurement.turns.append(turn)
        self.measurement.ended_at = round(time.time(), 3)
        self.measurement.status, self.measurement.reason = "ok", ""

    def trace_turn(self, number: int, calls: int) -> None:
        if (tracer := self._tracer) is None:
            return
        calls = min(calls, max(tracer.runs_allowed // TRACED_TURNS, 1))
        first = tracer.runs_done + self._lead_in(calls)
        if first + calls > tracer.runs_allowed:
            return
        with tracer.worker.awake():
            self._run(tracer.worker, first + calls - tracer.runs_done)
            tracer.worker.ask("run_probe", calls=probe.CALLS_PER_TURN)
        tracer.runs_done = first + calls
        tracer.turns.append(range(first, first + calls))
        tracer.rounds.append(number)

    def collect(self, wait_s: float | None = None) -> None:
        """End profiling and read the traces."""
        if (tracer := self._tracer) is None or not tracer.turns:
            return
        self._tracer = None
        paths = [Path(path) for path in tracer.worker.ask("end_profiling", wait_s)]
        tracer.worker.close()
        try:
            trace, chain = map(read_trace, paths)
        except InputError as error:
            raise WorkerError(f"its trace is unreadable: {error}") from error
        for path in paths:
            path.unlink()
        turns = [turn for turn in tracer.turns if turn.stop <= len(trace.run_us)]
        if not turns:
            self.measurement.notes.append(
                "No kernel times: its runs write more events than the runtime's profiler can hold."
            )
            return
        providers = {kernel.provider for kernel in trace.kernels}
        if providers and self.task.spec.provider not in providers:
            self.measurement.turns.clear()
            raise WorkerError(f"{self._provider} ran none of the model's nodes; all ran elsewhere")
        averages = trace.average(turns)
        runs = [run for turn in turns for run in turn]
        self.measurement.timing = judge_timing(
            trace.kernels,
            busy_us=float(np.median(trace.busy_us[runs])),
            run_us=float(np.median(trace.run_us[runs])) - self._copies_ms() * 1e3,
            blocking=self._blocking,
        )
        rounds = tracer.rounds[: len(turns)]
        self.measurement.probes = probe.calibrate(chain, self._probe_ms, rounds, averages)
        self.task.tracing = Tracing(trace.kernels, averages, tracer.graph, tracer.partitions)

    def _copies_ms(self) -> float:
        """What copying inputs and outputs adds to a call. It happens outside any node."""
        extra = [
            statistics.median(turn.calls_ms) - statistics.median(turn.without_copies_ms)
            for turn in self.measurement.turns
            if turn.without_copies_ms
        ]
        return max(statistics.median(extra), 0) if extra else 0.0

    def close(self) -> None:
        self._workers.close()


def _rounded(times_ms: list[float]) -> list[float]:
    return [float(f"{time_ms:.6g}") for time_ms in times_ms]
