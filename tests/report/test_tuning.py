"""A tuned model or program opens with its answer, and shows one figure for one thing."""

from pathlib import Path
from types import SimpleNamespace

import pytest
from matplotlib.colors import to_hex
from msgspec.structs import replace

from onnxprof.commands.program_winners import _add_searches
from onnxprof.report.charts.styles import BAD, GOOD, GREY
from onnxprof.report.result import wrap
from onnxprof.report.summary import Tone
from onnxprof.results.program_validation import Edit
from onnxprof.results.recording import Source
from onnxprof.results.score import Score
from onnxprof.results.settings import Settings
from onnxprof.results.storage import read_recording
from onnxprof.results.tune import (
    OUT_OF_TIME,
    Change,
    Outcome,
    Removal,
    Trial,
    TuneRequest,
    TuneResult,
    with_changes,
)
from onnxprof.tuner.descriptions import description
from onnxprof.tuner.fixes import FIXES
from onnxprof.tuner.proposers import fix_change, setting
from tests.running import FIXTURES, disturbed, recorded, text_of, timed

INT8, GELU, ARENA = (
    fix_change(FIXES[k]) for k in ("int8_static", "gelu_approximation", "no_arena")
)
BEFORE = replace(timed([4.0] * 24, precision="fp32", opt="all"), peak_rss_mb=200.0)
AFTER = replace(
    timed([2.0] * 24, precision="int8", opt="all", fixes=("int8_static",)), peak_rss_mb=120.0
)


def score(drop, samples=100, against=""):
    return Score("top1", ("y",), 1.0, 1 - drop, samples, 0.1, 1.0, against)


def trial(change, status, ratio=None, *others, **fields):
    """Return a trial of `change` on top of `others`, whose ratio is known to within 5%."""
    ends = {"ratio_low": ratio / 1.05, "ratio_high": ratio * 1.05} if ratio else {}
    candidate = with_changes(others, change)
    return Trial(change, status, ratio=ratio, candidate=candidate, **ends, **fields)


def tuned(*measurements, log=(), winner=(), **fields):
    """Return a search whose original is the first measurement, and whose winner is the last."""
    result = TuneResult(0, len(measurements) - 1, winner=winner)
    fields = {"request": TuneRequest("latency", max_drop=0.01), "result": result} | fields
    recording = recorded(*measurements, kind="tune", log=list(log), **fields)._recording
    result = wrap(replace(recording, sources=[Source("model", "model.onnx")]))
    result._view.place_in(Path("out"))
    return result


def quantized(after=AFTER, before=BEFORE):
    return tuned(before, after, log=[trial(INT8, Outcome.KEPT, 0.5)], winner=(INT8,))


def tables_of(result):
    return [*result._summary.overview, *result._summary.details, *result._view.report_tables()]


def rows_of(result, title):
    (table,) = (table for table in tables_of(result) if table.title.startswith(title))
    headings = [heading.lstrip("<$") for heading in table.headings]
    return [dict(zip(headings, row, strict=True)) for row in table.rows]


def program(**validation):
    recording = read_recording(FIXTURES / "format-2/tune_program.json")
    return replace(recording, validation=replace(recording.validation, **validation))


def test_a_winner_opens_with_its_gain_its_accuracy_and_its_memory():
    after = replace(AFTER, output_error=0.01, error_samples=100, score=score(0, against="labels"))
    summary = quantized(after)._summary
    assert summary.answer == [
        "The model is now 2.00× as fast: 2.00 ms a call instead of 4.00.",
        "It was quantized to int8, and its accuracy stayed at 100%.",
    ]
    assert summary.tone is Tone.GOOD and "int8_static (quantize weights" in summary.evidence[0]
    assert "Peak memory is 120 MB instead of 200." in summary.evidence[1]


def test_a_loss_on_random_inputs_is_not_called_an_accuracy():
    summary = quantized(
        replace(AFTER, output_error=0.03, error_samples=0, score=score(0.03))
    )._summary
    assert summary.answer[1].endswith("its accuracy on real data is unknown.")
    assert "--inputs" in summary.steps[-1].text


def test_on_a_busy_machine_the_winner_has_one_latency_and_one_p95():
    busy = disturbed(replace(AFTER, turns=timed([2.0] * 8 + [9.0] * 16).turns), range(8, 24))
    result = quantized(busy)
    row = rows_of(result, "Before and after")[1]
    assert (result.best["latency_ms"], result.best["p95_ms"]) == (9, 9)
    assert (row["latency ms"], row["p95 ms"], row["undisturbed ms"]) == ("9.00", "9.00", "2.00")
    assert result._view.charts()[0].marks[1].text == "Tuned: 9.00 ms per call"
    # The speed-up is from the undisturbed calls, so the two medians would contradict it.
    assert result._summary.answer[0] == "The model is now 2.00× as fast."
    assert "is not exactly the ratio of the two median" in text_of(result)


def test_a_latency_from_another_moment_stands_beside_no_other():
    drifted = replace(AFTER, turns=timed([7.77] * 24).turns, group=1)
    log = [trial(INT8, Outcome.NOT_PROVEN, 0.5)]
    result = tuned(BEFORE, drifted, log=log, result=TuneResult(0, 0))
    assert rows_of(result, "Fixes that were tried")[0]["speed-up over the best so far"].startswith(
        "2.00×"
    )
    assert not any("7.77" in row for table in tables_of(result) for row in table.rows)

    late = TuneResult(0, 1, winner=(INT8,), unconfirmed=OUT_OF_TIME, out_of_time=True)
    result = tuned(BEFORE, drifted, log=[trial(INT8, Outcome.KEPT, 0.5)], result=late)
    assert [row["model"] for row in rows_of(result, "Measurements")] == ["tuned"]
    assert result._summary.tone is Tone.NEUTRAL and "unconfirmed" in result._summary.answer[0]


def test_a_change_is_slower_only_if_its_whole_interval_is():
    log = [trial(setting("threads", 1), Outcome.NO_GAIN, 1.8), trial(ARENA, Outcome.NO_GAIN, 1.03)]
    result = tuned(BEFORE, log=log)
    assert list(result.fixes["status"]) == ["slower", "no gain"]
    assert [row["result"] for row in rows_of(result, "Fixes that were")] == ["slower", "no gain"]
    (chart,) = result._view.charts()
    assert [to_hex(line.get_color()) for line in chart.axes[0].lines] == [GREY, BAD]
    # The search reads its own log, which has no such status.
    assert {trial.status for trial in result._recording.trials} == {Outcome.NO_GAIN}


def test_a_fix_shows_the_error_and_the_loss_that_it_adds():
    def errs(total, added, drop, samples=100):
        return {"output_error": total, "added_error": added, "score": score(drop, samples)}

    log = [
        trial(INT8, Outcome.KEPT, 0.5, **errs(0.03, 0.03, 0.004)),
        trial(GELU, Outcome.KEPT, 0.9, INT8, **errs(0.05, 0.02, 0.005)),
        trial(ARENA, Outcome.NO_GAIN, 1.0, INT8, GELU, **errs(0.05, None, 0.005)),
        trial(setting("opt", "basic"), Outcome.NO_GAIN, 1.0, INT8, **errs(0.03, 0, 0.02, 50)),
    ]
    result = tuned(BEFORE, AFTER, log=log, winner=log[1].candidate)
    assert [list(row.values())[:3] for row in rows_of(result, "Error that each fix adds")] == [
        ["int8_static", "0.03", "0.4%"],
        ["gelu_approximation", "0.02", "0.1%"],
        ["opt=basic", "0", ""],
    ]
    assert result.fixes.columns[-1] == "added_drop"
    assert list(result.fixes["added_drop"].dropna()) == pytest.approx([0.004, 0.001])
    assert list(result.fixes["quality_drop"][:2]) == pytest.approx([0.004, 0.005])


def test_a_point_of_the_pareto_front_leads_to_its_own_row_and_command():
    mixed = replace(INT8, name="int8_static_mixed")
    log = [
        trial(replace(mixed, error_share=0.5), Outcome.OVER_LIMIT, 0.25, score=score(0.05)),
        trial(mixed, Outcome.KEPT, 0.5, score=score(0.005)),
        trial(ARENA, Outcome.NO_GAIN, 1.0, mixed),
    ]
    result = tuned(BEFORE, AFTER, log=log, winner=(mixed,))
    commands = {row["trial"]: row["to use it"] for row in rows_of(result, "Pareto front")}
    assert commands == {f"trial {n}": f"onnxprof tune --resume out --take {n}" for n in (1, 2)}
    links = {mark.text.split(",")[0]: mark.link for mark in result._view.charts()[2].marks}
    assert links == {
        "Trial 1": {"name": "trial 1"},
        "Trial 2": {"name": "trial 2"},
        "Trial 3": {"inert": 1},
        "The original: 1× as fast": {"inert": 1},
    }


@pytest.mark.parametrize(
    ("status", "ratio", "said"),
    [
        (Outcome.NOT_TRIED, None, "was tried."),
        (Outcome.INCONCLUSIVE, None, "was measured."),
        (Outcome.INCONCLUSIVE, 0.625, "was confirmed. It looked 1.60× as fast."),
    ],
)
def test_the_answer_says_that_time_ran_out_and_how_to_go_on(status, ratio, said):
    log = [trial(ARENA, Outcome.NOT_TRIED, out_of_time=True)]
    log.append(trial(INT8, status, ratio, out_of_time=True))
    summary = tuned(BEFORE, log=log, settings=Settings(budget=40))._summary
    assert summary.answer[0] == (
        f"Time ran out before int8 quantization (int8_static) {said} There was no time for 1 "
        "other change either."
    )
    assert [step.code for step in summary.steps] == ["onnxprof tune --resume out --budget 80"]


def test_without_a_limit_the_next_step_is_to_allow_int8():
    log, command = [trial(INT8, Outcome.NOT_TRIED)], "onnxprof tune model.onnx"
    result = tuned(BEFORE, log=log, request=TuneRequest("latency"), command=command)
    assert [step.code for step in result._summary.steps] == [f"{command} --max-error 0.05"]


def test_every_fix_says_what_it_does_in_words_of_its_own():
    texts = [description(fix_change(fix)) for fix in FIXES.values()]
    assert all(text.endswith(".") and len(text) < 100 for text in texts)
    assert len(set(texts)) == len(texts)


def test_a_program_has_one_time_and_one_share():
    times = {"before_s": [16.6] * 3, "after_s": [10.0] * 3, "usual_s": 19.7, "busy_s": 14.2}
    result = wrap(program(**times, before_busy_s=[14.3] * 3, after_busy_s=[7.7] * 3))
    summary, chart = result._summary, result._view.charts()[0]
    assert (
        summary.answer[0] == "The program is now 1.66× as fast: it takes 10.0 s instead of 16.6 s."
    )
    assert "spends 86% of its 16.6 s" in text_of(result) and "19.7" not in text_of(result)
    assert [mark.text for mark in chart.marks] == [
        "Original: 16.6 s, 86% of it in its models",
        "Tuned: 10.0 s, 77% of it in its models",
    ]
    assert [to_hex(bar.get_facecolor()) for bar in chart.axes[0].patches[::2]] == [GREY, GOOD]
    assert result.program["before_s"][0] == pytest.approx(16.6)


def test_a_fix_that_was_taken_out_has_one_reason_everywhere():
    mixed, why = replace(INT8, name="int8_static_mixed"), "it gains too little"
    log = [
        trial(mixed, Outcome.KEPT, 0.95),
        trial(replace(mixed, error_share=0.5), Outcome.OVER_LIMIT, reason="it errs"),
        Removal(mixed, Outcome.NO_GAIN, why),
    ]
    recording = program(edits=[], before_s=[], after_s=[])
    recording.searches = [replace(recording.searches[0], log=log, result=TuneResult(0, 0))]
    result = wrap(recording)
    assert list(result.fixes.loc[0, ["status", "reason"]]) == ["no gain", why]
    assert rows_of(result, "Fixes that were tried on mlp")[0]["result"] == f"no gain: {why}"
    assert f"int8_static_mixed was taken out of mlp: {why}." in result._summary.notes


@pytest.mark.parametrize("is_edited", [False, True])
def test_a_model_that_gets_the_programs_settings_is_not_left_as_it_is(is_edited):
    recording = program(edits=[Edit("mlp", "", "", "", ["setting"])] * is_edited)
    (search,), (stats,) = recording.searches, recording.program.sessions
    model = SimpleNamespace(name="mlp", recording=search, stats=stats, changes=(), left_alone="why")
    _add_searches(recording, [model])
    how = "gets only the settings that all models get" if is_edited else "is left as it is"
    assert recording.notes[-1] == f"mlp {how}: why."


def test_each_change_to_the_code_names_its_model():
    edit = Edit("mlp", "mlp.onnx", "app.py:4", "best.onnx", ["options.x = 1"])
    kept = Trial(Change("threads=1", "threads", value=1), Outcome.KEPT)
    result = wrap(program(edits=[edit], trials=[kept], launch="python best.py app.py"))
    assert [list(row.values()) for row in rows_of(result, "To change your code")] == [
        ["mlp", "app.py:4", "Open best.onnx instead of mlp.onnx"],
        ["mlp", "app.py:4", "options.x = 1"],
    ]
    assert "threads=1 (use 1 thread); int8_smoothed (quantize" in result._summary.evidence[0]
    assert result._summary.steps[0].code == "python best.py app.py"


def test_a_run_gives_its_models_the_same_share_in_the_answer_and_the_table():
    recording = read_recording(FIXTURES / "format-4/run.json")
    stats = replace(recording.program.sessions[0], total_ms=500.0, load_ms=300.0)
    times = {"wall_ms": 1000.0, "inside_ms": 800.0, "elapsed_ms": 800.0, "side_by_side": 1}
    recording.program = replace(recording.program, sessions=[stats], **times)
    result = wrap(recording)
    assert result._summary.opening == (
        "The program took 1.00 s. It spent 80% of that loading and calling its model, and the "
        "rest outside ONNX Runtime."
    )
    rows = rows_of(result, "Where the program's time went")
    assert [row["share, with loads"] for row in rows] == ["80%", "20%"]


def test_a_search_whose_winner_has_a_pass_that_is_gone_is_still_shown():
    gone = Change("wider_groups", "wider_groups", "wider_groups", is_large=True)
    log = [trial(gone, Outcome.KEPT, 0.5), trial(gone, Outcome.NOT_TRIED, out_of_time=True)]
    assert "wider_groups" in text_of(tuned(BEFORE, AFTER, log=log, winner=(gone,)))
