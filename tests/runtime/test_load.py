"""Serving under load, against queueing theory and with an injected clock."""

import numpy as np
import pytest
from msgspec.structs import replace

from onnxprof.bench.load_statistics import likely_rate, simulated_p99
from onnxprof.report.caffe2 import caffe2_text
from onnxprof.results.overload import is_overloaded
from onnxprof.results.turn import LoadInterval, Turn
from onnxprof.runtime.workers.script.load import Server
from tests.running import recorded, text_of, timed


def served(rate, intervals, cost_s=lambda number: 0.01, oversleep_s=0.0):
    now, count = [0.0], [0]

    def advance(seconds):
        now[0] += seconds

    def call():
        count[0] += 1
        advance(cost_s(count[0]))

    server = Server(
        [call], [1], rate, 1, lambda: now[0], lambda s: advance(s + oversleep_s), seed=0
    )
    found = []
    for _ in range(intervals):
        found.append(
            LoadInterval(**server.serve(1.0, 200), back_to_back_ms=10, back_to_back_cpu_ms=10)
        )
        # Other cases have their turns.
        advance(7)
    return found


def measured(rate, intervals, **case):
    turns = [
        Turn(i, i, list(np.add(s.waits_ms, s.runs_ms)), load_interval=s)
        for i, s in enumerate(intervals)
    ]
    return replace(timed([], rate=rate, workers=1, **case), turns=turns)


@pytest.mark.parametrize("rate", [30, 60, 80])
def test_waiting_is_that_of_one_server_with_a_constant_service_time(rate):
    row, busy = recorded(measured(rate, served(rate, 1500))).cases.iloc[0], rate / 100
    # The formula of Pollaczek and Khinchine.
    assert row["waiting_ms"] == pytest.approx(10 * busy / (2 * (1 - busy)), rel=0.06)
    assert row["served_per_s"] == pytest.approx(rate, rel=0.02)
    assert row["mean_ms"] == pytest.approx(row["waiting_ms"] + 10)
    assert row["p99_ms"] == pytest.approx(simulated_p99([10], 1, rate), rel=0.15)


def test_a_stall_shows_in_every_call_that_it_delays_across_intervals():
    calm, stalled = (
        np.concatenate([interval.waits_ms for interval in served(50, 20, cost)])[:800]
        for cost in (lambda _: 0.01, lambda number: 2.01 if number == 100 else 0.01)
    )
    delayed = np.flatnonzero(stalled > calm + 1e-3)
    assert list(delayed) == list(range(100, 100 + len(delayed))) and len(delayed) > 150
    # Each call inherits the delay, less the time for which the caller would have been idle.
    assert 1900 < stalled[100] - calm[100] <= 2000.001
    assert np.all(np.diff(stalled[delayed] - calm[delayed]) <= 1e-3)


def test_only_a_rate_that_cannot_be_held_is_overloaded():
    assert is_overloaded(measured(300, served(300, 1)), ended=False)
    assert not is_overloaded(measured(90, served(90, 60)), ended=True)
    barely = measured(101, served(101, 2))
    assert is_overloaded(barely, ended=True) and not is_overloaded(barely, ended=False)


def test_pauses_an_idle_pool_and_a_late_generator_are_reported():
    intervals = [
        replace(s, cpu_s=s.span_s) for s in served(5, 30, lambda _: 0.02, oversleep_s=0.005)
    ]
    text = text_of(recorded(measured(5, intervals, threads=2)))
    assert "runs for 20.0 ms, against 10.0 ms when calls run back to back" in text
    assert "uses 1.0 cores" in text and "started over 5.00 ms after it was due" in text
    calm = text_of(recorded(measured(5, served(5, 30), threads=2)))
    assert not any(words in calm for words in ("pause", "spins", "ran late"))


def test_the_likely_rate_meets_the_limit_and_a_higher_one_does_not():
    rate = likely_rate(found := measured(50, served(50, 2)), 50)
    assert simulated_p99([10], 1, rate) <= 50 < simulated_p99([10], 1, rate * 1.02)
    assert likely_rate(found, 9) == 0


def test_a_side_that_cannot_hold_the_rate_is_the_slower_one():
    held = measured(50, served(50, 5), side="A")
    over = replace(timed([], rate=50, workers=1, side="B"), overload=served(50, 2, lambda _: 0.1))
    result = recorded(held, over, kind="compare", pairs=[(0, 1)])
    assert result.comparison["verdict"][0] == "slower"
    assert caffe2_text(result._tables).count("Milliseconds per iter: 10.") == 2
