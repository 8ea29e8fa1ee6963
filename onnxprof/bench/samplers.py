"""Times pairs of cases in turns, and restarts their workers every few rounds.

One process can run the same model a percent or two faster than another, and stay so for as long
as it lives. Only starting both again reveals that, so a ratio's interval is taken over restarts.
"""

from collections.abc import Sequence
from dataclasses import replace

from onnxprof.bench.scheduler import Schedule, measure
from onnxprof.bench.statistics import SETTLED_RATIO, all_calls, ratio
from onnxprof.profiler.profile import Keep, keeping
from onnxprof.results.recording import Measurement
from onnxprof.runtime.context import Context
from onnxprof.runtime.devices.machine import available_bytes
from onnxprof.runtime.plan import Plan
from onnxprof.runtime.workers.case_workers import CaseWorkers
from onnxprof.runtime.workers.process import WorkerError

# The fewest restarts that give an interval, and the number wanted where no budget was given.
LEAST_RESTARTS, MIN_RESTARTS = 2, 4
# The interval is not trusted to be tight before this many.
SETTLED_RESTARTS = 6
MAX_RESTARTS = 24
# Blocks are sized so that about this many fit the budget.
PLANNED_RESTARTS = 16
ROUNDS_PER_RESTART = 3


def measure_pairs(
    plans: Sequence[Plan],
    schedule: Schedule,
    context: Context,
    keep: Keep,
    least_calls: int = 0,
    planned: int = PLANNED_RESTARTS,
) -> list[Measurement]:
    """A measurement for each plan. The plans are A and B of the first pair, then of the next."""
    started = context.clock()
    cases = [CaseWorkers(plan, schedule.traced, schedule.warmup, restarts=True) for plan in plans]
    restarts = min(schedule.runs, SETTLED_RESTARTS) if schedule.runs else MAX_RESTARTS
    with keeping(cases, context, keep) as saving:
        for restart in range(restarts):
            pairs = [
                (a, b)
                for a, b in zip(cases[::2], cases[1::2], strict=True)
                if all(m.may_run and not m.overload for m in (a.measurement, b.measurement))
            ]
            # Neither side should always be the one that is loaded first.
            order = [case for pair in pairs for case in pair[:: -1 if restart % 2 else 1]]

            def progress(text: str, _: float | None, restart: int = restart) -> None:
                spent = (context.clock() - started) / schedule.budget_s
                done = restart / restarts if schedule.runs else min(spent, 1)
                context.progress(f"Restart {restart + 1}: {text}", done)

            block_started = context.clock()
            part = replace(_for_restart(schedule, restart, restarts, planned), origin_s=started)
            measure(order, part, replace(saving, progress=progress))
            # The workers are not restarted unless their rounds will end in time.
            late = 2 * context.clock() - block_started > started + schedule.budget_s
            enough = all(len(all_calls(case.measurement)) >= least_calls for case in order)
            measured = [(a.measurement, b.measurement) for a, b in pairs]
            if not pairs or (enough and _may_stop(measured, schedule, restart + 1, late)):
                break
    return [case.measurement for case in cases]


def _for_restart(schedule: Schedule, restart: int, restarts: int, planned: int) -> Schedule:
    return replace(
        schedule,
        budget_s=schedule.budget_s / planned,
        runs=schedule.runs and schedule.runs // restarts + (restart < schedule.runs % restarts),
        min_rounds=ROUNDS_PER_RESTART,
        together=2,
        restart=restart,
    )


def _may_stop(
    pairs: list[tuple[Measurement, Measurement]], schedule: Schedule, restarts: int, late: bool
) -> bool:
    if schedule.runs:
        return False
    if late and restarts >= (LEAST_RESTARTS if schedule.strict else MIN_RESTARTS):
        return True
    estimates = [ratio(a, b) for a, b in pairs]
    return restarts >= SETTLED_RESTARTS and all(e and e.width <= SETTLED_RATIO for e in estimates)


# A worker only stays loaded if this many times its memory is still free.
ROOM = 4


class Racer:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._holder: CaseWorkers | None = None

    def load(self, plan: Plan, warmup: int | None) -> CaseWorkers:
        """Start the first case of the races to come. Raises `WorkerError`."""
        self.close()
        self._holder = CaseWorkers(plan, traced=False, warmup=warmup)
        try:
            self._holder.start(0, alone=True)
        except WorkerError:
            self.close()
            raise
        return self._holder

    def race(self, plans: Sequence[Plan], schedule: Schedule) -> list[Measurement]:
        """A measurement for each plan. The first is the one that stays loaded."""
        held = self._holder and (self._holder.plan.case, self._holder.plan.feed())
        if not self._holder or held != (plans[0].case, plans[0].feed()):
            self.close()
            self._holder = CaseWorkers(plans[0], False, schedule.warmup)
        holder = self._holder
        holder.stays_loaded = not holder.exclusive
        cases = [holder, *(CaseWorkers(plan, False, schedule.warmup) for plan in plans[1:])]
        try:
            measure(cases, schedule, self._context)
        except BaseException:
            self.close()
            raise
        peak_bytes = (holder.measurement.peak_rss_mb or 0) * 1e6
        if not holder.measurement.may_run or ROOM * peak_bytes > available_bytes():
            self.close()
        return [case.measurement for case in cases]

    def close(self) -> None:
        if self._holder:
            self._holder.close()
        self._holder = None
