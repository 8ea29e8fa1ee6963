"""`ModelSubject`, which builds, checks and times the candidates that the search chooses."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import replace

from onnxprof.bench.comparison import compare
from onnxprof.bench.output_check import Evaluation
from onnxprof.bench.samplers import (
    MIN_RESTARTS,
    PRECISE,
    ROOM,
    HeldWorker,
    in_restarted_workers,
    in_workers,
)
from onnxprof.bench.scheduler import MIN_ROUNDS, Schedule, measure, schedule_for
from onnxprof.bench.statistics import P95_CALLS, Estimate, is_busy, settled
from onnxprof.inputs.samples import MIN_TIMED
from onnxprof.passes.base import Effect, Pass
from onnxprof.passes.registry import BEFORE_QUANTIZING
from onnxprof.results.measurement import Measurement
from onnxprof.results.tune import Candidate, Change, TuneRequest, in_slot
from onnxprof.runtime.deadline import OutOfTime
from onnxprof.runtime.devices.machine import available_bytes
from onnxprof.runtime.devices.providers import CPU, provider_named
from onnxprof.runtime.plan import Plan
from onnxprof.runtime.workers.case_workers import CaseWorkers
from onnxprof.tuner.acceptance import Quality, why_defective, why_too_inexact
from onnxprof.tuner.candidate_builder import CandidateBuilder
from onnxprof.tuner.costs import VARIATION_CALLS
from onnxprof.tuner.exactness import ValidationReport
from onnxprof.tuner.fixes import FIXES, shortens_load, with_effect
from onnxprof.tuner.limits import cost_ratio, excess, has_same_pool
from onnxprof.tuner.output_quality import OutputInspector
from onnxprof.tuner.policy import POLICY
from onnxprof.tuner.short_trials import Contender, ShortResult
from onnxprof.tuner.trial_log import Proposal, output_changes
from onnxprof.tuner.validation import Validator

# A validation usually tries about this many variations of the samples.
USUAL_VARIATIONS = 2
# The test set is at most about one part in this many of the samples.
TEST_PART = 5


class ModelSubject:
    """The model that is being tuned, with methods to build, check and time its candidate versions.

    Any method raises `OutOfTime` if the active `Deadline` passes while it waits for a worker. A
    candidate that cannot be built raises `WorkerError` or `InputError`.
    """

    def __init__(self, builder: CandidateBuilder, held: HeldWorker) -> None:
        self.builder, self.log, self.recording = builder, builder.log, builder.recording
        self.costs, self.context, self._held = builder.costs, builder.planner.host.context, held
        self.inspector, self.validator = OutputInspector(builder), Validator(builder)
        self.reports: dict[Candidate, ValidationReport] = {}
        # How many calls the user's samples make up.
        baseline = builder.baseline.measurement
        self._calls = max((baseline.given_samples or 0) // (baseline.case.batch or 1), 1)

    @property
    def request(self) -> TuneRequest:
        return self.recording.request

    def close(self) -> None:
        """Stop all worker processes. They restart when they are next needed."""
        self._held.close()
        self.builder.short_trials.close()
        self.builder.planner.close()

    @property
    def _has_room(self) -> bool:
        """Whether spare sessions of the model may stay loaded. GPU memory is too scarce."""
        peak_mb, host = self.latest(self.log.best).peak_rss_mb, self.builder.planner.host
        on_cpu = not any(provider_named(name).asynchronous for name in host.all_working)
        return on_cpu and 2 * ROOM * 1e6 * (peak_mb or math.inf) < available_bytes()

    @contextlib.contextmanager
    def checking(self) -> Iterator[None]:
        """Check outputs in this block. Afterwards, those sessions only stay if there is room."""
        worker = self.builder.planner.worker
        worker.keeps_two = self._has_room
        try:
            yield
        finally:
            if not worker.keeps_two:
                worker.close()

    def plan(self, candidate: Candidate, pass_s: float | None = None) -> Plan:
        return self.inspector.with_error(self.builder.plan(candidate, pass_s), candidate)

    def keep(self, measurements: list[Measurement]) -> None:
        """Add measurements to the recording, replacing older ones of the same configuration."""
        newest = {kept.case: kept for kept in (*self.recording.measurements, *measurements)}
        self.recording.measurements = list(newest.values())

    def latest(self, candidate: Candidate) -> Measurement:
        """Return a candidate's newest measurement, or an empty one if it has none."""
        planned = self.builder.plan(candidate).measurement
        return next((m for m in self.recording.measurements if m.case == planned.case), planned)

    def schedule(self, seconds: float) -> Schedule:
        settings, group = self.recording.settings, self.recording.next_group()
        schedule = schedule_for(settings, seconds, first_group=group, traced=False)
        warmup = self.costs.warmup if settings.warmup is None else settings.warmup
        return replace(schedule, budget_s=seconds, strict=True, warmup=warmup)

    def _scale(self, candidate: Candidate) -> float:
        """Estimate a candidate's latency divided by the baseline's.

        It assumes the same time per sample as the best candidate so far.
        """
        batch = self.builder.case(candidate).batch or 1
        return batch / (self.builder.baseline.case.batch or 1) / self.log.speed_up

    def cost_s(self, proposal: Proposal) -> float:
        """Estimate the seconds to build, check, benchmark and validate a proposal's candidate."""
        costs, candidate = self.costs, proposal.candidate
        scale = self._scale(candidate)
        round_s = 2 * costs.turn_s(scale)
        rounds = max(POLICY.trial_share * costs.budget_s / round_s, POLICY.least_rounds)
        seconds = costs.start_s(scale) + min(rounds, POLICY.verdict_rounds) * round_s
        seconds += sum(map(self._cost_to_build_s, self.builder.unbuilt(candidate)))
        only_timed = proposal.only_timed or proposal.needs_consent
        if not self.inspector.is_validated(candidate) and not only_timed:
            validating = self.inspector.calls(candidate, "validation")
            calls = min(costs.selection_calls + validating, self._calls)
            calls += USUAL_VARIATIONS * min(costs.variation_calls, self._calls)
            # The original's outputs are only needed once.
            first = not self.reports
            seconds += (2 + first) * costs.open_s + calls * costs.check_s * (scale + first)
        return seconds

    def _cost_to_build_s(self, change: Change) -> float:
        costs, fix = self.costs, FIXES[change.fix]
        fix_s = costs.fix_s(fix, max(self._calls // 2, VARIATION_CALLS))
        # An exact fix is also run beside the original at other sizes.
        seconds = fix_s + 2 * costs.open_s * fix.effect.is_exact
        if isinstance(fix, Pass) and fix.variants and not change.variants:
            seconds += POLICY.variants_share * costs.budget_s / 2
        if change.is_mixed and not change.excluded and not self.builder.has_layer_errors(fix):
            seconds += costs.profile_s + (fix_s + costs.ranking_s if change.error_share < 1 else 0)
        return seconds

    def restart_s(self) -> float:
        """Estimate the seconds to start and briefly time the baseline and the best candidate."""
        costs, scales = self.costs, (1, self._scale(self.log.best))
        return sum(costs.start_s(x) + POLICY.least_rounds * costs.turn_s(x) for x in scales)

    def cost_to_confirm_s(self) -> float:
        """Return the seconds to reserve for the final benchmark of the best candidate."""
        budget_s, restart_s = self.costs.budget_s, self.restart_s()
        wanted_s = min(POLICY.confirmation_share * budget_s, POLICY.most_restarts * restart_s)
        least_s = min(MIN_RESTARTS * restart_s, POLICY.most_confirmation_share * budget_s)
        return max(wanted_s, least_s, restart_s)

    def cost_to_test_s(self) -> float:
        """Estimate the seconds for the original and the winner to run the test set."""
        calls = min(self.costs.validation_calls, self._calls // TEST_PART + 1)
        return 2 * (self.costs.open_s + calls * self.costs.check_s) * self.request.allows_loss

    def time_baseline(self) -> None:
        schedule = self.schedule(POLICY.least_rounds * self.costs.turn_s())
        with self._held.holding(self.plan(()), schedule.warmup) as held:
            measure([held], schedule, self.context)
        self.keep([held.measurement])
        self.builder.short_trials.is_busy = is_busy(held.measurement)

    def short_trial(self, proposal: Proposal) -> tuple[Candidate, ShortResult] | None:
        """Build a proposal's candidate, and time it briefly against the best so far.

        Return None if such a timing could not settle anything, so that it needs a full trial.
        """
        builder, request, best = self.builder, self.request, self.log.best
        before, after = map(builder.case, (best, proposal.candidate))
        # These can be kept without being faster.
        may_be_slower = request.fixes or shortens_load((proposal.change,)) or proposal.only_timed
        if may_be_slower or excess(self.latest(best), request) > 1 or self.recording.settings.runs:
            return None
        # Every quantizer builds on these, so their outputs are checked even if they gain nothing.
        if request.allows_loss and proposal.change.fix in BEFORE_QUANTIZING:
            return None
        is_alike = before.provider == after.provider == CPU.name and before.batch == after.batch
        needed_bytes = ROOM * 1e6 * (self.latest(best).peak_rss_mb or 0)
        if not is_alike or builder.baseline.generation or needed_bytes > available_bytes():
            return None
        self.context.progress(f"Trying {proposal.change.name}", None)
        candidate = builder.resolved(proposal.candidate)
        plans = (self.plan(side, self._pass_s(best, candidate)) for side in (best, candidate))
        contenders = list(map(Contender.of, plans))
        return candidate, builder.short_trials.run(contenders, has_same_pool(before, after))

    def _pass_s(self, best: Candidate, candidate: Candidate) -> float | None:
        """Return the seconds of samples to time, if one typical call cannot stand for all."""
        return POLICY.pass_s if with_effect({*best} ^ {*candidate}, Effect.EXACT_UNPADDED) else None

    def check(self, proposal: Proposal) -> Quality:
        """Build a proposal's candidate, and measure its output error and accuracy loss.

        It uses the selection set: the samples that guide the search, apart from the validation set.
        """
        self.context.progress(f"Trying {proposal.change.name}", None)
        candidate = self.builder.resolved(proposal.candidate)
        case, change = self.builder.plan(candidate).case, in_slot(candidate, proposal.change.slot)
        if proposal.unsafe or proposal.needs_consent:
            return Quality(candidate)
        with self.checking():
            quality = self.inspector.quality(candidate, "selection", change)
        # Mixed-precision models can share a case, so a timed measurement is not overwritten.
        was_timed = any(kept.case == case and kept.turns for kept in self.recording.measurements)
        if (reason := why_too_inexact(quality, self.request)) and not was_timed:
            self.keep([self.plan(candidate).measurement.skipped(f"not timed: {reason}")])
        return quality

    def benchmark(
        self, best: Candidate, candidate: Candidate, effort: int, fresh: bool
    ) -> tuple[Measurement, Measurement]:
        """Time `best` and `candidate`, interleaved, until the result is clear or time is up.

        `effort` multiplies the time allowed. `candidate` always runs in a new process, and `best`
        does if `fresh` is true.
        """
        if fresh:
            self._held.close()
        costs, scale = self.costs, self._scale(candidate)
        round_s = costs.turn_s(scale) + costs.turn_s(self._scale(best))
        if pass_s := self._pass_s(best, candidate):
            round_s *= MIN_TIMED
        # Rounds that other programs disturb do not count, so there is time for more.
        usual_s = min(POLICY.trial_share * costs.budget_s, 3 * POLICY.most_rounds * round_s)
        rounds_s = max(effort * usual_s, (POLICY.least_rounds + 1) * round_s)
        schedule = self.schedule(2 * costs.start_s(scale) + rounds_s)
        best_plan, plan = self.plan(best, pass_s), self.plan(candidate, pass_s)
        with self._held.holding(best_plan, schedule.warmup) as held:
            rival = CaseWorkers(plan, False, schedule.warmup)
            sampler = in_workers([(held, rival)], schedule, self.context, self._cost_ratio)
            compare(sampler, POLICY.trial_stops, effort * POLICY.most_rounds)
        before, after = held.measurement, rival.measurement
        self.keep([before, after] if before.turns else [after])
        self.builder.short_trials.is_busy = is_busy(before)
        return before, after

    def _cost_ratio(self, a: Measurement, b: Measurement) -> Estimate | None:
        return cost_ratio(a, b, self.request)[0]

    def validate(self, candidate: Candidate) -> Quality:
        """Check a candidate's model file, and its outputs on validation and generated inputs."""
        # The user may take a candidate whatever it loses.
        why_refused = why_defective if self.request.taken else why_too_inexact
        with self.checking():
            quality = self.inspector.quality(candidate, "validation")
            if not why_refused(quality, self.request):
                if (key := output_changes(candidate)) not in self.reports:
                    plan, may_differ = self.plan(candidate), self.inspector.needs_check(candidate)
                    self.reports[key] = self.validator.examine(candidate, plan, may_differ)
                report = self.reports[key]
                quality = replace(quality, variations=report.variations, fault=report.fault)
        timed = self.builder.plan(candidate).knowing(self.latest(candidate))
        measurement = self.inspector.with_error(timed, candidate).measurement
        reason = why_refused(quality, self.request)
        self.keep([measurement.skipped(reason) if reason and candidate else measurement])
        return quality

    def confirm(self, best: Candidate, seconds: float) -> tuple[Measurement, Measurement] | None:
        """Benchmark the baseline and `best` in new processes, or return None if time runs out."""
        self.close()
        self.context.progress("Timing the final result", None)
        seconds = min(seconds, POLICY.confirmation_overrun * self.cost_to_confirm_s())
        if not (best or self.request.has_resource_limits):
            # The original alone has no ratio to establish.
            seconds = min(seconds, 2 * self.restart_s())
        schedule, sides = self.schedule(seconds), list[CaseWorkers]()
        pass_s = None if self.request.goal == "throughput" else POLICY.pass_share * seconds
        with contextlib.suppress(OutOfTime):
            baseline, winner = self.plan((), pass_s), self.plan(best, pass_s)
            if winner.case == baseline.case:
                sides = [CaseWorkers(winner, False, schedule.warmup)]
                schedule = replace(schedule, settled=settled, min_rounds=P95_CALLS)
                measure(sides, schedule, self.context)
            else:
                sides = [CaseWorkers(x, False, schedule.warmup, True) for x in (baseline, winner)]
                calls = P95_CALLS if self.request.max_p95_ms else MIN_ROUNDS
                pairs, restarts = [(sides[0], sides[1])], POLICY.planned_restarts
                sampler = in_restarted_workers(pairs, schedule, self.context, calls, restarts)
                compare(sampler, [PRECISE])
        measured = [side.measurement for side in sides]
        if not measured or any(side.may_run and len(side.turns) < 2 for side in measured):
            return None
        self.keep(measured)
        return measured[0], measured[-1]

    def test(self, winner: Candidate) -> Evaluation | None:
        """Measure the output error and accuracy loss of the tuned model on the held-out test set.

        Return None if the user allows no loss or chose the model with --take, if the outputs cannot
        differ from the original's, or if the test set is empty.
        """
        # The validation set did not choose a candidate that the user took, so that reports on it.
        needs_test = self.request.allows_loss and not self.request.taken
        if not (needs_test and self.inspector.needs_check(winner)):
            return None
        with self.checking():
            evaluation = self.inspector.evaluation(winner, "test")
        return evaluation if evaluation.score or evaluation.call_errors else None
