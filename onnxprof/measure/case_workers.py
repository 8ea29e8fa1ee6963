"""One case's two workers: one runs the model as it is, for latency, and one times its kernels."""

import contextlib
import time
from typing import Any

import psutil
from msgspec import structs

from onnxprof.measure import nvidia
from onnxprof.measure.calls import CallingWorker
from onnxprof.measure.clocks import Clocks
from onnxprof.measure.plan import Plan
from onnxprof.measure.process import WorkerError
from onnxprof.measure.providers import is_cpu
from onnxprof.measure.timing import device_finished
from onnxprof.measure.trace import Tracing
from onnxprof.measure.tracer import Tracer
from onnxprof.results.recording import Fault, Status, Turn

# Of the ceilings only the best turn counts. They have one in each of the first rounds, and then in
# one round of every few.
EVERY_ROUND, LATER_ROUNDS = 6, 4


class CaseWorkers:
    """Runs one case's turns. Any method may raise `WorkerError`. It can start again once closed."""

    def __init__(
        self, plan: Plan, traced: bool, warmup: int | None, restarts: bool = False
    ) -> None:
        self.plan, self.traced = plan, traced
        # What has been measured so far. The kernels are known once they have been collected.
        self.measurement = plan.measurement
        self.tracing: Tracing | None = None
        self._warmup, self._restarts = warmup, restarts
        self._open = contextlib.ExitStack()
        self._workers: list[CallingWorker] = []
        self._timer: CallingWorker | None = None
        self._kernels: Clocks | Tracer | None = None
        self._bound = self._collected = False

    def _record(self, **fields: Any) -> None:
        self.measurement = structs.replace(self.measurement, **fields)

    def _new_worker(self, blocking: bool = False) -> CallingWorker:
        host, env = self.plan.host, self._provider.blocking_env if blocking else {}
        crowded = (self.plan.case.threads or 1) > host.machine.cores
        self._workers.append(
            self._open.enter_context(CallingWorker(host.interpreter, env, crowded))
        )
        return self._workers[-1]

    def fail(self, error: WorkerError) -> None:
        self.measurement = self.measurement.failed(str(error), error.fault)
        self.close()

    def start(self, group: int) -> None:
        self._provider, self._collected = self.plan.recipe.provider, False
        self._record(started_at=self.measurement.started_at or round(time.time(), 3))
        # Both start at once, and then wait for each other so that the load is timed alone.
        self._timer = self._new_worker() if self.plan.needs_latency else None
        second = self._new_worker(blocking=True) if self.traced else None
        for worker in self._workers:
            worker.ask("ready")
        if self._timer:
            with self._timer.awake():
                self._start_timer(self._timer)
        if second:
            self._start_kernels(second)
        self._record(group=group)

    def _start_timer(self, timer: CallingWorker) -> None:
        free_before = nvidia.free_bytes() if self._provider.nvidia else []
        loaded = timer.ask("load", recipe=self.plan.recipe.message())
        self._check_placement([name for name, _ in loaded["partitions"] or ()], "took")
        timer.ask("feed", inputs=str(self.plan.inputs))
        self._record(
            first_run_ms=timer.warm_up(self._warmup),
            load_ms=loaded["load_ms"],
            runtime=loaded["version"],
            provider_options=loaded["provider_options"],
            peak_rss_mb=timer.ask("peak_rss_mb") or _peak_on_windows_mb(loaded["pid"]),
            peak_device_mb=nvidia.held_mb(loaded["pid"], free_before),
        )
        if self._provider.device_memory:
            self._bind(timer)

    def _start_kernels(self, worker: CallingWorker) -> None:
        """With clocks on the CPU. On any other provider, or if clocks fail, with the trace."""
        if self._kernels is None:
            clocks = is_cpu(self._provider.name)
            self._kernels = Clocks(self.plan, self._restarts) if clocks else self._tracer()
        worker.call_ms = self._timer.call_ms if self._timer else worker.call_ms
        try:
            with worker.awake():
                self._kernels.start(worker)
        except WorkerError as error:
            if isinstance(self._kernels, Tracer) or self.tracing or error.out_of_memory:
                raise
            note = f"Kernel times come from the runtime's profiler, as clock nodes failed: {error}."
            self.measurement, self._kernels = self.measurement.noting(note), self._tracer()
            worker.close()
            self._start_kernels(self._new_worker(blocking=True))

    def _tracer(self) -> Tracer:
        return Tracer(self.plan, self._warmup)

    def _check_placement(self, providers: list[str], verb: str) -> None:
        if providers and self._provider.full_name not in providers:
            # Its times are the CPU's, and must not be shown under the provider's name.
            self._record(turns=[])
            reason = f"{self._provider.name} {verb} none of the model's nodes; all ran elsewhere"
            raise WorkerError(reason, fault=Fault.NO_KERNEL)

    def _bind(self, timer: CallingWorker) -> None:
        device_id = int(self.plan.recipe.provider_options.get("device_id", 0))
        try:
            check = timer.ask("bind", device=self._provider.device_memory, device_id=device_id)
            self._bound = device_finished(check)
            why = "the device had not finished when a bound call returned"
        except WorkerError as error:
            if error.fatal:
                raise
            why = f"inputs and outputs could not be bound to the device ({error})"
        if not self._bound:
            note = f"No latency without copies on {self._provider.name}: {why}."
            self.measurement = self.measurement.noting(note)

    def calls_per_turn(self) -> int:
        return self._timer.calls_per_turn() if self._timer else 1

    def time_turn(self, number: int, block: int, start_s: float, calls: int) -> None:
        turns = self.measurement.turns
        if timer := self._timer:
            with timer.awake():
                whole = timer.run(calls, timer.lead_in(calls))
                bound_ms = timer.run(calls, timer.lead_in(calls), True).ms if self._bound else []
            turns = [*turns, Turn(number, start_s, whole.ms, block, bound_ms, whole.disturbed)]
        self._record(status=Status.OK, turns=turns, ended_at=round(time.time(), 3))

    def kernel_turn(self, number: int, block: int, calls: int) -> None:
        if self._kernels and self.plan.needs_latency:
            self._kernels.turn(number, block, calls)
        elif self._kernels and (number < EVERY_ROUND or number % LATER_ROUNDS == 0):
            self._kernels.turn(number, block, 1, lead_in=False)

    @property
    def clean_kernel_turns(self) -> float:
        """It is infinite if no more are wanted."""
        return self._kernels.clean_turns if self._kernels else float("inf")

    def collect(self, wait_s: float | None = None) -> None:
        """Take the kernel times from the worker."""
        if self._kernels and not self._collected:
            self._collected = True
            measurement, tracing = self._kernels.finish(self.measurement, wait_s)
            self._check_placement([k.provider for k in tracing.kernels] if tracing else [], "ran")
            self.measurement, self.tracing = measurement, tracing

    def close(self) -> None:
        spent_s = sum(worker.inference_s for worker in self._workers)
        self._record(inference_s=self.measurement.inference_s + spent_s)
        self._workers.clear()
        self._open.close()


def _peak_on_windows_mb(pid: int) -> float | None:
    peak: int | None = getattr(psutil.Process(pid).memory_info(), "peak_wset", None)
    return peak and peak / 1e6
