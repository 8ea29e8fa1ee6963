"""Scheduling, with an injected clock."""

from pathlib import Path
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from onnxprof.bench.scheduler import ENOUGH_ROUNDS, MIN_ROUNDS, SETTLED_ROUNDS, Schedule, take_turns
from onnxprof.bench.statistics import latency, ratio, settled
from onnxprof.results.case import Case
from onnxprof.results.measurement import Measurement, Status
from onnxprof.results.turn import Turn
from onnxprof.runtime.context import Context
from onnxprof.runtime.workers.process import WorkerError


class Machine:
    def __init__(self, drift_per_s=0.0, busy_rounds=0):
        self.busy_rounds = busy_rounds
        self.now_s, self.order, self._drift = 0.0, [], drift_per_s

    def call(self, cost_ms):
        cost_ms *= 1 + self._drift * self.now_s
        self.now_s += cost_ms / 1e3
        return cost_ms

    def measure(self, costs_ms, dies_in=None, **schedule):
        cases = [FakeWorkers(self, name, cost) for name, cost in costs_ms.items()]
        cases[0].dies_in = dies_in
        context = Context(Path(), clock=lambda: self.now_s)
        list(take_turns(cases, Schedule(**schedule), context, 0.0, schedule["budget_s"]))
        return [case.measurement for case in cases]


class FakeWorkers:
    dies_in = None
    plan = SimpleNamespace(needs_latency=True)
    clean_kernel_turns = 1000

    def __init__(self, machine, name, cost_ms):
        self.machine, self.cost_ms, self.measurement = machine, cost_ms, Measurement(Case(name))

    def calls_per_turn(self):
        return 2

    def time_turn(self, number, block, start_s, calls):
        if number == self.dies_in:
            raise WorkerError("crashed", fatal=True)
        self.machine.order.append(self.measurement.case.model)
        calls_ms = [self.machine.call(self.cost_ms) for _ in range(calls)]
        waited = list(range(calls)) if number < self.machine.busy_rounds else []
        turns = [*self.measurement.turns, Turn(number, start_s, calls_ms, block, [], waited)]
        self.measurement = replace(self.measurement, status=Status.OK, turns=turns)

    def kernel_turn(self, number, block, calls):
        pass

    def fail(self, error):
        self.measurement = self.measurement.failed(str(error))


def test_the_order_rotates():
    machine = Machine()
    machine.measure(dict.fromkeys("abc", 1), budget_s=1, runs=3)
    assert "".join(machine.order) == "abcbcacab"


def test_drift_that_doubles_the_latency_cancels_in_the_ratio():
    a, b = Machine(drift_per_s=0.1).measure({"a": 50, "b": 55}, budget_s=10)
    assert a.turns[-1].calls_ms[0] > 1.9 * a.turns[0].calls_ms[0]
    assert ratio(a, b).value == pytest.approx(1.1, rel=0.012)


@pytest.mark.parametrize("runs", [1, 7, 20, 53])
def test_runs_is_the_exact_number_of_calls(runs):
    (only,) = Machine().measure({"a": 1}, budget_s=1e-9, runs=runs)
    assert sum(len(turn.calls_ms) for turn in only.turns) == runs


def test_it_stops_when_settled_and_otherwise_at_the_budget():
    (steady,) = Machine().measure({"a": 50}, budget_s=100, settled=settled)
    machine = Machine(drift_per_s=0.2)
    machine.measure({"a": 50}, budget_s=5, settled=settled, strict=True)
    assert len(steady.turns) == SETTLED_ROUNDS
    assert 4.7 < machine.now_s < 5.1


def test_a_slow_model_overruns_the_budget_for_an_interval_but_not_without_end():
    (slow,) = Machine().measure({"a": 250}, budget_s=1)
    (slower,) = Machine().measure({"a": 5000}, budget_s=1)
    assert (len(slow.turns), len(slower.turns)) == (MIN_ROUNDS, 2)


def test_a_budget_that_was_given_is_kept_even_by_a_slow_model():
    machine = Machine()
    (slow,) = machine.measure({"a": 150}, budget_s=1, strict=True)
    assert (len(slow.turns), machine.now_s) == (3, pytest.approx(0.9))


def test_drift_does_not_keep_a_quick_model_for_the_whole_default_budget():
    (quick,) = Machine(drift_per_s=20).measure({"a": 1}, budget_s=100, settled=settled)
    assert len(quick.turns) == ENOUGH_ROUNDS


def test_disturbed_rounds_do_not_count_towards_being_settled():
    (steady,) = Machine(busy_rounds=7).measure({"a": 50}, budget_s=100, settled=settled)
    assert len(steady.turns) == 7 + SETTLED_ROUNDS


def test_a_crash_costs_one_case_and_keeps_its_turns():
    a, b = Machine().measure({"a": 1, "b": 2}, dies_in=3, budget_s=1, runs=10)
    assert (a.status, a.reason, len(a.turns)) == ("failed", "crashed", 3)
    assert (b.status, len(b.turns), latency(b).value) == ("ok", 10, 2)
