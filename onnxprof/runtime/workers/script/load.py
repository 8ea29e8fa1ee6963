"""A load generator that makes inference calls at random times, from one or more threads.

Arrival times do not depend on how fast calls are served, and a call's latency counts from its
arrival. So a stall shows in every call that it delays.
"""

import math
import random
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any


class Server:
    """A load generator that simulates a server, making inference calls as requests arrive.

    Simulated time stops between calls of `serve`, so requests that are still queued stay queued.
    """

    def __init__(
        self,
        calls: list[Callable[[], Any]],
        weights: list[float],
        rate: float | None,
        workers: int,
        clock: Callable[[], float] = time.perf_counter,
        sleep: Callable[[float], None] = time.sleep,
        seed: int | None = None,
    ) -> None:
        """Set up `workers` threads for `rate` calls per second, or back-to-back calls if None."""
        self._calls, self._weights, self._rate, self._workers = calls, weights, rate, workers
        self._clock, self._sleep, self._random = clock, sleep, random.Random(seed)
        self._lock, self._pool = threading.Lock(), ThreadPoolExecutor(workers)
        self._now_s = self._last_due_s = 0.0
        self._coming: list[tuple[float, Callable[[], Any]]] = []

    def _draw(self, count: int) -> None:
        for call in random.choices(self._calls, self._weights, k=count - len(self._coming)):
            self._last_due_s += self._random.expovariate(self._rate) if self._rate else 0
            self._coming.append((self._last_due_s, call))

    def serve(self, seconds: float | None, most: int) -> dict[str, Any]:
        """Serve until `seconds` have passed or `most` calls have started, but at least one."""
        self._draw(most)
        served: list[Any] = []
        end_s, cpu_s = self._now_s + (seconds or math.inf), time.process_time()
        origin = self._clock() - self._now_s

        def caller() -> float:
            while True:
                with self._lock:
                    free_s, index = self._clock() - origin, len(served)
                    due_s, call = self._coming[min(index, most - 1)]
                    due_s = due_s if self._rate else free_s
                    if index == most or (index and max(due_s, free_s) >= end_s):
                        return free_s
                    served.append(None)
                if due_s > free_s:
                    self._sleep(due_s - free_s)
                start_s = self._clock() - origin
                call()
                ran_s = self._clock() - origin - start_s
                served[index] = max(start_s - due_s, 0) * 1e3, ran_s * 1e3, due_s > free_s

        others = [self._pool.submit(caller) for _ in range(self._workers - 1)]
        stops_s = [caller(), *(future.result() for future in others)]
        span_s = max(stops_s) - self._now_s
        # A caller that stopped early could have gone on, so time goes back to then, or to the end.
        self._now_s = max(min(stops_s), min(max(stops_s), end_s))
        del self._coming[: len(served)]
        return {
            "waits_ms": [round(wait, 4) for wait, _, _ in served],
            "runs_ms": [max(round(ran, 4), 1e-4) for _, ran, _ in served],
            "span_s": span_s,
            "cpu_s": time.process_time() - cpu_s,
            "late_ms": [round(wait, 4) for wait, _, was_free in served if was_free],
        }
