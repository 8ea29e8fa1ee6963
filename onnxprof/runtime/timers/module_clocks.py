"""Times a PyTorch module's parts, by a clock at the start and the end of each `forward`."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

import numpy as np
from msgspec import structs

from onnxprof.results.measurement import Clocking, Measurement
from onnxprof.runtime.devices.providers import CPU
from onnxprof.runtime.plan import Plan
from onnxprof.runtime.timers.trace import Averages, Traced, Tracing
from onnxprof.runtime.workers.calls import CallingWorker
from onnxprof.runtime.workers.process import WorkerError

# The clocks are numbered as they run. The first two stand for the time after and before the module.
FIRST_STRETCH = 2


class ModuleClocks:
    """Each stretch between two clocks is traced as a kernel of the innermost running module."""

    env: Mapping[str, str] = MappingProxyType({})
    on_device = False

    def __init__(self, plan: Plan) -> None:
        self._plan, self._lost = plan, 0
        self._turns: list[Clocking] = []
        self._us: list[Any] = []

    def start(self, worker: CallingWorker) -> None:
        self._worker, config = worker, self._plan.config
        worker.ask("feed", **self._plan.feed())
        worker.ask("load_clocked", config=config.message())
        trace = worker.ask("trace")
        self._clock_us, self._kernels = round(trace["clock_us"], 4), list[Traced]()
        running: list[tuple[str, str]] = []
        for entered in trace["entered"][:-1]:
            running = [*running, entered] if entered else running[:-1]
            self._kernels.append(Traced(*running[-1], config.provider.full_name, [], []))
        self._readings(0, 1)

    def _readings(self, lead_in: int, calls: int) -> Any:
        clocks = FIRST_STRETCH + len(self._kernels)
        request = {"lead_in": lead_in, "calls": calls, "clocks": clocks, "muting": False}
        worker = self._worker
        readings, spent_s = worker.ask("run_clocked", worker.wait_s(lead_in + calls), **request)
        worker.inference_s += spent_s
        if readings and not np.allclose(readings["counts"], 1):
            raise WorkerError("the module calls other parts for other inputs, unlike its export")
        return readings

    def turn(self, number: int, restart: int, calls: int, lead_in: bool = True) -> None:
        if not (readings := self._readings(self._worker.lead_in(calls) * lead_in, calls)):
            self._lost += 1
            return
        call_us = round(sum(readings["us"][:FIRST_STRETCH]) - self._clock_us, 3)
        self._turns.append(Clocking(number, self._clock_us, call_us, restart))
        self._us.append(readings["us"][FIRST_STRETCH:])

    @property
    def clean_turns(self) -> int:
        return len(self._turns)

    def finish(
        self, measurement: Measurement, wait_s: float | None
    ) -> tuple[Measurement, Tracing | None]:
        if not self._turns and not self._lost:
            return measurement, None
        width = len(self._kernels)
        averages = Averages(np.reshape(self._us, (-1, width)), np.ones(width), np.zeros(width))
        on_cpu = self._plan.config.provider_options["device"] == CPU.name
        finished = structs.replace(
            measurement,
            timing="host" if on_cpu else "synchronised",
            clockings=list(self._turns),
            disturbed_turns=self._lost,
        )
        return finished, Tracing(self._kernels, averages)
