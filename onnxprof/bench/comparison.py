"""The one A/B comparison: B's time over A's, from interleaved timings.

A sampler times both sides round after round, and yields the ratio so far. `compare` draws from it
until a stopping rule is met, and `statistics.verdict` judges the result. Each sampler's interval
allows for the luck that its own rounds cannot reveal, so the same verdict holds for them all.
"""

import math
from collections.abc import Generator, Iterable
from contextlib import closing
from dataclasses import dataclass

from onnxprof.bench.statistics import Estimate


@dataclass(frozen=True)
class Ratio:
    # None while there are too few undisturbed calls.
    estimate: Estimate | None = None
    rounds: int = 0
    # How many of those rounds other programs disturbed.
    disturbed: int = 0


Sampler = Generator[Ratio, None, None]


@dataclass(frozen=True)
class Stop:
    """From `rounds` on, stop once the interval is all below or above a value, or is this narrow."""

    rounds: int
    below: float = 0.0
    above: float = math.inf
    width: float = 0.0

    def is_met(self, ratio: Ratio) -> bool:
        if ratio.rounds < self.rounds or not (estimate := ratio.estimate):
            return False
        is_clear = (estimate.high or math.inf) < self.below or (estimate.low or 0) > self.above
        return is_clear or estimate.width <= self.width


def compare(sampler: Sampler, stops: Iterable[Stop], most_rounds: float = math.inf) -> Ratio:
    """Sample until a rule is met, `most_rounds` were undisturbed, or the sampler ends."""
    ratio, rules = Ratio(), list(stops)
    with closing(sampler):
        for ratio in sampler:
            if ratio.rounds - ratio.disturbed >= most_rounds or any(x.is_met(ratio) for x in rules):
                break
    return ratio
