"""Helpers for the metrics that read class scores and class labels."""

from typing import Any

import numpy as np

from onnxprof.bench.metrics.metric import SampleScore
from onnxprof.errors import InputError
from onnxprof.runtime.output_error import FEATURE_NAMES, SCORE_NAMES
from onnxprof.text import named

# An unnamed vector whose length is a multiple of this is more likely an embedding than scores.
EMBEDDING_STEP = 64
# A negative class label becomes this value. It marks a sample or a token that has no label.
NO_LABEL = np.iinfo(np.int64).min


def within_0_and_1(array: Any) -> bool:
    return bool(((array > -1e-4) & (array < 1 + 1e-4)).all())


def are_probabilities(array: Any, axis: int = -1) -> bool:
    return within_0_and_1(array) and bool(np.allclose(array.sum(axis, float), 1, atol=0.01))


def are_scores(name: str, array: Any) -> bool:
    with np.errstate(over="ignore"):
        sum_to_one = are_probabilities(array) or are_probabilities(np.exp(array))
    return sum_to_one or (named(name, SCORE_NAMES) and not named(name, FEATURE_NAMES))


def as_classes(label: Any, classes: int | None) -> Any:
    """Convert a label to int64 class indices, or raise `InputError` if it holds anything else.

    `classes` is the model's number of classes, if known. Each index must be below it.
    """
    label, advice = np.asarray(label), "Save each class as its index in the model's output."
    if label.dtype.kind not in "biuf" or (label != np.round(label)).any():
        raise InputError(
            f"--labels holds {label.ravel()[0]!r}, where the number of a class is needed. {advice}"
        )
    if classes and (label >= classes).any():
        known = f"0 to {classes - 1}"
        raise InputError(
            f"--labels holds class {label.max():g}, and the model's are {known}. {advice}"
        )
    indices = label.astype(np.int64)
    return np.where(label < 0, NO_LABEL, indices) if classes else indices


def match_classes(answer: Any, truth: Any) -> SampleScore:
    """Return (accuracy, number of predictions scored). Positions with no label are left out."""
    if answer.shape != truth.shape:
        return 0, truth.size
    same = (answer == truth)[truth != NO_LABEL if truth.dtype == np.int64 else ...]
    return float(same.mean()) if same.size else 1, same.size


def edit_distance(first: Any, second: Any) -> int:
    steps = np.arange(len(second) + 1)
    row = steps
    for index, symbol in enumerate(first):
        row = np.append(index + 1, np.minimum(row[1:] + 1, row[:-1] + (second != symbol)))
        row = np.minimum.accumulate(row - steps) + steps
    return int(row[-1])
