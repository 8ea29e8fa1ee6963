"""The inputs that a worker calls its session with: one sample, or many in rotation."""

from collections.abc import Callable
from time import perf_counter
from typing import Any

from .arrays import load_arrays
from .call_timer import time_ms, timed

Call = Callable[[], Any]
# A call longer than this is not measurably slowed by cold caches.
COLD_CACHE_MS = 20.0


class Feeds:
    """The input arrays of each sample, and each sample's share of the calls (`weights`)."""

    def __init__(self, files: list[str], weights: list[float]) -> None:
        self.arrays, self.weights = [load_arrays(file) for file in files], weights
        self._last_ms = float("inf")

    def timed(self, calls: list[Call], count: int) -> dict[str, Any]:
        """Time `count` passes, each of which calls the model once for each input sample."""
        if len(calls) == 1:
            return timed(calls[0], count)
        passes: list[list[float]] = []
        timings = timed(lambda: passes.append([time_ms(call) for call in calls]), count)
        self._last_ms = passes[-1][-1]
        return timings | {"samples_ms": passes}

    def refill_caches(self, calls: list[Call]) -> None:
        """Make one untimed call to warm the CPU caches before the first input sample is timed."""
        if self._last_ms < COLD_CACHE_MS:
            calls[-1]()


def survey(call_on: Callable[[Any], Call], files: list[str], seconds: float) -> dict[str, Any]:
    """Roughly time a call on each input file, stopping after `seconds` or at the first error."""
    times_ms: list[float] = []
    deadline = perf_counter() + seconds
    for file in files:
        call = call_on(load_arrays(file))
        try:
            first_ms = time_ms(call)
            again = first_ms < COLD_CACHE_MS or not times_ms
            times_ms.append(min(first_ms, time_ms(call)) if again else first_ms)
        except Exception as error:
            return {"ms": times_ms, "error": str(error)}
        if perf_counter() > deadline and len(times_ms) > 1:
            break
    return {"ms": times_ms}
