import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pandas as pd
import pytest

from onnxprof.cli import main
from onnxprof.cli.output import tune_status
from onnxprof.results.recording import TuneRecording
from onnxprof.results.settings import Settings
from onnxprof.results.tune import Change, Outcome, Trial, TuneRequest, TuneResult
from tests import graphs
from tests.inputs.shortcuts import no_peaks  # noqa: F401
from tests.running import BRIEFLY, command, timed

COLUMNS = {
    "cases": "case model provider batch threads precision opt status reason latency_ms "
    "latency_low_ms latency_high_ms mean_ms p95_ms samples_per_s load_ms first_run_ms peak_rss_mb "
    "kernels_ms raw_kernels_ms macs timing output_error host",
    "kernels": "case kernel op_type layers layer_types module origin provider calls time_ms "
    "raw_time_ms share macs flops bytes",
    "op_types": "case op_type count time_ms share",
    "modules": "case module time_ms share",
}


@pytest.mark.e2e
def test_a_run_prints_a_summary_and_saves_everything_under_reports(mlp_file):
    found = command(mlp_file, "--batch", "1,2", "--provider", "cpu", *BRIEFLY)
    (folder,) = Path("reports").iterdir()
    assert found.returncode == 0
    assert found.stdout.endswith(f"Report: {folder / 'report.html'}\n")
    assert all(
        part in found.stdout
        for part in ("Latency", "operator type", "Slowest", "Timed on random inputs")
    )
    for name, columns in COLUMNS.items():
        assert list(pd.read_csv(folder / f"{name}.csv"))[: len(columns.split())] == columns.split()
    cases = pd.read_csv(folder / "cases.csv")
    assert list(cases["samples_per_s"]) == pytest.approx(list([1e3, 2e3] / cases["latency_ms"]))
    assert (cases[["load_ms", "first_run_ms", "peak_rss_mb"]] > 0).all(axis=None)
    assert cases[["p95_ms", "output_error"]].isna().all(axis=None)


@pytest.mark.e2e
def test_every_view_is_rebuilt_from_the_saved_file_alone(swept, capsys):
    Path("copy.json").write_bytes((swept / "profile.json").read_bytes())
    assert main(["report", "copy.json", "--out", "again", "--format", "JSON"]) == 0
    assert len(json.loads(capsys.readouterr().out)["cases"]) == 3
    for file in swept.iterdir():
        assert Path("again", file.name).read_bytes() == file.read_bytes(), file.name


@pytest.mark.e2e
@pytest.mark.usefixtures("no_report", "no_peaks")
def test_one_bad_model_among_several_costs_only_itself(mlp_file, capsys):
    Path("odd.onnx").write_bytes(mlp_file.read_bytes().replace(b"Sin", b"Xyz"))
    assert main(["odd.onnx", "mlp.onnx", "--provider", "cpu", *BRIEFLY, "--format", "json"]) == 1
    cases = json.loads(capsys.readouterr().out)["cases"]
    assert [(case["model"], case["status"]) for case in cases] == [("odd", "failed"), ("mlp", "ok")]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("resnet50 --batch 0", "--batch must be 1 or more"),
        ("resnet50 --batch two", "whole numbers"),
        ("resnet50 missing.onnx", "missing.onnx does not exist"),
        ("resnet50 --out mlp.onnx/inside", "Cannot write to"),
        ("resnet50 --format yaml", "choices are table"),
        ("resnet50 --bacth 1", "--bacth"),
        ("resnet50 --dim n", "NAME=VALUE"),
        ("resnet50 --each-host", "needs --cluster"),
        ("resnet50 --provider cudaa", "Did you mean cuda"),
        ("compare mlp.onnx mlp.onnx --fail-above 5", "such as 5%"),
        ("tune mlp.onnx --max-p95 soon", "such as 50ms"),
        ("report mlp.onnx", "leave out 'report'"),
        ("--resume nowhere", "does not exist"),
    ],
)
@pytest.mark.usefixtures("mlp_file")
def test_bad_arguments_get_one_message_before_any_export(arguments, message, capsys, export_cache):
    assert main(arguments.split()) == 2
    printed = capsys.readouterr()
    (line,) = printed.err.splitlines()
    assert (printed.out, message in line) == ("", True)
    assert not list(export_cache.glob("resnet50*"))
    assert not Path("reports").exists()


def test_help_imports_nothing_heavy():
    code = (
        "import sys; from onnxprof.cli import main; main(['--help']);"
        "sys.exit(bool({'numpy', 'onnx', 'pandas'} & sys.modules.keys()))"
    )
    found = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=False
    )
    assert (found.returncode, "--batch" in found.stdout) == (0, True)


@pytest.mark.e2e
@pytest.mark.usefixtures("no_report", "no_peaks")
def test_resume_refuses_changed_weights_and_inputs(capsys):
    onnx.save(graphs.mlp(), "model.onnx", save_as_external_data=True, location="weights")
    np.savez("data.npz", x=np.ones((1, 64)))
    options = ["--inputs", "data.npz", "--provider", "cpu", *BRIEFLY, "--export", "perfetto"]
    assert main(["model.onnx", *options, "--out", "out"]) == 0
    assert "For Perfetto: out/perfetto.json" in capsys.readouterr().out
    assert main(["--resume", "out"]) == 0
    assert Path("out/earlier/perfetto.json").exists()
    for path in map(Path, ["weights", "data.npz"]):
        content = path.read_bytes()
        path.write_bytes(content[:-1] + b"?")
        assert main(["--resume", "out"]) == 2
        assert "have changed" in capsys.readouterr().err
        path.write_bytes(content)


@pytest.mark.parametrize(
    ("result", "failed", "status"),
    [
        (TuneResult(best=0), Change("threads=2", "threads"), 0),
        (TuneResult(best=0), Change("batch=8", "batch"), 1),
        (TuneResult(best=0), Change("no_arena", "no_arena", "no_arena"), 1),
        (TuneResult(nearest_miss=0), Change("threads=2", "threads"), 3),
        (TuneResult(), Change("threads=2", "threads"), 1),
    ],
)
def test_tune_fails_only_without_a_winner_or_if_a_requested_change_failed(result, failed, status):
    recording = TuneRecording(
        settings=Settings(batch=(1, 8)),
        measurements=[timed([1])],
        request=TuneRequest("latency", fixes=("no_arena",)),
        log=[Trial(failed, Outcome.FAILED)],
        result=result,
    )
    assert tune_status(recording) == status
