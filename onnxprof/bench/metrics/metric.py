"""The base class of the quality metrics, and the array helpers that they share."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np

from onnxprof.errors import InputError
from onnxprof.text import named

# One sample's arrays by name. Each keeps its batch axis.
Arrays = dict[str, Any]
# A sample's score, which is 1 for the same answer, and its weight in the mean.
SampleScore = tuple[float, float]


@dataclass(frozen=True)
class Example:
    """A model's outputs for one sample, and the sample itself: its inputs and any labels."""

    outputs: Arrays
    sample: Arrays


@dataclass(frozen=True)
class Metric(ABC):
    """A quality metric: reads a prediction, such as a class, from outputs and scores it."""

    outputs: tuple[str, ...]

    # Its value of --metric, and the words with which results explain that value.
    name: ClassVar[str]
    description: ClassVar[str]
    # Without --metric, an output gets the metric of lowest rank that detects it.
    rank: ClassVar[float] = math.inf
    # What results add if the quality is kept although the output error is large.
    advice_on_large_error: ClassVar[str] = ""
    # Whether a weight counts whole things, such as symbols, that are either right or wrong.
    counts: ClassVar[bool] = True
    # How many samples `match_all` gets at once.
    group_size: ClassVar[int] = 1

    @property
    def output(self) -> str:
        return self.outputs[0]

    @classmethod
    def detect(cls, output: str, examples: Sequence[Example], asked: bool) -> Self | None:
        """Return this metric for `output` if the example values suit it, or else None.

        `asked` means that the user chose the metric, so only the output's shape must fit. By
        default, a metric is used only when `asked`.
        """
        return cls((output,)) if asked else None

    @abstractmethod
    def read(self, outputs: Arrays, sample: Arrays) -> Any:
        """Return the answer that one sample's outputs give, such as a class."""

    @abstractmethod
    def match(self, answer: Any, truth: Any) -> SampleScore:
        """Score one sample's prediction against the correct answer."""

    def match_all(self, answers: list[Any], truths: list[Any]) -> tuple[list[SampleScore], str]:
        """Score several predictions. Return their scores, and any extra text for the report."""
        return list(map(self.match, answers, truths)), ""

    def read_label(self, label: Any, example: Example) -> Any:
        """Convert a label to the form that `read` returns. Override this to support --labels."""
        raise InputError(
            f"--labels cannot be compared with {self.output}, which uses the metric {self.name}. "
            "Give your own metric with --metric FILE.py:FUNCTION."
        )

    def could_fail(self, examples: Sequence[Example]) -> bool:
        """Tell whether the predictions vary, so that a model with constant output would fail."""
        return True


def is_float(array: Any) -> bool:
    return bool(array.dtype.kind == "f")


def finite_floats(array: Any) -> Any:
    """Copy an array as float64, with 0 in place of NaN and infinity."""
    return np.nan_to_num(np.asarray(array, float), posinf=0, neginf=0)


def unpadded(array: Any, sample: Arrays) -> Any:
    """Return a mask over the array's first two axes that is False where the sample is padding."""
    for name, mask in sample.items():
        is_mask = named(name, "mask") and getattr(mask, "shape", None) == array.shape[:2]
        if is_mask and np.isin(mask, (0, 1)).all():
            # PyTorch's padding masks are true where a position is to be left out.
            return (mask == 0) if named(name, "pad|padding") else (mask != 0)
    return np.ones(array.shape[:2], bool)


def without_padding(outputs: Arrays, sample: Arrays) -> dict[str, Any]:
    """Copy the outputs, with 0 at the positions that the sample's mask input marks as padding."""
    zeroed = dict(outputs)
    for name, array in outputs.items():
        if array.ndim > 1 and array.dtype.kind not in "OUS":
            zeroed[name] = array.copy()
            zeroed[name][~unpadded(array, sample)] = 0
    return zeroed
