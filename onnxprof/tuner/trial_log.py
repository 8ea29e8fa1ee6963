"""The append-only log of a search's trials, and what it says about the proposals to try next."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from msgspec.structs import replace

from onnxprof.passes.base import Pass
from onnxprof.results.tune import (
    Candidate,
    Change,
    LogEntry,
    Outcome,
    Trial,
    in_slot,
    standing_trials,
    without,
)
from onnxprof.tuner.fixes import FIXES
from onnxprof.tuner.policy import POLICY


def bearing(candidate: Candidate) -> Candidate:
    """The candidate without the changes that cannot move an output."""

    def moves(change: Change) -> bool:
        if not (fix := FIXES.get(change.fix)):
            return change.slot != "threads"
        return isinstance(fix, Pass) or not fix.options or not fix.effect.is_exact

    return tuple(filter(moves, candidate))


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


class TrialLog:
    def __init__(self, entries: list[LogEntry], save: Callable[[], None] = lambda: None) -> None:
        """Entries are added to the list, and `save` is called after each."""
        self._entries, self._save = entries, save
        self.trials = standing_trials(entries)

    def add(self, entry: LogEntry) -> None:
        self._entries.append(entry)
        self.trials = standing_trials(self._entries)
        self._save()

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
            if replace(trial.change, excluded=()) == change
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
            gain = max(1 - (1 - gain) * self.lag(proposal.candidate), gain * POLICY.behind_discount)
        if not (earlier := self.of(proposal.change, proposal.candidate)):
            return gain
        attempts, last = self.attempts(proposal), earlier[-1]
        if not repeats or len(attempts) >= POLICY.most_attempts:
            return 0
        if attempts and attempts[-1].status is not Outcome.INCONCLUSIVE:
            return 0
        if last.status is Outcome.INCONCLUSIVE:
            if not last.ratio:
                return gain * POLICY.repeat_discount
            return max(1 - last.ratio, POLICY.last_discount) * (
                1 if last.ratio * POLICY.luck < 1 else POLICY.last_discount
            )
        refused = last.status in (Outcome.OVER_LIMIT, Outcome.NOT_PROVEN)
        timed = not refused and last.ratio and last.ratio < POLICY.hopeless_ratio
        return gain * POLICY.repeat_discount if timed else 0


Proposer = Callable[[TrialLog], Iterable[Proposal]]
