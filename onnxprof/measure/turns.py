"""The one measuring engine: cases take short turns, so that drift hits them all alike."""

import contextlib
import itertools
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from onnxprof.measure import nvidia
from onnxprof.measure.case_workers import CaseWorkers
from onnxprof.measure.context import Context
from onnxprof.measure.machine import available_bytes
from onnxprof.measure.process import WorkerError
from onnxprof.results.recording import Measurement, Status

# The fewest rounds that give a distribution-free 95% interval for a median.
MIN_ROUNDS = 6
# Stopping on a tight interval any earlier would mostly reward luck.
SETTLED_ROUNDS = 12
MAX_ROUNDS = 200
# `--runs` are spread over this many rounds.
FIXED_ROUNDS = 20
# Slow models may overrun the budget by this factor to reach MIN_ROUNDS.
OVERRUN = 4
# The most cases that take turns together, which bounds the processes and open files.
MAX_GROUP = 32
# Another case starts only with this many times its expected memory free.
HEADROOM = 1.5
INTERRUPTED_WAIT_S = 10.0


@dataclass(frozen=True)
class Schedule:
    """When to stop: after `runs` calls of each case, or else once `settled` or out of budget."""

    budget_s: float
    runs: int | None = None
    warmup: int | None = None
    # Whether kernels are timed too, or only whole calls.
    traced: bool = True
    min_rounds: int = MIN_ROUNDS
    settled: Callable[[list[Measurement]], bool] = lambda _: False
    # Called after each round. It returns the cases that need no more turns.
    retire: Callable[[list[Measurement]], list[Measurement]] = lambda _: []
    # With 2, each pair of neighbouring cases is kept in one group.
    together: int = 1
    block: int = 0
    first_group: int = 0
    # Turns are dated from this reading of the clock. None dates them from now.
    origin_s: float | None = None


def measure(cases: Sequence[CaseWorkers], schedule: Schedule, context: Context) -> None:
    """On an interrupt, what was measured is collected before the interrupt is raised again."""
    waiting = deque(cases)
    started = schedule.origin_s or context.clock()
    for number in itertools.count(schedule.first_group):
        if not waiting:
            return
        group: list[CaseWorkers] = []
        try:
            _start_group(waiting, group, number, schedule.together, context, len(cases))
            take_turns(group, schedule, context, started, len(group) / len(cases))
            context.progress("Reading traces", None)
            _collect(group, None)
        except KeyboardInterrupt:
            _collect(group, INTERRUPTED_WAIT_S)
            raise
        finally:
            for case in group:
                case.close()


@contextlib.contextmanager
def _costs_one_case(case: CaseWorkers) -> Iterator[None]:
    try:
        yield
    except WorkerError as error:
        case.fail(error)


def _collect(group: list[CaseWorkers], wait_s: float | None) -> None:
    for case in group:
        if case.measurement.status is Status.OK:
            with _costs_one_case(case):
                case.collect(wait_s)


def _start_group(
    waiting: deque[CaseWorkers],
    group: list[CaseWorkers],
    number: int,
    together: int,
    context: Context,
    total: int,
) -> None:
    """Start cases for as long as they fit, one at a time so that each load is timed alone."""
    while waiting:
        position = total - len(waiting)
        may_split = bool(group) and position % together == 0
        if may_split and (len(group) >= MAX_GROUP or not _fits(waiting[0], group)):
            return
        context.progress(f"Loading case {position + 1} of {total}", position / total)
        group.append(case := waiting[0])
        try:
            case.start(number)
        except WorkerError as error:
            group.pop().close()
            if error.out_of_memory and may_split:
                return
            case.fail(error)
        waiting.popleft()


def _fits(case: CaseWorkers, group: list[CaseWorkers]) -> bool:
    """Guess a case's memory from the running ones, in proportion to its batch."""

    def expected_bytes(used_mb: Callable[[Measurement], float | None]) -> float:
        largest = max((each.measurement for each in group), key=lambda m: used_mb(m) or 0)
        growth = max((case.plan.case.batch or 1) / (largest.case.batch or 1), 1)
        return (used_mb(largest) or 0) * 1e6 * growth

    margin = HEADROOM * (2 if case.traced else 1)
    host = max(expected_bytes(lambda m: m.peak_rss_mb), case.plan.least_bytes)
    device = expected_bytes(lambda m: m.peak_device_mb)
    device_free = min(nvidia.free_bytes(), default=0) if device else 0
    return margin * host <= available_bytes() and margin * device <= device_free


def take_turns(
    group: list[CaseWorkers],
    schedule: Schedule,
    context: Context,
    origin_s: float,
    share: float = 1.0,
) -> None:
    """Run rounds, in which each case has one turn, until the schedule says stop."""
    started = context.clock()
    budget_s = schedule.budget_s * share
    rounds = min(schedule.runs, FIXED_ROUNDS) if schedule.runs else MAX_ROUNDS
    active = list(group)
    for number in range(rounds if group else 0):
        first = number % len(active)
        for case in active[first:] + active[:first]:
            done = number / rounds if schedule.runs else (context.clock() - started) / budget_s
            context.progress(f"Measuring, round {number + 1}", min(done, 1.0))
            calls = case.calls_per_turn()
            if schedule.runs:
                calls = schedule.runs // rounds + (number < schedule.runs % rounds)
            with _costs_one_case(case):
                # Neither session of a case should always be the one that goes first.
                if number % 2:
                    case.trace_turn(number, calls)
                start_s = round(context.clock() - origin_s, 3)
                case.time_turn(number, schedule.block, start_s, calls)
                if not number % 2:
                    case.trace_turn(number, calls)
        context.save()
        running = [case.measurement for case in active if case.measurement.status is Status.OK]
        kept = {id(m) for m in running} - {id(m) for m in schedule.retire(running)}
        active = [case for case in active if id(case.measurement) in kept]
        spent = (context.clock() - started) / budget_s
        over = spent >= (1 if number + 1 >= schedule.min_rounds else OVERRUN) and number > 0
        settled = number + 1 >= SETTLED_ROUNDS and schedule.settled(running)
        if not active or (not schedule.runs and (over or settled)):
            return
