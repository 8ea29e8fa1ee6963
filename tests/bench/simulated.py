"""Stand-ins for a case's workers, whose calls take injected times on a simulated clock."""

from pathlib import Path
from types import SimpleNamespace

from msgspec.structs import replace

from onnxprof.bench.scheduler import Schedule, measure
from onnxprof.results.case import Case
from onnxprof.results.measurement import Measurement, Status
from onnxprof.results.turn import Turn
from onnxprof.runtime.context import Context
from onnxprof.runtime.workers.process import WorkerError


class SimulatedMachine:
    def __init__(self, drift_per_s=0.0, busy_rounds=0, random=None, noise=0.0, luck=0.0):
        """`noise` is the spread of single calls, and `luck` that of whole processes."""
        self.drift_per_s, self.busy_rounds = drift_per_s, busy_rounds
        self.random, self.noise, self.luck = random, noise, luck
        self.now_s, self.order = 0.0, []
        self.context = Context(Path(), clock=lambda: self.now_s)

    def factor(self, spread):
        return self.random.lognormal(0, spread) if spread else 1

    def call(self, cost_ms):
        cost_ms *= (1 + self.drift_per_s * self.now_s) * self.factor(self.noise)
        self.now_s += cost_ms / 1e3
        return cost_ms

    def cases(self, **costs_ms):
        return tuple(SimulatedCase(self, name, cost_ms) for name, cost_ms in costs_ms.items())

    def measure(self, costs_ms, dies_in=None, **schedule):
        cases = self.cases(**costs_ms)
        cases[0].dies_in = dies_in
        measure(cases, Schedule(**schedule), self.context)
        return [case.measurement for case in cases]


class SimulatedCase:
    dies_in = gpu = None
    exclusive = traced = stays_loaded = False
    is_loaded, needs_kernel_calls = True, False
    loaded_mb = (None, None)
    clean_kernel_turns = 1000

    def __init__(self, machine, name, cost_ms):
        self.machine, self.cost_ms, self.measurement = machine, cost_ms, Measurement(Case(name))
        self.plan = SimpleNamespace(case=Case(name), needs_latency=True, least_bytes=0, feed=dict)
        self.events = []

    def spawn(self, *_):
        pass

    wait_until_spawned = start_kernels = start_kernels_beside = spawn

    def start(self, group):
        self.events.append("start")
        self.luck = self.machine.factor(self.machine.luck)
        self.measurement = replace(self.measurement, group=group)

    def calls_per_turn(self):
        return 2

    def time_turn(self, number, restart, start_s, calls):
        if number == self.dies_in:
            raise WorkerError("crashed", fatal=True)
        self.machine.order.append(self.measurement.case.model)
        calls_ms = [self.machine.call(self.cost_ms * self.luck) for _ in range(calls)]
        disturbed = list(range(calls)) if number < self.machine.busy_rounds else []
        turns = [*self.measurement.turns, Turn(number, start_s, calls_ms, restart, [], disturbed)]
        self.measurement = replace(self.measurement, status=Status.OK, turns=turns)

    def kernel_turn(self, number, restart, calls, brief):
        pass

    def collect(self, wait_s):
        self.events.append("collect" if wait_s is None else "collect briefly")

    def fail(self, error):
        self.measurement = self.measurement.failed(str(error))

    def close(self):
        self.events.append("close")
