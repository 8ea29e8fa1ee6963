import ast
import os
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import onnxprof
from onnxprof.results.case import Case
from onnxprof.results.settings import make_settings
from onnxprof.runtime.context import Context
from onnxprof.runtime.devices.providers import CPU, PROVIDERS, provider_named
from onnxprof.runtime.host import Host
from onnxprof.runtime.literals import with_model_in
from onnxprof.runtime.session_config import SessionConfig, config_for
from tests import graphs
from tests.passes.fixing import error, fixed, normal, run
from tests.running import quick


def opened(model, **options):
    case, names = Case("m", "cpu", threads=3, opt="basic"), {}
    exec(config_for(case, model, make_settings(options), ()).code(), names)
    return names["session"].get_session_options()


def test_the_code_sets_every_kind_of_option(mlp_file):
    given = {
        "enable_mem_pattern": "FALSE",
        "enable_cpu_mem_arena": "0",
        "inter_op_num_threads": "2",
        "execution_mode": "ORT_PARALLEL",
        "logid": "7",
        "session.intra_op.allow_spinning": "0",
    }
    options = opened(mlp_file, session_option=given)
    assert (options.intra_op_num_threads, options.inter_op_num_threads) == (3, 2)
    assert options.graph_optimization_level == ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
    assert options.execution_mode == ort.ExecutionMode.ORT_PARALLEL
    assert (options.enable_mem_pattern, options.enable_cpu_mem_arena) == (False, False)
    assert options.logid == "7"
    assert options.get_session_config_entry("session.intra_op.allow_spinning") == "0"


@pytest.mark.parametrize(
    "key", ["logid = open('ran', 'w')#", "execution_mode", "log_severity_level"]
)
def test_the_users_text_is_never_run_as_code(key, mlp_file):
    with pytest.raises((AttributeError, TypeError)):
        opened(mlp_file, session_option={key: "ORT_PARALLEL; open('ran', 'w')"})
    assert not Path("ran").exists()


@pytest.mark.parametrize("option", [{"intra_op_num_threads": "true"}, {"enable_mem_pattern": "2"}])
def test_a_value_of_the_wrong_type_is_refused(option, mlp_file):
    with pytest.raises(TypeError):
        opened(mlp_file, session_option=option)


@pytest.mark.e2e
def test_an_option_that_a_provider_cannot_take_costs_only_that_provider():
    options = {"provider": ["cpu", "openvino"], "provider_option": {"load_config": "cfg.json"}}
    cases = quick(graphs.mlp(), **options).cases
    assert list(cases["status"]) == ["ok", "failed"]
    assert "--provider-option" in cases["reason"][1]


def test_a_provider_that_the_build_has_is_not_loaded_as_a_plugin():
    assert provider_named("OpenVINO").plugin
    assert not provider_named("OpenVINO", ["OpenVINOExecutionProvider"]).plugin
    assert provider_named("vsinpu", ["VSINPUExecutionProvider"]).spelling == "VSINPU"


def test_no_other_file_names_a_provider():
    names = {name for provider in PROVIDERS for name in (provider.name, provider.full_name)}
    found = {
        path.name
        for path in Path(onnxprof.__file__).parent.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        if isinstance(node, ast.Constant) and node.value in names
    }
    # PyTorch and I/O bindings have a device that is called "cpu" too, and so is an extra.
    assert found - {"pytorch.py"} == {
        "providers.py",
        "extras.py",
        "hooks.py",
        "swap_checks.py",
        "swap_providers.py",
        "state_dict.py",
    }


def test_tensorrt_gets_its_caches_its_precision_and_a_fallback_on_the_same_device():
    settings = make_settings({"provider_option": {"device_id": "1"}})
    config = config_for(Case("m", "tensorrt", precision="int8"), Path("m.onnx"), settings, ())
    names = {"ort": ort}
    exec(config.message()["options"], names)
    (_, own), fallback = names["providers"]
    assert fallback == ("CUDAExecutionProvider", {"device_id": "1"})
    assert {"trt_engine_cache_enable", "trt_timing_cache_enable", "trt_int8_enable"} <= own.keys()


def test_changed_copies_never_share_the_users_compile_cache(tmp_path):
    settings = make_settings({"provider_option": {"trt_engine_cache_path": "mine"}})
    host = Host(settings, Context(tmp_path / "scratch"))
    own, first, second = (
        host.config(tmp_path / name, Case("m", "trt")).provider_options["trt_engine_cache_path"]
        for name in ("best.onnx", "scratch/1/best.onnx", "scratch/2/best.onnx")
    )
    assert own == "mine" and len({own, first, second}) == 3


def test_code_that_cannot_check_the_weights_has_no_compile_cache():
    config = config_for(Case("m", "tensorrt"), Path("m.onnx"), make_settings({}), ())
    assert "trt_engine_cache" not in config.code() + str(config.as_data())


def test_shared_code_has_no_secret_and_no_home_folder_but_workers_get_both(monkeypatch, tmp_path):
    for name in ("alice", "bob"):
        graphs.save(graphs.mlp(), tmp_path / name / "mlp.onnx")
    monkeypatch.setenv("HOME", home := str(tmp_path / "alice"))
    config = SessionConfig(
        Path(home, "mlp.onnx"),
        provider_options={"api_key": "hunter2"},
        session_options={"my.auth_key": "hunter3", "my.paths": f"a~:{home}/x:{home}:b"},
        env={"HF_TOKEN": "hunter4", "MY_CACHE": f"{home}/cache"},
    )
    snippet = with_model_in(Path(home), replace(config, model=Path("best.onnx")).code())
    for text in (code := config.code(), snippet, config.module(), str(config.as_data())):
        assert "hunter" not in text and "alice" not in text
    assert all(real in str(config.message()) for real in ("hunter2", "hunter3", home))
    monkeypatch.setenv("HOME", home := str(tmp_path / "bob"))
    monkeypatch.setenv("ONNXPROF_API_KEY", "1"), monkeypatch.setenv("ONNXPROF_MY_AUTH_KEY", "2")
    exec(code, names := {})
    assert names["session"]._model_path == f"{home}/mlp.onnx"
    assert names["providers"] == [(CPU.full_name, {"api_key": "1"})]
    entries = map(names["options"].get_session_config_entry, config.session_options)
    assert list(entries) == ["2", f"a~:{home}/x:{home}:b"]


@pytest.mark.parametrize("provider", ["cpu", "xnnpack", "openvino"])
@pytest.mark.parametrize("cpus", [4, 16])
def test_a_snippet_sets_its_threads_only_on_a_machine_of_that_size(provider, cpus, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(cpus), raising=False)
    case, built_in = Case("m", provider, threads=3), [provider_named(provider).full_name]
    code = config_for(case, Path(), make_settings({}), built_in).code(4)
    exec(code.rpartition("\n")[0], names := {})
    assert names["options"].intra_op_num_threads == (3 if cpus == 4 else 0)
    assert ("3" in str(names["providers"])) == (cpus == 4 and provider != "cpu")


@pytest.fixture
def replaying(mlp_file):
    """The variables of a CUDA graph's code, with the CPU's memory in the place of a device's."""
    provider = replace(CPU, replay_option="replay", device_memory="cpu")
    exec(SessionConfig(mlp_file, provider, {"replay": "1"}).code(), names := {})
    return names


def test_a_replayed_call_takes_inputs_with_any_strides(replaying, mlp_file, monkeypatch):
    # Runtimes 1.26 to 1.29 copy an array's memory as it lies.
    def copy_memory(value, array):
        value._ortvalue.update_inplace(np.ravel(array, "K").reshape(array.shape))

    monkeypatch.setattr(ort.OrtValue, "update_inplace", copy_memory)
    for seed in range(2):
        feed = {"x": normal(64, 3, seed=seed).T}
        (expected,) = run(onnx.load(mlp_file), feed)
        np.testing.assert_allclose(replaying["run"](feed)[0], expected, atol=1e-5)


@pytest.mark.parametrize(
    "feed",
    [
        {"x": normal(64, 2)},
        {"x": normal(1, 64)},
        {"x": normal(2, 64).astype(np.int32)},
        {},
        {"x": normal(2, 64), "other": normal(1)},
    ],
)
def test_a_replayed_call_refuses_other_inputs_than_those_of_the_first(replaying, feed):
    with pytest.raises(Exception, match="dimensions"):
        replaying["run"]({"x": normal(2, 5)})
    (expected,) = replaying["run"]({"x": normal(2, 64)})
    with pytest.raises(ValueError, match="was captured for"):
        replaying["run"](feed)
    assert (replaying["session"].run(None, {"x": normal(2, 64)})[0] == expected).all()
    assert (replaying["session"].replay({"x": normal(2, 64)})[0] == expected).all()


def test_tensorrts_int8_is_signed_and_symmetric():
    samples = [{"x": np.random.default_rng(0).random((1, 3, 16, 16), "f")}]
    model = fixed("int8_static", graphs.cnn(), samples, recipe=provider_named("trt").int8_recipe)
    graph = model.graph
    assert error(graphs.cnn(), model, samples[0]) < 0.05
    values = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
    zeros = [values[node.input[2]] for node in graph.node if node.op_type.endswith("izeLinear")]
    assert len(zeros) >= 9
    assert all(zero.dtype == np.int8 and not zero.any() for zero in zeros)
