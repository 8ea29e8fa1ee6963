"""The policy of the proof, on fake programs and an injected clock."""

from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from onnxprof.measure.deadline import Deadline
from onnxprof.measure.session_config import SessionConfig
from onnxprof.program.handing_over import Original, Swap
from onnxprof.program.runner import Ran
from onnxprof.results.proof import Proof
from onnxprof.results.search import Change
from onnxprof.search.proving import MOST_RUNS, Prover

PLAIN = SessionConfig(Path())
FIXES = ("int8_smoothed", "einsum", "cut_padding")
NO_SPINNING = ("no_spinning", {"no_spinning": "1"})


class Model:
    """Each of its changes is a session option of that name."""

    can_swap, padding_change = True, None

    def __init__(self, name, fixes):
        self.name, self.changes = name, tuple(Change(fix, fix, fix) for fix in fixes)

    def swap(self, less=None):
        swap = Swap(Original(self.name, "", 0, "", {}, []), PLAIN, PLAIN)
        return swap.with_options({each.name: "1" for each in self.changes if each != less})

    def suspects(self):
        return [(1, each) for each in self.changes]

    def go_without(self, change, *_):
        self.changes = tuple(each for each in self.changes if each != change)

    def drop(self, *_):
        self.changes = ()


class Program:
    """It takes 10 s, times the factor of each change. The `breaking` ones alter its output."""

    def __init__(self, breaking=(), factors=None, unread=()):
        self.breaking, self.factors, self.unread = set(breaking), factors or {}, unread
        self.runs, self.now, self.last = 1, 0.0, ()

    @property
    def ended_unchanged(self):
        return not self.last

    def timed(self):
        return self.run(), 5.0, 100

    def run(self, swaps=(), spoil=False, checked=False):
        made = changes(swaps)
        seconds, self.runs, self.last = 10.0, self.runs + 1, swaps
        for _, fix in made:
            seconds *= self.factors.get(fix, 0.9)
        self.now += seconds
        wrong = made & self.breaking or (spoil and swaps[0].original.name not in self.unread)
        return Ran(seconds, f"{'dog' if wrong else 'cat'}\ntook {self.now} s")


def changes(swaps):
    return {(each.original.name, fix) for each in swaps for fix in each.after.session_options}


def proved(program, models, seconds=1e4, settings=()):
    deadline = Deadline(seconds, lambda: program.now)
    prover = Prover(program, models, Proof(), deadline, Ran(10, "cat\ntook 0 s"), list(settings))
    prover.repeat(100)
    prover.prove()
    return prover


@given(
    st.lists(st.sets(st.sampled_from(FIXES)), min_size=1, max_size=6),
    st.integers(0, 900),
    st.data(),
)
def test_no_change_that_breaks_the_answers_is_handed_over(fixes, seconds, data):
    models = [Model(str(index), sorted(each)) for index, each in enumerate(fixes)]
    every = sorted(changes(model.swap() for model in models))
    program = Program(data.draw(st.sets(st.sampled_from(every))) if every else ())
    prover = proved(program, models, seconds, [NO_SPINNING])
    assert not changes(prover.held) & program.breaking
    assert program.runs <= MOST_RUNS and not program.last
    assert bool(prover.held) == bool(prover.proof.after_s)
    if not program.breaking:
        assert changes(prover.held) >= set(every)
        assert program.now <= max(seconds, 10 * (len(models) + 3))


@pytest.mark.parametrize("culprit", [(name, fix) for name in "ab" for fix in FIXES[:2]])
def test_only_the_change_that_did_it_is_taken_out(culprit):
    models = [Model(name, FIXES[:2]) for name in "ab"]
    every = changes(model.swap() for model in models)
    assert changes(proved(Program([culprit]), models).held) == every - {culprit}


@pytest.mark.parametrize("seconds", [0, 1e4])
def test_winners_that_slow_the_program_are_not_handed_over(seconds):
    assert not proved(Program(factors={"einsum": 1.05}), [Model("a", ["einsum"])], seconds).held


def test_past_the_deadline_a_program_that_keeps_breaking_is_given_up():
    models = [Model("a", FIXES)]
    program = Program(changes([models[0].swap()]))
    assert not proved(program, models, 0).held and program.runs <= 7


@pytest.mark.parametrize(("unread", "kept"), [("", True), ("a", False)])
def test_padded_outputs_only_change_if_the_output_would_show_it(unread, kept):
    model = Model("a", ["cut_padding"])
    model.padding_change = model.changes[0]
    assert bool(proved(Program(unread=unread), [model]).held) == kept


@pytest.mark.parametrize("fixes", [[], ["einsum"]])
@pytest.mark.parametrize(("factor", "kept"), [(0.8, True), (0.98, False), (1.1, False)])
def test_a_setting_for_the_whole_program_must_win_clearly(fixes, factor, kept):
    prover = proved(
        Program(factors={"no_spinning": factor}), [Model("a", fixes)], settings=[NO_SPINNING]
    )
    assert (("a", "no_spinning") in changes(prover.held)) == kept


def test_each_changed_model_is_spoiled_by_itself():
    prover = proved(Program(unread="b"), [Model("a", FIXES), Model("b", FIXES), Model("c", [])])
    assert prover.proof.witnesses == {"a": ["output"], "b": []}
