"""Times kernels by recording timestamps between them, which costs far less than profiling.

For ONNX Runtime, one traced call gives the kernels, their shapes and the optimized graph. A clock
node, which records a timestamp, is then put after each kernel of that graph, and the result is run
with optimization off.
"""

import shutil
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from types import MappingProxyType
from typing import Any

import numpy as np
from msgspec import structs

from onnxprof.errors import InputError
from onnxprof.graph import clock_nodes
from onnxprof.graph.graph import Graph, Node
from onnxprof.results.case import AXES
from onnxprof.results.measurement import Clocking, Measurement
from onnxprof.runtime.devices.providers import CPU
from onnxprof.runtime.plan import Plan
from onnxprof.runtime.timers.optimized_graph import match_kernels, read_optimized
from onnxprof.runtime.timers.trace import Averages, Floats, TracedKernel, Tracing, extreme_samples
from onnxprof.runtime.timers.trace_reader import read_trace
from onnxprof.runtime.workers.calls import CallingWorker
from onnxprof.runtime.workers.process import WorkerError

# A turn has at least this many calls, if they fit into it.
LEAST_CALLS = 8
# If the clocks take more than this share of a call, their cost is measured where they stand.
MUTING_SHARE = 0.02
# This stands in for a clock's cost until the first turn has measured it.
USUAL_CLOCK_MS = 0.0007
# In PyTorch, clocks are numbered as they run. The first two time what is outside the module.
FIRST_STRETCH = 2
Finished = tuple[Measurement, Tracing | None]


class ClockTimer:
    """Base class that collects kernel times from a worker whose model records timestamps."""

    env: Mapping[str, str] = MappingProxyType({})
    on_device = False
    _worker: CallingWorker

    def __init__(self, plan: Plan) -> None:
        self._plan, self._clocks, self._disturbed_turns = plan, 0, 0
        self._kernels: list[TracedKernel] = []
        # For each undisturbed turn: the cost of its clocks, and the time of each kernel.
        self._turns: list[Clocking] = []
        self._times_us: list[Any] = []

    @property
    def clean_turns(self) -> int:
        return len(self._turns)

    def _read_clocks(self, lead_in: int, calls: int, muting: bool = False) -> Any:
        """Run the model `calls` times after `lead_in` warm-ups. Return its timestamp readings.

        These are the mean µs before each timestamp, or None if other programs disturbed every call.
        """
        worker, count = self._worker, lead_in + calls * (1 + muting)
        request = {"lead_in": lead_in, "count": calls, "clocks": self._clocks, "muting": muting}
        readings, spent_s = worker.ask("clocks.turn", worker.wait_s(count), **request)
        worker.inference_s += spent_s
        return readings

    def finish(self, measurement: Measurement, wait_s: float | None) -> Finished:
        if not self._turns and not self._disturbed_turns:
            return measurement, None
        turns = {"clockings": list(self._turns), "disturbed_turns": self._disturbed_turns}
        times_us = np.reshape(self._times_us, (-1, len(self._kernels)))
        return self._results(structs.replace(measurement, **turns), times_us, wait_s)

    def _results(self, measured: Measurement, times_us: Floats, wait_s: float | None) -> Finished:
        raise NotImplementedError


class NodeClocks(ClockTimer):
    """Times ONNX Runtime's CPU kernels by inserting a clock (timestamp) node after each one.

    `start` raises `WorkerError` if that is not possible for the model.
    """

    def __init__(self, plan: Plan, restarts: bool) -> None:
        """Set up the timer. With `restarts`, keep the timestamped model's file for new workers."""
        super().__init__(plan)
        self._restarts, self._muting = restarts, False
        self._folder = Path(tempfile.mkdtemp(dir=plan.host.context.scratch))
        # For each undisturbed turn, how often each clock ran in a call.
        self._counts: list[Any] = []

    def start(self, worker: CallingWorker) -> None:
        if "PARALLEL" in self._plan.config.session_options.get("execution_mode", ""):
            raise WorkerError("they cannot time kernels that run side by side")
        self._worker = worker
        worker.ask("feed", **self._plan.feed())
        try:
            if not self._kernels:
                self._build()
        except (WorkerError, OSError):
            # On a full disk, the method that takes over needs the room.
            shutil.rmtree(self._folder, ignore_errors=True)
            raise
        try:
            self._reload_ms = worker.ask("load", config=self._config(), clocks=True)["load_ms"]
        except WorkerError as error:
            if not error.recoverable:
                raise
            # The runtime's own words would call the model invalid, and it is the copy that is.
            raise WorkerError(
                "the runtime refused onnxprof's copy with clocks, as it does where a kernel's "
                "output is a sequence or a map. That is no fault of your model"
            ) from error
        order = [number for number in worker.ask("clocks.order") if number in self._kernel_after]
        if [self._kernel_after[number] for number in order] != self._ending_order:
            raise WorkerError("with clocks, the runtime ran its kernels in another order")
        # The second call allocates too: the runtime plans its memory from the first.
        self._read_clocks(0, 1)
        if not self._restarts:
            shutil.rmtree(self._folder, ignore_errors=True)
        ticks = len(order) + clock_nodes.CHAIN_CLOCKS
        self._muting = self._muting or ticks * USUAL_CLOCK_MS > MUTING_SHARE * worker.call_ms

    def _config(self) -> dict[str, Any]:
        config = self._plan.config
        unoptimized = next(axis for axis in AXES if axis.name == "opt").session_options("none")
        options = {k: v for k, v in config.session_options.items() if "external_init" not in k}
        config = replace(config, model=self._folder / "clocked.onnx", data_folder=None)
        return replace(config, session_options={**options, **unoptimized}).message()

    def _build(self) -> None:
        """Profile one call, and save the optimized graph with a timestamp after each kernel."""
        saved, worker = self._folder / "optimized.onnx", self._worker
        request: dict[str, Any] = {"trace": str(self._folder / "trace"), "graph": str(saved)}
        apart = self._plan.weights_apart
        worker.ask("load", config=self._plan.config.message(), **request, weights_apart=apart)
        worker.run(1)
        try:
            trace = read_trace(Path(worker.ask("end_profiling")[0]))
            proto, self._graph = read_optimized(saved)
        except InputError as error:
            raise WorkerError(str(error)) from error
        if not trace.kernels or trace.truncated:
            raise WorkerError("one call could not be traced")
        node_of = self._number(trace.kernels, self._graph)
        self._ending_order = list(dict.fromkeys(trace.event_kernel.tolist()))
        clock_nodes.add_clocks(proto, [node_of[kernel] for kernel in self._ending_order])
        saved.unlink()
        (self._folder / "clocked.onnx").write_bytes(proto.SerializeToString())
        self._kernels = trace.kernels

    def _number(self, kernels: list[TracedKernel], graph: Graph) -> dict[int, int]:
        """Work out which kernel each timestamp node times, and store that in the timer.

        Return {index in `kernels`: index in `graph.nodes`}.
        """
        nodes = match_kernels(kernels, graph)
        if None in nodes:
            raise WorkerError("a kernel that ran is not in the graph that the runtime saved")
        kernel_of = {node: index for index, node in enumerate(nodes)}
        self._clocks = clock_nodes.clock_after(len(graph.nodes))
        self._kernel_after: dict[int, int] = {}
        # The clocks that are no kernel's own keep an index past the last kernel.
        self._billed = np.full(self._clocks, len(kernels))
        for index, node in enumerate(graph.nodes):
            if node in kernel_of:
                self._kernel_after[clock_nodes.clock_after(index)] = kernel_of[node]
            # A branch that the traced call did not take counts as its owner's time.
            owner: Node | None = node
            while owner and owner not in kernel_of:
                owner = owner.owner
            numbers = [clock_nodes.clock_after(index), clock_nodes.clock_inside(index)]
            self._billed[numbers] = kernel_of.get(owner, len(kernels))
        return {kernel_of[node]: i for i, node in enumerate(graph.nodes) if node in kernel_of}

    def turn(self, number: int, restart: int, calls: int, lead_in: bool = True) -> None:
        first = 0
        if lead_in:
            calls = min(max(calls, LEAST_CALLS), self._worker.calls_per_turn())
            first = self._worker.lead_in(calls)
        muting = self._muting and calls > 1
        readings = self._read_clocks(first, calls // 2 if muting else calls, muting)
        if readings is None:
            self._disturbed_turns += 1
            return
        us, counts = np.array(readings["us"]), np.array(readings["counts"])
        clock_us = cost_of_a_clock(readings)
        all_clocks_us = us[clock_nodes.CHAIN] / clock_nodes.CHAIN_CLOCKS * counts.sum()
        self._muting = bool(all_clocks_us > MUTING_SHARE * us.sum())
        call_us = us[clock_nodes.START] + us[clock_nodes.RETURN] - clock_us
        self._turns.append(Clocking(number, round(clock_us, 4), round(float(call_us), 3), restart))
        self._times_us.append(self._by_kernel(us))
        self._counts.append(counts)

    def _results(self, measured: Measurement, times_us: Floats, wait_s: float | None) -> Finished:
        width = len(self._kernels)
        counts = np.mean(self._counts, axis=0) if self._counts else np.zeros(self._clocks)
        calls = np.zeros(width) if self._counts else np.ones(width)
        for number, kernel in self._kernel_after.items():
            calls[kernel] += counts[number]
        others = np.maximum(self._by_kernel(counts) - calls, 0)
        averages, extremes = Averages(times_us, calls, others), extreme_samples(measured)
        reload_ms = round(self._reload_ms, 3)
        finished = structs.replace(measured, timing="host", reload_ms=reload_ms, extremes=extremes)
        extremes_us = self._times_of(extremes, wait_s) if extremes else None
        return finished, Tracing(self._kernels, averages, self._graph, extremes_us=extremes_us)

    def _times_of(self, samples: tuple[int, int], wait_s: float | None) -> Floats | None:
        """Return each kernel's µs on the two input samples, by index, less timer overhead."""
        if not (readings := self._worker.ask("clocks.of_samples", wait_s, samples=samples)):
            return None
        clock_us = np.median([turn.clock_us for turn in self._turns])
        corrected_us = [np.array(us) - np.array(counts) * clock_us for us, counts in readings]
        return np.array([self._by_kernel(us) for us in corrected_us])

    def _by_kernel(self, by_clock: Any) -> Any:
        """Add up the intervals between timestamps into one time for each kernel."""
        return np.bincount(self._billed, by_clock, len(self._kernels) + 1)[:-1]


class ModuleClocks(ClockTimer):
    """Times a PyTorch module's submodules, by a timestamp at each `forward`'s start and end.

    Each interval between two timestamps counts as a kernel of the innermost running module.
    """

    def start(self, worker: CallingWorker) -> None:
        self._worker, config = worker, self._plan.config
        worker.ask("feed", **self._plan.feed())
        worker.ask("load", config=config.message(), clocks=True)
        trace = worker.ask("backend.trace")
        self._clock_us, self._kernels = round(trace["clock_us"], 4), []
        running: list[tuple[str, str]] = []
        for entered in trace["entered"][:-1]:
            running = [*running, entered] if entered else running[:-1]
            self._kernels.append(TracedKernel(*running[-1], config.provider.full_name, [], []))
        self._clocks = FIRST_STRETCH + len(self._kernels)
        self._read_clocks(0, 1)

    def _read_clocks(self, lead_in: int, calls: int, muting: bool = False) -> Any:
        readings = super()._read_clocks(lead_in, calls, muting)
        if readings and not np.allclose(readings["counts"], 1):
            raise WorkerError("the module calls other parts for other inputs, unlike its export")
        return readings

    def turn(self, number: int, restart: int, calls: int, lead_in: bool = True) -> None:
        if not (readings := self._read_clocks(self._worker.lead_in(calls) * lead_in, calls)):
            self._disturbed_turns += 1
            return
        call_us = round(sum(readings["us"][:FIRST_STRETCH]) - self._clock_us, 3)
        self._turns.append(Clocking(number, self._clock_us, call_us, restart))
        self._times_us.append(readings["us"][FIRST_STRETCH:])

    def _results(self, measured: Measurement, times_us: Floats, wait_s: float | None) -> Finished:
        averages = Averages(times_us, np.ones(len(self._kernels)), np.zeros(len(self._kernels)))
        on_cpu = self._plan.config.provider_options["device"] == CPU.name
        finished = structs.replace(measured, timing="host" if on_cpu else "synchronised")
        return finished, Tracing(self._kernels, averages)


def cost_of_a_clock(turn: dict[str, Any]) -> float:
    """Return the overhead in µs of one timestamp node, from one turn's timestamp readings."""
    in_chain_us = float(turn["us"][clock_nodes.CHAIN] / clock_nodes.CHAIN_CLOCKS)
    if "muting_saves_us" not in turn:
        return in_chain_us
    # Between real kernels the call into Python is slower than in the chain, as caches are colder.
    not_muted = (clock_nodes.RETURN, clock_nodes.FIRST_MARK, clock_nodes.LAST_MARK)
    python_us = turn["muting_saves_us"] / (sum(turn["counts"]) - len(not_muted))
    dispatch_us = (turn["between_marks_us"] - in_chain_us) / clock_nodes.CHAIN_CLOCKS
    return float(python_us + max(dispatch_us, 0))
