from collections import Counter

import pytest

from onnxprof.model.op_types import family, is_heavy
from tests import graphs
from tests.graphs import Net
from tests.running import quick

OPTS = ["none", "basic", "extended", "all"]


def by_case(result):
    return [kernels for _, kernels in result.kernels.groupby("case", sort=False)]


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
@pytest.mark.parametrize(
    "options", [{"opt": OPTS}, {"precision": ["fp32", "int8", "fp16"]}], ids=["opt", "precision"]
)
def test_layers_and_their_work_are_found_however_the_graph_is_rewritten(build, options):
    result = quick(build(), **options)
    assert set(result.cases["status"]) == {"ok"}
    assert result.cases["macs"].nunique(dropna=False) == 1
    for kernels in by_case(result):
        check_heavy_layers(build(), kernels)


def test_a_residual_block_is_fused_as_the_runtime_does_it():
    result = quick(graphs.cnn())
    layers = {names[0]: names for names in result.kernels["layers"] if names}
    assert layers["block.conv1"] == ["block.conv1", "block.bn1", "block.relu1"]
    assert layers["block.conv2"] == ["block.conv2", "block.bn2", "block.add", "block.relu2"]
    modules = result.modules.set_index("module")["time_ms"]
    in_block = result.kernels["layers"].str[0].isin(["block.conv1", "block.conv2"])
    assert modules["block"] == pytest.approx(result.kernels["time_ms"][in_block].sum())
    assert "Conv + BatchNormalization + Add + Relu" in set(result.patterns["pattern"])


def test_fused_normalisation_and_gelu_list_their_parts():
    kernels = quick(graphs.encoder()).kernels
    parts = {family(kernel.op_type): set(kernel.layers) for kernel in kernels.itertuples()}
    assert {"norm.mean", "norm.shift"} <= parts["LayerNormalization"]
    assert "ff.erf" in parts["Gelu"]


def test_an_expanded_operator_keeps_its_name():
    net = Net()
    net.add("Mish", net.dense(net.input("x", [2, 8]), 8, 8), name="smooth")
    kernels = quick(net.model(opset=18), opt="none").kernels
    assert list(kernels["layers"][1:]) == [["smooth"]] * 3


def test_folded_layers_are_listed():
    net = Net()
    weight = net.add("Transpose", net.weight(8, 4), name="turn")
    net.add(
        "Sin", net.add("Identity", net.add("MatMul", net.input("x", [2, 4]), weight), name="same")
    )
    folded = quick(net.model())._recording.measurements[0].folded
    assert folded == [("turn", "Transpose"), ("same", "Identity")]


def test_one_heavy_layer_among_light_ones_is_found_by_name():
    net = Net()
    x = net.input("x", [1, 16, 48, 48])
    for index in range(12):
        x = net.conv(x, 16, 16, f"conv{index}", size=15 if index == 7 else 1)
        x = net.add("Relu", x)
    kernels = quick(net.model(), runs=12).kernels
    assert kernels["layers"][kernels["time_ms"].idxmax()][0] == "conv7"
    assert kernels["layers"][kernels["macs"].idxmax()][0] == "conv7"


def test_a_loops_body_has_call_counts():
    kernels = quick(graphs.looping(turns=5)).kernels
    (step,) = kernels[kernels["op_type"] == "MatMul"].itertuples()
    assert (step.layers, step.calls, step.within) == (["step"], 5, "repeat (body)")
    assert step.macs == 5 * 4 * 64 * 64


def test_bytes_count_weights_that_the_trace_leaves_out():
    kernel = quick(graphs.mlp(), batch=2).kernels.iloc[0]
    assert kernel["parameter_bytes"] == 64 * 64 * 4
    assert (kernel["read_bytes"], kernel["written_bytes"]) == ((64 + 2) * 64 * 4, 2 * 64 * 4)
