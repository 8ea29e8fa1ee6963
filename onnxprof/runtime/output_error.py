"""Measures how far two models' outputs are apart: relative error, cosine and top-1 agreement."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from msgspec.structs import replace

from onnxprof.results.measurement import Measurement
from onnxprof.runtime.output_parts import Parts
from onnxprof.runtime.workers.script.difference import error_from_squares, finite_pair
from onnxprof.text import named, some

# An exact change may move the outputs this much, by adding in another order.
ROUNDING = 1e-3
ALL_BLANK = "on these inputs the original's outputs are all empty or NaN, so no check could fail"
# Words in the names of outputs that hold class scores, and of those that hold something else.
SCORE_NAMES = "logits?|probs?|probabilit(y|ies)|scores?|class(es)?|softmax"
FEATURE_NAMES = (
    "embed(ding)?s?|hidden|features?|pool(er|ed)|states?|box(es)?|coords?|landmarks?|keypoints?"
)


def flatten(outputs: Mapping[str, Any]) -> dict[str, Any]:
    """Return the outputs with each item of a sequence under a name of its own, such as `y[0]`."""
    return {
        f"{name}[{index}]" if isinstance(value, list) else name: item
        for name, value in outputs.items()
        for index, item in enumerate(value if isinstance(value, list) else [value])
    }


def holds_numbers(array: Any) -> bool:
    """Return whether an array is not empty and, if it holds floats, has a finite value."""
    return bool(np.isfinite(array).any() if array.dtype.kind == "f" else array.size)


def top_class(scores: Any) -> Any:
    """Return the likeliest class of each row of scores, or -1 for a row that has a NaN."""
    return np.where(np.isnan(scores).any(-1), -1, scores.argmax(-1))


@dataclass(frozen=True)
class Agreement:
    """How well two models' outputs agree. Each metric is the worst over all the outputs."""

    error: float
    cosine: float | None
    top1: float | None
    # The first thing that varies in the expected outputs, and is constant in the actual ones.
    flattened: str = ""
    # The outputs that were expected to hold no number, being empty or NaN, and whether that is all.
    blank: tuple[str, ...] = ()
    all_blank: bool = False


class _Sums:
    """Accumulates the error between one output's actual and expected values over many calls."""

    def __init__(self, name: str) -> None:
        self._name = name
        # The squared lengths of the difference and of what was expected, or counts of labels.
        self._wrong, self._whole, self._labels = 0.0, 0.0, False
        self._cosines: list[Any] = []
        self._same_top: list[Any] = []
        self._parts, self.blank = Parts(), True

    def add(self, actual: Any, expected: Any) -> None:
        kind, self.blank = expected.dtype.kind, self.blank and not holds_numbers(expected)
        # The distance between two labels or indices means nothing.
        self._labels = kind in "bOUS" or (kind in "iu" and expected.itemsize > 1)
        if self._labels:
            self._wrong += float(np.sum(actual != expected))
            self._whole += expected.size
            return
        if self._holds_scores(expected):
            self._same_top.append(np.ravel(top_class(actual) == top_class(expected)))
        actual, expected, agreed = finite_pair(actual, expected)
        wrong, whole = (actual - expected) ** 2, expected**2
        self._wrong += float(np.sum(wrong)) if agreed else math.inf
        self._whole += float(np.sum(whole))
        self._parts.add(actual, expected, wrong, whole)
        if expected.ndim and expected.size > len(expected):
            a, b = actual.reshape(len(actual), -1), expected.reshape(len(expected), -1)
            lengths = np.linalg.norm(a, axis=1) * np.linalg.norm(b, axis=1)
            equal = (a == b).all(axis=1).astype(float)
            self._cosines.append(np.divide((a * b).sum(axis=1), lengths, equal, where=lengths > 0))

    def _holds_scores(self, array: Any) -> bool:
        if array.ndim < 2 or not array.size or array.shape[-1] < 2:
            return False
        holds_other = named(self._name, f"{FEATURE_NAMES}|audio|wave(form)?")
        return named(self._name, SCORE_NAMES) or (array.ndim == 2 and not holds_other)

    def result(self) -> Agreement:
        cosine, top1 = (
            float(np.concatenate(rows).mean()) if rows else None
            for rows in (self._cosines, self._same_top)
        )
        if self._labels:
            error = self._wrong / max(self._whole, 1)
        else:
            error = max(error_from_squares(self._wrong, self._whole), self._parts.error())
        # JSON has no infinity, and an error that came back as null would pass for unknown.
        return Agreement(min(error, 1e30), cosine, top1, self._parts.flattened(self._name))


def agreement(calls: Iterable[tuple[Mapping[str, Any], Mapping[str, Any]]]) -> Agreement | None:
    """Compare each call's (actual, expected) outputs. Return None if their shapes differ.

    Outputs are matched by name, or else by position.
    """
    sums: dict[str, _Sums] = {}
    for actual, expected in calls:
        actual, expected = flatten(actual), flatten(expected)
        by_name = actual.keys() == expected.keys()
        values = [actual[name] for name in expected] if by_name else list(actual.values())
        if _layout(values) != _layout(expected.values()):
            return None
        for value, (name, wanted) in zip(values, expected.items(), strict=True):
            sums.setdefault(name, _Sums(name)).add(value, wanted)
    outputs = [totals.result() for totals in sums.values()]
    error = max((output.error for output in outputs), default=0.0)
    blank = tuple(name for name, totals in sums.items() if totals.blank)
    return Agreement(
        error,
        min((output.cosine for output in outputs if output.cosine is not None), default=None),
        min((output.top1 for output in outputs if output.top1 is not None), default=None),
        next((output.flattened for output in outputs if output.flattened), ""),
        blank,
        all_blank=len(blank) == len(sums) and not error,
    )


def _layout(arrays: Iterable[Any]) -> list[tuple[tuple[int, ...], bool]]:
    return [(array.shape, array.dtype.kind in "OUS") for array in arrays]


def with_agreement(measurement: Measurement, agreed: Agreement, samples: int) -> Measurement:
    if agreed.all_blank:
        return measurement.noting(f"Its outputs were not checked: {ALL_BLANK}.")
    if agreed.blank:
        measurement = measurement.noting(
            f"The output error leaves out {some(agreed.blank)}, which was empty or NaN every time."
        )
    if agreed.flattened:
        measurement = measurement.noting(f"An output has become constant: {agreed.flattened}.")
    return replace(
        measurement,
        output_error=agreed.error,
        cosine=agreed.cosine,
        top1=agreed.top1,
        error_samples=samples,
        flattened=agreed.flattened,
    )
