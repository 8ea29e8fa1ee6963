"""Waiting for a GPU's clocks, its energy, and other jobs on it, on a fake card and clock."""

import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from onnxprof.runtime.devices import gpu_load
from onnxprof.runtime.devices.gpu_load import ClockWarmer, OtherJobs, mean_watts

STEP_S = 0.025


class Card:
    """Its clocks follow from the seconds for which it has worked."""

    def __init__(self, clocks):
        self.worked_s = 0.0
        self.warmer = ClockWarmer(
            lambda: clocks(self.worked_s), (2000, 7000), lambda: self.worked_s
        )

    def work(self):
        self.worked_s += STEP_S
        return True

    def warm_from_idle(self):
        self.worked_s = 0.0
        self.warmer.warm_up(self.work)
        return self.worked_s


@given(st.floats(0, 0.8), st.floats(0.01, 1.5), st.integers(1100, 2000))
def test_warming_ends_soon_after_the_clock_has_stopped_rising(delay_s, ramp_s, top):
    def clocks(seconds):
        return 300 + (top - 300) * min(max(seconds - delay_s + ramp_s / 20, 0) / ramp_s, 1) * (
            seconds > delay_s
        ), 7000

    card = Card(clocks)
    first_s = card.warm_from_idle()
    assert clocks(first_s)[0] >= 0.96 * top
    assert first_s <= delay_s + ramp_s + gpu_load.STEADY_S + 2 * STEP_S
    # From then on the level is known, so there is no wait to see whether it holds.
    assert card.warm_from_idle() <= delay_s + ramp_s + STEP_S


def test_a_card_at_its_clocks_or_without_any_gets_no_extra_calls():
    assert Card(lambda _: (2000, 7000)).warm_from_idle() == 0
    ClockWarmer(lambda: (0, 0), (0, 0)).warm_up(pytest.fail)


def test_the_memory_clock_must_be_up_too():
    card = Card(lambda seconds: (2000, 7000 if seconds > 0.11 else 400))
    assert card.warm_from_idle() == pytest.approx(0.125)


def test_a_clock_that_keeps_rising_or_work_that_runs_out_ends_the_wait():
    card = Card(lambda seconds: (100 * 2**seconds, 7000))
    assert card.warm_from_idle() == pytest.approx(gpu_load.MAX_WARMING_S, abs=STEP_S * 1.1)
    card = Card(lambda _: (300, 400))
    card.warmer.warm_up(lambda: False)
    assert card.warmer.target == (2000, 7000)


@given(st.sampled_from([0.02, 0.1]), st.floats(0, 0.1), st.floats(20, 700))
def test_power_is_right_wherever_the_counters_steps_fall(step_s, phase_s, watts):
    def counter_mj(seconds):
        moved_s = (seconds + phase_s) // step_s * step_s - phase_s
        # Before the load, the card drew a tenth as much.
        return round(1e9 + 1e3 * watts * max(moved_s, moved_s / 10))

    times_s = [poll * gpu_load.POLL_S for poll in range(int(gpu_load.METERING_S / gpu_load.POLL_S))]
    assert mean_watts([(t, counter_mj(t)) for t in times_s]) == pytest.approx(watts, rel=0.02)


def test_a_counter_that_hardly_moves_gives_no_power():
    assert mean_watts([(0, 5), (0.1, 5), (0.2, 9), (0.3, 9), (0.4, 14)]) is None


def card(processes, whole=(0,), clock=lambda: 0):
    """Return a card whose processes have these utilizations, and the watcher of it."""
    readings = iter(whole)
    gpu = SimpleNamespace(
        processes_mb=lambda: processes,
        utilization_by_process=lambda: processes,
        utilization=lambda: next(readings),
    )
    return OtherJobs(gpu, lambda _: None, clock)


def test_our_own_workers_and_idle_neighbors_are_no_other_jobs():
    jobs = card(processes := {1: 0.02})
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as child:
        processes |= {os.getpid(): 0.9, child.pid: 0.5}
        assert jobs.share(os.getpid()) == 0
        processes[2] = 0.4
        assert jobs.share(os.getpid()) == 0.42
        child.communicate(b"\n")


def test_in_a_container_only_a_job_from_before_the_start_is_blamed():
    jobs = card(processes := {1: 0.0})
    processes[900] = 0.9
    assert jobs.share(7) == 0
    processes[1] = 0.3
    assert jobs.share(7) == 0.3


@pytest.mark.parametrize(("whole", "share"), [((0.9, 0.8), 0.8), ((0.9, 0), 0), ((0.3,), 0)])
def test_an_unlisted_job_counts_if_it_keeps_the_idle_card_busy(whole, share):
    assert card({}, whole).share(7) == share


def test_an_unlisted_job_that_has_ended_is_no_longer_blamed():
    now_s = [0]
    jobs = card({}, (0.9, 0.9, 0), lambda: now_s[0])
    assert jobs.share(7) == 0.9
    now_s[0] += gpu_load.RECHECK_S + 1
    assert jobs.share(7) == 0
