"""Times calls, and finds those during which another program kept a thread from its core."""

import contextlib
import functools
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

TASKS = Path("/proc/self/task")
# The scheduler is asked after each stretch of calls of at least this length, not after each call.
STRETCH_S = 0.002
# A stretch is disturbed if a thread waited for this share of it. Idle machines stay under 4%.
DISTURBED = 0.05
# A thread that ran or waited for less than this share of the time has no part in the calls.
WORKING = 0.05
# Where only the number of preemptions is known, each is taken to have lasted this long.
PREEMPTION_S = 0.0005
TEST_SLEEPS = 5
# For each thread, the seconds that it has spent running and waiting for a core.
Reading = list[tuple[float, float]]


def timed(call: Callable[[], object], count: int) -> dict[str, Any]:
    """Time each of `count` calls. Return their `ms`, and the indices of the `disturbed` ones.

    A call is disturbed if one of its threads waited for a core. `disturbed` is None if unknown.
    """
    times_ms, clock = [], time.perf_counter
    with contextlib.ExitStack() as files:
        read = _reader(files)
        readings, ends, made = [read()], [clock()], [0]
        for index in range(1, count + 1):
            start = clock()
            call()
            end = clock()
            times_ms.append((end - start) * 1e3)
            if end - ends[-1] >= STRETCH_S or index == count:
                readings.append(read())
                ends.append(clock())
                made.append(index)
        # A wait is only counted once it is over, so a thread that is still waiting gets a core.
        time.sleep(0.001)
        readings.append(read())
    if not readings[0]:
        return {"ms": times_ms, "disturbed": None}
    stretches = disturbed_stretches(ends, readings)
    disturbed = [index for at in stretches for index in range(made[at], made[at + 1])]
    return {"ms": times_ms, "disturbed": disturbed}


def disturbed_stretches(ends: list[float], readings: list[Reading]) -> list[int]:
    """Return the indices of the time intervals in which a busy thread had to wait for a core.

    Interval i runs from `ends[i]` to `ends[i + 1]`. `readings[i]` has each thread's total seconds
    spent running and waiting at `ends[i]`. One extra reading follows the last interval.
    """
    spent, lengths = np.diff(readings, axis=0), np.diff(ends)
    working = spent.sum(axis=(0, 2)) >= WORKING * lengths.sum()
    # The first thread is the one that makes the calls, so its waits lie inside a single stretch.
    is_disturbed = spent[:-1, 0, 1] > DISTURBED * lengths
    for stretch, wait in enumerate(spent[:, 1:, 1][:, working[1:]].max(axis=1, initial=0)):
        # Another thread's wait ended in this stretch, but can have begun in an earlier one.
        first = max(int(np.searchsorted(ends, ends[stretch] - wait)) - 1, 0)
        is_disturbed[first : stretch + 1] |= wait > DISTURBED * lengths[first : stretch + 1]
    return [int(stretch) for stretch in np.flatnonzero(is_disturbed)]


def _preemptions() -> int:
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_nivcsw


@functools.cache
def _counts_only_preemptions() -> bool:
    """Return whether the preemption counter is usable. Some systems count every sleep too."""
    counts = []
    for _ in range(TEST_SLEEPS):
        before = _preemptions()
        time.sleep(0.001)
        counts.append(_preemptions() - before)
    return not min(counts)


def _thread_files() -> list[Path]:
    """Return each thread's scheduler statistics file, with the main thread's first, if any."""
    paths = sorted(TASKS.glob("*/schedstat"), key=lambda p: p.parent.name != str(os.getpid()))
    with contextlib.suppress(OSError, IndexError):
        return paths if int(paths[0].read_text().split()[0]) else []
    return []


def notices_load() -> bool:
    return sys.platform != "win32" and (bool(_thread_files()) or _counts_only_preemptions())


def _reader(files: contextlib.ExitStack) -> Callable[[], Reading]:
    """Return a function that reads each thread's seconds spent running and waiting for a core.

    The function returns an empty list if the system does not report waits.
    """
    if os.environ.get("ONNXPROF_IGNORE_LOAD") or sys.platform == "win32":
        return list
    opened = []
    for path in _thread_files():
        with contextlib.suppress(OSError):
            opened.append(files.enter_context(path.open("rb", buffering=0)).fileno())
    if not opened and _counts_only_preemptions():
        return lambda: [(0, _preemptions() * PREEMPTION_S)]
    latest = dict.fromkeys(opened, (0.0, 0.0))

    def read() -> Reading:
        for file in opened:
            # A thread that has ended keeps its last reading.
            with contextlib.suppress(OSError):
                ran_ns, waited_ns, _ = os.pread(file, 96, 0).split()
                latest[file] = (int(ran_ns) / 1e9, int(waited_ns) / 1e9)
        return list(latest.values())

    return read


def time_ms(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return (time.perf_counter() - start) * 1e3
