import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from onnxprof.bench.statistics import Estimate, latency, median_interval, p95, ratio, verdict
from onnxprof.profiler.scaling import fit
from tests.running import timed

times = st.lists(st.floats(0.01, 1e4), min_size=2, max_size=40)


@pytest.mark.parametrize("rounds", [4, 6, 30])
def test_the_interval_holds_the_true_median_19_times_in_20(rounds):
    draws = np.random.default_rng(0).lognormal(0, 0.3, (1000, rounds))
    held = [e.low <= 1 <= e.high for e in (median_interval(list(row)) for row in draws)]
    assert 0.92 <= np.mean(held) <= 0.99


def test_the_ratios_interval_covers_the_luck_of_each_process():
    random = np.random.default_rng(0)

    def side():
        luck = np.tile(random.lognormal(0, 0.03, 6), 5)
        return timed(luck * random.lognormal(0, 0.005, 30), blocks=6)

    estimates = [ratio(side(), side()) for _ in range(400)]
    assert np.mean([e.low <= 1 <= e.high for e in estimates]) >= 0.92


@given(times, st.floats(0.1, 10), st.integers(0, 1), st.integers(1, 2))
def test_a_ratio_is_found_and_turns_over_with_its_sides(values, factor, group, blocks):
    a = timed(values, blocks=blocks)
    b = timed([value * factor for value in values], group=group, blocks=blocks)
    forward, back = ratio(a, b), ratio(b, a).inverse()
    assert forward.value == pytest.approx(factor)
    assert (back.low, back.high) == pytest.approx((forward.low, forward.high))


def test_separate_runs_must_differ_by_more_than_drift():
    a = timed([10.0] * 20)
    assert verdict(ratio(a, timed([10.6] * 20))) == "slower"
    assert verdict(ratio(a, timed([10.6] * 20, group=1))) == "inconclusive"
    assert verdict(ratio(a, timed([13.0] * 20, group=1))) == "slower"


def test_verdicts():
    ends = [(0.99, 1.01), (0.9, 0.97), (1.03, 1.2), (0.9, 1.1), (None, None)]
    found = [verdict(Estimate(1, low, high)) for low, high in ends]
    assert found == ["same", "faster", "slower", "inconclusive", "inconclusive"]


def test_nothing_is_claimed_that_the_samples_cannot_support():
    assert latency(timed([5])) == Estimate(5)
    assert p95(timed([5] * 19)) is None
    assert p95(timed([5] * 20)) == 5


@given(st.floats(0, 100), st.floats(0.01, 100))
def test_the_fit_recovers_a_fixed_cost_and_a_cost_per_sample(fixed, slope):
    sizes = np.array([1.0, 2, 8, 16])
    found = fit(sizes, (fixed + slope * sizes)[None])
    assert (found[0][0], found[1][0]) == pytest.approx((fixed, slope), rel=1e-6, abs=1e-6)
