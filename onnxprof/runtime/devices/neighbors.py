"""Finds out which other programs are using this machine's processor."""

import contextlib
import os
import time
from dataclasses import dataclass

import psutil

# The system counts processor time in steps of 10 ms or more, so a shorter interval says little.
MIN_INTERVAL_S = 0.3


@dataclass(frozen=True)
class Usage:
    """The cores that other programs used on average: all of them together, and the busiest."""

    cores: float
    busiest: str
    busiest_cores: float


def _cpu_times() -> dict[int, tuple[str, float]]:
    """Return the name and the processor seconds of each process that may be read, by its id."""
    seconds = {}
    for process in psutil.process_iter():
        # A process can end, or be closed to us. Windows reports some of that as a plain OSError.
        with contextlib.suppress(psutil.Error, OSError):
            times = process.cpu_times()
            seconds[process.pid] = process.name(), times.user + times.system
    # On Windows, process 0 stands for idle time.
    seconds.pop(0, None)
    return seconds


class Neighbors:
    """Watches the processes that are not this one or its children, from its creation on."""

    def __init__(self) -> None:
        self._before, self._started = _cpu_times(), time.monotonic()

    def usage(self) -> Usage | None:
        """Return what they have used so far, or None if it is too early to tell."""
        if (elapsed_s := time.monotonic() - self._started) < MIN_INTERVAL_S:
            return None
        own = {os.getpid(), *(child.pid for child in psutil.Process().children(recursive=True))}
        now = _cpu_times()
        cores = {
            f"{name} (pid {pid})": (spent_s - self._before.get(pid, (name, 0))[1]) / elapsed_s
            for pid, (name, spent_s) in now.items()
            if pid not in own
        }
        busiest = max(cores, key=cores.__getitem__, default="")
        return Usage(sum(cores.values()), busiest, cores.get(busiest, 0))
