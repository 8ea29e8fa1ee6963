"""Times a model's kernels by the best method for its provider, or else by the runtime's profiler.

The best method is inserted timestamp nodes on the CPU, and CUPTI on an NVIDIA GPU.
"""

from collections.abc import Callable, Mapping

from msgspec import structs

from onnxprof.results.measurement import Measurement
from onnxprof.runtime.devices.providers import is_cpu
from onnxprof.runtime.plan import Plan
from onnxprof.runtime.timers.clocks import ModuleClocks
from onnxprof.runtime.timers.node_clocks import NodeClocks
from onnxprof.runtime.timers.trace import Finished
from onnxprof.runtime.timers.tracer import Tracer
from onnxprof.runtime.workers.calls import CallingWorker
from onnxprof.runtime.workers.process import WorkerError

# Where kernels cannot be timed in the rounds, they get this many turns straight afterwards.
LATE_TURNS = 8


class KernelTimer:
    """Times one case's kernels in a worker from `new_worker`. Methods may raise `WorkerError`."""

    def __init__(
        self,
        plan: Plan,
        warmup: int | None,
        restarts: bool,
        new_worker: Callable[[Mapping[str, str]], CallingWorker],
    ) -> None:
        self._plan, self._warmup, self._new_worker = plan, warmup, new_worker
        provider = plan.config.provider
        self.method: NodeClocks | ModuleClocks | Tracer
        if provider.pytorch:
            self.method = ModuleClocks(plan)
        elif is_cpu(provider.name):
            self.method = NodeClocks(plan, restarts)
        else:
            self.method = Tracer(plan, warmup, provider.nvidia)
        self._call_ms: float | None = None
        # Explains a fallback, until `finish` adds it to the measurement.
        self._note = ""
        self.running = False

    def spawn(self) -> None:
        """Start the worker process, without loading the model yet."""
        self._worker = self._new_worker(self.method.env)

    def start(self, call_ms: float | None) -> None:
        """Load the model in the spawned worker. `call_ms` is the time of a call, if known."""
        self._call_ms, self.running = call_ms, False
        self._worker.call_ms = call_ms or self._worker.call_ms
        try:
            with self._worker.awake():
                self.method.start(self._worker)
            self.running = True
        except WorkerError as error:
            self._restart(error)
        except OSError as error:
            self._restart(WorkerError(f"{error.strerror} in the temporary folder; set TMPDIR"))

    def _restart(self, error: WorkerError) -> None:
        """After `error`, switch to timing kernels with the runtime's profiler, in a new worker.

        Raise `error` again if memory ran out, or if that method was already in use.
        """
        # The other method would need just as much memory.
        if error.out_of_memory:
            raise error
        self.running = False
        if isinstance(self.method, NodeClocks):
            source = "ONNX Runtime's profiler, because onnxprof's own timing nodes failed"
        elif self.method.on_device:
            source = "blocking launches, because CUPTI failed"
        else:
            raise error
        self._note = f"Kernel times come from {source}: {error}."
        self.method = Tracer(self._plan, self._warmup, on_device=False)
        self._worker.close()
        self.spawn()
        self.start(self._call_ms)

    def turn(self, number: int, restart: int, calls: int, lead_in: bool = True) -> None:
        try:
            self.method.turn(number, restart, calls, lead_in)
        except WorkerError as error:
            if not self.method.on_device:
                raise
            self._restart(error)
            self.method.turn(number, restart, calls, lead_in)

    def late_turns(self, restart: int) -> None:
        """Time the kernels after the latency benchmark, if the two could not be interleaved."""
        for number in range(LATE_TURNS):
            self.turn(number, restart, self._worker.calls_per_turn())

    def finish(self, measurement: Measurement, restart: int, wait_s: float | None) -> Finished:
        """Stop timing, and return the updated measurement and the kernel times.

        `wait_s` is given only after an interrupt such as Ctrl-C. It limits the wait for the worker,
        and a timing method that fails is then not replaced by another.
        """
        self.running = False
        if self._note:
            # What the failed method gave in earlier restarts cannot be mixed with the new times.
            fresh = structs.replace(
                measurement, overheads=[], clockings=[], disturbed_turns=0, quickest=None
            )
            measurement, self._note = fresh.noting(self._note), ""
        try:
            return self.method.finish(measurement, wait_s)
        except WorkerError as error:
            if not self.method.on_device:
                raise
            if wait_s:
                return structs.replace(measurement, overheads=[]), None
            self._restart(error)
        self.late_turns(restart)
        return self.finish(measurement, restart, wait_s)
