"""The one A/B comparison: B's time over A's, from interleaved timings.

A sampler times both sides round after round, and yields the ratio so far. `compare` draws from it
until a `Stop` is met, and `statistics.verdict` judges the result. Each sampler's interval allows
for the luck that its own rounds cannot reveal, so the same verdict holds for them all.
"""

import math
from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import dataclass

from onnxprof.bench.statistics import Estimate


@dataclass(frozen=True)
class Ratio:
    """B's time over A's, as far as the rounds up to now tell it."""

    # None while there are too few undisturbed calls.
    estimate: Estimate | None = None
    rounds: int = 0
    # How many of those rounds other programs disturbed.
    disturbed: int = 0


Sampler = Generator[Ratio, None, None]


@dataclass(frozen=True)
class Stop:
    """A condition that ends a comparison, once it has had this many `rounds`.

    The ratio's whole interval must lie under `below`, lie over `above`, or be as narrow as `width`.
    """

    rounds: int
    below: float = 0.0
    above: float = math.inf
    width: float = 0.0

    def is_met(self, ratio: Ratio) -> bool:
        if ratio.rounds < self.rounds or not (estimate := ratio.estimate):
            return False
        is_clear = (estimate.high or math.inf) < self.below or (estimate.low or 0) > self.above
        return is_clear or estimate.width <= self.width


def compare(sampler: Sampler, stops: Sequence[Stop], most_rounds: float = math.inf) -> Ratio:
    """Sample until a `Stop` is met, `most_rounds` were undisturbed, or the sampler ends."""
    ratio = Ratio()
    with closing(sampler):
        for ratio in sampler:
            is_decided = any(stop.is_met(ratio) for stop in stops)
            if is_decided or ratio.rounds - ratio.disturbed >= most_rounds:
                break
    return ratio
