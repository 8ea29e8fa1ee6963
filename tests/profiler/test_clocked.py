"""Kernel times from clocks, and busy machines, on recordings with known contents."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

import onnxprof
from onnxprof.bench.statistics import ratio
from onnxprof.profiler.comparison import real_changes
from onnxprof.results.measurement import Clocking, Kernel
from onnxprof.results.tune import TuneRequest
from onnxprof.runtime.timers.node_clocks import cost_of_a_clock
from onnxprof.tuner.limits import cost_ratio, lacks_clean_calls
from tests.running import disturbed, recorded, text_of, timed


def clocked(latencies_ms, times_us, clock_us=0.0, call_us=0.0, blocks=1, **case):
    measurement = timed(latencies_ms, blocks=blocks, **case)
    kernels = [
        Kernel(name, "Abs", list(own), "cpu", "model", [name], ["Abs"])
        for name, own in times_us.items()
    ]
    turns = measurement.turns[: len(kernels[0].turns_us)]
    clockings = [Clocking(turn.round, clock_us, call_us, turn.restart) for turn in turns]
    return replace(measurement, timing="host", kernels=kernels, clockings=clockings)


def test_each_clock_is_subtracted_and_the_remainder_is_split():
    case = clocked([0.2] * 4, {"loop": [16] * 4, "step": [145] * 4}, clock_us=0.5, call_us=20)
    loop, step = case.kernels
    result = recorded(
        replace(case, kernels=[replace(loop, nested_calls=11), replace(step, calls=10)])
    )
    assert list(result.kernels["time_ms"]) == pytest.approx([0.01, 0.14])
    assert list(result.cases.iloc[0][["remainder_ms", "call_ms"]]) == pytest.approx([0.05, 0.02])
    assert "the call itself 0.020 unexplained 0.030" in text_of(result)


def test_time_that_moves_with_the_machines_speed_is_noted():
    def text(memory_us):
        times_us = {"arithmetic": [500, 900] * 3, "memory": [500, memory_us] * 3}
        return text_of(recorded(clocked([1.2] * 6, times_us)))

    assert "varied 1.4-fold, and some kernels slowed more than others" in text(500)
    assert "shares of the time differ by 14% in total" in text(500)
    assert "slowed more than others" not in text(900)


def test_a_clock_costs_its_dispatch_and_what_muting_it_saves():
    # 16 clocks in the chain at 0.5 µs. With them, 100 clocks are muted.
    turn = {"us": [0, 0, 0, 8.0, 0, 0], "counts": [1, 1, 1, 16, 1, 83]}
    assert cost_of_a_clock(turn) == 0.5
    muted = {"muting_saves_us": 90, "between_marks_us": 0.5 + 16 * 0.1}
    assert cost_of_a_clock(turn | muted) == pytest.approx(0.9 + 0.1)


def test_a_pause_that_nobody_reported_is_not_billed_to_a_kernel():
    times = {name: [50] * 6 for name in "abcdef"}
    for turn, name in enumerate(times):
        times[name][turn] = 4000
    assert list(recorded(clocked([0.3] * 6, times)).kernels["time_ms"]) == pytest.approx([0.05] * 6)


def test_kernels_and_latency_describe_the_same_speed_of_the_machine():
    speeds = [1.0] * 11 + [1.6] * 9
    case = recorded(clocked(speeds, {"a": [1e3 * speed for speed in speeds]})).cases.iloc[0]
    assert (case["latency_ms"], case["kernels_ms"]) == (1, 1)


def test_a_busy_run_says_so_first_and_keeps_its_latency():
    case = disturbed(clocked([1] * 4 + [3] * 8, {"a": [1000] * 4}), range(4, 12))
    result = recorded(replace(case, disturbed_turns=8))
    assert result.findings[0].startswith("The machine was busy: other programs disturbed 86%")
    row = result.cases.iloc[0]
    assert list(row[["latency_ms", "kernels_ms", "busy_share"]]) == pytest.approx([3, 1, 24 / 28])
    assert "other programs 2.0" in text_of(result)
    assert "Trust the latency" not in text_of(result)


@pytest.mark.parametrize("clean", [0, 3])
def test_too_few_clean_turns_give_no_kernel_times(clean, no_report):
    case = disturbed(clocked([3] * 12, {"a": [1000] * clean}), range(12))
    result = recorded(replace(case, disturbed_turns=12 - clean))
    assert result.kernels[["time_ms", "share"]].isna().all(axis=None)
    assert (len(result.findings), "Kernel times are unknown" in text_of(result)) == (1, True)
    assert len(onnxprof.load(result.save("out").parent).kernels) == 1


def test_no_finding_rests_on_disturbed_calls():
    # Load makes batch 1 look slow. Its clean rounds show that batching gains nothing.
    small = disturbed(timed([10] * 6 + [30] * 12), range(6, 18))
    large = disturbed(timed([40] * 18, batch=4), [])
    assert "Batching does not help" in recorded(small, large).findings[1]
    assert recorded(disturbed(small, range(18)), large).findings[1:] == []


def test_a_hidden_case_is_not_compared():
    one, two = disturbed(timed([10] * 8, threads=1), []), timed([30] * 8, threads=2)
    hidden = disturbed(two, range(1, 8))
    assert lacks_clean_calls(hidden) and cost_ratio(one, hidden, TuneRequest("latency")) == (
        None,
        "",
    )
    assert ratio(one, hidden) is None
    compared = recorded(one, hidden, kind="compare", pairs=[(0, 1)])
    assert compared.comparison["verdict"][0] == "inconclusive"
    assert "It is unknown which is faster" in compared.findings[1]


def test_one_disturbed_turn_of_three_does_not_hide_a_case():
    assert not lacks_clean_calls(disturbed(timed([10] * 3), [1]))


def compared(seed, planted):
    """Forty layers, with 3% of noise from turn to turn and as much from process to process."""
    random, sides = np.random.default_rng(seed), []
    for factor in (1, planted):
        luck = np.tile(random.lognormal(0, 0.03, (40, 6)), 3)
        times = 100 * luck * random.lognormal(0, 0.03, (40, 18))
        times[7] *= factor
        sides.append(clocked([4] * 18, {f"l{i}": row for i, row in enumerate(times)}, blocks=6))
    changes = real_changes(recorded(*sides, kind="compare", pairs=[(0, 1)]).changes)
    return list(changes["name"][changes["level"] == "layer"])


def test_only_a_change_that_exceeds_the_noise_is_listed():
    assert sum(bool(compared(seed, 1)) for seed in range(20)) <= 1
    assert sum(compared(seed, 1.5) == ["l7"] for seed in range(20)) >= 19


@settings(max_examples=25)
@given(st.lists(st.booleans(), min_size=1, max_size=30))
def test_the_busy_share_is_that_of_the_disturbed_time(flags):
    case = disturbed(timed([2] * len(flags)), [i for i, flag in enumerate(flags) if flag])
    assert recorded(case).cases["busy_share"][0] == pytest.approx(np.mean(flags))
