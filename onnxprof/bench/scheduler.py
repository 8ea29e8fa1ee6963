"""The one measuring engine: cases take short turns, so that drift hits them all alike."""

import contextlib
import itertools
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from onnxprof.results.measurement import Measurement, Status
from onnxprof.results.settings import Settings
from onnxprof.runtime.context import Context
from onnxprof.runtime.devices.machine import available_bytes
from onnxprof.runtime.workers.case_workers import CaseWorkers
from onnxprof.runtime.workers.process import WorkerError

# The fewest rounds that give a distribution-free 95% interval for a median.
MIN_ROUNDS = 6
# Stopping on a tight interval any earlier would mostly reward luck.
SETTLED_ROUNDS = 10
MAX_ROUNDS = 200
# `--runs` are spread over this many rounds.
FIXED_ROUNDS = 20
CALLS_PER_WORKER = 30
# Where no budget was given, slow models may overrun the default by this factor to reach MIN_ROUNDS.
OVERRUN = 4
# A quick model's answer is as good as it gets after this many undisturbed rounds: what is left of
# its interval is then the machine's drift. A budget that the user gave can buy more.
ENOUGH_ROUNDS = 36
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
    # Whether the user gave the budget. It is then kept, even at the price of fewer rounds.
    strict: bool = False
    min_rounds: int = MIN_ROUNDS
    settled: Callable[[list[Measurement]], bool] | None = None
    # With 2, each pair of neighbouring cases is kept in one group.
    together: int = 1
    restart: int = 0
    first_group: int = 0
    # Turns are dated from this reading of the clock. None dates them from now.
    origin_s: float | None = None
    # With `runs`, a turn has at least this many calls.
    least_calls: int = 1


def schedule_for(settings: Settings, default_s: float, **fields: Any) -> Schedule:
    budget_s, strict = settings.budget or default_s, settings.budget is not None
    # Callers only overlap within a turn.
    fields["least_calls"] = CALLS_PER_WORKER * n if (n := max(settings.workers or [1])) > 1 else 1
    return Schedule(budget_s, settings.runs, settings.warmup, strict=strict, **fields)


def measure(cases: Sequence[CaseWorkers], schedule: Schedule, context: Context) -> None:
    """Measure the cases, interleaved, until the schedule says stop."""
    for _ in measured_rounds(cases, schedule, context):
        pass


def measured_rounds(
    cases: Sequence[CaseWorkers], schedule: Schedule, context: Context
) -> Generator[None, None, None]:
    """Yield after each round. What was measured is collected even after a close or an interrupt."""
    waiting = deque(cases)
    started = schedule.origin_s or context.clock()
    for number in itertools.count(schedule.first_group):
        if not waiting:
            return
        group: list[CaseWorkers] = []
        loading = context.clock()
        try:
            _start_group(waiting, group, number, schedule.together, context, len(cases))
            # The budget covers loading, warming up and calibrating too.
            share = (len(group) or 1) / len(cases)
            due_s = loading + schedule.budget_s * share
            yield from take_turns(group, schedule, context, started, due_s)
            context.progress("Reading traces", None)
            _collect(group, None)
        except GeneratorExit:
            _collect(group, None)
            raise
        except KeyboardInterrupt:
            _collect(group, INTERRUPTED_WAIT_S)
            raise
        finally:
            for case in group:
                if waiting or not case.stays_loaded:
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
        coming = list(waiting)[: together if may_split else 1]
        taken = any(case.exclusive for case in coming) and any(case.exclusive for case in group)
        if taken or (may_split and (len(group) >= MAX_GROUP or not _fits(waiting[0], group))):
            return
        context.progress(f"Loading case {position + 1} of {total}", position / total)
        group.append(case := waiting[0])
        try:
            case.start(number, alone=len(group) == 1)
        except WorkerError as error:
            group.pop().close()
            if error.out_of_memory and may_split:
                return
            case.fail(error)
        waiting.popleft()


def _fits(case: CaseWorkers, group: list[CaseWorkers]) -> bool:
    """Guess a case's memory from that of the running ones."""
    batch, margin = case.plan.case.batch or 1, HEADROOM * (2 if case.traced else 1)

    def seen(side: int, others: list[CaseWorkers]) -> list[tuple[int, float, float]]:
        peaks = (
            (c, (c.measurement.peak_rss_mb, c.measurement.peak_device_mb)[side]) for c in others
        )
        return [(c.plan.case.batch or 1, c.loaded_mb[side] or 0, mb) for c, mb in peaks if mb]

    host_mb = max(expected_mb(seen(0, group), batch), case.plan.least_bytes / 1e6)
    free_mb = case.gpu.free_mb() if case.gpu else None
    on_device = free_mb is None or margin * expected_mb(seen(1, group), batch) <= free_mb
    return on_device and margin * host_mb * 1e6 <= available_bytes()


def expected_mb(seen: list[tuple[int, float, float]], batch: int) -> float:
    """`seen` has each running case's batch, its memory once loaded, and its peak.

    Only the part that grows with the batch is scaled. Two batch sizes show which part that is.
    With one, it is taken to be all that was added after loading.
    """
    if not seen:
        return 0.0
    largest, loaded_mb, peak_mb = max(seen)
    per_sample_mb = (peak_mb - loaded_mb) / largest
    if smaller := [each for each in seen if each[0] < largest]:
        other, _, other_mb = max(smaller)
        per_sample_mb = (peak_mb - other_mb) / (largest - other)
    highest_mb = max(peak for _, _, peak in seen)
    return highest_mb + max(per_sample_mb, 0) * max(batch - largest, 0)


def take_turns(
    group: list[CaseWorkers], schedule: Schedule, context: Context, origin_s: float, due_s: float
) -> Iterator[None]:
    """Give each case one turn a round, and yield after each, until the schedule says stop."""
    started = context.clock()
    rounds = MAX_ROUNDS
    if schedule.runs:
        rounds = min(max(schedule.runs // schedule.least_calls, 1), FIXED_ROUNDS)
    active = list(group)
    for number in range(rounds if group else 0):
        first = number % len(active)
        for case in active[first:] + active[:first]:
            spent = (context.clock() - started) / max(due_s - started, 1e-3)
            done = number / rounds if schedule.runs else min(spent, 1.0)
            context.progress(f"Measuring, round {number + 1}", done)
            calls = case.calls_per_turn()
            if schedule.runs:
                calls = schedule.runs // rounds + (number < schedule.runs % rounds)
            with _costs_one_case(case):
                _turn(case, number, schedule.restart, calls, lambda: context.clock() - origin_s)
        context.save()
        active = [
            case
            for case in active
            if case.measurement.status is Status.OK and not case.measurement.overload
        ]
        running = [case.measurement for case in active if case.plan.needs_latency]
        if not running and active and not any(case.plan.needs_latency for case in group):
            # The ceilings are alone in their group, so nothing else will end it.
            if number + 1 < MIN_ROUNDS:
                continue
            return
        if not running:
            return
        yield
        # The next round is not started unless it will end in time.
        next_end = context.clock() + (context.clock() - started) / (number + 1)
        late = next_end > due_s + _grace_s(schedule, number + 1)
        if not schedule.runs and number and (late or _is_settled(active, schedule, number + 1)):
            return


def _turn(
    case: CaseWorkers, number: int, restart: int, calls: int, clock: Callable[[], float]
) -> None:
    # Neither worker of a case should always be the one that goes first.
    if number % 2:
        case.kernel_turn(number, restart, calls)
    case.time_turn(number, restart, round(clock(), 3), calls)
    if not number % 2:
        case.kernel_turn(number, restart, calls)


def _grace_s(schedule: Schedule, rounds: int) -> float:
    short = rounds < schedule.min_rounds and not schedule.strict
    return schedule.budget_s * (OVERRUN - 1) if short else 0.0


def _is_settled(active: list[CaseWorkers], schedule: Schedule, rounds: int) -> bool:
    cases = [case for case in active if case.plan.needs_latency]
    clean = min(
        min(case.clean_kernel_turns, sum(bool(turn.clean_ms) for turn in case.measurement.turns))
        for case in cases
    )
    if not schedule.settled or rounds < schedule.min_rounds or clean < SETTLED_ROUNDS:
        return False
    enough = not schedule.strict and clean >= ENOUGH_ROUNDS
    return enough or schedule.settled([case.measurement for case in cases])
