"""A worker that times inference calls in turns, which are short bursts of consecutive calls."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from msgspec import structs

from onnxprof.results.turn import GpuState
from onnxprof.runtime.devices import gpu_load
from onnxprof.runtime.devices.gpu_load import ClockWarmer, OtherJobs
from onnxprof.runtime.workers.process import Interpreter, WorkerProcess
from onnxprof.runtime.workers.script.feeds import COLD_CACHE_MS

# Long enough to get past cold caches, short enough that neighboring turns see the same machine.
TURN_MS = 100.0
# Quick calls need less time for a steady median: this many of them, or this long, is enough.
ENOUGH_CALLS, SHORT_TURN_MS = 12, 15.0
MAX_CALLS_PER_TURN = 200
WARMUP_MS = 100.0
# While a GPU warms up, its clocks are read after each run of this length.
WARMING_STEP_MS = 25.0
IGNORE_LOAD = "ONNXPROF_IGNORE_LOAD"


@dataclass(frozen=True)
class TimedCalls:
    ms: list[float]
    # The indices of the calls that waited for a core. None where that cannot be known.
    disturbed: list[int] | None
    # With many samples, each of `ms` is for a pass through all of them, and these are its calls.
    samples_ms: list[list[float]]
    # Where a call generates tokens, the time for each token in the median call.
    steps_ms: list[float]
    # The processor time of all threads: divided by the elapsed time, and for a mean call.
    cores: float
    cpu_ms: float
    gpu: GpuState | None = None

    def weighted_ms(self, weights: list[float]) -> list[float]:
        """Return each call's ms or, with several input samples, their weighted mean per cycle."""
        return rounded(np.dot(self.samples_ms, weights)) if self.samples_ms else self.ms


def rounded(times_ms: Iterable[float]) -> list[float]:
    return [float(f"{ms:.6g}") for ms in times_ms]


@dataclass(frozen=True)
class GpuWatch:
    """The watchers of the GPU that a case runs on. Its two workers share them."""

    others: OtherJobs
    warmer: ClockWarmer


class CallingWorker(WorkerProcess):
    """A worker process that times inference calls, and sizes its turns from its warm-up times."""

    def __init__(
        self,
        interpreter: Interpreter,
        env: Any = None,
        crowded: bool = False,
        watch: GpuWatch | None = None,
    ) -> None:
        """Start the worker process.

        `crowded` means more threads than cores, so waiting for a core is not taken as interference.
        """
        super().__init__(interpreter, {**(env or {}), **({IGNORE_LOAD: "1"} if crowded else {})})
        self.call_ms, self.calls_made, self.inference_s = TURN_MS, 0, 0.0
        self._watch = watch

    def wait_s(self, calls: int) -> float:
        """Return the seconds to wait for `calls` calls.

        That is `--timeout` for the first call, and twice the usual call time for each further one.
        """
        return round(self._timeout_s + (calls - 1) * self.call_ms / 500, 1)

    def run(self, calls: int, lead_in: int = 0, bound: bool = False) -> TimedCalls:
        """Make `lead_in` calls to warm the CPU caches, then return the times of `calls` more."""
        reply = self.ask("run", self.wait_s(lead_in + calls), calls=lead_in + calls, bound=bound)
        self.calls_made += lead_in + calls
        self.inference_s += sum(reply["ms"]) / 1e3
        disturbed = reply["disturbed"] and [i - lead_in for i in reply["disturbed"] if i >= lead_in]
        passes = list(map(rounded, reply.get("samples_ms", [])[lead_in:]))
        steps = sorted(reply.get("steps_ms", [])[lead_in:], key=sum) or [[]]
        middle = rounded(steps[(len(steps) - 1) // 2])
        cores, cpu_ms = reply["cpu_ms"] / sum(reply["ms"]), reply["cpu_ms"] / len(reply["ms"])
        return TimedCalls(rounded(reply["ms"][lead_in:]), disturbed, passes, middle, cores, cpu_ms)

    def turn(self, calls: int, lead_in: int, bound: bool = False) -> TimedCalls:
        """Time calls as `run` does, and note the state of any GPU. Another job disturbs all."""
        timed = self.run(calls, lead_in, bound)
        if not self._watch:
            return timed
        others = self._watch.others
        state = structs.replace(others.gpu.state(), other_jobs=others.share(self.pid))
        disturbed = list(range(calls)) if state.other_jobs else timed.disturbed
        return replace(timed, disturbed=disturbed, gpu=state)

    def warm_gpu(self, bound: bool = False, until_call: float = math.inf) -> None:
        """Make untimed calls until a GPU's clocks have settled, or up to call `until_call`."""

        def work() -> bool:
            calls = min(math.ceil(WARMING_STEP_MS / self.call_ms), until_call - self.calls_made)
            return calls > 0 and bool(self.run(int(calls), bound=bound))

        if self._watch:
            with self.awake():
                self._watch.warmer.warm_up(work)

    def gpu_energy(self, weights: list[float]) -> tuple[float, float] | None:
        """Return the GPU's mean watts under back-to-back calls, and its mJ for each, if known."""
        if not self._watch or (gpu := self._watch.others.gpu).energy_mj() is None:
            return None
        self.warm_gpu()
        calls_ms, left_ms = list[float](), 1e3 * gpu_load.METERING_S
        with gpu_load.energy_readings(gpu) as readings:
            # The first calls were on a cold card, so one run of `call_ms` each can end too soon.
            while left_ms > 0:
                timed = self.run(math.ceil(left_ms / self.call_ms))
                calls_ms += timed.weighted_ms(weights)
                left_ms, self.call_ms = left_ms - sum(timed.ms), min(self.call_ms, *timed.ms)
        if self._watch.others.share(self.pid) or not (watts := gpu_load.mean_watts(readings)):
            return None
        return watts, watts * float(np.mean(calls_ms))

    def warm_up(self, calls: int | None, most: float = math.inf, bound: bool = False) -> float:
        """Make a first call and `calls` warm-up calls (None: automatic). Return the first's ms."""
        first = self.run(1, bound=bound)
        times_ms = list(first.ms)
        if calls is None:
            # The second call allocates too: the runtime plans its memory from the first.
            calls = min(max(math.ceil(WARMUP_MS / times_ms[0]), 1), 20)
        if calls := int(min(calls, most)):
            times_ms += self.run(calls, bound=bound).ms
        self.call_ms = min(times_ms)
        return (first.samples_ms or [first.ms])[0][0]

    def calls_per_turn(self, turn_ms: float = TURN_MS) -> int:
        enough = max(ENOUGH_CALLS, round(SHORT_TURN_MS / self.call_ms))
        return max(min(round(turn_ms / self.call_ms), enough, MAX_CALLS_PER_TURN), 1)

    def lead_in(self, calls: int) -> int:
        """Return how many untimed calls should warm the CPU caches before `calls` timed ones."""
        return 0 if self.call_ms > COLD_CACHE_MS else 1 + min(calls, MAX_CALLS_PER_TURN) // 10
