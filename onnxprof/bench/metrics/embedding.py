"""Scores how close a changed model's embeddings are to the original model's.

A sample gets the lower of two scores: the cosine similarity of its two embeddings, and how well its
nearest neighbors among the other samples stay the same. For example, a vector that is only scaled
by 2 scores 1. Per-token embeddings are first averaged over the tokens that are not padding.
"""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from onnxprof.bench.metrics.classes import EMBEDDING_STEP
from onnxprof.bench.metrics.metric import (
    Arrays,
    Example,
    Metric,
    SampleScore,
    finite_floats,
    unpadded,
)
from onnxprof.text import named, rounded_down

FEATURES = "embed(ding)?s?|embs?|hidden|features?|pool(er|ed)"
# Each sample gets this many nearest neighbors, but at most this share of all the samples.
NEIGHBORS, NEIGHBOR_SHARE = 10, 0.2
MIN_LENGTH = 16


class Embedding(Metric):
    name, description, rank = "embedding", "cosine similarity and shared nearest neighbors", 6
    counts, group_size = False, 2000

    @classmethod
    def detect(cls, output: str, examples: Sequence[Example], asked: bool) -> Self | None:
        first = examples[0].outputs[output]
        if first.dtype.kind != "f" or not first.size or first.ndim < 1:
            return None
        vectors = (_vector(example.outputs[output], example.sample) for example in examples)
        length, *others = {vector.size for vector in vectors}
        if others:
            return None
        is_vector = first.size == length and not length % EMBEDDING_STEP
        is_vector = is_vector and not named(output, "states?|audio|wave?(form)?")
        fits = length >= MIN_LENGTH and (named(output, FEATURES) or is_vector)
        return cls((output,)) if asked or (fits and (first.ndim <= 3 or is_vector)) else None

    def read(self, outputs: Arrays, sample: Arrays) -> Any:
        vector = finite_floats(_vector(outputs[self.output], sample))
        return vector / max(np.linalg.norm(vector), 1e-30)

    def match(self, answer: Any, truth: Any) -> SampleScore:
        if answer.shape != truth.shape:
            return 0, 1
        return 1 if np.array_equal(answer, truth) else float(np.clip(answer @ truth, 0, 1)), 1

    def match_all(self, answers: list[Any], truths: list[Any]) -> tuple[list[SampleScore], str]:
        cosines = np.array([score for score, _ in map(self.match, answers, truths)], float)
        details = f"mean cosine {rounded_down(cosines.mean(), 4)}"
        count = min(NEIGHBORS, int(NEIGHBOR_SHARE * len(truths)))
        if not count or len({vector.shape for vector in (*answers, *truths)}) > 1:
            return [(score, 1) for score in cosines], details
        actual, expected = (np.inner(vectors, vectors) for vectors in (answers, truths))
        # A neighbor is weighted by how far its similarity in the original is above the mean, so
        # swapping two that were nearly tied costs little.
        expected -= (expected.sum(1) - expected.diagonal())[:, None] / (len(truths) - 1)
        for similarities in (actual, expected):
            np.fill_diagonal(similarities, -np.inf)
        chosen, nearest = (np.argsort(-s, kind="stable")[:, :count] for s in (actual, expected))
        kept, whole = (np.take_along_axis(expected, top, 1).sum(1) for top in (chosen, nearest))
        shares = np.divide(kept, whole, np.ones(len(truths)), where=whole > 1e-6).round(9)
        same = (chosen[:, :, None] == nearest[:, None]).any(2).mean()
        details += f", {rounded_down(100 * same, 1)}% of the nearest {count} the same"
        return [(score, 1) for score in np.clip(np.minimum(cosines, shares), 0, 1)], details


def _vector(array: Any, sample: Arrays) -> Any:
    if array.ndim != 3:
        return array.ravel()
    kept = unpadded(array, sample)
    return array[kept].sum(0, float) / max(kept.sum(), 1)
