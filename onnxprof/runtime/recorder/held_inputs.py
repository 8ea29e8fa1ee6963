"""Notes which inputs of a model stay equal from one call to the next, over its first calls."""

from __future__ import annotations

import zlib
from time import perf_counter
from typing import Any

import numpy as np

from .log import Log

# The most calls to read for one model, the most time to spend on that, and the most bytes a call.
MOST_CALLS, MOST_S, MOST_BYTES = 32, 0.01, 16_000_000
# Past the time limit, this many calls are still read, since fewer show nothing.
LEAST_CALLS = 4


class HeldInputs:
    def __init__(self, log: Log, place: int) -> None:
        self._log, self._place, self.is_watching = log, place, True
        self._last: dict[str, Any] = {}
        self._calls, self._spent_s = 0, 0.0

    def note(self, feed: dict[str, Any]) -> None:
        """Log the arrays that equal those of the last call, if any other array has changed."""
        start = perf_counter()
        arrays = {
            name: x for name, x in feed.items() if type(x) is np.ndarray and x.dtype.kind in "fiub"
        }
        if sum(x.nbytes for x in arrays.values()) > MOST_BYTES:
            self.is_watching = False
            return
        sums = {
            name: (x.shape, zlib.crc32(np.ascontiguousarray(x).data)) for name, x in arrays.items()
        }
        held = [name for name, value in sums.items() if self._last.get(name) == value]
        if self._last and len(held) < len(sums):
            self._log.add((), config=self._place, held=held)
        self._last, self._calls = sums, self._calls + 1
        self._spent_s += perf_counter() - start
        has_time = self._spent_s < MOST_S or self._calls < LEAST_CALLS
        self.is_watching = has_time and self._calls < MOST_CALLS
