import numpy as np
import pytest

from onnxprof.tuner.experiments.subgraph import oddities


@pytest.mark.filterwarnings("error")
def test_an_input_that_is_all_nan_is_described_without_a_warning():
    arrays = {"a": np.full(4, np.nan)}
    assert oddities(arrays) == "; all of them are NaN"
    assert oddities(arrays | {"b": np.array([np.nan, -3.0])}) == "; the largest is 3"


def test_the_share_of_denormals_is_counted():
    assert oddities({"w": np.array([0, 1e-40, 1, 2], "f")}) == "; 25% of them are denormal"
