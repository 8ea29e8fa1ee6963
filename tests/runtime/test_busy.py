"""Layer times and warnings on a busy machine. Every disturbance here is injected."""

from array import array
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

import onnxprof
from onnxprof.report import live
from onnxprof.report.result import wrap
from onnxprof.results.measurement import Cause, Kernel, Quickest
from onnxprof.results.recording import ProfileRecording, Source
from onnxprof.runtime.devices import neighbors
from onnxprof.runtime.devices.neighbors import Usage
from onnxprof.runtime.timers import quickest
from onnxprof.runtime.workers.script import clocked
from onnxprof.runtime.workers.script.clocked import QuickestTimes, Stamps
from tests import graphs
from tests.running import disturbed, quick, recorded, text_of, timed
from tests.runtime.injection import edit_replies, model_bytes, skip_peaks
from tests.runtime.test_load import measured, served
from tests.tuner.test_experiments import pooling, timed_here
from tests.tuner.timing import faster_with, without_benchmarks


def stamps(wall_us, cpu_us=()):
    """A call in which kernel i, whose clock has the id i + 1, takes these times."""
    ends_ns = [0, *np.cumsum(wall_us) * 1000]
    wall = [int(x) for number, ns in enumerate(ends_ns) for x in (ns, number)]
    cpu = [0, *np.cumsum(cpu_us) * 1000] if len(cpu_us) else []
    return Stamps(array("q", wall), array("q", map(int, cpu)))


@settings(max_examples=30)
@given(st.lists(st.integers(1, 900), min_size=2, max_size=30), st.integers(0, 99))
def test_kernels_keep_their_times_although_every_call_is_disturbed(true_us, seed):
    random, times = np.random.default_rng(seed), QuickestTimes(len(true_us) + 1)
    for number in range(quickest.ENOUGH_CALLS):
        waits_us = 3000 * (random.random(len(true_us)) < 0.3)
        waits_us[number % len(true_us)] = 3000
        times.add([stamps(true_us + waits_us)])
    assert times.reading([1.0])["us"][1:] == pytest.approx(true_us)


def test_a_kernel_that_outlasts_every_time_slice_gets_its_processor_time():
    times = QuickestTimes(3)
    for wait_us in (9000, 12_000, 6000):
        times.add([stamps([50, 8000 + wait_us], cpu_us=[60, 8000])])
    assert times.reading([1.0])["us"][1:] == pytest.approx([50, 8000])


def test_more_calls_are_wanted_until_two_halves_agree_or_there_are_enough():
    agreeing, differing = np.array([[1.0, 3], [2, 6]]), np.array([[1.0, 3], [3, 1]])
    assert quickest.summarize(8, differing) == Quickest(8, 0.5)
    asked = [(2, agreeing), (8, agreeing), (8, differing), (quickest.ENOUGH_CALLS, differing)]
    assert [quickest.is_enough(quickest.summarize(*x)) for x in asked] == [False, True, False, True]


@pytest.mark.parametrize("busy", [False, True])
def test_only_a_wholly_disturbed_turn_has_quickest_times_for_typical_ones(busy, monkeypatch):
    def timed(call, count):
        for _ in range(count):
            call()
        return {"ms": [1000] * count, "disturbed": list(range(count * busy))}

    monkeypatch.setattr(clocked, "timed", timed)
    reply = clocked.ClockedCalls([list], [1.0]).turn(0, 4, 1, "with_cpu")
    assert (reply["typical"] is None, reply["quickest"] is None) == (busy, not busy)


@pytest.fixture
def busy_machine(monkeypatch):
    """Every call is disturbed, and takes 300 ms. 8-bit weights halve its processor time."""
    model = graphs.mlp(width=256)

    def beside_a_busy_program(method, reply, config):
        if method == "run":
            count = len(reply["ms"])
            cpu_ms = 100 if model_bytes(config) > 0.9 * model.ByteSize() else 50
            reply.update(ms=[300] * count, disturbed=list(range(count)), cpu_ms=cpu_ms * count)
        elif method == "clocks.turn":
            least = reply["typical"] | {"calls": 30, "halves_us": [reply["typical"]["us"]] * 2}
            reply.update(typical=None, quickest=least)
        return reply

    edit_replies(monkeypatch, beside_a_busy_program)
    skip_peaks(monkeypatch)
    return model


@pytest.mark.e2e
@pytest.mark.parametrize("method", ["clocks", "trace"])
def test_layer_shares_are_given_with_how_far_to_trust_them(busy_machine, method):
    options = {"execution_mode": "ORT_PARALLEL"} if method == "trace" else {}
    result = quick(busy_machine, runs=4, session_option=options)
    row = result.cases.iloc[0]
    assert (row["method"], row["busy_share"], row["latency_ms"]) == (method, 1, 300)
    assert np.isnan(row["latency_low_ms"]) and row["undisturbed_ms"] < 300
    assert result.kernels["share"].sum() == pytest.approx(1)
    assert result.findings[0].startswith("The machine was busy")
    assert "its fastest in" in result.findings[0] and "unexplained" not in text_of(result)
    assert onnxprof.load(result.save("out").parent).kernels["share"].sum() == pytest.approx(1)


@pytest.mark.e2e
@pytest.mark.usefixtures("busy_machine")
@pytest.mark.parametrize("method", ["clocks", "trace"])
def test_a_search_still_finds_rewrites_of_slow_layers(method):
    options = {"goal": "latency", "runs": 2, "threads": 1, "provider": "cpu", "opt": "all"}
    options["session_option"] = {"execution_mode": "ORT_PARALLEL"} if method == "trace" else {}
    with timed_here(0.2), without_benchmarks(faster_with(), profiled=True):
        assert "pool_by_axis" in set(onnxprof.tune(pooling(), **options).fixes["fix"])


@pytest.mark.e2e
def test_a_search_ranks_disturbed_calls_by_processor_time(busy_machine):
    options = {"provider": "cpu", "threads": 1, "runs": 4, "warmup": 0}
    tuned = onnxprof.tune(busy_machine, goal="latency", fix="weights_8bit", max_error=1, **options)
    assert tuned.best and tuned.findings[0].startswith("The machine was busy")
    assert tuned.fixes["ratio"][0] == pytest.approx(0.5)
    assert "disturbed" in tuned.save("out").read_text()


def test_a_model_that_was_timed_on_a_busy_machine_is_marked_and_has_no_interval():
    def of(name, measurement):
        return replace(measurement, case=replace(measurement.case, model=name))

    cases = [of("small", disturbed(timed([47.9] * 6), range(6))), of("large", timed([20.0] * 6))]
    sources = [Source("small", ""), Source("large", "")]
    result = wrap(ProfileRecording(sources=sources, measurements=cases))
    assert "small 47.9 busy" in text_of(result) and "large 20.0 50.0" in text_of(result)
    assert list(result.cases["latency_low_ms"].notna()) == [False, True]


def test_a_finding_without_a_time_stands_below_those_with_one():
    kernels = [Kernel("k", "Conv", [9000.0], "cpu", "model", ["k"], ["Conv"])]
    with_times = replace(timed([10.0] * 6), kernels=kernels)
    without = replace(timed([10.0] * 6, batch=2), causes=[Cause("einsum", ["e"], "ab,bc")])
    first, *_, last = recorded(with_times, without)._view.summary.findings
    assert (first.affected_ms > 0, last.cause) == (True, "einsum")


@pytest.mark.parametrize("busy_share", [0.0, 0.9])
def test_a_rate_that_held_says_if_the_machine_was_busy(busy_share):
    intervals = [replace(interval, busy_share=busy_share) for interval in served(50, 5)]
    text = text_of(recorded(measured(50, intervals)))
    assert ("The machine was busy, so measure again" in text) == bool(busy_share)


def test_other_processes_are_told_by_id_even_if_their_names_change(monkeypatch):
    looks = iter(
        [{7: ("worker/a", 90.0), 8: ("make", 5.0)}, {7: ("worker/b", 90.0), 8: ("make", 6.5)}]
    )
    monkeypatch.setattr(neighbors, "_cpu_times", lambda: next(looks))
    monkeypatch.setattr(neighbors, "time", SimpleNamespace(monotonic=iter([0, 0.1, 2]).__next__))
    monkeypatch.setattr(neighbors.psutil.Process, "children", lambda *_, **__: [])
    watch = neighbors.Neighbors()
    assert (watch.usage(), watch.usage()) == (None, Usage(0.75, "make (pid 8)", 0.75))


@pytest.mark.parametrize(
    ("cores", "disturbed_rounds", "expected"),
    [(0.2, 0, ""), (1.9, 0, "is make (pid 8), at 95% of"), (0, 4, "No busy process can be seen")],
)
def test_the_notice_comes_once_and_names_the_busiest(
    cores, disturbed_rounds, expected, monkeypatch
):
    monkeypatch.delenv("ONNXPROF_IGNORE_LOAD")
    monkeypatch.setattr(live.os, "cpu_count", live.usable_cores)
    monkeypatch.setattr(live.Neighbors, "usage", lambda _: Usage(cores, "make (pid 8)", cores / 2))
    watch = live.BusyWatch((notices := []).append)
    watch.check(ProfileRecording())
    measurement = disturbed(timed([1.0] * 4), range(disturbed_rounds))
    for _ in range(2):
        watch.check(ProfileRecording(measurements=[measurement]))
    assert len(notices) == bool(expected) and expected in "".join(notices)
