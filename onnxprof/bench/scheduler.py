"""Benchmarks cases interleaved, in rounds of one short turn each, so that drift cancels out."""

import itertools
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

from onnxprof.bench.statistics import settled
from onnxprof.bench.stopping import is_conclusive
from onnxprof.results.measurement import Measurement, Status
from onnxprof.results.settings import Settings
from onnxprof.runtime.context import Context
from onnxprof.runtime.devices.machine import available_bytes
from onnxprof.runtime.workers.case_workers import CaseWorkers
from onnxprof.runtime.workers.process import WorkerError

# The fewest rounds that give a distribution-free 95% interval for a median.
MIN_ROUNDS = 6
# Stopping on a tight interval any earlier would mostly be stopping by chance.
SETTLED_ROUNDS = 10
MAX_ROUNDS = 200
# `--runs` are spread over this many rounds.
FIXED_ROUNDS = 20
CALLS_PER_WORKER = 30
# Where no budget was given, slow models may overrun the default by this factor to reach MIN_ROUNDS.
OVERRUN = 4
# After this many undisturbed rounds, what is left of an interval is the machine's drift. A budget
# that the user gave can buy more.
ENOUGH_ROUNDS = 36
# The workers of this many cases are started side by side.
SPAWNED_TOGETHER = 6
# The most cases that are interleaved at once, which bounds the processes and open files.
MAX_GROUP = 32
# Another case starts only with this many times its expected memory free.
HEADROOM = 1.5
INTERRUPTED_WAIT_S = 10.0


@dataclass(frozen=True)
class Schedule:
    """When a benchmark ends: after `runs` calls per case, or once precise enough or out of time."""

    budget_s: float
    runs: int | None = None
    warmup: int | None = None
    # Whether kernels are timed too, or only whole calls.
    traced: bool = True
    # Whether the user gave the budget. It is then kept, even at the price of fewer rounds.
    strict: bool = False
    min_rounds: int = MIN_ROUNDS
    settled: Callable[[list[Measurement]], bool] | None = None
    # With 2, each pair of neighboring cases is kept in one group.
    together: int = 1
    restart: int = 0
    first_group: int = 0
    # Turns are dated from this reading of the clock. None dates them from now.
    origin_s: float | None = None
    # With `runs`, a turn has at least this many calls.
    least_calls: int = 1
    # Whether a case has its first turn as soon as it is loaded, so that a figure can be shown.
    eager: bool = False
    # Whether to stop once the answer is conclusive, which is sooner than `settled` would.
    brief: bool = False


def schedule_for(settings: Settings, default_s: float, **fields: Any) -> Schedule:
    budget_s, strict = settings.budget or default_s, settings.budget is not None
    # Concurrent calls only overlap within a turn, so each --workers thread needs several in it.
    workers = max(settings.workers, default=1)
    fields["least_calls"] = CALLS_PER_WORKER * workers if workers > 1 else 1
    return Schedule(budget_s, settings.runs, settings.warmup, strict=strict, **fields)


def profile_schedule(settings: Settings, default_s: float, first_group: int) -> Schedule:
    """Return the schedule of a profile: a first figure at once, and an early end by default."""
    # The tail latency of a load test needs all the calls that it can get.
    brief = not (settings.budget or settings.runs or settings.rate or settings.workers)
    fields = {"settled": settled, "first_group": first_group, "eager": True, "brief": brief}
    return schedule_for(settings, default_s, **fields)


def measure(cases: Sequence[CaseWorkers], schedule: Schedule, context: Context) -> None:
    """Measure the cases, interleaved, until the schedule says stop."""
    for _ in measured_rounds(cases, schedule, context):
        pass


def measured_rounds(
    cases: Sequence[CaseWorkers], schedule: Schedule, context: Context
) -> Generator[None, None, None]:
    """Measure the cases in groups that fit into memory, and yield after each round.

    If the caller stops early or is interrupted, the workers' traces are still read, and the workers
    are closed.
    """
    waiting = deque(cases)
    if schedule.origin_s is None:
        schedule = replace(schedule, origin_s=context.clock())
    numbers = itertools.count(schedule.first_group)
    while waiting:
        group: list[CaseWorkers] = []
        loading = context.clock()
        try:
            _start_group(waiting, group, next(numbers), schedule, context, len(cases))
            # The budget covers loading, warming up and calibrating too.
            share = (len(group) or 1) / len(cases)
            due_s = loading + schedule.budget_s * share
            yield from _run_rounds(group, schedule, context, due_s)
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
            for case in waiting:
                # It was spawned ahead of its start.
                if not case.is_loaded:
                    case.close()


def is_running(case: CaseWorkers) -> bool:
    return case.measurement.may_run and not case.measurement.overload


def _collect(group: list[CaseWorkers], wait_s: float | None) -> None:
    for case in group:
        if case.measurement.status is Status.OK:
            with _failing(case):
                case.collect(wait_s)


def _start_group(
    waiting: deque[CaseWorkers],
    group: list[CaseWorkers],
    number: int,
    schedule: Schedule,
    context: Context,
    total: int,
) -> None:
    """Move cases from `waiting` to `group` and start their workers, until the group is full.

    Each load that is timed runs alone.
    """
    while waiting:
        position = total - len(waiting)
        may_split = bool(group) and position % schedule.together == 0
        coming = list(waiting)[: schedule.together if may_split else 1]
        taken = any(case.exclusive for case in coming) and any(case.exclusive for case in group)
        if taken or (may_split and (len(group) >= MAX_GROUP or not _fits(waiting[0], group))):
            break
        context.progress("Loading the model", position / total)
        if len(group) % SPAWNED_TOGETHER == 0:
            _spawn(list(waiting)[:SPAWNED_TOGETHER])
        group.append(case := waiting[0])
        try:
            case.start(number)
        except WorkerError as error:
            group.pop().close()
            if error.out_of_memory and may_split:
                break
            case.fail(error)
        waiting.popleft()
        if schedule.eager and is_running(case):
            with _failing(case):
                _time_turn(case, 0, schedule, context)
                context.save()
                if len(group) == 1 and is_running(case):
                    case.start_kernels_beside(waiting)
    for position, case in enumerate(filter(is_running, group)):
        context.progress("Preparing to time each layer", position / len(group))
        with _failing(case):
            case.start_kernels()


def _spawn(cases: list[CaseWorkers]) -> None:
    for case in cases:
        case.spawn()
    for case in cases:
        # A worker that has died says so again when its case starts.
        with suppress(WorkerError):
            case.wait_until_spawned()


@contextmanager
def _failing(case: CaseWorkers) -> Iterator[None]:
    """Let a `WorkerError` in the block cost only this case."""
    try:
        yield
    except WorkerError as error:
        case.fail(error)


def _fits(case: CaseWorkers, group: list[CaseWorkers]) -> bool:
    """Tell whether a case is likely to fit into memory beside the running ones."""
    batch, margin = case.plan.case.batch or 1, HEADROOM * (2 if case.traced else 1)
    on_host, on_device = [], []
    for other in group:
        size, (host_mb, device_mb) = other.plan.case.batch or 1, other.loaded_mb
        if peak_mb := other.measurement.peak_rss_mb:
            on_host.append((size, host_mb or 0, peak_mb))
        if peak_mb := other.measurement.peak_device_mb:
            on_device.append((size, device_mb or 0, peak_mb))
    # The workers that time the group's kernels have yet to load their models.
    traced = [other.measurement for other in group if other.traced]
    free_mb = case.gpu.free_mb() if case.gpu else None
    device_mb = margin * expected_mb(on_device, batch) + sum(m.peak_device_mb or 0 for m in traced)
    if free_mb is not None and device_mb > free_mb:
        return False
    needed = max(expected_mb(on_host, batch) * 1e6, case.plan.least_bytes)
    return margin * needed + 1e6 * sum(m.peak_rss_mb or 0 for m in traced) <= available_bytes()


def expected_mb(seen: list[tuple[int, float, float]], batch: int) -> float:
    """Estimate a model's peak memory at a batch size, from the cases that are already running.

    `seen` has each running case's batch size, memory after loading, and peak memory. Only the
    memory that grows with the batch is scaled. If just one batch size was seen, all memory
    allocated after loading is assumed to grow.
    """
    if not seen:
        return 0.0
    largest, loaded_mb, peak_mb = max(seen)
    per_sample_mb = (peak_mb - loaded_mb) / largest
    if smaller := [case for case in seen if case[0] < largest]:
        other, _, other_mb = max(smaller)
        per_sample_mb = (peak_mb - other_mb) / (largest - other)
    highest_mb = max(peak for _, _, peak in seen)
    return highest_mb + max(per_sample_mb, 0) * max(batch - largest, 0)


def _round_count(schedule: Schedule) -> int:
    if not schedule.runs:
        return MAX_ROUNDS
    return min(max(schedule.runs // schedule.least_calls, 1), FIXED_ROUNDS)


def _calls(case: CaseWorkers, number: int, schedule: Schedule) -> int:
    """Return how many timed calls a case makes in the round with this number."""
    if not schedule.runs:
        return case.calls_per_turn()
    rounds = _round_count(schedule)
    return schedule.runs // rounds + (number < schedule.runs % rounds)


def _time_turn(case: CaseWorkers, number: int, schedule: Schedule, context: Context) -> None:
    start_s = round(context.clock() - (schedule.origin_s or 0), 3)
    case.time_turn(number, schedule.restart, start_s, _calls(case, number, schedule))


def _run_rounds(
    group: list[CaseWorkers], schedule: Schedule, context: Context, due_s: float
) -> Iterator[None]:
    """Time each case briefly in turn, and yield after each such round, until the schedule ends."""
    started, rounds = context.clock(), _round_count(schedule)
    active = list(filter(is_running, group))
    for number in range(rounds if active else 0):
        first = number % len(active)
        for case in active[first:] + active[:first]:
            spent = (context.clock() - started) / max(due_s - started, 1e-3)
            done = number / rounds if schedule.runs else min(spent, 1.0)
            context.progress(f"Measuring, repeat {number + 1}", done)
            kernel_turn = number, schedule.restart, _calls(case, number, schedule), schedule.brief
            with _failing(case):
                # Neither worker of a case should always be the one that goes first.
                if number % 2:
                    case.kernel_turn(*kernel_turn)
                if number or not schedule.eager:
                    _time_turn(case, number, schedule, context)
                if not number % 2:
                    case.kernel_turn(*kernel_turn)
        context.save()
        active = list(filter(is_running, active))
        if not (timed := [case for case in active if case.plan.needs_latency]):
            # The peaks and the tuner's profiles have no latency to settle.
            only_kernels = active and not any(case.plan.needs_latency for case in group)
            if only_kernels and number + 1 < MIN_ROUNDS:
                continue
            return
        yield
        # The next round is not started unless it will end in time.
        spent_s = context.clock() - started
        may_overrun = number + 1 < schedule.min_rounds and not schedule.strict
        overrun_s = schedule.budget_s * (OVERRUN - 1) if may_overrun else 0
        late = context.clock() + spent_s / (number + 1) > due_s + overrun_s
        if not schedule.runs and number and (late or _is_settled(timed, schedule, spent_s)):
            return


def _is_settled(cases: list[CaseWorkers], schedule: Schedule, spent_s: float) -> bool:
    measurements = [case.measurement for case in cases]
    if schedule.brief:
        waiting = any(case.needs_kernel_calls for case in cases)
        return not waiting and is_conclusive(measurements, spent_s)
    rounds = min(len(measurement.turns) for measurement in measurements)
    clean = min(
        min(case.clean_kernel_turns, sum(bool(turn.clean_ms) for turn in case.measurement.turns))
        for case in cases
    )
    if not schedule.settled or rounds < schedule.min_rounds or clean < SETTLED_ROUNDS:
        return False
    enough = not schedule.strict and clean >= ENOUGH_ROUNDS
    return enough or schedule.settled(measurements)
