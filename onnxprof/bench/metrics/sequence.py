"""Scores a decoded sequence, such as OCR or speech text, by edit distance from the original's.

Repeats and blanks are dropped as CTC does, and the score is 1 minus the symbol error rate. For
example, "cart" for "card" scores 0.75. An output with one class per input token is compared
position by position.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from onnxprof.bench.metrics.classes import are_scores, as_classes, edit_distance, match_classes
from onnxprof.bench.metrics.metric import Arrays, Example, Metric, SampleScore, is_float, unpadded
from onnxprof.errors import InputError
from onnxprof.runtime.output_error import top_class

# CTC's blank is the first or the last class, and is the likeliest in at least this share of steps.
BLANK_SHARE = 0.2


@dataclass(frozen=True)
class DecodedSequence(Metric):
    name, description, rank = "sequence", "the share of decoded symbols that match", 5
    by_token: bool = False
    blank: int | None = None
    # Some recognizers put their steps before their batch.
    steps_first: bool = False

    @classmethod
    def detect(cls, output: str, examples: Sequence[Example], asked: bool) -> Self | None:
        first = examples[0].outputs[output]
        if first.ndim != 3 or not is_float(first) or not first.size or first.shape[2] < 2:
            return None
        if not asked and not are_scores(output, first):
            return None
        by_token = all(_steps_are_tokens(example, output) for example in examples)
        best = np.concatenate([example.outputs[output].argmax(-1).ravel() for example in examples])
        blank = max((0, first.shape[2] - 1), key=lambda end: np.mean(best == end))
        has_blank = np.mean(best == blank) >= BLANK_SHARE
        return cls((output,), by_token, blank if has_blank else None, first.shape[1] == 1)

    def read(self, outputs: Arrays, sample: Arrays) -> Any:
        best = top_class(outputs[self.output])
        if self.by_token:
            return best[unpadded(best, sample)]
        best = (best.T if self.steps_first else best).ravel()
        return best[(np.diff(best, prepend=-2) != 0) & (best != self.blank)]

    def match(self, answer: Any, truth: Any) -> SampleScore:
        if self.by_token:
            return match_classes(answer, truth)
        length = len(truth) or len(answer)
        return max(1 - edit_distance(answer, truth) / max(length, 1), 0), length

    def read_label(self, label: Any, example: Example) -> Any:
        scores = example.outputs[self.output]
        label = as_classes(label, scores.shape[2])
        if not self.by_token:
            return label[(label >= 0) & (label != self.blank)]
        if label.size != scores[..., 0].size:
            raise InputError(
                f"--labels has {label.size} values for a sample of {scores.shape[1]} tokens. Give "
                "a class for each token, and a negative one where there is none."
            )
        return label.reshape(scores.shape[:2])[unpadded(scores, example.sample)]

    def could_fail(self, examples: Sequence[Example]) -> bool:
        answers = (self.read(example.outputs, example.sample).tolist() for example in examples)
        return len(set().union(*answers)) > 1


def _steps_are_tokens(example: Example, output: str) -> bool:
    arrays = (array for array in example.sample.values() if isinstance(array, np.ndarray))
    steps = example.outputs[output].shape[:2]
    return any(array.dtype.kind in "biu" and array.shape == steps for array in arrays)
