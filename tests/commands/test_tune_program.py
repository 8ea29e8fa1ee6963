import json
import os
import shlex
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnxruntime as ort
import pandas as pd
import pytest

import onnxprof
from onnxprof.bench.statistics import Estimate, verdict
from onnxprof.cli import main
from onnxprof.commands import tune_program
from onnxprof.results.storage import read_recording
from onnxprof.results.tune import OUT_OF_TIME, Outcome
from onnxprof.tuner import model as tuner
from onnxprof.tuner import search, verdicts
from onnxprof.tuner.policy import POLICY, Policy
from onnxprof.tuner.program import models, validation
from onnxprof.tuner.program.runner import Runner
from onnxprof.tuner.subject import ModelSubject
from onnxprof.tuner.verdicts import TrialOutcome
from tests import graphs
from tests.running import COMMAND, command, text_of
from tests.runtime.programs import program
from tests.tuner.timing import faster_with, without_benchmarks

pytestmark = pytest.mark.usefixtures("no_report")

# Each run adds a line to runs.txt.
WORK = """
open("runs.txt", "a").write("run\\n")
rows = np.random.default_rng(0).standard_normal((24, 4, 256)).astype("f")
def answers(session=None):
    session = session or opened("wide.onnx")
    return np.concatenate([session.run(None, {"x": x})[0] for x in rows])
"""
INT8 = {"fix": "int8_smoothed", "max_drop": 0.5, "metric": "values", "runs": 2}


@pytest.fixture(autouse=True)
def _no_verdict_on_time(monkeypatch):
    """These programs take as long as their imports, so a slower run would only be chance."""
    for module in (validation, verdicts, search):
        monkeypatch.setattr(module, "verdict", lambda _: "inconclusive")
    monkeypatch.setattr(models, "LOAD_NOISE_MS", np.inf)


@pytest.fixture
def default_signals():
    """Undo nohup. onnxprof and the program would inherit its ignored SIGHUP, and just go on."""
    before = {n: signal.signal(n, signal.SIG_DFL) for n in (signal.SIGHUP, signal.SIGTERM)}
    yield
    for number, handler in before.items():
        signal.signal(number, handler)


def app(code):
    graphs.save(graphs.mlp(width=256, rows="rows"), Path("wide.onnx"))
    return program(WORK + code)


def runs():
    return len(Path("runs.txt").read_text().split())


def try_only(fix, monkeypatch):
    """Keep the search from spending workers on its other proposals."""
    explore = tuner.explore

    def narrowed(subject, proposers, *arguments, **named):
        def propose():
            return [p for proposer in proposers for p in proposer() if p.change.name == fix]

        explore(subject, [propose], *arguments, **named)

    monkeypatch.setattr(tuner, "explore", narrowed)


def statuses(result):
    return dict(zip(result.fixes["fix"], result.fixes["status"], strict=True))


@pytest.mark.e2e
def test_a_program_that_prints_times_and_opens_models_in_children_is_tuned():
    words = app("""
import subprocess
if sys.argv[1:]:
    started = time.time()
    for y in answers():
        print(os.getpid(), f"{np.linalg.norm(y):.3f}")
    print("took", time.time() - started, "s")
else:
    assert sys.stdin.read() == "typed"
    subprocess.run([sys.executable, "app.py", "child"], check=True)
    """)
    flags = "--fix int8_smoothed --max-drop 20% --metric values --runs 2 --rerun --out out".split()
    done = command("tune", *flags, "--", *words, input="typed")
    assert done.returncode == 0, done.stderr
    (row,) = pd.read_csv("out/program.csv").to_dict("records")
    assert " ".join(row) == "before_s after_s ratio ratio_low ratio_high quality_drop checked_by"
    assert row["ratio"] == pytest.approx(row["after_s"] / row["before_s"])
    assert (row["quality_drop"], row["checked_by"]) == (0, "output")
    result = onnxprof.load("out")
    for said in (
        "2 pairs of interleaved runs",
        "loading and calling its models",
        "none changed",
        "shows with 95% confidence that the accuracy loss on such data is at most",
        "app.py:",
    ):
        assert said in text_of(result)
    assert runs() == 2 * 7 and len(list(Path("out/kept-inputs/wide").glob("*.npz"))) == 24
    assert f"{words[0]} out/best.py app.py" in done.stdout
    assert Path("out/report.html").is_file()
    result.save("copy")
    printed = [
        subprocess.check_output([sys.executable, *best, "app.py", "child"], text=True).split()[
            1:-3:2
        ]
        for best in ([], ["copy/best.py"])
    ]
    assert printed[0] != printed[1]
    np.testing.assert_allclose(*np.array(printed, float), rtol=0.05)


@pytest.mark.e2e
def test_without_runs_a_trial_is_repeated_and_the_timing_stops_early(monkeypatch):
    """This takes the default path, with a deadline. The times and their verdicts are injected."""
    run, won = Runner.run, TrialOutcome(Outcome.KEPT, ratio=Estimate(0.5, 0.4, 0.6))
    outcomes = iter([TrialOutcome(Outcome.INCONCLUSIVE), won])

    def run_with_fixed_times(runner, swaps=(), checked=False):
        seconds = 8.0 if swaps else 10.0
        return replace(run(runner, swaps, checked), seconds=seconds, busy_s=seconds / 2)

    monkeypatch.setattr(Runner, "run", run_with_fixed_times)
    monkeypatch.setattr(search, "judge_trial", lambda *_: next(outcomes))
    monkeypatch.setattr(validation, "verdict", verdict)
    # No machine is slow enough to reach this deadline, and the confirmation stays short.
    monkeypatch.setattr(tune_program, "DEFAULT_BUDGET_S", 1e5)
    monkeypatch.setattr(ModelSubject, "cost_to_confirm_s", lambda _: 1.0)
    words = app("print(*answers().argmax(1), sep='\\n')")
    result = onnxprof.tune(command=words, fix="no_arena", rerun=True, threads=1, out="out")
    (searched,) = (recording := read_recording(Path("out"))).searches
    assert [trial.status for trial in searched.trials] == [Outcome.INCONCLUSIVE, Outcome.KEPT]
    # The search gets the budget less what the program's runs need.
    assert 1e4 < searched.settings.budget < 1e5 - 2 * POLICY.most_pairs * 10
    assert recording.validation.after_s == [8] * POLICY.program_stop.rounds
    assert runs() == 3 + 2 * POLICY.program_stop.rounds
    assert "is now 1.25× as fast" in text_of(result) and result.program["checked_by"][0] == "output"
    assert result.best["models"][0]["settings"] == ["options.enable_cpu_mem_arena = False"]


@pytest.mark.e2e
@pytest.mark.usefixtures("default_signals")
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_a_signal_during_a_run_with_the_winners_stops_tune_and_warns_of_the_files(number):
    is_third = "len(open('runs.txt').readlines()) == 3"
    stop = f"{is_third} and (os.kill(os.getppid(), {number}), time.sleep(9))"
    flags = "--fix no_arena --runs 1 --rerun --out out".split()
    assert main(["tune", *flags, "--", *app(f"print(answers().argmax(1)); {stop}")]) == 130
    assert "may differ from its usual ones" in text_of(onnxprof.load("out"))
    assert onnxprof.load("out").best is None and runs() == 3


@pytest.mark.e2e
def test_a_check_implies_reruns_and_the_last_run_leaves_the_usual_files():
    words = app("np.save('y.npy', answers()); print('done')")
    subprocess.run(words, check=True)
    first = Path("y.npy").rename("first.npy")
    test = "np.corrcoef(np.load('y.npy').ravel(), np.load('first.npy').ravel())[0, 1] > 0.9"
    check = shlex.join([words[0], "-c", f"import numpy as np; assert {test}"])
    result = onnxprof.tune(command=words, check=check, **INT8 | {"runs": 1})
    assert "--check command passes" in text_of(result) and "97 items that it writes" in text_of(
        result
    )
    assert result.program["checked_by"][0] == "check and output"
    assert Path("y.npy").read_bytes() == first.read_bytes()


@pytest.mark.e2e
def test_the_change_that_breaks_a_program_is_found_and_the_others_stay():
    words = app("print(*(answers()[:, :8] * 300).astype(int), sep='\\n')")
    both = {"fix": ["int8_smoothed", "no_memory_pattern"], "max_drop": 0.15, "int8_recipe": "auto"}
    result = onnxprof.tune(command=words, rerun=True, **INT8 | both | {"runs": 1})
    assert statuses(result)["int8_smoothed"] == "over the error limit"
    assert "int8_smoothed was taken out of wide: with it," in text_of(result)
    (model,) = result.best["models"]
    assert (model["file"], model["settings"]) == ("", ["options.enable_mem_pattern = False"])
    assert runs() <= POLICY.most_runs


@pytest.fixture(scope="module")
def opened_twice(tmp_path_factory):
    """Tune a program that opens one model in two ways, and whose calls all count as too long."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("opened_twice"))
        patch.setattr(models, "MIN_CALLS", np.inf)
        patch.setattr(models, "SPLIT_CALLS", np.inf)
        words = app("answers(), answers(opened(open('wide.onnx', 'rb').read(), threads=2))")
        return onnxprof.tune(command=words, **INT8), runs()


@pytest.mark.e2e
def test_a_model_that_is_opened_in_two_ways_is_checked_on_the_calls_of_both(opened_twice):
    result, _ = opened_twice
    assert len(result.best["models"]) == 1 and "gets the same changes" in text_of(result)
    assert result.cases["samples"].max() == 2 * 24 * 4


@pytest.mark.e2e
def test_long_calls_are_searched_in_smaller_batches(opened_twice):
    result, _ = opened_twice
    assert "up to 4 rows are too long" in text_of(result) and set(
        result.cases["batch"].dropna()
    ) == {1}


@pytest.mark.e2e
def test_a_lossy_winner_is_validated_on_the_recorded_calls_without_a_rerun(opened_twice):
    result, program_runs = opened_twice
    assert result.best["models"][0]["file"] and program_runs == 1
    assert result.program["checked_by"][0] == "replayed calls"


@pytest.mark.e2e
def test_a_loss_that_gains_too_little_is_not_exported(monkeypatch):
    monkeypatch.setattr(models, "POLICY", Policy(worth_a_loss=0))
    monkeypatch.setattr(search, "judge_trial", lambda *_: TrialOutcome(Outcome.KEPT))
    monkeypatch.setattr(search, "verdict", lambda _: "faster")
    try_only("int8_dynamic", monkeypatch)
    options = {"precision": "int8", "int8_recipe": "dynamic", "max_error": 0.2, "runs": 2}
    result = onnxprof.tune(
        command=app("answers()"), threads=1, opt="all", provider="cpu", **options
    )
    assert "int8_dynamic was taken out of wide: it gains too little to risk" in text_of(result)
    assert "too little to risk" in result.fixes.set_index("fix")["reason"]["int8_dynamic"]
    assert "int8" not in set(result.cases["precision"])


@pytest.fixture
def verdicts_on_time(monkeypatch):
    for module in (verdicts, search):
        monkeypatch.setattr(module, "verdict", verdict)


@pytest.mark.e2e
def test_a_lossy_winner_comes_with_a_best_py_of_the_exact_changes(verdicts_on_time):
    words = app("print(answers().sum())")
    with without_benchmarks(faster_with("no_arena", "int8_dynamic")):
        result = onnxprof.tune(command=words, threads=1, max_error=0.2, out="out")
    assert "(no_arena), the search's trials made the calls of wide 2.00×" in text_of(result)
    plain, exact, lossy = (
        subprocess.check_output([words[0], *best, *words[1:]])
        for best in ([], ["out/best-exact/best.py"], ["out/best.py"])
    )
    assert plain == exact != lossy
    assert "enable_cpu_mem_arena = False" in Path("out/best-exact/best.py").read_text()


@pytest.mark.e2e
def test_a_model_for_which_time_ran_out_is_named_first_and_tuned_on_resuming(
    monkeypatch, verdicts_on_time
):
    graphs.save(graphs.mlp(width=256, rows="n"), Path("other.onnx"))
    words, search_models = app("answers(), answers(opened('other.onnx'))"), models.search_models

    def without_time_for_other(chosen, deadline):
        for model in chosen:
            model.left_alone = OUT_OF_TIME * (model.name == "other")
        search_models([model for model in chosen if not model.left_alone], deadline)

    with without_benchmarks(faster_with("no_arena")):
        with monkeypatch.context() as patch:
            patch.setattr(tune_program, "search_models", without_time_for_other)
            first = onnxprof.tune(command=words, threads=1, out="out")
        second = onnxprof.tune(resume="out")
    assert first.findings[0] == "Time ran out before other could be tuned."
    assert "onnxprof tune --resume out" in text_of(first)
    assert {edit["model"] for edit in second.best["models"]} == {"wide", "other"}


@pytest.mark.e2e
def test_a_programs_own_settings_are_candidates():
    graphs.save(graphs.cnn(size=64), Path("cnn.onnx"))
    with onnxprof.record(for_tuning=True) as recording:
        options = ort.SessionOptions()
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.enable_cpu_mem_arena, options.intra_op_num_threads = False, 1
        session = ort.InferenceSession("cnn.onnx", options, ["CPUExecutionProvider"])
        for seed in range(4):
            session.run(None, {"x": np.random.default_rng(seed).random((1, 3, 64, 64), "f")})
    result = onnxprof.tune(recording, runs=1, threads=1, provider="cpu")
    tried = {fix for fix, status in statuses(result).items() if status != "not tried"}
    assert {"opt=all", "arena"} <= tried and not {"no_arena", "int8_static", "threads=2"} & tried
    assert result.program["checked_by"][0] == "replayed calls"


@pytest.mark.e2e
def test_a_failed_program_is_not_repeated_and_its_folder_can_be_tuned(capsys):
    assert main(["tune", "--out", "out", "--", *app("answers(); sys.exit(5)")]) == 1
    assert "onnxprof tune out --max-drop 1%" in capsys.readouterr().out
    Path("out").rename("moved")
    assert main(["tune", "moved", "--out", "moved"]) == 2
    flags = "--fix int8_smoothed --max-error 0.2 --runs 1 --format json --out best".split()
    assert main(["tune", "moved", *flags]) == 0
    result = json.loads(capsys.readouterr().out)
    assert "time and output with the changes were not checked" in result["findings"][1]
    assert runs() == 1
    assert Path("best", result["best"]["models"][0]["file"]).is_file()


@pytest.mark.e2e
@pytest.mark.usefixtures("default_signals")
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_a_server_that_is_stopped_is_not_started_again(number):
    words = app("answers(); print('serving', file=sys.stderr, flush=True); time.sleep(60); exit(1)")
    with subprocess.Popen(
        [*COMMAND, "tune", "--out", "out", "--", *words],
        stderr=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as tune:
        next(line for line in tune.stderr if line == "serving\n")
        tune.send_signal(number)
        assert "onnxprof tune out" in tune.communicate()[0]
    assert (tune.returncode, runs()) == (130, 1)


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("--batch 2 -- touch ran", "Remove --batch"),
        ("--max-p95 5ms -- touch ran", "Remove --max-p95"),
        ("--resume . -- touch ran", "run no program"),
        ("m.onnx -- touch ran", "one model, or a program after --"),
        ("touch ran", "one model, or a program after --"),
        ("m.onnx --check true", "must follow --"),
        ("m.onnx --rerun", "remove --rerun"),
        ("--", "Give the program after --"),
        ("-- app.py", "Cannot start app.py"),
    ],
)
def test_a_mistake_is_refused_before_anything_runs(words, said, capsys):
    assert main(["tune", *words.split()]) == 2
    assert said in capsys.readouterr().err and not os.listdir()  # noqa: PTH208


@pytest.mark.e2e
def test_a_check_that_fails_on_the_unchanged_program_is_refused():
    with pytest.raises(ValueError, match="On the unchanged program, --check failed with status 3"):
        onnxprof.tune(command=app("answers()"), check="exit 3")
    assert runs() == 1


@pytest.mark.e2e
def test_a_winner_that_slows_the_program_is_no_gain_and_not_over_the_error_limit(monkeypatch):
    monkeypatch.setattr(validation, "overrules_fix", lambda *_: True)
    result = onnxprof.tune(
        command=app("print(answers().shape)"), fix="no_memory_pattern", runs=1, rerun=True
    )
    assert statuses(result)["no_memory_pattern"] == "no gain"
    assert "wide is left as it is: the program was" in text_of(result)
    assert "was taken out" not in text_of(result)
