"""Scheduling, with an injected clock."""

import pytest

from onnxprof.bench.scheduler import ENOUGH_ROUNDS, MIN_ROUNDS, SETTLED_ROUNDS, Schedule, measure
from onnxprof.bench.statistics import latency, ratio, settled
from tests.bench.simulated import SimulatedMachine


def test_the_order_rotates():
    machine = SimulatedMachine()
    machine.measure(dict.fromkeys("abc", 1), budget_s=1, runs=3)
    assert "".join(machine.order) == "abcbcacab"


def test_drift_that_doubles_the_latency_cancels_in_the_ratio():
    a, b = SimulatedMachine(drift_per_s=0.1).measure({"a": 50, "b": 55}, budget_s=10)
    assert a.turns[-1].calls_ms[0] > 1.9 * a.turns[0].calls_ms[0]
    assert ratio(a, b).value == pytest.approx(1.1, rel=0.012)


@pytest.mark.parametrize("runs", [1, 7, 20, 53])
def test_runs_is_the_exact_number_of_calls(runs):
    (only,) = SimulatedMachine().measure({"a": 1}, budget_s=1e-9, runs=runs)
    assert sum(len(turn.calls_ms) for turn in only.turns) == runs


def test_it_stops_when_settled_and_otherwise_at_the_budget():
    (steady,) = SimulatedMachine().measure({"a": 50}, budget_s=100, settled=settled)
    machine = SimulatedMachine(drift_per_s=0.2)
    machine.measure({"a": 50}, budget_s=5, settled=settled, strict=True)
    assert len(steady.turns) == SETTLED_ROUNDS
    assert 4.7 < machine.now_s < 5.1


def test_a_slow_model_overruns_the_budget_for_an_interval_but_not_without_end():
    (slow,) = SimulatedMachine().measure({"a": 250}, budget_s=1)
    (slower,) = SimulatedMachine().measure({"a": 5000}, budget_s=1)
    assert (len(slow.turns), len(slower.turns)) == (MIN_ROUNDS, 2)


def test_a_budget_that_was_given_is_kept_even_by_a_slow_model():
    machine = SimulatedMachine()
    (slow,) = machine.measure({"a": 150}, budget_s=1, strict=True)
    assert (len(slow.turns), machine.now_s) == (3, pytest.approx(0.9))


def test_drift_does_not_keep_a_quick_model_for_the_whole_default_budget():
    (quick,) = SimulatedMachine(drift_per_s=20).measure({"a": 1}, budget_s=100, settled=settled)
    assert len(quick.turns) == ENOUGH_ROUNDS


def test_disturbed_rounds_do_not_count_towards_being_settled():
    (steady,) = SimulatedMachine(busy_rounds=7).measure({"a": 50}, budget_s=100, settled=settled)
    assert len(steady.turns) == 7 + SETTLED_ROUNDS


def test_a_crash_costs_one_case_and_keeps_its_turns():
    a, b = SimulatedMachine().measure({"a": 1, "b": 2}, dies_in=3, budget_s=1, runs=10)
    assert (a.status, a.reason, len(a.turns)) == ("failed", "crashed", 3)
    assert (b.status, len(b.turns), latency(b).value) == ("ok", 10, 2)


def test_an_interrupt_keeps_what_was_measured_and_closes_the_workers():
    machine = SimulatedMachine()
    a, b = machine.cases(a=1, b=1)

    def interrupt(*_):
        raise KeyboardInterrupt

    b.time_turn = interrupt
    with pytest.raises(KeyboardInterrupt):
        measure([a, b], Schedule(1), machine.context)
    assert (a.events, b.events) == (["start", "collect briefly", "close"], ["start", "close"])
    assert len(a.measurement.turns) == 1


def test_cases_that_need_the_device_to_themselves_run_one_after_another():
    machine = SimulatedMachine()
    a, b = machine.cases(a=1, b=1)
    a.exclusive = b.exclusive = True
    measure([a, b], Schedule(1, runs=2, first_group=5), machine.context)
    assert "".join(machine.order) == "aabb"
    assert (a.measurement.group, b.measurement.group) == (5, 6)
