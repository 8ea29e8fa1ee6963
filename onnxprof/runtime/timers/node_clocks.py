"""Times ONNX Runtime's CPU kernels with a clock node, which records a timestamp, after each.

One traced call gives the kernels, their shapes and the optimized graph. The clock nodes are put
into that graph, and the result is run with optimization off.
"""

import contextlib
import shutil
import tempfile
import weakref
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from msgspec import structs

from onnxprof.errors import InputError
from onnxprof.graph import clock_nodes
from onnxprof.graph.graph import Graph, Node
from onnxprof.results.case import AXES
from onnxprof.results.measurement import Measurement
from onnxprof.runtime.plan import Plan
from onnxprof.runtime.session_config import LOAD_FORMAT
from onnxprof.runtime.timers.clocks import ClockTimer
from onnxprof.runtime.timers.optimized_graph import match_kernels, read_optimized
from onnxprof.runtime.timers.trace import (
    Averages,
    Finished,
    Floats,
    TracedKernel,
    Tracing,
    extreme_samples,
)
from onnxprof.runtime.timers.trace_reader import read_trace
from onnxprof.runtime.workers.calls import TURN_MS, CallingWorker
from onnxprof.runtime.workers.process import WorkerError

# A turn has at least this many calls, if they fit into it.
MIN_CALLS, KERNEL_TURN_MS = 8, 50.0
# If the clocks take more than this share of a call, their cost is measured by muting them.
MUTING_SHARE = 0.02
# This stands in for a clock's cost until the first turn has measured it.
USUAL_CLOCK_MS = 0.0007


class _ClockedCopy:
    """The model with clocks, which the cases of one session config share, as in a batch sweep.

    Its files are removed once no timer holds this object.
    """

    def __init__(self, scratch: Path) -> None:
        self.folder = Path(tempfile.mkdtemp(dir=scratch))
        weakref.finalize(self, shutil.rmtree, self.folder, ignore_errors=True)
        self.path = self.folder / "clocked.onnx"
        # The optimized graph without its clocks, once the file is written.
        self.graph: Graph | None = None


_COPIES = weakref.WeakValueDictionary[str, _ClockedCopy]()


class NodeClocks(ClockTimer):
    """Times ONNX Runtime's CPU kernels by inserting a clock (timestamp) node after each one.

    `start` raises `WorkerError` if that is not possible for the model.
    """

    def __init__(self, plan: Plan, restarts: bool) -> None:
        """Set up the timer. With `restarts`, keep the timestamped model's file for new workers."""
        super().__init__(plan)
        self._restarts, self._muting = restarts, False
        key = repr((plan.host.context.scratch, plan.host.interpreter, plan.config.message()))
        copy = _COPIES[key] = _COPIES.get(key) or _ClockedCopy(plan.host.context.scratch)
        self._copy: _ClockedCopy | None = copy

    def start(self, worker: CallingWorker) -> None:
        if "PARALLEL" in self._plan.config.session_options.get("execution_mode", ""):
            raise WorkerError("they cannot time kernels that run in parallel")
        self._worker, copy, order = worker, self._copy, None
        assert copy
        worker.ask("feed", **self._plan.feed())
        # A slow model skips a reload and a warm-up call, which hardly changes its times.
        is_slow = worker.call_ms > TURN_MS and not self._plan.host.settings.runs
        if not copy.graph:
            self._build(copy)
        elif not self._kernels:
            order = self._load(copy, trace=str(copy.folder / "trace"))
            self._read_kernels(copy.graph)
        # Once it has been traced, a session's thread pool goes on taking statistics.
        if not (order and is_slow):
            order = self._load(copy)
        order = [number for number in order if number in self._kernel_after]
        if [self._kernel_after[number] for number in order] != self._ending_order:
            raise WorkerError("with them, the runtime ran its kernels in another order")
        # The second call allocates too: the runtime plans its memory from the first. For a slow
        # model that is the first turn, which the mean of the typical turns leaves out.
        if not is_slow and self._plan.needs_latency:
            worker.ask("clocks.order")
        self._copy = copy if self._restarts else None
        ticks = len(order) + clock_nodes.CHAIN_CLOCKS
        self._muting = self._muting or ticks * USUAL_CLOCK_MS > MUTING_SHARE * worker.call_ms

    def _load(self, copy: _ClockedCopy, **tracing: Any) -> list[int]:
        """Load the copy with clocks, call it once, and return the clocks' ids in running order."""
        config = self._plan.config
        unoptimized = next(axis for axis in AXES if axis.name == "opt").session_options("none")
        options = {k: v for k, v in config.session_options.items() if "external_init" not in k}
        options.pop(LOAD_FORMAT, None)
        config = replace(config, model=copy.path, data_folder=None)
        message = replace(config, session_options={**options, **unoptimized}).message()
        try:
            loaded = self._worker.ask("load", config=message, clocks=True, **tracing)
        except WorkerError as error:
            if not error.recoverable:
                raise
            # The runtime's message would blame the user's model, but only the copy is invalid.
            raise WorkerError(
                "the runtime refused the copy that has them, as it does where a kernel's "
                "output is a sequence or a map. That is no fault of your model"
            ) from error
        self._reload_ms = loaded["load_ms"]
        return list(self._worker.ask("clocks.order"))

    def _build(self, copy: _ClockedCopy) -> None:
        """Profile one call, and save the optimized graph with a timestamp after each kernel."""
        saved, worker = copy.folder / "optimized.onnx", self._worker
        request: dict[str, Any] = {"trace": str(copy.folder / "trace"), "graph": str(saved)}
        request["weights_apart"] = self._plan.weights_apart
        try:
            worker.ask("load", config=self._plan.config.message(), **request)
            worker.run(1)
            proto, graph = read_optimized(saved)
            clock_nodes.add_clocks(proto, self._read_kernels(graph))
            saved.unlink()
            copy.path.write_bytes(proto.SerializeToString())
        except (WorkerError, InputError, OSError) as error:
            # On a full disk, the method that takes over needs the room.
            for file in copy.folder.iterdir():
                with contextlib.suppress(OSError):
                    file.unlink()
            if isinstance(error, InputError):
                raise WorkerError(str(error)) from error
            raise
        copy.graph = graph

    def _read_kernels(self, graph: Graph) -> list[int]:
        """Take the kernels from the worker's trace. Return their nodes' indices as they ran."""
        try:
            path = Path(self._worker.ask("end_profiling")[0])
            trace = read_trace(path, without=(clock_nodes.NAME_PREFIX,))
        except InputError as error:
            raise WorkerError(str(error)) from error
        if not trace.kernels or trace.truncated:
            raise WorkerError("one call could not be traced")
        node_of = self._assign_clocks(trace.kernels, graph)
        self._ending_order = list(dict.fromkeys(trace.event_kernel.tolist()))
        self._graph, self._kernels = graph, trace.kernels
        return [node_of[kernel] for kernel in self._ending_order]

    def _assign_clocks(self, kernels: list[TracedKernel], graph: Graph) -> dict[int, int]:
        """Work out which kernel each timestamp node times, and store that in the timer.

        Return {index in `kernels`: index in `graph.nodes`}.
        """
        nodes = match_kernels(kernels, graph)
        if None in nodes:
            raise WorkerError("a kernel that ran is not in the graph that the runtime saved")
        kernel_of = {node: index for index, node in enumerate(nodes)}
        self._clocks = clock_nodes.clock_after(len(graph.nodes))
        self._kernel_after: dict[int, int] = {}
        # A clock that belongs to no kernel gets the index after the last kernel.
        self._kernel_of_clock = np.full(self._clocks, len(kernels))
        for index, node in enumerate(graph.nodes):
            if node in kernel_of:
                self._kernel_after[clock_nodes.clock_after(index)] = kernel_of[node]
            # A branch that the traced call did not take counts as its owner's time.
            owner: Node | None = node
            while owner and owner not in kernel_of:
                owner = owner.owner
            numbers = [clock_nodes.clock_after(index), clock_nodes.clock_inside(index)]
            self._kernel_of_clock[numbers] = kernel_of.get(owner, len(kernels))
        return {kernel_of[node]: i for i, node in enumerate(graph.nodes) if node in kernel_of}

    def turn(self, number: int, restart: int, calls: int, lead_in: bool = True) -> None:
        first = 0
        if lead_in:
            calls = min(max(calls, MIN_CALLS), self._worker.calls_per_turn(KERNEL_TURN_MS))
            first = self._worker.lead_in(calls)
        muting = self._muting and calls > 1
        count = calls // 2 if muting else calls
        typical = self._take_turn(number, restart, first, count, "muted" if muting else "plain")
        if typical:
            in_chain_us = typical["us"][clock_nodes.CHAIN] / clock_nodes.CHAIN_CLOCKS
            self._muting = in_chain_us * sum(typical["counts"]) > MUTING_SHARE * sum(typical["us"])

    def _overheads_us(self, intervals: dict[str, Any]) -> tuple[float, float]:
        us, clock_us = intervals["us"], cost_of_a_clock(intervals)
        return clock_us, us[clock_nodes.START] + us[clock_nodes.RETURN] - clock_us

    def _results(
        self, measured: Measurement, times_us: Floats, counts: list[Floats], wait_s: float | None
    ) -> Finished:
        width = len(self._kernels)
        usual = np.mean(counts, axis=0) if counts else np.zeros(self._clocks)
        calls = np.zeros(width) if counts else np.ones(width)
        for number, kernel in self._kernel_after.items():
            calls[kernel] += usual[number]
        others = np.maximum(self._by_kernel(usual) - calls, 0)
        averages, extremes = Averages(times_us, calls, others), extreme_samples(measured)
        reload_ms = round(self._reload_ms, 3)
        finished = structs.replace(measured, timing="host", reload_ms=reload_ms, extremes=extremes)
        extremes_us = self._times_of(extremes, wait_s) if extremes else None
        return finished, Tracing(self._kernels, averages, self._graph, extremes_us=extremes_us)

    def _times_of(self, samples: tuple[int, int], wait_s: float | None) -> Floats | None:
        """Return each kernel's µs on the two input samples, by index, less timer overhead."""
        readings = self._worker.ask("clocks.of_samples", wait_s, samples=samples)
        if not readings or not self._readings:
            return None
        clock_us = np.median([reading.clocking.clock_us for reading in self._readings])
        corrected_us = [np.array(us) - np.array(counts) * clock_us for us, counts in readings]
        return np.array([self._by_kernel(us) for us in corrected_us])

    def _by_kernel(self, by_clock: Any) -> Any:
        return np.bincount(self._kernel_of_clock, by_clock, len(self._kernels) + 1)[:-1]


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
