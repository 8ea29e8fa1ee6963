"""Watches an NVIDIA GPU under a benchmark: its clocks, its energy, and other jobs on it."""

import contextlib
import itertools
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import psutil

from onnxprof.runtime.devices.nvidia import UTILIZATION_S, Clocks, Gpu

# Clocks have settled once they have not risen for this long under load. The wait has a limit.
STEADY_S, MAX_WARMING_S = 0.25, 3.0
# A card can take a while to notice a load, so clocks under half their target get this long.
WAKING_S = 1.5
# Clocks move in steps of about 1%, so a smaller difference than this is no change.
SAME_CLOCK = 0.03
# The energy counter moves every 20 to 100 ms. It is read this often, for this long.
POLL_S, METERING_S = 0.004, 0.6
# Another process disturbs a benchmark from this utilization on. A desktop stays below it.
DISTURBING = 0.1
# A job that the driver does not list is only seen on an otherwise idle card, whose low clocks
# make even a desktop's utilization read high.
UNLISTED_JOB = 0.5
# While there is such a job, the benchmark pauses this often to see if it has ended.
RECHECK_S = 10.0


def _reaches(clocks: Clocks, others: Clocks) -> bool:
    return all(mhz >= (1 - SAME_CLOCK) * other for mhz, other in zip(clocks, others, strict=True))


@dataclass
class ClockWarmer:
    """Brings a GPU that has idled back to the clocks that it holds under one workload."""

    read: Callable[[], Clocks]
    # The GPU's highest clocks at first, and then those at which the workload last settled.
    target: Clocks
    clock: Callable[[], float] = time.perf_counter

    def warm_up(self, work: Callable[[], bool]) -> None:
        """Call `work` until the clocks reach the target or stop rising, or it returns False."""
        started_s = risen_s = self.clock()
        level = clocks = self.read()
        while not _reaches(clocks, self.target):
            if not work():
                return
            clocks, now_s = self.read(), self.clock()
            if not _reaches(level, clocks):
                level, risen_s = tuple(map(max, level, clocks)), now_s
            is_awake = _reaches(tuple(2 * mhz for mhz in clocks), self.target)
            if (
                now_s - risen_s >= (STEADY_S if is_awake else WAKING_S)
                or now_s - started_s >= MAX_WARMING_S
            ):
                self.target = clocks
        # A card that has cooled down holds higher clocks again.
        self.target = tuple(map(max, self.target, clocks))


@contextlib.contextmanager
def energy_readings(gpu: Gpu) -> Iterator[list[tuple[float, int]]]:
    """Yield a list that fills with (seconds, the energy counter in mJ) while the block runs."""
    readings: list[tuple[float, int]] = []
    done = threading.Event()

    def poll() -> None:
        while not done.wait(POLL_S) and (used_mj := gpu.energy_mj()) is not None:
            readings.append((time.perf_counter(), used_mj))

    (thread := threading.Thread(target=poll, daemon=True)).start()
    try:
        yield readings
    finally:
        done.set()
        thread.join()


def mean_watts(readings: Sequence[tuple[float, int]]) -> float | None:
    """Return the mean power between two moves of the energy counter, or None if it hardly moved.

    The first move can still count time from before the load, so it only starts the measurement.
    """
    moves = [now for before, now in itertools.pairwise(readings) if now[1] != before[1]]
    if len(moves) < 3:
        return None
    (start_s, start_mj), (end_s, end_mj) = moves[0], moves[-1]
    return (end_mj - start_mj) / (end_s - start_s) / 1e3


@dataclass
class OtherJobs:
    """Tells how much of a GPU other programs use. Create it before any worker uses the GPU."""

    gpu: Gpu
    sleep: Callable[[float], None] = time.sleep
    clock: Callable[[], float] = time.perf_counter
    _earlier: set[int] = field(init=False)
    _unlisted: float = field(init=False, default=0.0)

    def __post_init__(self) -> None:
        self._earlier = set(self.gpu.processes_mb())
        if self.gpu.utilization() >= UNLISTED_JOB:
            self._look_for_unlisted()

    def _look_for_unlisted(self) -> None:
        # Our own work, or that of a command that has just ended, must first leave the average.
        self.sleep(UTILIZATION_S)
        whole, listed = self.gpu.utilization(), self._utilization(self._earlier)
        self._unlisted = whole if whole >= UNLISTED_JOB and listed < DISTURBING else 0.0
        self._looked_s = self.clock()

    def _utilization(self, pids: set[int]) -> float:
        by_process = self.gpu.utilization_by_process() if pids else {}
        return min(sum(by_process.get(pid, 0) for pid in pids), 1.0)

    def share(self, worker_pid: int | None) -> float:
        """Return the utilization that other programs cause, or 0 if it is too low to matter."""
        if self._unlisted and self.clock() - self._looked_s > RECHECK_S:
            self._look_for_unlisted()
        others = set(self.gpu.processes_mb())
        if worker_pid not in others:
            # In a container the driver has its own ids, so a new process may be one of ours.
            others &= self._earlier
        elif others := others - {worker_pid}:
            others -= {child.pid for child in psutil.Process().children(recursive=True)}
        share = max(self._utilization(others), self._unlisted)
        return round(share, 2) if share >= DISTURBING else 0.0
