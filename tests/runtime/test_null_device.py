"""The CUDA path, on the stock provider and a device that computes nothing. See tests/null_gpu."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
from onnxruntime.quantization import quantize_dynamic

from onnxprof.runtime.devices.providers import provider_named
from onnxprof.runtime.session_config import SessionConfig
from tests import graphs
from tests.running import text_of
from tests.tuner.test_swap import ran, saved_winner

pytestmark = pytest.mark.e2e
# The device's time for a convolution with a bias, and for a MatMul.
CONV_MS, MATMUL_MS = 0.21, 0.1


@pytest.fixture
def cnn(tmp_path):
    return graphs.save(graphs.cnn(), tmp_path / "cnn.onnx")


def convolutions(result):
    kernels = result.kernels
    return kernels[kernels["op_type"].str.endswith("Conv") & (kernels["provider"] == "cuda")]


CHECK_OPTIONS = """
import onnxruntime as ort, sys
from pathlib import Path
from onnxprof.runtime.devices.providers import PROVIDERS
from onnxprof.runtime.session_config import config_for
from onnxprof.results.case import Case
from onnxprof.results.settings import Settings

ort.preload_dlls()

def outcome(provider, options):
    binding = ort.capi._pybind_state
    session = binding.InferenceSession(ort.SessionOptions(), sys.argv[1], True, False)
    try:
        session.initialize_session([provider.full_name], [options], set())
    except Exception as error:
        return str(error)
    return session.get_providers()

def refuses(provider, options):
    return outcome(provider, options) != outcome(provider, {})

for provider in (x for x in PROVIDERS if x.full_name in ort.get_available_providers()):
    cases = [Case("", provider.name, precision=name) for name in ("fp32", *provider.precisions)]
    cases += [Case("", provider.name, tweaks=((x.key, x.value),)) for x in provider.tweaks]
    sets = [dict(config_for(case, Path(), Settings(), ()).provider_options) for case in cases]
    sets += map(dict, (provider.exact_options, *provider.conversion_options.values()))
    sets += [dict.fromkeys(provider.shape_options, "x:1x3x16x16")]
    sets += [{provider.replay_option: provider.replay_value}] * provider.nvidia
    wrong = {"trt_fp16_enable": "1"} if provider.compiles else {"cudnn_conv_algo_search": "NONE"}
    refused = [options for options in sets if refuses(provider, options)]
    print("checked", provider.name, refused, refuses(provider, wrong))
"""


def test_the_runtime_takes_every_providers_options(preload, cnn):
    env = os.environ | {"LD_PRELOAD": preload, "NULL_GPU_STATE": tempfile.mkdtemp(dir=".")}
    printed = subprocess.check_output(
        [sys.executable, "-c", CHECK_OPTIONS, cnn], env=env, text=True
    )
    lines = [line for line in printed.splitlines() if line.startswith("checked")]
    assert lines == ["checked cpu [] False", "checked cuda [] True", "checked tensorrt [] True"]


def test_many_samples_are_bound_so_that_no_copy_spoils_their_device_times(measured_here, cnn):
    Path("samples").mkdir()
    for rows in (1, 2, 3):
        np.savez(f"samples/{rows}.npz", x=np.ones((rows, 3, 16, 16), "f"))
    result = measured_here(cnn, "--inputs", "samples", copy_us=500)
    assert list(result.cases["timing"]) == ["device"] and len(result.samples) == 3
    assert list(convolutions(result)["time_ms"][:3]) == pytest.approx([CONV_MS] * 3, rel=0.05)


def test_a_profile_has_device_times_copies_memory_and_peaks(measured, cnn):
    result = measured(cnn, "--batch", "1", "4", provider=(), launch_us=300)
    cases = result.cases
    assert list(cases["provider"]) == ["cpu", "cpu", "cuda", "cuda"]
    assert list(cases["timing"][2:]) == ["device", "device"]
    assert list(convolutions(result)["layers"].str[0][:3]) == [
        "stem.conv",
        "block.conv1",
        "block.conv2",
    ]
    assert list(convolutions(result)["time_ms"]) == pytest.approx([CONV_MS] * 6, rel=0.001)
    assert convolutions(result)["device_kernels"].iloc[0] == [
        "cudnnBackendExecute",
        "cudnnAddTensor",
    ]
    assert convolutions(result)["ceiling_share"].notna().all()
    assert (cases[["copy_in_ms", "copy_out_ms", "idle_ms"]][2:] > 0).all(axis=None)
    assert cases["peak_device_mb"][2] > 300
    text = text_of(result)
    assert all(
        part in text for part in ("copying in", "copying out", "launches are the bottleneck")
    )
    assert "fell back to the CPU for" not in text


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        (1, "MULTIPLE_SUBSCRIBERS"),
        pytest.param(2, "could be matched", marks=pytest.mark.slow),
        pytest.param(3, "crashed", marks=pytest.mark.slow),
    ],
)
def test_a_failure_of_cupti_never_costs_a_case(measured_here, cnn, fault, reason):
    result = measured_here(cnn, "--batch", "1", "2", cupti=fault)
    assert list(result.cases["timing"]) == ["synchronised"] * 2
    assert (convolutions(result)["raw_time_ms"] >= CONV_MS).all()
    assert "blocking launches, because CUPTI failed" in text_of(result)
    assert reason in text_of(result)


def test_launches_that_do_not_block_are_not_passed_off_as_costs(measured_here, cnn):
    result = measured_here(cnn, cupti=1, never_blocks=1)
    assert list(result.cases["timing"]) == ["launch"]
    assert result.kernels["time_ms"].isna().all()


def test_compute_on_the_cpu_is_named_and_keeps_its_own_time(measured_here, tmp_path):
    net = graphs.Net()
    x = net.dense(net.input("x", ["batch", 8]), 8, 8)
    shape = net.add("Concat", net.add("Shape", x, end=1), net.constant([1, 8]), axis=0)
    net.dense(net.add("Reshape", net.add("Hardmax", x), shape), 8, 8)
    result = measured_here(graphs.save(net.model(), tmp_path / "m.onnx"))
    kernels = result.kernels.set_index("op_type")
    assert {"MemcpyToHost", "MemcpyFromHost"} <= set(kernels.index)
    assert (kernels["provider"]["Hardmax"], kernels["raw_time_ms"]["Hardmax"] > 0) == ("cpu", True)
    assert list(kernels["time_ms"]["MatMul"]) == pytest.approx([MATMUL_MS] * 2, rel=0.001)
    assert "1 compute kernel (Hardmax)" in text_of(result)


def test_int8_is_skipped_with_the_reason_and_fp16_is_measured(measured_here, cnn):
    cases = measured_here(cnn, "--precision", "fp16", "int8", status=1).cases
    assert list(cases["status"]) == ["ok", "skipped"]
    assert "almost no int8 kernels" in cases["reason"][1]


def test_a_file_in_int8_gets_the_cause_and_no_false_advice(measured_here):
    quantize_dynamic(graphs.mlp(), "int8.onnx")
    text = text_of(measured_here("int8.onnx"))
    assert "The file is in int8, which does not suit cuda" in text
    assert "eplace" not in text


@pytest.mark.slow
def test_running_out_of_device_memory_fails_one_case(measured, mlp_file):
    cases = measured(mlp_file, "--batch", "1", "1500000", status=1, first_mb=700).cases
    assert list(cases["status"]) == ["ok", "failed"]
    assert cases["reason"][1].startswith("out of memory")


@pytest.mark.slow
def test_the_second_device_is_used_and_the_first_ones_memory_does_not_matter(measured, cnn):
    result = measured(cnn, "--batch", "1", "64", "--provider-option", "device_id=1", first_mb=1)
    assert (result.cases["peak_device_mb"] > 300).all()
    assert {m.provider_options["device_id"] for m in result._recording.measurements} == {"1"}
    assert "interleaved only within" not in text_of(result)


@pytest.mark.slow
def test_a_card_in_exclusive_mode_holds_one_worker_at_a_time(measured, cnn):
    result = measured(cnn, "--batch", "1", "2", exclusive=1)
    assert list(convolutions(result)["time_ms"]) == pytest.approx([CONV_MS] * 6, rel=0.001)
    assert convolutions(result)["ceiling_share"].notna().all()
    assert "exclusive mode" in text_of(result)


@pytest.mark.slow
def test_a_comparison_finds_the_added_layer(measured_here, tmp_path):
    a, b = (
        graphs.save(graphs.mlp(list(names)), tmp_path / f"{names}.onnx") for names in ("x", "xy")
    )
    result = measured_here("compare", a, b)
    change = result.changes.set_index(["level", "name"]).loc["layer", "y"]
    assert change["change_ms"] == pytest.approx(MATMUL_MS, rel=0.001)
    assert change["noise_ms"] < change["change_ms"]


ON_THE_GPU = """
ort.preload_dlls()
CUDA, CPU = "CUDAExecutionProvider", "CPUExecutionProvider"
own = {"device_id": 1, "user_compute_stream": 4096, "use_tf32": 0}
for providers, options in (([CUDA, CPU], [own, {}]), ([CPU], None), (None, None)):
    s = ort.InferenceSession("mlp.onnx", None, providers, options)
    live = s.get_provider_options().get(CUDA, {})
    print(which(s), s.get_providers()[0][:4], *(live.get(x) for x in [*own, "prefer_nhwc"]))
"""


def test_best_py_keeps_a_programs_device_and_stream_and_leaves_the_cpu_alone(preload, monkeypatch):
    tuned = SessionConfig(Path(), provider_named("cuda"), {"prefer_nhwc": "1", "device_id": "0"})
    saved_winner(ON_THE_GPU, after=tuned)
    monkeypatch.setenv("LD_PRELOAD", preload)
    monkeypatch.setenv("NULL_GPU_STATE", tempfile.mkdtemp(dir="."))
    printed, errors = ran("out/best.py", "app.py")
    assert printed[:6] == "winner CUDA 1 4096 0 1".split()
    assert printed[6:8] + printed[12:14] == "original CPUE winner CUDA".split()
    assert "the program asks for CPUExecutionProvider" in " ".join(errors)


def test_ops_gives_no_time_for_a_wrong_result_and_times_the_model(measured_here, cnn):
    result = measured_here("ops", cnn, "--match", "stem", status=1)
    assert result.ops["reason"][0].startswith("wrong result")
    assert result.cases["timing"][0] == "device"


def doctor(run, *providers, **device):
    found = run("doctor", "--provider", *providers, **device)
    return found.returncode, " ".join(found.stdout.split())


def test_doctor_runs_every_check_and_writes_one_file_for_a_bug_report(on_null_device, monkeypatch):
    monkeypatch.setenv("CUDA_API_TOKEN", "hunter2hunter2")
    status, text = doctor(on_null_device, "cuda", "tensorrt", computes=1, ramp_ms=100)
    assert "cuda starts" in text and "3 times the work took 3.00 times as long" in text
    assert all(part in text for part in ("Null device 0", "capability 8.6", "nvidia-cudnn"))
    assert ("tensorrt-cu13<11" in text, "Install the driver" in text) == (True, False)
    (file,) = Path("reports").iterdir()
    assert str(file) in text and "hunter2" not in text + file.read_text()
    saved = json.loads(file.read_text())
    verdicts = {name: answer.partition(":")[0] for name, answer in saved["checks"]["cuda"].items()}
    assert {verdicts[name] for name in ("graph", "pinned", "memory", "energy", "state")} == {"ok"}
    # The null device computes no convolution and no attention, and the checks must see that.
    assert (status, {verdicts[name] for name in ("fp32", "fp16", "attention")}) == (1, {"WRONG"})
    assert "went to 500 MHz" in saved["checks"]["cuda"]["warm-up"]
    assert saved["profiles"]["cuda"]["measurements"][0]["kernels"]


CUDA_12 = 'pip install "onnxruntime-gpu[cuda,cudnn]<1.27" "cupti-python==12.8.*"'


@pytest.mark.parametrize(
    ("device", "said"),
    [
        ({"cuda": 12040}, ["the driver is too old: it supports CUDA 12", CUDA_12]),
        (
            {"major": 10},
            ["not compiled for Null device 0", '13.0.*" --upgrade', "CUDA_ARCHITECTURES=106"],
        ),
        pytest.param(
            {"major": 6},
            ["capability 6.6", f'{CUDA_12} "nvidia-cudnn-cu12<9.11"'],
            marks=pytest.mark.slow,
        ),
        pytest.param(
            {"cupti": 1, "never_blocks": 1},
            ["timing WRONG: no kernel times", "blocking WRONG"],
            marks=pytest.mark.slow,
        ),
        pytest.param(
            {"computes": 1, "stale": 1}, ["graph WRONG", "pinned ok"], marks=pytest.mark.slow
        ),
    ],
)
def test_doctor_names_what_is_wrong(on_null_device, device, said):
    status, text = doctor(on_null_device, "cuda", **device)
    assert (status, [part for part in said if part not in text]) == (1, []), text
    assert len(list(Path("reports").iterdir())) == 1


def test_every_turn_waits_for_the_clock_and_energy_is_measured(measured):
    # The CPU's turns are long enough for the card to drop its clock between its own.
    net = graphs.Net()
    net.conv(net.conv(net.input("x", [1, 64, 160, 160]), 64, 64), 64, 64)
    model = graphs.save(net.model(), Path("wide.onnx"))
    result = measured(model, "--runs", "48", provider=(), ramp_ms=120, pids=1)
    cuda = result.cases.iloc[1]
    assert (cuda["gpu"], cuda["gpu_sm_mhz"]) == ("Null device 0", pytest.approx(2000, rel=0.04))
    assert list(convolutions(result)["time_ms"]) == pytest.approx([0.2] * 2, rel=0.1)
    assert 50 <= cuda["gpu_power_w"] <= 200 and cuda["energy_mj"] > 200 * 0.4
    text = text_of(result)
    assert "mJ per sample" in text and "Null device 0" in text
    assert "Another job" not in text and "throttled" not in text


@pytest.mark.parametrize("pids", [1, *(pytest.param(n, marks=pytest.mark.slow) for n in (0, 2))])
def test_another_job_makes_the_card_busy_and_throttling_is_named(measured, cnn, pids):
    result = measured(cnn, other_job=60, pids=pids, hot=1)
    case, text = result.cases.iloc[0], " ".join(text_of(result).split())
    assert (case["busy_share"], case["gpu_sm_mhz"]) == (1, 1000)
    assert case[["latency_low_ms", "energy_mj"]].isna().all()
    assert "Another job was using the GPU, at 60% utilization" in text
    assert "throttled (temperature)" in text and "can be trusted" not in text


@pytest.mark.slow
def test_a_case_with_room_for_one_session_still_gets_its_kernels(measured, cnn):
    result = measured(cnn, first_mb=500)
    assert list(convolutions(result)["time_ms"]) == pytest.approx([CONV_MS] * 3, rel=0.001)


def test_an_output_that_cannot_be_bound_costs_no_case(measured_here, tmp_path):
    net = graphs.Net()
    scores = net.dense(net.input("x", [1, 8]), 8, 2)
    net.add("ZipMap", scores, domain="ai.onnx.ml", classlabels_int64s=[0, 1])
    model = net.model()
    model.opset_import.add(domain="ai.onnx.ml", version=1)
    model.graph.output[0].ClearField("type")
    kernels = measured_here(graphs.save(model, tmp_path / "m.onnx")).kernels.set_index("op_type")
    assert kernels["time_ms"]["MatMul"] == pytest.approx(MATMUL_MS, rel=0.001)
