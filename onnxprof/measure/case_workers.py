"""One case's pair of workers: one with the profiler off, for latency, and one with it on."""

import contextlib
import math
import statistics
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from msgspec import structs

from onnxprof.errors import InputError
from onnxprof.measure import nvidia, probe
from onnxprof.measure.plan import Plan
from onnxprof.measure.process import WorkerError, WorkerProcess
from onnxprof.measure.timing import device_finished, judge_timing
from onnxprof.measure.trace import Tracing
from onnxprof.measure.trace_reader import read_trace
from onnxprof.model.graph import LOOPS
from onnxprof.results.recording import Fault, Status, Turn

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
# No traced event has been seen to take less than this. It bounds the events of a call with loops.
FASTEST_EVENT_MS = 0.002


@dataclass
class _Tracer:
    worker: WorkerProcess
    graph: Path | None
    partitions: list[tuple[str, list[str]]] | None
    runs_done: int = 0
    runs_allowed: int = 0
    turns: list[range] = field(default_factory=list)
    rounds: list[int] = field(default_factory=list)


class CaseWorkers:
    """Runs one case's turns. Any method may raise `WorkerError`."""

    def __init__(self, plan: Plan, traced: bool, warmup: int | None) -> None:
        self.plan, self.traced = plan, traced
        # What has been measured so far, and what the profiled session saw once it has ended.
        self.measurement = plan.measurement
        self.tracing: Tracing | None = None
        self._interpreter, self._scratch = plan.host.interpreter, plan.host.context.scratch
        self._warmup = warmup
        self._workers = contextlib.ExitStack()
        self._tracer: _Tracer | None = None
        self._call_ms = TURN_MS
        self._bound = False
        self._probe_ms = 0.0

    def _record(self, **fields: Any) -> None:
        self.measurement = structs.replace(self.measurement, **fields)

    def fail(self, error: WorkerError) -> None:
        self.measurement = self.measurement.failed(str(error), error.fault)
        self.close()

    def start(self, group: int) -> None:
        self._recipe = self.plan.recipe
        self._provider = self._recipe.provider
        self._record(started_at=self.measurement.started_at or round(time.time(), 3))
        free_before = nvidia.free_bytes() if self._provider.nvidia else []
        self._timer = self._workers.enter_context(WorkerProcess(self._interpreter))
        with self._timer.awake():
            loaded = self._timer.ask("load", recipe=self._recipe.message())
            self._check_placement([name for name, _ in loaded["partitions"] or ()], "took")
            self._timer.ask("feed", inputs=str(self.plan.inputs))
            first_ms, self._call_ms, _ = self._warm_up(self._timer)
            self._record(
                load_ms=loaded["load_ms"],
                first_run_ms=first_ms,
                runtime=loaded["version"],
                provider_options=loaded["provider_options"],
                peak_rss_mb=self._timer.ask("peak_rss_mb") or _peak_on_windows_mb(loaded["pid"]),
                peak_device_mb=nvidia.held_mb(loaded["pid"], free_before),
            )
            self._bind()
            if self.traced:
                self._load_probe(self._timer, None)
                self._probe_ms = statistics.median(self._timer.ask("run_probe", calls=50))
                self._timer.ask("drop_probe")
        if self.traced:
            self._start_tracer()
        self._record(group=group)

    def _check_placement(self, providers: list[str], verb: str) -> None:
        if providers and self._provider.full_name not in providers:
            # Its times are the CPU's, and must not be shown under the provider's name.
            self._record(turns=[])
            reason = f"{self._provider.name} {verb} none of the model's nodes; all ran elsewhere"
            raise WorkerError(reason, fault=Fault.NO_KERNEL)

    def _run(self, worker: WorkerProcess, calls: int, bound: bool = False) -> list[float]:
        # The timeout is for one call. Many calls get that on top of the time they should take.
        wait_s = self._interpreter.timeout_s + (calls - 1) * self._call_ms / 500
        times_ms: list[float] = worker.ask("run", round(wait_s, 1), calls=calls, bound=bound)
        self._record(inference_s=self.measurement.inference_s + sum(times_ms) / 1e3)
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
        if (device := self._provider.device_memory) is None:
            return
        device_id = int(self._recipe.provider_options.get("device_id", 0))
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
            note = f"No latency without copies on {self._provider.name}: {why}."
            self.measurement = self.measurement.noting(note)

    def _load_probe(self, worker: WorkerProcess, trace: Path | None) -> None:
        files = probe.write_probe(self._scratch)
        # Where each launch waits for the device, that wait is part of the profiler's cost.
        waits = self._provider.blocking_env and not self._provider.compiles
        case = structs.replace(self.plan.case, opt="none")
        own = self.plan.host.recipe(
            files.model, case if waits else structs.replace(case, provider=None)
        )
        prefix = trace and str(trace)
        worker.ask("load_probe", recipe=own.message(), inputs=str(files.inputs), trace=prefix)

    def _start_tracer(self) -> None:
        folder = Path(tempfile.mkdtemp(dir=self._scratch))
        nodes, env = self.plan.runs.graph.nodes, self._provider.blocking_env
        worker = self._workers.enter_context(WorkerProcess(self._interpreter, env))
        graph = None if self._provider.compiles else folder / "kernels.onnx"
        request: dict[str, Any] = {"recipe": self._recipe.message(), "trace": str(folder / "trace")}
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
            events = (len(nodes) + 2) * (3 if loaded["version"].startswith("1.20") else 1)
            if any(node.op in LOOPS for node in nodes):
                events += int(self._call_ms / FASTEST_EVENT_MS)
            tracer.runs_allowed = max(EVENT_BUDGET // events, 8)
            worker.ask("feed", inputs=str(self.plan.inputs))
            tracer.runs_done = self._warm_up(worker, most=tracer.runs_allowed // 8)[2]
            self._load_probe(worker, folder / "probe")
        self._tracer = tracer

    def calls_per_turn(self) -> int:
        return min(max(round(TURN_MS / self._call_ms), 1), MAX_CALLS_PER_TURN)

    def _lead_in(self, calls: int) -> int:
        return 0 if self._call_ms > COLD_CACHE_MS else 1 + min(calls, MAX_CALLS_PER_TURN) // 10

    def time_turn(self, number: int, block: int, start_s: float, calls: int) -> None:
        lead_in = self._lead_in(calls)
        with self._timer.awake():
            whole_ms = self._run(self._timer, lead_in + calls)[lead_in:]
            bound_ms = (
                self._run(self._timer, lead_in + calls, True)[lead_in:] if self._bound else []
            )
        turn = Turn(number, start_s, _rounded(whole_ms), block, _rounded(bound_ms))
        turns = [*self.measurement.turns, turn]
        self._record(status=Status.OK, turns=turns, ended_at=round(time.time(), 3))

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
            self.measurement = self.measurement.noting(
                "No kernel times: its runs write more events than the runtime's profiler can hold."
            )
            return
        self._check_placement([kernel.provider for kernel in trace.kernels], "ran")
        averages = trace.average(turns)
        runs = [run for turn in turns for run in turn]
        timing = judge_timing(
            trace.kernels,
            busy_us=float(np.median(trace.busy_us[runs])),
            run_us=float(np.median(trace.run_us[runs])) - self._copies_ms() * 1e3,
            blocking=bool(self._provider.blocking_env),
        )
        rounds = tracer.rounds[: len(turns)]
        self._record(timing=timing, probes=probe.calibrate(chain, self._probe_ms, rounds, averages))
        self.tracing = Tracing(trace.kernels, averages, tracer.graph, tracer.partitions)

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


def _peak_on_windows_mb(pid: int) -> float | None:
    peak: int | None = getattr(psutil.Process(pid).memory_info(), "peak_wset", None)
    return peak and peak / 1e6


def _rounded(times_ms: list[float]) -> list[float]:
    return [float(f"{time_ms:.6g}") for time_ms in times_ms]
