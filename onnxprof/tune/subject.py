"""A model as the subject of a search."""

import contextlib
from dataclasses import replace

from onnxprof.bench.output_check import Judged
from onnxprof.bench.samplers import LEAST_RESTARTS, Racer, measure_pairs
from onnxprof.bench.scheduler import MIN_ROUNDS, Schedule, schedule_for
from onnxprof.bench.statistics import P95_CALLS, settled
from onnxprof.inputs.samples import LEAST_TIMED
from onnxprof.passes.base import Safety
from onnxprof.passes.registry import RULES
from onnxprof.profiler.profile import measure_cases
from onnxprof.results.recording import Measurement, Recording
from onnxprof.results.tune import Candidate, Search
from onnxprof.runtime.deadline import OutOfTime
from onnxprof.runtime.plan import Plan
from onnxprof.tune.baseline_profile import CALLS
from onnxprof.tune.candidate import Proposal, TrialLog, bearing, in_slot
from onnxprof.tune.candidate_builder import CandidateBuilder
from onnxprof.tune.costs import PROBE_CALLS
from onnxprof.tune.output_quality import OutputInspector
from onnxprof.tune.validation import ValidationReport, Validator
from onnxprof.tune.verdicts import (
    ENOUGH_ROUNDS,
    LEAST_ROUNDS,
    VERDICT_ROUNDS,
    Quality,
    is_decided,
    why_too_inexact,
    why_unfit,
)

# The most of the budget that the rounds of one race take, if that leaves enough of them.
RACE_SHARE = 0.04
# The share of the budget for confirming, and the most that is held back to restart the workers.
CONFIRM_SHARE, MOST_CONFIRM_SHARE = 0.12, 0.2
# A confirmation aims for this many restarts, and gains little from the time of more than the next.
PLANNED_RESTARTS, MOST_RESTARTS = 5, 10
# With many samples, one pass through those that are timed takes this share of a confirmation.
PASS_SHARE = 0.02
# Where a race must cover the quick samples and the slow ones, a pass takes about this long.
PASS_S = 0.15
USUAL_PROBES = 2
# The test set is at most about one part in this many of the samples.
TEST_PART = 5


class ModelSubject:
    def __init__(
        self,
        builder: CandidateBuilder,
        racer: Racer,
        recording: Recording,
        search: Search,
        history: TrialLog,
    ) -> None:
        self.builder, self._racer, self._costs = builder, racer, builder.costs
        self._recording, self._search, self._history = recording, search, history
        self._context = builder.planner.host.context
        self.inspector, self.gatekeeper = OutputInspector(builder), Validator(builder)
        self.findings: dict[Candidate, ValidationReport] = {}
        # How many calls there are to calibrate on, to choose with and to validate on, at most.
        baseline = builder.baseline.measurement
        self._calls = max((baseline.given_samples or 0) // (baseline.case.batch or 1), 1)

    def close(self) -> None:
        """Free its workers, which start again if they are needed."""
        self._racer.close()
        self.builder.planner.close()

    def plan(self, candidate: Candidate, pass_s: float | None = None) -> Plan:
        return self.inspector.with_error(self.builder.plan(candidate, pass_s), candidate)

    def keep(self, measurements: list[Measurement]) -> None:
        """The recording has the newest measurement of each case."""
        by_case = {each.case: each for each in (*self._recording.measurements, *measurements)}
        self._recording.measurements = list(by_case.values())

    def latest(self, candidate: Candidate) -> Measurement:
        planned = self.builder.plan(candidate).measurement
        return next((m for m in self._recording.measurements if m.case == planned.case), planned)

    def schedule(self, seconds: float) -> Schedule:
        settings, group = self._recording.settings, self._recording.next_group()
        schedule = schedule_for(settings, seconds, first_group=group, traced=False)
        warmup = self._costs.warmup if settings.warmup is None else settings.warmup
        return replace(schedule, budget_s=seconds, strict=True, warmup=warmup)

    def _scale(self, candidate: Candidate) -> float:
        """Its time for a call over the baseline's, if it is as fast as the best so far."""
        batches = (self.builder.case(each).batch or 1 for each in (candidate, ()))
        return next(batches) / next(batches) / self._history.speed_up

    def cost_s(self, proposal: Proposal) -> float:
        costs, candidate = self._costs, proposal.candidate
        scale = self._scale(candidate)
        calibrating = min(costs.calibration_calls, max(self._calls // 2, PROBE_CALLS))
        seconds = costs.start_s(scale) + 2 * self._race_rounds(scale) * costs.turn_s(scale)
        for change in self.builder.unbuilt(candidate):
            seconds += costs.fix_s(RULES[change.rule], calibrating)
            # An exact fix is also run beside the original at other sizes.
            seconds += 2 * costs.open_s * (RULES[change.rule].safety is Safety.EXACT)
            if (
                change.is_mixed
                and not change.excluded
                and not self.builder.has_errors(RULES[change.rule])
            ):
                seconds += 2 * costs.open_s + (CALLS + 2) * costs.pass_s
                if change.error_share < 1:
                    seconds += costs.fix_s(RULES[change.rule], calibrating) + costs.ranking_s
        only_timed = proposal.only_timed or proposal.needs_consent
        if not self.inspector.is_checked(candidate, "validate") and not only_timed:
            validating = self.inspector.calls(candidate, "validate")
            calls = min(costs.choosing_calls + validating, self._calls)
            calls += USUAL_PROBES * min(costs.probing_calls, self._calls)
            # The original's outputs are only needed once.
            first = not self.findings
            seconds += (2 + first) * costs.open_s + calls * costs.check_s * (scale + first)
        return seconds

    def _race_rounds(self, scale: float) -> float:
        affordable = RACE_SHARE * self._costs.budget_s / (2 * self._costs.turn_s(scale))
        return min(max(affordable, LEAST_ROUNDS), VERDICT_ROUNDS)

    def restart_s(self) -> float:
        """For both sides of a confirmation to start, and to have the fewest rounds."""
        scales = (1, self._scale(self._history.best))
        return sum(self._costs.start_s(x) + LEAST_ROUNDS * self._costs.turn_s(x) for x in scales)

    def cost_to_test_s(self) -> float:
        """For the original and the winner to run the test set."""
        costs = self._costs
        calls = min(costs.reporting_calls, self._calls // TEST_PART + 1)
        return 2 * (costs.open_s + calls * costs.check_s) * self._search.allows_loss

    def test(self, winner: Candidate) -> Judged | None:
        """Judge the winner on the test set. None if its outputs are exact, or the set is empty.

        The validation set did not choose a candidate that the user took, so that reports on it.
        """
        search = self._search
        if not search.allows_loss or search.taken or not self.inspector.needs_check(winner):
            return None
        with contextlib.closing(self.builder.planner):
            judged = self.inspector.judged(winner, "test")
        return judged if judged.score or judged.call_errors else None

    def cost_to_confirm_s(self) -> float:
        budget_s, restart_s = self._costs.budget_s, self.restart_s()
        wanted_s = min(CONFIRM_SHARE * budget_s, MOST_RESTARTS * restart_s)
        return max(
            wanted_s, min(LEAST_RESTARTS * restart_s, MOST_CONFIRM_SHARE * budget_s), restart_s
        )

    def check(self, proposal: Proposal) -> Quality:
        change = proposal.change
        self._context.progress(f"Trying {change.name}", None)
        candidate = self.builder.resolved(proposal.candidate)
        self.builder.plan(candidate)
        if proposal.unsafe or proposal.needs_consent:
            return Quality(candidate)
        with contextlib.closing(self.builder.planner):
            quality = self.inspector.quality(candidate, "choose", in_slot(candidate, change.slot))
        if (reason := why_too_inexact(quality, self._search)) and self._is_new(candidate):
            self.keep([self.plan(candidate).measurement.skipped(f"not timed: {reason}")])
        return quality

    def _is_new(self, candidate: Candidate) -> bool:
        """Two mixtures of one precision share a case, and one that was timed keeps it."""
        case = self.builder.plan(candidate).case
        return not any(each.case == case and each.turns for each in self._recording.measurements)

    def race(
        self, best: Candidate, candidate: Candidate, effort: int, fresh: bool
    ) -> tuple[Measurement, Measurement]:
        if fresh:
            self._racer.close()
        costs, scale = self._costs, self._scale(candidate)
        round_s, pass_s = costs.turn_s(scale) + costs.turn_s(self._scale(best)), None
        # No one call can stand for the others in how much of it is padding.
        if any(RULES[each.rule].cuts_padding for each in {*best} ^ {*candidate} if each.rule):
            round_s, pass_s = round_s * LEAST_TIMED, PASS_S
        # Rounds that other programs disturb do not count, so there is time for more.
        rounds_s = effort * min(RACE_SHARE * costs.budget_s, 3 * ENOUGH_ROUNDS * round_s)
        seconds = 2 * costs.start_s(scale) + max(rounds_s, (LEAST_ROUNDS + 1) * round_s)

        def retire(running: list[Measurement]) -> list[Measurement]:
            done = len(running) < 2 or is_decided(running[0], running[1], self._search, effort)
            return running if done and not self._recording.settings.runs else []

        schedule = replace(self.schedule(seconds), retire=retire)
        before, after = self._racer.race(
            [self.plan(x, pass_s) for x in (best, candidate)], schedule
        )
        self.keep([before, after] if before.turns else [after])
        return before, after

    def _refusal(self, quality: Quality) -> str:
        """The user may take a candidate whatever it loses."""
        return (why_unfit if self._search.taken else why_too_inexact)(quality, self._search)

    def gate(self, candidate: Candidate) -> Quality:
        with contextlib.closing(self.builder.planner):
            quality = self.inspector.quality(candidate, "validate")
            if not self._refusal(quality):
                if (key := bearing(candidate)) not in self.findings:
                    plan, probing = self.plan(candidate), self.inspector.needs_check(candidate)
                    self.findings[key] = self.gatekeeper.examine(candidate, plan, probing)
                findings = self.findings[key]
                quality = replace(quality, probes=tuple(findings.probes), fault=findings.fault)
        timed = self.builder.plan(candidate).knowing(self.latest(candidate))
        measurement = self.inspector.with_error(timed, candidate).measurement
        reason = self._refusal(quality)
        self.keep([measurement.skipped(reason) if reason and candidate else measurement])
        return quality

    def confirm(self, best: Candidate, seconds: float) -> tuple[Measurement, Measurement] | None:
        self._racer.close()
        self._context.progress("Confirming", None)
        seconds = min(seconds, 1.5 * self.cost_to_confirm_s())
        measured: list[Measurement] = []

        def keep(newer: list[Measurement]) -> None:
            measured[:] = newer

        with contextlib.suppress(OutOfTime):
            pass_s = None if self._search.goal == "throughput" else PASS_SHARE * seconds
            plans = {p.case: p for p in (self.plan(each, pass_s) for each in ((), best))}
            schedule = self.schedule(seconds)
            if len(plans) == 1:
                schedule = replace(schedule, settled=settled, min_rounds=P95_CALLS)
                measure_cases(list(plans.values()), schedule, self._context, keep)
            else:
                calls = P95_CALLS if self._search.max_p95_ms else MIN_ROUNDS
                measure_pairs(
                    list(plans.values()), schedule, self._context, keep, calls, PLANNED_RESTARTS
                )
        if not measured or any(each.may_run and len(each.turns) < 2 for each in measured):
            return None
        self.keep(measured)
        return measured[0], measured[-1]
