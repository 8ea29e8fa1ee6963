"""The device path, on the real providers that run without a GPU."""

import json
import platform
import shlex
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import onnx
import pytest

import onnxprof
from onnxprof.cli import main
from onnxprof.errors import InputError
from onnxprof.runtime.devices import nvidia
from onnxprof.runtime.devices.machine import describe_machine
from onnxprof.runtime.devices.providers import provider_named
from onnxprof.runtime.session_config import SessionConfig
from tests import graphs
from tests.running import BRIEFLY, need, quick
from tests.runtime.injection import check_providers_once, skip_peaks
from tests.tuner.test_swap import ran, saved_winner

SWIFTSHADER = Path("/usr/lib/chromium/vk_swiftshader_icd.json")
pytestmark = pytest.mark.e2e
no_gpu = pytest.mark.skipif(bool(nvidia.gpu_names()), reason="needs a machine without a GPU")


@pytest.fixture(scope="module")
def old_python(tmp_path_factory):
    """An environment with the CPU wheel of the oldest supported runtime."""
    folder = tmp_path_factory.mktemp("old")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    python = str(folder / "bin/python")
    pip = [sys.executable, "-m", "pip", "--python", python, "install", "--quiet", "--no-deps"]
    installed = subprocess.run([*pip, "--no-compile", "numpy", "onnxruntime==1.20.1"], check=False)
    need(installed.returncode == 0, "onnxruntime 1.20.1")
    return python


@pytest.fixture
def webgpu(monkeypatch):
    check_providers_once(monkeypatch, "software GPU")
    need(find_spec("onnxruntime_ep_webgpu") and SWIFTSHADER.exists(), "WebGPU and Chromium")
    env = {"ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER": "1", "VK_ICD_FILENAMES": str(SWIFTSHADER)}
    return {"provider": "WebGpuExecutionProvider", "env": env}


@pytest.fixture
def intel_python(tmp_path):
    need(find_spec("onnxruntime_ep_openvino"), "OpenVINO's plugin")
    if "Intel" in describe_machine().cpu:
        return sys.executable
    qemu = need(platform.machine() == "x86_64" and shutil.which("qemu-x86_64"), "Intel or qemu")
    script = tmp_path / "python"
    script.write_text(f'#!/bin/sh\nexec {qemu} -cpu Haswell {shlex.quote(sys.executable)} "$@"\n')
    script.chmod(0o755)
    return str(script)


@pytest.fixture
def run(monkeypatch, capsys, no_report):
    """Runs a command in this process, and returns its status and what it printed."""
    check_providers_once(monkeypatch, "no GPU")
    skip_peaks(monkeypatch)
    return lambda *arguments: (main(list(map(str, arguments))), capsys.readouterr())


WITH_A_PLUGIN = """
print(which(s := opened()), s.get_providers()[0])
print(which(s := ort.InferenceSession("mlp.onnx")), s.get_providers()[0])
import onnxruntime_ep_webgpu as plugin
NAME = "WebGpuExecutionProvider"
find = lambda: [device for device in ort.get_ep_devices() if device.ep_name == NAME]
find() or ort.register_execution_provider_library(NAME, plugin.get_library_path())
(options := ort.SessionOptions()).add_provider_for_devices(find()[:1], {})
print(which(s := ort.InferenceSession("mlp.onnx", options)), s.get_providers()[0])
"""


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        ("cpu", "webgpu", "original CPU winner WebGpu winner WebGpu"),
        ("cpu", "cpu", "winner CPU winner CPU original WebGpu"),
    ],
)
def test_best_py_with_a_plugin(before, after, expected, webgpu, monkeypatch):
    configs = [SessionConfig(Path(), provider_named(name)) for name in (before, after)]
    saved_winner(WITH_A_PLUGIN, before=configs[0], after=configs[1])
    for name, value in webgpu["env"].items():
        monkeypatch.setenv(name, value)
    printed, _ = ran("out/best.py", "app.py")
    assert " ".join(printed).replace("ExecutionProvider", "") == expected


@no_gpu
@pytest.mark.parametrize("wheel", ["installed", "cpu"])
def test_cuda_without_a_gpu_never_gives_a_number(wheel, old_python, run, mlp_file):
    python = ["--python", old_python] if wheel == "cpu" else []
    status, printed = run(mlp_file, "--provider", "CUDA", *python)
    assert (status, printed.out) == (2, "")
    assert "no NVIDIA driver" in printed.err or "with onnxruntime-gpu" in printed.err
    status, printed = run(
        mlp_file, "--provider", "cpu", "cuda", "--format", "json", *BRIEFLY, *python
    )
    cpu, cuda = json.loads(printed.out)["cases"]
    assert (status, cpu["status"]) == (1, "ok")
    assert (cuda["provider"], cuda["status"], cuda["latency_ms"]) == ("cuda", "failed", None)


@no_gpu
def test_doctor_says_what_works_and_why_the_rest_does_not(run):
    status, printed = run("doctor")
    lines = dict(line.split(maxsplit=1) for line in printed.out.splitlines() if line[0] != " ")
    assert (status, lines["cpu"]) == (0, "works")
    assert lines["cuda"].startswith(("does not work here", "is not in"))


def test_an_unknown_provider_lists_the_real_ones():
    with pytest.raises(InputError, match="Did you mean cuda"):
        quick(graphs.mlp(), provider="cudaa")


def test_the_oldest_runtime_gives_the_same_layers(old_python, tmp_path):
    path = tmp_path / "model.onnx"
    onnx.save(graphs.mlp(['a"b\\c', "plain"]), path, save_as_external_data=True, location="w")
    result = quick(path, python=old_python)
    assert result.cases["runtime"][0] == "1.20.1"
    assert result.cases["method"][0] == "clocks"
    assert list(result.kernels["layers"][::2]) == [['a"b\\c'], ["plain"]]
    assert "unknown" not in set(quick(graphs.cnn(), python=old_python).kernels["origin"])


def test_two_runtimes_are_compared(old_python):
    result = onnxprof.compare(
        graphs.mlp(), python=[old_python, sys.executable], provider="cpu", runs=2
    )
    assert result.cases["runtime"][0] == "1.20.1" != result.cases["runtime"][1]


def test_launch_times_are_not_passed_off_as_cost(webgpu):
    result = quick(graphs.mlp(width=128), batch=32, **webgpu)
    case = result.cases.iloc[0]
    assert (case["status"], case["provider"], case["timing"]) == ("ok", "webgpu", "launch")
    assert case["latency_ms"] > 0
    assert case[["kernels_ms", "without_copies_ms"]].isna().all()
    assert result.kernels[["time_ms", "share"]].isna().all(axis=None)
    assert "only cover the launch" in repr(result)
    assert "Slowest" not in repr(result)
    with pytest.raises(InputError, match="no kernel times"):
        result.plot.layers()
    assert "Kernels in execution order" not in result.save("out").read_text()


def test_what_falls_back_to_the_cpu_is_named(webgpu):
    net = graphs.Net()
    net.dense(net.add("Hardmax", net.dense(net.input("x", [4, 8]), 8, 8), name="lacking"), 8, 8)
    result = quick(net.model(), **webgpu)
    providers = dict(zip(result.kernels["op_type"], result.kernels["provider"], strict=True))
    assert (providers["Hardmax"], providers["MatMul"]) == ("cpu", "webgpu")
    assert "1 compute kernel (Hardmax)" in " ".join(repr(result).split())


def test_a_provider_that_runs_nothing_gets_no_number(webgpu):
    (case,) = quick(graphs.chain(1, "Hardmax"), **webgpu).cases.itertuples()
    assert (case.status, "none of the model's nodes" in case.reason) == ("failed", True)


def test_extracted_layers_have_costs_on_a_device_with_only_launch_times(webgpu):
    rows = onnxprof.benchmark_ops(graphs.mlp(), runs=2, warmup=0, **webgpu).ops
    assert set(rows["status"]) == {"ok"}
    assert (rows["time_ms"] > 0).all()


def test_openvinos_own_kernels_have_the_users_names(intel_python):
    options = {"python": intel_python, "env": {"ONEDNN_MAX_CPU_ISA": "AVX2"}}
    # On a processor with AMX it would choose bf16, for which it has no AVX2 kernels.
    options["provider_option"] = {"load_config": '{"CPU": {"INFERENCE_PRECISION_HINT": "f32"}}'}
    result = quick(graphs.cnn(), provider="OpenVINO", **options)
    convolutions = result.kernels[result.kernels["op_type"] == "Convolution"]
    assert result.cases["timing"][0] == "device"
    assert list(convolutions["layers"].str[0]) == ["stem.conv", "block.conv1", "block.conv2"]
    assert convolutions["implementation"].str.contains("avx2").all()
    assert "avx2" in repr(result)
