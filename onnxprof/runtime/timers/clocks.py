"""Times kernels by recording timestamps between them, which costs far less than profiling."""

from __future__ import annotations

from collections.abc import Mapping
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from msgspec import structs

from onnxprof.results.measurement import Clocking, Measurement, Quickest, enough_clean
from onnxprof.runtime.devices.providers import CPU
from onnxprof.runtime.plan import Plan
from onnxprof.runtime.timers import quickest
from onnxprof.runtime.timers.trace import Averages, Finished, Floats, TracedKernel, Tracing
from onnxprof.runtime.workers.calls import CallingWorker
from onnxprof.runtime.workers.process import WorkerError

# Only a worker can import that module, since it needs the runtime.
if TYPE_CHECKING:
    from onnxprof.runtime.workers.script.clock_op import Mode

# In PyTorch, clocks are numbered as they run. The first two time what is outside the module.
FIRST_STRETCH = 2


class Reading(NamedTuple):
    """A turn's overheads, the µs before each of its clocks, and how often each ran in a call."""

    clocking: Clocking
    us: Floats
    counts: Floats


class ClockTimer:
    """Base class that collects kernel times from a worker whose model records timestamps."""

    env: Mapping[str, str] = MappingProxyType({})
    on_device = False
    _worker: CallingWorker

    def __init__(self, plan: Plan) -> None:
        self._plan, self._clocks, self._disturbed_turns = plan, 0, 0
        self._kernels: list[TracedKernel] = []
        # One for each undisturbed turn.
        self._readings: list[Reading] = []
        # The minimum times, which replace those readings on a busy machine.
        self._quickest: tuple[Reading, Quickest] | None = None

    @property
    def clean_turns(self) -> int:
        return len(self._readings)

    @property
    def _is_disturbed(self) -> bool:
        turns = self.clean_turns + self._disturbed_turns
        return bool(turns) and not enough_clean(self.clean_turns, turns)

    @property
    def needs_more_calls(self) -> bool:
        """Whether other programs disturb the calls, and their quickest times are not yet sure."""
        return self._is_disturbed and not (self._quickest and quickest.is_enough(self._quickest[1]))

    def _run(self, lead_in: int, calls: int, mode: Mode = "plain") -> Any:
        """Run the model `calls` times after `lead_in` warm-ups, and return the worker's reply."""
        worker, count = self._worker, lead_in + calls * (1 + (mode == "muted"))
        request = {"lead_in": lead_in, "count": calls, "clocks": self._clocks, "mode": mode}
        reply = worker.ask("clocks.turn", worker.wait_s(count), **request)
        worker.inference_s += reply["spent_s"]
        return reply

    def _take_turn(self, number: int, restart: int, lead_in: int, calls: int, mode: Mode) -> Any:
        """Time the kernels and keep the times. Return the typical timestamp intervals, if any."""
        plan = self._plan
        if self._is_disturbed and not plan.is_peak:
            mode = "with_cpu"
            if self.needs_more_calls and plan.needs_latency and not plan.host.settings.runs:
                lead_in, calls = 0, quickest.calls_per_turn(self._worker.call_ms)
        reply = self._run(lead_in, calls, mode)
        if typical := reply["typical"]:
            self._readings.append(self._reading(typical, number, restart))
        else:
            self._disturbed_turns += 1
        if (least := reply["quickest"]) and not plan.is_peak:
            halves_us = np.array([self._by_kernel(np.array(us)) for us in least["halves_us"]])
            described = quickest.summarize(least["calls"], halves_us)
            self._quickest = self._reading(least, number, restart), described
        return typical

    def finish(self, measurement: Measurement, wait_s: float | None) -> Finished:
        if not self._readings and not self._disturbed_turns:
            return measurement, None
        readings, described = self._readings, None
        if self._is_disturbed and self._quickest:
            readings, described = [self._quickest[0]], self._quickest[1]
        measured = structs.replace(
            measurement,
            clockings=[reading.clocking for reading in readings],
            disturbed_turns=self._disturbed_turns,
            quickest=described,
        )
        times_us = np.reshape([self._by_kernel(r.us) for r in readings], (-1, len(self._kernels)))
        return self._results(measured, times_us, [r.counts for r in readings], wait_s)

    def _reading(self, intervals: dict[str, Any], number: int, restart: int) -> Reading:
        us = np.array(intervals["us"])
        clock_us, call_us = self._overheads_us(intervals)
        clocking = Clocking(number, round(clock_us, 4), round(call_us, 3), restart)
        return Reading(clocking, us, np.array(intervals["counts"]))

    def _overheads_us(self, intervals: dict[str, Any]) -> tuple[float, float]:
        """Return the cost of one clock, and the time of a call before and after its kernels."""
        raise NotImplementedError

    def _by_kernel(self, by_clock: Any) -> Any:
        """Add up the intervals between timestamps into one time for each kernel."""
        raise NotImplementedError

    def _results(
        self, measured: Measurement, times_us: Floats, counts: list[Floats], wait_s: float | None
    ) -> Finished:
        raise NotImplementedError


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
        self._run(0, 1)

    def _run(self, lead_in: int, calls: int, mode: Mode = "plain") -> Any:
        reply = super()._run(lead_in, calls, mode)
        if not np.allclose((reply["typical"] or reply["quickest"])["counts"], 1):
            raise WorkerError("the module calls other parts for other inputs, unlike its export")
        return reply

    def turn(self, number: int, restart: int, calls: int, lead_in: bool = True) -> None:
        self._take_turn(number, restart, self._worker.lead_in(calls) * lead_in, calls, "plain")

    def _overheads_us(self, intervals: dict[str, Any]) -> tuple[float, float]:
        return self._clock_us, sum(intervals["us"][:FIRST_STRETCH]) - self._clock_us

    def _by_kernel(self, by_clock: Any) -> Any:
        return by_clock[FIRST_STRETCH:]

    def _results(
        self, measured: Measurement, times_us: Floats, counts: list[Floats], wait_s: float | None
    ) -> Finished:
        averages = Averages(times_us, np.ones(len(self._kernels)), np.zeros(len(self._kernels)))
        on_cpu = self._plan.config.provider_options["device"] == CPU.name
        finished = structs.replace(measured, timing="host" if on_cpu else "synchronised")
        return finished, Tracing(self._kernels, averages)
