"""Models and data in the formats that people really save them in."""

import os
import pickle
import zipfile
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import onnxprof
from tests import graphs
from tests.inputs.shortcuts import first_guess, no_peaks  # noqa: F401
from tests.passes.fixing import fixed, normal
from tests.running import quick, text_of

BRIEF = {"provider": "cpu", "threads": 1, "runs": 2, "warmup": 0}


def fed(inputs):
    return {given.name: (given.shape, given.values) for given in inputs}


def with_data_beside(model):
    onnx.save(model, "m.onnx", save_as_external_data=True, location="m.data", size_threshold=0)
    return "m.onnx"


@pytest.mark.e2e
def test_hard_linked_data_is_converted_and_a_pointer_is_named():
    path = with_data_beside(graphs.mlp())
    os.link("m.data", "other")
    assert list(quick(path, precision=["fp32", "int8"]).cases["status"]) == ["ok", "ok"]
    Path("m.data").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(ValueError, match=r"m\.data is a Git LFS pointer"):
        quick(path)


def test_a_zip_archive_is_named(mlp_file):
    with zipfile.ZipFile("a.zip", "w") as archive:
        archive.write(mlp_file, "in/model.onnx")
    with pytest.raises(ValueError, match=r"zip archive that holds in/model\.onnx\. Unpack"):
        quick("a.zip")
    with pytest.raises(ValueError, match=r"zip archive\. Unpack"):
        onnxprof.load("a.zip")


@pytest.mark.e2e
def test_a_sparse_initializer_is_a_weight():
    net = graphs.Net()
    net.add("MatMul", net.input("x", ["batch", 4]), "w", name="dense")
    parts = (
        numpy_helper.from_array(np.ones(2, "f"), "w"),
        numpy_helper.from_array(np.array([[0, 1], [3, 2]])),
    )
    (model := net.model()).graph.sparse_initializer.append(
        helper.make_sparse_tensor(*parts, [4, 3])
    )
    assert quick(model).cases[["macs", "weights_mb"]].values.tolist() == [[12, 48e-6]]


@pytest.mark.e2e
def test_a_float64_model_is_labeled_so():
    net = graphs.Net()
    net.add("MatMul", net.input("x", [1, 8], 11), net.constant(np.eye(8), "d"))
    result = quick(net.model(kinds=[11]))
    assert (result.cases["precision"][0], result.kernels["arithmetic"][0]) == ("fp64", "fp64")


@pytest.mark.e2e
def test_labels_a_missing_batch_axis_and_a_lone_tensor():
    np.savez("one.npz", X=normal(64), labels=np.array([{"cat": 1}]))
    result = quick(graphs.mlp(), inputs="one.npz")
    inputs = fed(result._recording.measurements[0].inputs)
    assert inputs == {"x": ([1, 64], "your data")} and "were ignored: labels" in text_of(result)
    onnx.save_tensor(numpy_helper.from_array(normal(1, 64)), "sample.pb")
    assert fed(first_guess(graphs.mlp(), "sample.pb")) == inputs


@pytest.mark.e2e
def test_a_test_set_may_leave_out_an_optional_input():
    net = graphs.Net()
    kind = helper.make_optional_type_proto(helper.make_tensor_type_proto(graphs.FLOAT, [1, 4]))
    net.inputs.append(helper.make_value_info("bias", kind))
    given = net.add("Cast", net.add("OptionalHasElement", "bias"), to=graphs.FLOAT)
    net.add("Mul", net.input("x", [1, 4]), given)
    x = numpy_helper.from_array(normal(1, 4), "x")
    sets = [
        [x],
        [numpy_helper.from_optional(normal(1, 4), "bias"), x],
        [numpy_helper.from_optional(None, "bias", 1), x],
    ]
    for number, messages in enumerate(sets):
        (folder := Path(f"data/test_data_set_{number}")).mkdir(parents=True)
        for place, message in enumerate(messages):
            (folder / f"input_{place}.pb").write_bytes(message.SerializeToString())
    result = quick(net.model(), inputs="data")
    assert list(fed(result._recording.measurements[0].inputs)) == ["x"]
    assert result.samples["latency_ms"].count() == 3


@pytest.mark.e2e
def test_an_input_named_file_is_calibrated():
    net = graphs.Net()
    net.conv(net.input("file", ["batch", 3, 8, 8]), 3, 8)
    assert quick(net.model(), precision="int8").cases["output_error"][0] < 0.1


def test_fp16_conversion_never_serialises_the_weights(tmp_path):
    """That is what fails above 2 GB."""
    infer = onnx.shape_inference.infer_shapes

    def limited(model, *more, **others):
        assert model.ByteSize() < 10_000
        return infer(model, *more, **others)

    with (
        mock.patch("onnx.shape_inference.infer_shapes", limited),
        mock.patch("onnxruntime.transformers.float16.infer_shapes", limited),
    ):
        after = fixed("fp16", graphs.mlp(), provider="cuda")
    assert {weight.data_type for weight in after.graph.initializer} == {onnx.TensorProto.FLOAT16}


@pytest.mark.e2e
def test_a_free_batch_is_run_when_the_outputs_length_depends_on_values():
    net = graphs.Net()
    length = net.add("ReduceMax", net.add("Abs", x := net.input("x", ["batch", 4])), keepdims=0)
    length = net.add("Cast", net.add("Mul", length, net.constant([100], "f")), to=graphs.INT64)
    net.add("Tile", x, net.add("Concat", net.constant([1]), length, axis=0))
    result = quick(net.model(), batch=[1, 2])
    assert list(result.cases["status"]) == ["ok", "ok"]
    assert "declares a dynamic batch axis" in text_of(result)


@pytest.mark.e2e
def test_an_unpickled_search_is_saved_with_its_model(no_report):
    result = onnxprof.tune(graphs.mlp(), goal="latency", opt="all", fix="no_arena", **BRIEF)
    content = pickle.dumps(result)
    result._scratch.cleanup()
    assert onnx.load(pickle.loads(content).save("out").with_name("best.onnx")).graph.node


@pytest.mark.e2e
@pytest.mark.usefixtures("no_peaks")
def test_no_model_costs_another_its_result(mlp_file):
    net = graphs.Net()
    net.input("x", [1])
    net.add("Sin", net.weight(3))
    folded = graphs.save(net.model(), Path("folded.onnx"))
    other = graphs.save(graphs.cnn(), Path("cnn.onnx"))

    def failing(kernels):
        assert "Conv" not in {kernel.op_type for kernel in kernels}
        return [None] * len(kernels)

    with mock.patch("onnxprof.profiler.tables.block_names", failing):
        result = onnxprof.profile([folded, other, mlp_file], out="out", **BRIEF)
    assert result.cases["latency_ms"].notna().all() and result.cases["kernels_ms"][2] > 0
    assert "cnn: No kernel times: onnxprof hit an internal error" in text_of(result)
