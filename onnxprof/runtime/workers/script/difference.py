"""The relative error between two arrays. It is here so that workers and their parent share it."""

import math
from typing import Any

import numpy as np


def finite_pair(actual: Any, expected: Any) -> tuple[Any, Any, bool]:
    """Return both arrays as float64 with NaN and inf zeroed, and whether those entries matched."""
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    finite = np.isfinite(expected) & np.isfinite(actual)
    agreed = np.array_equal(actual[~finite], expected[~finite], equal_nan=True)
    return np.where(finite, actual, 0), np.where(finite, expected, 0), agreed


def error_from_squares(wrong: float, whole: float) -> float:
    """Return the relative error, from the squared norms of the difference and of the reference."""
    return math.sqrt(wrong / max(whole, 1e-60))


def relative_error(actual: Any, expected: Any) -> float:
    """Return `norm(actual - expected) / norm(expected)`, or for strings the share that differ."""
    if expected.dtype.kind in "OUS":
        return float(np.mean(actual != expected)) if expected.size else 0.0
    actual, expected, agreed = finite_pair(actual, expected)
    wrong, whole = (float(np.vdot(array, array)) for array in (actual - expected, expected))
    return error_from_squares(wrong, whole) if agreed else math.inf
