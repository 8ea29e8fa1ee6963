"""Times kernels with ONNX Runtime's profiler, where timestamp nodes cannot be inserted."""

import contextlib
import shutil
import statistics
import tempfile
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np
from msgspec import structs

from onnxprof.errors import InputError
from onnxprof.graph.graph import LOOPS, Graph
from onnxprof.results.measurement import Measurement, ProfilerOverhead, Quickest, enough_clean
from onnxprof.runtime.devices.providers import is_cpu
from onnxprof.runtime.plan import Plan
from onnxprof.runtime.timers import overhead, quickest
from onnxprof.runtime.timers.device_times import Records, join
from onnxprof.runtime.timers.optimized_graph import read_optimized
from onnxprof.runtime.timers.trace import (
    Finished,
    Floats,
    Trace,
    TracedKernel,
    Tracing,
    extreme_samples,
    plain_timing,
)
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
TRUNCATED = "No kernel times: its runs write more events than the runtime's profiler can hold."


class _TracedTurn(NamedTuple):
    # The turn's place among this worker's turns, its round and its restart.
    position: int
    round: int
    restart: int
    # The trace's runs that count, which are the undisturbed ones, and all of the turn's runs.
    runs: list[int]
    all_runs: list[int]


class Tracer:
    """Times one case's kernels from a trace. Any method may raise `WorkerError`."""

    def __init__(self, plan: Plan, warmup: int | None, on_device: bool) -> None:
        """Set up the timer to use CUPTI if `on_device`, and otherwise synchronous launches."""
        self._plan, self._warmup, self._provider = plan, warmup, plan.config.provider
        self.on_device, self._shares_gpu = on_device, False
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
        plain_ms = worker.ask("run_overhead_model", calls=PLAIN_OVERHEAD_CALLS)
        self._plain_overhead_ms = statistics.median(plain_ms)
        self._load_overhead_model(str(folder / "overhead"))
        self._turns: list[_TracedTurn] = []

    def _bind(self, folder: Path) -> bool:
        """Try to bind inputs and outputs to the device, so that a traced run has no copies."""
        try:
            self._worker.ask("bind")
            self._worker.run(1, bound=True)
        except WorkerError as error:
            if not error.recoverable:
                raise
            # The trace is to hold only runs that were counted, so it starts again.
            self._load(folder)
            return False
        return True

    def _load(self, folder: Path) -> Any:
        """Load the model with profiling on, and read its optimized graph if that can be saved."""
        # A replayed call has no nodes to trace, and runs the same kernels as any other.
        config = self._plan.config.without_binding().message()
        load = partial(self._worker.ask, "load", config=config, trace=str(folder / "trace"))
        if self._provider.compiles or self._graph:
            return load()
        (saved := folder / "graph" / "kernels.onnx").parent.mkdir(exist_ok=True)
        try:
            loaded = load(graph=str(saved), weights_apart=True)
        except WorkerError as error:
            if not error.recoverable:
                raise
            return load()
        with contextlib.suppress(InputError):
            self._graph = read_optimized(saved)[1]
        shutil.rmtree(saved.parent, ignore_errors=True)
        return loaded

    def _load_overhead_model(self, trace: str | None) -> None:
        host, case = self._plan.host, structs.replace(self._plan.case, opt="none", provider=None)
        model, inputs = overhead.write_overhead_model(host.context.scratch)
        config = host.config(model, case).message()
        self._worker.ask("load_overhead_model", config=config, inputs=str(inputs), trace=trace)

    def turn(self, number: int, restart: int, calls: int, lead_in: bool = True) -> None:
        worker = self._worker
        calls = min(calls, max(self._allowed // TRACED_TURNS, 1))
        if self.needs_more_calls and not self._plan.host.settings.runs:
            calls = min(quickest.calls_per_turn(worker.call_ms), self._allowed - worker.calls_made)
            lead_in = False
        # Half of the trace is kept for the timed calls.
        worker.warm_gpu(self._bound, until_call=self._allowed // 2)
        first = worker.calls_made + (worker.lead_in(calls) if lead_in else 0)
        if first + calls > self._allowed:
            return
        with worker.awake():
            timings = worker.turn(calls, first - worker.calls_made, self._bound)
            worker.ask("run_overhead_model", calls=overhead.CALLS_PER_TURN)
        self._shares_gpu |= bool(timings.gpu and timings.gpu.other_jobs)
        clean = [first + i for i in range(calls) if i not in (timings.disturbed or ())]
        runs, all_runs = self._runs_of(clean), self._runs_of(range(first, first + calls))
        self._turns.append(_TracedTurn(len(self._turns), number, restart, runs, all_runs))

    def _runs_of(self, passes: Iterable[int]) -> list[int]:
        """Return the indices of the runs in these passes. A pass runs each input sample once."""
        samples = len(self._plan.weights)
        return [number * samples + sample for number in passes for sample in range(samples)]

    @property
    def clean_turns(self) -> int:
        return sum(bool(turn.runs) or self.on_device for turn in self._turns)

    @property
    def needs_more_calls(self) -> bool:
        """Whether other programs disturb the calls, and their quickest times are not yet sure."""
        calls = sum(len(turn.all_runs) for turn in self._turns) // len(self._plan.weights)
        has_room = self._worker.calls_made < self._allowed
        lacks = self._turns and not enough_clean(self.clean_turns, len(self._turns))
        return bool(lacks) and has_room and calls < quickest.ENOUGH_CALLS

    def finish(self, measurement: Measurement, wait_s: float | None) -> Finished:
        """End profiling, and return the updated measurement and the kernel times.

        The times include those from this case's earlier worker processes.
        """
        if not self._turns:
            return measurement, self._earlier
        (trace, chains), turns, weights = self._read(wait_s), self._turns, self._plan.weights
        only_on_device = self.on_device and not any(map(_computes_on_cpu, trace.kernels))
        if only_on_device and not self._shares_gpu:
            # A busy host delays launches, but does not change how long the device works on each.
            turns = [turn._replace(runs=turn.runs or turn.all_runs) for turn in turns]
        # A trace that was cut off lacks its last runs.
        turns = [turn for turn in turns if max(turn.all_runs) < len(trace.run_us)]
        if not turns or not trace.kernels:
            return measurement.noting(*[TRUNCATED] * trace.truncated), self._earlier
        disturbed = sum(not turn.runs for turn in turns)
        is_busy = not self._plan.is_peak and not enough_clean(len(turns) - disturbed, len(turns))
        if is_busy:
            all_runs = [run for turn in turns for run in turn.all_runs]
            turns = [self._least_disturbed(turns, chains)._replace(runs=all_runs)]
        busy_us: dict[int, float] = {}
        if self.on_device and (wanted := [run for turn in turns for run in turn.runs]):
            records = msgspec.json.decode(self._records.read_bytes(), type=Records)
            self._records.unlink()
            trace, busy_us = join(trace, records, wanted, len(weights))
            turns = [turn._replace(runs=[r for r in turn.runs if r in busy_us]) for turn in turns]
        clean = [turn for turn in turns if turn.runs]
        # With no clean turn there are no times, but any run still shows which kernels ran.
        runs = [turn.runs for turn in clean] or [[len(trace.run_us) - 1]]
        averages = trace.average(runs, True, weights)
        times_us, described = averages.self_us[: len(clean)], None
        if is_busy and clean:
            times_us, described = self._quickest(trace, clean[0].runs)
        if earlier := self._earlier:
            if [k.op_type for k in earlier.kernels] != [k.op_type for k in trace.kernels]:
                return measurement, earlier
            times_us = np.vstack([earlier.averages.self_us, times_us])
        extremes = extreme_samples(measurement) if clean and not is_busy else None
        extremes_us = self._times_of(extremes, trace, clean) if extremes else None
        so_far = replace(averages, self_us=times_us)
        self._earlier = Tracing(trace.kernels, so_far, self._graph, self._partitions, extremes_us)
        timing, launch_us = plain_timing(trace.kernels), 0.0
        if not timing:
            blocking = self._plan.host.blocking(self._provider.name)
            timing, launch_us = "synchronised" if blocking.waits else "launch", blocking.launch_us
        overheads = list(measurement.overheads)
        for row, turn in enumerate(clean):
            costs = overhead.calibrate(chains, self._plain_overhead_ms, turn.position)
            costs.update(model_gap_us=averages.gap_us[row], body_gap_us=averages.body_gap_us[row])
            costs.update(launch_us=launch_us)
            if busy_us:
                costs.update(device_busy_us=statistics.median(busy_us[run] for run in turn.runs))
            fields: dict[str, Any] = {name: round(float(us), 3) for name, us in costs.items()}
            overheads.append(ProfilerOverhead(turn.round, restart=turn.restart, **fields))
        disturbed = measurement.disturbed_turns + max(disturbed, len(turns) - len(clean))
        fields = {"timing": timing, "extremes": extremes, "overheads": overheads}
        fields["quickest"] = described or measurement.quickest
        return structs.replace(measurement, **fields, disturbed_turns=disturbed), self._earlier

    def _least_disturbed(self, turns: list[_TracedTurn], chains: Trace) -> _TracedTurn:
        """Return the turn whose calibration of the profiler's overhead was least disturbed."""
        by_turn = chains.run_us[: len(self._turns) * overhead.CALLS_PER_TURN]
        totals_us = by_turn.reshape(len(self._turns), -1).sum(axis=1)
        return min(turns, key=lambda turn: totals_us[turn.position])

    def _quickest(self, trace: Trace, runs: list[int]) -> tuple[Floats, Quickest]:
        """Return a row with each kernel's quickest time in the runs, and how sure that is."""
        weights, samples = self._plan.weights, len(self._plan.weights)
        passes = [run // samples for run in runs if run % samples == samples - 1]
        halves = [self._runs_of(passes[first::2]) for first in (0, 1)]
        halves_us = np.array([trace.least_us(half, weights) for half in halves if half])
        least_us = trace.least_us(self._runs_of(passes), weights)
        return least_us[None], quickest.summarize(len(passes), halves_us)

    def _times_of(
        self, samples: tuple[int, int], trace: Trace, turns: list[_TracedTurn]
    ) -> Floats | None:
        """Return each kernel's mean µs for each of the two input samples with these indices.

        Return None if other programs disturbed every run of either sample.
        """
        count, runs = len(self._plan.weights), [run for turn in turns for run in turn.runs]
        by_sample = [[run for run in runs if run % count == sample] for sample in samples]
        usable = all(by_sample) and samples[0] != samples[1]
        return trace.average(by_sample).self_us if usable else None

    def _read(self, wait_s: float | None) -> list[Trace]:
        """Stop the worker, and return the model's trace and the overhead calibration trace."""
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


def _computes_on_cpu(kernel: TracedKernel) -> bool:
    return is_cpu(kernel.provider) and not kernel.shape_arithmetic
