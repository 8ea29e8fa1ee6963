"""Compares the speed of two alternatives, A and B, as B's time divided by A's.

A sampler is a generator that times A and B in alternation, and yields the ratio so far. `compare`
reads the sampler until a `Stop` condition is met. `statistics.verdict` then says whether B is
faster, slower or the same, from the ratio's confidence interval. Each sampler widens that interval
for the noise that more rounds would not average out, such as a process's memory layout.
"""

import math
from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import dataclass

from onnxprof.bench.statistics import Estimate


@dataclass(frozen=True)
class Ratio:
    """The estimate of B's time divided by A's, from the benchmark rounds run so far."""

    # None while there are too few undisturbed calls.
    estimate: Estimate | None = None
    rounds: int = 0
    # How many of those rounds other programs disturbed.
    disturbed: int = 0


Sampler = Generator[Ratio, None, None]


@dataclass(frozen=True)
class Stop:
    """A condition for ending an A/B benchmark early, checked after at least `rounds` rounds.

    It is met when the confidence interval of B's time divided by A's lies wholly under `below`,
    lies wholly over `above`, or is as narrow as `width`.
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
    """Read A/B time ratios from `sampler` until a `Stop` is met, and return the last ratio.

    It also stops after `most_rounds` rounds, not counting those that other programs disturbed.
    """
    ratio = Ratio()
    with closing(sampler):
        for ratio in sampler:
            is_decided = any(stop.is_met(ratio) for stop in stops)
            if is_decided or ratio.rounds - ratio.disturbed >= most_rounds:
                break
    return ratio
