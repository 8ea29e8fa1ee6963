"""Whole searches on candidates whose true loss is known, with the real policy and splits."""

import numpy as np

from onnxprof.bench.metrics.loss_bound import least_samples
from onnxprof.bench.metrics.scorer import paired_score
from onnxprof.inputs.dataset import Dataset
from onnxprof.tuner.policy import POLICY
from onnxprof.tuner.verdicts import Quality
from tests.tuner.test_search import Effect, Pretender

LIMIT = 0.01


def flips(random, loss, count):
    """A classifier: each sample is right or wrong."""
    return (random.random(count) < loss).astype(float), np.ones(count)


def garbled_lines(random, loss, count):
    """A recogniser: lines of any length, of which a few lose most of their symbols."""
    lost = (random.random(count) < loss / 0.7) * random.uniform(0.4, 1, count)
    return lost, random.integers(5, 80, count).astype(float)


def rare_ruin(random, loss, count):
    """An encoder: every sample loses 0.2%, and the rest of the loss is in a few that are ruined."""
    ruined = random.random(count) < (loss - 0.002) / 0.998
    return np.where(ruined, 1, random.uniform(0.001, 0.003, count)), np.ones(count)


class Lossy(Pretender):
    """The more that a candidate loses, the faster it is, so the search is drawn to the worst."""

    def __init__(self, losses, samples, draw, random):
        effects = {
            f"int8_{place}": Effect(0.7 ** (place + 1), gain=random.random(), slot="precision")
            for place in range(len(losses))
        }
        super().__init__(effects)
        self.losses = dict(zip(effects, sorted(losses), strict=True))
        self._drawn = {name: draw(random, loss, samples) for name, loss in self.losses.items()}
        self._sets = {x: Dataset(range(samples)).split(x, True) for x in ("choose", "validate")}

    def _quality(self, candidate, split):
        lost, weights = (column[self._sets[split]] for column in self._drawn[candidate[0].name])
        before, after = (list(zip(x, weights, strict=True)) for x in (lost * 0 + 1, 1 - lost))
        score, losses = paired_score("top1", ("out",), before, after, counts=True)
        available = len(self._sets["validate"])
        return Quality(
            candidate,
            0.02,
            len(lost),
            score=score,
            chooses=split == "choose",
            lossy=True,
            losses=[losses],
            available=available,
            too_few=available < least_samples(LIMIT, POLICY.first_risk),
        )

    def check(self, proposal):
        return self._quality(proposal.candidate, "choose")

    def validate(self, candidate):
        return self._quality(candidate, "validate")


def handed_over(losses, samples, draw, random):
    """The true loss of one search's winner, which is 0 for the original."""
    subject = Lossy(losses, samples, draw, random)
    return sum(subject.losses[name] for name in subject.search(max_drop=LIMIT))
