"""The two worker processes that benchmark a configuration: one for latency, one for kernels."""

import contextlib
import math
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import Any

import numpy as np
import psutil
from msgspec import structs

from onnxprof.results.measurement import Fault, Generation, GpuUse, Resident, Status
from onnxprof.results.overload import is_overloaded
from onnxprof.results.turn import GpuState, LoadInterval, Turn
from onnxprof.runtime.devices.gpu_load import ClockWarmer
from onnxprof.runtime.devices.machine import available_bytes
from onnxprof.runtime.devices.nvidia import Gpu
from onnxprof.runtime.devices.providers import is_cpu
from onnxprof.runtime.plan import Plan
from onnxprof.runtime.timers.kernel_timer import KernelTimer
from onnxprof.runtime.timers.trace import Tracing, device_finished
from onnxprof.runtime.workers.calls import CallingWorker, GpuWatch, rounded
from onnxprof.runtime.workers.process import WorkerError

# A peak measurement uses only its best turn. It gets a turn in each of the first rounds, and then
# in one round of every few.
EVERY_ROUND, LATER_ROUNDS = 6, 4
# Timing the kernels in every round costs little if a call takes less than this.
QUICK_CALL_MS = 5.0
# Slower calls need this many turns for a median, and then have one in every second round.
FIRST_ROUNDS = 3
# A Ctrl-C waits for the loads that run side by side, so only those quicker than this do.
QUICK_LOAD_MS = 2000.0
# In a load test, a turn serves calls for this long, but no more than this many.
LOAD_INTERVAL_S, LOAD_INTERVAL_CALLS = 1.0, 5_000
EXCLUSIVE = (
    "The GPU is in exclusive mode, so its configurations could not be interleaved, and kernels "
    "were timed after the latency."
)


class CaseWorkers:
    """The worker processes that benchmark one configuration. Methods may raise `WorkerError`."""

    def __init__(
        self, plan: Plan, traced: bool, warmup: int | None, restarts: bool = False
    ) -> None:
        self.plan, self.traced = plan, traced and plan.has_kernels
        # What has been measured so far. The kernels are known once they have been collected.
        self.measurement = plan.measurement
        self.tracing: Tracing | None = None
        self._warmup, self._restarts, self._wants_energy = warmup, restarts, traced
        self._workers: list[CallingWorker] = []
        self._timer: CallingWorker | None = None
        self._kernels: KernelTimer | None = None
        self._bound, self._restart, self.is_loaded = False, 0, False
        self._loaded_early: tuple[Any, dict[str, Any]] | None = None
        # Whether the workers stay loaded after their group's turns, until the caller closes them.
        self.stays_loaded = False
        # The host and device memory of the timer, in MB, once it had loaded the model.
        self.loaded_mb: tuple[float | None, float | None] = (None, None)

    @property
    def gpu(self) -> Gpu | None:
        return self.plan.host.gpu_of(self.plan.config)

    @cached_property
    def _watch(self) -> GpuWatch | None:
        if not (others := self.plan.host.jobs_on_gpu(self.plan.config)):
            return None
        return GpuWatch(others, ClockWarmer(others.gpu.clocks, others.gpu.clocks(highest=True)))

    @property
    def exclusive(self) -> bool:
        """Whether the case runs on a GPU that takes only one process at a time."""
        return bool(self.gpu and self.gpu.exclusive)

    def _record(self, **fields: Any) -> None:
        self.measurement = structs.replace(self.measurement, **fields)

    def _new_worker(self, env: Mapping[str, str]) -> CallingWorker:
        host = self.plan.host
        crowded = (self.plan.case.threads or 1) > host.machine.cores
        self._workers.append(CallingWorker(host.interpreter, env, crowded, self._watch))
        return self._workers[-1]

    def fail(self, error: WorkerError) -> None:
        self.measurement = self.measurement.failed(str(error), error.fault)
        self.close()

    def spawn(self) -> None:
        """Start the worker processes, unless they run already. They import while others do."""
        if self._workers:
            return
        if self.traced and self._kernels is None:
            self._kernels = KernelTimer(self.plan, self._warmup, self._restarts, self._new_worker)
        self._timer = self._new_worker({}) if self.plan.needs_latency else None
        if self._kernels and not (self._timer and self.exclusive):
            self._kernels.spawn()

    def wait_until_spawned(self) -> None:
        """Wait for the workers' imports, which would slow whatever is timed next."""
        for worker in self._workers:
            worker.ask("ready")

    def start(self, group: int) -> None:
        """Load the model to time its latency, or only clear the timings if it is loaded."""
        if self.is_loaded:
            self._record(group=group, turns=[], status=Status.PENDING)
            return
        self._provider = self.plan.config.provider
        self._record(started_at=self.measurement.started_at or round(time.time(), 3))
        self.spawn()
        self.wait_until_spawned()
        if self._timer:
            with self._timer.awake():
                self._start_timer(self._timer)
        if self.exclusive:
            self.measurement = self.measurement.noting_method(EXCLUSIVE)
        self._record(group=group)
        self.is_loaded = True

    def start_kernels_beside(self, others: Sequence["CaseWorkers"]) -> None:
        """Start the kernel timer, and meanwhile load the model for those that have this config.

        Their load is the one that this case has already timed alone, so they take its time.
        """
        config, measured = self.plan.config, self.measurement
        alike = [case for case in others if case._timer and case.plan.config == config]
        is_quick = (measured.load_ms or math.inf) < QUICK_LOAD_MS
        needed_bytes = 1e6 * (measured.peak_rss_mb or math.inf) * 2 * (len(alike) + 1)
        if alike and is_cpu(config.provider.name) and is_quick and needed_bytes < available_bytes():
            with ThreadPoolExecutor(max(self.plan.host.machine.cores - 1, 1)) as pool:
                for case in alike:
                    pool.submit(case._load_early, measured.load_ms)
                self.start_kernels()

    def _load_early(self, load_ms: float | None) -> None:
        # After a failure, `start` loads again and reports it.
        with contextlib.suppress(WorkerError):
            before, loaded = self._load()
            self._loaded_early = before, loaded | {"load_ms": load_ms}

    def _load(self) -> tuple[Any, dict[str, Any]]:
        """Load the model in the timer. Return its memory before that, and the facts of the load."""
        assert self._timer
        before = self._timer.ask("memory_mb")
        return before, self._timer.ask("load", config=self.plan.config.message())

    def start_kernels(self) -> None:
        """Load the model to time its kernels. Without the memory, `collect` times them later."""
        if not self._kernels or self._kernels.running or (self._timer and self.exclusive):
            return
        with self._keeping_latency():
            try:
                self._kernels.start(self._timer.call_ms if self._timer else None)
            except WorkerError as error:
                if not (error.out_of_memory and self._timer):
                    raise
                self._workers[-1].close()

    @contextlib.contextmanager
    def _keeping_latency(self) -> Iterator[None]:
        """Turn a failure to time the kernels into a note, if the case has a latency to report."""
        try:
            yield
        except WorkerError as error:
            if not self.plan.needs_latency:
                raise
            self._note(f"No kernel times: {error}.")
            self._record(overheads=[], clockings=[], disturbed_turns=0, quickest=None)
            self._kernels, self.tracing, self.traced = None, None, False

    def _note(self, text: str) -> None:
        if text not in self.measurement.notes:
            self.measurement = self.measurement.noting(text)

    def _start_timer(self, timer: CallingWorker) -> None:
        gpu = self.gpu
        free_mb = gpu.free_mb() if gpu else None
        unloaded, loaded = self._loaded_early or self._load()
        readings, pid = [unloaded], timer.pid
        assert pid
        self._check_placement([name for name, _ in loaded["partitions"] or ()], "took")

        def memory_mb() -> tuple[float | None, float | None]:
            readings.append(timer.ask("memory_mb"))
            on_host = max(peak or 0 for peak, _ in readings) or _peak_on_windows_mb(pid)
            return on_host, gpu.held_mb(pid, free_mb) if gpu else None

        self.loaded_mb = memory_mb()
        timer.ask("feed", **self.plan.feed())
        memory_mb()
        first_run_ms, case = timer.warm_up(self._warmup), self.plan.case
        if case.workers:
            wait_s = timer.wait_s(2 * case.workers)
            timer.ask("start_serving", wait_s, rate=case.rate, workers=case.workers)
        peak_rss_mb, peak_device_mb = memory_mb()
        (_, before), (loading, after), (_, fed), (calling, _) = readings
        companions = self.plan.generation.companions.values() if self.plan.generation else ()
        self._record(
            first_run_ms=first_run_ms,
            load_ms=loaded["load_ms"],
            runtime=loaded["version"],
            provider_options=loaded["provider_options"],
            peak_rss_mb=peak_rss_mb,
            peak_device_mb=peak_device_mb,
            resident=before and Resident(before, loading, after, fed, calling),
            weight_bytes=sum(model.weight_bytes for model in (self.plan.runs, *companions)),
        )
        if self.plan.generation:
            self._record(generation=Generation(*timer.ask("generation.last_call")))
        elif self._provider.device_memory and not (self.plan.sample_files or case.workers):
            self._bind(timer)
        if gpu and not self.measurement.gpu:
            is_metered = self._wants_energy and not case.workers
            energy = rounded(timer.gpu_energy(self.plan.weights) or ()) if is_metered else ()
            self._record(gpu=GpuUse(gpu.model, gpu.clocks(highest=True)[0] or None, *energy))

    def _check_placement(self, providers: list[str], verb: str) -> None:
        """Fail the case if none of its nodes went to the provider that was asked for."""
        if providers and self._provider.full_name not in providers:
            # The times are the CPU's, and must not be shown under the provider's name.
            self._record(turns=[])
            reason = f"{self._provider.name} {verb} none of the model's nodes; all ran elsewhere"
            raise WorkerError(reason, fault=Fault.NO_KERNEL)

    def _bind(self, timer: CallingWorker) -> None:
        """Bind inputs and outputs to the device, so that calls can be timed without copies."""
        try:
            timer.ask("bind")
            self._bound = device_finished(timer.ask("binding.finish_check"))
            why = "the device had not finished when a bound call returned"
        except WorkerError as error:
            if error.fatal:
                raise
            why = f"inputs and outputs could not be bound to the device ({error})"
        if not self._bound:
            self._note(
                f"The latency without host-device copies is unknown on {self._provider.name}: "
                f"{why}."
            )

    @property
    def call_ms(self) -> float:
        """The ms of one warmed-up call, summed over the input samples if several. Needs `start`."""
        assert self._timer
        return self._timer.call_ms

    def calls_per_turn(self) -> int:
        return self._timer.calls_per_turn() if self._timer else 1

    def time_turn(self, number: int, restart: int, start_s: float, calls: int) -> None:
        """Time `calls` consecutive inference calls, and add them to the measurement as a `Turn`."""
        turns, self._restart = self.measurement.turns, restart
        if (timer := self._timer) and self.plan.case.workers:
            interval, state = self._load_interval(timer, calls)
            calls_ms = rounded(np.add(interval.waits_ms, interval.runs_ms))
            turn = Turn(number, start_s, calls_ms, restart, load_interval=interval, gpu=state)
            turns = [*turns, turn]
        elif timer:
            with timer.awake():
                timer.warm_gpu()
                if self.plan.sample_files:
                    timer.ask("refill_caches")
                whole = timer.turn(calls, timer.lead_in(calls))
                bound_ms = timer.run(calls, timer.lead_in(calls), True).ms if self._bound else []
                copies = tuple(timer.ask("binding.copies_ms")) if self._bound else None
            calls_ms, (cpu_ms,) = whole.weighted_ms(self.plan.weights), rounded([whole.cpu_ms])
            turn = Turn(number, start_s, calls_ms, restart, bound_ms, whole.disturbed, copies)
            parts = {"samples_ms": whole.samples_ms, "steps_ms": whole.steps_ms}
            turns = [*turns, structs.replace(turn, **parts, cpu_ms=cpu_ms, gpu=whole.gpu)]
        self._record(status=Status.OK, turns=turns, ended_at=round(time.time(), 3))
        self._check_overload(ended=False)

    def _load_interval(
        self, timer: CallingWorker, calls: int
    ) -> tuple[LoadInterval, GpuState | None]:
        exactly, rate = self.plan.host.settings.runs, self.plan.case.rate
        seconds, most = (None, calls) if exactly else (LOAD_INTERVAL_S, LOAD_INTERVAL_CALLS)
        # The gap between two calls is hardly ever 30 times its mean.
        gaps_s = ((calls if exactly else 1) + 30) / (rate or math.inf)
        wait_s = timer.wait_s(calls) + LOAD_INTERVAL_S + gaps_s
        with timer.awake():
            timer.warm_gpu()
            served = timer.ask("server.serve", wait_s, seconds=seconds, most=most)
            alone = timer.turn(count := min(timer.calls_per_turn(), calls), timer.lead_in(count))
        usual_ms = float(np.median(alone.weighted_ms(self.plan.weights)))
        waited_ms = sum(alone.ms[index] for index in alone.disturbed or ())
        interval = LoadInterval(
            **served,
            back_to_back_ms=usual_ms,
            back_to_back_cpu_ms=usual_ms * alone.cores,
            busy_share=None if alone.disturbed is None else round(waited_ms / sum(alone.ms), 3),
        )
        return interval, alone.gpu

    def _check_overload(self, ended: bool) -> None:
        if is_overloaded(self.measurement, ended):
            self._record(turns=[], overload=self.measurement.load_intervals)

    def kernel_turn(self, number: int, restart: int, calls: int, brief: bool) -> None:
        """Time the kernels. In a `brief` benchmark, a slow case skips some of the rounds."""
        if not self._kernels or not self._kernels.running:
            return
        is_slow = not self._timer or self.call_ms > QUICK_CALL_MS
        is_optional = number >= FIRST_ROUNDS and number % 2
        if brief and is_slow and is_optional and not self.needs_kernel_calls:
            return
        # The latency worker warms the GPU, since warm-up calls would fill the other one's trace.
        if self._timer:
            self._timer.warm_gpu()
        with self._keeping_latency():
            if self.plan.needs_latency:
                self._kernels.turn(number, restart, calls)
            elif number < EVERY_ROUND or number % LATER_ROUNDS == 0:
                self._kernels.turn(number, restart, 1, lead_in=False)

    @property
    def needs_kernel_calls(self) -> bool:
        """Whether the machine is busy, and the kernel times would gain from more calls."""
        kernels = self._kernels
        return bool(self._timer and kernels and kernels.running and kernels.method.needs_more_calls)

    @property
    def clean_kernel_turns(self) -> float:
        """The number of turns of kernel timing that no other program disturbed.

        It is infinite if kernels are not being timed, so that the scheduler does not wait for more.
        """
        kernels = self._kernels
        return kernels.method.clean_turns if kernels and kernels.running else math.inf

    def collect(self, wait_s: float | None = None) -> None:
        """Fetch the kernel times from the worker. After a Ctrl-C, wait only `wait_s` for them."""
        self._check_overload(ended=True)
        self._record(cut_short=bool(wait_s))
        if not (kernels := self._kernels):
            return
        timer, finished = self._timer, None
        if timer:
            timer.close()
        with self._keeping_latency():
            if timer and not kernels.running and not wait_s:
                kernels.spawn()
                kernels.start(timer.call_ms)
                kernels.late_turns(self._restart)
            if kernels.running:
                finished = kernels.finish(self.measurement, self._restart, wait_s)
        if finished:
            traced = finished[1].kernels if finished[1] else []
            self._check_placement([kernel.provider for kernel in traced], "ran")
            self.measurement, self.tracing = finished

    def close(self) -> None:
        spent_s = sum(worker.inference_s for worker in self._workers)
        self._record(inference_s=self.measurement.inference_s + spent_s)
        self.is_loaded, self._loaded_early = False, None
        while self._workers:
            self._workers.pop().close()


def _peak_on_windows_mb(pid: int) -> float | None:
    peak: int | None = getattr(psutil.Process(pid).memory_info(), "peak_wset", None)
    return peak and peak / 1e6
