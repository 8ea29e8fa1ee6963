"""An upper confidence bound on a changed model's mean loss, for any distribution of losses.

It is the bound of Learned-Miller and Thomas (arXiv:1905.06208): add one sample that loses
everything, and take a quantile of the mean under random Dirichlet weights. If every sample is
either right or wrong, that is the exact Clopper-Pearson bound. A bound from the standard error
would be tighter, but it misses the rare input that a quantized model gets wholly wrong.
"""

import bisect
import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

# With this many draws, the bound is within about 1% of its exact value.
DRAWS = 20_000
# The sizes of validation set among which the smallest sufficient one is sought, 4% apart.
_SIZES = np.unique(np.geomspace(1, 100_000, 295).astype(int)).tolist()


@dataclass(frozen=True)
class Losses:
    """The quality that a model change cost on each sample, with a weight for each sample.

    For example, a transcript's weight is its number of symbols.
    """

    values: Any
    weights: Any
    # The most that one sample can lose.
    worst: float = 1.0

    @classmethod
    def of_count(cls, wrong: int, samples: int) -> "Losses":
        return cls((np.arange(samples) < wrong).astype(float), np.ones(samples))

    def __len__(self) -> int:
        return len(self.values)

    @cached_property
    def _groups(self) -> tuple[Any, Any, Any]:
        """Group similar samples. Return each group's count, mean weight and mean weighted loss."""
        sizes = np.round(2 * np.log2(np.abs([self.values, self.weights]).clip(1e-9)))
        _, group = np.unique([np.sign(self.values), *sizes], axis=1, return_inverse=True)
        counts = np.bincount(group := group.ravel())
        weights = np.bincount(group, self.weights) / counts
        return counts, weights, np.bincount(group, self.weights * self.values) / counts

    def bound(self, risk: float, samples: int | None = None) -> float:
        """Return an upper bound on the mean quality loss, with confidence 1 - `risk`.

        With `samples`, predict the bound for that many samples with the same distribution of
        losses.
        """
        counts, weights, losses = self._groups
        random = np.random.default_rng(0)
        # A long sample is likelier to hold a given symbol, so the added one is long too.
        added = random.exponential(size=DRAWS) * np.average(self.weights, weights=self.weights)
        draws = random.gamma(counts * (samples or len(self)) / len(self), size=(DRAWS, len(counts)))
        means = (draws @ losses + added * self.worst) / (draws @ weights + added)
        return float(np.quantile(means, 1 - risk))

    def samples_needed(self, limit: float, risk: float) -> int | None:
        """Estimate how many samples would bring `bound` under `limit`. None if over 100,000."""
        if (mean := np.average(self.values, weights=self.weights)) >= limit:
            return None
        # A gain on these samples is likely to be noise, so further ones are not expected to gain.
        within = limit + min(mean, 0)
        place = bisect.bisect(_SIZES, False, key=lambda size: self.bound(risk, size) <= within)
        return _SIZES[place] if place < len(_SIZES) else None


def least_samples(limit: float, risk: float) -> float:
    """Return the fewest samples that can show, with confidence 1 - `risk`, a loss under `limit`.

    This is the best case, in which no sample loses any quality.
    """
    return math.log(risk) / math.log1p(-limit) if 0 < limit < 1 else 0 if limit else math.inf
