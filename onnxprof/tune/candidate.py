"""Candidates, the proposals to try them, and the history of a search."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from msgspec.structs import replace

from onnxprof.passes.base import Safety
from onnxprof.passes.registry import RULES
from onnxprof.results.tune import Candidate, Change, Outcome, Trial

# A trial that noise left open is made this many times in all.
MOST_ATTEMPTS = 3
# A change is expected to gain this share as much when it is tried again beside other changes.
AGAIN = 0.25
# No other change will turn one that was this many times slower into a gain.
HOPELESS = 1.5
# An open trial is repeated at once if its ratio was under this. Any other waits until the end,
# by counting for this share of its gain.
PROMISING, LATER = 0.87, 0.01
# A change that is not expected to catch up with the best counts for this share of its gain.
BEHIND = 0.1


def bearing(candidate: Candidate) -> Candidate:
    """The candidate without the changes that cannot move an output."""

    def moves(change: Change) -> bool:
        if not (rule := RULES.get(change.rule)):
            return change.slot != "threads"
        return not rule.options or rule.safety is not Safety.EXACT

    return tuple(filter(moves, candidate))


def with_changes(candidate: Candidate, *changes: Change) -> Candidate:
    by_slot = {each.slot: each for each in (*candidate, *changes)}
    return tuple(by_slot[slot] for slot in sorted(by_slot))


def without(candidate: Candidate, slot: str) -> Candidate:
    return tuple(each for each in candidate if each.slot != slot)


def in_slot(candidate: Candidate, slot: str) -> Change | None:
    return next((each for each in candidate if each.slot == slot), None)


@dataclass(frozen=True)
class Proposal:
    change: Change
    candidate: Candidate
    # The share of the best's time that it is expected to save.
    gain: float
    layers: list[str] = field(default_factory=list)
    # Why it may not be tried, and why it may be timed but never kept.
    refusal: str = ""
    unsafe: str = ""
    # Why it is timed but kept only with the user's consent, which nothing has given.
    needs_consent: str = ""
    # The trial that refused it untimed, if it is now timed to show what the limit costs.
    only_timed: Trial | None = None


def _picture(change: Change, candidate: Candidate) -> set[str]:
    """The other changes that are large enough to alter what this one gains."""
    large = (each for each in without(candidate, change.slot) if each.alters_picture)
    return {each.name for each in large}


@dataclass
class TrialLog:
    trials: list[Trial]
    # Called when a trial has been added.
    save: Callable[[], None] = lambda: None

    def add(self, trial: Trial) -> None:
        self.trials.append(trial)
        self.save()

    def withdraw(self, reason: str) -> None:
        """The best turns out to be unfit, so the one before it leads again."""
        index = self.trials.index(self.kept[-1])
        self.trials[index] = replace(self.trials[index], status=Outcome.FAILED, reason=reason)

    def rule_out(self, change: Change, reason: str, status: Outcome = Outcome.OVER_LIMIT) -> None:
        """Take a change out of the best. One that it had beaten in its slot comes back."""
        beaten: list[Change] = []

        def ruled_out(trial: Trial) -> Trial:
            # The user may still take one that only lacks proof.
            faulty = status is not Outcome.NOT_PROVEN
            return replace(trial, status=status, reason=reason, faulty=faulty, taken_out=True)

        if all(trial.change != change for trial in self.kept):
            kept = Trial(change.name, [], Outcome.KEPT, change=change, candidate=self.best)
            self.trials.append(ruled_out(kept))
        for index, trial in enumerate(self.trials):
            if trial.status is not Outcome.KEPT:
                continue
            if trial.change == change:
                trial = ruled_out(trial)
            elif change in trial.candidate:
                rest = without(trial.candidate, change.slot)
                trial = replace(trial, candidate=with_changes(rest, *beaten), drop_bound=None)
            else:
                beaten = [each for each in trial.candidate if each.slot == change.slot]
            self.trials[index] = trial

    @property
    def kept(self) -> list[Trial]:
        return [trial for trial in self.trials if trial.status is Outcome.KEPT]

    @property
    def best(self) -> Candidate:
        return self.kept[-1].candidate if self.kept else ()

    def failures_before(self, candidate: Candidate) -> int:
        """How many validations had failed before these outputs were accepted, or have so far."""
        failures = 0
        for trial in self.trials:
            if trial.status is Outcome.KEPT and bearing(trial.candidate) == bearing(candidate):
                break
            failures += trial.refuted
        return failures

    @property
    def leaders(self) -> list[Candidate]:
        """The best on each provider that has led, the present one first."""
        bests = [*(trial.candidate for trial in reversed(self.kept)), ()]
        providers = [in_slot(each, "provider") for each in bests]
        return [
            each for index, each in enumerate(bests) if providers.index(providers[index]) == index
        ]

    @property
    def speed_up(self) -> float:
        """Of the best over the baseline, as the product of short trials."""
        return 1 / math.prod(trial.ratio or 1 for trial in self.kept)

    def lag(self, candidate: Candidate) -> float:
        """How many times slower than the best the leader on the candidate's provider is."""
        provider, lag = in_slot(candidate, "provider"), 1.0
        for trial in reversed(self.kept):
            if in_slot(trial.candidate, "provider") == provider:
                break
            lag /= trial.ratio or 1
        return lag

    def of(self, change: Change, candidate: Candidate) -> list[Trial]:
        """The trials of a change, on the candidate's provider unless it sets the provider."""
        provider = in_slot(without(candidate, change.slot), "provider")
        return [
            trial
            for trial in self.trials
            if trial.change and replace(trial.change, excluded=()) == change
            if in_slot(without(trial.candidate, change.slot), "provider") == provider
        ]

    def attempts(self, proposal: Proposal) -> list[Trial]:
        """The trials that a new one of this proposal would repeat."""
        change = proposal.change
        picture = _picture(change, proposal.candidate)
        trials = self.of(change, proposal.candidate)
        return [trial for trial in trials if _picture(change, trial.candidate) == picture]

    def expected_gain(self, proposal: Proposal, repeats: bool) -> float:
        """0 if it is not worth another trial. Without `repeats`, each change gets only one."""
        gain = proposal.gain
        if proposal.only_timed:
            return gain if len(self.of(proposal.change, proposal.candidate)) == 1 else 0
        if proposal.change.slot != "provider":
            # On a provider that was overtaken, a change must first make up for that.
            gain = max(1 - (1 - gain) * self.lag(proposal.candidate), gain * BEHIND)
        if not (earlier := self.of(proposal.change, proposal.candidate)):
            return gain
        attempts, last = self.attempts(proposal), earlier[-1]
        if not repeats or len(attempts) >= MOST_ATTEMPTS:
            return 0
        if attempts and attempts[-1].status is not Outcome.INCONCLUSIVE:
            return 0
        if last.status is Outcome.INCONCLUSIVE:
            if not last.ratio:
                return gain * AGAIN
            return max(1 - last.ratio, LATER) * (1 if last.ratio < PROMISING else LATER)
        refused = last.status in (Outcome.OVER_LIMIT, Outcome.NOT_PROVEN)
        timed = not refused and last.ratio and last.ratio < HOPELESS
        return gain * AGAIN if timed else 0


Proposer = Callable[[TrialLog], Iterable[Proposal]]
