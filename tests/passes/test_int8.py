"""The int8 quantizers that onnxprof writes itself: static, convolutions as MatMuls, and GRU."""

import math
from unittest import mock

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from onnxprof.graph.graph import read_graph
from onnxprof.graph.model import load_arguments, open_model
from onnxprof.passes.child import find_errors
from onnxprof.passes.editor import Editor, PassContext, open_session
from onnxprof.passes.quantization import calibration, static_int8
from onnxprof.passes.quantization.calibration import TensorStats
from onnxprof.passes.quantization.ranges import least_error_range, responsive_range, rounded
from onnxprof.runtime.workers.script.arrays import save_arrays
from tests import graphs
from tests.graphs import Net
from tests.passes.fixing import error, fixed, in_a_branch, layers, normal, run

STATIC = ["int8_static", "int8_static_fine"]


def feeds(*shape, count=9):
    return [{"x": normal(*shape, seed=seed)} for seed in range(count)]


def kernels(model, folder):
    open_session(model, optimized_model_filepath=str(folder / "optimized.onnx"))
    return [node.op_type for node in onnx.load(folder / "optimized.onnx").graph.node]


def between(net, x, kind):
    def scalar(value):
        return net.constant(value, "f")

    if kind == "Clip":
        return net.add("Clip", x, scalar(0), scalar(1.5))
    if kind == "SiLU":
        return net.add("Mul", x, net.add("Sigmoid", x))
    if kind == "residual":
        return net.add("Relu", net.add("Add", x, net.conv(x, 16, 16)))
    if kind == "MaxPool":
        return net.add("MaxPool", net.add("Relu", x), kernel_shape=[2, 2])
    if kind == "Resize":
        return net.add("Resize", x, "", scalar([1, 1, 2, 2]))
    if kind == "Split":
        first = net.add("Split", x, axis=1)
        net.nodes[-1].output.append(second := f"{first}_second")
        return net.add("Concat", second, net.conv(first, 8, 8), axis=1)
    if kind == "depthwise":
        return net.add("Conv", x, net.weight(16, 1, 3, 3), net.weight(16), group=16, pads=[1] * 4)
    return net.add(kind, x)


KINDS = "Relu Clip SiLU HardSwish LeakyRelu Tanh residual MaxPool Resize Split depthwise".split()


@settings(max_examples=40)
@given(st.sampled_from(STATIC), st.lists(st.sampled_from(KINDS), max_size=2), st.booleans())
def test_static_int8_runs_on_integers_and_keeps_the_outputs(tmp_path, key, kinds, returned):
    net = Net()
    x = net.conv(net.input("x", ["batch", 8, 8, 8]), 8, 16, "first")
    for kind in kinds:
        x = between(net, x, kind)
    model = net.model(net.conv(x, 16, 16, "last"), *[x] * returned)
    after = fixed(key, model, feeds(2, 8, 8, 8)[1:])
    assert layers(after)["first"] == layers(after)["last"] == "Conv"
    assert 0 < error(model, after, feeds(2, 8, 8, 8)[0]) < 0.07
    assert not {"Conv", "FusedConv"} & set(kernels(after, tmp_path))


def uneven():
    """Return two convolutions, between which the channels differ a hundredfold."""
    net, sizes = Net(), np.geomspace(0.1, 10, 32).astype("f")
    first = net.constant(normal(32, 8, 3, 3) * sizes[:, None, None, None] / 8, "f")
    x = net.add("Relu", net.add("Conv", net.input("x", [1, 8, 12, 12]), first))
    net.add("Conv", x, net.constant(normal(32, 32, 3, 3, seed=1) / sizes[:, None, None], "f"))
    return net.model()


def test_a_factor_for_each_channel_goes_into_the_weights_and_cuts_the_error():
    samples = feeds(1, 8, 12, 12)
    balanced = fixed("int8_static", uneven(), samples[1:])
    with mock.patch.object(static_int8, "factors_for", return_value=None):
        plain = fixed("int8_static", uneven(), samples[1:])
    assert error(uneven(), balanced, samples[0]) < error(uneven(), plain, samples[0]) / 3
    assert "Mul" not in layers(balanced).values()


def test_the_bias_takes_back_the_shift_that_rounded_weights_cause():
    weights, mean = normal(1, 6, 40, 9), 3 + normal(40)
    integers, scales, bias = rounded(weights, abs(weights).max((2, 3)) / 7, np.zeros(6), mean, 0.1)
    wanted = weights[0].sum(2) @ mean
    uncorrected = integers[0].sum(2) @ mean * scales
    assert abs(uncorrected - wanted).max() > 1
    np.testing.assert_allclose(uncorrected + bias, wanted, atol=1e-3)


def test_a_range_leaves_out_an_extreme_only_if_it_is_rare():
    def top(positions):
        values = abs(normal(500, 1))
        seen = TensorStats(
            np.zeros((1, 1)), np.full((1, 1), 50.0), values.mean(0), values, positions
        )
        return least_error_range(seen).scale * 255

    assert top(500) == pytest.approx(50) and top(1e7) < 25


@pytest.mark.parametrize(
    ("kind", "low", "high"),
    [
        ("Sigmoid", -6.9, 6.9),
        ("Gelu", -2.3, 20),
        ("HardSwish", -3, 20),
        ("Clip", 0, 1.5),
        ("Tanh", -3.5, 3.5),
        ("LeakyRelu", -20, 20),
    ],
)
def test_a_range_ends_where_the_activation_stops_responding(kind, low, high):
    net = Net()
    net.conv(between(net, net.input("x", [1, 16, 4, 4]), kind), 16, 16)
    graph = read_graph(net.model())
    assert responsive_range(graph, "x", -20, 20, ()) == pytest.approx((low, high), abs=0.1)
    assert responsive_range(graph, "x", -20, 20, ["x"]) == (-20, 20)


def test_a_second_pass_does_not_calibrate_again(tmp_path):
    save_arrays(tmp_path / "sample.npz", feeds(1, 8, 12, 12)[0])
    context = PassContext(tmp_path, samples=[str(tmp_path / "sample.npz")], cache=str(tmp_path))
    with mock.patch.object(calibration, "_observed", wraps=calibration._observed) as observed:
        for fine, count in ((False, 1), (True, 2)):
            editor = Editor(uneven(), context)
            static_int8.apply(
                fine, editor, [n for n in editor.graph.nodes if n.op == "Conv"][:count]
            )
    assert observed.call_count == 1


@settings(max_examples=40)
@given(st.integers(1, 2), st.integers(1, 3), st.booleans(), st.data())
def test_a_convolution_as_a_matmul(rank, stride, biased, data):
    size = data.draw(st.integers(1, 4)) if rank == 1 else 1
    pads = data.draw(st.lists(st.integers(0, 2), min_size=2 * rank, max_size=2 * rank))
    net, shape = Net(), [2, 32, *[11] * rank]
    weights = [net.weight(40, 32, *[size] * rank), *[net.weight(40)] * biased]
    gaps = [data.draw(st.integers(1, 3))] * rank
    x = net.input("x", shape)
    net.add("Conv", x, *weights, name="mine", strides=[stride] * rank, pads=pads, dilations=gaps)
    model = net.model(opset=data.draw(st.sampled_from([11, 18])))
    after = fixed("int8_smoothed", model, feeds(*shape)[1:3])
    assert layers(after)["mine"] == "MatMulIntegerToFloat"
    assert 0 < error(model, after, feeds(*shape)[0]) < 0.04


def test_other_convolutions_are_no_matmuls():
    assert fixed("int8_smoothed", graphs.cnn(channels=64)) is None


@settings(max_examples=30)
@given(
    st.sampled_from(["forward", "reverse", "bidirectional"]),
    st.integers(0, 1),
    st.lists(st.booleans(), min_size=4, max_size=4),
)
def test_gru(direction, reset_last, flags):
    biased, started, only_last, branched = flags
    net, ways, size = Net(), 1 + (direction == "bidirectional"), 64
    inputs = [net.weight(ways, 3 * size, width, fan_in=width) for width in (20, size)]
    inputs += [net.weight(ways, 6 * size) if biased else "", ""]
    inputs += [net.input("start", [ways, "batch", size])] if started else []
    attributes = {"hidden_size": size, "direction": direction, "linear_before_reset": reset_last}
    every = net.add("GRU", net.input("x", ["steps", "batch", 20]), *inputs, **attributes)
    net.nodes[-1].output[:] = ["" if only_last else every, "last"]
    model = net.model(*filter(None, net.nodes[-1].output), opset=12 + 5 * reset_last)
    model = in_a_branch(model) if branched else model
    feed = {"x": normal(7, 3, 20)} | ({"start": normal(ways, 3, size) / 2} if started else {})
    after = fixed("int8_gru", model)
    assert "GRU" not in layers(after).values() and 0 < error(model, after, feed) < 0.04
    assert run(after, feed)[-1].shape == (ways, 3, size)


def test_a_gru_with_lengths_is_left_alone():
    net = Net()
    weights = [net.weight(1, 192, 64) for _ in range(2)]
    lengths = net.input("lengths", [1], onnx.TensorProto.INT32)
    net.add("GRU", net.input("x", [5, 1, 64]), *weights, "", lengths, hidden_size=64)
    assert fixed("int8_gru", net.model()) is None


@pytest.mark.parametrize("key", ["int8_static", "int8_smoothed"])
def test_the_layer_whose_quantization_errs_most_is_found(key, tmp_path):
    net = Net()
    x = net.input("x", [8, 64])
    quiet = net.add("Mul", net.add("Tanh", net.dense(x, 64, 64, "quiet")), net.constant(1e-3, "f"))
    net.add("Add", quiet, net.dense(x, 64, 64, "loud"))
    model = open_model(graphs.save(net.model(), tmp_path / "m.onnx"), "m", tmp_path)
    save_arrays(sample := tmp_path / "sample.npz", feeds(8, 64)[0])
    context = {"folder": str(tmp_path), "samples": [str(sample)]}
    job = {"source": load_arguments(model), "layers": ["quiet", "loud"], "context": context}
    errors = find_errors(key, math.inf, **job)
    assert 0 < 100 * errors["quiet"] < errors["loud"] < 0.1
