"""Kernel times from the runtime's profiler, for wherever clock nodes cannot go."""

import contextlib
import shutil
import statistics
import tempfile
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from msgspec import structs

from onnxprof.errors import InputError
from onnxprof.graph.graph import LOOPS, Graph
from onnxprof.results.measurement import Measurement, Timing
from onnxprof.runtime.devices.providers import is_cpu
from onnxprof.runtime.plan import Plan
from onnxprof.runtime.timers import overhead
from onnxprof.runtime.timers.device_times import Records, join
from onnxprof.runtime.timers.node_times import plain_timing
from onnxprof.runtime.timers.optimized_graph import read_optimized
from onnxprof.runtime.timers.trace import Trace, Traced, Tracing, extreme_samples
from onnxprof.runtime.timers.trace_reader import read_trace
from onnxprof.runtime.workers.calls import CallingWorker
from onnxprof.runtime.workers.process import WorkerError

# A quarter of the runtime's cap, and about 150 MB of trace.
EVENT_BUDGET = 250_000
# The event budget is spread so that it lasts for this many turns.
TRACED_TURNS = 60
# No traced event has been seen to take less than this. It bounds the events of a call with loops.
FASTEST_EVENT_MS = 0.002
PLAIN_OVERHEAD_CALLS = 50


class Tracer:
    """Times one case's kernels. Any method may raise `WorkerError`."""

    def __init__(self, plan: Plan, warmup: int | None, on_device: bool) -> None:
        """With `on_device`, the times come from CUPTI. Otherwise launches are made to block."""
        self._plan, self._warmup, self._provider = plan, warmup, plan.config.provider
        self.on_device = on_device
        self.env = {} if on_device else self._provider.blocking_env
        self._graph: Graph | None = None
        # What the workers of earlier restarts saw.
        self._earlier: Tracing | None = None

    def start(self, worker: CallingWorker) -> None:
        self._worker, plan = worker, self._plan
        folder = Path(tempfile.mkdtemp(dir=plan.host.context.scratch))
        self._records = folder / "records.json"
        if self.on_device:
            worker.ask("record_activity")
        loaded = self._load(folder)
        self._partitions = loaded["partitions"]
        # Up to 1.20 each node writes three events.
        nodes = plan.runs.graph.nodes
        events = (len(nodes) + 2) * (3 if loaded["version"].startswith("1.20") else 1)
        if any(node.op in LOOPS for node in nodes):
            events += int(worker.call_ms / FASTEST_EVENT_MS)
        self._allowed = max(EVENT_BUDGET // (events * len(plan.weights)), 8)
        worker.ask("feed", **plan.feed())
        self._bound = self._provider.nvidia and self._bind(folder)
        worker.warm_up(self._warmup, self._allowed // 8, self._bound)
        self._load_overhead_model(None)
        self._probe_ms = statistics.median(
            worker.ask("run_overhead_model", calls=PLAIN_OVERHEAD_CALLS)
        )
        self._load_overhead_model(folder / "probe")
        # For each turn: its round, its restart, and its undisturbed runs.
        self._turns: list[tuple[int, int, list[int]]] = []
        self._all_runs: list[list[int]] = []

    def _bind(self, folder: Path) -> bool:
        """With inputs and outputs on the device, a run holds nothing but its nodes."""
        try:
            self._worker.ask("bind")
            self._worker.run(1, bound=True)
        except WorkerError as error:
            if error.fatal or error.out_of_memory:
                raise
            # The trace is to hold only runs that were counted, so it starts again.
            self._load(folder)
            return False
        return True

    def _load(self, folder: Path) -> Any:
        # A replayed call has no nodes to trace, and runs the same kernels as any other.
        request = {
            "config": self._plan.config.without_replay().message(),
            "trace": str(folder / "trace"),
        }
        if self._provider.compiles or self._graph:
            return self._worker.ask("load", None, **request)
        (saved := folder / "graph" / "kernels.onnx").parent.mkdir()
        try:
            loaded = self._worker.ask("load", None, **request, graph=str(saved), weights_apart=True)
        except WorkerError as error:
            if error.fatal or error.out_of_memory:
                raise
            return self._worker.ask("load", None, **request)
        with contextlib.suppress(InputError):
            self._graph = read_optimized(saved)[1]
        shutil.rmtree(saved.parent, ignore_errors=True)
        return loaded

    def _load_overhead_model(self, trace: Path | None) -> None:
        host, case = self._plan.host, structs.replace(self._plan.case, opt="none")
        files = overhead.write_overhead_model(host.context.scratch)
        probe_config = host.config(files.model, structs.replace(case, provider=None))
        self._worker.ask(
            "load_overhead_model",
            config=probe_config.message(),
            inputs=str(files.inputs),
            trace=trace and str(trace),
        )

    def turn(self, number: int, restart: int, calls: int, lead_in: bool = True) -> None:
        worker = self._worker
        calls = min(calls, max(self._allowed // TRACED_TURNS, 1))
        first = worker.calls_made + (worker.lead_in(calls) if lead_in else 0)
        if first + calls > self._allowed:
            return
        with worker.awake():
            timings = worker.run(calls, first - worker.calls_made, self._bound)
            worker.ask("run_overhead_model", calls=overhead.CALLS_PER_TURN)
        clean = [first + i for i in range(calls) if i not in (timings.disturbed or ())]
        self._turns.append((number, restart, self._runs_of(clean)))
        self._all_runs.append(self._runs_of(range(first, first + calls)))

    def _runs_of(self, passes: Iterable[int]) -> list[int]:
        """The trace has a run for each sample of a pass."""
        samples = len(self._plan.weights)
        return [each * samples + sample for each in passes for sample in range(samples)]

    @property
    def clean_turns(self) -> int:
        return sum(bool(runs) or self.on_device for _, _, runs in self._turns)

    def finish(
        self, measurement: Measurement, wait_s: float | None
    ) -> tuple[Measurement, Tracing | None]:
        """End profiling, and add this restart's turns to those of earlier ones."""
        if not self._turns:
            return measurement, self._earlier
        trace, chain = self._read(wait_s)
        timed = self._turns
        if self.on_device and not any(map(_computes_on_cpu, trace.kernels)):
            # A busy host delays launches, but does not change how long the device works on each.
            timed = [(*t[:2], t[2] or runs) for t, runs in zip(timed, self._all_runs, strict=True)]
        # A trace that was cut off lacks its last runs.
        held = [turn for turn in timed if max(turn[2], default=0) < len(trace.run_us)]
        if not held or not trace.kernels:
            note = (
                "No kernel times: its runs write more events than the runtime's profiler can hold."
            )
            return measurement.noting(*[note] * trace.truncated), self._earlier
        busy_us: dict[int, float] = {}
        if self.on_device and any(turn[2] for turn in held):
            wanted = [run for turn in held for run in turn[2]]
            joined = join(trace, self._read_records(), wanted, len(self._plan.weights))
            trace, busy_us = joined.trace, joined.busy_us
            held = [(*turn[:2], [run for run in turn[2] if run in busy_us]) for turn in held]
        clean = {position: turn for position, turn in enumerate(held) if turn[2]}
        # With no clean turn there are no times, but any run still shows which kernels ran.
        runs = [turn[2] for turn in clean.values()] or [[len(trace.run_us) - 1]]
        averages, extremes = trace.average(runs, True, self._plan.weights), None
        tracing = Tracing(trace.kernels, averages, self._graph, self._partitions)
        if clean and (extremes := extreme_samples(measurement)):
            count = len(self._plan.weights)
            of_each = [
                [r for turn_runs in runs for r in turn_runs if r % count == each]
                for each in extremes
            ]
            if all(of_each) and extremes[0] != extremes[1]:
                tracing = replace(tracing, extremes_us=trace.average(of_each).self_us)
        times_us = averages.self_us[: len(clean)]
        if earlier := self._earlier:
            if [k.op_type for k in earlier.kernels] != [k.op_type for k in trace.kernels]:
                return measurement, earlier
            times_us = np.vstack([earlier.averages.self_us, times_us])
        self._earlier = tracing.with_turns(times_us)
        turns = {position: turn[:2] for position, turn in clean.items()}
        timing, launch_us = self._timing(trace)
        probes = [
            structs.replace(
                each,
                launch_us=round(launch_us, 3),
                device_busy_us=round(statistics.median(busy_us[r] for r in turn_runs), 3)
                if busy_us
                else None,
            )
            for each, turn_runs in zip(
                overhead.calibrate(chain, self._probe_ms, turns, averages), runs, strict=False
            )
        ]
        return structs.replace(
            measurement,
            timing=timing,
            extremes=extremes,
            overheads=[*measurement.overheads, *probes],
            disturbed_turns=measurement.disturbed_turns + len(held) - len(clean),
        ), self._earlier

    def _read(self, wait_s: float | None) -> list[Trace]:
        if self.on_device:
            self._worker.ask("save_activity", wait_s, path=str(self._records))
        paths = [Path(path) for path in self._worker.ask("end_profiling", wait_s)]
        self._worker.close()
        try:
            return [read_trace(path) for path in paths]
        except InputError as error:
            raise WorkerError(f"its trace is unreadable: {error}") from error
        finally:
            for path in paths:
                path.unlink()

    def _read_records(self) -> Records:
        records = msgspec.json.decode(self._records.read_bytes(), type=Records)
        self._records.unlink()
        return records

    def _timing(self, trace: Trace) -> tuple[Timing, float]:
        """What the node times mean, and what waiting adds to each launch."""
        if timing := plain_timing(trace.kernels):
            return timing, 0.0
        blocking = self._plan.host.blocking(self._provider.name)
        return "synchronised" if blocking.waits else "launch", blocking.launch_us


def _computes_on_cpu(kernel: Traced) -> bool:
    return is_cpu(kernel.provider) and not kernel.shape_arithmetic
