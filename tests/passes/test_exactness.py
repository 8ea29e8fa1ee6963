"""Every exact rewrite runs wherever the original does, and agrees with it to rounding.

The test inputs are those that `tune` makes. A new exact pass needs no edit here: it calls
`assert_exact` in a test file of its own, as `test_cut_padding.py` does. `test_layer_rewrites.py`
checks the layer rewrites.
"""

import dataclasses
import re
from itertools import cycle, product
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
import pytest
from msgspec.structs import replace

from onnxprof.passes.layer_rewrites.layer import LayerMatcher
from onnxprof.passes.registry import PASSES
from onnxprof.profiler.model_context import Match
from tests import graphs
from tests.decoders import Decoder
from tests.graphs import INT64, Net
from tests.passes import test_cut_padding as padding
from tests.passes import test_structures as structures
from tests.passes.exactness import assert_exact
from tests.passes.fixing import MACHINE, normal
from tests.passes.test_decoder_rewrites import feed_for
from tests.passes.test_exact_rewrites import network, optimized
from tests.running import need

# For each pass, a function that yields models, each with a usual call and any further arguments.
CASES = {}
IMAGES = {"x": normal(2, 5, 8, 8)}


def case(build):
    CASES[build.__name__] = build
    return build


def with_free_sides(model):
    for dim, name in zip(model.graph.input[0].type.tensor_type.shape.dim[2:], "hw", strict=True):
        dim.dim_param = name
    return model


@case
def unread_outputs():
    net = Net()
    shared = net.dense(net.input("x", ["n", 4]), 4, 4)
    model = net.model(net.add("Sin", shared), idle := net.dense(shared, 4, 4))
    yield model, {"x": normal(2, 4)}, {"unread": [idle]}


@case
def weights_as_inputs():
    model = with_free_sides(network(["norm", "Relu"], 8, 17))
    for weight in model.graph.initializer:
        model.graph.input.append(onnx.helper.make_tensor_value_info(weight.name, 1, weight.dims))
    yield model, IMAGES


@case
def already_optimised():
    need("avx" in MACHINE.instruction_sets, "an x86 processor")
    for width in (20, 32):
        model = network(["Relu", "depthwise", "residual", "pool", "gate", "Resize"], width, 17)
        yield optimized(with_free_sides(model), "ALL", Path("all.onnx")), IMAGES


@case
def fused_convolutions():
    model = with_free_sides(network(["Relu", "conv", "Sigmoid"], 8, 17))
    yield optimized(model, "EXTENDED", Path("some.onnx")), IMAGES


@case
def weights_dequantised():
    net = Net()
    stored = net.constant(np.arange(-8, 8).reshape(4, 4), np.int8)
    weight = net.add("DequantizeLinear", stored, net.constant(0.1, "f"))
    net.add("Einsum", net.input("x", ["n", 4]), weight, equation="ij,jk->ik")
    yield net.model(), {"x": normal(2, 4)}


@case
def einsum():
    equations = "bsi,oi->bso bhqd,bhkd->bhqk bshd,hdo->bso bsi,ihd->bshd bij,bj->bi bmoi,bin->bmon"
    for equation, opset, stored in product(equations.split(), (12, 18), (False, True)):
        net, (left, right) = Net(), equation.split("->")[0].split(",")
        feed = {"x": normal(*[3] * len(left))}
        feed |= {} if stored else {"y": normal(*[3] * len(right), seed=1)}
        x = net.input("x", list(left))
        y = net.weight(*[3] * len(right)) if stored else net.input("y", list(right))
        net.add("Einsum", x, y, equation=equation)
        yield net.model(opset=opset), feed


@case
def stft():
    for onesided in (0, 1):
        net = Net()
        signal = net.input("x", ["batch", "samples", 1])
        net.add("STFT", signal, net.constant(4), net.weight(10), onesided=onesided)
        yield net.model(), {"x": normal(2, 14, 1)}


@case
def batch_steps():
    for step, kind in zip(structures.STEPS, cycle(["Scan", "Add", "Concat", "SequenceInsert"])):
        yield structures.looped([step], kind), structures.calls()[0]


@case
def scan_outputs():
    for kind in ("Concat", "SequenceInsert"):
        model = structures.looped(structures.STEPS[:1], kind)
        model.graph.input[0].type.tensor_type.shape.dim[1].dim_value = 2
        yield model, structures.calls()[0]


@case
def merge_copies():
    yield structures.one_against_one()
    for step, (from_inputs, opset) in product(structures.STEPS, [(False, 17), (True, 13)]):
        net, feed = Net(), structures.calls(4)[0]
        x, y = net.input("x", [4, "rows", 6]), net.input("y", ["others", 6])
        parts = [net.add("Gather", x, net.constant(at)) for at in range(4)]
        if from_inputs:
            parts = [net.input(f"x{at}", ["rows", 6]) for at in range(4)]
            feed |= dict(zip(parts, feed["x"], strict=True))
        ends = [net.add("Sin", step(net, part, y)) for part in parts]
        tied = net.add("Concat", *parts, axis=1)
        yield net.model(net.add("Concat", *ends, axis=1), tied, opset=opset), feed


@case
def denormals_as_zero():
    model = graphs.mlp()
    weight = normal(64, 64) * np.where(np.arange(64) % 2, 1, 1e-40).astype("f")
    model.graph.initializer[0].raw_data = weight.tobytes()
    yield model, {"x": normal(2, 64)}


@case
def scalar_arithmetic():
    for size in (1, 3):
        net = Net()
        x = net.add("Sub", net.input("x", ["n", 5, "h", "w"]), net.constant([2], "f"))
        x = net.conv(net.add("Div", x, net.constant([3], "f")), 5, 4, size=size)
        raised = net.add("Add", x, net.constant([3], "f"))
        x = net.add("Mul", x, net.add("Clip", raised, *(net.constant(v, "f") for v in (0, 6))))
        net.add("Mul", net.conv(x, 4, 4), net.constant([-0.5], "f"))
        yield net.model(), IMAGES


@case
def decoder_attention():
    for rotary, call in ((True, (1, 1, 6)), (False, (2, 5, 0))):
        net = Decoder(layers=2, size=8, rotary=rotary)
        yield net.whole(), feed_for(net, *call)


@case
def transformer_fusions():
    yield bert(), padding.batch(0) | {"token_type_ids": np.zeros((6, 12), int)}


@case
def attention_lengths():
    yield (
        bert(),
        padding.batch(0) | {"token_type_ids": np.zeros((6, 12), int)},
        {"provider": "cuda"},
    )


@case
def unaligned_channels():
    steps = ["norm", "Relu", "depthwise", "gate", "residual", "PRelu", "pool", "Concat"]
    machine = replace(MACHINE, instruction_sets=["avx"])
    yield with_free_sides(network(steps, 21, 17)), IMAGES, {"machine": machine}


@case
def repeated_work():
    yield structures.with_a_table(), structures.USUAL, {"steady": ["prompt"]}


@case
def fixed_sizes():
    yield structures.with_a_table(), structures.USUAL


@case
def rows_singly():
    yield with_free_sides(network(["Relu"], 8, 17)), IMAGES
    net = Net()
    net.add("Add", net.input("x", ["n", "width"]), net.input("y", ["n", "width"]))
    yield net.model(), {"x": normal(3, 4), "y": normal(3, 4, seed=1)}


@case
def slow_load():
    # Its own check needs a measured load.
    always = dataclasses.replace(PASSES["slow_load"], find=lambda _: Match([], anyway=True))
    with mock.patch.dict(PASSES, slow_load=always):
        yield with_free_sides(network(["norm", "Relu"], 8, 17)), IMAGES


def bert(width=16, heads=2):
    """Return one layer of BERT, written so that the runtime's offline optimizer fuses it."""
    net, dims = Net(), ["batch", "sequence"]
    ids, mask, kinds = (
        net.input(name, dims, INT64) for name in ("ids", "attention_mask", "token_type_ids")
    )

    def linear(x):
        return net.add("Add", net.dense(x, width, width), net.weight(width))

    def norm(x):
        return net.add("LayerNormalization", x, net.weight(width), net.weight(width), epsilon=1e-5)

    def split(x, order):
        x = net.add("Reshape", linear(x), net.constant([0, 0, heads, width // heads]))
        return net.add("Transpose", x, perm=order)

    length = net.add("Gather", net.add("Shape", ids), net.constant(1))
    end = net.add("Unsqueeze", length, net.constant([0]))
    positions = net.constant(np.arange(32)[None])
    positions = net.add("Slice", positions, net.constant([0]), end, *map(net.constant, ([1], [1])))
    x = net.add("Gather", net.weight(50, width), ids)
    x = net.add("Add", x, net.add("Gather", net.weight(2, width), kinds))
    x = norm(net.add("Add", x, net.add("Gather", net.weight(32, width), positions)))
    bias = net.add("Unsqueeze", net.add("Unsqueeze", mask, net.constant([1])), net.constant([2]))
    bias = net.add("Sub", net.constant(1, "f"), net.add("Cast", bias, to=graphs.FLOAT))
    scores = net.add("MatMul", split(x, [0, 2, 1, 3]), split(x, [0, 2, 3, 1]))
    scores = net.add("Div", scores, net.constant((width / heads) ** 0.5, "f"))
    scores = net.add("Add", scores, net.add("Mul", bias, net.constant(-1e4, "f")))
    mixed = net.add("MatMul", net.add("Softmax", scores, axis=-1), split(x, [0, 2, 1, 3]))
    mixed = net.add("Transpose", mixed, perm=[0, 2, 1, 3])
    norm(net.add("Add", linear(net.add("Reshape", mixed, net.constant([0, 0, width]))), x))
    return onnx.shape_inference.infer_shapes(net.model())


def test_every_exact_pass_is_checked():
    tests = "".join(file.read_text("utf-8") for file in Path(__file__).parent.glob("test_*.py"))
    for key, rewrite in PASSES.items():
        if rewrite.effect.is_exact and not isinstance(rewrite.find, LayerMatcher):
            call = f'assert_exact("{key}", '
            advice = f"add tests/passes/test_{key}.py, with {call}[(model, feed)])"
            assert key in CASES or re.search(rf'assert_exact\(\s*"{key}"', tests), advice


@pytest.mark.parametrize("key", CASES)
def test_a_rewrite_agrees_with_the_original_at_any_size_and_scale(key):
    assert_exact(key, CASES[key]())
