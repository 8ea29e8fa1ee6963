"""Ranking layers by their error, and choosing those to leave in float."""

import math

import pytest
from hypothesis import given, reject
from hypothesis import strategies as st

from onnxprof.errors import NothingToFix
from onnxprof.passes.child import by_bisection
from onnxprof.tuner.mixed_precision import Savings, to_exclude

LAYERS = st.lists(st.tuples(st.floats(0, 1), st.floats(-2, 9), st.floats(0, 2)), min_size=1)


@given(LAYERS, st.floats(0.01, 1))
def test_the_layers_that_are_quantized_fit_the_error_and_save_time(layers, share):
    errors, saved, border = (
        {str(index): x for index, x in enumerate(column)} for column in zip(*layers, strict=True)
    )
    savings = Savings(saved, border)
    try:
        quantized = errors.keys() - to_exclude(errors, savings, share)
    except NothingToFix:
        reject()
    room = share**2 * sum(error**2 for error in errors.values())
    assert sum(errors[layer] ** 2 for layer in quantized) <= room + 1e-12
    assert savings.of(quantized) > 0


def test_the_layer_that_errs_most_for_its_saving_goes_first():
    errors, saved = {"a": 0.1, "b": 0.1, "c": 0.1}, {"a": 5, "b": 1, "c": 5}
    assert to_exclude(errors, Savings(saved), 0.85) == ("b",)


def test_an_island_that_saves_less_than_its_conversions_stays_in_float():
    saved = {"a": 9, "b": -5, "island": 1, "c": -5, "d": 9, "gap": -1, "e": 9}
    assert to_exclude({}, Savings(saved, dict.fromkeys(saved, 1)), 1) == ("b", "island", "c")
    with pytest.raises(NothingToFix, match="no layer is faster in float"):
        to_exclude({}, Savings({"a": 1, "b": 2}), 1)


@given(st.integers(1, 100), st.data())
def test_the_worst_layer_is_found_long_before_all_are_tried(count, data):
    true, tries = [0.001] * count, []
    true[worst := data.draw(st.integers(0, count - 1))] = 0.5

    def error(layers):
        tries.append(layers)
        return math.hypot(*(true[index] for index in layers))

    early = by_bisection(count, error, lambda: len(tries) >= 2 * count.bit_length())
    assert early[worst] == 0.5 and sorted(early)[:-1] == pytest.approx([0.001] * (count - 1))
    assert by_bisection(count, error, lambda: False) == true
