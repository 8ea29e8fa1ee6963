import json
import re
from pathlib import Path

import numpy as np
import pytest
from msgspec.structs import replace

import onnxprof
from onnxprof.cli import main
from onnxprof.errors import InputError
from onnxprof.report.result import wrap
from onnxprof.results.storage import read_recording
from onnxprof.results.turn import Turn
from tests import graphs
from tests.running import FIXTURES, text_of

NARROW = {"provider": "cpu", "threads": 1, "opt": "all", "runs": 24}


def test_the_winner_is_saved_with_code_that_runs_it(monkeypatch):
    # One sample of this is nearly all overhead, so a batch wins on any machine.
    result = onnxprof.tune(graphs.mlp(width=8, rows=1), batch=[1, 256], out="out", **NARROW)
    assert json.loads(Path("out/best.json").read_text()) == result.best
    assert (result.best["batch"], set(result.cases["precision"])) == (256, {"fp32"})
    assert "as fast as the default" in result.findings[1]
    monkeypatch.chdir("out")
    names = {}
    exec(result.best["python"], names)
    (output,) = names["session"].run(None, {"x": np.ones((names["batch"], 8), np.float32)})
    assert output.shape == (256, 8)


def test_a_precision_over_the_error_limit_is_tried_and_cannot_win():
    result = onnxprof.tune(graphs.mlp(), goal="latency", max_error=1e-6, **NARROW)
    assert set(result.cases["precision"]) == {"fp32", "int8"}
    assert result.best["precision"] == "fp32"


def test_limits_that_nothing_meets_exit_3_with_the_nearest_miss(mlp_file, capsys):
    options = "--max-p95 0.001us --provider cpu --threads 1 --runs 6 --out out"
    assert main(["tune", str(mlp_file), *options.split()]) == 3
    assert "Nearest miss: cpu" in capsys.readouterr().out
    assert not Path("out/best.json").exists()


def test_a_search_needs_one_workload_and_leave_to_change_precision():
    with pytest.raises(InputError, match="--max-error"):
        onnxprof.tune(graphs.mlp(), precision="int8")
    with pytest.raises(InputError, match="--dim sequence_length=N"):
        onnxprof.tune(graphs.decoder())


def test_the_winning_model_stays_with_its_result(capsys):
    onnxprof.tune(
        graphs.mlp(width=8, rows=1), batch=[1, 2, 4, 8, 16], budget=0.01, out="out", **NARROW
    )
    assert main(["report", "out/profile.json", "--out", "out"]) == 0
    assert "Batches from 2 up were not tried" in capsys.readouterr().out
    for folder in ("out", "copy"):
        onnxprof.load("out").save(folder)
        assert Path(folder, "best.onnx").is_file()
    assert main(["out/best.onnx", "--out", "out"]) == 2
    assert not Path("out/earlier").exists()


def test_a_faster_setting_that_only_its_error_ruled_out_is_named():
    recording = read_recording(FIXTURES / "format-1" / "tune.json")
    index = next(i for i, m in enumerate(recording.measurements) if m.case.precision == "int8")
    recording.conclude(best=recording.result.default)
    recording.request = replace(recording.request, max_error=1e-9)
    turns = [Turn(0, 0.0, [1e-6])]
    recording.measurements[index] = replace(recording.measurements[index], turns=turns)
    assert re.search(r"int8, opt all, [\d .,–]+far over", text_of(wrap(recording)))


def test_a_precision_whose_outputs_change_shape_cannot_win():
    net = graphs.Net()
    x = net.dense(net.input("x", [1, 512]), 512, 512)
    net.add("NonZero", net.add("Relu", net.add("Sin", net.add("Mul", x, net.constant(1e4, "f")))))
    result = onnxprof.tune(net.model(kinds=[graphs.INT64]), goal="latency", max_error=9, **NARROW)
    assert "other shapes" in result.fixes.set_index("fix").loc["int8_dynamic", "reason"]
    assert result.best["precision"] == "fp32"
