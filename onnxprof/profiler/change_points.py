"""Finds the points at which a series of results moves to another level and stays there."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.ndimage import median_filter

# A level must hold for this many results. One or two that stand out may be a busy machine.
MIN_RESULTS = 3
# A change must be this many standard errors, since the likeliest of many points is chosen, and
# this many standard deviations, since a machine's speed also wanders.
ERRORS, DEVIATIONS = 5, 2
# The median distance between neighbors of a normal series, in standard deviations.
_NEIGHBORS = 0.954


@dataclass(frozen=True)
class ChangePoint:
    """A lasting jump in a series: `values[start:at]` is before it, `values[at:end]` after."""

    start: int
    at: int
    end: int

    @property
    def is_established(self) -> bool:
        return min(self.at - self.start, self.end - self.at) >= MIN_RESULTS

    def is_recent(self, values: Any) -> bool:
        """Return whether this is the last jump in `values`, after `MIN_RESULTS` steady values."""
        return self.end == len(values) and self.at - self.start >= MIN_RESULTS

    def levels(self, values: Any) -> tuple[Any, Any]:
        """Return the median before the jump and after it. A 2-D array gets one for each column."""
        parts = values[self.start : self.at], values[self.at : self.end]
        return np.median(parts[0], axis=0), np.median(parts[1], axis=0)

    def change(self, values: Any) -> Any:
        before, after = self.levels(values)
        return after - before

    def noise(self, values: Any) -> Any:
        error = math.sqrt(1 / (self.at - self.start) + 1 / (self.end - self.at))
        return deviation(values) * max(DEVIATIONS, ERRORS * error)

    def significance(self, values: Any, least: float = 1e-9) -> float:
        """Return `abs(jump) / max(noise, least)`. Above 1, the jump is significant."""
        return float(abs(self.change(values)) / max(self.noise(values), least))

    def refined(self, values: Any) -> "ChangePoint":
        """Return a copy whose `at` is the index that best splits `values` into before and after."""
        before, after = self.levels(values)
        inside = values[self.start : self.end - 1]
        errors = np.cumsum(abs(inside - before) - abs(inside - after))
        return ChangePoint(self.start, self.start + 1 + int(errors.argmin()), self.end)


def deviation(values: Any) -> Any:
    """Estimate a series' standard deviation from the differences between consecutive values.

    Their median is used, so that jumps and outliers hardly affect the estimate.
    """
    return np.median(np.abs(np.diff(values, axis=0)), axis=0) / _NEIGHBORS


def change_points(values: Any, least: float) -> list[ChangePoint]:
    """Return, in order, the lasting jumps in a series that exceed both its noise and `least`."""
    if len(values) <= MIN_RESULTS:
        return []
    smooth = median_filter(values, 2 * MIN_RESULTS - 1, mode="nearest")
    cuts = _partition(smooth, max(deviation(values) * DEVIATIONS, least / 2) ** 2)
    while points := [ChangePoint(*cuts[i : i + 3]) for i in range(len(cuts) - 2)]:
        significance = [
            point.significance(values, least) * (point.is_established or point.is_recent(values))
            for point in points
        ]
        if min(significance) > 1:
            break
        del cuts[int(np.argmin(significance)) + 1]
    # Smoothing can shift a change that has an outlier beside it.
    for position in range(1, len(cuts) - 1):
        cuts[position] = ChangePoint(*cuts[position - 1 : position + 2]).refined(values).at
    return [ChangePoint(*cuts[i : i + 3]) for i in range(len(cuts) - 2)]


def _partition(values: Any, penalty: float) -> list[int]:
    """Split a series into flat segments, and return their boundaries, from 0 to its length.

    The split minimizes the squared error plus `penalty` for each segment.
    """
    sums = np.concatenate([[0], np.cumsum(values - values[0])])
    costs, starts = np.zeros(len(values) + 1), [0]
    for end in range(1, len(values) + 1):
        options = costs[:end] - (sums[end] - sums[:end]) ** 2 / (end - np.arange(end)) + penalty
        starts.append(int(options.argmin()))
        costs[end] = options.min()
    cuts = [len(values)]
    while cuts[-1]:
        cuts.append(starts[cuts[-1]])
    return cuts[::-1]
