"""Results of earlier formats, in the shapes that no fixture has."""

import json
from pathlib import Path

import pytest

import onnxprof
from onnxprof.errors import InputError
from onnxprof.inputs.sources.zoo import sha256
from onnxprof.results.completeness import is_complete, mark_cut_short
from onnxprof.results.measurement import Status
from onnxprof.results.settings import Settings
from onnxprof.results.storage import encode, read_recording
from onnxprof.results.tune import Change, Outcome, TuneResult
from onnxprof.tuner.fixes import FIXES, precision_of
from onnxprof.tuner.saved_search import resumed
from tests import graphs
from tests.running import FIXTURES, text_of

OUT_OF_TIME = "--budget ran out"


def saved(name):
    return json.loads((FIXTURES / f"format-{name}.json").read_text())


def opened(document):
    """Save the document in the folder `old`, and read it."""
    Path("old").mkdir(exist_ok=True)
    Path("old/profile.json").write_text(json.dumps(document))
    return read_recording(Path("old"))


def attempt(fix, status, **fields):
    return {"fix": fix, "layers": [], "status": status} | fields


def search_with(*attempts):
    document = saved("2/tune")
    document["search"]["attempts"] = list(attempts)
    return document


def rows(*columns):
    return onnxprof.load("old").fixes[list(columns)].fillna("").values.tolist()


@pytest.mark.parametrize("name", ["tune_program", "tune_program-check"])
def test_version_2_keeps_what_checked_a_program(name):
    assert onnxprof.load(FIXTURES / f"format-2/{name}.json").program["checked_by"][0] == "output"


def test_version_1_variants_and_unmeasured_cases_become_typed(tmp_path):
    def migrated(kind, **fields):
        document = json.loads((FIXTURES / f"format-1/{kind}.json").read_text())
        document["measurements"][-1] = {"case": {"model": "m"}} | fields
        (tmp_path / "profile.json").write_text(json.dumps(document))
        return read_recording(tmp_path).measurements[-1]

    case = migrated("compare", case={"model": "m", "variant": "B decode"}).case
    assert (case.side, case.phase, case.pass_) == ("B", "decode", "")
    passes = {m.case.pass_ for m in read_recording(FIXTURES / "format-1/ops.json").measurements}
    assert "forward" in passes
    assert migrated("profile", reason="too large").status is Status.SKIPPED
    reason = "not measured: the run ended first"
    assert migrated("profile", reason=reason).status is Status.PENDING
    assert list(onnxprof.load(tmp_path).cases.iloc[-1][["status", "reason"]]) == ["skipped", reason]


@pytest.mark.parametrize(
    ("interrupted", "group", "runs", "complete"),
    [
        (True, 0, 6, [False, True]),
        (False, 0, 6, [True, True]),
        (True, 1, 6, [True, True]),
        (True, 0, 5, [True, True]),
        (True, 0, None, [False, True]),
    ],
)
def test_unmarked_cases_that_an_interrupt_cut_short_are_incomplete(
    interrupted, group, runs, complete
):
    document = saved("1/profile") | {"interrupted": interrupted}
    document["settings"]["runs"] = runs
    document["measurements"][0]["turns"].pop()
    document["measurements"][1]["group"] = group
    mark_cut_short(recording := opened(document), 6)
    assert list(map(is_complete, recording.measurements[:2])) == complete


def test_version_1_gets_code_for_its_winner_without_secrets_or_the_home_folder():
    document = saved("1/tune")
    document["sources"][0]["file"] = str(Path.home() / "small.onnx")
    document["settings"]["session_option"] = {"my.api_key": "correct-horse"}
    recording = opened(document)
    assert "InferenceSession" in recording.result.code and "~/small.onnx" in recording.result.code
    assert "my.api_key" in recording.result.code and b"correct-horse" not in encode(recording)
    document["search"]["changed_model"] = True
    assert "best.onnx" in opened(document).result.code
    document["search"]["best"] = None
    assert opened(document).result.code == ""


def test_trials_without_a_change_get_one_and_keep_their_outcomes():
    recording = opened(
        search_with(
            attempt("no_arena", "kept", ratio=0.9, change=None),
            attempt("int8_dynamic", "over the error limit", reason="0.3 is over 0.2"),
            attempt("int8_dynamic_mixed", "kept", layers=["first"], ratio=0.5),
            attempt("einsum", "no gain", ratio=1.0, ratio_low=0.8, ratio_high=1.2),
            attempt("stft", "no gain", ratio=1.0, ratio_low=0.99, ratio_high=1.01),
            attempt("zipmap", "no gain", ratio=1.0, ratio_low=None),
        )
    )
    assert recording.result.winner == (
        Change("no_arena", "no_arena", "no_arena"),
        Change("int8_dynamic_mixed", "precision", "int8_dynamic", excluded=("first",)),
    )
    assert sorted(rows("fix", "status", "reason")) == [
        ["einsum", "no gain", "too noisy to tell"],
        ["int8_dynamic", "over the error limit", "0.3 is over 0.2"],
        ["int8_dynamic_mixed", "kept", ""],
        ["no_arena", "kept", ""],
        ["stft", "no gain", ""],
        ["zipmap", "no gain", "too noisy to tell"],
    ]


@pytest.mark.parametrize(
    "key",
    "fp16 bf16 int8_static int8_dynamic int8_per_token weights_8bit weights_8bit_fine "
    "weights_4bit fp16_in_fp32 accuracy_level".split(),
)
def test_a_trial_without_a_change_gets_the_slot_that_its_fix_has_today(key):
    (trial,) = opened(search_with(attempt(key, "kept"))).trials
    assert trial.change.slot == ("precision" if precision_of(FIXES[key]) else key)


def test_trials_that_ran_out_of_time_are_marked_so():
    document = saved("3/tune")
    (trial,) = document["search"]["attempts"]
    document["search"]["attempts"] = [
        trial,
        trial | {"status": "inconclusive", "reason": "it took too long", "stopped": True},
        trial | {"status": "not tried", "reason": OUT_OF_TIME},
        trial | {"status": "not tried", "reason": "it needs --max-drop"},
    ]
    marks = [(trial.out_of_time, trial.lacked_time) for trial in opened(document).trials]
    assert marks == [(False, False), (True, False), (True, True), (False, False)]


@pytest.mark.parametrize("why", [OUT_OF_TIME, "the machine was too noisy"])
def test_a_winner_that_was_not_confirmed_for_lack_of_time_is_marked_so(why):
    document = saved("3/tune")
    document["search"]["unconfirmed"] = why
    result = opened(document).result
    assert (result.unconfirmed, result.out_of_time) == (why, why == OUT_OF_TIME)


@pytest.mark.parametrize(("value", "kept"), [("1", {"enable_cuda_graph": "1"}), ("0", {})])
def test_a_cuda_graph_moves_out_of_the_provider_options(value, kept):
    document = saved("2/tune-limits")
    options = {"enable_cuda_graph": value, "device_id": "1"}
    document["search"]["settings"] |= {
        "provider": "CUDAExecutionProvider",
        "provider_options": options,
    }
    settings = opened(document).result.settings
    assert settings["provider_options"] == {"device_id": "1"}
    assert settings["io_binding_options"] == kept


@pytest.mark.parametrize("nulls", [False, True])
def test_a_program_without_a_config_or_an_elapsed_time_gets_both(nulls):
    document = saved("2/run")
    if nulls:
        document["program"]["elapsed_ms"] = document["program"]["uses"][0]["config"] = None
    program = opened(document).program
    assert program.elapsed_ms == program.inside_ms > 0
    assert program.sessions[0].config == Settings(
        provider=("cpu",), threads=(1,), python=("python",)
    )


def test_experiments_get_their_words_and_their_effect():
    document = saved("2/profile-causes")
    experiments = next(m["experiments"] for m in document["measurements"] if "experiments" in m)
    times = {key: experiments[0][key] for key in ("before_ms", "after_ms")}
    experiments[:] = [*experiments[:3], times | {"key": "int8_gru"}, times | {"key": "retired"}]
    found = [tried for m in opened(document).measurements for tried in m.experiments]
    assert [(tried.effect, tried.change) for tried in found[:5]] == [
        ("exact", "written as one pool for each axis"),
        ("", "with fresh inputs of the same shape"),
        ("", "with larger sizes (32 for 20, 128 for 100)"),
        ("lossy", "as a Scan of int8 products"),
        ("", "retired"),
    ]
    assert "written as one pool for each axis" in text_of(onnxprof.load("old"))


def test_trials_on_a_whole_program_get_a_change():
    document = saved("3/tune_program")
    document["proof"]["trials"] = [
        attempt("no_spinning", "no gain", ratio=1.0),
        attempt("threads=1", "not tried", reason=OUT_OF_TIME),
    ]
    trials = opened(document).validation.trials
    marks = [(trial.name, trial.status, trial.lacked_time, trial.reason) for trial in trials]
    assert marks[0] == ("no_spinning", Outcome.NO_GAIN, False, "")
    assert marks[1] == ("threads=1", Outcome.NOT_TRIED, True, OUT_OF_TIME)
    assert ["threads=1", "not tried"] in rows("fix", "status")


@pytest.mark.parametrize("why", ["--rerun was not given", "the program was recorded earlier"])
def test_a_program_that_only_lacked_rerun_is_marked_so(why):
    document = saved("3/tune_program")
    document["proof"]["replayed_only"] = why
    assert opened(document).validation.needs_rerun == why.startswith("--rerun")


@pytest.mark.parametrize("name", ["1/profile", "1/ops", "1/tune", "2/run", "3/tune_program"])
def test_optional_fields_may_be_null_or_left_out(name):
    document = saved(name)
    nulls = dict.fromkeys(["search", "program", "proof", "max_error", "fail_above"])
    required = "format_version kind onnxprof created sources measurements search program proof"
    least = {key: document[key] for key in required.split() if document.get(key)}
    for variant in (nulls | document, least):
        assert opened(variant).measurements == opened(document).measurements


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("3/tune", {"search": None}),
        ("3/tune", {"search": {"goal": "latency", "best": 9}}),
        ("3/tune", {"search": {"goal": "latency", "attempts": [{}]}}),
        ("3/run", {"program": None}),
        ("3/tune_program", {"proof": None}),
        ("3/tune_program", {"searches": [{"kind": "tune"}]}),
        ("3/profile", {"format_version": 0}),
    ],
)
def test_an_old_file_that_lacks_what_its_kind_needs_is_called_damaged(name, fields):
    with pytest.raises(InputError, match="is damaged"):
        opened(saved(name) | fields)


def save_early_search():
    """Save a search from when trials had no change, for a model that exists on any machine."""
    document = search_with(
        attempt("no_arena", "kept", ratio=0.5), attempt("einsum", "not tried", reason=OUT_OF_TIME)
    )
    path = graphs.save(graphs.mlp(), Path("mlp.onnx"))
    document["sources"] = [{"name": "mlp", "given": str(path), "sha256": sha256(path)}]
    document["settings"] = {"provider": ["cpu"], "threads": [1], "opt": ["all"], "runs": 2}
    document["search"] |= {"goal": "latency", "max_error": None, "fixes": ["no_arena"]}
    opened(document | {"machines": {}})


def test_an_early_search_is_reopened_with_the_trials_that_ran():
    save_early_search()
    recording = resumed(Path("old"), None, Settings(), {"goal": "throughput"}, None)
    assert [(trial.name, trial.status) for trial in recording.trials] == [("no_arena", "kept")]
    assert (recording.request.goal, recording.result) == ("latency", TuneResult())


@pytest.mark.e2e
@pytest.mark.usefixtures("no_report")
def test_an_early_search_is_resumed_and_saved_in_the_current_format():
    save_early_search()
    onnxprof.tune(resume="old")
    recording = read_recording(Path("old"))
    assert (recording.trials[0].name, recording.trials[0].ratio) == ("no_arena", 0.5)
    assert recording.measurements[recording.result.best].case.model == "mlp"
    assert "log" in json.loads(Path("old/profile.json").read_text())


def test_a_search_with_a_fix_that_no_longer_exists_opens_but_is_not_resumed():
    save_early_search()
    path = Path("old/profile.json")
    path.write_text(path.read_text().replace("no_arena", "retired"))
    assert "retired" in list(onnxprof.load("old").fixes["fix"])
    with pytest.raises(InputError, match="has no fix retired"):
        onnxprof.tune(resume="old")
