"""A model as the subject of a search."""

import contextlib
from dataclasses import replace

from onnxprof.bench.comparison import compare
from onnxprof.bench.output_check import Judged
from onnxprof.bench.samplers import (
    LEAST_RESTARTS,
    PRECISE,
    HeldWorker,
    in_restarted_workers,
    in_workers,
)
from onnxprof.bench.scheduler import MIN_ROUNDS, Schedule, measure, schedule_for
from onnxprof.bench.statistics import P95_CALLS, Estimate, settled
from onnxprof.inputs.samples import LEAST_TIMED
from onnxprof.passes.base import Effect
from onnxprof.results.measurement import Measurement
from onnxprof.results.recording import TuneRecording
from onnxprof.results.tune import Candidate, in_slot
from onnxprof.runtime.deadline import OutOfTime
from onnxprof.runtime.plan import Plan
from onnxprof.runtime.workers.case_workers import CaseWorkers
from onnxprof.tuner.baseline_profile import CALLS
from onnxprof.tuner.candidate_builder import CandidateBuilder
from onnxprof.tuner.costs import VARIATION_CALLS
from onnxprof.tuner.fixes import FIXES, with_effect
from onnxprof.tuner.limits import cost_ratio
from onnxprof.tuner.output_quality import OutputInspector
from onnxprof.tuner.policy import POLICY
from onnxprof.tuner.trial_log import Proposal, bearing
from onnxprof.tuner.validation import ValidationReport, Validator
from onnxprof.tuner.verdicts import Quality, why_too_inexact, why_unfit

# A confirmation aims for this many restarts, and gains little from the time of more than the next.
PLANNED_RESTARTS, MOST_RESTARTS = 5, 10
# With many samples, one pass through those that are timed takes this share of a confirmation.
PASS_SHARE = 0.02
# Where a race must cover the quick samples and the slow ones, a pass takes about this long.
PASS_S = 0.15
USUAL_VARIATIONS = 2
# The test set is at most about one part in this many of the samples.
TEST_PART = 5


class ModelSubject:
    def __init__(
        self, builder: CandidateBuilder, held: HeldWorker, recording: TuneRecording
    ) -> None:
        self.builder, self.log, self.recording = builder, builder.log, recording
        self._held, self._costs = held, builder.costs
        self._context = builder.planner.host.context
        self.inspector, self.validator = OutputInspector(builder), Validator(builder)
        self.findings: dict[Candidate, ValidationReport] = {}
        # How many calls there are to calibrate on, to choose with and to validate on, at most.
        baseline = builder.baseline.measurement
        self._calls = max((baseline.given_samples or 0) // (baseline.case.batch or 1), 1)

    def close(self) -> None:
        """Free its workers, which start again if they are needed."""
        self._held.close()
        self.builder.planner.close()

    def plan(self, candidate: Candidate, pass_s: float | None = None) -> Plan:
        return self.inspector.with_error(self.builder.plan(candidate, pass_s), candidate)

    def keep(self, measurements: list[Measurement]) -> None:
        """The recording has the newest measurement of each case."""
        by_case = {each.case: each for each in (*self.recording.measurements, *measurements)}
        self.recording.measurements = list(by_case.values())

    def latest(self, candidate: Candidate) -> Measurement:
        planned = self.builder.plan(candidate).measurement
        return next((m for m in self.recording.measurements if m.case == planned.case), planned)

    def schedule(self, seconds: float) -> Schedule:
        settings, group = self.recording.settings, self.recording.next_group()
        schedule = schedule_for(settings, seconds, first_group=group, traced=False)
        warmup = self._costs.warmup if settings.warmup is None else settings.warmup
        return replace(schedule, budget_s=seconds, strict=True, warmup=warmup)

    def _scale(self, candidate: Candidate) -> float:
        """Its time for a call over the baseline's, if it is as fast as the best so far."""
        batches = (self.builder.case(each).batch or 1 for each in (candidate, ()))
        return next(batches) / next(batches) / self.log.speed_up

    def cost_s(self, proposal: Proposal) -> float:
        costs, candidate = self._costs, proposal.candidate
        scale = self._scale(candidate)
        calibrating = min(costs.calibration_calls, max(self._calls // 2, VARIATION_CALLS))
        seconds = costs.start_s(scale) + 2 * self._trial_rounds(scale) * costs.turn_s(scale)
        for change in self.builder.unbuilt(candidate):
            seconds += costs.fix_s(FIXES[change.fix], calibrating)
            # An exact fix is also run beside the original at other sizes.
            seconds += 2 * costs.open_s * FIXES[change.fix].effect.is_exact
            if (
                change.is_mixed
                and not change.excluded
                and not self.builder.has_errors(FIXES[change.fix])
            ):
                seconds += 2 * costs.open_s + (CALLS + 2) * costs.pass_s
                if change.error_share < 1:
                    seconds += costs.fix_s(FIXES[change.fix], calibrating) + costs.ranking_s
        only_timed = proposal.only_timed or proposal.needs_consent
        if not self.inspector.is_checked(candidate, "validate") and not only_timed:
            validating = self.inspector.calls(candidate, "validate")
            calls = min(costs.selection_calls + validating, self._calls)
            calls += USUAL_VARIATIONS * min(costs.variation_calls, self._calls)
            # The original's outputs are only needed once.
            first = not self.findings
            seconds += (2 + first) * costs.open_s + calls * costs.check_s * (scale + first)
        return seconds

    def _trial_rounds(self, scale: float) -> float:
        affordable = POLICY.trial_share * self._costs.budget_s / (2 * self._costs.turn_s(scale))
        return min(max(affordable, POLICY.least_rounds), POLICY.verdict_rounds)

    def restart_s(self) -> float:
        """For both sides of a confirmation to start, and to have the fewest rounds."""
        scales = (1, self._scale(self.log.best))
        return sum(
            self._costs.start_s(x) + POLICY.least_rounds * self._costs.turn_s(x) for x in scales
        )

    def cost_to_test_s(self) -> float:
        """For the original and the winner to run the test set."""
        costs = self._costs
        calls = min(costs.validation_calls, self._calls // TEST_PART + 1)
        return 2 * (costs.open_s + calls * costs.check_s) * self.builder.request.allows_loss

    def test(self, winner: Candidate) -> Judged | None:
        """Judge the winner on the test set. None if its outputs are exact, or the set is empty.

        The validation set did not choose a candidate that the user took, so that reports on it.
        """
        request = self.builder.request
        if not request.allows_loss or request.taken or not self.inspector.needs_check(winner):
            return None
        with contextlib.closing(self.builder.planner):
            judged = self.inspector.judged(winner, "test")
        return judged if judged.score or judged.call_errors else None

    def cost_to_confirm_s(self) -> float:
        budget_s, restart_s = self._costs.budget_s, self.restart_s()
        wanted_s = min(POLICY.confirmation_share * budget_s, MOST_RESTARTS * restart_s)
        return max(
            wanted_s,
            min(LEAST_RESTARTS * restart_s, POLICY.most_confirmation_share * budget_s),
            restart_s,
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
        if (reason := why_too_inexact(quality, self.builder.request)) and self._is_new(candidate):
            self.keep([self.plan(candidate).measurement.skipped(f"not timed: {reason}")])
        return quality

    def _is_new(self, candidate: Candidate) -> bool:
        """Two mixtures of one precision share a case, and one that was timed keeps it."""
        case = self.builder.plan(candidate).case
        return not any(each.case == case and each.turns for each in self.recording.measurements)

    def benchmark(
        self, best: Candidate, candidate: Candidate, effort: int, fresh: bool
    ) -> tuple[Measurement, Measurement]:
        if fresh:
            self._held.close()
        costs, scale = self._costs, self._scale(candidate)
        round_s, pass_s = costs.turn_s(scale) + costs.turn_s(self._scale(best)), None
        # No one call can stand for the others in how much of it is padding.
        if with_effect({*best} ^ {*candidate}, Effect.EXACT_UNPADDED):
            round_s, pass_s = round_s * LEAST_TIMED, PASS_S
        # Rounds that other programs disturb do not count, so there is time for more.
        rounds_s = effort * min(
            POLICY.trial_share * costs.budget_s, 3 * POLICY.most_rounds * round_s
        )
        seconds = 2 * costs.start_s(scale) + max(rounds_s, (POLICY.least_rounds + 1) * round_s)

        schedule, plans = self.schedule(seconds), [self.plan(x, pass_s) for x in (best, candidate)]
        with self._held.holding(plans[0], schedule.warmup) as held:
            other = CaseWorkers(plans[1], False, schedule.warmup)
            sampler = in_workers([(held, other)], schedule, self._context, self._cost_ratio)
            compare(sampler, POLICY.trial_stops, effort * POLICY.most_rounds)
        before, after = held.measurement, other.measurement
        self.keep([before, after] if before.turns else [after])
        return before, after

    def _cost_ratio(self, a: Measurement, b: Measurement) -> Estimate | None:
        return cost_ratio(a, b, self.builder.request)[0]

    def time_baseline(self) -> None:
        schedule = self.schedule(POLICY.least_rounds * self._costs.turn_s())
        with self._held.holding(self.plan(()), schedule.warmup) as held:
            measure([held], schedule, self._context)
        self.keep([held.measurement])

    def _refusal(self, quality: Quality) -> str:
        """The user may take a candidate whatever it loses."""
        return (why_unfit if self.builder.request.taken else why_too_inexact)(
            quality, self.builder.request
        )

    def validate(self, candidate: Candidate) -> Quality:
        with contextlib.closing(self.builder.planner):
            quality = self.inspector.quality(candidate, "validate")
            if not self._refusal(quality):
                if (key := bearing(candidate)) not in self.findings:
                    plan, probing = self.plan(candidate), self.inspector.needs_check(candidate)
                    self.findings[key] = self.validator.examine(candidate, plan, probing)
                findings = self.findings[key]
                quality = replace(quality, probes=tuple(findings.probes), fault=findings.fault)
        timed = self.builder.plan(candidate).knowing(self.latest(candidate))
        measurement = self.inspector.with_error(timed, candidate).measurement
        reason = self._refusal(quality)
        self.keep([measurement.skipped(reason) if reason and candidate else measurement])
        return quality

    def confirm(self, best: Candidate, seconds: float) -> tuple[Measurement, Measurement] | None:
        self._held.close()
        self._context.progress("Confirming", None)
        seconds = min(seconds, 1.5 * self.cost_to_confirm_s())
        cases: list[CaseWorkers] = []
        with contextlib.suppress(OutOfTime):
            request, schedule = self.builder.request, self.schedule(seconds)
            pass_s = None if request.goal == "throughput" else PASS_SHARE * seconds
            plans = {
                plan.case: plan for plan in (self.plan(x, pass_s) for x in ((), best))
            }.values()
            cases = [CaseWorkers(plan, False, schedule.warmup, len(plans) > 1) for plan in plans]
            if len(cases) == 1:
                schedule = replace(schedule, settled=settled, min_rounds=P95_CALLS)
                measure(cases, schedule, self._context)
            else:
                pairs, calls = (
                    [(cases[0], cases[1])],
                    P95_CALLS if request.max_p95_ms else MIN_ROUNDS,
                )
                sampler = in_restarted_workers(
                    pairs, schedule, self._context, calls, PLANNED_RESTARTS
                )
                compare(sampler, [PRECISE])
        measured = [workers.measurement for workers in cases]
        if not measured or any(each.may_run and len(each.turns) < 2 for each in measured):
            return None
        self.keep(measured)
        return measured[0], measured[-1]
