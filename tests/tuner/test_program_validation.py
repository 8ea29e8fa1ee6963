"""How winners are validated on a program, with fake programs and an injected clock."""

from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from onnxprof.results.program_validation import ProgramValidation
from onnxprof.results.tune import Change, Outcome
from onnxprof.runtime.deadline import Deadline
from onnxprof.runtime.session_config import SessionConfig
from onnxprof.tuner.policy import POLICY
from onnxprof.tuner.program import baseline_runs
from onnxprof.tuner.program.export import Original, Swap
from onnxprof.tuner.program.runner import ProgramRun
from onnxprof.tuner.program.validation import ProgramValidator

PLAIN = SessionConfig(Path())
FIXES = ("int8_smoothed", "einsum", "cut_padding")
NO_SPINNING = ("no_spinning", {"no_spinning": "1"})


class Model:
    """Each of its changes is a session option of that name."""

    can_swap = True

    def __init__(self, name, fixes, original=None):
        self.name, self.changes = name, tuple(Change(fix, fix, fix) for fix in fixes)
        self.original = original or Original(name, "", 0, "", {}, [])

    def swap(self, candidate=None):
        swap, made = (
            Swap(self.original, PLAIN, PLAIN),
            self.changes if candidate is None else candidate,
        )
        return swap.with_options({change.name: "1" for change in made})

    def suspects(self):
        return [(1, change) for change in self.changes]

    def go_without(self, change, reason, _deadline=None, status=Outcome.OVER_LIMIT):
        self.changes = tuple(other for other in self.changes if other != change)
        self.refusal = status, reason

    @property
    def lossy_changes(self):
        return [change for change in self.changes if "int8" in change.name]

    def keep_exact_only(self, reason, status=Outcome.OVER_LIMIT):
        for change in self.lossy_changes:
            self.go_without(change, reason, status=status)

    def drop(self, reason, status):
        self.changes, self.refusal = (), (status, reason)


class Program:
    """It takes 10 s, times the factor of each change. The `breaking` ones alter its output."""

    printed_more = False

    def __init__(self, breaking=(), factors=None, lines=1, luck=()):
        """`luck` has a further factor for each of the next runs."""
        self.breaking, self.factors, self.lines = set(breaking), factors or {}, lines
        self.runs, self.now, self.last, self.luck = 1, 0.0, (), iter(luck)

    @property
    def ended_unchanged(self):
        return not self.last

    def ran(self, seconds=10.0, wrong=False):
        answers = "".join(f"{'dog' if wrong else 'cat'} {n * 7 % 5}\n" for n in range(self.lines))
        return ProgramRun(seconds, f"{answers}took {self.now} s", busy_s=seconds / 2)

    def run(self, swaps=(), checked=False):
        made = changes(swaps)
        seconds, self.runs, self.last = 10.0 * next(self.luck, 1), self.runs + 1, swaps
        for _, fix in made:
            seconds *= self.factors.get(fix, 0.9)
        self.now += seconds
        return self.ran(seconds, made & self.breaking)


def changes(swaps):
    return {(swap.original.name, fix) for swap in swaps for fix in swap.after.session_options}


def validated(program, models, seconds=1e4, settings=(), **limits):
    deadline = Deadline(seconds, lambda: program.now)
    validator = ProgramValidator(
        program, models, ProgramValidation(**limits), deadline, program.ran(), list(settings)
    )
    validator.repeat()
    validator.validate()
    return validator


def test_later_winners_are_only_validated_if_none_was_accepted():
    model, program = Model("a", ["einsum"]), Program([("a", "einsum")])
    validator = validated(program, [model])
    assert not validator.accepted and validator.may_try_again
    model.changes = Model("a", ["cut_padding"]).changes
    validator.validate()
    assert changes(validator.accepted) == {("a", "cut_padding")} and not validator.may_try_again


@given(
    st.lists(st.sets(st.sampled_from(FIXES)), min_size=1, max_size=6),
    st.integers(0, 900),
    st.data(),
)
def test_no_change_that_breaks_the_answers_is_exported(fixes, seconds, data):
    models = [Model(str(index), sorted(names)) for index, names in enumerate(fixes)]
    every = sorted(changes(model.swap() for model in models))
    program = Program(data.draw(st.sets(st.sampled_from(every))) if every else ())
    validator = validated(program, models, seconds, [NO_SPINNING])
    assert not changes(validator.accepted) & program.breaking
    assert program.runs <= POLICY.most_runs and not program.last
    assert bool(validator.accepted) == bool(validator.validation.after_s)
    if not program.breaking:
        assert changes(validator.accepted) >= set(every)
        assert program.now <= max(seconds, 10 * 4)


@pytest.mark.parametrize("culprit", [(name, fix) for name in "ab" for fix in FIXES[:2]])
def test_only_the_change_that_did_it_is_taken_out(culprit):
    models = [Model(name, FIXES[:2]) for name in "ab"]
    every = changes(model.swap() for model in models)
    assert changes(validated(Program([culprit]), models).accepted) == every - {culprit}


@pytest.mark.parametrize("seconds", [0, 1e4])
@pytest.mark.parametrize("factor", [1, 1.02, 1.05])
def test_winners_that_show_no_gain_are_not_exported(seconds, factor):
    model = Model("a", ["einsum"])
    assert not validated(Program(factors={"einsum": factor}), [model], seconds).accepted
    # Without time, there are too few runs for an interval.
    is_slower = seconds and factor == 1.05
    assert model.refusal[0] is (Outcome.SLOWER if is_slower else Outcome.NO_GAIN)


def test_past_the_deadline_a_program_that_keeps_breaking_is_given_up():
    models = [Model("a", FIXES)]
    program = Program(changes([models[0].swap()]))
    assert not validated(program, models, 0).accepted and program.runs <= 7


@pytest.mark.parametrize(("lines", "kept"), [(100, False), (400, True)])
def test_a_lossy_winner_needs_enough_unchanged_lines_to_bound_their_share(lines, kept):
    model = Model("a", FIXES[:2])
    accepted = changes(validated(Program(lines=lines), [model], max_drop=0.01).accepted)
    assert (("a", "int8_smoothed") in accepted) == kept and ("a", "einsum") in accepted
    assert kept or (
        model.refusal[0] is Outcome.NOT_PROVEN and "about 330 lines" in model.refusal[1]
    )


@pytest.mark.parametrize("fixes", [[], ["einsum"]])
@pytest.mark.parametrize(("factor", "kept"), [(0.8, True), (0.99, False), (1.1, False)])
def test_a_setting_for_the_whole_program_must_win_clearly(fixes, factor, kept):
    validator = validated(
        Program(factors={"no_spinning": factor}), [Model("a", fixes)], settings=[NO_SPINNING]
    )
    assert (("a", "no_spinning") in changes(validator.accepted)) == kept


def test_the_pairs_that_chose_a_setting_are_not_those_that_report_its_gain():
    # After the second run come two pairs, in which the setting is lucky.
    program = Program(factors={"no_spinning": 0.9}, luck=[1, *[0.5, 1] * 2])
    validation = validated(program, [Model("a", [])], settings=[NO_SPINNING]).validation
    assert validation.trials[0].ratio == pytest.approx(0.45)
    assert set(validation.after_s) == {9} and set(validation.before_s) == {10}


def test_timing_stops_once_the_ratio_is_known_and_goes_on_while_it_is_not():
    steady = validated(Program(), [Model("a", ["einsum"])]).validation
    noisy = validated(Program(luck=[1, 1, *[0.5, 1, 0.8, 1] * 4]), [Model("a", ["einsum"])])
    assert len(steady.after_s) == POLICY.program_stop.rounds
    assert len(noisy.validation.after_s) == POLICY.most_pairs


def test_each_run_with_the_winners_is_compared_once():
    with mock.patch.object(baseline_runs, "difference", wraps=baseline_runs.difference) as compared:
        found = validated(Program(), [Model("a", FIXES)], max_drop=0.99).validation
    assert found.after_s and compared.call_count == 1 + len(found.after_s)


class Altered(Program):
    """Its runs with the winners have these fields."""

    def __init__(self, **fields):
        super().__init__()
        self.fields = fields

    def run(self, swaps=(), checked=False):
        return replace(super().run(swaps), **self.fields if swaps else {})


@pytest.mark.parametrize(
    ("fields", "status", "reason"),
    [
        ({"missed": ("a",)}, Outcome.FAILED, "did not open it in the same way"),
        ({"check_failure": "failed"}, Outcome.OVER_LIMIT, "with it, --check failed"),
    ],
)
def test_a_winner_that_was_not_opened_or_fails_the_check_is_dropped(fields, status, reason):
    model = Model("a", ["einsum"])
    assert not validated(Altered(**fields), [model], check="test").accepted
    assert model.refusal[0] is status and reason in model.refusal[1]


@pytest.mark.parametrize(("limits", "kept"), [({}, True), ({"max_drop": 0.01}, False)])
def test_a_check_replaces_the_comparison_unless_max_drop_limits_that(limits, kept):
    program, models = Program([("a", "einsum")]), [Model("a", ["einsum"])]
    assert bool(validated(program, models, check="test", **limits).accepted) == kept
