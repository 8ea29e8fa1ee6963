"""Scores an output as 1 minus its relative error. This strictest metric is the fallback.

For example, [3, 4.5] in place of [3, 4] is off by 0.5 against an L2 norm of 5, and scores 0.9.
"""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from onnxprof.bench.metrics.metric import (
    Arrays,
    Example,
    Metric,
    SampleScore,
    finite_floats,
    is_float,
    unpadded,
)
from onnxprof.runtime.output_error import agreement, holds_numbers


class Values(Metric):
    name, description = "values", "100% minus the relative error"
    counts = False

    @classmethod
    def detect(cls, output: str, examples: Sequence[Example], asked: bool) -> Self:
        return cls((output,))

    def read(self, outputs: Arrays, sample: Arrays) -> Any:
        array = outputs[self.output]
        kept = unpadded(array, sample)
        return array[kept] if array.ndim > 2 and not kept.all() else array

    def match(self, answer: Any, truth: Any) -> SampleScore:
        agreed = agreement([({"": answer}, {"": truth})])
        score = max(1 - agreed.error, 0) if agreed else 0
        if not is_float(truth):
            return score, max(truth.size, score < 1)
        # A sample's weight is the norm of its values or of its error, so one near 0 counts little.
        difference = answer - truth.astype(float) if answer.shape == truth.shape else 0
        length = max(float(np.linalg.norm(finite_floats(array))) for array in (truth, difference))
        return score, max(length, 1e-30) if holds_numbers(truth) or score < 1 else 0
