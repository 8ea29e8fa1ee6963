"""What must hold for any graph."""

from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pandas.testing import assert_frame_equal

from onnxprof.report.result import wrap
from onnxprof.results.storage import encode, read_recording
from tests.graphs import Net
from tests.running import quick

CHANNELS, SIZE = 16, 4
UNARY = ["Relu", "Sigmoid", "HardSwish", "Identity", "Tanh", "Conv", "Conv", "Conv", "Norm", "Pool"]


@st.composite
def networks(draw):
    net = Net()
    tensors = [net.input("x", ["batch", CHANNELS, SIZE, SIZE])]
    for _ in range(draw(st.integers(4, 16))):
        op = draw(st.sampled_from([*UNARY, "Add", "Add", "Mul", "MatMul", "Transpose"]))
        x = tensors[-draw(st.sampled_from([1, 1, 1, min(3, len(tensors))]))]
        name = draw(st.sampled_from([None, None, "", "a.b", "a/c/d"]))
        if op == "Conv":
            y = net.conv(x, CHANNELS, CHANNELS, name, draw(st.sampled_from([1, 3])))
        elif op == "Norm":
            y = net.norm(x, CHANNELS, name)
        elif op == "Pool":
            y = net.add("MaxPool", x, name=name, kernel_shape=[3, 3], pads=[1] * 4)
        elif op == "MatMul":
            y = net.dense(x, SIZE, SIZE, name)
        elif op == "Transpose":
            y = net.add(op, x, name=name, perm=[0, 1, 3, 2])
        else:
            others = [draw(st.sampled_from(tensors))] if op in ("Add", "Mul") else []
            y = net.add(op, x, *others, name=name)
        tensors.append(y)
    used = {name for node in net.nodes for name in node.input}
    return net.model(*(name for name in tensors[1:] if name not in used))


@pytest.mark.e2e
@settings(max_examples=15)
@given(model=networks(), opt=st.sampled_from(["none", "basic", "extended", "all", "all"]))
def test_layers_count_once_tables_agree_and_a_saved_result_loads_back(model, opt, tmp_path):
    result = quick(model, opt=opt, runs=2)
    kernels, case = result.kernels, result.cases.iloc[0]

    # A layer with no kernel of its own, such as HardSwish, is the only kind that spans several.
    placed = Counter(
        layer
        for kernel in kernels.itertuples()
        for layer, kind in zip(kernel.layers, kernel.layer_types, strict=True)
        if kind != "HardSwish"
    )
    assert set(placed.values()) <= {1}
    assert "unknown" not in set(kernels["origin"])
    weights = {tensor.name: tensor.dims for tensor in model.graph.initializer}
    per_output = {"Conv": lambda w: w[1] * w[2] * w[3], "MatMul": lambda w: w[0]}
    heavy = [node for node in model.graph.node if node.op_type in per_output]
    macs = sum(per_output[node.op_type](weights[node.input[1]]) for node in heavy)
    assert case["macs"] == macs * CHANNELS * SIZE * SIZE

    top = result.modules[result.modules["depth"] == 1]
    for table in (kernels, result.op_types, result.patterns, top):
        assert table["time_ms"].sum() == pytest.approx(case["kernels_ms"])
    assert case["method"] == "clocks"
    assert result.op_types["count"].sum() == len(kernels)

    (tmp_path / "profile.json").write_bytes(encode(result._recording))
    loaded = read_recording(tmp_path)
    assert loaded == result._recording
    assert_frame_equal(wrap(loaded).kernels, kernels)
