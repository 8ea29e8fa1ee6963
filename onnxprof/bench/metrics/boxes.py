"""The metric for detectors: whether each box that either model is sure of is found by the other."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import numpy as np

from onnxprof.bench.metrics.classes import SCORES
from onnxprof.bench.metrics.metric import (
    Arrays,
    Example,
    Match,
    Metric,
    are_probabilities,
    is_float,
    within_0_and_1,
)
from onnxprof.text import named

# A box counts from the first score on, and its match may score less by the second.
SURE, SLACK = 0.3, 0.15
# Two boxes show the same thing from this intersection over union on.
OVERLAP = 0.5
MOST_BOXES = 3000
# Coordinates in pixels reach past this, and scores do not.
PIXELS = 4


@dataclass(frozen=True)
class Detections:
    """The likeliest first. A box is its left, top, right and bottom."""

    corners: Any
    scores: Any
    classes: Any

    def like(self, other: "Detections", index: int) -> Any:
        """Which of these show the same thing as one of the other's."""
        box, boxes = other.corners[index], self.corners
        sides = np.minimum(boxes[:, 2:], box[2:]) - np.maximum(boxes[:, :2], box[:2])
        shared = sides.clip(0).prod(1)
        union = (boxes[:, 2:] - boxes[:, :2]).prod(1) + (box[2:] - box[:2]).prod() - shared
        return (shared >= OVERLAP * union) & (self.classes == other.classes[index])

    def sure(self) -> list[int]:
        """After non-maximum suppression."""
        kept, free = [], self.scores >= SURE
        while free.any():
            kept.append(index := int(free.argmax()))
            free &= ~self.like(self, index)
            free[index] = False
        return kept

    def missing_from(self, other: "Detections") -> int:
        return sum(
            not (other.like(self, index) & (other.scores >= self.scores[index] - SLACK)).any()
            for index in self.sure()
        )


@dataclass(frozen=True)
class Boxes(Metric):
    """Its outputs are one table of boxes with their scores, or boxes, scores and maybe classes."""

    name = "boxes"
    # Whether a joint table has a column for each box, and what follows the box in it.
    transposed: bool = False
    fields: Literal["scores", "score and class", "objectness and scores"] = "scores"
    centred: bool = False
    activation: Literal["", "sigmoid", "softmax"] = ""
    background: int | None = None

    @classmethod
    def of(cls, output: str, examples: Sequence[Example], asked: bool) -> Self | None:
        outputs = max((each.outputs for each in examples), key=lambda each: each[output].size)
        array = outputs[output]
        if not is_float(array) or array.ndim not in (2, 3) or not array.size:
            return None
        metric = cls._apart(output, outputs, asked) or cls._joint(output, array, asked)
        if not metric:
            return None
        boxes = metric._table(outputs)[0]
        return replace(metric, centred=bool(np.mean(boxes[:, 2:] >= boxes[:, :2]) < 0.99))

    @classmethod
    def _apart(cls, output: str, outputs: Arrays, asked: bool) -> Self | None:
        boxes = outputs[output]
        unnamed = (asked or boxes.ndim == 3) and not named(output, SCORES)
        if boxes.shape[-1] != 4 or not (unnamed or named(output, "b?box(es)?")):
            return None
        lead = boxes.shape[:-1]
        others = [k for k, x in outputs.items() if k != output and x.shape[: len(lead)] == lead]
        classes = [
            k for k in others if named(k, "labels?|classes|ids?") or not is_float(outputs[k])
        ]
        classes = [name for name in classes if outputs[name].size == boxes[..., 0].size]
        scores = [k for k in others if k not in classes and outputs[k].ndim <= boxes.ndim]
        if not scores:
            return None
        values = outputs[scores[0]].reshape(boxes[..., 0].size, -1)
        last, best = values.shape[1] - 1, values.argmax(1)
        end = max((0, last), key=lambda each: np.mean(best == each))
        is_raw = not within_0_and_1(values)
        # Most boxes show nothing, so a class that wins in most of them stands for that.
        wins = last > 0 and np.mean((best == end) & (values[:, end] > 0)) > 0.5
        background = end if wins and (is_raw or are_probabilities(values)) else None
        return cls(
            (output, scores[0], *classes[:1]),
            activation="" if not is_raw else "sigmoid" if background is None else "softmax",
            background=background,
        )

    @classmethod
    def _joint(cls, output: str, array: Any, asked: bool) -> Self | None:
        for transposed in (False, True)[: array.ndim - 1]:
            rows = _rows(array, transposed)
            if rows.shape[1] < 5 or not (asked or abs(rows[:, :4]).max() > PIXELS):
                continue
            rest = rows[:, 4:]
            whole = rest.shape[1] == 2 and (rest[:, 1] == rest[:, 1].round()).all()
            if whole and within_0_and_1(rest[:, 0]):
                return cls((output,), transposed, "score and class")
            if within_0_and_1(rest):
                # Beside an objectness, even a box that shows nothing has a likely class.
                gated = (
                    rest.shape[1] > 1
                    and np.median(rest[:, 1:].max(1)) > 10 * np.median(rest[:, 0]) + SLACK / 3
                )
                return cls((output,), transposed, "objectness and scores" if gated else "scores")
        return None

    def _table(self, outputs: Arrays) -> tuple[Any, Any, Any]:
        """The boxes, a row of scores for each, and their classes if the model names them."""
        rows, *others = (outputs[name] for name in self.outputs)
        rows = _rows(rows, self.transposed)
        if others:
            scores = others[0].reshape(len(rows), -1) if len(rows) else rows
            return rows, scores, others[1].ravel() if others[1:] else None
        if self.fields == "score and class":
            return rows[:, :4], rows[:, 4:5], rows[:, 5]
        return (
            rows[:, :4],
            rows[:, 4:] if self.fields == "scores" else rows[:, 4:5] * rows[:, 5:],
            None,
        )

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
        kept = np.argsort(-best)[: min((best >= SURE - SLACK).sum(), MOST_BOXES)]
        boxes = boxes[kept].astype(float)
        if self.centred:
            boxes = np.hstack([boxes[:, :2] - boxes[:, 2:] / 2, boxes[:, :2] + boxes[:, 2:] / 2])
        return Detections(boxes, best[kept], classes[kept])

    def match(self, answer: Detections, truth: Detections) -> Match:
        lost, added = truth.missing_from(answer), answer.missing_from(truth)
        count = len(truth.sure()) + added
        return 1 - (lost + added) / max(count, 1), count

    def could_fail(self, examples: Sequence[Example]) -> bool:
        return any(self.read(each.outputs, each.sample).sure() for each in examples)


def _rows(array: Any, transposed: bool) -> Any:
    array = array.swapaxes(-1, -2) if transposed else array
    return array.reshape(-1, array.shape[-1])
