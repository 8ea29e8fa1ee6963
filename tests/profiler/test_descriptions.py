"""What is said of each kernel: its kind, shapes, implementation, and what forces a conversion."""

import random
from pathlib import Path

import numpy as np
import pytest
from msgspec.structs import astuple, replace

from onnxprof.runtime.devices.machine import describe_machine
from tests import graphs
from tests.profiler.in_process import mapped, measured
from tests.running import quick, recorded, text_of

on_x86 = pytest.mark.skipif(
    "avx" not in describe_machine().instruction_sets, reason="the blocked layout is x86's"
)


def by_layer(result):
    kernels = result.kernels
    return kernels[kernels["origin"] == "model"].set_index(kernels["layers"].str[0].dropna())


def conv(net, x, inputs, outputs, name, size=3, groups=1, rank=2):
    weight = net.weight(outputs, inputs // groups, *[size] * rank)
    return net.add("Conv", x, weight, name=name, group=groups, pads=[size // 2] * 2 * rank)


@pytest.mark.parametrize("opt", ["none", "all"])
def test_convolutions_are_told_apart_and_keep_the_users_shapes(opt):
    net = graphs.Net()
    x = conv(net, net.input("x", [1, 3, 8, 8]), 3, 32, "dense")
    x = conv(net, conv(net, x, 32, 32, "depthwise", groups=32), 32, 32, "grouped", groups=2)
    # The blocked layout pads these 5 channels.
    conv(net, x, 32, 5, "pointwise", size=1)
    rows = by_layer(result := mapped(net.model(), opt=opt))
    assert dict(rows["kind"]) == {name: f"{name} conv" for name in rows.index} and len(rows) == 4
    assert rows["input_shapes"]["pointwise"] == [[1, 32, 8, 8], [5, 32, 1, 1]]
    assert rows["output_shapes"]["pointwise"] == [[1, 5, 8, 8]]
    assert rows["shape"]["dense"] == "1×3×8×8 → 1×32×8×8, filter 3×3"
    assert rows["attributes"]["grouped"] == {"group": 2, "pads": [1] * 4}
    for totals in (result.kinds, result.shapes):
        assert totals["time_ms"].sum() == pytest.approx(result.kernels["time_ms"].sum())


def test_matmuls_are_told_apart():
    net = graphs.Net()
    x = net.dense(net.input("x", [2, 6, 6]), 6, 6, "weight")
    scores = net.add("Mul", net.add("MatMul", x, x, name="scores"), net.constant(0.5, np.float32))
    x = net.add("MatMul", net.add("Softmax", scores), x, name="mix")
    net.add("MatMul", net.add("Sin", x), x, name="other")
    kinds = by_layer(mapped(net.model()))["kind"]
    assert list(kinds[["weight", "scores", "mix", "other"]]) == [
        "weight MatMul",
        "attention MatMul",
        "attention MatMul",
        "MatMul",
    ]


def written_out_norm():
    net = graphs.Net()
    x = net.add("Sin", net.input("x", [1, 6, 6, 8, 2]), name="before")
    x = net.add("Sub", x, net.add("ReduceMean", x, axes=[1, 2, 4], name="mean"), name="center")
    variance = net.add("ReduceMean", net.add("Mul", x, x), axes=[1, 2, 4])
    x = net.add("Div", x, net.add("Sqrt", net.add("Add", variance, net.constant(1, np.float32))))
    x = net.add("Mul", x, net.weight(8, 2))
    # A gate also multiplies a tensor by a function of its mean.
    gate = net.add("Sigmoid", net.add("ReduceMean", x, axes=[1], name="pool"), name="gate")
    net.add("Mul", x, gate, name="gated")
    return net.model()


def test_a_normalisation_that_is_written_out_is_one_kind_and_a_gate_is_not():
    rows = by_layer(mapped(written_out_norm()))
    assert dict(rows["kind"][rows["kind"] != "normalisation"]) == {
        "before": "elementwise",
        "pool": "reduction",
        "gate": "activation",
        "gated": "elementwise",
    }
    assert "every 2 elements" in rows["implementation_note"]["center"]
    assert rows["implementation"]["mean"] == "generic reduction"
    assert rows["implementation_note"].isna()["pool"]


def test_a_region_is_named_by_what_it_does_with_all_its_time():
    result = mapped(written_out_norm(), call_us=lambda k: 1 if k.name[0] in "bpg" else 100)
    assert result.findings[0].startswith(
        "0.800 ms (100% of kernel time) is spent in normalization ("
    )


@on_x86
@pytest.mark.parametrize("seed", range(40))
def test_a_convolution_outside_the_blocked_layout_has_a_reason_and_no_other_has_that(seed):
    pick = random.Random(seed).choice
    groups, rank = pick([1, 1, 2, 6, 12, 16]), pick([2, 2, 2, 1, 3])
    inputs, outputs = (groups * pick([1, 1, 4, 10, 16, 18, 20]) for _ in range(2))
    net = graphs.Net()
    x = net.input("x", [1, inputs, *[5] * rank])
    conv(net, x, inputs, outputs, "conv", pick([1, 3]), groups, rank)
    (kernel,) = (k for k in measured(net.model()).kernels if k.layers)
    is_blocked = kernel.name.endswith("nchwc")
    assert kernel.inferred_implementation.startswith("blocked") == is_blocked
    assert ("blocked (NCHWc) kernels need" in kernel.implementation_note) != is_blocked


@pytest.mark.parametrize(
    ("op", "shapes", "attributes", "note"),
    [
        ("Add", [(4, 50, 3), (3,)], {}, "every 3 elements"),
        ("Add", [(4, 3, 5, 5), (3, 1, 1)], {}, ""),
        ("Add", [(9, 2), (9, 2)], {}, ""),
        ("Transpose", [(4, 5, 6)], {"perm": [0, 2, 1]}, "only 1 element in a row"),
        ("Transpose", [(4, 5, 32)], {"perm": [1, 0, 2]}, ""),
        ("Transpose", [(4, 5, 1)], {"perm": [0, 2, 1]}, ""),
        ("MatMul", [(50, 3, 3), (50, 3, 2)], {}, "50 separate MatMuls of only 3×2"),
        ("Softmax", [(4, 40, 40)], {"axis": 1}, "its axis is not the last"),
        ("ReduceL2", [(4, 40)], {"axes": [1]}, "only sums, means"),
    ],
)
def test_what_makes_an_implementation_slow(op, shapes, attributes, note):
    net = graphs.Net()
    net.add(op, *(net.input(f"x{i}", shape) for i, shape in enumerate(shapes)), **attributes)
    (kernel,) = measured(net.model(), opt="none").kernels
    assert note in kernel.implementation_note and bool(note) == bool(kernel.implementation_note)


@on_x86
def test_both_conversions_around_a_layer_are_put_down_to_it():
    net = graphs.Net()
    x = net.conv(net.input("x", [1, 16, 8, 8]), 16, 16, "first")
    net.conv(net.add("Sin", x, name="plain"), 16, 16, "last")
    kernels = (result := mapped(net.model())).kernels
    causes = kernels["caused_by"][kernels["origin"] == "inserted"]
    assert list(causes) == ["first", "plain", "plain", "last"]
    assert kernels["caused_by"].count() == 4 and "causes the most is plain" in text_of(result)


def test_a_fused_activation_is_shown_under_the_users_name_too():
    net = graphs.Net()
    x = net.input("x", [4, 8])
    net.add("Mul", x, net.add("Sigmoid", x))
    result = mapped(net.model())
    assert list(result.op_types["op_type"]) == ["QuickGelu"]
    assert (
        "QuickGelu (SiLU)" in text_of(result)
        and "activation functions (SiLU)" in result.findings[0]
    )


def test_a_loop_says_what_its_body_spends_the_time_on():
    result = mapped(graphs.looping(turns=9), call_us=lambda k: 90 if k.op_type == "MatMul" else 1)
    (text,) = (text for text in result.findings if "runs 9 steps" in text)
    assert "Its body spends 9" in text and "% on MatMuls with weights" in text


def test_long_names_are_shortened_in_text_and_kept_in_tables():
    name = ";".join(f"model/block_{i}/conv/BiasAdd" for i in range(12))
    result = mapped(graphs.mlp(names=(name, "second")), call_us=lambda k: len(k.name))
    assert name not in "".join(repr(result).split()) and name[-30:] in result.findings[0]
    assert name in result.kernels["layers"][0]


def test_an_old_result_gets_the_kind_that_its_operator_tells():
    measurement = measured(graphs.cnn())
    old = replace(measurement, kernels=[replace(k, kind="") for k in measurement.kernels])
    assert "conv" in set(recorded(old).kinds["kind"])


@pytest.mark.e2e
@pytest.mark.parametrize("name", ["attention_mask", "special_tokens_mask"])
def test_the_padding_of_all_the_users_batches_is_read_though_they_have_one_shape(name):
    net = graphs.Net()
    net.add("Mul", net.input("tokens", [2, 10]), net.input(name, [2, 10]))
    Path("data").mkdir()
    for number, lengths in enumerate([(2, 6), (8, 8), (8, 8), (4, 4)]):
        mask = (np.arange(10) < np.array(lengths)[:, None]).astype("f")
        np.savez(f"data/{number}.npz", **{"tokens": mask, name: mask})
    path = graphs.save(net.model(), Path("net.onnx"))
    padding = quick(path, inputs="data")._recording.measurements[0].padding
    expected = (name, 4, 0.4, 0.2, 0.6, 0.35, True) if name == "attention_mask" else None
    assert (padding and astuple(padding)) == pytest.approx(expected)
