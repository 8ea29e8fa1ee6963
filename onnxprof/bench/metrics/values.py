"""The metric for outputs of no known kind, which is the strictest: 1 less the relative error."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from onnxprof.bench.metrics.metric import Arrays, Example, Match, Metric, is_float, unpadded
from onnxprof.runtime.output_error import agreement, holds_numbers


@dataclass(frozen=True)
class Values(Metric):
    name = "values"
    counts = False

    @classmethod
    def of(cls, output: str, examples: Sequence[Example], asked: bool) -> Self | None:
        return cls((output,))

    def read(self, outputs: Arrays, sample: Arrays) -> Any:
        array = outputs[self.outputs[0]]
        return (
            array[unpadded(array, sample)]
            if array.ndim > 2 and _is_padded(array, sample)
            else array
        )

    def match(self, answer: Any, truth: Any) -> Match:
        """A sample weighs as much as its length or its difference, so one near 0 counts little."""
        agreed = agreement([({"": answer}, {"": truth})])
        score = max(1 - agreed.error, 0) if agreed else 0
        if not is_float(truth):
            return score, max(truth.size, score < 1)
        length = float(np.linalg.norm(truth[np.isfinite(truth)].astype(float)))
        if answer.shape == truth.shape:
            length = max(
                length,
                float(
                    np.linalg.norm(np.nan_to_num(answer - truth.astype(float), posinf=0, neginf=0))
                ),
            )
        return score, max(length, 1e-30) if holds_numbers(truth) or score < 1 else 0


def _is_padded(array: Any, sample: Arrays) -> bool:
    return not unpadded(array, sample).all()
