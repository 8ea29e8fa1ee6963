"""What the user can ask of a search, with the real runtime."""

import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
import pandas as pd
import pytest

import onnxprof
from onnxprof.cli import main
from onnxprof.commands.tune import tune
from onnxprof.passes.registry import PASSES
from onnxprof.report.command_run import Run
from onnxprof.results.settings import Settings, make_settings
from onnxprof.results.tune import Change
from onnxprof.runtime.context import Context
from onnxprof.runtime.host import working_host
from onnxprof.tuner import model as tuner
from onnxprof.tuner.fixes import FIXES, applied_before
from onnxprof.tuner.subject import ModelSubject
from tests import graphs
from tests.passes.fixing import layers, normal
from tests.running import FIXTURES
from tests.slow_models import written
from tests.tuner.timing import faster_with, without_benchmarks

pytestmark = pytest.mark.usefixtures("no_report")
BRIEFLY = {"goal": "latency", "threads": 1, "runs": 2, "warmup": 0}


@pytest.mark.e2e
@without_benchmarks(faster_with("no_arena"))
def test_an_interrupt_during_the_winners_last_test_announces_no_winner(mlp_file):
    interrupted = mock.patch.object(ModelSubject, "test", side_effect=KeyboardInterrupt)
    with interrupted, pytest.raises(KeyboardInterrupt):
        onnxprof.tune(mlp_file, provider="cpu", fix="no_arena", out="out", **BRIEFLY)
    result = onnxprof.load("out")
    assert result.best is None and not Path("out/best.py").exists()
    assert list(result.fixes["status"]) == ["kept"]


def test_bf16_is_matched_on_the_model_as_it_is_before_a_gru_is_quantized():
    exact, gru = Change("einsum", "einsum", "einsum"), Change("int8_gru", "int8_gru", "int8_gru")
    assert applied_before((exact, gru), FIXES["bf16"]) == (exact,)


@pytest.mark.e2e
@without_benchmarks(faster_with())
def test_an_interrupted_search_has_saved_its_trials_and_goes_on_from_them(mlp_file, capsys):
    tried, check = [], ModelSubject.check

    def interrupted(self, proposal):
        tried.append(proposal.change.name)
        if len(tried) == 3:
            saved = json.loads(Path("out/profile.json").read_text())["log"]
            assert [trial["change"]["name"] for trial in saved] == tried[:2]
            assert any(trial.get("turns") and trial["best_turns"] for trial in saved)
            raise KeyboardInterrupt
        return check(self, proposal)

    with mock.patch.object(ModelSubject, "check", interrupted):
        with pytest.raises(KeyboardInterrupt):
            onnxprof.tune(mlp_file, provider="cpu", out="out", **BRIEFLY)
        assert len(onnxprof.load("out").fixes) == 2 and not Path("out/best.py").exists()
        assert main(["tune", "--resume", "out", "--max-error", "0.1"]) == 2
        assert main(["tune", "--resume", "out"]) == 0
    assert tried[2] in tried[3:] and set(tried[:2]).isdisjoint(tried[3:])
    assert Path("out/best.py").exists()
    assert set(tried) < set(pd.read_csv("out/fixes.csv")["fix"])
    graphs.save(graphs.mlp(width=8), mlp_file)
    assert main(["tune", "--resume", "out"]) == 2
    assert "have changed" in capsys.readouterr().err and Path("out/best.py").exists()


@pytest.mark.e2e
@without_benchmarks()
def test_a_resumed_search_makes_its_winner_again(mlp_file):
    onnxprof.tune(mlp_file, fix="weights_8bit", max_error=0.1, out="out", **BRIEFLY)
    first = Path("out/best.onnx").read_bytes()
    assert onnxprof.tune(resume="out").best["fixes"] == "weights_8bit"
    assert Path("out/best.onnx").read_bytes() == first == Path("out/earlier/best.onnx").read_bytes()


@pytest.mark.e2e
def test_a_budget_that_is_too_short_is_announced_before_anything_is_timed(mlp_file):
    said = []
    run = Run(progress=lambda text, _: said.append(text), notice=said.append)
    recording = tune(run, mlp_file, make_settings({"budget": 0.1}), {"goal": "latency"})
    announced = next(i for i, text in enumerate(said) if "too short to try anything" in text)
    assert not any(text.startswith("Measuring") for text in said[:announced])
    assert len(recording.measurements) == 1 and recording.result.best == 0


@pytest.mark.e2e
def test_progress_names_the_best_so_far(mlp_file):
    said = []
    run, settings = Run(progress=lambda text, _: said.append(text)), make_settings({"runs": 1})
    tune(run, mlp_file, settings, {"goal": "latency", "fix": "no_arena"})
    assert "Best so far" in said[-1] and said[-1].endswith("with no_arena")


@pytest.mark.e2e
@without_benchmarks()
@pytest.mark.parametrize(
    ("fix", "patterns", "changed"),
    [
        ("weights_8bit", {"only_layers": "DEC*"}, ["dec.up", "dec.out"]),
        ("int8_dynamic", {"skip_layers": ["dec"]}, ["enc.in"]),
    ],
)
def test_only_the_layers_that_the_patterns_allow_are_changed(fix, patterns, changed):
    names = ["enc.in", "dec.up", "dec.out"]
    result = onnxprof.tune(
        graphs.mlp(names), fix=fix, max_error=0.2, out="out", **patterns, **BRIEFLY
    )
    assert list(result.fixes["fix"]) == [fix] and result.fixes["layers"][0] == changed
    after = layers(onnx.load("out/best.onnx"))
    assert [name for name in names if after.get(name) != "MatMul"] == changed


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("mlp.onnx --fix einsom", "Did you mean einsum"),
        ("mlp.onnx --fix int8_static_mixed", "Set a limit with --max-error"),
        ("mlp.onnx --skip-layers frist", "matches no layer or module"),
        ("", "Name a model"),
        (f"--resume {FIXTURES}/format-1/tune.json --max-error 0.5", "start a new run"),
        (f"--resume {FIXTURES}/format-1/profile.json", "cannot be resumed"),
    ],
)
def test_mistakes_are_refused(flags, message, mlp_file, capsys):
    assert main(["tune", *flags.split()]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.e2e
@without_benchmarks()
def test_a_named_fix_that_does_not_apply_says_so(mlp_file):
    fixes = onnxprof.tune(mlp_file, fix="stft", **BRIEFLY).fixes
    assert list(fixes.loc[0, ["fix", "status", "reason", "model"]]) == [
        "stft",
        "not tried",
        "it applies to no layer",
        "mlp",
    ]


@pytest.mark.e2e
def test_a_matcher_that_raises_costs_only_the_trial_of_its_pass(mlp_file):
    def broken(_):
        raise IndexError("no such input")

    # These are matched before a quantizer, to screen layers, and to offer storing an input.
    keys = ("einsum", "pool_by_axis", "repeated_work")
    passes = {key: replace(PASSES[key], find=broken) for key in keys}
    np.savez("data.npz", x=normal(8, 64))
    asked = {"fix": [*keys[:2], "weights_8bit"], "max_error": 0.1, "inputs": "data.npz"}
    with (
        mock.patch.dict(PASSES, passes),
        mock.patch.dict(FIXES, passes),
        mock.patch.object(tuner, "steady_inputs", return_value=["x"]),
        without_benchmarks(profiled=True),
    ):
        result = onnxprof.tune(mlp_file, **asked, **BRIEFLY)
    assert result.best["fixes"] == "weights_8bit"
    for key in keys[:2]:
        row = result.fixes.set_index("fix").loc[key]
        assert row["status"] == "not tried" and row["reason"].startswith(
            f"the check for {key} fail"
        )
        assert "IndexError: no such input" in row["reason"]


@pytest.fixture
def _openvino(tmp_path):
    if "openvino" not in working_host(Settings(), Context(tmp_path)).all_working:
        pytest.skip("OpenVINO's plugin needs an Intel processor")


@pytest.mark.e2e
@pytest.mark.usefixtures("_openvino")
@without_benchmarks(faster_with())
def test_an_installed_provider_is_tried_unasked(mlp_file):
    assert "provider=openvino in fp32" in list(onnxprof.tune(mlp_file, **BRIEFLY).fixes["fix"])


@pytest.mark.e2e
@pytest.mark.usefixtures("_openvino")
@without_benchmarks()
def test_a_fix_on_a_plugin_is_not_charged_with_its_rounding_and_can_be_opened_twice(tmp_path):
    path, _ = written("einsum", tmp_path)
    row = onnxprof.tune(path, provider="openvino", fix="einsum", out="out", **BRIEFLY).fixes.iloc[0]
    assert row["status"] == "kept" and row["added_error"] < 1e-5
    code = "print(runpy.run_path('out/best.py')['session']().get_providers()[0])"
    code = f"import runpy; {code}; {code}"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.stdout.split() == ["OpenVINOExecutionProvider"] * 2, done.stderr
