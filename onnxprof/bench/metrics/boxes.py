"""Scores how well the boxes that a changed detector finds agree with the original detector's.

The score is the number of confident boxes that both find, over the number that either finds. For
example, if the original finds three objects, and the changed model finds two of them and one other,
the score is 2/4. Boxes, scores and classes may be in one output or in several.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import numpy as np

from onnxprof.bench.metrics.classes import are_probabilities, within_0_and_1
from onnxprof.bench.metrics.metric import Arrays, Example, Metric, SampleScore, is_float
from onnxprof.runtime.output_error import SCORE_NAMES
from onnxprof.text import named

# A box counts if its score is at least CONFIDENT. Its match may score up to SLACK less.
CONFIDENT, SLACK = 0.3, 0.15
# Two boxes match if their intersection over union is at least this.
OVERLAP = 0.5
MAX_BOXES = 3000
# Coordinates in pixels exceed this value, and scores do not.
PIXELS = 4


@dataclass(frozen=True)
class Detections:
    """The boxes found in one sample, likeliest first, each as left, top, right and bottom."""

    corners: Any
    scores: Any
    classes: Any

    def matching(self, other: "Detections", index: int) -> Any:
        """Return a mask of the boxes that overlap box `index` of `other` and have its class."""
        box, boxes = other.corners[index], self.corners
        sides = np.minimum(boxes[:, 2:], box[2:]) - np.maximum(boxes[:, :2], box[:2])
        shared = sides.clip(0).prod(1)
        union = (boxes[:, 2:] - boxes[:, :2]).prod(1) + (box[2:] - box[:2]).prod() - shared
        return (shared >= OVERLAP * union) & (self.classes == other.classes[index])

    def confident(self) -> list[int]:
        """Return the indices of the confident boxes that are left by non-maximum suppression."""
        kept, free = [], self.scores >= CONFIDENT
        while free.any():
            kept.append(index := int(free.argmax()))
            free &= ~self.matching(self, index)
            free[index] = False
        return kept

    def missing_from(self, other: "Detections") -> int:
        return sum(
            not (other.scores[other.matching(self, index)] >= self.scores[index] - SLACK).any()
            for index in self.confident()
        )


@dataclass(frozen=True)
class Boxes(Metric):
    name, description, rank = "boxes", "the share of boxes that match", 1
    # Whether a single output has a column for each box, and what follows the box in it.
    transposed: bool = False
    fields: Literal["scores", "score and class", "objectness and scores"] = "scores"
    centered: bool = False
    activation: Literal["", "sigmoid", "softmax"] = ""
    background: int | None = None

    @classmethod
    def detect(cls, output: str, examples: Sequence[Example], asked: bool) -> Self | None:
        outputs = max(examples, key=lambda example: example.outputs[output].size).outputs
        array = outputs[output]
        if not is_float(array) or array.ndim not in (2, 3) or not array.size:
            return None
        metric = cls._in_several_outputs(output, outputs, asked)
        if not (metric := metric or cls._in_one_output(output, array, asked)):
            return None
        boxes = metric._table(outputs)[0]
        return replace(metric, centered=bool(np.mean(boxes[:, 2:] >= boxes[:, :2]) < 0.99))

    @classmethod
    def _in_several_outputs(cls, output: str, outputs: Arrays, asked: bool) -> Self | None:
        boxes = outputs[output]
        unnamed = (asked or boxes.ndim == 3) and not named(output, SCORE_NAMES)
        if boxes.shape[-1] != 4 or not (unnamed or named(output, "b?box(es)?")):
            return None
        lead = boxes.shape[:-1]
        classes, scores = [], []
        for name, array in outputs.items():
            if name != output and array.shape[: len(lead)] == lead:
                holds_classes = named(name, "labels?|classes|ids?") or not is_float(array)
                if holds_classes and array.size == boxes[..., 0].size:
                    classes.append(name)
                elif array.ndim <= boxes.ndim:
                    scores.append(name)
        if not scores:
            return None
        values = outputs[scores[0]].reshape(boxes[..., 0].size, -1)
        last, best = values.shape[1] - 1, values.argmax(1)
        end = max((0, last), key=lambda index: np.mean(best == index))
        are_logits = not within_0_and_1(values)
        # Most boxes are empty, so a class that wins in most of them is the background.
        wins = last > 0 and np.mean((best == end) & (values[:, end] > 0)) > 0.5
        background = end if wins and (are_logits or are_probabilities(values)) else None
        metric = cls((output, scores[0], *classes[:1]), background=background)
        if not are_logits:
            return metric
        return replace(metric, activation="sigmoid" if background is None else "softmax")

    @classmethod
    def _in_one_output(cls, output: str, array: Any, asked: bool) -> Self | None:
        for transposed in (False, True)[: array.ndim - 1]:
            rows = _rows(array, transposed)
            if rows.shape[1] < 5 or not (asked or abs(rows[:, :4]).max() > PIXELS):
                continue
            rest = rows[:, 4:]
            whole = rest.shape[1] == 2 and (rest[:, 1] == rest[:, 1].round()).all()
            if whole and within_0_and_1(rest[:, 0]):
                return cls((output,), transposed, "score and class")
            if within_0_and_1(rest):
                # With a separate objectness score, even an empty box has a likely class.
                likely = 10 * np.median(rest[:, 0]) + SLACK / 3
                if rest.shape[1] > 1 and np.median(rest[:, 1:].max(1)) > likely:
                    return cls((output,), transposed, "objectness and scores")
                return cls((output,), transposed, "scores")
        return None

    def _table(self, outputs: Arrays) -> tuple[Any, Any, Any]:
        """Split a detector's outputs into (box corners, scores for each box, class ids or None)."""
        rows, *others = (outputs[name] for name in self.outputs)
        rows = _rows(rows, self.transposed)
        if others:
            scores = others[0].reshape(len(rows), -1) if len(rows) else rows
            return rows, scores, others[1].ravel() if others[1:] else None
        if self.fields == "score and class":
            return rows[:, :4], rows[:, 4:5], rows[:, 5]
        scores = rows[:, 4:] if self.fields == "scores" else rows[:, 4:5] * rows[:, 5:]
        return rows[:, :4], scores, None

    def read(self, outputs: Arrays, sample: Arrays) -> Detections:
        boxes, scores, classes = self._table(outputs)
        if self.activation == "sigmoid":
            scores = (1 + np.tanh(scores / 2)) / 2
        elif self.activation == "softmax":
            scores = np.exp(scores - scores.max(1, keepdims=True))
            scores /= scores.sum(1, keepdims=True)
        if self.background is not None and len(scores):
            scores = np.delete(scores, self.background, 1)
        classes = scores.argmax(1) if classes is None else classes
        best = np.nan_to_num(scores.max(1))
        kept = np.argsort(-best)[: min((best >= CONFIDENT - SLACK).sum(), MAX_BOXES)]
        boxes = boxes[kept].astype(float)
        if self.centered:
            boxes = np.hstack([boxes[:, :2] - boxes[:, 2:] / 2, boxes[:, :2] + boxes[:, 2:] / 2])
        return Detections(boxes, best[kept], classes[kept])

    def match(self, answer: Detections, truth: Detections) -> SampleScore:
        lost, added = truth.missing_from(answer), answer.missing_from(truth)
        count = len(truth.confident()) + added
        return 1 - (lost + added) / max(count, 1), count

    def could_fail(self, examples: Sequence[Example]) -> bool:
        return any(self.read(example.outputs, example.sample).confident() for example in examples)


def _rows(array: Any, transposed: bool) -> Any:
    array = array.swapaxes(-1, -2) if transposed else array
    return array.reshape(-1, array.shape[-1])
