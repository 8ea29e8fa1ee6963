"""Decides which of the proposed changes the search tries next, and which it tries together."""

from collections.abc import Sequence
from dataclasses import replace
from enum import IntEnum
from typing import NamedTuple

from onnxprof.results.tune import Candidate, with_changes
from onnxprof.tuner.fixes import is_lossy
from onnxprof.tuner.policy import POLICY
from onnxprof.tuner.trial_log import Proposal, TrialLog


class Stage(IntEnum):
    """Every exact change is tried once, then those that looked faster get a full trial."""

    UNTRIED_EXACT = 0
    EXACT_FINALIST = 1
    # Lossy changes, and second tries.
    LATER = 2


class Option(NamedTuple):
    """A proposal that is worth a trial now, with its expected gain and its estimated seconds."""

    stage: Stage
    gain: float
    cost_s: float
    proposal: Proposal


def stage_of(log: TrialLog, proposal: Proposal) -> Stage:
    if proposal.change.fix and is_lossy(proposal.change):
        return Stage.LATER
    if log.looked_faster(proposal):
        return Stage.EXACT_FINALIST
    was_tried = log.trials_of(proposal.change, proposal.candidate)
    return Stage.LATER if was_tried else Stage.UNTRIED_EXACT


def next_option(log: TrialLog, options: Sequence[Option], left_s: float) -> Option | None:
    """Pick the option of the earliest stage with the most expected gain per second, if any.

    An option waits if it would leave too little of `left_s` for the one with the largest gain. But
    no exact change that promises more than a small gain waits for a lossy one.
    """

    def is_unsettled(option: Option) -> bool:
        trials = log.trials_of(option.proposal.change, option.proposal.candidate)
        return not trials or (option.stage is Stage.EXACT_FINALIST and not trials[-1].out_of_time)

    # An estimate is a rough one for a candidate that wins, so it never ends the search by itself.
    fitting = [option for option in options if option.cost_s < left_s or is_unsettled(option)]
    if not fitting or left_s <= 0:
        return None
    likely = [x for x in fitting if x.cost_s < left_s or x.stage is not Stage.LATER]
    largest = max(likely or fitting, key=lambda option: option.gain)

    def may_go_first(option: Option) -> bool:
        outranks = option.stage is not Stage.LATER and largest.stage is Stage.LATER
        has_priority = outranks and option.gain > POLICY.small_gain
        return option is largest or has_priority or option.cost_s + largest.cost_s < left_s

    def rank(option: Option) -> tuple[Stage, float]:
        # A finalist's gain was measured, and a smaller one that went first could stand in its way.
        is_finalist = option.stage is Stage.EXACT_FINALIST
        return option.stage, -option.gain / (1 if is_finalist else option.cost_s)

    return min(filter(may_go_first, fitting), key=rank)


def with_other_finalists(log: TrialLog, first: Option, options: Sequence[Option]) -> Proposal:
    """Add to a finalist the other finalists that change other layers, to validate them together.

    The threads and the optimization level stay out, since their gain depends on the passes.
    """
    joined: Candidate = ()
    layers = set[str]()
    for option in (first, *sorted(options, key=lambda option: -option.gain)):
        proposal, trial = option.proposal, log.as_finalist(option.proposal)
        may_be_kept = proposal.change.fix and not (proposal.unsafe or proposal.needs_consent)
        is_finalist = option.stage is Stage.EXACT_FINALIST and may_be_kept
        is_promising = trial and (trial.ratio or 1) < POLICY.promising
        if trial and is_finalist and is_promising and layers.isdisjoint(trial.layers):
            joined, layers = with_changes(joined, *proposal.candidate), layers.union(trial.layers)
        elif not joined:
            return first.proposal
    return replace(first.proposal, candidate=joined)
