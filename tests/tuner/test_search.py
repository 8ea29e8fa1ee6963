"""The search's policy, on an injected clock and a simulated subject."""

import copy
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from onnxprof.bench.statistics import Estimate
from onnxprof.results.recording import TuneRecording
from onnxprof.results.tune import (
    Change,
    Outcome,
    Removal,
    Reopening,
    Trial,
    TuneRequest,
    Withdrawal,
    in_slot,
    standing_trials,
    with_changes,
)
from onnxprof.tuner.pareto_front import fastest_unproven, points
from onnxprof.tuner.trial_log import Proposal, TrialLog
from onnxprof.tuner.verdicts import judge_trial, overrules_fix
from tests.running import timed
from tests.tuner.simulation import SimulatedSubject, TrueEffect

ERRORS = st.sampled_from([0, 0, 0.02, 0.04, 0.3])
EFFECTS = st.builds(
    TrueEffect,
    time=st.floats(0.2, 2),
    error=ERRORS,
    unseen_error=ERRORS,
    variation_error=ERRORS,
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
    effects, budget_s, max_error, max_memory_mb, max_p95_ms, noise, busy_benchmarks
):
    subject = SimulatedSubject(
        {f"fix{i}": effect for i, effect in enumerate(effects)}, noise, busy_benchmarks
    )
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
        assert subject.total(winner, "variation_error") <= max(max_error or 0, 2 * error)
        assert 100 + subject.total(winner, "memory_mb") <= (max_memory_mb or 1e9)
        slowest_ms = max(turn.calls_ms[0] for turn in subject.latest(winner).turns)
        assert slowest_ms <= (max_p95_ms or 1e9)


@given(st.lists(EFFECTS, max_size=7), st.sampled_from([0, 0.015]), st.sampled_from([None, 0.02]))
def test_a_winner_is_within_the_drop_and_within_the_error_if_both_are_set(
    effects, max_drop, max_error
):
    subject = SimulatedSubject({f"fix{i}": effect for i, effect in enumerate(effects)})
    subject.search(max_drop=max_drop, max_error=max_error)
    winner = subject.conclusion.winner
    error = subject.total(winner, "error") + subject.total(winner, "unseen_error")
    assert error / 2 <= max_drop and error <= (max_error or 1)


def test_the_most_gain_for_its_time_goes_first_and_gains_multiply():
    subject = SimulatedSubject(
        {
            "dear": TrueEffect(estimate_s=9),
            "cheap": TrueEffect(gain=0.1),
            "idle": TrueEffect(1, gain=0.01),
        }
    )
    assert subject.search() == ["cheap", "dear"]
    assert subject.order == ["cheap", "dear", "idle"]
    assert (subject.rows["idle"].status, subject.conclusion.unconfirmed) == (Outcome.NO_GAIN, "")


def test_a_step_that_runs_away_is_stopped_and_leaves_time_for_the_rest():
    subject = SimulatedSubject({"runaway": TrueEffect(seconds=101, gain=1), "good": TrueEffect()})
    assert subject.search() == ["good"]
    assert subject.rows["runaway"].status is Outcome.INCONCLUSIVE


@pytest.mark.parametrize(("gain", "winners"), [(0.3, ["fix"]), (0.08, [])])
def test_only_a_change_that_promises_much_may_use_the_reserved_time(gain, winners):
    subject = SimulatedSubject({"fix": TrueEffect(gain=gain)})
    assert subject.search(60, reserve_s=60) == winners


def test_what_errs_is_not_timed():
    subject = SimulatedSubject({"wrong": TrueEffect(error=0.2)})
    assert subject.search(max_error=0.1) == []
    assert (subject.rows["wrong"].status, subject.rows["wrong"].turns) == (Outcome.OVER_LIMIT, [])


@given(st.lists(EFFECTS, min_size=1, max_size=7), st.floats(3, 60), st.sampled_from([None, 0.2]))
def test_it_never_ends_early_with_a_change_untried(effects, budget_s, short_s):
    subject = SimulatedSubject({f"fix{i}": x for i, x in enumerate(effects)}, short_s=short_s)
    subject.search(budget_s)
    if any(row.lacked_time for row in subject.rows.values()):
        assert subject.now_s >= budget_s - subject.cost_to_confirm_s() - 1e-9


def test_every_exact_change_gets_a_short_trial_and_the_winners_share_one_full_trial():
    effects = {"a": TrueEffect(0.5), "b": TrueEffect(0.8), "idle": TrueEffect(1, gain=0.01)}
    subject = SimulatedSubject(effects, short_s=0.1)
    assert subject.search() == ["a", "b"]
    assert (subject.short_order, subject.order) == (["a", "b", "idle"], ["a"])
    assert subject.rows["a"].reason == "timed together with b"
    assert subject.rows["b"].reason == "confirmed together with a"
    assert (subject.rows["idle"].status, subject.rows["idle"].short) == (Outcome.NO_GAIN, True)


@pytest.mark.parametrize("wrong", "ab")
def test_a_wrong_finalist_is_not_held_against_those_that_were_tried_with_it(wrong):
    times = {"a": 0.5, "b": 0.8}
    effects = {x: TrueEffect(time, unseen_error=0.1 * (x == wrong)) for x, time in times.items()}
    subject = SimulatedSubject(effects, short_s=0.1)
    assert subject.search() == [name for name in times if name != wrong]
    assert subject.rows[wrong].status is Outcome.OVER_LIMIT


def test_exact_changes_go_before_a_lossy_one_that_promises_more():
    lossy, exact = TrueEffect(0.3, error=0.01, gain=0.9), TrueEffect(0.8, gain=0.1, estimate_s=5)
    subject = SimulatedSubject({"int8_static": lossy, "einsum": exact}, short_s=0.1)
    assert subject.search(max_error=0.05) == ["einsum", "int8_static"]
    assert subject.order == ["einsum", "int8_static"]


def test_on_a_busy_machine_a_gain_in_the_short_trial_is_not_lost():
    subject = SimulatedSubject({"modest": TrueEffect(0.8)}, busy_benchmarks=range(9), short_s=0.1)
    assert subject.search() == ["modest"]


def test_a_finalist_for_which_no_time_is_left_is_reported_as_such():
    subject = SimulatedSubject({"late": TrueEffect(estimate_s=3)}, short_s=8)
    assert subject.search(10) == []
    assert (subject.rows["late"].out_of_time, subject.rows["late"].ratio) == (True, 0.5)


def test_a_quantizer_that_displaces_a_pass_with_variants_is_not_tried_for_ever():
    tiled = Change("winograd", "winograd", is_large=True, variants=(("conv", "tiles"),))
    lost = Trial(COARSE, Outcome.NO_GAIN, ratio=1.1, candidate=(COARSE,))
    log = TrialLog([kept(tiled), lost])
    assert not log.expected_gain(Proposal(COARSE, with_changes(log.best, COARSE), 0.5), True)


def test_a_finalist_outlives_the_removal_of_the_change_whose_trial_it_shared():
    short = Trial(EXACT, Outcome.INCONCLUSIVE, ratio=0.8, candidate=(EXACT,), short=True)
    log = TrialLog([short, kept(FINE, EXACT), Removal(FINE, Outcome.OVER_LIMIT, "broke it")])
    assert (log.best, log.speed_up) == ((EXACT,), 1.25)


def test_a_refused_candidate_does_not_keep_the_ratio_of_its_short_trial():
    subject = SimulatedSubject({"int8_static": TrueEffect(error=0.2)}, short_s=0.1)
    subject.search(max_error=0.1)
    assert [(trial.status, trial.ratio) for trial in subject.trials] == [(Outcome.OVER_LIMIT, None)]


def test_a_candidate_whose_outputs_were_never_checked_is_not_on_the_pareto_front():
    log = [Trial(COARSE, Outcome.INCONCLUSIVE, ratio=0.5, candidate=(COARSE,), short=True)]
    assert not points(TuneRecording(request=TuneRequest("latency"), log=log))


def test_noise_costs_one_trial_which_is_made_again():
    subject = SimulatedSubject({"modest": TrueEffect(0.8)}, busy_benchmarks={1})
    assert subject.search() == ["modest"]
    assert [trial.status for trial in subject.trials] == [Outcome.INCONCLUSIVE, Outcome.KEPT]
    assert all(len(trial.turns) == len(trial.best_turns) == 8 for trial in subject.trials)


def test_a_machine_that_is_always_busy_still_gives_a_clear_winner():
    always = range(100)
    subject = SimulatedSubject(
        {"clear": TrueEffect(0.1), "modest": TrueEffect(0.8)}, busy_benchmarks=always
    )
    assert subject.search() == ["clear"]
    assert subject.rows["modest"].status is Outcome.INCONCLUSIVE
    alone = SimulatedSubject({"modest": TrueEffect(0.8)}, busy_benchmarks=always, threads=1)
    assert alone.search() == ["modest"] and "processor time" in alone.rows["modest"].reason


def test_a_winner_whose_confirmation_was_disturbed_is_exported_as_unconfirmed():
    subject = SimulatedSubject({"modest": TrueEffect(0.7)}, busy_benchmarks={2})
    assert subject.search() == ["modest"]
    assert subject.conclusion.unconfirmed == "the machine was too noisy"


@pytest.mark.parametrize("seed", range(8))
def test_a_slight_gain_that_the_confirmation_does_not_show_is_not_exported(seed):
    subject = SimulatedSubject({"slight": TrueEffect(0.92)})
    fresh = SimulatedSubject({"slight": TrueEffect(0.99)}, noise=0.1)
    fresh._random.seed(seed)
    subject.confirm = lambda best, _: fresh.benchmark((), best, 1, True)
    assert subject.search() == []


def test_a_quicker_load_does_not_excuse_slower_calls():
    before, after = (replace(timed([10] * 8), load_ms=ms) for ms in (900, 100))
    noisy = replace(timed([8, 19] * 4), load_ms=100)
    verdicts = (judge_trial(before, x, TuneRequest("latency"), True, False) for x in (after, noisy))
    assert [verdict.status for verdict in verdicts] == [Outcome.KEPT, Outcome.INCONCLUSIVE]


def test_a_slight_gain_must_win_twice():
    subject = SimulatedSubject({"slight": TrueEffect(0.92)})
    assert subject.search() == ["slight"]
    assert {turn.restart for turn in subject.trials[0].turns} == {0, 1}


def test_a_faster_change_takes_the_slot_of_a_slower_one():
    slow, quick = TrueEffect(0.7, gain=0.9, slot="precision"), TrueEffect(0.35, slot="precision")
    subject = SimulatedSubject({"slow": slow, "quick": quick})
    assert subject.search() == ["quick"]
    row = subject.rows["slow"]
    assert (row.status, round(row.ratio, 6), row.reason) == (
        Outcome.SLOWER,
        2,
        "it was the best until quick beat it",
    )


def test_a_named_fix_is_kept_without_a_verdict_but_not_if_it_is_slower():
    effects = {"idle": TrueEffect(1), "harmful": TrueEffect(2)}
    subject = SimulatedSubject(effects)
    assert subject.search(fixes=tuple(effects)) == ["idle"]
    assert subject.conclusion.unconfirmed == "no gain was established"


def test_two_rounds_or_a_processes_luck_do_not_overrule_a_named_fix():
    twice, slightly = Estimate(2, 1.9, 2.1), Estimate(1.1, 1.05, 1.15)
    assert overrules_fix(twice, rounds=3)
    assert not overrules_fix(twice, rounds=2) and not overrules_fix(slightly, rounds=20)


def test_a_resumed_search_repeats_no_settled_trial():
    effects = {
        "first": TrueEffect(gain=0.9),
        "idle": TrueEffect(1, gain=0.8),
        "last": TrueEffect(estimate_s=9, seconds=9),
    }
    before, after = SimulatedSubject(effects), SimulatedSubject(effects)
    assert before.search(10) == ["first"]
    settled = [trial for trial in before.trials if not trial.out_of_time]
    assert (after.search(trials=settled), after.order) == (["first", "last"], ["last"])


def test_a_change_is_tried_again_after_a_large_change_wins():
    small, large = Change("small", "small"), Change("large", "large", is_large=True)

    def propose():
        for change, gain in ((small, 0.9), (large, 0.5)):
            if not in_slot(subject.log.best, change.slot):
                yield Proposal(change, with_changes(subject.log.best, change), gain)

    subject = SimulatedSubject({"small": TrueEffect(1), "large": TrueEffect()})
    subject.propose = propose
    subject.search()
    assert subject.order == ["small", "large", "small"]


def test_a_small_gain_does_not_take_the_time_that_a_large_one_needs():
    small = TrueEffect(time=1, gain=0.1, estimate_s=2, seconds=2)
    large = TrueEffect(gain=0.5, estimate_s=17, seconds=15)
    assert SimulatedSubject({"small": small, "large": large}).search(budget_s=20) == ["large"]
    roomy = SimulatedSubject({"small": small, "large": large})
    roomy.search(budget_s=60)
    assert roomy.order[:2] == ["small", "large"]


def test_a_change_on_an_overtaken_provider_must_first_catch_up():
    other, fix = Change("other", "provider"), Change("fix", "fix", "fix")
    log = TrialLog([Trial(Change("other", "other"), Outcome.KEPT, ratio=0.8, candidate=(other,))])
    on_best, behind = (Proposal(fix, with_changes(base, fix), 0.5) for base in ((other,), ()))
    assert log.expected_gain(on_best, True) == 0.5
    assert log.expected_gain(behind, True) == 1 - 0.5 / 0.8


def kept(change, *others):
    return Trial(change, Outcome.KEPT, ratio=0.5, candidate=with_changes(others, change))


EXACT = Change("exact", "exact")
FINE, COARSE = Change("fine", "precision"), Change("coarse", "precision")


def standing(*entries):
    return [(trial.name, trial.status, trial.candidate) for trial in standing_trials(entries)]


@pytest.mark.parametrize("seed", range(5))
def test_the_log_only_grows_and_saves_after_each_entry(seed):
    choices = [kept(FINE), kept(EXACT, FINE), kept(COARSE, EXACT), Withdrawal("wrong")]
    choices += [Trial(EXACT, Outcome.NOT_TRIED), Trial(FINE, Outcome.NOT_PROVEN), Reopening(True)]
    choices += [Removal(change, Outcome.OVER_LIMIT, "broke it") for change in (COARSE, EXACT)]
    added, entries, saved = random.Random(seed).choices(choices, k=25), [], []
    pristine = copy.deepcopy(added)
    log = TrialLog(entries, lambda: saved.append(copy.deepcopy(entries)))
    for entry in added:
        log.add(entry)
        assert log.trials == TrialLog(saved[-1]).trials
    assert saved == [pristine[:count] for count in range(1, 26)]
    assert log.trials != [entry for entry in added if isinstance(entry, Trial)]


def test_each_withdrawal_fails_the_best_and_the_one_before_leads_again():
    log = TrialLog([kept(FINE), kept(EXACT, FINE), Trial(COARSE, Outcome.NO_GAIN)])
    log.add(Withdrawal("wrong"))
    assert [(trial.status, trial.reason) for trial in log.trials] == [
        (Outcome.KEPT, ""),
        (Outcome.FAILED, "wrong"),
        (Outcome.NO_GAIN, ""),
    ]
    assert (log.best, log.speed_up) == ((FINE,), 2)
    for _ in range(2):
        log.add(Withdrawal("wrong too"))
        assert (log.best, len(log.trials)) == ((), 3)


@pytest.mark.parametrize(
    ("status", "faulty"), [(Outcome.OVER_LIMIT, True), (Outcome.NOT_PROVEN, False)]
)
def test_a_removal_brings_back_the_change_that_had_been_beaten(status, faulty):
    entries = [kept(FINE), kept(COARSE), kept(EXACT, COARSE), Removal(COARSE, status, "broke it")]
    assert standing(*entries) == [
        ("fine", Outcome.KEPT, (FINE,)),
        ("coarse", status, (COARSE,)),
        ("exact", Outcome.KEPT, (EXACT, FINE)),
    ]
    removed = standing_trials(entries)[1]
    assert (removed.reason, removed.taken_out, removed.faulty) == ("broke it", True, faulty)


@pytest.mark.parametrize("later", [(COARSE, EXACT), (FINE,)], ids=["beside it", "in its place"])
def test_a_removal_leaves_the_speed_of_what_was_timed_against_the_removed_change(later):
    unproven = Trial(later[-1], Outcome.NOT_PROVEN, ratio=0.8, candidate=with_changes((), *later))
    log = [kept(COARSE), unproven, Removal(COARSE, Outcome.OVER_LIMIT, "broke it")]
    search = TuneRecording(request=TuneRequest("latency"), log=log)
    assert fastest_unproven(search).speed == pytest.approx(2 / 0.8)


def test_a_change_that_outlives_a_removal_keeps_only_its_own_gain():
    log = [kept(COARSE), kept(EXACT, COARSE), Removal(COARSE, Outcome.OVER_LIMIT, "broke it")]
    (point,) = points(TuneRecording(request=TuneRequest("latency"), log=log))
    assert (point.trial.candidate, point.speed) == ((EXACT,), 2)


def test_a_removed_change_that_came_with_another_gets_a_trial_of_its_own():
    assert standing(kept(FINE, EXACT), Removal(EXACT, Outcome.FAILED, "broke it")) == [
        ("fine", Outcome.KEPT, (FINE,)),
        ("exact", Outcome.FAILED, (EXACT, FINE)),
    ]


def test_a_reopening_forgets_only_what_was_untried_or_lacked_samples():
    unproven, untried = Trial(FINE, Outcome.NOT_PROVEN), Trial(COARSE, Outcome.NOT_TRIED)
    settled = [kept(EXACT), replace(unproven, refuted=True), replace(unproven, taken_out=True)]
    entries = [*settled, unproven, untried]
    assert standing_trials([*entries, Reopening()]) == [*settled, unproven]
    assert standing_trials([*entries, Reopening(retries_unproven=True)]) == settled
    assert standing_trials([Reopening(retries_unproven=True), *entries]) == entries


def test_a_failed_validation_makes_only_later_ones_stricter():
    log = TrialLog([kept(FINE), Trial(COARSE, Outcome.NOT_PROVEN, refuted=True)])
    assert (log.risk((FINE,)), log.risk((COARSE,))) == (0.04, 0.005)
