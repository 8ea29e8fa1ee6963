"""Each rewrite that changes the outputs, over generated shapes and attributes."""

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace
from onnxruntime.quantization import QuantType, quantize_dynamic
from onnxruntime.transformers.float16 import convert_float_to_float16

from onnxprof.graph.file import all_nodes
from onnxprof.passes.quantization.converters import has_wide_accumulators
from onnxprof.passes.quantization.weights import paired_steps
from tests import graphs
from tests.graphs import Net
from tests.passes.fixing import MACHINE, error, fixed, in_a_branch, layers, normal, run

FEW = settings(max_examples=30)
X86 = replace(MACHINE, instruction_sets=["avx"])


def matmul(data, rows, columns):
    net, variant = Net(), data.draw(st.sampled_from(["MatMul", "transposed", "Gemm"]))
    shape = [3, rows] if variant == "Gemm" else [2, 3, rows][data.draw(st.integers(0, 2)) :]
    x = net.input("x", shape)
    if variant == "Gemm":
        flipped, bias = (
            data.draw(st.integers(0, 1)),
            [net.weight(columns)] * data.draw(st.integers(0, 1)),
        )
        weight = net.weight(*[rows, columns][:: -1 if flipped else 1])
        net.add("Gemm", x, weight, *bias, name="mine", transB=flipped, alpha=0.5, beta=3.0)
    else:
        weight = (
            net.add("Transpose", net.weight(columns, rows))
            if variant == "transposed"
            else net.weight(rows, columns)
        )
        net.add("MatMul", x, weight, name="mine")
    model = net.model(opset=data.draw(st.sampled_from([11, 18])))
    return (in_a_branch(model) if data.draw(st.booleans()) else model), shape


@pytest.mark.parametrize(
    ("key", "op", "most"),
    [
        ("int8_per_token", "DynamicQuantizeMatMul", 0.03),
        ("int8_smoothed", "MatMulInteger", 0.04),
        ("weights_8bit", "MatMulNBits", 0.02),
        ("weights_4bit", "MatMulNBits", 0.15),
    ],
)
@FEW
@given(st.integers(32, 200), st.integers(32, 70), st.data())
def test_matmuls_in_fewer_bits(key, op, most, rows, columns, data):
    model, shape = matmul(data, rows, columns)
    after = fixed(key, model, [{"x": normal(*shape, seed=1)}])
    assert layers(after)["mine"] == op and not {"MatMul", "Gemm"} & {*layers(after).values()}
    assert 0 < error(model, after, {"x": normal(*shape)}) < most
    assert np.isfinite(run(after, {"x": np.zeros(shape, "f")})[0]).all()


@pytest.mark.parametrize("key", ["int8_per_token", "weights_8bit"])
def test_matmuls_without_a_large_float_weight_are_left_alone(key):
    net = Net()
    x = net.input("x", [40, 40])
    net.add("MatMul", x, x), net.add("MatMul", net.weight(40, 40), x), net.dense(x, 40, 2)
    net.add("Gemm", x, net.weight(40, 40), transA=1), net.add("MatMul", x, net.weight(2, 40, 40))
    assert fixed(key, net.model()) is None


def test_scaling_each_token_and_channel_beats_plain_int8_on_outliers():
    net = Net()
    net.dense(net.input("x", [32, 128]), 128, 64)
    scale = np.where(np.arange(128) < 2, 60, 1) * np.where(np.arange(32) < 1, 10, 1)[:, None]
    samples = [{"x": (normal(32, 128, seed=seed) * scale).astype("f")} for seed in range(4)]
    plain, ours = (
        fixed(key, net.model(), samples[1:]) for key in ("int8_dynamic", "int8_per_token")
    )
    # Without wide accumulators the weights are coarser, and their error is most of what is left.
    gain = 3 if has_wide_accumulators(MACHINE.instruction_sets) else 1.5
    assert error(net.model(), ours, samples[0]) < error(net.model(), plain, samples[0]) / gain


@pytest.mark.parametrize(("loud", "op"), [(1, "MatMulInteger"), (40, "DynamicQuantizeMatMul")])
def test_only_a_layer_with_a_loud_token_gets_a_scale_for_each(loud, op):
    net = Net()
    net.dense(net.input("x", [32, 128]), 128, 64)
    scale = np.where(np.arange(32) < 1, loud, 1)[:, None].astype("f")
    samples = [{"x": normal(32, 128, seed=seed) * scale} for seed in range(4)]
    after = fixed("int8_smoothed", net.model(), samples[1:])
    actual, expected = (run(model, samples[0])[0][1:] for model in (after, net.model()))
    assert op in layers(after).values()
    assert np.linalg.norm(actual - expected) < 0.03 * np.linalg.norm(expected)


@given(st.integers(1, 40), st.integers(1, 3), st.integers(0, 99))
def test_paired_weights_cannot_saturate_16_bits(inputs, positions, seed):
    weights = normal(1, 5, inputs, positions, seed=seed)
    steps = paired_steps(weights)
    # The runtime lays the input channels of one position side by side.
    rows = np.round(weights / steps[..., None, None])[0].transpose(0, 2, 1).reshape(5, -1)
    pairs = np.pad(rows, [(0, 0), (0, rows.shape[1] % 2)]).reshape(5, -1, 2)
    assert abs(rows).max() <= 127 and 255 * abs(pairs.sum(2)).max() < 2**15
    assert (steps <= abs(weights).max((2, 3)) / 62.9).all()


def test_dynamic_int8_reaches_into_a_branch_and_keeps_the_names():
    onnx.helper.set_model_props(model := graphs.branching(), {"labels": "cat"})
    after = fixed("int8_dynamic", model)
    assert layers(after)["wide"] == layers(after)["narrow"] == "MatMulInteger"
    assert (after.metadata_props, after.graph.output) == (model.metadata_props, model.graph.output)
    assert error(model, after, {"x": normal(2, 8), "sr": np.array(16000)}) < 0.03


@FEW
@given(st.sampled_from([0, 1, 2, 3, 4]), st.integers(32, 100), st.data())
def test_accuracy_level(level, rows, data):
    model, shape = matmul(data, rows, 32)
    model = fixed("weights_4bit", model)
    for attribute in (attribute for node in all_nodes(model.graph) for attribute in node.attribute):
        if attribute.name == "accuracy_level":
            attribute.i = level
    after = fixed("accuracy_level", model)
    assert (after is None) == (level == 4)
    if level != 4:
        assert fixed("accuracy_level", after) is None
        assert error(model, after, {"x": normal(*shape)}) < 0.02


@FEW
@given(
    st.integers(-20, 20), st.integers(1, 9), st.sampled_from(["", "pooled", "returned"]), st.data()
)
def test_signed_activations(offset, width, twist, data):
    net = Net()
    scale, zero = net.constant(0.05, "f"), net.constant(offset, np.int8)
    stored = net.add("QuantizeLinear", net.input("x", [1, width, 6, 6]), scale, zero)
    x = net.add("MaxPool", stored, kernel_shape=[1, 1]) if twist == "pooled" else stored
    x = net.add("DequantizeLinear", x, scale, zero)
    weight = net.constant(np.arange(width * width).reshape(width, width, 1, 1) % 50, np.int8)
    y = net.add("Add", net.add("Conv", x, net.add("DequantizeLinear", weight, scale)), x)
    model = net.model(
        y, *[stored] * (twist == "returned"), kinds=[graphs.FLOAT, onnx.TensorProto.INT8]
    )
    model = in_a_branch(model) if data.draw(st.booleans()) else model
    after = fixed("signed_activations", model, machine=X86)
    assert (after is None) == (twist == "returned")
    if after:
        assert error(model, after, {"x": 4 * normal(1, width, 6, 6)}) < 1e-4
        assert fixed("signed_activations", after, machine=X86) is None
        assert fixed("signed_activations", model, machine=replace(X86, instruction_sets=[])) is None


@settings(max_examples=15)
@given(st.integers(1, 2), st.integers(1, 3), st.integers(1, 2), st.booleans(), st.booleans())
def test_conv_integer(tmp_path, rank, size, groups, biased, shared):
    net = Net()
    x = net.input("x", [1, 4, *[7] * rank])
    weights = [net.weight(6, 4 // groups, *[size] * rank), *[net.weight(6)] * biased]
    y = net.add("Conv", x, *weights, name="mine", group=groups, strides=[2] * rank)
    others = [net.add("Conv", x, net.weight(2, 4, *[1] * rank))] if shared else []
    quantize_dynamic(net.model(y, *others), tmp_path / "q.onnx", weight_type=QuantType.QUInt8)
    after = fixed("conv_integer", model := onnx.load(tmp_path / "q.onnx"))
    assert not {"ConvInteger", "DynamicQuantizeLinear"} & {*layers(after).values()}
    assert error(model, after, {"x": normal(1, 4, *[7] * rank)}) < 0.02


def test_a_conv_integer_whose_integers_are_wanted_is_left_alone():
    net = Net()
    x = net.input("x", [1, 1, 3, 3], onnx.TensorProto.UINT8)
    net.add("ConvInteger", x, net.constant(np.ones((1, 1, 1, 1)), np.uint8))
    assert fixed("conv_integer", net.model(kinds=[onnx.TensorProto.INT32])) is None


@FEW
@given(st.integers(32, 64), st.booleans(), st.data())
def test_fp16_in_fp32(rows, keep_types, data):
    model, shape = matmul(data, rows, 32)
    assert fixed("fp16_in_fp32", model) is None
    model = convert_float_to_float16(model, keep_io_types=keep_types)
    after = fixed("fp16_in_fp32", model)
    assert onnx.TensorProto.FLOAT16 not in [tensor.data_type for tensor in after.graph.initializer]
    assert error(model, after, {"x": normal(*shape).astype("f" if keep_types else "f2")}) < 2e-3


@FEW
@given(st.integers(1, 5), st.integers(2, 6))
def test_without_zipmap_the_same_scores_come_as_a_tensor(rows, classes):
    net = Net()
    net.add(
        "ZipMap",
        net.input("x", ["rows", classes]),
        domain="ai.onnx.ml",
        classlabels_int64s=list(range(classes)),
    )
    model = net.model()
    model.graph.output[0].ClearField("type")
    model.opset_import.add(domain="ai.onnx.ml", version=1)
    feed = {"x": normal(rows, classes)}
    assert run(fixed("zipmap", model), feed)[0].tolist() == [
        list(row.values()) for row in run(model, feed)[0]
    ]


@FEW
@given(st.integers(1, 5), st.booleans(), st.booleans())
def test_out_of_training_mode_a_model_computes_as_in_inference(width, norm, dropout):
    def built(norm, dropout):
        net = Net()
        x = net.norm(net.input("x", [2, width, 3, 3]), width)
        if norm:
            net.nodes[-1].output.extend(["mean", "variance"])
            net.nodes[-1].attribute.append(onnx.helper.make_attribute("training_mode", 1))
        net.add("Dropout", x, net.constant(0.5, "f"), net.constant(dropout, bool))
        return net.model()

    after = fixed("training_mode", built(norm, dropout))
    if norm or dropout:
        assert error(built(False, False), after, {"x": normal(2, width, 3, 3)}) < 1e-5
    else:
        assert after is None
