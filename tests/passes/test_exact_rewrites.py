"""Each rewrite that keeps the outputs, over generated shapes and attributes."""

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from onnxprof.passes.catalogue import slow_load
from onnxprof.passes.editor import Editor, PassContext, open_session
from onnxprof.profiler.diagnostics.already_optimized import file_block
from tests.graphs import Net, cnn
from tests.passes.fixing import MACHINE, error, fixed, in_a_branch, layers, normal
from tests.running import need

ROUNDING = 1e-4
FEW = settings(max_examples=40)


def maybe_nested(data, model):
    return in_a_branch(model) if data.draw(st.booleans()) else model


@settings(max_examples=250)
@given(st.data())
def test_einsum(data):
    def some(letters, least=0):
        return letters[: data.draw(st.integers(least, 2))]

    batch, rows, summed, columns = some("ab"), some("mo"), some("kj", 1), some("nP")
    sizes = {label: data.draw(st.integers(1, 3)) for label in batch + rows + summed + columns}
    groups = batch + rows + summed, batch + summed + columns, batch + rows + columns
    terms = ["".join(data.draw(st.permutations(group))) for group in groups]
    shapes = [[sizes[label] for label in term] for term in terms[:2]]
    for side in data.draw(st.sampled_from([(), (), (0,), (1,), (0, 1)])):
        terms[side], shapes[side] = f"...{terms[side]}", [2, 3, *shapes[side]]
        terms[2] = "..." + terms[2].lstrip(".")
    net, feed, constant = Net(), {}, data.draw(st.sampled_from([None, 0, 1]))
    for side, shape in enumerate(shapes):
        feed |= {} if side == constant else {f"x{side}": normal(*shape, seed=side)}
    declared = data.draw(st.booleans())
    inputs = [
        net.weight(*shape)
        if side == constant
        else net.input(f"x{side}", [None] * len(shape) if declared else None)
        for side, shape in enumerate(shapes)
    ]
    implicit = not batch and "P" not in columns and data.draw(st.booleans())
    equation = f"{terms[0]}, {terms[1]}" + ("" if implicit else f" -> {terms[2]}")
    net.add("Einsum", *inputs, name="mine", equation=equation)
    model = maybe_nested(data, net.model(opset=data.draw(st.sampled_from([12, 18]))))
    if (after := fixed("einsum", model)) is None:
        assert "..." in equation and not declared
        return
    assert layers(after)["mine"] == "MatMul" and "Einsum" not in layers(after).values()
    assert error(model, after, feed) < ROUNDING


@pytest.mark.parametrize(
    "equation", ["ii,ij->j", "ij,jk->k", "ij,ij->ij", "ij,kl->ijkl", "ij->ji", "ij,jk,kl->il"]
)
def test_an_einsum_that_is_no_matmul_is_left_alone(equation):
    net = Net()
    net.add("Einsum", *[net.input("x", [3, 3])] * (equation.count(",") + 1), equation=equation)
    assert fixed("einsum", net.model()) is None


@FEW
@given(st.integers(2, 70), st.integers(1, 40), st.integers(0, 1), st.integers(1, 2), st.data())
def test_stft(length, step, onesided, batch, data):
    net, variant = Net(), data.draw(st.sampled_from(["window", "length", "both", "computed"]))
    size = net.constant(length)
    window = "" if variant == "length" else net.weight(length)
    window = net.add("HammingWindow", size) if variant == "computed" else window
    signal = net.input("x", ["batch", "samples", 1])
    net.add(
        "STFT",
        signal,
        net.constant(step),
        window,
        "" if variant == "window" else size,
        onesided=onesided,
    )
    model = maybe_nested(data, net.model())
    after = fixed("stft", model)
    assert "STFT" not in layers(after).values()
    assert (
        error(model, after, {"x": normal(batch, length + data.draw(st.integers(0, 99)), 1)}) < 1e-3
    )


@pytest.mark.parametrize("odd", ["complex", "window"])
def test_an_stft_of_complex_numbers_or_with_a_given_window_is_left_alone(odd):
    net = Net()
    window = net.input("w", [8]) if odd == "window" else net.weight(8)
    net.add(
        "STFT",
        net.input("x", [1, 64, 2 if odd == "complex" else 1]),
        net.constant(4),
        window,
        onesided=0,
    )
    assert fixed("stft", net.model()) is None


@FEW
@given(
    st.sampled_from([np.int8, np.uint8]), st.sampled_from([None, 0, 1]), st.booleans(), st.data()
)
def test_weights_dequantised(kind, axis, transposed, data):
    net, random = Net(), np.random.default_rng(0)
    shape = [data.draw(st.integers(1, 20)) for _ in range(2)]
    own = () if axis is None else (shape[axis],)
    stored, zero = (net.constant(random.integers(0, 100, size), kind) for size in (shape, own))
    weight = net.add(
        "DequantizeLinear", stored, net.constant(random.random(own), "f"), zero, axis=axis or 0
    )
    weight = net.add("Transpose", weight) if transposed else weight
    net.add("Einsum", net.input("x", [2, shape[transposed]]), weight, equation="ij,jk->ik")
    model = maybe_nested(data, net.model(opset=data.draw(st.sampled_from([13, 21]))))
    after = fixed("weights_dequantised", model)
    assert "DequantizeLinear" not in layers(after).values()
    assert error(model, after, {"x": normal(2, shape[transposed])}) < ROUNDING


def test_the_weights_of_a_layer_that_can_run_in_int8_stay_quantized():
    net = Net()
    scale, zero = net.constant(0.1, "f"), net.constant(0, np.uint8)
    x = net.add(
        "DequantizeLinear",
        net.add("QuantizeLinear", net.input("x", [1, 4]), scale, zero),
        scale,
        zero,
    )
    net.add("MatMul", x, net.add("DequantizeLinear", net.constant(np.ones((4, 4)), np.int8), scale))
    assert fixed("weights_dequantised", net.model()) is None


@FEW
@given(st.integers(3, 9), st.booleans())
def test_weights_as_inputs(width, every):
    net = Net()
    x = net.add(
        "Add", net.dense(net.input("x", [1, width]), width, width), net.weight(width + 2, 1)
    )
    net.add("Mul", x, net.constant(2, "f"))
    for weight in net.weights if every else net.weights[::2]:
        net.input(weight.name, list(weight.dims))
    after = fixed("weights_as_inputs", model := net.model())
    # A lone number with a default is a setting, unless every weight was listed.
    assert [value.name for value in after.graph.input] == (["x"] if every else ["x", "w2"])
    assert error(model, after, {"x": normal(1, width)}) < ROUNDING
    assert fixed("weights_as_inputs", after) is None


STEPS = "Relu Sigmoid norm depthwise conv residual gate pool PRelu scale Concat Softmax".split()
STEPS += ["grouped", "Resize", "output"]


def network(steps, width, opset):
    """Return convolutions of `width` channels, with anything between them."""
    net, outputs = Net(), []
    x = net.conv(net.input("x", ["batch", 5, 8, 8]), 5, width, size=1)
    for step in steps:
        if step == "norm":
            x = net.norm(x, width)
        elif step in ("depthwise", "grouped"):
            groups = width if step == "depthwise" or width % 3 else 3
            weights = net.weight(width, width // groups, 3, 3, fan_in=9), net.weight(width)
            x = net.add("Conv", x, *weights, group=groups, pads=[1] * 4)
        elif step in ("conv", "residual"):
            y = net.conv(x, width, width)
            x = y if step == "conv" else net.add("Add", y, x)
        elif step == "gate":
            mean = (
                net.add("ReduceMean", x, axes=[2, -1])
                if opset % 2
                else net.add("GlobalAveragePool", x)
            )
            x = net.add("Mul", x, net.add("Sigmoid", net.conv(mean, width, width, size=1)))
        elif step == "pool":
            x = net.add("MaxPool", x, kernel_shape=[3, 3], pads=[1] * 4)
        elif step in ("PRelu", "scale"):
            x = net.add("PRelu" if step == "PRelu" else "Mul", x, net.weight(width, 1, 1))
        elif step == "Concat":
            x = net.conv(net.add("Concat", x, x, axis=1), 2 * width, width)
        elif step == "Resize" and opset > 10:
            x = net.add("Resize", x, net.constant([], "f"), net.constant([1, 1, 2, 1], "f"))
        elif step == "output":
            outputs.append(x)
        elif step != "Resize":
            x = net.add(step, x, **({"axis": 1} if step == "Softmax" else {}))
    return net.model(net.conv(x, width, 6, "last"), *set(outputs), opset=opset)


@settings(max_examples=120)
@given(
    st.lists(st.sampled_from(STEPS), max_size=6),
    st.integers(17, 40),
    st.sampled_from([9, 12, 17]),
    st.data(),
)
def test_unaligned_channels(steps, width, opset, data):
    machine = replace(
        MACHINE, instruction_sets=["avx", *data.draw(st.sampled_from([[], ["avx512f"]]))]
    )
    model = maybe_nested(data, network(steps, width, opset))
    after = fixed("unaligned_channels", model, machine=machine)
    assert (after is None) == (width % 4 == 0)
    if after:
        assert error(model, after, {"x": normal(2, 5, 8, 8)}) < ROUNDING
        assert layers(after)["last"] == "Conv"
        assert fixed("unaligned_channels", after, machine=machine) is None


def test_padded_channels_are_carried_through_a_block_without_copies():
    model = network(["norm", "Relu", "depthwise", "gate", "residual", "PRelu"], 21, 17)
    after = fixed("unaligned_channels", model, machine=replace(MACHINE, instruction_sets=["avx"]))
    assert sorted(layers(after).values()) == sorted(layers(model).values())


def optimized(model, level, path):
    open_session(model, level=f"ENABLE_{level}", optimized_model_filepath=str(path))
    return onnx.load(path)


@FEW
@given(st.lists(st.sampled_from(STEPS), max_size=5), st.sampled_from([16, 20, 24, 32, 40]))
def test_a_file_that_was_already_optimized(tmp_path, steps, width):
    need("avx" in MACHINE.instruction_sets, "an x86 processor")
    model, feed = network(["Relu", *steps], width, 17), {"x": normal(2, 5, 8, 8)}
    assert fixed("already_optimised", model) is None
    after = fixed("already_optimised", optimized(model, "ALL", tmp_path / "all.onnx"))
    assert not [node for node in after.graph.node if "nchwc" in node.domain]
    assert error(model, after, feed) < ROUNDING
    after = fixed("fused_convolutions", fused := optimized(model, "EXTENDED", tmp_path / "f.onnx"))
    assert "FusedConv" in {*layers(fused).values()} - {*layers(after).values()}
    assert error(model, after, feed) < ROUNDING


@given(st.sampled_from([8, 16]), st.sampled_from([8, 16]), st.integers(0, 99))
def test_the_block_size_of_trained_filters_is_found_and_that_of_random_ones_is_not(
    block, own, seed
):
    def stored(weight):
        blocks = weight.reshape(64 // block, block, 32 // block, block, 3, 3)
        return blocks.transpose(0, 2, 4, 5, 3, 1).reshape(weight.shape), True

    weights = normal(4, 64, 32, 3, 3, seed=seed)
    assert file_block(list(map(stored, weights)), own) == own
    trained = weights * np.exp(normal(4, 64, 1, 1, 1, seed=seed + 1))
    assert file_block(list(map(stored, trained)), own) == block
    weights[0, 60:] = 0
    assert file_block([stored(weights[0])], own) == block


@settings(max_examples=10)
@given(st.integers(2, 30), st.integers(1, 4))
def test_saving_the_optimized_graph(tmp_path, width, depth):
    net = Net()
    table = net.weight(width, width)
    for _ in range(depth):
        table = net.add("Tanh", net.dense(table, width, width))
    net.add("MatMul", net.input("x", ["batch", width]), table, name="mine")
    onnx.helper.set_model_props(model := net.model(), {"labels": "cat"})
    editor = Editor(onnx.ModelProto.FromString(model.SerializeToString()), PassContext(tmp_path))
    slow_load.apply(editor, [])
    after = editor.finished()
    assert (layers(after), after.metadata_props) == ({"mine": "MatMul"}, model.metadata_props)
    assert error(model, after, {"x": normal(3, width)}) < ROUNDING


@pytest.mark.parametrize(("op", "opset"), [("Upsample", 9), ("Resize", 10)])
def test_an_optimized_file_of_an_old_opset(op, opset, tmp_path):
    need("avx" in MACHINE.instruction_sets, "an x86 processor")
    net = Net()
    x = net.add(
        op, net.conv(net.input("x", [1, 32, 4, 4]), 32, 32), net.constant([1, 1, 2, 2], "f")
    )
    net.conv(x, 32, 21)
    model = net.model(opset=opset)
    after = fixed("already_optimised", optimized(model, "ALL", tmp_path / "all.onnx"))
    assert not [node for node in after.graph.node if "nchwc" in node.domain]
    assert error(model, after, {"x": normal(1, 32, 4, 4)}) < ROUNDING


def test_what_a_caller_can_set_is_never_frozen():
    net = Net()
    scale = net.input(net.constant(0.01, "f"), [])
    weight = net.add("DequantizeLinear", net.constant(np.eye(8), "i1"), scale)
    net.add("Einsum", net.input("x", [2, 8]), weight, equation="bi,oi->bo")
    assert fixed("weights_dequantised", model := net.model()) is None
    feed = {"x": normal(2, 8), scale: np.array(0.5, "f")}
    assert error(model, fixed("einsum", model), feed) < ROUNDING


def test_a_stretched_sum_and_a_very_long_frame_are_left_alone():
    net = Net()
    net.add("Einsum", net.input("a", [2, 3, 1]), net.input("b", [2, 4, 5]), equation="bij,bjk->bik")
    net.add("STFT", net.input("x", [1, 9000, 1]), net.constant(100), net.weight(6000))
    assert fixed("einsum", net.model()) is fixed("stft", net.model()) is None


def test_a_shared_weight_is_padded_too():
    net = Net()
    net.add("Conv", net.input("x", [1, 57, 8, 8]), net.add("Identity", net.weight(57, 57, 3, 3)))
    after = fixed(
        "unaligned_channels", net.model(), machine=replace(MACHINE, instruction_sets=["avx"])
    )
    assert 64 in {size for weight in after.graph.initializer for size in weight.dims}
    assert error(net.model(), after, {"x": normal(1, 57, 8, 8)}) < ROUNDING


@FEW
@given(
    st.lists(st.sampled_from(["Add", "Sub", "Mul", "Div", "swish", "1", "3"]), max_size=7),
    st.data(),
)
def test_scalar_arithmetic(steps, data):
    net = Net()
    x, seen = net.conv(net.input("x", [1, 4, 6, 6]), 4, 4, "first"), []
    for step in steps:
        if step == "swish":
            raised = net.add("Add", x, net.constant([3], "f"))
            x = net.add("Mul", x, net.add("Clip", raised, *(net.constant(v, "f") for v in (0, 6))))
        elif step.isdigit():
            x = net.conv(x, 4, 4, size=int(step))
        else:
            number = net.constant([data.draw(st.sampled_from([-0.5, 2]))], "f")
            x = net.add(
                step, *[x, number][:: -1 if step != "Div" and data.draw(st.booleans()) else 1]
            )
        seen.append(x)
    # No other steps can cancel a factor of 3, so there is always something to fold.
    scaled = net.add("Mul", x, net.constant([3], "f"), name="scale")
    returned = data.draw(st.sets(st.sampled_from([*seen, scaled]), max_size=1))
    after = fixed("scalar_arithmetic", model := net.model(net.conv(scaled, 4, 4), *returned))
    assert error(model, after, {"x": normal(1, 4, 6, 6)}) < 1e-4
    assert "Clip" not in layers(after).values()
    assert "scale" not in layers(after) or scaled in returned


def test_scalar_arithmetic_folds_into_the_convolutions_on_both_sides():
    net = Net()
    x = net.conv(net.input("x", [1, 4, 6, 6]), 4, 4, "first")
    for op in ("Mul", "Add", "Tanh", "Div", "Sub"):
        x = net.add(op, x, *[net.constant([2], "f")] * (op != "Tanh"))
    net.conv(x, 4, 4, "last", 1)
    assert list(layers(fixed("scalar_arithmetic", net.model())).values()) == [
        "Conv",
        "Tanh",
        "Conv",
    ]
    assert fixed("scalar_arithmetic", cnn()) is None
