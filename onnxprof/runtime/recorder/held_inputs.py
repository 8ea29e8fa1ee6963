"""Notes which inputs of a model stay equal from one call to the next, in ever rarer spot checks."""

from __future__ import annotations

import math
import zlib
from time import perf_counter
from typing import Any

import numpy as np

from .log import Log

# After each check, this share of the calls so far is skipped.
GROWTH = 0.2
# Once checks have taken these seconds, they are spaced to take this share of the model's time.
FREE_S, TIME_SHARE = 0.01, 0.01
MAX_BYTES = 16_000_000


class HeldInputs:
    """Compares the inputs of two consecutive calls, each time that `calls` reaches `due`."""

    def __init__(self, log: Log, place: int) -> None:
        self._log, self._place = log, place
        self.calls, self.due = 0, 1.0
        self._first: dict[str, Any] | None = None
        self._checked_at, self._spent_s = 0, 0.0

    def note(self, feed: dict[str, Any], call_s: float) -> None:
        """Log the arrays that equal those of the last call, if any other array has changed."""
        start = perf_counter()
        arrays = {k: x for k, x in feed.items() if type(x) is np.ndarray and x.dtype.kind in "fiub"}
        if len(arrays) < 2 or sum(x.nbytes for x in arrays.values()) > MAX_BYTES:
            self.due = math.inf
            return
        sums = {k: (x.shape, zlib.crc32(np.ascontiguousarray(x).data)) for k, x in arrays.items()}
        self._spent_s += (took_s := perf_counter() - start)
        if self._first is None:
            self._first = sums
            return
        held = [name for name, value in sums.items() if self._first.get(name) == value]
        if len(held) < len(sums):
            # A check stands for all the calls since the last one.
            self._log.add((), config=self._place, held=(held, self.calls - self._checked_at))
        affordable = 2 * took_s / max(TIME_SHARE * call_s, 1e-9) * (self._spent_s > FREE_S)
        self._first, self._checked_at = None, self.calls
        self.due = self.calls + max(GROWTH * self.calls, affordable)
