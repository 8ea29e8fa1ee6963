"""Splits the user's samples three ways: to calibrate, to choose, and to report."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, Literal, TypeVar

from onnxprof.inputs.samples import evenly

MAX_CALIBRATION_CALLS = 256
# A search chooses on one split and reports on the other. Any other command uses both at once.
Split = Literal["choose", "report", "both"]
T = TypeVar("T")


@dataclass(frozen=True)
class Dataset(Generic[T]):
    """Every second item calibrates. A lone one is kept for the check."""

    items: Sequence[T]

    @property
    def calibration(self) -> list[T]:
        return evenly(list(self.items[1::2]), MAX_CALIBRATION_CALLS)

    def split(self, name: Split, calibrated: bool) -> list[T]:
        """For a model that was `calibrated`, without the items that it has seen.

        With too few items to hold any back, those that choose also report.
        """
        choosing = list(self.items[::4])
        if name == "choose":
            return choosing
        used = {*(self.calibration if calibrated else ()), *(choosing if name == "report" else ())}
        return [item for item in self.items if item not in used] or choosing
