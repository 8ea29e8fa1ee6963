"""Which int8 winners need a processor with VNNI."""

import platform
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from msgspec import structs

import onnxprof
from onnxprof.passes.quantization.overflow import can_overflow
from onnxprof.runtime import host
from tests import graphs
from tests.passes.fixing import MACHINE, layers, normal
from tests.running import need

WITH_VNNI = structs.replace(MACHINE, instruction_sets=["avx2", "avx512_vnni"])
# An operator, its int8 weights, its attributes, and whether activations of 255 make it overflow.
LAYERS = [
    ("MatMulInteger", [[64, 127], [64, -128]], {}, False),
    ("MatMulInteger", [[64, 0], [65, 0]], {}, True),
    ("MatMulInteger", [[-64, 0], [-65, 0]], {}, True),
    ("MatMulInteger", [[0, 0], [127, 127], [127, 127], [0, 0]], {}, False),
    ("QLinearConv", [[[127, 127], [0, 0]]] * 2, {}, False),
    ("QLinearConv", [[[127, 0], [127, 0]]] * 2, {}, True),
    ("QLinearConv", [[[0, 127], [0, 0], [127, 0]]] * 2, {}, True),
    ("QLinearConv", [[[127, 127]]] * 2, {"group": 2}, False),
]


def write_layer(index):
    """Save one of the layers, and an input of its largest activations."""
    (op, weights, attributes, _), net = LAYERS[index], graphs.Net()
    weights = np.array(weights, np.int8)
    is_conv = op == "QLinearConv"
    channels = weights.shape[1] * attributes.get("group", 1)
    shape = [1, channels, 2] if is_conv else [2, len(weights)]
    inputs = [net.input("x", shape, onnx.TensorProto.UINT8), net.constant(weights, np.int8)]
    if is_conv:
        one, large = (net.constant(scale, np.float32) for scale in (1, 512))
        zero, signed_zero = (net.constant(0, kind) for kind in (np.uint8, np.int8))
        inputs = [inputs[0], one, zero, inputs[1], one, signed_zero, large, zero]
    net.add(op, *inputs, **attributes)
    kind = onnx.TensorProto.UINT8 if is_conv else onnx.TensorProto.INT32
    np.save(f"{index}.npy", np.full(shape, 255, np.uint8))
    return graphs.save(net.model(kinds=[kind]), Path(f"{index}.onnx").absolute())


def test_only_neighboring_weights_of_one_sum_overflow():
    found = [can_overflow(write_layer(index)) for index in range(len(LAYERS))]
    assert found == [overflows for *_, overflows in LAYERS]


RUNNING = """
import sys, numpy as np, onnxruntime as ort
from onnx.reference import ReferenceEvaluator
for path in sys.argv[1:]:
    feed = {"x": np.load(path.replace(".onnx", ".npy"))}
    session = ort.InferenceSession(path, providers=["CPUExecutionProvider"])
    print((session.run(None, feed)[0] != ReferenceEvaluator(path).run(None, feed)[0]).any())
"""


@pytest.mark.slow
def test_the_runtime_overflows_on_those_weights_without_vnni():
    qemu = need(platform.machine() == "x86_64" and shutil.which("qemu-x86_64"), "qemu")
    paths = map(write_layer, range(len(LAYERS)))
    command = [qemu, "-cpu", "Haswell", sys.executable, "-c", RUNNING, *paths]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert printed.split() == [str(overflows) for *_, overflows in LAYERS]


@pytest.mark.e2e
@pytest.mark.usefixtures("no_report")
@pytest.mark.parametrize(("recipe", "needs_vnni"), [("static", False), ("static-full", True)])
def test_only_full_range_weights_are_refused_without_vnni(recipe, needs_vnni, monkeypatch):
    monkeypatch.setattr(host, "describe_machine", lambda: WITH_VNNI)
    np.savez("samples.npz", x=normal(24, 3, 16, 16))
    options = {"fix": "int8_static", "max_error": 1, "int8_recipe": recipe, "inputs": "samples.npz"}
    onnxprof.tune(graphs.cnn(), goal="latency", threads=1, runs=2, warmup=0, out="out", **options)
    best = runpy.run_path("out/best.py")["apply"].__globals__
    assert "QuantizeLinear" in layers(onnx.load("out/best.onnx")).values()
    assert best["WINNERS"][0]["needs_wide_sums"] == needs_vnni
    best["_saturates"] = lambda: True
    if needs_vnni:
        with pytest.raises(RuntimeError, match="no VNNI"):
            best["session"]()
    else:
        best["session"]()
