"""The search: try what promises the most gain for its time, for as long as the deadline allows."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from msgspec.structs import replace

from onnxprof.bench.statistics import verdict
from onnxprof.errors import InputError, NothingToFix
from onnxprof.passes.registry import PASSES
from onnxprof.results.measurement import Measurement, Status
from onnxprof.results.tune import OUT_OF_TIME, Candidate, Outcome, Trial, TuneRequest, in_slot
from onnxprof.runtime.deadline import Deadline, OutOfTime
from onnxprof.runtime.workers.process import WorkerError
from onnxprof.tuner.acceptance import Refusal, decide, risk_after
from onnxprof.tuner.limits import cost_ratio, excess
from onnxprof.tuner.policy import POLICY
from onnxprof.tuner.trial_log import Proposal, Proposer, TrialLog
from onnxprof.tuner.verdicts import (
    Quality,
    TrialOutcome,
    judge_trial,
    loads_sooner,
    overrules_fix,
    why_unfit,
)

# A proposal, after its expected gain and its estimated seconds.
Option = tuple[float, float, Proposal]


class Subject(Protocol):
    """What is being tuned. A wait in any method raises `OutOfTime` at the deadline in force.

    `check`, `gate` and `race` raise `WorkerError` or `InputError` if a candidate cannot be made.
    """

    def cost_s(self, proposal: Proposal) -> float:
        """An estimate for its whole trial."""

    def cost_to_confirm_s(self) -> float: ...

    def check(self, proposal: Proposal) -> Quality:
        """Build it, and judge its outputs on the samples that choose."""

    def benchmark(
        self, best: Candidate, candidate: Candidate, effort: int, fresh: bool
    ) -> tuple[Measurement, Measurement]:
        """Time the two in turns. With `fresh`, neither is in a process that has raced before."""

    def validate(self, candidate: Candidate) -> Quality:
        """Judge it as it would be shipped, on the validation set and on probes."""

    def confirm(self, best: Candidate, seconds: float) -> tuple[Measurement, Measurement] | None:
        """Time the baseline and the best afresh. None if the time ran out too soon."""

    def latest(self, candidate: Candidate) -> Measurement:
        """Its newest measurement."""


@dataclass(frozen=True)
class Conclusion:
    # None if nothing meets the limits.
    winner: Candidate | None
    unconfirmed: str = ""
    out_of_time: bool = False


def explore(
    subject: Subject,
    proposers: Sequence[Proposer],
    log: TrialLog,
    request: TuneRequest,
    deadline: Deadline,
    repeats: bool = True,
) -> None:
    """Add trials to the history, and then list what was left untried."""
    most_s = POLICY.overrun_share * deadline.left_s
    while True:
        until = deadline.less(subject.cost_to_confirm_s())
        proposals = _proposals(proposers, log, until)
        options = [
            (gain, cost_s, each)
            for each in proposals
            if not each.refusal and (gain := log.expected_gain(each, repeats))
            if (cost_s := _cost_s(subject, each, log)) < until.left_s
        ]
        if not options:
            break
        _, cost_s, proposal = _next(options, until.left_s)
        within = until.within(max(POLICY.overrun_factor * cost_s, most_s))
        log.add(_trial(subject, proposal, log, request, within))
    tried = {trial.name for trial in log.trials}
    for each in {p.change.name: p for p in proposals if p.change.name not in tried}.values():
        reason = each.refusal or OUT_OF_TIME
        log.add(
            Trial(each.change, Outcome.NOT_TRIED, reason, each.layers, out_of_time=not each.refusal)
        )


def _next(options: list[Option], left_s: float) -> Option:
    """The most gain for its time, among those that leave time for the largest gain."""
    largest = max(options, key=lambda option: option[0])
    first = (each for each in options if each is largest or each[1] + largest[1] < left_s)
    return max(first, key=lambda option: option[0] / option[1])


def _proposals(proposers: Sequence[Proposer], log: TrialLog, until: Deadline) -> list[Proposal]:
    proposals: list[Proposal] = []
    for proposer in proposers:
        with contextlib.suppress(OutOfTime), until.enforced():
            proposals.extend(proposer(log))
    return proposals


def _cost_s(subject: Subject, proposal: Proposal, log: TrialLog) -> float:
    stopped_s = (trial.seconds or 0 for trial in log.attempts(proposal) if trial.out_of_time)
    return max(subject.cost_s(proposal), 2 * max(stopped_s, default=0), 1e-3)


def _trial(
    subject: Subject, proposal: Proposal, log: TrialLog, request: TuneRequest, deadline: Deadline
) -> Trial:
    """Build the candidate, check it, race it against the best, and gate it if it wins."""
    change, started = proposal.change, deadline.clock()
    trial = Trial(change, Outcome.FAILED, layers=proposal.layers, candidate=proposal.candidate)
    try:
        with deadline.enforced():
            refusal = None
            if proposal.only_timed:
                trial = replace(proposal.only_timed, refuted=False)
            else:
                trial, refusal = _decided(trial, subject.check(proposal), log, request)
            if not refusal:
                attempts = (earlier.status for earlier in log.attempts(proposal))
                effort = 1 + list(attempts).count(Outcome.INCONCLUSIVE)
                trial = _benchmarked(subject, trial, log, _limits(proposal, request), effort)
                refusal = None if trial.status is Outcome.FAILED else _withheld(proposal, trial)
            if not refusal and trial.status is Outcome.KEPT:
                trial, refusal = _decided(trial, subject.validate(trial.candidate), log, request)
            if refusal:
                trial = replace(trial, status=refusal.status, reason=refusal.reason)
    except OutOfTime:
        reason = "it was stopped for lack of time"
        trial = replace(trial, status=Outcome.INCONCLUSIVE, reason=reason, out_of_time=True)
    except NothingToFix as nothing:
        trial = replace(trial, status=Outcome.NO_GAIN, reason=str(nothing))
    except (WorkerError, InputError) as error:
        trial = replace(trial, status=Outcome.FAILED, reason=str(error))
    if proposal.needs_consent:
        # Its outputs were not judged, so --take must not hand it over.
        trial = replace(trial, faulty=True)
    return replace(trial, seconds=round(deadline.clock() - started, 2))


def _limits(proposal: Proposal, request: TuneRequest) -> TuneRequest:
    """A candidate whose outputs are not judged cannot be over a limit on them."""
    return replace(request, max_drop=None, max_error=None) if proposal.needs_consent else request


def _withheld(proposal: Proposal, timed: Trial) -> Refusal | None:
    """Why a candidate that was timed only to show its gain is not kept."""
    if proposal.unsafe:
        return Refusal(Outcome.OVER_LIMIT, proposal.unsafe)
    if proposal.needs_consent and timed.status is Outcome.KEPT:
        return Refusal(Outcome.NOT_PROVEN, proposal.needs_consent)
    earlier = proposal.only_timed
    return Refusal(earlier.status, earlier.reason) if earlier else None


def _decided(
    trial: Trial, quality: Quality, log: TrialLog, request: TuneRequest
) -> tuple[Trial, Refusal | None]:
    """The trial with what was found out about its outputs, and why those rule it out."""
    decision = decide(quality, request, risk_after(log.failures_before(quality.candidate)))
    change = in_slot(quality.candidate, trial.change.slot) or trial.change
    trial = replace(
        trial,
        change=change,
        candidate=quality.candidate,
        layers=list(change.excluded) or trial.layers,
        output_error=quality.error,
        error_samples=quality.samples,
        score=quality.score,
        faulty=bool(why_unfit(quality, request)),
        added_error=trial.added_error if quality.added_error is None else quality.added_error,
        drop_bound=decision.drop_bound,
        refuted=decision.refuted,
    )
    return trial, decision.refusal


def _for_load(candidate: Candidate) -> bool:
    return any(change.fix in PASSES and PASSES[change.fix].for_load for change in candidate)


def _benchmarked(
    subject: Subject, trial: Trial, log: TrialLog, request: TuneRequest, effort: int
) -> Trial:
    best = log.best
    # Of two fixes that exclude each other, the second must earn its place.
    forced = trial.change.fix in request.fixes and not in_slot(best, trial.change.slot)
    outcome = TrialOutcome(Outcome.INCONCLUSIVE)
    for restart in range(2):
        before, after = subject.benchmark(best, trial.candidate, effort, fresh=bool(restart))
        first, outcome = (
            outcome,
            judge_trial(before, after, request, _for_load((trial.change,)), forced),
        )
        trial = replace(
            trial,
            best_turns=[*trial.best_turns, *(replace(t, restart=restart) for t in before.turns)],
            turns=[*trial.turns, *(replace(t, restart=restart) for t in after.turns)],
        )
        if not outcome.slight:
            break
    reason = outcome.reason
    if first.slight and outcome.status is not Outcome.KEPT:
        reason = "a slight gain did not hold in new processes"
    if ratio := outcome.ratio:
        trial = replace(trial, ratio=ratio.value, ratio_low=ratio.low, ratio_high=ratio.high)
    return replace(trial, status=outcome.status, reason=reason)


def conclude(
    subject: Subject, log: TrialLog, request: TuneRequest, deadline: Deadline
) -> Conclusion:
    """Measure the best afresh against the baseline. If it then breaks a limit, try the one before.

    Every candidate that was kept has passed the gate.
    """
    bests = [trial.candidate for trial in reversed(log.kept)]
    for best in dict.fromkeys([*bests, ()]):
        # A limit on time can trip only now, so some time is held back for the next candidate.
        seconds = deadline.left_s / (2 if request.max_p95_ms and best else 1)
        with deadline.enforced():
            fresh = subject.confirm(best, seconds) if seconds > 0 else None
        baseline, winner = fresh or (subject.latest(()), subject.latest(best))
        # What a program's proof has left of a winner may never have been timed by itself.
        is_untimed = best and winner.status is Status.PENDING and not request.limits_use
        if excess(winner, request) > 1 and not is_untimed:
            continue
        if not best:
            return Conclusion(())
        forced = any(change.fix in request.fixes for change in best)
        if not fresh:
            # Each change has won a trial, unless one that it was tried on has been taken out since.
            has_won = not any(trial.taken_out for trial in log.trials)
            return Conclusion(best, OUT_OF_TIME, True) if forced or has_won else Conclusion(())
        ratio, _ = cost_ratio(baseline, winner, request)
        if (speed := verdict(ratio)) == "faster" or excess(baseline, request) > 1:
            return Conclusion(best)
        if _for_load(best) and loads_sooner(baseline, winner, ratio):
            return Conclusion(best)
        if forced and not overrules_fix(ratio, len(winner.turns)):
            return Conclusion(best, "no gain was established")
        # Noise does not take back a clear gain that the trials showed, if this agrees with them.
        agrees = not ratio or ratio.value * POLICY.luck < 1
        if speed == "inconclusive" and log.speed_up > POLICY.luck and agrees:
            return Conclusion(best, "the machine was too noisy")
        return Conclusion(())
    return Conclusion(None)
