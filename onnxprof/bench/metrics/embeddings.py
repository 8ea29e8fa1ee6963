"""The metric for embeddings: their direction, and the neighbours that a search would find."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from onnxprof.bench.metrics.classes import EMBEDDING_STEP
from onnxprof.bench.metrics.metric import Arrays, Example, Match, Metric, is_float, unpadded
from onnxprof.text import named, rounded_down

FEATURES = "embed(ding)?s?|embs?|hidden|features?|pool(er|ed)"
# Each sample's neighbours are sought among the others, of which they are at most the second share.
NEIGHBOURS, NEIGHBOUR_SHARE = 10, 0.2
LEAST_LENGTH = 16


def _unit(vectors: Any) -> Any:
    vectors = np.nan_to_num(np.asarray(vectors, float), posinf=0, neginf=0)
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-30)


@dataclass(frozen=True)
class Embedding(Metric):
    """A sample scores its cosine, or how well its neighbours are kept if that is worse.

    A neighbour counts for as much as it stands out among the original's similarities, so two that
    were nearly as near may change places. Tokens are first averaged, without the padding.
    """

    name = "embedding"
    counts = False
    together = 2000

    @classmethod
    def of(cls, output: str, examples: Sequence[Example], asked: bool) -> Self | None:
        first = examples[0].outputs[output]
        if not is_float(first) or not first.size or first.ndim < 1:
            return None
        if len({_vector(each.outputs[output], each.sample).shape for each in examples}) > 1:
            return None
        length = len(_vector(first, examples[0].sample))
        is_vector = first.size == length and not length % EMBEDDING_STEP
        is_vector = is_vector and not named(output, "states?|audio|wave?(form)?")
        fits = length >= LEAST_LENGTH and (named(output, FEATURES) or is_vector)
        return cls((output,)) if asked or (fits and (first.ndim <= 3 or is_vector)) else None

    def read(self, outputs: Arrays, sample: Arrays) -> Any:
        return _unit(_vector(outputs[self.outputs[0]], sample))

    def match(self, answer: Any, truth: Any) -> Match:
        if answer.shape != truth.shape:
            return 0, 1
        return 1 if np.array_equal(answer, truth) else float(np.clip(answer @ truth, 0, 1)), 1

    def match_all(self, answers: list[Any], truths: list[Any]) -> tuple[list[Match], str]:
        cosines = np.array([score for score, _ in map(self.match, answers, truths)], float)
        details = f"mean cosine {rounded_down(cosines.mean(), 4)}"
        count = min(NEIGHBOURS, int(NEIGHBOUR_SHARE * len(truths)))
        if not count or len({each.shape for each in (*answers, *truths)}) > 1:
            return [(score, 1) for score in cosines], details
        actual, expected = (np.array(each) @ np.array(each).T for each in (answers, truths))
        expected -= (expected.sum(1) - expected.diagonal())[:, None] / (len(truths) - 1)
        for similarities in (actual, expected):
            np.fill_diagonal(similarities, -np.inf)
        chosen, nearest = (np.argsort(-x, 1, kind="stable")[:, :count] for x in (actual, expected))
        kept, whole = (np.take_along_axis(expected, x, 1).sum(1) for x in (chosen, nearest))
        shares = np.divide(kept, whole, np.ones(len(truths)), where=whole > 1e-6).round(9)
        same = (chosen[:, :, None] == nearest[:, None]).any(2).mean()
        details += f", {rounded_down(100 * same, 1)}% of the nearest {count} the same"
        return [(score, 1) for score in np.clip(np.minimum(cosines, shares), 0, 1)], details


def _vector(array: Any, sample: Arrays) -> Any:
    if array.ndim != 3:
        return array.ravel()
    kept = unpadded(array, sample)
    return array[kept].sum(0, float) / max(kept.sum(), 1)
