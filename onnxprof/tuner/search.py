"""The tuner's main loop: tries the most promising changes that time allows, and picks the best."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from onnxprof.bench.statistics import Estimate, is_busy, verdict
from onnxprof.errors import InputError, NothingToFix
from onnxprof.results.measurement import Status
from onnxprof.results.tune import OUT_OF_TIME, Candidate, Outcome, Trial, in_slot
from onnxprof.runtime.deadline import Deadline, OutOfTime
from onnxprof.runtime.workers.process import WorkerError
from onnxprof.text import some
from onnxprof.tuner.acceptance import Quality, decide, why_defective
from onnxprof.tuner.fixes import is_lossy, shortens_load
from onnxprof.tuner.limits import cost_ratio, excess
from onnxprof.tuner.order import Option, next_option, stage_of, with_other_finalists
from onnxprof.tuner.policy import POLICY
from onnxprof.tuner.subject import ModelSubject
from onnxprof.tuner.trial_log import Proposal, Proposer, ratio_of
from onnxprof.tuner.verdicts import judge_trial, loads_sooner, overrules_fix


@dataclass(frozen=True)
class Conclusion:
    # None if nothing meets the limits.
    winner: Candidate | None
    # Why the winner's gain was not confirmed, and whether there was no time to try.
    unconfirmed: str = ""
    out_of_time: bool = False


def explore(
    subject: ModelSubject,
    proposers: Sequence[Proposer],
    end: Deadline,
    repeats: bool = True,
    reserve_s: Callable[[], float] = lambda: 0.0,
) -> None:
    """Run trials until none is promising or time is up, then log the proposals left untried.

    `reserve_s` gives the seconds to leave before `end`, which each trial's result can change. They
    are not left while a change promises a large gain.
    """
    log, most_s, combines = subject.log, POLICY.overrun_share * end.left_s, True
    while True:
        until = end.less(subject.cost_to_confirm_s())
        proposals: list[Proposal] = []
        for proposer in proposers:
            with contextlib.suppress(OutOfTime), until.enforced():
                proposals.extend(proposer())
        options = [
            Option(stage_of(log, proposal), gain, _cost_s(subject, proposal), proposal)
            for proposal in proposals
            if not proposal.refusal and (gain := log.expected_gain(proposal, repeats))
        ]
        promises_much = any(option.gain >= POLICY.large_gain for option in options)
        held_s = 0 if promises_much else reserve_s()
        until, deadline = until.less(held_s), end.less(held_s)
        if not (option := next_option(log, options, until.left_s)):
            break
        proposal = with_other_finalists(log, option, options) if combines else option.proposal
        within = until.within(max(POLICY.overrun_factor * option.cost_s, most_s))
        if log.as_finalist(proposal):
            # A first gain is worth more than the time to confirm it.
            within = until if log.best else deadline
        trial = run_trial(subject, proposal, within)
        joined = [x.name for x in proposal.candidate if x not in option.proposal.candidate]
        if not joined:
            log.add(trial)
        elif trial.status in (Outcome.KEPT, Outcome.INCONCLUSIVE):
            reasons = filter(None, [f"timed together with {some(joined)}", trial.reason])
            log.add(replace(trial, reason="; ".join(reasons)))
        else:
            # The verdict is not one change's, so each finalist now gets a trial of its own.
            combines = False
    tried = {trial.name for trial in log.trials}
    for name, proposal in {proposal.change.name: proposal for proposal in proposals}.items():
        if name not in tried:
            reason = proposal.refusal or OUT_OF_TIME
            trial = Trial(proposal.change, Outcome.NOT_TRIED, reason, proposal.layers)
            log.add(replace(trial, out_of_time=not proposal.refusal))
        elif (finalist := log.looked_faster(proposal)) and not finalist.out_of_time:
            log.add(replace(finalist, out_of_time=True, seconds=None))


def _cost_s(subject: ModelSubject, proposal: Proposal) -> float:
    """Estimate the seconds to try `proposal`: at least twice as long as any try that timed out."""
    stopped = (trial for trial in subject.log.attempts(proposal) if trial.out_of_time)
    return max(subject.cost_s(proposal), *(2 * (trial.seconds or 0) for trial in stopped), 1e-3)


def run_trial(subject: ModelSubject, proposal: Proposal, deadline: Deadline) -> Trial:
    """Time a candidate briefly. If it has looked faster, check, benchmark and validate it."""
    started = deadline.clock()
    trial = Trial(proposal.change, Outcome.INCONCLUSIVE, "", proposal.layers)
    trial = replace(proposal.only_timed or trial, candidate=proposal.candidate, refuted=False)
    try:
        with deadline.enforced():
            trial, goes_on = _briefly_timed(subject, proposal, trial)
            if goes_on and not proposal.only_timed:
                trial = _with_quality(subject, trial, subject.check(proposal))
            if goes_on and (proposal.only_timed or trial.status is Outcome.INCONCLUSIVE):
                trial = _rejected_if_timing_only(proposal, _benchmarked(subject, proposal, trial))
            if trial.status is Outcome.KEPT:
                trial = _with_quality(subject, trial, subject.validate(trial.candidate))
    except OutOfTime:
        reason = "it was stopped for lack of time"
        trial = replace(trial, status=Outcome.INCONCLUSIVE, reason=reason, out_of_time=True)
    except NothingToFix as nothing:
        trial = replace(trial, status=Outcome.NO_GAIN, reason=str(nothing))
    except (WorkerError, InputError) as error:
        trial = replace(trial, status=Outcome.FAILED, reason=str(error))
    if proposal.needs_consent:
        # Its outputs were not checked, so --take must not accept it.
        trial = replace(trial, faulty=True)
    return replace(trial, seconds=round(deadline.clock() - started, 2))


def _briefly_timed(subject: ModelSubject, proposal: Proposal, trial: Trial) -> tuple[Trial, bool]:
    """Give a candidate a short trial. Return its record, and whether a full trial follows now."""
    if earlier := subject.log.as_finalist(proposal):
        return replace(_with_ratio(trial, ratio_of(earlier)), short=True), True
    if not (timed := subject.short_trial(proposal)):
        return trial, True
    (candidate, result), trial = timed, replace(trial, short=True)
    if not result.ratios:
        return replace(trial, reason="the machine was too busy to compare thread settings"), False
    trial = _with_ratio(_as_built(trial, candidate), ratio := result.ratios[0])
    # The error of a lossy candidate decides which others are proposed, so it does not wait.
    if ratio.value < POLICY.promising and is_lossy(trial.change):
        return trial, True
    may_gain = ratio.value < POLICY.promising or (ratio.low or 1) * POLICY.hidden_gain < 1
    status = Outcome.INCONCLUSIVE if may_gain else Outcome.NO_GAIN
    how = ", on one thread as the machine was busy" if result.on_one_thread else ""
    return replace(trial, status=status, reason=f"judged by a short trial{how}"), False


def _with_ratio(trial: Trial, ratio: Estimate | None) -> Trial:
    if not ratio:
        return trial
    return replace(trial, ratio=ratio.value, ratio_low=ratio.low, ratio_high=ratio.high)


def _as_built(trial: Trial, candidate: Candidate) -> Trial:
    change = in_slot(candidate, trial.change.slot) or trial.change
    layers = [*change.excluded, *dict(change.variants)] or trial.layers
    return replace(trial, change=change, candidate=candidate, layers=layers)


def _with_quality(subject: ModelSubject, trial: Trial, quality: Quality) -> Trial:
    """Record a candidate's output quality in its trial, and refuse the trial if that is too low."""
    decision = decide(quality, subject.request, subject.log.risk(quality.candidate))
    if decision.refusal and trial.short:
        # The Pareto front needs a full benchmark, which a trial without a ratio gets later.
        trial = replace(trial, ratio=None, ratio_low=None, ratio_high=None)
    return replace(
        _as_built(trial, quality.candidate),
        status=decision.refusal or trial.status,
        reason=decision.reason or trial.reason,
        short=False,
        output_error=quality.error,
        error_samples=quality.samples,
        score=quality.score,
        faulty=bool(why_defective(quality, subject.request)),
        added_error=trial.added_error if quality.added_error is None else quality.added_error,
        drop_bound=decision.drop_bound,
        refuted=decision.refuted,
    )


def _benchmarked(subject: ModelSubject, proposal: Proposal, trial: Trial) -> Trial:
    """Benchmark a candidate against the best so far. Repeat in new processes if it barely wins."""
    best = subject.log.best if proposal.against is None else proposal.against
    request, for_load = subject.request, shortens_load((trial.change,))
    if proposal.needs_consent:
        # A candidate whose outputs are not judged cannot be over a limit on them.
        request = replace(request, max_drop=None, max_error=None)
    # Of two fixes that exclude each other, the second is kept only if it is faster.
    forced = trial.change.fix in request.fixes and not in_slot(best, trial.change.slot)
    attempts = (past for past in subject.log.attempts(proposal) if not past.short)
    effort = 1 + sum(past.status is Outcome.INCONCLUSIVE for past in attempts)
    brief = None if proposal.only_timed else ratio_of(trial)
    best_turns, turns = list(trial.best_turns), list(trial.turns)
    for restart in range(2):
        before, after = subject.benchmark(best, trial.candidate, effort, fresh=bool(restart))
        best_turns += (replace(turn, restart=restart) for turn in before.turns)
        turns += (replace(turn, restart=restart) for turn in after.turns)
        outcome = judge_trial(before, after, request, for_load, forced, brief)
        # A gain in its short trial has already been seen in another process.
        if not outcome.slight or brief:
            break
    reason = outcome.reason
    if restart and outcome.status is not Outcome.KEPT:
        reason = "a slight gain was not reproduced in new processes"
    trial = _with_ratio(trial, outcome.ratio)
    return replace(trial, status=outcome.status, reason=reason, best_turns=best_turns, turns=turns)


def _rejected_if_timing_only(proposal: Proposal, timed: Trial) -> Trial:
    """Return the trial `timed`, marked as rejected if `proposal` may be timed but never kept."""
    if timed.status is Outcome.FAILED:
        return timed
    if proposal.unsafe:
        return replace(timed, status=Outcome.OVER_LIMIT, reason=proposal.unsafe)
    if proposal.needs_consent and timed.status is Outcome.KEPT:
        return replace(timed, status=Outcome.NOT_PROVEN, reason=proposal.needs_consent)
    earlier = proposal.only_timed
    return replace(timed, status=earlier.status, reason=earlier.reason) if earlier else timed


def conclude(subject: ModelSubject, deadline: Deadline) -> Conclusion:
    """Choose the tuner's final result by timing the best candidate against the untuned model again.

    This uses new processes. If the candidate now breaks a limit, the previous best is tried.
    Outputs are not checked here, since every accepted candidate has already been validated.
    """
    log, request = subject.log, subject.request
    for best in dict.fromkeys(log.bests):
        # A limit on time can trip only now, so some time is held back for the next candidate.
        seconds = deadline.left_s / (2 if request.max_p95_ms and best else 1)
        with deadline.enforced():
            fresh = subject.confirm(best, seconds) if seconds > 0 else None
        baseline, winner = fresh or (subject.latest(()), subject.latest(best))
        # What a program's validation has left of a winner may never have been timed by itself.
        is_untimed = best and winner.status is Status.PENDING and not request.has_resource_limits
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
        if shortens_load(best) and loads_sooner(baseline, winner, ratio):
            return Conclusion(best)
        if forced and not overrules_fix(ratio, len(winner.turns)):
            return Conclusion(best, "no gain was established")
        # Noise does not take back a clear gain that the trials showed, if this agrees with them.
        agrees = not ratio or ratio.value * POLICY.process_noise < 1
        is_clear = log.speed_up > POLICY.process_noise and agrees
        # On a busy machine, the trials' processor times say more than these calls can.
        if speed == "inconclusive" and (is_clear or is_busy(baseline, winner)):
            return Conclusion(best, "the machine was too noisy")
        return Conclusion(())
    return Conclusion(None)
