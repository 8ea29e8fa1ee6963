"""The one measuring engine: cases take short turns, so that drift hits them all alike."""

import contextlib
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from onnxprof.measure import nvidia
from onnxprof.measure.case_workers import Lane, Task
from onnxprof.measure.machine import available_bytes
from onnxprof.measure.process import WorkerError
from onnxprof.results.recording import Measurement, Turn

# The fewest rounds that give a distribution-free 95% interval for a median.
MIN_ROUNDS = 6
# Stopping on a tight interval any earlier would mostly reward luck.
SETTLED_ROUNDS = 12
MAX_ROUNDS = 200
# `--runs` are spread over this many rounds.
FIXED_ROUNDS = 20
# Slow models may overrun the budget by this factor to reach MIN_ROUNDS.
OVERRUN = 4
# Bounds processes and open files.
MAX_LANES = 32
# Another case starts only with this many times its expected memory free.
HEADROOM = 1.5
INTERRUPTED_WAIT_S = 10.0

# What is happening, and the fraction of it that is done.
Progress = Callable[[str, float | None], None]


@dataclass(frozen=True)
class Schedule:
    """When to stop: after `runs` calls of each case, or else once `settled` or out of budget."""

    budget_s: float
    runs: int | None = None
    warmup: int | None = None
    min_rounds: int = MIN_ROUNDS
    settled: Callable[[list[Measurement]], bool] = lambda _: False
    # After each round: the cases that need no more turns.
    retire: Callable[[list[Measurement]], list[Measurement]] = lambda _: []
    # Cases that must share a group stand together in runs of this length.
    together: int = 1
    block: int = 0
    first_group: int = 0
    # The clock's reading that turns are dated from, if not from now.
    origin_s: float | None = None


@dataclass(frozen=True)
class Bench:
    """Where measuring happens, and who hears of it. The callbacks run between turns."""

    scratch: Path
    progress: Progress = lambda text, fraction: None
    notice: Callable[[str], None] = lambda text: None
    save: Callable[[], None] = lambda: None
    clock: Callable[[], float] = time.perf_counter


def measure(tasks: Sequence[Task], schedule: Schedule, bench: Bench) -> None:
    """Fill in each task. On an interrupt, what was measured is kept before it is raised again."""
    waiting = deque(tasks)
    started = schedule.origin_s or bench.clock()
    group = schedule.first_group
    while waiting:
        lanes: list[Lane] = []
        try:
            _start_group(waiting, lanes, schedule, bench, len(tasks))
            for lane in lanes:
                lane.measurement.group = group
            take_turns(lanes, schedule, bench, started, len(lanes) / len(tasks))
            bench.progress("Reading traces", None)
            _collect(lanes, None)
        except KeyboardInterrupt:
            _collect(lanes, INTERRUPTED_WAIT_S)
            raise
        finally:
            for lane in lanes:
                lane.close()
        group += 1


@contextlib.contextmanager
def _costs_one_case(lane: Lane) -> Iterator[None]:
    try:
        yield
    except WorkerError as error:
        lane.measurement.fail(str(error))
        lane.close()


def _collect(lanes: list[Lane], wait_s: float | None) -> None:
    for lane in lanes:
        if lane.measurement.status == "ok":
            with _costs_one_case(lane):
                lane.collect(wait_s)


def _start_group(
    waiting: deque[Task], lanes: list[Lane], schedule: Schedule, bench: Bench, total: int
) -> None:
    """Start cases one at a time, so that load times are their own, for as long as they fit."""
    while waiting:
        position = total - len(waiting)
        may_split = bool(lanes) and position % schedule.together == 0
        if may_split and (len(lanes) >= MAX_LANES or not _fits(waiting[0], lanes)):
            return
        bench.progress(f"Loading case {position + 1} of {total}", position / total)
        lanes.append(lane := Lane(waiting[0], bench.scratch, schedule.warmup))
        try:
            lane.start()
        except WorkerError as error:
            lanes.pop().close()
            if error.out_of_memory and may_split:
                return
            lane.measurement.fail(str(error))
        waiting.popleft()


def _fits(task: Task, lanes: list[Lane]) -> bool:
    """Guess a case's memory from the running ones, in proportion to its batch."""

    def expected_bytes(used_mb: Callable[[Measurement], float | None]) -> float:
        largest = max(lanes, key=lambda lane: used_mb(lane.measurement) or 0).measurement
        growth = max((task.measurement.case.batch or 1) / (largest.case.batch or 1), 1)
        return (used_mb(largest) or 0) * 1e6 * growth

    margin = HEADROOM * (1 if task.nodes is None else 2)
    host = max(expected_bytes(lambda m: m.peak_rss_mb), task.least_bytes)
    device = expected_bytes(lambda m: m.peak_device_mb)
    device_free = min(nvidia.free_bytes(), default=0) if device else 0
    return margin * host <= available_bytes() and margin * device <= device_free


def take_turns(
    lanes: list[Lane], schedule: Schedule, bench: Bench, origin_s: float, share: float = 1.0
) -> None:
    """Run rounds, in which each case has one turn, until the schedule says stop."""
    started = bench.clock()
    budget_s = schedule.budget_s * share
    rounds = min(schedule.runs, FIXED_ROUNDS) if schedule.runs else MAX_ROUNDS
    active = list(lanes)
    for number in range(rounds if lanes else 0):
        first = number % len(active)
        for lane in active[first:] + active[:first]:
            done = number / rounds if schedule.runs else (bench.clock() - started) / budget_s
            bench.progress(f"Measuring, round {number + 1}", min(done, 1.0))
            calls = lane.calls_per_turn()
            if schedule.runs:
                calls = schedule.runs // rounds + (number < schedule.runs % rounds)
            with _costs_one_case(lane):
                # Neither session of a case should always be the one that goes first.
                if number % 2:
                    lane.trace_turn(number, calls)
                start_s = round(bench.clock() - origin_s, 3)
                lane.time_turn(Turn(number, start_s, [], schedule.block), calls)
                if not number % 2:
                    lane.trace_turn(number, calls)
        bench.save()
        running = [lane.measurement for lane in active if lane.measurement.status == "ok"]
        kept = {id(m) for m in running} - {id(m) for m in schedule.retire(running)}
        active = [lane for lane in active if id(lane.measurement) in kept]
        spent = (bench.clock() - started) / budget_s
        over = spent >= (1 if number + 1 >= schedule.min_rounds else OVERRUN) and number > 0
        settled = number + 1 >= SETTLED_ROUNDS and schedule.settled(running)
        if not active or (not schedule.runs and (over or settled)):
            return
