"""No credential, program output or home folder reaches a file that people pass on."""

import base64
import gzip
import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from msgspec.structs import replace

import onnxprof
from onnxprof.cli import main
from onnxprof.results.measurement import Experiment
from onnxprof.results.program import Program
from onnxprof.results.program_validation import ProgramValidation
from onnxprof.results.recording import ProgramTuneRecording, TuneRecording
from onnxprof.results.settings import Settings
from onnxprof.results.shareable import shareable, with_home
from onnxprof.results.storage import encode
from onnxprof.results.tune import (
    Change,
    Outcome,
    Removal,
    Trial,
    TuneRequest,
    TuneResult,
    Withdrawal,
)
from onnxprof.tuner import search, verdicts
from onnxprof.tuner.program import validation
from tests import graphs
from tests.commands.test_tune_program import app
from tests.inputs.shortcuts import no_peaks  # noqa: F401
from tests.passes.fixing import normal
from tests.running import BRIEFLY, text_of, timed

pytestmark = pytest.mark.usefixtures("no_peaks")


@pytest.fixture(autouse=True)
def _no_verdict_on_time(monkeypatch):
    """A fix that `--fix` names is then kept, however its real times come out."""
    for module in (validation, verdicts, search):
        monkeypatch.setattr(module, "verdict", lambda _: "inconclusive")


@pytest.fixture
def home(tmp_path, monkeypatch):
    (folder := tmp_path / "ann smith").mkdir()
    monkeypatch.setenv("HOME", str(folder))
    monkeypatch.chdir(folder)
    return folder


def typed(monkeypatch, *words):
    monkeypatch.setattr(sys, "argv", ["onnxprof", *map(str, words)])
    return main()


def leaks(folder, *texts):
    """The files that hold any of the texts, also in the report's compressed part."""
    found = []
    for path in filter(Path.is_file, Path(folder).rglob("*")):
        data = path.read_bytes()
        for packed in re.findall(rb'application/octet-stream">([^<]+)', data):
            data += gzip.decompress(base64.b64decode(packed))
        found += [(path.name, text) for text in map(str, texts) if text.encode() in data]
    return found


def test_a_search_is_saved_without_secrets_or_the_home_folder(home):
    text = f"{home}/lib refused correct-horse"
    change = Change("cache", "tweaks", provider_options=(("folder", f"{home}/cache"),))
    trial = Trial(change, Outcome.FAILED, text, candidate=(change,))
    search = TuneRecording(
        request=TuneRequest("latency"),
        log=[trial, Withdrawal(text), Removal(change, Outcome.FAILED, text)],
        result=TuneResult(winner=(change,), warnings=(f"{home}/data is unchecked",)),
    )
    settings = Settings(env={"HF_TOKEN": "correct-horse"})
    whole = ProgramTuneRecording(
        program=Program("python app.py --password correct-horse", 1, 1, 1, 0, 1, []),
        searches=[search],
        validation=ProgramValidation(replayed_only=text, trials=[trial]),
    )
    for recording in (replace(search, settings=settings), whole):
        saved = encode(recording).decode()
        assert "correct-horse" not in saved and str(home) not in saved
    (shared,) = shareable(whole).searches
    assert [entry.reason for entry in shared.log] == ["~/lib refused ***"] * 3
    assert with_home(shared).result == search.result


def test_names_from_the_model_are_not_taken_for_the_home_folder(monkeypatch):
    monkeypatch.setenv("HOME", "/stem")
    names = ("/stem/Conv",)
    change = Change("fp16_mixed", "precision", "fp16", excluded=names)
    experiment = Experiment("key", "with /stem/Conv", [1], [1], "", [*names], [*names], *names)
    recording = TuneRecording(
        measurements=[replace(timed([1]), experiments=[experiment])],
        request=TuneRequest("latency", only_layers=names, skip_layers=names, unread_outputs=names),
        log=[Trial(change, Outcome.KEPT, layers=[*names], candidate=(change,))],
        result=TuneResult(winner=(change,)),
    )
    assert shareable(recording) == recording


@pytest.mark.e2e
def test_a_tuned_program_leaves_no_secret_and_its_commands_still_run(home, monkeypatch, capsys):
    words = app("""
answers()
if opened("wide.onnx").get_session_options().enable_cpu_mem_arena is False:
    sys.exit("cannot reach the database with hunter2")
""")
    command = [
        words[0],
        home / "app.py",
        f"--data={home}/x",
        "--token",
        "tok3n",
        "db://ann:pa55w@h",
    ]
    flags = ["--check", "true --password ch3ck", "--env", "HF_TOKEN=3nvir0n", "--runs", "1"]
    flags += ["--fix", "no_arena", "no_memory_pattern", "--out", home / "out"]
    assert typed(monkeypatch, "tune", *flags, "--", *command) == 0
    assert "hunter2" in capsys.readouterr().err
    assert not leaks("out", "tok3n", "pa55w", "ch3ck", "3nvir0n", "hunter2", home)
    result = onnxprof.load("out")
    assert "the program failed with status 1" in text_of(result)
    echoed = subprocess.check_output(
        ["sh", "-c", f"printf '%s\\n' {result.best['python']}"], text=True
    )
    assert echoed.splitlines()[1:4] == [f"{home}/out/best.py", f"{home}/app.py", f"--data={home}/x"]
    subprocess.run(result.best["python"], shell=True, check=True)


@pytest.mark.e2e
def test_a_search_resumes_from_a_result_without_its_secret_or_its_home(home, monkeypatch, capsys):
    model = graphs.save(graphs.mlp(), home / "mlp.onnx")
    flags = ["--goal", "latency", "--fix", "no_arena", *BRIEFLY, "--out", home / "out"]
    assert typed(monkeypatch, "tune", model, "--env", "HF_TOKEN=3nvir0n", *flags) == 0
    assert not leaks("out", "3nvir0n", home)
    assert typed(monkeypatch, "tune", "--resume", "out") == 2
    assert "Set HF_TOKEN in the environment" in capsys.readouterr().err
    monkeypatch.setenv("HF_TOKEN", "3nvir0n")
    assert typed(monkeypatch, "tune", "--resume", "out") == 0
    assert not leaks("out", "3nvir0n", home)


@pytest.mark.e2e
def test_a_recorded_program_leaves_no_secret_and_can_be_tuned(home, monkeypatch):
    words = app("os.environ['ORT_API_KEY'] = 'k3y'; answers(opened('embeddings'))")
    Path("wide.onnx").rename("embeddings")
    words += ["--password", "embeddings"]
    flags = [*BRIEFLY, "--out", home / "out", "--export", "perfetto", "netron"]
    assert typed(monkeypatch, "run", *flags, "--", *words, "--api-key=k3y") == 0
    assert not leaks("out", "=k3y", '"k3y', home)
    assert main(shlex.split("tune out --fix no_arena --runs 1 --out best")) == 0
    assert onnxprof.load("best").best and not leaks("best", home)


@pytest.mark.e2e
def test_a_layer_that_is_named_like_the_home_folder_keeps_its_name(monkeypatch, no_report):
    monkeypatch.setenv("HOME", "/stem")
    net = graphs.Net()
    net.add("Relu", net.input("x", [1, 8]), name="/stem/Relu")
    result = onnxprof.profile(net.model(), provider="cpu", threads=1, runs=2, out="out")
    assert list(result.kernels["layers"]) == list(onnxprof.load("out").kernels["layers"])
    assert result.kernels["layers"][0] == ["/stem/Relu"]


@pytest.mark.e2e
@pytest.mark.parametrize("fix", [None, "repeated_work"])
def test_an_inputs_values_are_stored_only_with_fix(fix, monkeypatch, no_report):
    monkeypatch.setattr(search, "judge_trial", lambda *_: verdicts.TrialOutcome(Outcome.KEPT))
    monkeypatch.setattr(search, "verdict", lambda _: "faster")
    net, private = graphs.Net(), normal(256, 256, seed=7)
    voice = net.add("Tanh", net.dense(net.input("voice", [256, 256]), 256, 256))
    net.add("MatMul", net.input("x", [1, 256]), voice)
    Path("data").mkdir()
    for seed in range(8):
        np.savez(f"data/{seed}.npz", x=normal(1, 256, seed=seed), voice=private)
    narrow = {"goal": "latency", "threads": 1, "opt": "all", "provider": "cpu", "runs": 2}
    result = onnxprof.tune(net.model(), inputs="data", fix=fix, out="out", **narrow)
    assert (private.tobytes() in Path("out/best.onnx").read_bytes()) == bool(fix)
    assert fix or "--fix repeated_work computes that part once" in text_of(result)
