"""The search's policy, on an injected clock and a subject that only pretends."""

import random
from dataclasses import dataclass

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from onnxprof.bench.statistics import Estimate
from onnxprof.results.case import Case
from onnxprof.results.measurement import Measurement, Status
from onnxprof.results.recording import TuneRecording
from onnxprof.results.score import Score
from onnxprof.results.tune import (
    Change,
    Outcome,
    Trial,
    TuneRequest,
    TuneResult,
    in_slot,
    with_changes,
)
from onnxprof.results.turn import Turn
from onnxprof.runtime.deadline import Deadline, OutOfTime, may_wait_s
from onnxprof.runtime.workers.process import WorkerError
from onnxprof.tuner.outcomes import outcomes
from onnxprof.tuner.search import conclude, explore
from onnxprof.tuner.trial_log import Proposal, TrialLog
from onnxprof.tuner.verdicts import Quality, VariationError, judge_trial, overrules_fix
from tests.running import timed


@dataclass(frozen=True)
class Effect:
    """What a change really does, and what the search is told to expect of it."""

    time: float = 0.5
    error: float = 0.0
    # What only the gate finds: more error on the validation set, and that of a probe.
    unseen_error: float = 0.0
    probe_error: float = 0.0
    memory_mb: float = 0.0
    seconds: float = 1.0
    estimate_s: float = 1.0
    gain: float = 0.5
    crashes: bool = False
    slot: str = ""


def losing(drop):
    return Score("top1", ("out",), 1, 1 - drop, 9, 0, 1)


class Pretender:
    def __init__(self, effects, noise=0.0, busy_races=(), threads=2):
        self.effects, self.noise, self.busy_races, self.threads = (
            effects,
            noise,
            busy_races,
            threads,
        )
        self.now_s, self.races, self.order, self._latest = 0.0, 0, [], {}
        self._random = random.Random(0)

    def propose(self, history):
        for name, effect in self.effects.items():
            if (change := Change(name, effect.slot or name, name)) not in history.best:
                yield Proposal(change, with_changes(history.best, change), effect.gain)

    def _wait(self, seconds):
        """As a wait for a worker, which ends at the deadline."""
        allowed_s = may_wait_s(seconds)
        self.now_s += allowed_s
        if allowed_s < seconds:
            raise OutOfTime

    def total(self, candidate, field):
        return sum(getattr(self.effects[change.name], field) for change in candidate)

    def _timed(self, candidate):
        ms, busy = 10.0, self.races in self.busy_races
        for change in candidate:
            ms *= self.effects[change.name].time
        turns = [
            Turn(
                i,
                0,
                [ms * self._random.lognormvariate(0, 0.5 if busy else self.noise)],
                0,
                [],
                [0] * busy,
                cpu_ms=ms,
            )
            for i in range(8)
        ]
        case = Case("model", "cpu", threads=self.threads)
        peak_mb = 100 + self.total(candidate, "memory_mb")
        self._latest[candidate] = Measurement(
            case, Status.OK, turns=turns, peak_rss_mb=peak_mb, group=self.races
        )
        return self._latest[candidate]

    def cost_s(self, proposal):
        return self.effects[proposal.change.name].estimate_s

    def cost_to_confirm_s(self):
        return 2.0

    def check(self, proposal):
        self.order.append(proposal.change.name)
        self._wait((effect := self.effects[proposal.change.name]).seconds)
        if effect.crashes:
            raise WorkerError("it crashed")
        error = self.total(proposal.candidate, "error")
        return Quality(proposal.candidate, error, 9, score=losing(error / 2), chooses=True)

    def benchmark(self, best, rival, effort, fresh):
        self._wait(0.5)
        self.races += 1
        return self._timed(best), self._timed(rival)

    def validate(self, candidate):
        self._wait(0.5)
        error = self.total(candidate, "error") + self.total(candidate, "unseen_error")
        probe = VariationError("a mask", self.total(candidate, "probe_error"), 0)
        return Quality(candidate, error, 9, probes=(probe,), score=losing(error / 2))

    def confirm(self, best, seconds):
        try:
            return self.benchmark((), best, 1, True)
        except OutOfTime:
            return None

    def latest(self, candidate):
        return self._latest.get(candidate) or self._timed(candidate)

    def search(self, budget_s=60, trials=(), **limits):
        request, entries = TuneRequest("latency", **limits), list(trials)
        log, deadline = TrialLog(entries), Deadline(self.now_s + budget_s, lambda: self.now_s)
        explore(self, [self.propose], log, request, deadline)
        self.conclusion = conclude(self, log, request, deadline)
        result = TuneResult(0, winner=self.conclusion.winner or ())
        search = TuneRecording(request=request, log=entries, result=result)
        self.trials, self.rows = log.trials, {row.name: row for row in outcomes(search)}
        return [change.name for change in result.winner]


ERRORS = st.sampled_from([0, 0, 0.02, 0.04, 0.3])
EFFECTS = st.builds(
    Effect,
    time=st.floats(0.2, 2),
    error=ERRORS,
    unseen_error=ERRORS,
    probe_error=ERRORS,
    memory_mb=st.floats(-10, 60),
    seconds=st.floats(0, 200) | st.floats(0, 3),
    estimate_s=st.floats(0, 20),
    gain=st.floats(0.01, 1),
    crashes=st.sampled_from([False] * 4 + [True]),
    slot=st.sampled_from(["", "", "precision"]),
)


@settings(max_examples=300)
@given(
    st.lists(EFFECTS, max_size=7),
    st.floats(0, 60),
    st.sampled_from([None, 0, 0.05]),
    st.sampled_from([None, 95, 130]),
    st.sampled_from([None, 6, 15]),
    st.sampled_from([0, 0.2]),
    st.sets(st.integers(1, 12)),
)
def test_it_never_passes_its_deadline_or_returns_a_winner_over_its_limits(
    effects, budget_s, max_error, max_memory_mb, max_p95_ms, noise, busy_races
):
    subject = Pretender({f"fix{i}": each for i, each in enumerate(effects)}, noise, busy_races)
    subject.search(
        budget_s, max_error=max_error, max_memory_mb=max_memory_mb, max_p95_ms=max_p95_ms
    )
    assert subject.now_s <= budget_s + 1e-9
    assert subject.rows.keys() == subject.effects.keys()
    for row in subject.rows.values():
        assert not (row.status is Outcome.NO_GAIN and (row.ratio_high or 1) < 1)
    if (winner := subject.conclusion.winner) is not None:
        error = subject.total(winner, "error") + subject.total(winner, "unseen_error")
        assert error <= (1e-3 if max_error is None else max_error)
        assert subject.total(winner, "probe_error") <= max(max_error or 0, 2 * error)
        assert 100 + subject.total(winner, "memory_mb") <= (max_memory_mb or 1e9)
        slowest_ms = max(turn.calls_ms[0] for turn in subject.latest(winner).turns)
        assert slowest_ms <= (max_p95_ms or 1e9)


@given(st.lists(EFFECTS, max_size=7), st.sampled_from([0, 0.015]), st.sampled_from([None, 0.02]))
def test_a_winner_is_within_the_drop_and_within_the_error_if_both_are_set(
    effects, max_drop, max_error
):
    subject = Pretender({f"fix{i}": each for i, each in enumerate(effects)})
    subject.search(max_drop=max_drop, max_error=max_error)
    winner = subject.conclusion.winner
    error = subject.total(winner, "error") + subject.total(winner, "unseen_error")
    assert error / 2 <= max_drop and error <= (max_error or 1)


def test_the_most_gain_for_its_time_goes_first_and_gains_multiply():
    subject = Pretender(
        {"dear": Effect(estimate_s=9), "cheap": Effect(gain=0.1), "idle": Effect(1, gain=0.01)}
    )
    assert subject.search() == ["cheap", "dear"]
    assert subject.order == ["cheap", "dear", "idle"]
    assert (subject.rows["idle"].status, subject.conclusion.unconfirmed) == (Outcome.NO_GAIN, "")


def test_a_step_that_runs_away_is_stopped_and_leaves_time_for_the_rest():
    subject = Pretender({"runaway": Effect(seconds=101, gain=1), "good": Effect()})
    assert subject.search() == ["good"]
    assert subject.rows["runaway"].status is Outcome.INCONCLUSIVE


def test_what_does_not_fit_is_not_started_and_what_errs_is_not_timed():
    subject = Pretender({"long": Effect(estimate_s=59), "wrong": Effect(error=0.2)})
    assert subject.search(max_error=0.1) == []
    assert (subject.order, subject.rows["long"].reason) == (["wrong"], "--budget ran out")
    assert (subject.rows["wrong"].status, subject.rows["wrong"].turns) == (Outcome.OVER_LIMIT, [])


def test_noise_costs_one_trial_which_is_made_again():
    subject = Pretender({"modest": Effect(0.8)}, busy_races={1})
    assert subject.search() == ["modest"]
    assert [trial.status for trial in subject.trials] == [Outcome.INCONCLUSIVE, Outcome.KEPT]
    assert all(len(trial.turns) == len(trial.best_turns) == 8 for trial in subject.trials)


def test_a_machine_that_is_always_busy_still_gives_a_clear_winner():
    always = range(100)
    subject = Pretender({"clear": Effect(0.1), "modest": Effect(0.8)}, busy_races=always)
    assert subject.search() == ["clear"]
    assert subject.rows["modest"].status is Outcome.INCONCLUSIVE
    alone = Pretender({"modest": Effect(0.8)}, busy_races=always, threads=1)
    assert alone.search() == ["modest"] and "processor time" in alone.rows["modest"].reason


def test_a_winner_whose_confirmation_was_disturbed_is_handed_over_as_unconfirmed():
    subject = Pretender({"modest": Effect(0.7)}, busy_races={2})
    assert subject.search() == ["modest"]
    assert subject.conclusion.unconfirmed == "the machine was too noisy"


@pytest.mark.parametrize("seed", range(8))
def test_a_slight_gain_that_the_confirmation_does_not_show_is_not_handed_over(seed):
    subject = Pretender({"slight": Effect(0.92)})
    fresh = Pretender({"slight": Effect(0.99)}, noise=0.1)
    fresh._random.seed(seed)
    subject.confirm = lambda best, _: fresh.benchmark((), best, 1, True)
    assert subject.search() == []


def test_a_quicker_load_does_not_excuse_slower_calls():
    before, after = (replace(timed([10] * 8), load_ms=ms) for ms in (900, 100))
    noisy = replace(timed([8, 19] * 4), load_ms=100)
    verdicts = (judge_trial(before, x, TuneRequest("latency"), True, False) for x in (after, noisy))
    assert [verdict.status for verdict in verdicts] == [Outcome.KEPT, Outcome.INCONCLUSIVE]


def test_a_slight_gain_must_win_twice():
    subject = Pretender({"slight": Effect(0.92)})
    assert subject.search() == ["slight"]
    assert {turn.restart for turn in subject.trials[0].turns} == {0, 1}


def test_a_faster_change_takes_the_slot_of_a_slower_one():
    slow, quick = Effect(0.7, gain=0.9, slot="precision"), Effect(0.35, slot="precision")
    subject = Pretender({"slow": slow, "quick": quick})
    assert subject.search() == ["quick"]
    row = subject.rows["slow"]
    assert (row.status, round(row.ratio, 6), row.reason) == (
        Outcome.NO_GAIN,
        2,
        "it led until quick beat it",
    )


def test_a_named_fix_is_kept_without_a_verdict_but_not_if_it_is_slower():
    effects = {"idle": Effect(1), "harmful": Effect(2)}
    subject = Pretender(effects)
    assert subject.search(fixes=tuple(effects)) == ["idle"]
    assert subject.conclusion.unconfirmed == "no gain was established"


def test_two_rounds_or_a_processes_luck_do_not_overrule_a_named_fix():
    twice, slightly = Estimate(2, 1.9, 2.1), Estimate(1.1, 1.05, 1.15)
    assert overrules_fix(twice, rounds=3)
    assert not overrules_fix(twice, rounds=2) and not overrules_fix(slightly, rounds=20)


def test_a_resumed_search_repeats_no_settled_trial():
    effects = {"first": Effect(gain=0.9), "idle": Effect(1, gain=0.8), "last": Effect(estimate_s=9)}
    before, after = Pretender(effects), Pretender(effects)
    assert before.search(10) == ["first"]
    settled = [trial for trial in before.trials if trial.status is not Outcome.NOT_TRIED]
    assert (after.search(trials=settled), after.order) == (["first", "last"], ["last"])


def test_a_change_is_tried_again_after_a_winner_alters_the_picture():
    small, large = Change("small", "small"), Change("large", "large", alters_picture=True)

    def propose(history):
        for change, gain in ((small, 0.9), (large, 0.5)):
            if not in_slot(history.best, change.slot):
                yield Proposal(change, with_changes(history.best, change), gain)

    subject = Pretender({"small": Effect(1), "large": Effect()})
    subject.propose = propose
    subject.search()
    assert subject.order == ["small", "large", "small"]


def test_a_small_gain_does_not_take_the_time_that_a_large_one_needs():
    small = Effect(time=1, gain=0.1, estimate_s=2, seconds=2)
    large = Effect(gain=0.5, estimate_s=17, seconds=15)
    assert Pretender({"small": small, "large": large}).search(budget_s=20) == ["large"]
    roomy = Pretender({"small": small, "large": large})
    roomy.search(budget_s=60)
    assert roomy.order[:2] == ["small", "large"]


def test_a_change_on_an_overtaken_provider_must_first_catch_up():
    other, fix = Change("other", "provider"), Change("fix", "fix", "fix")
    history = TrialLog(
        [Trial(Change("other", "other"), Outcome.KEPT, ratio=0.8, candidate=(other,))]
    )
    on_best, behind = (Proposal(fix, with_changes(base, fix), 0.5) for base in ((other,), ()))
    assert history.expected_gain(on_best, True) == 0.5
    assert history.expected_gain(behind, True) == 1 - 0.5 / 0.8
