import json

import numpy as np
import pandas as pd
import pytest
from msgspec.structs import replace

import onnxprof
from onnxprof.cli import main
from onnxprof.errors import InputError
from onnxprof.results.storage import encode, read_recording
from tests import graphs
from tests.running import quick

BRIEFLY = {"threads": 1, "provider": "cpu", "runs": 18, "warmup": 1}


def planted(size):
    net = graphs.Net()
    x = net.conv(net.input("x", ["batch", 16, 48, 48]), 16, 16, "first", 1)
    net.conv(net.conv(x, 16, 16, "planted", size), 16, 16, "last", 1)
    return net.model()


def test_a_planted_slowdown_is_found_explained_and_trips_the_gate(tmp_path, capsys):
    a, b = (str(graphs.save(planted(size), tmp_path / f"{size}.onnx")) for size in (1, 15))
    options = "--threads 1 --provider cpu --runs 36 --fail-above 5% --format markdown --out out"
    assert main(["compare", a, b, *options.split()]) == 3
    text = capsys.readouterr().out
    assert "B is slower" in text
    assert "among layers, planted" in text
    assert "| --: |" in text
    pair = pd.read_csv("out/comparison.csv").iloc[0]
    assert 1.05 < pair["ratio_low"] < pair["ratio"] < pair["ratio_high"]
    assert pair["output_error"] > 0.1


def test_a_layer_lines_up_with_its_quantised_form():
    result = onnxprof.compare(graphs.mlp(), precision=["fp32", "int8"], **BRIEFLY)
    layer = result.changes.set_index(["level", "name"]).loc["layer", "first"]
    assert (layer["a_op_types"], layer["b_op_types"]) == (["MatMul"], ["DynamicQuantizeMatMul"])
    assert 0 < result.comparison["output_error"][0] < 0.1


def test_an_option_can_be_set_for_one_side():
    options = {"b:optimization.disable_specified_optimizers": "ConvActivationFusion"}
    result = onnxprof.compare(graphs.cnn(), opt="extended", session_option=options, **BRIEFLY)
    changes = result.changes.set_index(["level", "name"])
    assert changes["a_op_types"]["family", "Conv"] != changes["b_op_types"]["family", "Conv"]


def test_one_model_needs_something_that_differs():
    with pytest.raises(InputError, match="Nothing differs"):
        onnxprof.compare(graphs.mlp())


@pytest.mark.parametrize(("factor", "status"), [(1.07, 0), (100, 3)])
def test_saved_results_allow_for_drift_and_point_out_what_differs(
    swept, factor, status, tmp_path, capsys
):
    recording = read_recording(swept)
    for index, m in enumerate(recording.measurements):
        turns = [replace(t, calls_ms=[ms * factor for ms in t.calls_ms]) for t in m.turns]
        recording.measurements[index] = replace(m, turns=turns)
    for host, machine in recording.machines.items():
        recording.machines[host] = replace(machine, cpu="Another")
    (tmp_path / "b.json").write_bytes(encode(recording))
    assert (
        main(["compare", str(swept), "b.json", "--fail-above", "5%", "--format", "json"]) == status
    )
    found = json.loads(capsys.readouterr().out)
    assert [row["ratio"] for row in found["comparison"]] == pytest.approx([factor] * 3)
    assert any("differ in processor" in note for note in found["notes"])


def test_a_gate_that_could_not_have_tripped_says_so_in_the_markdown(swept, capsys):
    arguments = [str(swept), str(swept), "--fail-above", "5%", "--out", "out"]
    assert main(["compare", *arguments, "--format", "markdown"]) == 0
    assert "could not have tripped unless B took" in capsys.readouterr().out
    assert "could not have tripped" in " ".join(onnxprof.load("out").findings)


def test_precisions_report_their_error_and_what_really_ran():
    result = quick(graphs.cnn(), precision=["fp32", "int8", "fp16"])
    errors, text = result.cases["output_error"], " ".join(repr(result).split())
    assert np.isnan(errors[0])
    assert 0 < errors[1] < 0.2
    assert 0 < errors[2] < 0.01
    assert "QLinearConv" in set(result.kernels["op_type"])
    assert "no accuracy test" in text
    assert "is in integer kernels" in text


def test_calibration_uses_the_users_data():
    np.savez("data.npz", x=np.random.default_rng(0).normal(0, 50, (5, 3, 16, 16)))
    result = quick(graphs.cnn(), precision="int8", inputs="data.npz", batch=1)
    text = " ".join(repr(result).split())
    assert result.cases["output_error"][0] < 0.2
    assert "calibrated on 2 of your samples" in text and result.cases["error_samples"][0] == 3
    assert "no accuracy test" not in text


def subtracting(order, pick="ArgMax"):
    net = graphs.Net()
    for name in order:
        net.input(name, [1, 8])
    difference = net.add("Sub", "p", "q")
    return net.model(net.add(pick, difference, axis=1), difference, kinds=[graphs.INT64])


@pytest.mark.parametrize(("other", "error"), [(("qp",), 0), (("pq", "ArgMin"), 1)])
def test_inputs_are_matched_by_name_and_labels_count_as_outputs(other, error):
    result = onnxprof.compare(subtracting("pq"), subtracting(*other), provider="cpu", runs=1)
    assert result.comparison["output_error"][0] == error


def test_two_spellings_of_a_path_are_one_model(mlp_file):
    result = onnxprof.compare(mlp_file, "./mlp.onnx", opt=["none", "all"], provider="cpu", runs=1)
    assert list(result.cases["opt"]) == ["none", "all"]
