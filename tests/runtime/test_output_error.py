"""How outputs are judged: by their parts, and only where a check could fail."""

from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from onnxprof.runtime.output_error import agreement
from onnxprof.runtime.workers.script import interleaved_sessions
from onnxprof.runtime.workers.script.difference import relative_error

RANDOM = np.random.default_rng(0)


def agreed(actual, expected):
    return agreement([({"y": actual}, {"y": expected})])


@given(st.sampled_from([(0, 1, 2), (0, 2, 1)]), st.integers(1, 30), st.booleans())
def test_scores_are_not_hidden_by_the_pixels_beside_them(order, classes, scores_first):
    boxes, scores = RANDOM.uniform(0, 640, (1, 4, 50)), RANDOM.random((1, classes, 50))

    def joined(scores):
        return np.concatenate([boxes, scores][:: -1 if scores_first else 1], 1).transpose(order)

    assert relative_error(joined(0 * scores), joined(scores)) < 0.01
    dead, weak = (agreed(joined(factor * scores), joined(scores)) for factor in (0, 0.8))
    assert (dead.error, weak.error) == pytest.approx((1, 0.2))
    assert "is always 0" in dead.flattened and not weak.flattened


def test_an_output_of_one_kind_has_the_plain_error():
    rows = np.where(np.arange(64) % 16 < 8, 0.9, 1e-4)[:, None] * RANDOM.random((1, 1, 64, 64))
    outliers = RANDOM.standard_normal((1, 16, 64)) * np.where(np.arange(64) % 30, 1, 100)
    for expected in (rows, outliers, RANDOM.standard_normal((9, 1000))):
        actual = expected + 1e-3 * RANDOM.standard_normal(expected.shape)
        assert agreed(actual, expected).error == pytest.approx(relative_error(actual, expected))


def test_a_small_variation_that_becomes_constant_is_seen_across_calls():
    calls = [({"y": np.array([100.0])}, {"y": np.array([100 + step / 10])}) for step in range(9)]
    assert agreement(calls).error < 0.01 and "y is always 100" in agreement(calls).flattened


@pytest.mark.parametrize("blank", [np.full((2, 3), np.nan), np.zeros((0, 6)), np.zeros(0, int)])
def test_an_output_without_numbers_is_no_check(blank):
    assert agreed(blank, blank).all_blank
    outputs = {"boxes": blank, "count": np.ones(1)}
    partly = agreement([(outputs, outputs)])
    assert (partly.blank, partly.all_blank) == (("boxes",), False)


@pytest.mark.parametrize(
    ("actual", "expected", "error"),
    [
        ([3, 4.5], [3, 4.0], 0.1),
        ([3, 4.5, np.nan, np.inf], [3, 4, np.nan, np.inf], 0.1),
        ([3, np.nan], [3, 1.0], np.inf),
        ([0.0], [0.0], 0),
        (["a", "b"], ["a", "c"], 0.5),
    ],
)
def test_a_check_and_an_experiment_measure_the_same_error(actual, expected, error):
    actual, expected = np.array(actual), np.array(expected)
    assert relative_error(actual, expected) == pytest.approx(error)
    assert agreed(actual, expected).error == pytest.approx(min(error, 1e30))
    assert differ([[expected]], [[actual]], min(error, 1e30) - 1e-9)
    assert not differ([[expected]], [[actual]], error + 1e-9)


def differ(a_calls, b_calls, limit=0, cut=False):
    a, b = SimpleNamespace(outputs=a_calls), SimpleNamespace(outputs=b_calls)
    return interleaved_sessions._differ(a, b, limit, cut)


def test_an_experiment_may_regroup_its_calls_and_shorten_only_rows_that_are_cut():
    rows = np.arange(6.0).reshape(2, 3)
    singly = [[row, [row, row[:0]], []] for row in rows]
    assert not differ(singly, [[rows, list(rows), []]])
    assert differ(singly, [[rows, list(rows[::-1]), []]])
    assert differ([[rows]], [[rows[:, :2]]]) and not differ([[rows]], [[rows[:, :2]]], cut=True)


def test_a_row_with_a_nan_has_no_top_class():
    scores = np.array([[2.0, 1], [2, 1]])
    assert agreed(np.array([[np.nan, 1], [2, 1]]), scores).top1 == 0.5
