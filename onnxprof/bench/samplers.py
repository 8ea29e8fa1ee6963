"""Generators that time two alternatives, A and B, and yield B's time over A's for `compare`."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace

from onnxprof.bench.comparison import Ratio, Sampler, Stop
from onnxprof.bench.scheduler import OVERRUN, Schedule, is_running, measure, measured_rounds
from onnxprof.bench.statistics import Estimate, all_calls, ratio, undisturbed
from onnxprof.results.measurement import Measurement
from onnxprof.runtime.context import Context
from onnxprof.runtime.devices.machine import available_bytes
from onnxprof.runtime.plan import Plan
from onnxprof.runtime.workers.case_workers import CaseWorkers

# One process can run the same model a percent or two faster than another, for as long as it lives.
# Only starting both sides again reveals that. These are the fewest restarts that give an interval,
# the number wanted where no budget was given, and the most.
MIN_RESTARTS, WANTED_RESTARTS, MAX_RESTARTS = 2, 4, 24
# A ratio is known well enough once its interval is this narrow, over this many restarts.
PRECISE = Stop(6, width=0.01)
# Without a budget, a difference that is clearly this large needs no further restarts.
CLEAR = Stop(PRECISE.rounds, below=1 / 1.05, above=1.05)
# Unless a caller plans fewer, the rounds are divided so that this many restarts fit the budget.
PLANNED_RESTARTS = 16
ROUNDS_PER_RESTART = 3
# A worker only stays loaded if this many times its memory is still free.
ROOM = 4

Pair = tuple[CaseWorkers, CaseWorkers]
Estimator = Callable[[Measurement, Measurement], Estimate | None]


def _running(pairs: Sequence[Pair]) -> list[Pair]:
    return [pair for pair in pairs if all(map(is_running, pair))]


def _widest(pairs: Sequence[Pair], estimator: Estimator) -> Estimate | None:
    estimates = (estimator(a.measurement, b.measurement) for a, b in pairs)
    return max(estimates, key=lambda estimate: estimate.width if estimate else math.inf)


def in_workers(
    pairs: Sequence[Pair], schedule: Schedule, context: Context, estimator: Estimator = ratio
) -> Sampler:
    """Time (A, B) pairs of worker processes in alternation, and yield B/A after each round.

    With several pairs, the ratio with the widest confidence interval is yielded.
    """
    cases = list(dict.fromkeys(side for pair in pairs for side in pair))
    with closing(measured_rounds(cases, schedule, context)) as rounds:
        for _ in rounds:
            if schedule.runs:
                # Every case makes all the calls that were asked for, even if another has failed.
                continue
            if not (running := _running(pairs)):
                return
            sides = [side.measurement for pair in running for side in pair]
            count = min(len(side.turns) for side in sides)
            clean = min(len(undisturbed(side).turns) for side in sides)
            yield Ratio(_widest(running, estimator), count, count - clean)


def in_restarted_workers(
    pairs: Sequence[Pair],
    schedule: Schedule,
    context: Context,
    least_calls: int = 0,
    planned: int = PLANNED_RESTARTS,
) -> Sampler:
    """Time (A, B) pairs of worker processes, restarting them every few rounds.

    The ratio B/A is yielded once per restart. Restarts average out speed differences between
    processes.
    """
    started = context.clock()
    restarts = min(schedule.runs, PRECISE.rounds) if schedule.runs else MAX_RESTARTS
    least_restarts = MIN_RESTARTS if schedule.strict else WANTED_RESTARTS
    for restart in range(restarts):
        if not (running := _running(pairs)):
            return
        # Neither side should always be the one that is loaded first.
        order = [side for pair in running for side in pair[:: -1 if restart % 2 else 1]]

        def progress(text: str, _: float | None, restart: int = restart) -> None:
            spent = (context.clock() - started) / schedule.budget_s
            done = restart / restarts if schedule.runs else min(spent, 1)
            context.progress(f"New processes, set {restart + 1}: {text}", done)

        part = replace(
            schedule,
            budget_s=schedule.budget_s / planned,
            runs=schedule.runs and schedule.runs // restarts + (restart < schedule.runs % restarts),
            min_rounds=ROUNDS_PER_RESTART,
            together=2,
            restart=restart,
            origin_s=started,
        )
        part_started = context.clock()
        measure(order, part, replace(context, progress=progress))
        calls = min(len(all_calls(side.measurement)) for side in order)
        if not schedule.runs and calls >= least_calls:
            yield Ratio(_widest(running, ratio), restart + 1)
            # The workers are not restarted unless their rounds will end in time.
            next_end_s = 2 * context.clock() - part_started - started
            wanted = MIN_RESTARTS if next_end_s > OVERRUN * schedule.budget_s else least_restarts
            if next_end_s > schedule.budget_s and restart + 1 >= wanted:
                return


def from_times(
    times: Iterable[tuple[float, float]],
    estimator: Callable[[Sequence[float], Sequence[float]], Estimate | None],
    a_times: list[float],
    b_times: list[float],
) -> Sampler:
    """Append each (A, B) pair of times to `a_times` and `b_times`, and yield B/A so far."""
    for a_time, b_time in times:
        a_times.append(a_time)
        b_times.append(b_time)
        yield Ratio(estimator(a_times, b_times), len(a_times))


class HeldWorker:
    """Keeps the worker of side A, the best candidate so far, loaded between A/B comparisons."""

    def __init__(self) -> None:
        self._held: CaseWorkers | None = None

    def load(self, plan: Plan, warmup: int | None) -> CaseWorkers:
        """Start a worker for the plan, and keep it loaded as side A of the next A/B comparison."""
        self.close()
        self._held = held = CaseWorkers(plan, False, warmup)
        try:
            held.start(0)
        except BaseException:
            self.close()
            raise
        return held

    @contextmanager
    def holding(self, plan: Plan, warmup: int | None) -> Iterator[CaseWorkers]:
        """Yield the plan's workers for one A/B comparison, reusing them if they are loaded.

        Afterwards they stay loaded for the next comparison, if there is enough memory.
        """
        held = self._held
        if not held or (held.plan.case, held.plan.feed()) != (plan.case, plan.feed()):
            self.close()
            held = self._held = CaseWorkers(plan, False, warmup)
        held.stays_loaded = not held.exclusive
        try:
            yield held
        except BaseException:
            self.close()
            raise
        peak_bytes = (held.measurement.peak_rss_mb or 0) * 1e6
        # Workers that had to be closed would start again with their old times.
        is_reusable = held.is_loaded and held.measurement.may_run
        if not is_reusable or ROOM * peak_bytes > available_bytes():
            self.close()

    def close(self) -> None:
        if self._held:
            self._held.close()
        self._held = None
