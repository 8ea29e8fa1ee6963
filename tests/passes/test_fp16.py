"""fp16 with some layers left in fp32. ONNX's reference evaluator computes in real fp16."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from msgspec.structs import replace
from onnx.reference import ReferenceEvaluator

import onnxprof
from onnxprof.runtime import host
from onnxprof.runtime.workers.script.difference import relative_error
from tests import graphs
from tests.passes.fixing import MACHINE, fixed, normal, run
from tests.tuner.timing import faster_with, without_benchmarks


def normalizing(scale=300):
    """Return a model with an RMS norm whose squares pass fp16's largest number."""
    net = graphs.Net()
    x = net.dense(net.dense(net.input("x", ["batch", 32]), 32, 32, "first"), 32, 32, "second")
    x = net.add("Mul", x, net.constant(scale, "f"), name="scale")
    squares = net.add("Pow", x, net.constant(2, "f"), name="square")
    mean = net.add("ReduceMean", squares, axes=[-1], name="mean")
    x = net.add("Div", x, net.add("Sqrt", mean, name="root"), name="divide")
    net.dense(x, 32, 32, "last")
    return net.model()


def error_in_fp16(original, converted):
    feed = {"x": normal(4, 32)}
    with np.errstate(all="ignore"):
        return relative_error(
            ReferenceEvaluator(converted).run(None, feed)[0], run(original, feed)[0]
        )


def test_values_between_two_fp32_layers_never_pass_through_fp16():
    model = normalizing()
    assert error_in_fp16(model, fixed("fp16", model, provider="cuda")) > 0.5
    mixed = fixed("fp16", model, provider="cuda", excluded=["square", "mean", "root"])
    onnx.checker.check_model(onnx.shape_inference.infer_shapes(mixed))
    assert error_in_fp16(model, mixed) < 0.005


@pytest.mark.parametrize("name", ["large", ""])
def test_a_constant_node_that_only_fp32_layers_read_is_not_clipped(name):
    net = graphs.Net()
    x = net.dense(net.input("x", ["batch", 32]), 32, 32, "first")
    large = net.add("Constant", name=name, value=onnx.numpy_helper.from_array(np.float32(1e6)))
    x = net.add("Div", x, large, name="divide")
    net.dense(net.add("Mul", x, net.constant(1e6, "f"), name="multiply"), 32, 32, "last")
    mixed = fixed("fp16", model := net.model(), provider="cuda", excluded=["divide", "multiply"])
    onnx.checker.check_model(onnx.shape_inference.infer_shapes(mixed))
    assert error_in_fp16(model, mixed) < 0.005


def test_a_cast_of_the_models_own_is_kept():
    net = graphs.Net()
    x = net.dense(net.input("x", ["batch", 8]), 8, 8)
    net.add("Cast", net.add("Max", x, x), to=graphs.INT64, saturate=1)
    converted = fixed("fp16", net.model(opset=19, kinds=[graphs.INT64]), provider="cuda")
    assert run(converted, {"x": normal(1, 8)})[0].dtype == np.int64


@pytest.mark.e2e
@pytest.mark.usefixtures("no_report")
def test_the_search_leaves_just_the_overflowing_layers_in_fp32(monkeypatch):
    monkeypatch.setattr(
        host, "describe_machine", lambda: replace(MACHINE, instruction_sets=["asimdhp"])
    )
    # The CPU provider computes in fp32, so it takes a clipped constant to make fp16 miss here.
    model = normalizing(scale=np.linspace(1, 3e5, 32))
    np.savez("samples.npz", x=normal(64, 32))
    with without_benchmarks(faster_with("fp16", "fp16_mixed")):
        file = graphs.save(model, Path("m.onnx"))
        result = onnxprof.tune(
            file,
            inputs="samples.npz",
            provider="cpu",
            fix="fp16",
            max_error=0.01,
            goal="latency",
            out="out",
        )
    statuses = dict(zip(result.fixes["fix"], result.fixes["status"], strict=True))
    assert statuses == {"fp16": "over the error limit", "fp16_mixed": "kept"}
    (winner,) = result._recording.result.winner
    assert set(winner.excluded) == {"scale", "square", "mean", "root", "divide"}
    assert error_in_fp16(model, onnx.load("out/best.onnx")) < 0.01
