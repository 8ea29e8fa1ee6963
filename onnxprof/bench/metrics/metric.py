"""What a metric is: a way to read an answer from a model's outputs, and to match two answers."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np

from onnxprof.errors import InputError
from onnxprof.text import named

# One sample's arrays by name. Each keeps its batch axis.
Arrays = dict[str, Any]
# A score, which is 1 for the same answer, and how much of the whole it stands for.
Match = tuple[float, float]


@dataclass(frozen=True)
class Example:
    """What the original returned for a sample, and that sample's inputs and other arrays."""

    outputs: Arrays
    sample: Arrays


@dataclass(frozen=True)
class Metric(ABC):
    outputs: tuple[str, ...]

    name: ClassVar[str]
    # Whether a weight counts whole things, such as symbols, that are either right or wrong.
    counts: ClassVar[bool] = True
    # How many samples are matched together.
    together: ClassVar[int] = 1

    @classmethod
    @abstractmethod
    def of(cls, output: str, examples: Sequence[Example], asked: bool) -> Self | None:
        """If the output looks like its kind. If it was `asked` for, the right shape is enough."""

    @abstractmethod
    def read(self, outputs: Arrays, sample: Arrays) -> Any: ...

    @abstractmethod
    def match(self, answer: Any, truth: Any) -> Match: ...

    def match_all(self, answers: list[Any], truths: list[Any]) -> tuple[list[Match], str]:
        """With words on any further figures."""
        return list(map(self.match, answers, truths)), ""

    def read_label(self, label: Any, example: Example) -> Any:
        """The right answer, in the form that `read` gives."""
        raise InputError(
            f"--labels cannot be held against {self.outputs[0]}, which is judged as {self.name}. "
            "Give your own measure with --metric FILE.py:FUNCTION."
        )

    def could_fail(self, examples: Sequence[Example]) -> bool:
        """False if a model that ignores its inputs would give all these answers."""
        return True


def is_float(array: Any) -> bool:
    return bool(array.dtype.kind == "f")


def within_0_and_1(array: Any) -> bool:
    return bool(((array > -1e-4) & (array < 1 + 1e-4)).all())


def are_probabilities(array: Any, axis: int = -1) -> bool:
    return within_0_and_1(array) and bool(np.allclose(array.sum(axis, float), 1, atol=0.01))


def unpadded(array: Any, sample: Arrays) -> Any:
    """True at each position of the array's first two axes that no mask has turned off."""
    for name, mask in sample.items():
        is_mask = named(name, "mask") and getattr(mask, "shape", None) == array.shape[:2]
        if is_mask and np.isin(mask, (0, 1)).all():
            # PyTorch's padding masks are true where a position is to be left out.
            return (mask == 0) if named(name, "pad|padding") else (mask != 0)
    return np.ones(array.shape[:2], bool)


def without_padding(outputs: Arrays, sample: Arrays) -> dict[str, Any]:
    """Copy flattened outputs, with 0 at the positions that a mask has turned off."""
    zeroed = dict(outputs)
    for name, array in outputs.items():
        if array.ndim > 1 and array.dtype.kind not in "OUS":
            zeroed[name] = array.copy()
            zeroed[name][~unpadded(array, sample)] = 0
    return zeroed
