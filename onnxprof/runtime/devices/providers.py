"""What onnxprof knows about each execution provider. Provider-specific logic belongs here."""

import json
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace

SUFFIX = "ExecutionProvider"
THREADS = "intra_op_num_threads"
Options = Mapping[str, str]
# In advice, these stand for the major version of CUDA, and for the pip command that installs it.
CUDA, INSTALL = "<cuda>", "<install>"


@dataclass(frozen=True)
class Tweak:
    """A provider option that `tune` tries."""

    key: str
    value: str
    # The operator family that a model must have for the option to matter. Empty for any model.
    needs: str = ""


@dataclass(frozen=True)
class Provider:
    """What onnxprof knows about an execution provider. The defaults fit an unknown one."""

    # The runtime's spelling without the suffix, and other names that people type.
    spelling: str
    aliases: tuple[str, ...] = ()
    # Whether `doctor` reports on it even when it is not installed, and whether only on x86.
    usual: bool = False
    x86_only: bool = False
    # Whether it is measured without being asked for, on a machine where it works.
    by_default: bool = False
    # The precisions below fp32 that are worth trying on it, the most promising first.
    precisions: tuple[str, ...] = ("fp16", "int8")
    # Why it cannot compute in int8, or else the only int8 recipe that it takes, if there is one.
    no_int8: str = ""
    int8_recipe: str = ""
    # The options that it needs for each precision, and those that `tune` tries.
    precision_options: Mapping[str, Options] = field(default_factory=dict)
    tweaks: tuple[Tweak, ...] = ()
    # Further options for a model that onnxprof has converted to a precision.
    conversion_options: Mapping[str, Options] = field(default_factory=dict)
    # The options that stop it from choosing a reduced precision by itself.
    exact_options: Options = field(default_factory=dict)
    # The option that makes it record a call's launches once and replay them, and its value.
    replay_option: str = ""
    replay_value: str = "1"
    # The options for the smallest, the usual and the largest input shapes to compile for.
    shape_options: tuple[str, ...] = ()
    # Gives the options that keep what it has compiled in a folder. It would use that for a model
    # with other weights too, so each model needs a folder of its own.
    cache_options: Callable[[str], Options] | None = None
    # The one of those options whose cache holds no weights, so that all models can share it.
    shared_cache_option: str = ""
    # The options that it gets unless the user gives others.
    default_options: Options = field(default_factory=dict)
    # Whether it only takes layers whose sizes are fixed, and whether it can run without its device.
    needs_fixed_sizes: bool = False
    may_simulate: bool = False

    # Whether it computes on the processor under these options, and so needs no other device.
    on_cpu: Callable[[Options], bool] = lambda options: False
    # Whether it runs on NVIDIA's driver and libraries.
    nvidia: bool = False
    # What an I/O binding calls its own memory, if it has any.
    device_memory: str | None = None
    # Whether a node returns before the device has run it, and the variables that make it wait.
    asynchronous: bool = False
    blocking_env: Options = field(default_factory=dict)
    # Whether it compiles the graph, which the runtime then cannot save.
    compiles: bool = False

    # The module that holds it as a plugin, and Python that tests whether `d` is the device to use.
    plugin: str | None = None
    plugin_device: Callable[[Options], str] = lambda options: ""
    # A module that loads its libraries on import, if they came from pip.
    libraries: str = ""
    # The provider that gets the nodes that this one cannot run, before the CPU does.
    fallback: str | None = None
    # These add the thread count to its options and remove it, if it has a thread pool of its own.
    with_threads: Callable[[Options, int], Options] = lambda options, threads: options
    without_threads: Callable[[Options], Options] = lambda options: options

    # Whether it is no provider of the runtime, but PyTorch running the model's module.
    pytorch: bool = False

    # What to tell the user if it is not installed, and if it finds no device.
    install: str = "Install a build that has it"
    no_device: str = "Check its driver"
    no_library: str = "Install it, or add its folder to the library path"

    @property
    def name(self) -> str:
        return self.spelling.lower()

    @property
    def full_name(self) -> str:
        return self.spelling + SUFFIX

    def cache_paths(self, folder: str) -> dict[str, str]:
        """Return the provider options that point its compile cache at this folder."""
        options = self.cache_options(folder) if self.cache_options else {}
        return {key: text for key, text in options.items() if text == folder}


def _openvino_threads(options: Options, threads: int) -> Options:
    config = json.loads(options.get("load_config", "{}"))
    config.setdefault("CPU", {}).setdefault("INFERENCE_NUM_THREADS", str(threads))
    return {**options, "load_config": json.dumps(config)}


def _openvino_without_threads(options: Options) -> Options:
    config = json.loads(options.get("load_config", "{}"))
    config.get("CPU", {}).pop("INFERENCE_NUM_THREADS", None)
    config = {device: settings for device, settings in config.items() if settings}
    others = {key: text for key, text in options.items() if key != "load_config"}
    return {**others, "load_config": json.dumps(config)} if config else others


CPU = Provider("CPU", usual=True, by_default=True, precisions=("int8",), on_cpu=lambda _: True)
_CUDA = Provider(
    "CUDA",
    usual=True,
    x86_only=True,
    by_default=True,
    nvidia=True,
    device_memory="cuda",
    asynchronous=True,
    blocking_env={"CUDA_LAUNCH_BLOCKING": "1"},
    precisions=("fp16",),
    no_int8="it has almost no int8 kernels, so it would compute in float with conversions added. "
    "Use fp16, or --provider tensorrt",
    tweaks=(
        Tweak("prefer_nhwc", "1", needs="Conv"),
        Tweak("cudnn_conv_algo_search", "HEURISTIC", needs="Conv"),
        Tweak("use_tf32", "0"),
    ),
    exact_options={"use_tf32": "0"},
    replay_option="enable_cuda_graph",
    install=f"Replace onnxruntime with onnxruntime-gpu: remove it, and run {INSTALL}",
    no_library=f"Run {INSTALL}, or add it to the library path",
)
PROVIDERS = (
    CPU,
    _CUDA,
    replace(
        _CUDA,
        spelling="Tensorrt",
        aliases=("trt",),
        by_default=False,
        compiles=True,
        fallback=_CUDA.full_name,
        precisions=("fp16", "int8"),
        no_int8="",
        int8_recipe="symmetric",
        precision_options={name: {f"trt_{name}_enable": "True"} for name in ("fp16", "int8")},
        # Without this, the layers that are not quantized would run in fp32.
        conversion_options={"int8": {"trt_fp16_enable": "True"}},
        tweaks=(),
        exact_options={},
        shape_options=tuple(f"trt_profile_{end}_shapes" for end in ("min", "opt", "max")),
        shared_cache_option="trt_timing_cache_path",
        replay_option="trt_cuda_graph_enable",
        replay_value="True",
        cache_options=lambda folder: {
            **{"trt_engine_cache_enable": "True", "trt_engine_cache_path": folder},
            **{"trt_timing_cache_enable": "True", "trt_timing_cache_path": folder},
        },
        libraries="tensorrt_libs",
        no_library=f'Run pip install "tensorrt-cu{CUDA}<11", or add TensorRT to the library path',
    ),
    Provider(
        "OpenVINO",
        usual=True,
        x86_only=True,
        precisions=("int8", "fp16"),
        exact_options={"load_config": '{"CPU": {"INFERENCE_PRECISION_HINT": "f32"}}'},
        compiles=True,
        plugin="onnxruntime_ep_openvino",
        plugin_device=lambda options: (
            f"d.ep_metadata.get('ov_device') == {options.get('device_type', 'CPU')!r}"
        ),
        on_cpu=lambda options: options.get("device_type", "CPU") == "CPU",
        with_threads=_openvino_threads,
        without_threads=_openvino_without_threads,
        install="Run pip install onnxruntime-ep-openvino",
        no_device="OpenVINO's plugin supports Intel processors only. Elsewhere, install "
        "onnxruntime-openvino in an environment of its own and pass it with --python",
    ),
    Provider(
        "WebGpu",
        usual=True,
        device_memory="webgpu",
        asynchronous=True,
        plugin="onnxruntime_ep_webgpu",
        install="Run pip install onnxruntime-ep-webgpu",
        no_device="WebGPU needs a GPU and a Vulkan, Metal or Direct3D driver",
    ),
    Provider(
        "Dml",
        aliases=("directml",),
        device_memory="dml",
        asynchronous=True,
        compiles=True,
        install="On Windows, replace onnxruntime with onnxruntime-directml",
    ),
    Provider(
        "CoreML",
        compiles=True,
        # Without this, each worker that is killed leaves its compiled model in the system's folder.
        cache_options=lambda folder: {"ModelCacheDirectory": folder},
        install="It comes with onnxruntime on macOS",
    ),
    Provider("MIGraphX", asynchronous=True, compiles=True),
    Provider(
        "QNN",
        compiles=True,
        plugin="onnxruntime_qnn",
        default_options={"backend_type": "htp"},
        needs_fixed_sizes=True,
        may_simulate=True,
        install="Run pip install onnxruntime-qnn",
    ),
    Provider("Nnapi", compiles=True, needs_fixed_sizes=True),
    Provider("VitisAI", compiles=True, needs_fixed_sizes=True),
    Provider("ROCM"),
    Provider(
        "Xnnpack",
        on_cpu=lambda _: True,
        with_threads=lambda options, n: {THREADS: str(n), **options},
        without_threads=lambda options: {k: v for k, v in options.items() if k != THREADS},
    ),
)
TORCH = Provider("Torch", aliases=("pytorch",), pytorch=True)
PYTORCH = (
    TORCH,
    Provider("Torch-Compile", ("torch_compile", "torch.compile"), pytorch=True, compiles=True),
)
_ALL = (*PROVIDERS, *PYTORCH)
_BY_NAME = {name: provider for provider in _ALL for name in (provider.name, *provider.aliases)}
# Every build lists this one, but it only forwards requests to a web service.
NOT_A_DEVICE = "Azure" + SUFFIX


def short_name(name: str) -> str:
    short = name.lower().removesuffix(SUFFIX.lower())
    return _BY_NAME[short].name if short in _BY_NAME else short


def provider_named(name: str | None, built_in: Iterable[str] = ()) -> Provider:
    """Look up a provider by any spelling of its name, such as `trt` or `TensorrtExecutionProvider`.

    `built_in` names the providers compiled into onnxruntime. For those, `plugin` is set to None.
    """
    short = short_name(name or CPU.name)
    provider = _BY_NAME.get(short) or Provider(short.capitalize())
    spelling = next((known for known in built_in if short_name(known) == short), None)
    if spelling:
        return replace(provider, spelling=spelling.removesuffix(SUFFIX), plugin=None)
    return provider


def is_pytorch(name: str | None) -> bool:
    return provider_named(name).pytorch


def pytorch_device(providers: Iterable[str], options: Options) -> str:
    """Return the device for PyTorch, such as "cuda:0" if a provider is NVIDIA's, or else "cpu".

    A `device` entry in the provider `options` overrides that choice.
    """
    on_gpu = any(provider_named(name).nvidia for name in providers)
    default = f"{_CUDA.name}:{options.get('device_id', 0)}" if on_gpu else CPU.name
    return options.get("device", default)


def pytorch_gpu(device: str) -> int | None:
    """Return the index of a PyTorch device such as "cuda:1", or None if it is no NVIDIA GPU."""
    kind, _, index = device.partition(":")
    return (int(index) if index.isdecimal() else 0) if kind == _CUDA.name else None


def is_cpu(name: str | None) -> bool:
    """Return whether the name is that of the runtime's own CPU provider."""
    return name is not None and short_name(name) == CPU.name
