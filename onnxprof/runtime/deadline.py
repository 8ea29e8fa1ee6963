"""A moment after which no worker or child process is waited for."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Self


class OutOfTime(Exception):
    """A wait reached the deadline. Unlike `WorkerError`, it says nothing against what ran."""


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
        """This deadline, or the moment that many seconds from now if that comes first."""
        return replace(self, at_s=min(self.at_s, self.clock() + seconds))

    @contextmanager
    def enforced(self) -> Iterator[None]:
        """Inside the block, a wait that reaches the deadline raises `OutOfTime`."""
        token = _ENFORCED.set(self)
        try:
            yield
        finally:
            _ENFORCED.reset(token)


_ENFORCED: ContextVar[Deadline] = ContextVar("deadline")


def may_wait_s(wanted_s: float) -> float:
    """As much of a wait as the deadline in force allows. Raises `OutOfTime` once it has passed."""
    if (left_s := _ENFORCED.get(Deadline()).left_s) <= 0:
        raise OutOfTime
    return min(wanted_s, left_s)
