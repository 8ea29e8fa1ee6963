"""Creates a session on exactly the provider that was asked for, or raises."""

import contextlib
import functools
import importlib
import importlib.util
import json
from typing import Any

import onnxruntime as ort

CPU = "CPUExecutionProvider"
CUDA = "CUDAExecutionProvider"
OPENVINO = "OpenVINOExecutionProvider"
TENSORRT = "TensorrtExecutionProvider"
PLUGINS = {OPENVINO: "onnxruntime_ep_openvino", "WebGpuExecutionProvider": "onnxruntime_ep_webgpu"}
LEVELS = {
    "none": ort.GraphOptimizationLevel.ORT_DISABLE_ALL,
    "basic": ort.GraphOptimizationLevel.ORT_ENABLE_BASIC,
    "extended": ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED,
    "all": ort.GraphOptimizationLevel.ORT_ENABLE_ALL,
}
# Read before any plugin is registered, which would add its name to the list.
BUILT_IN = ort.get_available_providers()


def installed_providers() -> list[str]:
    plugins = [name for name, module in PLUGINS.items() if importlib.util.find_spec(module)]
    return list(dict.fromkeys(BUILT_IN + plugins))


@functools.cache
def load_libraries(provider: str) -> None:
    if provider in (CUDA, TENSORRT) and hasattr(ort, "preload_dlls"):
        ort.preload_dlls()
    if provider not in BUILT_IN:
        plugin = importlib.import_module(PLUGINS[provider])
        ort.register_execution_provider_library(provider, plugin.get_library_path())


def open_session(spec: dict[str, Any], trace: str | None = None, graph: str | None = None) -> Any:
    """A session for `spec`, profiled if `trace` is set, that saves its kernels to `graph`."""
    provider = spec["provider"]
    load_libraries(provider)
    options = _session_options(spec, trace, graph)
    provider_options = _provider_options(spec)
    providers: list[Any] | None = None
    if provider in BUILT_IN:
        # TensorRT is meant to hand what it cannot compile to CUDA, not to the CPU.
        providers = [(provider, provider_options), *([CUDA] if provider == TENSORRT else [])]
    else:
        options.add_provider_for_devices([_plugin_device(spec)], provider_options)
    session = ort.InferenceSession(spec["model"], options, providers, enable_fallback=False)
    session.disable_fallback()
    # Only the live session tells: with a library missing, the runtime quietly gives the CPU.
    if provider not in session.get_providers():
        raise RuntimeError(f"the runtime could not start {provider}")
    return session


def _session_options(spec: dict[str, Any], trace: str | None, graph: str | None) -> Any:
    options = ort.SessionOptions()
    options.log_severity_level = 3
    options.intra_op_num_threads = spec["threads"]
    options.graph_optimization_level = LEVELS[spec["opt"]]
    entries = {"session.record_ep_graph_assignment_info": "1"} if spec["provider"] != CPU else {}
    if spec["data_folder"]:
        entries["session.model_external_initializers_file_folder_path"] = spec["data_folder"]
    if trace:
        options.enable_profiling = True
        options.profile_file_prefix = trace
    if graph:
        options.optimized_model_filepath = graph
        entries["session.optimized_model_external_initializers_file_name"] = "weights"
    for key, text in {**entries, **spec["session_options"]}.items():
        _set_option(options, key, text)
    for library in spec["custom_ops"]:
        options.register_custom_ops_library(library)
    return options


def _set_option(options: Any, key: str, text: str) -> None:
    """Config entries have dotted names. Any other key must be a field of `SessionOptions`."""
    if "." in key:
        options.add_session_config_entry(key, text)
        return
    current = getattr(options, key)
    if isinstance(current, bool):
        setattr(options, key, {"1": True, "true": True, "0": False, "false": False}[text.lower()])
    elif isinstance(current, int | str):
        setattr(options, key, type(current)(text))
    else:
        setattr(options, key, getattr(type(current), text))


def _provider_options(spec: dict[str, Any]) -> dict[str, str]:
    options = dict(spec["provider_options"])
    # These two keep thread pools of their own, which the session's thread count does not reach.
    if spec["provider"] == "XnnpackExecutionProvider":
        options.setdefault("intra_op_num_threads", str(spec["threads"]))
    if spec["provider"] == OPENVINO:
        config = json.loads(options.get("load_config", "{}"))
        config.setdefault("CPU", {}).setdefault("INFERENCE_NUM_THREADS", str(spec["threads"]))
        options["load_config"] = json.dumps(config)
    return options


def _plugin_device(spec: dict[str, Any]) -> Any:
    devices = [device for device in ort.get_ep_devices() if device.ep_name == spec["provider"]]
    if spec["provider"] == OPENVINO:
        wanted = spec["provider_options"].get("device_type", "CPU")
        devices = [device for device in devices if device.ep_metadata.get("ov_device") == wanted]
    if not devices:
        raise RuntimeError("the plugin offers no device on this machine")
    return devices[0]


def partitions(session: Any) -> list[tuple[str, list[str]]] | None:
    """Each provider's groups of node names, where the runtime can tell (from 1.24)."""
    with contextlib.suppress(Exception):
        return [
            (part.ep_name, [node.name for node in part.get_nodes()])
            for part in session.get_provider_graph_assignment_info()
        ]
    return None
