"""Logs a search's trials, and uses them to estimate what each proposed change would gain."""

import itertools
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from onnxprof.bench.statistics import Estimate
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
from onnxprof.tuner.acceptance import REFUSED, risk_after
from onnxprof.tuner.fixes import FIXES
from onnxprof.tuner.policy import POLICY


def output_changes(candidate: Candidate) -> Candidate:
    """Return the changes of a candidate that can affect the model's outputs."""

    def affects_outputs(change: Change) -> bool:
        if not (fix := FIXES.get(change.fix)):
            return change.slot != "threads"
        return isinstance(fix, Pass) or not fix.options or not fix.effect.is_exact

    return tuple(filter(affects_outputs, candidate))


def ratio_of(trial: Trial) -> Estimate | None:
    """Return a trial's time over that of the best until then, if it was timed."""
    return Estimate(trial.ratio, trial.ratio_low, trial.ratio_high) if trial.ratio else None


@dataclass(frozen=True)
class Proposal:
    """A change that the search could try next, and the candidate that it would give."""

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
    # What it is timed against, if that is not the best so far.
    against: Candidate | None = None


Proposer = Callable[[], Iterable[Proposal]]


def _large_changes(candidate: Candidate, beside: Change) -> set[str]:
    """Return the names of a candidate's major changes, such as quantization, except `beside`.

    One with variants does not count, since it is dropped where a quantizer takes all its layers.
    """
    others = without(candidate, beside.slot)
    return {other.name for other in others if other.is_large and not other.variants}


class TrialLog:
    """The append-only history of a search's trials. It calls `save` after each new entry."""

    def __init__(self, entries: list[LogEntry], save: Callable[[], None] = lambda: None) -> None:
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
    def bests(self) -> list[Candidate]:
        """Each candidate that was at some point the best so far, newest first. The last is `()`."""
        return [*(trial.candidate for trial in reversed(self.kept)), ()]

    @property
    def best(self) -> Candidate:
        return self.bests[0]

    @property
    def leaders(self) -> list[Candidate]:
        """The latest best candidate for each provider that has had one, the overall best first."""
        by_provider: dict[Change | None, Candidate] = {}
        for best in self.bests:
            by_provider.setdefault(in_slot(best, "provider"), best)
        return list(by_provider.values())

    @property
    def speed_up(self) -> float:
        """The best candidate's speed-up over the baseline, from the ratios of the kept trials."""
        return 1 / math.prod(trial.ratio or 1 for trial in self.kept)

    def risk(self, candidate: Candidate) -> float:
        """Return the allowed probability that validation wrongly accepts this candidate.

        It shrinks with each earlier candidate that failed validation. Failures after this
        candidate's outputs were accepted do not count.
        """
        failures, changes = 0, output_changes(candidate)
        for trial in self.trials:
            if trial.status is Outcome.KEPT and output_changes(trial.candidate) == changes:
                break
            failures += trial.refuted
        return risk_after(failures)

    def _lag(self, candidate: Candidate) -> float:
        """Return the ratio of the best time on `candidate`'s provider to the best time overall."""
        provider, lag = in_slot(candidate, "provider"), 1.0
        for trial in reversed(self.kept):
            if in_slot(trial.candidate, "provider") == provider:
                break
            lag /= trial.ratio or 1
        return lag

    def trials_of(self, change: Change, candidate: Candidate) -> list[Trial]:
        """Return the earlier trials of `change` on the same provider as `candidate`.

        If `change` itself selects the provider, return all of its trials.
        """
        provider = in_slot(without(candidate, change.slot), "provider")
        return [
            trial
            for trial in self.trials
            if trial.change.as_proposed == change
            if in_slot(without(trial.candidate, change.slot), "provider") == provider
        ]

    def attempts(self, proposal: Proposal) -> list[Trial]:
        """Return the earlier trials of `proposal.change` that were made under the same conditions.

        That means with the same provider and the same major changes, such as quantization.
        """
        change, others = proposal.change, _large_changes(proposal.candidate, proposal.change)
        trials = self.trials_of(change, proposal.candidate)
        return [trial for trial in trials if _large_changes(trial.candidate, change) == others]

    def looked_faster(self, proposal: Proposal) -> Trial | None:
        """Return the short trial in which a proposal looked faster, if it awaits a full one."""
        last = self.trials_of(proposal.change, proposal.candidate)[-1:]
        waiting = (t for t in last if t.short and t.ratio and t.status is Outcome.INCONCLUSIVE)
        return next(waiting, None)

    def as_finalist(self, proposal: Proposal) -> Trial | None:
        """Return the trial from `looked_faster`, if it was against the present best."""
        trial = self.looked_faster(proposal)
        since = itertools.takewhile(lambda other: other is not trial, reversed(self.trials))
        return None if any(other.status is Outcome.KEPT for other in since) else trial

    def expected_gain(self, proposal: Proposal, repeats: bool) -> float:
        """Estimate the fraction of inference time that `proposal` saves, given its earlier trials.

        Return 0 if it is not worth trying again. If `repeats` is false, no change is tried twice.
        """
        gain, earlier = proposal.gain, self.trials_of(proposal.change, proposal.candidate)
        if proposal.only_timed:
            return gain if len(earlier) == 1 else 0
        if proposal.change.slot != "provider":
            # On a provider that was overtaken, a change must first make up for that.
            net_gain = 1 - (1 - gain) * self._lag(proposal.candidate)
            gain = max(net_gain, gain * POLICY.behind_discount)
        if not earlier:
            return gain
        attempts, last = self.attempts(proposal), earlier[-1]
        is_settled = attempts and attempts[-1].status is not Outcome.INCONCLUSIVE
        if self.looked_faster(proposal):
            return max(1 - (last.ratio or 1), POLICY.last_discount)
        undecided = [trial for trial in attempts if not (trial.short and trial.ratio)]
        if not repeats or is_settled or len(undecided) >= POLICY.most_attempts:
            return 0
        if last.status is Outcome.INCONCLUSIVE:
            if not last.ratio:
                return gain * POLICY.repeat_discount
            discount = 1 if last.ratio * POLICY.process_noise < 1 else POLICY.last_discount
            return max(1 - last.ratio, POLICY.last_discount) * discount
        has_hope = last.status not in REFUSED and last.ratio and last.ratio < POLICY.hopeless_ratio
        return gain * POLICY.repeat_discount if has_hope else 0
