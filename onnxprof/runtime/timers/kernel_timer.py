"""Times one case's kernels by the best method that works, and falls back if that one fails.

On the CPU the best is clock nodes, and on an NVIDIA GPU it is CUPTI. The trace is the fallback.
"""

from collections.abc import Callable, Mapping

from msgspec import structs

from onnxprof.results.measurement import Measurement
from onnxprof.runtime.devices.providers import is_cpu
from onnxprof.runtime.plan import Plan
from onnxprof.runtime.timers.clocks import Clocks
from onnxprof.runtime.timers.module_clocks import ModuleClocks
from onnxprof.runtime.timers.trace import Tracing
from onnxprof.runtime.timers.tracer import Tracer
from onnxprof.runtime.workers.calls import CallingWorker
from onnxprof.runtime.workers.process import WorkerError

# Where kernels cannot be timed in the rounds, they get this many turns straight afterwards.
LATE_TURNS = 8


class KernelTiming:
    """`new_worker` starts a worker with the given environment. Methods may raise `WorkerError`."""

    def __init__(
        self,
        plan: Plan,
        warmup: int | None,
        restarts: bool,
        new_worker: Callable[[Mapping[str, str]], CallingWorker],
    ) -> None:
        self._plan, self._warmup, self._new_worker = plan, warmup, new_worker
        provider = plan.config.provider
        self._method: Clocks | ModuleClocks | Tracer
        if provider.pytorch:
            self._method = ModuleClocks(plan)
        elif is_cpu(provider.name):
            self._method = Clocks(plan, restarts)
        else:
            self._method = Tracer(plan, warmup, provider.nvidia)
        self._worker: CallingWorker | None = None
        self._call_ms: float | None = None
        # The note on a fallback, until it has been added to the measurement.
        self._note = ""
        self.running = False

    def spawn(self) -> CallingWorker:
        self._worker = self._new_worker(self._method.env)
        return self._worker

    def start(self, call_ms: float | None) -> None:
        """`call_ms` is the time of a call, if that is known. A worker must have been spawned."""
        assert self._worker
        self._call_ms, self.running = call_ms, False
        self._worker.call_ms = call_ms or self._worker.call_ms
        try:
            with self._worker.awake():
                self._method.start(self._worker)
            self.running = True
        except WorkerError as error:
            self._restart(error)
        except OSError as error:
            self._restart(WorkerError(f"{error.strerror} in the temporary folder; set TMPDIR"))

    def _fall_back(self, error: WorkerError) -> None:
        if isinstance(self._method, Clocks):
            self._note = (
                f"Kernel times come from the runtime's profiler, as clock nodes failed: {error}."
            )
        elif self._method.on_device:
            self._note = f"Kernel times come from blocking launches, as CUPTI failed: {error}."
        else:
            raise error
        self._method = Tracer(self._plan, self._warmup, on_device=False)

    def _restart(self, error: WorkerError) -> None:
        # The other method would need just as much memory.
        if error.out_of_memory:
            raise error
        self.running = False
        self._fall_back(error)
        if self._worker:
            self._worker.close()
        self.spawn()
        self.start(self._call_ms)

    def turn(self, number: int, restart: int, calls: int, lead_in: bool = True) -> None:
        try:
            self._method.turn(number, restart, calls, lead_in)
        except WorkerError as error:
            if not self._method.on_device:
                raise
            self._restart(error)
            self._method.turn(number, restart, calls, lead_in)

    def late_turns(self, restart: int) -> None:
        assert self._worker
        for number in range(LATE_TURNS):
            self.turn(number, restart, self._worker.calls_per_turn())

    @property
    def clean_turns(self) -> int:
        return self._method.clean_turns

    def finish(
        self, measurement: Measurement, restart: int, wait_s: float | None
    ) -> tuple[Measurement, Tracing | None]:
        """`wait_s` is set after an interrupt, when there is no time to measure again."""
        self.running = False
        if self._note:
            # What the failed method gave in earlier restarts cannot be mixed with the new times.
            fresh = structs.replace(measurement, overheads=[], clockings=[], disturbed_turns=0)
            measurement, self._note = fresh.noting(self._note), ""
        try:
            return self._method.finish(measurement, wait_s)
        except WorkerError as error:
            if not self._method.on_device:
                raise
            if wait_s:
                return structs.replace(measurement, overheads=[]), None
            self._restart(error)
        self.late_turns(restart)
        return self.finish(measurement, restart, wait_s)
