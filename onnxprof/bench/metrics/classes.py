"""Metrics for scores over classes: one class for a sample, or one for each of its steps."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from onnxprof.bench.metrics.metric import (
    Arrays,
    Example,
    Match,
    Metric,
    are_probabilities,
    is_float,
    unpadded,
    within_0_and_1,
)
from onnxprof.errors import InputError
from onnxprof.text import named

SCORES = "logits?|probs?|probabilit(y|ies)|scores?|class(es)?|softmax"
OTHERS = (
    "embed(ding)?s?|hidden|features?|pool(er|ed)|states?|box(es)?|coords?|landmarks?|keypoints?"
)
# An unnamed vector whose length is a multiple of this is more likely an embedding.
EMBEDDING_STEP = 64
# CTC's blank is the first or the last class, and is the likeliest in at least this share of steps.
BLANK_SHARE = 0.2
# The smallest leads, of this share of the samples, tell how many are near 0.
NEAR_SHARE = 0.3
# What a negative label for scores becomes. It marks a sample or a token that has none.
NO_LABEL = np.iinfo(np.int64).min


def _are_scores(name: str, array: Any) -> bool:
    with np.errstate(over="ignore"):
        sum_to_one = are_probabilities(array) or are_probabilities(np.exp(array))
    return sum_to_one or (named(name, SCORES) and not named(name, OTHERS))


def _likeliest(scores: Any) -> Any:
    """A row with a NaN has no class."""
    return np.where(np.isnan(scores).any(-1), -1, scores.argmax(-1))


def _as_classes(label: Any, classes: int | None) -> Any:
    label = np.asarray(label)
    if label.dtype.kind not in "biuf" or (label != np.round(label)).any():
        raise InputError(
            f"--labels holds {label.ravel()[0]!r}, where the number of a class is needed. Save "
            "each class as its index in the model's output."
        )
    if classes and (label >= classes).any():
        raise InputError(
            f"--labels holds class {label.max():g}, and the model's are 0 to {classes - 1}. Save "
            "each class as its index in the model's output."
        )
    return (
        np.where(label < 0, NO_LABEL, label.astype(np.int64)) if classes else label.astype(np.int64)
    )


def _same(answer: Any, truth: Any) -> Match:
    if answer.shape != truth.shape:
        return 0, truth.size
    same = (answer == truth)[truth != NO_LABEL if truth.dtype == np.int64 else ...]
    return float(same.mean()) if same.size else 1, same.size


@dataclass(frozen=True)
class Top1(Metric):
    """The likeliest class. A lone score is a yes or a no, and a label is itself."""

    name = "top1"
    threshold: float = 0.5

    @classmethod
    def of(cls, output: str, examples: Sequence[Example], asked: bool) -> Self | None:
        arrays = [each.outputs[output] for each in examples]
        first = arrays[0]
        if not first.size or any(x.shape[1:] != first.shape[1:] for x in arrays):
            return None
        if not is_float(first):
            return cls((output,)) if first.ndim < 2 or first.size == len(first) else None
        if sum(size > 1 for size in first.shape[1:]) > 1:
            return None
        rows = np.concatenate(list(map(_rows, arrays)))
        if rows.shape[1] == 1:
            is_probability = within_0_and_1(rows)
            fits = asked or (is_probability and named(output, SCORES))
            return cls((output,), 0.5 if is_probability else 0) if fits else None
        # Each of several probabilities that do not add up is an answer of its own.
        if within_0_and_1(rows) and not are_probabilities(rows) and not asked:
            return None
        unnamed = not named(output, OTHERS) and rows.shape[1] % EMBEDDING_STEP
        return cls((output,)) if asked or unnamed or _are_scores(output, rows) else None

    def read(self, outputs: Arrays, sample: Arrays) -> Any:
        if not is_float(array := outputs[self.outputs[0]]):
            return array.ravel()
        rows = _rows(array)
        return (rows[:, 0] > self.threshold).astype(int) if rows.shape[1] == 1 else _likeliest(rows)

    def match(self, answer: Any, truth: Any) -> Match:
        return _same(answer, truth)

    def read_label(self, label: Any, example: Example) -> Any:
        array = example.outputs[self.outputs[0]]
        rows = _rows(array)
        if is_float(array) and rows.shape[1] > 1 and label.size == rows.size:
            return _likeliest(label.reshape(rows.shape).astype(float))
        if label.size != len(rows):
            raise InputError(
                f"--labels has {label.size} values for a sample, where one class is needed. Give "
                "an array with a class for each sample."
            )
        if array.dtype.kind in "OUS":
            return label.astype(str).ravel()
        if is_float(array) and rows.shape[1] == 1:
            # A no is written as 0 or as -1.
            return _as_classes(label, 2).clip(0).ravel()
        return _as_classes(label, rows.shape[1] if is_float(array) else None).ravel()

    def could_fail(self, examples: Sequence[Example]) -> bool:
        return len({x for each in examples for x in self.read(each.outputs, {}).tolist()}) > 1

    def margins(self, actual: Arrays, expected: Arrays) -> list[tuple[float, float]]:
        """How far each row's likeliest class leads the next, and how much that lead has moved."""
        after, before = (_rows(each[self.outputs[0]]) for each in (actual, expected))
        if not is_float(before) or before.shape[1] < 2 or after.shape != before.shape:
            return []
        if are_probabilities(before):
            after, before = (np.log(each.clip(1e-30)) for each in (after, before))
        leaders = np.argsort(before, 1)[:, -2:]
        new, old = (np.diff(np.take_along_axis(x, leaders, 1)).ravel() for x in (after, before))
        return list(zip(old.tolist(), abs(new - old).tolist(), strict=True))


def predicted_flips(margins: list[tuple[float, float]]) -> float:
    """The share of classes that would change: the density of leads near 0, times half a move."""
    leads, moves = np.nan_to_num(margins).reshape(-1, 2).T
    if not moves.any():
        return 0
    near = max(np.quantile(leads, NEAR_SHARE), 2 * moves.mean())
    return float(np.mean(leads <= near) / near * moves.mean() / 2)


def _rows(array: Any) -> Any:
    return array.reshape(len(array) if array.ndim > 1 else 1, -1)


def edit_distance(first: Any, second: Any) -> int:
    steps = np.arange(len(second) + 1)
    row = steps
    for index, symbol in enumerate(first):
        row = np.append(index + 1, np.minimum(row[1:] + 1, row[:-1] + (second != symbol)))
        row = np.minimum.accumulate(row - steps) + steps
    return int(row[-1])


@dataclass(frozen=True)
class DecodedSequence(Metric):
    """The likeliest class of each step.

    Where the steps are the input's tokens, each is matched by itself. Otherwise repeats and blanks
    are dropped as CTC does, and the score is 1 less the share of symbols that must be edited.
    """

    name = "sequence"
    by_token: bool = False
    blank: int | None = None
    # Some recognisers put their steps before their batch.
    steps_first: bool = False

    @classmethod
    def of(cls, output: str, examples: Sequence[Example], asked: bool) -> Self | None:
        first = examples[0].outputs[output]
        if first.ndim != 3 or not is_float(first) or not first.size or first.shape[2] < 2:
            return None
        if not asked and not _are_scores(output, first):
            return None
        by_token = all(_has_tokens(each.sample, each.outputs[output].shape) for each in examples)
        best = np.concatenate([each.outputs[output].argmax(-1).ravel() for each in examples])
        blank = max((0, first.shape[2] - 1), key=lambda end: np.mean(best == end))
        has_blank = np.mean(best == blank) >= BLANK_SHARE
        return cls((output,), by_token, blank if has_blank else None, first.shape[1] == 1)

    def read(self, outputs: Arrays, sample: Arrays) -> Any:
        scores = outputs[self.outputs[0]]
        if self.by_token:
            return _likeliest(scores)[unpadded(scores, sample)]
        best = (_likeliest(scores).T if self.steps_first else _likeliest(scores)).ravel()
        return best[(np.diff(best, prepend=-2) != 0) & (best != self.blank)]

    def match(self, answer: Any, truth: Any) -> Match:
        if self.by_token:
            return _same(answer, truth)
        length = len(truth) or len(answer)
        return max(1 - edit_distance(answer, truth) / max(length, 1), 0), length

    def read_label(self, label: Any, example: Example) -> Any:
        scores = example.outputs[self.outputs[0]]
        label = _as_classes(label, scores.shape[2])
        if not self.by_token:
            return label[(label >= 0) & (label != self.blank)]
        if label.size != scores[..., 0].size:
            raise InputError(
                f"--labels has {label.size} values for a sample of {scores.shape[1]} tokens. Give "
                "a class for each token, and a negative one where there is none."
            )
        return label.reshape(scores.shape[:2])[unpadded(scores, example.sample)]

    def could_fail(self, examples: Sequence[Example]) -> bool:
        answers = (self.read(each.outputs, each.sample) for each in examples)
        return len({x for answer in answers for x in answer.tolist()}) > 1


def _has_tokens(sample: Arrays, shape: tuple[int, ...]) -> bool:
    arrays = (each for each in sample.values() if isinstance(each, np.ndarray))
    return any(each.dtype.kind in "biu" and each.shape == shape[:2] for each in arrays)
