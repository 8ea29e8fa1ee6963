"""Slips in what is typed, and trouble that must not reach the terminal raw."""

import errno
import os
import shutil
import subprocess
import sys
import warnings
from pathlib import Path

import onnxruntime as ort
import pandas as pd
import pytest

from onnxprof.cli import main
from onnxprof.report import history
from tests import graphs
from tests.inputs.shortcuts import no_peaks  # noqa: F401
from tests.running import BRIEFLY, COMMAND, FIXTURES
from tests.runtime.programs import program


@pytest.mark.parametrize(
    ("words", "warning"),
    [
        ("missing.onnx --rate 1,500", "--rate 1,500 is read as 1 and 500"),
        ("missing.onnx --rate 2,5", "is read as 2 and 5"),
        ("missing.onnx --dim n=1,024", "--dim 1,024 is read as 1 and 024"),
        ("tune missing.onnx --max-error 5", "--max-error 5 is read as 500%. Did you mean 5%?"),
        ("compare a.onnx b.onnx --max-drop 1", "--max-drop 1 is read as 100%"),
        ("tune missing.onnx --max-error 5% --rate 50 100 --dim n=32,128 --batch 1,2,8", ""),
    ],
)
def test_a_number_that_may_be_misread_is_warned_of(words, warning, capsys):
    assert main(words.split()) == 2
    errors = capsys.readouterr().err
    assert warning in errors and ("warning" in errors) == bool(warning)


@pytest.mark.e2e
@pytest.mark.skipif(sys.platform != "linux", reason="ulimit -v")
def test_under_a_memory_cap_a_huge_batch_costs_only_itself(tmp_path):
    model = graphs.save(graphs.mlp(width=8), tmp_path / "m.onnx")
    words = [model, "--batch", "1", "100000000", "--provider", "cpu", *BRIEFLY, "--out", "out"]
    capped = ["bash", "-c", 'ulimit -v 3000000; exec "$@"', "-", *COMMAND, *words]
    done = subprocess.run(capped, capture_output=True, text=True, check=False)
    assert done.returncode == 1 and "Traceback" not in done.stderr
    cases = pd.read_csv("out/cases.csv")
    assert cases["latency_ms"][0] > 0 and "memory" in cases["reason"][1]


@pytest.mark.e2e
@pytest.mark.usefixtures("no_peaks")
def test_outputs_that_overflow_raise_no_warning_of_numpys(tmp_path, capfd):
    net = graphs.Net()
    large = net.add("Mul", net.dense(net.input("x", ["batch", 8]), 8, 8), net.constant(1e3, "f"))
    model = graphs.save(
        net.model(net.add("Exp", large), net.add("Log", large)), tmp_path / "m.onnx"
    )
    with warnings.catch_warnings(record=True, action="always", category=RuntimeWarning) as raised:
        main([str(model), "--precision", "fp32", "fp16", "int8", "--batch", "2", *BRIEFLY])
    assert not [warning for warning in raised if warning.category is RuntimeWarning]
    printed = capfd.readouterr()
    assert "Report:" in printed.out and "Warning" not in printed.err


@pytest.mark.e2e
@pytest.mark.usefixtures("no_report", "no_peaks")
def test_a_program_with_an_ort_file_is_replayed_but_not_told_to_tune_it(capsys):
    app = program("opened('mlp.ort').run(None, feed())")
    options = ort.SessionOptions()
    options.optimized_model_filepath = "mlp.ort"
    ort.InferenceSession("mlp.onnx", options, ["CPUExecutionProvider"])
    main(["run", "--runs", "2", "--", *app])
    printed = capsys.readouterr().out
    assert "Slowest kernels" in printed and "onnxprof tune" not in printed


def test_a_full_disk_is_one_short_line_however_many_files_it_stopped(capsys, monkeypatch):
    def fill_up(source, target):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), target)

    Path("kept").mkdir()
    for number in range(200):
        Path(f"kept/{number}.npz").touch()
    monkeypatch.setattr(
        history, "History", lambda *_: shutil.copytree("kept", "copy", copy_function=fill_up)
    )
    assert main(["history", "kept"]) == 1
    errors = capsys.readouterr().err
    assert len(errors) < 200 and "No space left" in errors and "Free some space" in errors


@pytest.mark.usefixtures("no_report")
def test_a_tilde_is_the_home_folder_in_onnxprofs_own_arguments_only(tmp_path, monkeypatch):
    home = tmp_path / "home"
    shutil.copytree(FIXTURES / "format-1", home / "saved")
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(home))
    assert main(["report", "~/saved", "--out=~/redrawn"]) == 0
    assert (home / "redrawn/report.html").is_file()
    code = "import pathlib, sys; pathlib.Path('argument').write_text(sys.argv[1])"
    main(["run", "--out", "~/run", "--", sys.executable, "-c", code, "~/data"])
    assert Path("argument").read_text() == "~/data"


@pytest.mark.e2e
@pytest.mark.usefixtures("no_report", "no_peaks")
def test_a_runtime_warning_from_the_users_metric_is_shown(mlp_file):
    Path("metric.py").write_text(
        "import warnings\n"
        "def score(reference, outputs, sample):\n"
        "    warnings.warn('the vocabulary is missing', RuntimeWarning)\n"
        "    return 1.0\n"
    )
    words = ["--precision", "fp16", "--metric", "metric.py:score", "--provider", "cpu", *BRIEFLY]
    with pytest.warns(RuntimeWarning, match="vocabulary"):
        assert main([str(mlp_file), *words]) == 0
