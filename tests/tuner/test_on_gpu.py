"""Tuning for CUDA and TensorRT, on the null device. See tests/null_gpu."""

import os
import re
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import pytest

from onnxprof.results.case import Case
from onnxprof.results.settings import Settings
from onnxprof.runtime.context import Context
from onnxprof.runtime.devices import nvidia
from onnxprof.runtime.host import Host
from onnxprof.runtime.plan import built_plan
from onnxprof.tuner import code_changes
from tests import graphs
from tests.passes.fixing import error, fixed, layers, normal
from tests.passes.test_exactness import bert
from tests.running import text_of
from tests.runtime.injection import inject_latency

pytestmark = pytest.mark.e2e
FOR_LATENCY = ["--goal", "latency", "--threads", "1", "--opt", "all"]


def matmuls(shape=("batch", 16)):
    """Return a model that the null device can really compute."""
    net = graphs.Net()
    net.dense(net.input("x", list(shape)), 16, 16)
    return net.model()


@pytest.fixture
def model():
    return graphs.save(matmuls(), Path("m.onnx"))


def by_way_of_calling(config):
    """Take 8 ms on the CPU and 12 on the GPU. A CUDA graph and pinned memory each save much."""
    on_gpu = config["provider"].startswith("CUDA")
    return (
        12 / (3 if config["replays"] else 1) / (2 if "pinned" in config["calling"] else 1)
        if on_gpu
        else 8
    )


def code_statuses(result):
    return {trial.name: trial.status for trial in result._recording.result.code_trials}


def words_of(result):
    return " ".join(text_of(result).split())


CALLS = """
import numpy as np, onnxruntime as ort, sys
sys.path.insert(0, "out")
from code_change import pinned, run, session
x, cpu = pinned([1, 16], "f"), ort.InferenceSession("m.onnx", providers=["CPUExecutionProvider"])
kept = []
for seed in range(3):
    x[:] = np.random.default_rng(seed).normal(size=16)
    expected = cpu.run(None, {"x": x})[0]
    np.testing.assert_allclose(run({"x": x})[0], expected, atol=0.01)
    kept.append((session.run(None, {"x": x})[0], expected))
np.testing.assert_allclose(*zip(*kept), atol=0.01)
"""


def test_a_gain_that_needs_other_code_is_stated_apart_and_its_code_works(
    measured_here, monkeypatch, model
):
    inject_latency(monkeypatch, by_way_of_calling)
    result = measured_here("tune", model, *FOR_LATENCY, provider=("cpu", "cuda"), computes=1)
    # CUDA only wins with a code change, so the winner is the original.
    assert result.best["provider"] == "cpu" and "cuda_graph" not in Path("out/best.py").read_text()
    assert set(code_statuses(result).values()) == {"kept"}
    text = words_of(result)
    assert "The only speed-up that was found needs a change to your code" in text
    assert "on the CUDA provider with a CUDA graph and I/O binding on pinned memory" in text
    assert "4.00× (95% interval" in text and "at 2.00 ms a call instead of 8.00" in text
    assert "shapes must then stay fixed" in text and "batch of 2" not in text
    assert "from one thread" in text and "Its outputs passed validation" in text
    subprocess.run([sys.executable, "-c", CALLS], check=True)


@pytest.mark.parametrize("is_right", [True, False])
def test_time_is_held_back_for_code_changes_only_if_cuda_gives_right_outputs(
    measured_here, monkeypatch, model, is_right
):
    inject_latency(monkeypatch, by_way_of_calling)
    monkeypatch.setattr(code_changes, "try_code_changes", lambda *_: [])
    reserve_s, held_s = code_changes.reserve_s, []

    def noted(subject):
        held_s.append(reserve_s(subject))
        return held_s[-1]

    monkeypatch.setattr(code_changes, "reserve_s", noted)
    device = {"computes": 1} if is_right else {}
    measured_here("tune", model, *FOR_LATENCY, provider=("cpu", "cuda"), **device)
    assert held_s and any(held_s) == is_right


@pytest.mark.parametrize("provider", [(), ("cpu", "cuda")])
def test_a_faster_provider_with_wrong_outputs_is_refused_even_if_named(
    measured_here, monkeypatch, model, provider
):
    inject_latency(monkeypatch, lambda config: 2 if config["provider"].startswith("CUDA") else 8)
    monkeypatch.setattr(nvidia, "gpu_names", lambda: ["Null"])
    result = measured_here("tune", model, *FOR_LATENCY, provider=provider)
    statuses = dict(zip(result.fixes["fix"], result.fixes["status"], strict=True))
    assert (result.best["provider"], statuses["provider=cuda"]) == ("cpu", "over the error limit")


def test_a_stale_replay_is_refused_even_with_one_sample(measured_here, monkeypatch, model):
    inject_latency(monkeypatch, by_way_of_calling)
    np.savez("one.npz", x=normal(1, 16))
    result = measured_here("tune", model, *FOR_LATENCY, "--inputs", "one.npz", computes=1, stale=1)
    assert code_statuses(result) == {"cuda_graph": "over the error limit", "pinned_memory": "kept"}
    assert "enable_cuda_graph" not in Path("out/code_change.py").read_text()


def test_tf32_is_turned_off_if_it_alone_breaks_the_limit(measured_here, monkeypatch, model):
    inject_latency(monkeypatch, lambda config: 2 if config["provider"].startswith("CUDA") else 8)
    monkeypatch.setattr(code_changes, "try_code_changes", lambda *_: [])
    limit = ["--max-error", "1e-5", "--precision", "fp32"]
    result = measured_here(
        "tune", model, *FOR_LATENCY, *limit, provider=("cpu", "cuda"), computes=1
    )
    statuses = dict(zip(result.fixes["fix"], result.fixes["status"], strict=True))
    assert statuses["provider=cuda"] == "over the error limit"
    assert statuses["provider=cuda in fp32"] == "kept" and "use_tf32=0" not in statuses
    assert result.best["settings"]["provider_options"] == {"use_tf32": "0"}


APP = """
import numpy as np, onnxruntime as ort
ort.preload_dlls()
session = ort.InferenceSession("m.onnx", providers=[{!r}])
for rows in (1, 2, 1, 3):
    session.run(None, {{"x": np.random.default_rng(rows).normal(size=(rows, 16)).astype("f")}})
"""
WITH_THE_CHANGE = """
from out.code_change import bind_1
run, pinned = bind_1(session)
for rows in (1, 5, 0, 2):
    feed = {"x": np.ones((rows, 16), "f") * rows}
    np.testing.assert_array_equal(run(feed)[0], session.run(None, feed)[0])
"""


def tuned_program(measured_here, provider):
    Path("app.py").write_text(APP.format(provider))
    program = [sys.executable, "app.py"]
    return measured_here("tune", "--threads", "1", provider=(), command=program, computes=1)


@pytest.mark.usefixtures("model")
def test_a_programs_gain_from_binding_is_a_code_change(measured_here, monkeypatch):
    inject_latency(monkeypatch, lambda config: 6 if config["calling"] else 12)
    monkeypatch.setattr(nvidia, "gpu_names", lambda: ["Null"])
    result = tuned_program(measured_here, "CUDAExecutionProvider")
    assert result.best is None and "I/O binding on pinned memory, m was 2.00×" in words_of(result)
    code = Path("app.py").read_text() + WITH_THE_CHANGE
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.usefixtures("model")
def test_a_program_on_the_cpu_is_not_promised_the_gpus_gain(measured_here, monkeypatch):
    inject_latency(monkeypatch, lambda config: 2 if config["provider"].startswith("CUDA") else 8)
    monkeypatch.setattr(nvidia, "gpu_names", lambda: ["Null"])
    result = tuned_program(measured_here, "CPUExecutionProvider")
    assert result.best is None and "on the CUDA provider, m was 4.00×" in words_of(result)
    assert "Put CUDAExecutionProvider first" in Path("out/code_change.py").read_text()


OPEN_ON_CUDA = """
import numpy as np, onnxruntime as ort, sys
ort.preload_dlls()
for file in sys.argv[1:]:
    session = ort.InferenceSession(file, providers=["CUDAExecutionProvider"])
    session.run(None, {value.name: np.zeros((2, 8), int) for value in session.get_inputs()})
"""


def test_lengths_reach_a_fused_kernel_and_any_other_mask_stays_right(preload):
    original, right = bert(width=128), np.arange(8) < [[8], [5]]
    masks = {"right": right, "left": right[:, ::-1], "empty": right & [[True], [False]]}
    ids = {"ids": np.arange(16).reshape(2, 8), "token_type_ids": np.zeros((2, 8), int)}
    feeds = [ids | {"attention_mask": mask.astype(int)} for mask in masks.values()]
    with_lengths = fixed("attention_lengths", original, feeds, provider="cuda")
    assert "If" in layers(with_lengths).values() and error(original, with_lengths, *feeds) < 1e-3
    assert fixed("attention_lengths", original, feeds) is None
    for name, mask in masks.items():
        # The null device cannot compute the If's condition, so the mask is made a constant.
        model = fixed("fp16", with_lengths, provider="cuda")
        model.graph.initializer.append(
            onnx.numpy_helper.from_array(mask.astype(int), "attention_mask")
        )
        del model.graph.input[1]
        for value in model.graph.input:
            for dim, size in zip(value.type.tensor_type.shape.dim, mask.shape, strict=True):
                dim.dim_value = size
        onnx.save(model, name)
    env = {"LD_PRELOAD": preload, "NULL_GPU_STATE": tempfile.mkdtemp(dir=".")}
    env |= os.environ | {"ORT_ENABLE_ATTENTION_KERNEL_DEBUG_INFO": "1"}
    printed = subprocess.check_output(
        [sys.executable, "-c", OPEN_ON_CUDA, *masks], env=env, text=True
    )
    fused, *others = re.findall(r"SdpaKernel=(\w+)", printed)
    assert fused != "MATH" and others == ["MATH", "MATH"]


def test_lengths_are_tried_in_fp16_and_need_consent_where_padded_outputs_change(
    measured_here, monkeypatch
):
    def has_lengths(config):
        return "If" in layers(onnx.load(config["model"])).values()

    inject_latency(monkeypatch, lambda config: 4 if has_lengths(config) else 8)
    monkeypatch.setattr(code_changes, "try_code_changes", lambda *_: [])
    fused = fixed("transformer_fusions", bert())
    file = graphs.save(fixed("fp16", fused, provider="cuda"), Path("half.onnx"))
    result = measured_here("tune", file, *FOR_LATENCY, "--dim", "sequence=8")
    row = result.fixes.set_index("fix").loc["attention_lengths"]
    assert row["status"] == "not proven" and "other values at padded positions" in row["reason"]
    assert "--fix attention_lengths" in words_of(result)


@pytest.fixture
def tensorrt_plan(tmp_path):
    host, case = Host(Settings(), Context(tmp_path)), Case("m", "tensorrt", precision="fp32")
    return built_plan(case, host, matmuls(("batch", "length", 16)), {}, tmp_path)


def test_tensorrt_shares_its_timing_cache_but_no_engine_and_runs_int8_with_fp16(tensorrt_plan):
    plain = tensorrt_plan.config.provider_options
    case = Case("m", "tensorrt", batch=8, precision="int8")
    int8 = tensorrt_plan.knowing(type(tensorrt_plan.measurement)(case)).config.provider_options
    assert plain["trt_timing_cache_path"] == int8["trt_timing_cache_path"]
    assert plain["trt_engine_cache_path"] != int8["trt_engine_cache_path"]
    assert (int8["trt_int8_enable"], int8["trt_fp16_enable"]) == ("True", "True")
    assert "trt_fp16_enable" not in plain


def test_tensorrt_gets_a_shape_profile_that_covers_every_sample(tensorrt_plan):
    shapes = [{"x": [1, 9, 16]}, {"x": [4, 2, 16]}, {"x": [2, 30, 16]}]
    samples = SimpleNamespace(calls=lambda *_, **__: shapes, shapes=lambda call: call)
    planner = SimpleNamespace(checker=lambda _: SimpleNamespace(samples=samples))
    builder = SimpleNamespace(planner=planner)
    profile, _ = code_changes.bindings(builder, tensorrt_plan)
    assert dict(profile.provider_options) == {
        "trt_profile_min_shapes": "x:1x2x16",
        "trt_profile_opt_shapes": "x:2x9x16",
        "trt_profile_max_shapes": "x:4x30x16",
    }
    assert replace(
        tensorrt_plan.config, provider_options=dict(profile.provider_options)
    ).limits_shapes
