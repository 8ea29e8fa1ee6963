from collections import Counter

import numpy as np
import onnx
import pytest

from onnxprof.graph.op_types import family, is_heavy
from tests import graphs
from tests.graphs import Net
from tests.profiler import expanded
from tests.profiler.in_process import mapped, measured, ones
from tests.running import quick, text_of

OPTS = ["none", "basic", "extended", "all"]


def check_heavy_layers(model, kernels):
    """Each is in exactly one kernel, of its own kind."""
    placed = Counter(
        (layer, family(kernel.op_type))
        for kernel in kernels.itertuples()
        for layer in kernel.layers
    )
    for node in model.graph.node:
        assert not is_heavy(node.op_type) or placed[node.name, family(node.op_type)] == 1, node.name
    assert "unknown" not in set(kernels["origin"])


@pytest.mark.parametrize("build", [graphs.cnn, graphs.encoder])
def test_layers_and_their_work_are_found_at_every_optimization_level(build):
    results = [mapped(build(), ones(build(), 4), opt=opt) for opt in OPTS]
    (macs,) = {result.cases["macs"][0] for result in results}
    assert macs > 0
    for result in results:
        check_heavy_layers(build(), result.kernels)


@pytest.mark.e2e
@pytest.mark.parametrize("build", [graphs.cnn, graphs.encoder])
def test_layers_and_their_work_are_found_in_every_precision(build):
    result = quick(build(), precision=["fp32", "int8", "fp16"])
    assert list(result.cases["status"]) == ["ok"] * 3
    (macs,) = set(result.cases["macs"])
    assert macs > 0
    for _, kernels in result.kernels.groupby("case"):
        check_heavy_layers(build(), kernels)


def test_a_residual_block_is_fused_as_the_runtime_does_it():
    result = mapped(graphs.cnn())
    layers = {names[0]: names for names in result.kernels["layers"] if names}
    assert layers["block.conv1"] == ["block.conv1", "block.bn1", "block.relu1"]
    assert layers["block.conv2"] == ["block.conv2", "block.bn2", "block.add", "block.relu2"]
    modules = result.modules.set_index("module")["time_ms"]
    in_block = result.kernels["layers"].str[0].isin(["block.conv1", "block.conv2"])
    assert modules["block"] == pytest.approx(result.kernels["time_ms"][in_block].sum())
    assert "Conv + BatchNormalization + Add + Relu" in set(result.patterns["pattern"])


@pytest.mark.parametrize("half_first", [False, True])
def test_a_gelu_between_convolutions_keeps_its_own_parts(half_first):
    net = Net()
    half, one, root = (net.constant(value, np.float32) for value in (0.5, 1, 2**0.5))
    x = net.conv(net.input("x", [1, 16, 16, 16]), 16, 16, "first")
    curve = net.add("Erf", net.add("Div", x, root, name="g.div"), name="g.erf")
    curve = net.add("Add", curve, one, name="g.add")
    factors = [("g.half", half), ("g.mul", curve)]
    y = x
    for name, factor in factors if half_first else factors[::-1]:
        y = net.add("Mul", y, factor, name=name)
    net.conv(net.add("Add", net.conv(y, 16, 16, "second"), x, name="skip"), 16, 16, "last")
    kernels = mapped(net.model(opset=11)).kernels
    (parts,) = kernels["layers"][kernels["op_type"] == "Gelu"]
    assert set(parts) == {"g.div", "g.erf", "g.add", "g.half", "g.mul"}
    assert ["second", "skip"] in list(kernels["layers"])


def test_fused_normalization_and_gelu_list_their_parts():
    kernels = mapped(graphs.encoder(), ones(graphs.encoder(), 4)).kernels
    parts = {family(kernel.op_type): set(kernel.layers) for kernel in kernels.itertuples()}
    assert {"norm.mean", "norm.shift"} <= parts["LayerNormalization"]
    assert "ff.erf" in parts["Gelu"]


def test_an_expanded_operator_keeps_its_name():
    net = Net()
    net.add("Mish", net.dense(net.input("x", [2, 8]), 8, 8), name="smooth")
    kernels = mapped(net.model(opset=18), opt="none").kernels
    assert list(kernels["layers"][1:]) == [["smooth"]] * 3


def test_folded_layers_are_listed():
    net = Net()
    weight = net.add("Transpose", net.weight(8, 4), name="turn")
    net.add(
        "Sin", net.add("Identity", net.add("MatMul", net.input("x", [2, 4]), weight), name="same")
    )
    folded = measured(net.model()).folded
    assert folded == [("turn", "Transpose"), ("same", "Identity")]


def test_one_large_layer_among_small_ones_is_found_by_name():
    net = Net()
    x = net.input("x", [1, 16, 48, 48])
    for index in range(12):
        x = net.conv(x, 16, 16, f"conv{index}", size=15 if index == 7 else 1)
        x = net.add("Relu", x)

    def call_us(traced):
        return 900 if traced.name.startswith(("conv7", "relu15")) else 10

    kernels = mapped(net.model(), call_us=call_us).kernels
    assert kernels["layers"][kernels["time_ms"].idxmax()][0] == "conv7"
    assert kernels["layers"][kernels["macs"].idxmax()][0] == "conv7"


@pytest.mark.e2e
def test_a_loops_body_has_call_counts():
    kernels = quick(graphs.looping(turns=5)).kernels
    (step,) = kernels[kernels["op_type"] == "MatMul"].itertuples()
    assert (step.layers, step.calls, step.within) == (["step"], 5, "repeat (body)")
    assert step.macs == 5 * 4 * 64 * 64


def test_bytes_count_weights_that_the_trace_leaves_out():
    kernel = mapped(graphs.mlp(rows=2)).kernels.iloc[0]
    assert kernel["parameter_bytes"] == 64 * 64 * 4
    assert (kernel["read_bytes"], kernel["written_bytes"]) == ((64 + 2) * 64 * 4, 2 * 64 * 4)


@pytest.mark.parametrize("kind", [np.float32, np.float16])
def test_every_part_of_an_expanded_operator_is_placed(kind):
    names = [name for name in expanded.OPERATORS if name not in ("Mish", "CastLike")]
    if kind == np.float16:
        names.remove("Celu")
    for opt in ("none", "all"):
        kernels = mapped(expanded.around(names, kind), opt=opt).kernels
        assert "unknown" not in set(kernels["origin"])
        wanted = {
            f"{name}.{place}" for name in names for place in ("dense", "conv", "left", "right")
        }
        assert wanted <= set(kernels["layers"].explode())


def read_bytes(build):
    net = Net()
    build(net)
    model = net.model(net.nodes[-1].output[0], opset=23)
    model.opset_import.add(domain="com.microsoft", version=1)
    return mapped(model, opt="none").kernels["read_bytes"].iloc[-1]


def test_a_kernel_that_reads_a_part_is_billed_for_that_part():
    def sliced(net):
        net.add("Slice", net.input("x", [1000, 8]), net.constant([0]), net.constant([2]))

    def gathered(net):
        net.add("Gather", net.input("x", [1000, 8]), net.constant([5, 7]))

    def rotated(net):
        tables = (net.weight(4096, 4) for _ in range(2))
        x, positions = net.input("x", [1, 2, 3, 8]), net.constant([[0, 1, 2]])
        net.add("RotaryEmbedding", x, *tables, positions)

    def embedded(net):
        ids = net.input("ids", [1, 3], onnx.TensorProto.INT32)
        inputs = [ids, "", net.weight(500, 8), net.weight(64, 8), "", net.weight(8), net.weight(8)]
        net.add("EmbedLayerNormalization", *inputs, domain="com.microsoft")
        net.nodes[-1].output.append("mask_index")

    assert read_bytes(sliced) == read_bytes(gathered) == 2 * 8 * 4 + 2 * 8
    assert read_bytes(rotated) == (48 + 2 * 3 * 4) * 4 + 3 * 8
    assert read_bytes(embedded) == (3 + 2 * 3 * 8 + 2 * 8) * 4


@pytest.mark.parametrize(("op", "macs"), [("Hardmax", 64), ("LinearRegressor", None)])
def test_multiply_adds_are_unknown_if_an_operator_may_hide_some(op, macs):
    net = Net()
    more = {} if macs else {"domain": "ai.onnx.ml", "coefficients": [1.0] * 8, "intercepts": [0.0]}
    net.add(op, net.dense(net.input("x", [1, 8]), 8, 8), **more)
    model = net.model()
    model.opset_import.add(domain="ai.onnx.ml", version=3)
    result = mapped(model)
    assert result.cases["macs"].fillna(0)[0] == (macs or 0)
    assert ("cannot be counted for LinearRegressor" in text_of(result)) == (macs is None)


def test_expanded_layers_that_share_an_input_keep_their_own_parts():
    net = Net()
    x, size = net.input("x", [8, 8]), net.input("size", [2], graphs.INT64)
    crops = [net.add("CenterCropPad", net.add(op, x), size, name=op) for op in ("Sin", "Cos")]
    feed = {"x": np.ones((8, 8), np.float32), "size": np.array([4, 4])}
    kernels = mapped(net.model(*crops, opset=18), feed, opt="none").kernels
    slices = kernels["layers"][kernels["op_type"] == "Slice"]
    assert sorted(slices) == [["Cos"], ["Sin"]]
