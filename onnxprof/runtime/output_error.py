"""How far one set of a model's outputs is from another."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from msgspec.structs import replace

from onnxprof.results.measurement import Measurement
from onnxprof.runtime.output_parts import Parts
from onnxprof.text import named, some

# An exact change may move the outputs this much, by adding in another order.
ROUNDING = 1e-3
ALL_BLANK = "on these inputs the original's outputs are all empty or NaN, so no check could fail"
# Top-1 agreement means something for scores over classes, and nothing for features.
_SCORES = "logits?|probs?|probabilit(y|ies)|scores?"
_FEATURES = "embed(ding)?s?|hidden|features?|pool(er|ed)|states?|audio|wave(form)?|boxes"


def flatten(outputs: Mapping[str, Any]) -> dict[str, Any]:
    """Outputs with each item of a sequence under a name of its own."""
    return {
        f"{name}[{index}]" if isinstance(value, list) else name: item
        for name, value in outputs.items()
        for index, item in enumerate(value if isinstance(value, list) else [value])
    }


def holds_numbers(array: Any) -> bool:
    """False for an output that is empty or all NaN, of which no error can be measured."""
    return bool(np.isfinite(array).any() if array.dtype.kind == "f" else array.size)


def relative_error(actual: Any, expected: Any) -> float:
    """The L2 norm of the difference over that of `expected`. Equal non-finite values agree."""
    if expected.dtype.kind in "OUS":
        return float(np.mean(actual != expected)) if expected.size else 0.0
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    finite = np.isfinite(expected) & np.isfinite(actual)
    if not np.array_equal(actual[~finite], expected[~finite], equal_nan=True):
        return math.inf
    difference = float(np.linalg.norm(actual[finite] - expected[finite]))
    return difference and difference / max(float(np.linalg.norm(expected[finite])), 1e-30)


@dataclass(frozen=True)
class Agreement:
    """Each figure is that of the output where it is worst."""

    error: float
    cosine: float | None
    top1: float | None
    # The first thing that varies in the expected outputs, and is constant in the actual ones.
    flattened: str = ""
    # The outputs that were expected to hold no number, being empty or NaN, and whether that is all.
    blank: tuple[str, ...] = ()
    all_blank: bool = False


class _Sums:
    """One output's differences over any number of calls."""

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
        actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
        finite = np.isfinite(expected) & np.isfinite(actual)
        if not np.array_equal(actual[~finite], expected[~finite], equal_nan=True):
            self._wrong = math.inf
        if self._holds_scores(expected):
            self._same_top.append(np.ravel(actual.argmax(-1) == expected.argmax(-1)))
        actual, expected = np.where(finite, actual, 0), np.where(finite, expected, 0)
        wrong, whole = (actual - expected) ** 2, expected**2
        self._wrong += float(np.sum(wrong))
        self._whole += float(np.sum(whole))
        self._parts.add(actual, expected, wrong, whole)
        if expected.ndim and expected.size > len(expected):
            a, b = (each.reshape(len(each), -1) for each in (actual, expected))
            lengths = np.linalg.norm(a, axis=1) * np.linalg.norm(b, axis=1)
            equal = (a == b).all(axis=1).astype(float)
            self._cosines.append(np.divide((a * b).sum(axis=1), lengths, equal, where=lengths > 0))

    def _holds_scores(self, array: Any) -> bool:
        if array.ndim < 2 or not array.size or array.shape[-1] < 2:
            return False
        return named(self._name, _SCORES) or (array.ndim == 2 and not named(self._name, _FEATURES))

    def result(self) -> Agreement:
        share = self._wrong and self._wrong / max(self._whole, 1e-60)
        cosine, top1 = (
            float(np.concatenate(each).mean()) if each else None
            for each in (self._cosines, self._same_top)
        )
        error = share if self._labels else max(math.sqrt(share), self._parts.error())
        flattened = self._parts.flattened(self._name)
        # JSON has no infinity, and an error that came back as null would pass for unknown.
        return Agreement(min(error, 1e30), cosine, top1, flattened)


def agreement(calls: Iterable[tuple[Mapping[str, Any], Mapping[str, Any]]]) -> Agreement | None:
    """Over the actual and the expected outputs of each call. None if they differ in shape.

    Outputs are matched by name, or else by position.
    """
    sums: dict[str, _Sums] = {}
    for actual, expected in calls:
        actual, expected = flatten(actual), flatten(expected)
        by_name = actual.keys() == expected.keys()
        values = [actual[name] for name in expected] if by_name else list(actual.values())
        if list(map(_form, values)) != list(map(_form, expected.values())):
            return None
        for value, (name, wanted) in zip(values, expected.items(), strict=True):
            sums.setdefault(name, _Sums(name)).add(value, wanted)
    outputs = [each.result() for each in sums.values()]
    error = max((each.error for each in outputs), default=0.0)
    blank = tuple(name for name, each in sums.items() if each.blank)
    return Agreement(
        error,
        min((each.cosine for each in outputs if each.cosine is not None), default=None),
        min((each.top1 for each in outputs if each.top1 is not None), default=None),
        next((each.flattened for each in outputs if each.flattened), ""),
        blank,
        all_blank=len(blank) == len(sums) and not error,
    )


def _form(array: Any) -> tuple[tuple[int, ...], bool]:
    return array.shape, array.dtype.kind in "OUS"


def with_agreement(measurement: Measurement, agreed: Agreement, samples: int) -> Measurement:
    if agreed.all_blank:
        return measurement.noting(f"Its outputs were not checked: {ALL_BLANK}.")
    if agreed.blank:
        measurement = measurement.noting(
            f"The output error leaves out {some(agreed.blank)}, which was empty or NaN every time."
        )
    if agreed.flattened:
        measurement = measurement.noting(f"Its outputs are ruined: {agreed.flattened}.")
    return replace(
        measurement,
        output_error=agreed.error,
        cosine=agreed.cosine,
        top1=agreed.top1,
        error_samples=samples,
        flattened=agreed.flattened,
    )
