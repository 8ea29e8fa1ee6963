"""Measures how often a classifier's top-1 class matches the original model's, or the label.

For example, the scores [0.2, 0.7, 0.1] and [0.4, 0.5, 0.1] agree, as both choose class 1. A single
score is read as a binary classifier's, and an output that is already a label is compared as it is.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from onnxprof.bench.metrics import classes
from onnxprof.bench.metrics.classes import are_probabilities, as_classes, within_0_and_1
from onnxprof.bench.metrics.metric import Arrays, Example, Metric, SampleScore, is_float
from onnxprof.errors import InputError
from onnxprof.runtime.output_error import FEATURE_NAMES, SCORE_NAMES, top_class
from onnxprof.text import named

# The density of top-1 margins near 0 is estimated from this share of the smallest ones.
NEAR_SHARE = 0.3


@dataclass(frozen=True)
class Top1(Metric):
    name, description, rank = "top1", "the share of top-1 classes that match", 4
    advice_on_large_error = (
        "The output values changed a lot. If they are not class scores, give --metric values."
    )
    # A binary classifier's single score means the positive class if it is above this.
    threshold: float = 0.5

    @classmethod
    def detect(cls, output: str, examples: Sequence[Example], asked: bool) -> Self | None:
        arrays = [example.outputs[output] for example in examples]
        first = arrays[0]
        if not first.size or any(array.shape[1:] != first.shape[1:] for array in arrays):
            return None
        if not is_float(first):
            return cls((output,)) if first.ndim < 2 or first.size == len(first) else None
        if sum(size > 1 for size in first.shape[1:]) > 1:
            return None
        rows = np.concatenate(list(map(_rows, arrays)))
        if rows.shape[1] == 1:
            is_probability = within_0_and_1(rows)
            fits = asked or (is_probability and named(output, SCORE_NAMES))
            return cls((output,), 0.5 if is_probability else 0) if fits else None
        # Probabilities that do not sum to 1 come from a multi-label classifier.
        if within_0_and_1(rows) and not are_probabilities(rows) and not asked:
            return None
        unnamed = not named(output, FEATURE_NAMES) and rows.shape[1] % classes.EMBEDDING_STEP
        return cls((output,)) if asked or unnamed or classes.are_scores(output, rows) else None

    def read(self, outputs: Arrays, sample: Arrays) -> Any:
        if not is_float(array := outputs[self.output]):
            return array.ravel()
        rows = _rows(array)
        return (rows[:, 0] > self.threshold).astype(int) if rows.shape[1] == 1 else top_class(rows)

    def match(self, answer: Any, truth: Any) -> SampleScore:
        return classes.match_classes(answer, truth)

    def read_label(self, label: Any, example: Example) -> Any:
        rows = _rows(example.outputs[self.output])
        if is_float(rows) and rows.shape[1] > 1 and label.size == rows.size:
            return top_class(label.reshape(rows.shape).astype(float))
        if label.size != len(rows):
            raise InputError(
                f"--labels has {label.size} values for a sample, where one class is needed. Give "
                "an array with a class for each sample."
            )
        if rows.dtype.kind in "OUS":
            return label.astype(str).ravel()
        if is_float(rows) and rows.shape[1] == 1:
            # The negative class is labeled 0 or -1.
            return as_classes(label, 2).clip(0).ravel()
        return as_classes(label, rows.shape[1] if is_float(rows) else None).ravel()

    def could_fail(self, examples: Sequence[Example]) -> bool:
        answers = (self.read(example.outputs, example.sample).tolist() for example in examples)
        return len(set().union(*answers)) > 1

    def margins(self, actual: Arrays, expected: Arrays) -> list[tuple[float, float]]:
        """Return, for each prediction, the original's top-1 margin and how much that changed.

        The margin is the highest class score minus the second highest.
        """
        after, before = _rows(actual[self.output]), _rows(expected[self.output])
        if not is_float(before) or before.shape[1] < 2 or after.shape != before.shape:
            return []
        if are_probabilities(before):
            after, before = np.log(after.clip(1e-30)), np.log(before.clip(1e-30))
        top = np.argsort(before, 1)[:, -2:]
        new, old = (np.diff(np.take_along_axis(rows, top, 1)).ravel() for rows in (after, before))
        return list(zip(old.tolist(), abs(new - old).tolist(), strict=True))


def predicted_flips(margins: list[tuple[float, float]]) -> float:
    """Estimate the share of samples whose top-1 class differs between the two models.

    `margins` holds each sample's gap between its top two scores, and how much that gap changed.
    """
    gaps, changes = np.nan_to_num(margins).reshape(-1, 2).T
    if not changes.any():
        return 0
    # The share is the density of margins near 0, times half of their mean change.
    near = max(np.quantile(gaps, NEAR_SHARE), 2 * changes.mean())
    return float(np.mean(gaps <= near) / near * changes.mean() / 2)


def _rows(array: Any) -> Any:
    return array.reshape(len(array) if array.ndim > 1 else 1, -1)
