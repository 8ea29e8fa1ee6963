import ast
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import onnxprof
from onnxprof.measure.devices.providers import PROVIDERS, provider_named
from onnxprof.measure.session_config import config_for
from onnxprof.results.case import Case
from onnxprof.results.settings import make_settings
from tests import graphs
from tests.rules.fixing import error, fixed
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
    names = {name for each in PROVIDERS for name in (each.name, each.full_name)}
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
        "swap.py",
        "torchvision_model.py",
    }


def test_tensorrt_gets_its_caches_its_precision_and_a_fallback_on_the_same_device():
    settings = make_settings({"provider_option": {"device_id": "1"}})
    config = config_for(Case("m", "tensorrt", precision="int8"), Path("m.onnx"), settings, ())
    names = {"ort": ort}
    exec(config.message()["options"], names)
    (_, own), fallback = names["providers"]
    assert fallback == ("CUDAExecutionProvider", {"device_id": "1"})
    assert {"trt_engine_cache_enable", "trt_timing_cache_enable", "trt_int8_enable"} <= own.keys()


def test_tensorrts_int8_is_signed_and_symmetric():
    samples = [{"x": np.random.default_rng(0).random((1, 3, 16, 16), "f")}]
    model = fixed("int8_static", graphs.cnn(), samples, recipe=provider_named("trt").int8_recipe)
    graph = model.graph
    assert error(graphs.cnn(), model, samples[0]) < 0.05
    values = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
    zeros = [values[node.input[2]] for node in graph.node if node.op_type.endswith("izeLinear")]
    assert len(zeros) >= 9
    assert all(zero.dtype == np.int8 and not zero.any() for zero in zeros)
