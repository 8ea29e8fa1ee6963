"""Measures a segmentation's intersection over union, for all classes but the background.

For example, if two masks share 90 pixels and each has 5 more of its own, the score is 0.9.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from onnxprof.bench.metrics.classes import are_probabilities, within_0_and_1
from onnxprof.bench.metrics.metric import Arrays, Example, Metric, SampleScore, is_float
from onnxprof.errors import InputError
from onnxprof.text import named

MIN_SIDE = 8
# In a mask, at most this share of the probabilities lies between 0.2 and 0.8.
UNDECIDED = 0.1
# By custom, this class in a label marks the pixels that do not count.
VOID = 255


@dataclass(frozen=True)
class Masks(Metric):
    name, description, rank = "masks", "intersection over union", 3
    counts = False
    # None where the channels are classes, of which the likeliest wins.
    threshold: float | None = None

    @classmethod
    def detect(cls, output: str, examples: Sequence[Example], asked: bool) -> Self | None:
        first = examples[0].outputs[output]
        if first.ndim not in (3, 4, 5) or min(first.shape[-2:]) < MIN_SIDE:
            return None
        asked = asked or named(output, "masks?|seg|segmentation")
        if not is_float(first):
            return cls((output,), 0.5) if asked else None
        if first.ndim > 3 and first.shape[1] > 1:
            fits = asked or are_probabilities(first, 1) or named(output, "logits")
            return cls((output,)) if fits else None
        arrays = [example.outputs[output] for example in examples]
        if not all(map(within_0_and_1, arrays)):
            return cls((output,), 0) if asked else None
        decided = np.mean([np.mean(abs(array - 0.5) < 0.3) for array in arrays]) <= UNDECIDED
        return cls((output,), 0.5) if asked or (decided and first.ndim > 3) else None

    def read(self, outputs: Arrays, sample: Arrays) -> Any:
        if not is_float(array := outputs[self.output]):
            return array
        return array.argmax(1) if self.threshold is None else array > self.threshold

    def match(self, answer: Any, truth: Any) -> SampleScore:
        if answer.shape != truth.shape:
            return 0, truth.size
        union = ((answer != 0) | (truth != 0)) & (truth >= 0)
        return float((answer == truth)[union].mean()) if union.any() else 1, int(union.sum())

    def read_label(self, label: Any, example: Example) -> Any:
        shape = self.read(example.outputs, example.sample).shape
        if label.size != np.prod(shape) or label.dtype.kind not in "biuf":
            raise InputError(
                f"--labels has {label.size:,} values for a mask of {np.prod(shape):,}. Give a "
                "class for each of the output's pixels."
            )
        label = label.reshape(shape)
        if self.threshold is not None and is_float(example.outputs[self.output]):
            return label > 0
        return np.where(label == VOID, -1, label.astype(int))

    def could_fail(self, examples: Sequence[Example]) -> bool:
        return any(np.ptp(self.read(example.outputs, {}).astype(int)) for example in examples)
