"""The A/B comparison and its samplers, on injected times."""

import itertools
import math

import numpy as np
import pytest
from msgspec.structs import replace

from onnxprof.bench import samplers
from onnxprof.bench.comparison import Ratio, Stop, compare
from onnxprof.bench.samplers import PRECISE, from_times, in_restarted_workers, in_workers
from onnxprof.bench.scheduler import Schedule
from onnxprof.bench.statistics import (
    Estimate,
    all_calls,
    command_ratio,
    command_ratio_to_decide,
    one_process_ratio,
    verdict,
)
from tests.bench.simulated import SimulatedMachine

# As in a search: a large difference ends it early, and later any verdict does.
STOPS = [Stop(3, 1 / 1.15, 1.15), Stop(6, 1, 1 / 1.06)]
MAX_ROUNDS = 14


def repeated(estimate, disturbed=0):
    return (Ratio(estimate, rounds, min(rounds, disturbed)) for rounds in range(1, 100))


@pytest.mark.parametrize(
    ("stop", "estimate", "rounds"),
    [
        (Stop(3, below=0.9), Estimate(0.8, 0.7, 0.89), 3),
        (Stop(3, below=0.9), Estimate(0.8, 0.7, 0.91), 20),
        (Stop(4, above=1.1), Estimate(1.2, 1.11, 1.3), 4),
        (Stop(4, above=1.1), Estimate(1.2, 1.09, 1.3), 20),
        (Stop(5, width=0.02), Estimate(1, 0.99, 1.01), 5),
        (Stop(5, width=0.02), Estimate(1, 0.99, 1.03), 20),
        (Stop(1, 0.9, 1.1, 0.5), Estimate(0.1), 20),
        (Stop(1, 0.9, 1.1, 0.5), None, 20),
    ],
)
def test_each_stopping_condition_needs_its_rounds_and_the_whole_interval(stop, estimate, rounds):
    assert compare(repeated(estimate), [Stop(50), stop], most_rounds=20) == Ratio(estimate, rounds)


def test_disturbed_rounds_do_not_count_towards_the_most():
    assert compare(repeated(None, disturbed=3), [], most_rounds=5).rounds == 8
    machine = SimulatedMachine(busy_rounds=3)
    sampler = in_workers([machine.cases(a=1, b=1)], Schedule(100), machine.context)
    ratio = compare(sampler, [], most_rounds=5)
    assert (ratio.rounds, ratio.disturbed) == (8, 3)


def test_a_sampler_that_ends_gives_its_last_ratio():
    a_s, b_s = [], []
    ratio = compare(from_times([(2, 1), (4, 2.1)], command_ratio, a_s, b_s), [PRECISE])
    assert (a_s, b_s, ratio.rounds) == ([2, 4], [1, 2.1], 2)
    assert ratio.estimate.value == pytest.approx(math.sqrt(0.5 * 0.525))
    assert compare(from_times([], command_ratio, [], []), [PRECISE]) == Ratio()


def workers(random, b_ms):
    machine = SimulatedMachine(random=random, noise=0.03, luck=0.007)
    sampler = in_workers([machine.cases(a=1, b=b_ms)], Schedule(100), machine.context)
    return compare(sampler, STOPS, MAX_ROUNDS)


def restarted_workers(random, b_ms):
    machine = SimulatedMachine(random=random, noise=0.01, luck=0.03)
    pairs, schedule = [machine.cases(a=1, b=b_ms)], Schedule(0.1, strict=True)
    return compare(in_restarted_workers(pairs, schedule, machine.context, planned=8), [PRECISE])


def one_process(random, b_ms):
    luck = random.lognormal(0, 0.03, 2) * [1, b_ms]
    times = (luck * random.lognormal(0, 0.03, 2) for _ in itertools.count())
    return compare(from_times(times, one_process_ratio, [], []), STOPS, MAX_ROUNDS)


def commands(estimator, stop, most_rounds):
    def comparison(random, b_s):
        times = (random.lognormal(0, 0.03, 2) * [1, b_s] for _ in itertools.count())
        return compare(from_times(times, estimator, [], []), [stop], most_rounds)

    return comparison


@pytest.mark.parametrize(
    "comparison",
    [
        workers,
        restarted_workers,
        one_process,
        pytest.param(commands(command_ratio, Stop(4, width=0.03), 8), id="commands"),
        pytest.param(commands(command_ratio_to_decide, Stop(2, 1, 1 / 1.1), 4), id="few_commands"),
    ],
)
def test_equal_sides_are_rarely_called_faster_and_a_real_gain_is_found(comparison):
    random = np.random.default_rng(0)
    equal = [verdict(comparison(random, 1).estimate) for _ in range(100)]
    gained = [verdict(comparison(random, 0.75).estimate) for _ in range(20)]
    # One end of a 95% interval misses 2.5 times in 100, and stopping early adds a little to that.
    assert equal.count("faster") <= 5
    assert gained == ["faster"] * 20


def test_an_early_stop_collects_and_closes_the_workers_unless_one_is_held():
    machine = SimulatedMachine()
    held, other = machine.cases(a=2, b=1)
    held.stays_loaded = True
    sampler = in_workers([(held, other)], Schedule(100), machine.context)
    ratio = compare(sampler, STOPS)
    assert (ratio.rounds, ratio.estimate.value, len(other.measurement.turns)) == (3, 0.5, 3)
    assert (held.events, other.events) == (["start", "collect"], ["start", "collect", "close"])


@pytest.mark.parametrize(("runs", "rounds"), [(None, 2), (10, 10)])
def test_a_crash_ends_the_comparison_unless_the_calls_are_counted(runs, rounds):
    machine = SimulatedMachine()
    a, b = machine.cases(a=1, b=2)
    b.dies_in = 1
    compare(in_workers([(a, b)], Schedule(100, runs), machine.context), STOPS)
    assert (len(a.measurement.turns), b.measurement.status) == (rounds, "failed")
    assert a.events == ["start", "collect", "close"]


def test_several_pairs_go_on_until_the_least_certain_is_decided():
    machine = SimulatedMachine(busy_rounds=4)
    quiet = SimulatedMachine()
    pairs = [quiet.cases(a=2, b=1), machine.cases(a=2, b=1)]
    assert compare(in_workers(pairs, Schedule(100), machine.context), STOPS).rounds == 8


@pytest.mark.parametrize(
    ("schedule", "least_calls", "restarts"),
    [
        (Schedule(0.2), 0, PRECISE.rounds),
        (Schedule(0.025), 0, samplers.WANTED_RESTARTS),
        # The default budget is overrun only so far.
        (Schedule(1e-6), 0, samplers.MIN_RESTARTS),
        (Schedule(1e-6, strict=True), 0, samplers.MIN_RESTARTS),
        (Schedule(1e-6, strict=True), 20, 5),
        (Schedule(1e-6, runs=4), 0, 4),
        (Schedule(1e-6, runs=53), 0, PRECISE.rounds),
    ],
)
def test_restarts_end_when_precise_or_late_but_not_before_the_least(
    schedule, least_calls, restarts
):
    machine = SimulatedMachine()
    a, b = machine.cases(a=1, b=2)
    compare(in_restarted_workers([(a, b)], schedule, machine.context, least_calls), [PRECISE])
    assert a.events == b.events == ["start", "collect", "close"] * restarts
    assert len(all_calls(a.measurement)) == schedule.runs or not schedule.runs
    # The sides change places at each restart, and turns are dated from the first one.
    first = [{t.restart: t.start_s for t in side.measurement.turns[::-1]} for side in (a, b)]
    assert first[0][0] < first[1][0] < first[1][1] < first[0][1]


def test_a_held_worker_serves_the_same_plan_again_while_there_is_room(monkeypatch):
    first, second, large = cases = SimulatedMachine().cases(a=1, b=1, c=1)
    large.measurement = replace(large.measurement, peak_rss_mb=1e12)
    by_plan = {id(case.plan): case for case in cases}
    monkeypatch.setattr(samplers, "CaseWorkers", lambda plan, *_: by_plan[id(plan)])
    holder = samplers.HeldWorker()
    holder.load(first.plan, None)
    for case in (first, first, second):
        with holder.holding(case.plan, None) as held:
            assert held is case and held.stays_loaded
    assert (first.events, second.events) == (["start", "close"], [])
    # A large model is not loaded a second time for its first comparison.
    holder.load(large.plan, None)
    with holder.holding(large.plan, None):
        assert (second.events, large.events) == (["close"], ["start"])
    assert large.events == ["start", "close"]
