"""How far one set of a model's outputs is from another."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np


def flatten(outputs: Mapping[str, Any]) -> dict[str, Any]:
    """Outputs with each item of a sequence under a name of its own."""
    return {
        f"{name}[{index}]" if isinstance(value, list) else name: item
        for name, value in outputs.items()
        for index, item in enumerate(value if isinstance(value, list) else [value])
    }


def relative_error(actual: Any, expected: Any) -> float:
    """The L2 norm of the difference over that of `expected`. Equal non-finite values agree."""
    if expected.dtype.kind in "OUS":
        return float(np.mean(actual != expected)) if expected.size else 0.0
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    finite = np.isfinite(expected) & np.isfinite(actual)
    if not np.array_equal(actual[~finite], expected[~finite], equal_nan=True):
        return math.inf
    difference = float(np.linalg.norm(actual[finite] - expected[finite]))
    return difference and difference / max(float(np.linalg.norm(expected[finite])), 1e-30)


def output_error(actual: Mapping[str, Any], expected: Mapping[str, Any]) -> float | None:
    """The worst output's relative L2 error. Outputs are matched by name, or else by position."""
    actual, expected = flatten(actual), flatten(expected)
    values = (
        [actual[name] for name in expected] if actual.keys() == expected.keys() else actual.values()
    )
    if [value.shape for value in values] != [value.shape for value in expected.values()]:
        return None
    pairs = list(zip(values, expected.values(), strict=True))
    if any((a.dtype.kind in "OUS") != (b.dtype.kind in "OUS") for a, b in pairs):
        return None
    # JSON has no infinity, and an error that came back as null would pass for unknown.
    return min(max((_error(a, b) for a, b in pairs), default=0.0), 1e30)


def _error(actual: Any, expected: Any) -> float:
    """For labels and indices it is the share that differ, since their distance means nothing."""
    labels = expected.dtype.kind == "b" or (expected.dtype.kind in "iu" and expected.itemsize > 1)
    if labels and expected.size:
        return float(np.mean(actual != expected))
    return relative_error(actual, expected)
