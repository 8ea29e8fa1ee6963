"""Splits the user's samples into calibration, selection, validation and test sets."""

import bisect
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, Literal, TypeVar

from onnxprof.inputs.samples import evenly

# The calibration and selection sets each get an eighth of the items, but at least this many samples
# if there are enough. A quarter of the remaining items are the test set.
MIN_CALIBRATION, MIN_SELECTION = 32, 16
MAX_CALIBRATION_CALLS = 256
# A search ranks candidates on `selection`, and accepts one on `validation`. The winner's reported
# loss comes from `test`, which decides nothing. Other commands use `all` three.
Split = Literal["selection", "validation", "test", "all"]
T = TypeVar("T")


@dataclass(frozen=True)
class Dataset(Generic[T]):
    items: Sequence[T]
    # How many samples an item holds, on average.
    item_samples: float = 1

    def _an_eighth(self, least_samples: int) -> int:
        return max(len(self.items) // 8, math.ceil(least_samples / self.item_samples))

    def _calibration_indices(self) -> list[int]:
        most = min(self._an_eighth(MIN_CALIBRATION), MAX_CALIBRATION_CALLS)
        return evenly(list(range(1, len(self.items), 2)), most)

    @property
    def calibration(self) -> list[T]:
        """Return the samples to calibrate quantization on: none if there is only one sample."""
        return [self.items[index] for index in self._calibration_indices()]

    def split(self, name: Split, calibrated: bool) -> list[T]:
        """Return the selection, validation or test set, or all three.

        If the model was not `calibrated`, the calibration samples join the validation set. With
        very few samples, the selection set doubles as the validation set, and the test set is
        empty.
        """
        indices, calibration = range(len(self.items)), set(self._calibration_indices())
        selection = set(evenly(list(indices[::4]), self._an_eighth(MIN_SELECTION)))
        test = set(sorted(set(indices) - calibration - selection)[1::4])
        unseen = set(indices) - calibration if calibrated else set(indices)
        sets = {"selection": selection, "test": test, "all": unseen}
        sets["validation"] = unseen - selection - test or selection
        return [self.items[index] for index in sorted(sets[name])]


def samples_to_validate_on(count: int) -> int:
    """Return how many samples the user must give for the validation set to hold `count`."""

    def is_enough(total: int) -> bool:
        return len(Dataset(range(total)).split("validation", calibrated=True)) >= count

    return bisect.bisect(range(2 * count + 100), False, key=is_enough)
