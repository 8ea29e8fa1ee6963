"""The waves of a search. In each, some cases are measured afresh, in turns."""

from dataclasses import replace
from typing import Any

from onnxprof.analysis.limits import clear_losers, excess, is_untold, ranked
from onnxprof.analysis.statistics import ratio, verdict
from onnxprof.commands.steps.cases import measure_cases
from onnxprof.measure.context import Context
from onnxprof.measure.plan import Plan
from onnxprof.measure.turns import Schedule, schedule_for
from onnxprof.results.case import Case
from onnxprof.results.recording import Measurement, Recording, Search, Status

# A language model takes longer to convert, to check and to call.
DEFAULT_BUDGET_S, GENERATING_BUDGET_S = 120.0, 420.0
# The share of the budget that is held back for confirming the winner.
CONFIRM_SHARE = 0.2
# A case is not given up on before it has had this many rounds.
LOSER_ROUNDS = 3
# Cases that cannot be told apart after this many rounds are too close to matter.
ENOUGH_ROUNDS = 18


def _is_decided(running: list[Measurement]) -> bool:
    verdicts = (verdict(ratio(running[0], each)) for each in running[1:])
    return len(running[0].turns) >= ENOUGH_ROUNDS or "inconclusive" not in verdicts


class Waves:
    def __init__(self, recording: Recording, search: Search, context: Context) -> None:
        self.recording, self.search, self.context = recording, search, context
        usual_s = GENERATING_BUDGET_S if recording.settings.generate else DEFAULT_BUDGET_S
        # The other half of a given budget goes on finding the rate.
        share = 0.5 if search.goal == "capacity" else 1
        self.budget_s = (recording.settings.budget or 0) * share or usual_s
        self.started, self.last_s = context.clock(), 0.0
        # Every case so far: its plan, and its newest measurement.
        self.plans: dict[Case, Plan] = {}
        self.found: dict[Case, Measurement] = {}

    def keep(self, measurements: list[Measurement]) -> None:
        self.found |= {measurement.case: measurement for measurement in measurements}
        self.recording.measurements = list(self.found.values())

    def schedule(self, share: float, **fields: Any) -> Schedule:
        settings, group = self.recording.settings, self.recording.next_group()
        whole = schedule_for(settings, self.budget_s, first_group=group, **fields)
        return replace(whole, budget_s=self.budget_s * share)

    def run(self, plans: list[Plan], share: float, to_the_end: bool = False) -> list[Case]:
        """The cases that ran come back, the best first. Losers drop out unless `to_the_end`."""
        # Load slows many threads more than few, so a setting that it hides may be the best one.
        # That ends the search, unless the setting is only a new variation of a leader.
        vital = set(self.plans) or {plan.case for plan in plans}
        self.plans |= {plan.case: plan for plan in plans}
        schedule = self.schedule(share, traced=False, settled=_is_decided)
        if not to_the_end:
            schedule = replace(schedule, retire=self._losers, min_rounds=LOSER_ROUNDS)
        started = self.context.clock()
        found = measure_cases(plans, schedule, self.context, self.keep)
        self.last_s = self.context.clock() - started
        self.search.too_busy |= any(is_untold(m) and m.case in vital for m in found)
        return [m.case for m in ranked([m for m in found if m.status is Status.OK], self.search)]

    def _losers(self, running: list[Measurement]) -> list[Measurement]:
        if not running or len(running[0].turns) < LOSER_ROUNDS:
            return []
        losers = clear_losers(running, self.search)
        # With one case left there is nothing to decide.
        return running if len(running) - len(losers) == 1 else losers

    def meets(self, case: Case) -> bool:
        return excess(self.found[case], self.search) <= 1

    def before(self, share: float, more_s: float = 0.0) -> bool:
        """Whether less than this share of the budget will be spent in `more_s` seconds."""
        spent_s = self.context.clock() + more_s - self.started
        return bool(self.recording.settings.runs) or spent_s < self.budget_s * share

    def has_time(self) -> bool:
        """For another wave as long as the last one, before the confirmation."""
        return self.before(1 - CONFIRM_SHARE, self.last_s)
