import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from msgspec.structs import replace

import onnxprof
from onnxprof.cli import main
from onnxprof.commands import compare as command
from onnxprof.errors import InputError
from onnxprof.results.storage import encode, read_recording
from tests import graphs
from tests.running import FIXTURES, quick, timed

pytestmark = pytest.mark.usefixtures("no_report")
BRIEFLY = {"threads": 1, "provider": "cpu", "runs": 1, "warmup": 0}


def planted(size):
    net = graphs.Net()
    x = net.conv(net.input("x", ["batch", 16, 48, 48]), 16, 16, "first", 1)
    net.conv(net.conv(x, 16, 16, "planted", size), 16, 16, "last", 1)
    return net.model()


def with_injected_times(measurement):
    """Every kernel takes 100 ms, except that B's planted layer takes 500."""

    def jittered(value, count):
        return [value * (1 + 0.001 * index * is_b) for index in range(count)]

    is_b, kernels = measurement.case.side == "B", []
    for kernel in measurement.kernels:
        time_us = 5e5 if is_b and "planted" in kernel.layers else 1e5
        kernels.append(replace(kernel, turns_us=jittered(time_us, len(kernel.turns_us))))
    calls_ms = jittered(sum(k.turns_us[0] for k in kernels) / 1e3, len(measurement.turns))
    turns = [replace(t, calls_ms=[ms]) for t, ms in zip(measurement.turns, calls_ms, strict=True)]
    return replace(measurement, turns=turns, kernels=kernels)


@pytest.mark.e2e
def test_a_planted_slowdown_is_found_explained_and_fails_the_limit(tmp_path, capsys, monkeypatch):
    def compare_models(run, recording, *arguments, real=command._compare_models):
        real(run, recording, *arguments)
        recording.measurements = list(map(with_injected_times, recording.measurements))

    monkeypatch.setattr(command, "_compare_models", compare_models)
    a, b = (str(graphs.save(planted(size), tmp_path / f"{size}.onnx")) for size in (1, 3))
    options = "--threads 1 --provider cpu --runs 3 --fail-above 5% --format markdown --out out"
    assert main(["compare", a, b, *options.split()]) == 3
    text = capsys.readouterr().out
    assert "B is slower" in text
    assert "Among single layers, it adds the most in planted" in text
    assert "| --: |" in text
    pair = pd.read_csv("out/comparison.csv").iloc[0]
    assert 1.05 < pair["ratio_low"] < pair["ratio"] < pair["ratio_high"]
    assert pair["output_error"] > 0.1


@pytest.mark.e2e
def test_a_layer_lines_up_with_its_quantized_copy():
    result = onnxprof.compare(graphs.mlp(), precision=["fp32", "int8"], **BRIEFLY)
    layer = result.changes.set_index(["level", "name"]).loc["layer", "first"]
    assert (layer["a_op_types"], layer["b_op_types"]) == (["MatMul"], ["DynamicQuantizeMatMul"])
    assert 0 < result.comparison["output_error"][0] < 0.1


@pytest.mark.e2e
def test_an_option_can_be_set_for_one_side():
    options = {"b:optimization.disable_specified_optimizers": "ConvActivationFusion"}
    result = onnxprof.compare(graphs.cnn(), opt="extended", session_option=options, **BRIEFLY)
    changes = result.changes.set_index(["level", "name"])
    assert changes["a_op_types"]["family", "Conv"] != changes["b_op_types"]["family", "Conv"]


def test_one_model_needs_something_that_differs():
    with pytest.raises(InputError, match="Nothing differs"):
        onnxprof.compare(graphs.mlp())


def saved_profile(path, factor=1, **machine):
    """Save a profile whose rounds take about `factor` ms, and return its number of cases."""
    recording = read_recording(FIXTURES / "format-4/profile.json")
    turns = timed(factor * np.linspace(1, 1.02, 12)).turns
    recording.measurements = [replace(m, turns=turns) for m in recording.measurements if m.turns]
    recording.machines = {host: replace(m, **machine) for host, m in recording.machines.items()}
    Path(path).write_bytes(encode(recording))
    return len(recording.measurements)


@pytest.mark.parametrize(("factor", "status"), [(1.07, 0), (1.3, 3)])
def test_saved_results_allow_for_drift_and_point_out_what_differs(factor, status, capsys):
    cases = saved_profile("a.json")
    saved_profile("b.json", factor, cpu="Another")
    assert main(["compare", "a.json", "b.json", "--fail-above", "5%", "--format", "json"]) == status
    found = json.loads(capsys.readouterr().out)
    assert [row["ratio"] for row in found["comparison"]] == pytest.approx([factor] * cases)
    (note,) = (note for note in found["notes"] if "differ in" in note)
    assert "differ in processor" in note and "Another for B" in note


def test_a_limit_that_could_not_have_tripped_says_so_in_the_markdown(capsys):
    saved_profile("a.json")
    arguments = ["a.json", "a.json", "--fail-above", "5%", "--out", "out"]
    assert main(["compare", *arguments, "--format", "markdown"]) == 0
    assert "--fail-above to detect B taking less than" in capsys.readouterr().out
    assert "too noisy for --fail-above to detect" in " ".join(onnxprof.load("out").findings)


@pytest.mark.e2e
def test_precisions_report_their_error_and_what_really_ran():
    result = quick(graphs.cnn(), precision=["fp32", "int8", "fp16"])
    errors, text = result.cases["output_error"], " ".join(repr(result).split())
    assert np.isnan(errors[0])
    assert 0 < errors[1] < 0.2
    assert 0 < errors[2] < 0.01
    assert "QLinearConv" in set(result.kernels["op_type"])
    assert "not a test of accuracy" in text and "To test accuracy, give real samples" in text
    assert "int8 recipe" in " ".join(result._summary.method)
    assert "int8 recipe" not in " ".join(result._summary.notes)
    assert "is in integer kernels" in text


@pytest.mark.e2e
def test_calibration_uses_the_users_data():
    np.savez("data.npz", x=np.random.default_rng(0).normal(0, 50, (5, 3, 16, 16)))
    result = quick(graphs.cnn(), precision="int8", inputs="data.npz", batch=1)
    text = " ".join(repr(result).split())
    assert result.cases["output_error"][0] < 0.2
    assert "calibrated on 2 of your samples" in text and result.cases["error_samples"][0] == 3
    assert "not a test of accuracy" not in text and "To test accuracy" not in text


def subtracting(order, pick="ArgMax"):
    net = graphs.Net()
    for name in order:
        net.input(name, [1, 8])
    difference = net.add("Sub", "p", "q")
    return net.model(net.add(pick, difference, axis=1), difference, kinds=[graphs.INT64])


@pytest.mark.e2e
@pytest.mark.parametrize(("other", "error"), [(("qp",), 0), (("pq", "ArgMin"), 1)])
def test_inputs_are_matched_by_name_and_labels_count_as_outputs(other, error):
    result = onnxprof.compare(subtracting("pq"), subtracting(*other), **BRIEFLY)
    assert result.comparison["output_error"][0] == error


@pytest.mark.e2e
def test_two_spellings_of_a_path_are_one_model(mlp_file):
    result = onnxprof.compare(mlp_file, "./mlp.onnx", opt=["none", "all"], **BRIEFLY)
    assert list(result.cases["opt"]) == ["none", "all"]
