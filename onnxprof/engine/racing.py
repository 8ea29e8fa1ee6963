"""Races one case against others in turn, while that one's worker stays loaded."""

from collections.abc import Sequence

from onnxprof.measure.context import Context
from onnxprof.measure.devices.machine import available_bytes
from onnxprof.measure.plan import Plan
from onnxprof.measure.turns import Schedule, measure
from onnxprof.measure.workers.case_workers import CaseWorkers
from onnxprof.measure.workers.process import WorkerError
from onnxprof.results.recording import Measurement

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
