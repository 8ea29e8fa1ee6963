"""Deadlines that limit how long onnxprof waits for its worker and child processes."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Self


class OutOfTime(Exception):
    """Raised when a wait reaches the deadline. Unlike `WorkerError`, it is not a failure."""


@dataclass(frozen=True)
class Deadline:
    at_s: float = math.inf
    clock: Callable[[], float] = time.perf_counter

    @property
    def left_s(self) -> float:
        return self.at_s - self.clock()

    def less(self, seconds: float) -> Self:
        return replace(self, at_s=self.at_s - seconds)

    def within(self, seconds: float) -> Self:
        """Return the earlier of this deadline and the moment that many seconds from now."""
        return replace(self, at_s=min(self.at_s, self.clock() + seconds))

    @contextmanager
    def enforced(self) -> Iterator[None]:
        """Make any wait inside the block raise `OutOfTime` when it reaches this deadline."""
        token = _ENFORCED.set(self)
        try:
            yield
        finally:
            _ENFORCED.reset(token)


_ENFORCED: ContextVar[Deadline] = ContextVar("deadline")


def may_wait_s(wanted_s: float) -> float:
    """Return `wanted_s`, or the seconds left in the current `Deadline.enforced` block if fewer.

    Raise `OutOfTime` if none are left.
    """
    if (left_s := _ENFORCED.get(Deadline()).left_s) <= 0:
        raise OutOfTime
    return min(wanted_s, left_s)
