import numpy as np
import pytest

from onnxprof.tuner.experiments.subgraph import unusual_values


@pytest.mark.filterwarnings("error")
def test_an_input_that_is_all_nan_is_described_without_a_warning():
    arrays = {"a": np.full(4, np.nan)}
    assert unusual_values(arrays) == "; all of them are NaN"
    assert unusual_values(arrays | {"b": np.array([np.nan, -3.0])}) == "; the largest is 3"


def test_the_share_of_denormals_is_counted():
    assert unusual_values({"w": np.array([0, 1e-40, 1, 2], "f")}) == "; 25% of them are denormal"
