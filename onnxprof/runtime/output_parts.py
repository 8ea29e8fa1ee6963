"""Measures an output's error separately for its large and its small values.

A detector's output may hold pixel coordinates beside probabilities, and one norm over both would
only see the coordinates. So the output is cut into slices, one for each index of an axis. Adjacent
slices with far larger values form one part, and the other slices form a second part.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxprof.runtime.workers.script.difference import error_from_squares

# Two parts differ in size by at least this factor, with no slice in between.
GAP = 10
# An output whose values all lie within this distance of 0 has one part.
UNIT = 1.001
# With fewer values than this, a slice can be small or constant by chance.
MIN_VALUES = 8
# A longer axis holds positions or a vocabulary, which are all of one kind.
MAX_SLICES = 2048
# A slice has varied if it spans at least this share of what its part does.
VARIED = 0.05


@dataclass(frozen=True)
class _Slices:
    """Statistics of a model output for each slice along one axis, such as each `y[:, i]`.

    `wrong` sums the squared errors, and `whole` sums the squared expected values.
    """

    values: int
    wrong: Any
    whole: Any
    # The first row is for the actual outputs, and the second for the expected ones.
    lowest: Any
    highest: Any

    def plus(self, other: "_Slices") -> "_Slices":
        return _Slices(
            self.values + other.values,
            self.wrong + other.wrong,
            self.whole + other.whole,
            np.minimum(self.lowest, other.lowest),
            np.maximum(self.highest, other.highest),
        )

    def parts(self) -> list[Any]:
        """Split the slice indices into [large-valued, small-valued], or return them as one group.

        They are split only if some adjacent slices hold far larger values than all the others.
        """
        order = np.argsort(-self.whole)
        sizes = np.sqrt(self.whole[order])
        gaps = np.flatnonzero((sizes[:-1] >= GAP * sizes[1:]) & (sizes[1:] > 0))
        # Probabilities and sound are of one kind, however much their slices differ.
        if not gaps.size or max(self.highest[1].max(), -self.lowest[1].min()) <= UNIT:
            return [order]
        large, small = np.split(order, [gaps[0] + 1])
        # Values of one kind are adjacent. Large values that are scattered are only outliers.
        return [large, small] if np.ptp(large) < len(large) else [order]


class Parts:
    """Compares a model output with its expected values slice by slice, over many calls.

    This finds errors in small values that large ones would hide, and slices that became constant.
    """

    def __init__(self) -> None:
        # None as a key is the whole output. As a value, it marks an axis whose size varies.
        self._axes: dict[int | None, _Slices | None] = {}

    def add(self, actual: Any, expected: Any, wrong: Any, whole: Any) -> None:
        """Add a call's output. `wrong` is `(actual - expected)**2` and `whole` is `expected**2`."""
        # The first of several axes holds samples.
        axes = range(min(expected.ndim - 1, 1), expected.ndim) if expected.ndim else ()
        for axis in (None, *axes) if expected.size else ():
            size = 1 if axis is None else expected.shape[axis]
            earlier = self._axes.get(axis)
            if axis in self._axes and not (earlier and len(earlier.whole) == size):
                self._axes[axis] = None
            elif size <= MAX_SLICES and (size > 1 or axis is None):
                others = tuple(other for other in range(expected.ndim) if other != axis)
                slices = _Slices(
                    expected.size // size,
                    np.ravel(wrong.sum(others)),
                    np.ravel(whole.sum(others)),
                    np.array([np.ravel(array.min(others)) for array in (actual, expected)]),
                    np.array([np.ravel(array.max(others)) for array in (actual, expected)]),
                )
                self._axes[axis] = earlier.plus(slices) if earlier else slices

    def _parts(self) -> list[tuple[int | None, _Slices, Any]]:
        return [
            (axis, slices, part)
            for axis, slices in self._axes.items()
            if slices and slices.values >= MIN_VALUES
            for part in slices.parts()
        ]

    def error(self) -> float:
        """Return the worst relative error, measuring large and small output values separately."""
        sums = ((s.wrong[part].sum(), s.whole[part].sum()) for _, s, part in self._parts())
        return max((error_from_squares(wrong, whole) for wrong, whole in sums if whole), default=0)

    def flattened(self, name: str) -> str:
        """Describe a slice of the output `name` that is constant but should vary, or return ""."""
        for axis, slices, part in self._parts():
            lowest, highest = slices.lowest[:, part], slices.highest[:, part]
            actual, expected = highest - lowest
            varied = expected > VARIED * (highest[1].max() - lowest[1].min())
            if (flat := np.flatnonzero(varied & (actual == 0))).size:
                at = flat[0]
                where = "" if axis is None else f" at index {part[at]} of axis {axis}"
                return (
                    f"{name}{where} is always {lowest[0, at]:.3g}, where the original's goes from "
                    f"{lowest[1, at]:.3g} to {highest[1, at]:.3g}"
                )
        return ""
