"""Validation refuses a candidate that cannot take the original's place."""

from pathlib import Path
from unittest import mock

import numpy as np
import onnx
import pytest
from onnx import helper

import onnxprof
from onnxprof.graph.model import open_model
from onnxprof.passes.jobs import PassJob
from onnxprof.runtime.workers.script.difference import relative_error
from tests import graphs
from tests.decoders import Decoder
from tests.passes.fixing import error, fixed, layers, normal, run
from tests.running import quick, text_of
from tests.tuner.timing import without_benchmarks

pytestmark = pytest.mark.usefixtures("no_report")


@without_benchmarks()
def tuned(model, fix, samples=(), **options):
    """Tune with one fix, which wins its benchmark. Return its row, best.onnx and the result."""
    for index, sample in enumerate(samples):
        Path("data").mkdir(exist_ok=True)
        np.savez(f"data/{index}.npz", **sample)
    narrow = {"goal": "latency", "threads": 1, "runs": 2, "warmup": 0, "out": "out"}
    result = onnxprof.tune(model, fix=fix, inputs="data" if samples else None, **narrow | options)
    rows = result.fixes.set_index("fix")
    return rows.loc[fix] if fix in rows.index else rows, onnx.load("out/best.onnx"), result


def detector():
    net = graphs.Net()
    x = net.add("Relu", net.conv(net.input("images", [1, 3, 16, 16]), 3, 64, "stem"))
    x = net.add("Relu", net.conv(x, 64, 64, "body"))
    boxes = net.add("Reshape", net.conv(x, 64, 4, "boxes", 1), net.constant([0, 4, -1]))
    boxes = net.add("Mul", net.add("Add", boxes, net.constant(40, "f")), net.constant(8, "f"))
    scores = net.add("Sub", net.conv(x, 64, 20, "scores", 1), net.constant(3, "f"))
    scores = net.add("Sigmoid", net.add("Reshape", scores, net.constant([0, 20, -1])))
    net.add("Concat", boxes, scores, axis=1)
    return net.model()


@pytest.mark.e2e
def test_a_detectors_scores_survive_static_int8():
    samples = [{"images": normal(1, 3, 16, 16, seed=seed)} for seed in range(9)]
    row, best, _ = tuned(detector(), "int8_static", samples[:8], max_error=0.1)
    assert row["status"] == "kept" and "QuantizeLinear" in layers(best).values()
    after, before = (run(model, samples[8])[0][:, 4:] for model in (best, detector()))
    assert relative_error(after, before) < 0.1
    assert row["output_error"] == pytest.approx(relative_error(after, before), rel=0.5)


def edited(edit):
    """Has every fix return the model with this edit instead."""

    def fix(job):
        model = job.context.model
        edit(proto := onnx.load(model.path))
        folder = job.host.context.scratch / "edited"
        return open_model(graphs.save(proto, folder / "best.onnx"), model.name, folder)

    return mock.patch.object(PassJob, "fixed", fix)


def with_shapes(model):
    del model.graph.value_info[:]
    return onnx.shape_inference.infer_shapes(model)


@pytest.mark.e2e
def test_a_dead_detector_is_refused_however_much_error_is_allowed():
    def kill(model):
        for weight in model.graph.initializer:
            if weight.raw_data == np.float32(3).tobytes():
                weight.raw_data = np.float32(1e4).tobytes()

    with edited(kill):
        row, best, _ = tuned(detector(), "int8_static", max_error=9)
    assert row["status"] == "over the error limit" and "is always 0" in row["reason"]
    assert run(best, {"images": normal(1, 3, 16, 16)})[0][:, 4:].max() > 0.1


@pytest.mark.e2e
@pytest.mark.parametrize(
    ("edit", "reason"),
    [
        (lambda model: helper.set_model_props(model, {"names": "other"}), "changes the metadata"),
        (
            lambda model: model.graph.output[0].type.tensor_type.ClearField("shape"),
            "changes the output",
        ),
        (
            lambda model: model.graph.node.append(
                helper.make_node("LayerNormalization", ["x", "x"], ["y"])
            ),
            "fails onnx.checker",
        ),
    ],
)
def test_a_copy_that_is_no_drop_in_is_refused(edit, reason):
    model = with_shapes(graphs.mlp())
    model.opset_import[0].version = 13
    with edited(edit):
        row, best, _ = tuned(model, "int8_dynamic", max_error=0.1)
    assert reason in row["reason"] and row["status"] != "kept"
    assert best == model


def with_an_outlier():
    """One scale for the call rounds every other row away."""
    rows = normal(32, 64)
    rows[5] *= 60
    net = graphs.Net()
    net.add("Tanh", net.dense(net.input("x", ["batch", 64]), 64, 64, "matmul"))
    return net.model(), rows


@pytest.mark.e2e
def test_the_error_is_that_of_the_batch_as_it_is_called():
    model, rows = with_an_outlier()
    whole = error(model, fixed("int8_dynamic", model), {"x": rows})
    row, _, result = tuned(model, "int8_dynamic", [{"x": rows}], max_error=0.05)
    assert result.best["batch"] == 32 and row["status"] == "over the error limit"
    assert row["output_error"] == pytest.approx(whole) and whole > 0.1
    errors = quick(model, inputs="data", precision="int8", batch=[1, 32]).cases["output_error"]
    assert errors[0] < 0.05 and errors[1] == pytest.approx(whole)


def masked():
    net = graphs.Net()
    x = net.dense(net.input("x", ["batch", "sequence", 64]), 64, 64, "first")
    mask = net.add("Cast", net.input("attention_mask", ["batch", "sequence"], graphs.INT64), to=1)
    bias = net.add("Mul", net.add("Sub", mask, net.constant(1, "f")), net.constant(1e4, "f"))
    scores = net.add("MatMul", x, net.add("Transpose", x, perm=[0, 2, 1]))
    scores = net.add("Div", scores, net.constant(64, "f"))
    scores = net.add("Add", scores, net.add("Unsqueeze", bias, net.constant([1])))
    net.dense(net.add("MatMul", net.add("Softmax", scores), x), 64, 64, "last")
    return net.model()


UNPADDED = [
    {"x": normal(1, 8, 64, seed=i), "attention_mask": np.ones((1, 8), int)} for i in range(16)
]


def test_static_int8_leaves_the_mask_in_float():
    after = fixed("int8_static", masked(), UNPADDED)
    padded = UNPADDED[0] | {"attention_mask": np.array([[1] * 4 + [0] * 4])}
    other = padded | {
        "x": padded["x"] * np.where(padded["attention_mask"], 1, -1)[..., None].astype("f")
    }
    first, second = (run(after, feed)[0][:, :4] for feed in (padded, other))
    np.testing.assert_array_equal(first, second)


@pytest.mark.e2e
def test_a_mask_that_no_sample_used_is_varied():
    row, _, result = tuned(masked(), "weights_8bit", UNPADDED, max_error=0.1)
    assert row["status"] == "kept" and "acceptable with attention_mask half 0" in text_of(result)


@pytest.mark.e2e
def test_a_copy_that_ignores_the_mask_is_refused():
    def unmask(model):
        large = np.float32(1e4).tobytes()
        (size,) = (weight for weight in model.graph.initializer if weight.raw_data == large)
        size.raw_data = np.float32(0).tobytes()

    with edited(unmask):
        row, _, _ = tuned(masked(), "int8_static", UNPADDED, max_error=0.1)
    assert (row["output_error"], row["status"]) == (0, "over the error limit")
    assert "with attention_mask half 0, which no sample has" in row["reason"]


def with_strength(default=None):
    net = graphs.Net()
    x = net.add("Tanh", net.dense(net.input("x", ["batch", 64]), 64, 64, "first"))
    net.dense(net.add("Mul", x, net.input("strength", [])), 64, 64, "second")
    if default is not None:
        net.weights.append(onnx.numpy_helper.from_array(np.float32(default), "strength"))
    return net.model()


@pytest.mark.e2e
@pytest.mark.parametrize("default", [None, 0.5])
def test_static_int8_that_clips_a_setting_is_refused(default):
    setting = {} if default else {"strength": np.float32(0.5)}
    samples = [{"x": normal(4, 64, seed=seed)} | setting for seed in range(8)]
    row, best, _ = tuned(with_strength(default), "int8_static", samples, max_error=0.1)
    stronger = samples[0] | {"strength": np.array(1, "f")}
    assert error(with_strength(default), best, stronger) < 0.1
    assert default or "with strength doubled" in row["reason"]


@pytest.mark.e2e
@pytest.mark.parametrize("listed", [False, True])
def test_an_input_with_a_default_that_the_samples_set_stays_an_input(listed):
    model = with_strength(default=1)
    for weight in model.graph.initializer[:2] if listed else ():
        model.graph.input.append(helper.make_tensor_value_info(weight.name, 1, weight.dims))
    samples = [{"x": normal(4, 64, seed=i), "strength": np.array(i + 2, "f")} for i in range(4)]
    row, best, result = tuned(model, "int8_dynamic", samples, max_error=0.1)
    assert row["status"] == "kept" and error(model, best, samples[3]) < 0.1
    assert [value.name for value in best.graph.input] == ["x", "strength"]
    assert ("no longer takes w0, w1" in text_of(result)) == listed
    assert "left out" not in text_of(result)


@pytest.mark.e2e
def test_a_branch_that_no_sample_takes_is_left_alone():
    net, branches = graphs.Net(), {}
    x = net.input("x", ["batch", 64])
    for name in ("then", "else"):
        body = graphs.Net(f"{name}_")
        branches[f"{name}_branch"] = body.graph(body.dense(x, 64, 64, name))
    calm = net.add("Less", net.add("ReduceMax", x, keepdims=0), net.constant(50, "f"))
    net.add("If", calm, **branches)
    samples = [{"x": normal(2, 64, seed=seed)} for seed in range(4)]
    row, best, result = tuned(net.model(), "weights_8bit", samples, max_error=0.1)
    assert (row["layers"], layers(best)["then"], layers(best)["else"]) == (
        ["then"],
        "MatMulNBits",
        "MatMul",
    )
    assert "No fix changed the 1 layer in branches" in text_of(result)


def test_attention_among_marked_tokens_is_not_fused():
    assert fixed("decoder_attention", Decoder(marked=True).whole()) is None


@pytest.mark.e2e
@pytest.mark.parametrize("last", ["Sqrt", "NonZero"])
def test_outputs_that_are_all_nan_or_empty_pass_no_check(last):
    net = graphs.Net()
    x = net.add(
        "Sub", net.add("Tanh", net.dense(net.input("x", [1, 64]), 64, 64)), net.constant(2, "f")
    )
    net.add(last, net.add("Relu", x) if last == "NonZero" else x)
    model = net.model(kinds=[graphs.INT64] * (last == "NonZero"))
    row, best, result = tuned(model, "int8_dynamic", max_error=0.1)
    assert row["status"] == "not tried" and "empty or NaN" in row["reason"]
    assert best == model and result.best["output_error"] is None
    converted = quick(model, precision="int8")
    assert converted.cases["output_error"].isna().all() and "not checked" in text_of(converted)


@pytest.mark.e2e
def test_denormal_weights_are_zeroed_in_the_file_and_no_option_is_set():
    model = graphs.mlp()
    weight = normal(64, 64) * np.where(np.arange(64) % 2, 1, 1e-40).astype("f")
    model.graph.initializer[0].raw_data = weight.tobytes()
    row, best, result = tuned(model, "denormals_as_zero")
    assert (row["status"], row["added_error"]) == ("kept", 0)
    assert not onnx.numpy_helper.to_array(best.graph.initializer[0])[:, ::2].any()
    assert "denormal" not in result.best["python"]
    assert tuned(graphs.mlp(), "denormals_as_zero")[0]["reason"] == "no weight is under 1e-30"


@pytest.mark.e2e
def test_a_freed_batch_passes_the_checker():
    model = with_shapes(graphs.cnn(batch=1))
    _, best, result = tuned(model, "stft", goal="throughput", batch=[1, 4])
    onnx.checker.check_model(best, full_check=True)
    dims = best.graph.output[0].type.tensor_type.shape.dim
    assert [dim.dim_param or dim.dim_value for dim in dims] == ["batch", 10]
    assert "except that its batch size is dynamic" in text_of(result)


def test_batch_normalization_is_folded_without_the_quantizers_own_preprocessing():
    with mock.patch("onnxruntime.quantization.quant_pre_process", side_effect=AssertionError):
        after = fixed("int8_static", graphs.cnn(), [{"x": normal(1, 3, 16, 16)}])
    assert "BatchNormalization" not in layers(after).values()
