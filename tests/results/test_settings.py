import numpy as np
import pytest

from onnxprof.errors import InputError
from onnxprof.results.settings import make_settings


def test_values_are_taken_as_people_give_them():
    settings = make_settings(
        {"batch": np.array([4, 1, 4]), "opt": "ALL", "threads": range(1, 3), "dim": {"n": 5}}
    )
    assert (settings.batch, settings.opt, settings.threads) == ((4, 1), ("all",), (1, 2))
    assert settings.dim == {"n": (5,)}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch": 0}, "--batch must be 1 or more"),
        ({"batch": 1.5}, "wrong type"),
        ({"threads": 100_000}, "1,024 or less"),
        ({"timeout": float("nan")}, "--timeout must be"),
        ({"opt": "extnded"}, "Did you mean extended"),
        ({"bacth": 1}, "Did you mean batch"),
        ({"dim": "n=1"}, "takes a dict"),
        ({"inputs": "nowhere.npz"}, "--inputs nowhere.npz does not exist"),
        ({"custom_ops": [".", "ops.so"]}, "--custom-ops ops.so does not exist"),
        ({"metric": "boxs"}, "Did you mean boxes"),
        ({"workers": 2, "runs": 5}, "2 workers need --runs 120"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(InputError, match=message):
        make_settings(options)
