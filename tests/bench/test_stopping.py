"""The default end of a profile, with an injected clock."""

import numpy as np
import pytest

from onnxprof.bench.scheduler import measure, profile_schedule
from onnxprof.bench.statistics import is_busy, latency
from onnxprof.bench.stopping import MAX_ROUNDS, MIN_ROUNDS, MIN_S, is_conclusive
from onnxprof.results.settings import Settings
from tests.bench.simulated import SimulatedMachine
from tests.running import timed


def profiled(machine, cases, **settings):
    measure(cases, profile_schedule(Settings(**settings), 25, 0), machine.context)
    return [case.measurement for case in cases]


def test_a_steady_model_stops_after_the_fewest_rounds_and_a_budget_buys_more():
    machine = SimulatedMachine()
    (brief,), (longer,) = (profiled(machine, machine.cases(a=50), budget=s) for s in (None, 9))
    assert len(brief.turns) == MIN_ROUNDS < len(longer.turns)


def test_a_quick_model_is_timed_for_long_enough_to_outlast_a_hiccup():
    machine = SimulatedMachine()
    profiled(machine, machine.cases(a=5))
    assert MIN_S <= machine.now_s < 2 * MIN_S


@pytest.mark.parametrize("seed", range(10))
def test_noise_does_not_use_up_the_budget_and_clear_differences_keep_their_order(seed):
    machine = SimulatedMachine(random=np.random.default_rng(seed), noise=0.08)
    measured = profiled(machine, machine.cases(a=20, b=26, c=160))
    assert machine.now_s < 6
    assert [latency(m).value for m in measured] == pytest.approx([20, 26, 160], rel=0.12)


def test_a_clear_difference_whose_intervals_overlap_needs_more_rounds():
    steady, slower = [10.0] * 6, [9.0, 13, 13, 13, 13, 13]
    assert is_conclusive([timed(steady)], 1) and not is_conclusive([timed(slower)], 1)
    assert is_conclusive([timed(slower)], 4)
    assert not is_conclusive([timed(steady), timed(slower)], 4)
    assert is_conclusive([timed(steady * MAX_ROUNDS), timed([9.0, 13, 13] * MAX_ROUNDS)], 4)


def test_each_case_has_a_figure_before_the_next_is_loaded():
    machine = SimulatedMachine()
    a, b = machine.cases(a=1, b=1)
    start, seen = b.start, []
    b.start = lambda group: (seen.append(len(a.measurement.turns)), start(group))
    measured = profiled(machine, [a, b], runs=7)
    assert seen == [1]
    assert [[turn.round for turn in m.turns] for m in measured] == [list(range(7))] * 2


def test_a_busy_machine_is_measured_until_the_kernels_have_their_calls_or_time_is_up():
    machine = SimulatedMachine(busy_rounds=1000)
    served, starved = machine.cases(a=200, b=200)
    starved.needs_kernel_calls = True
    assert len(profiled(machine, [served])[0].turns) == MIN_ROUNDS
    started_s = machine.now_s
    profiled(machine, [starved])
    assert machine.now_s - started_s == pytest.approx(25, abs=0.5)


def test_a_hiccup_is_outlasted_and_not_called_a_busy_machine():
    machine = SimulatedMachine(busy_rounds=2)
    (measured,) = profiled(machine, machine.cases(a=50))
    assert len(measured.turns) > MIN_ROUNDS and not is_busy(measured)
