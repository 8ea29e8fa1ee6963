"""Execution providers: their names, their habits, and whether they work here."""

import re
import shutil
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from onnxprof.errors import InputError, choices
from onnxprof.measure import nvidia
from onnxprof.measure.process import Interpreter, WorkerError, WorkerProcess

SUFFIX = "ExecutionProvider"
NVIDIA = {"cuda", "tensorrt"}
# These return from a node before the device has run it.
ASYNCHRONOUS = {"cuda", "tensorrt", "dml", "webgpu", "migraphx"}
# These compile the graph, and then the runtime cannot save it.
COMPILING = {"tensorrt", "openvino", "coreml", "migraphx", "qnn", "dml", "nnapi", "vitisai"}
# The name of each provider's own memory in an I/O binding.
DEVICE_MEMORY = {"cuda": "cuda", "tensorrt": "cuda", "dml": "dml", "webgpu": "webgpu"}
ALIASES = {"trt": "tensorrt", "directml": "dml"}
OLDEST_RUNTIME = (1, 20)
_INSTALL = {
    "cuda": "Replace onnxruntime with onnxruntime-gpu",
    "tensorrt": "Replace onnxruntime with onnxruntime-gpu",
    "openvino": "Run pip install onnxruntime-ep-openvino",
    "webgpu": "Run pip install onnxruntime-ep-webgpu",
    "dml": "On Windows, replace onnxruntime with onnxruntime-directml",
    "coreml": "It comes with onnxruntime on macOS",
}
_NO_DEVICE = {
    "openvino": "OpenVINO's plugin supports Intel processors only. Elsewhere, install "
    "onnxruntime-openvino in an environment of its own and pass it with --python",
    "webgpu": "WebGPU needs a GPU and a Vulkan, Metal or Direct3D driver",
}


def short_name(name: str) -> str:
    short = name.lower().removesuffix(SUFFIX.lower())
    return ALIASES.get(short, short)


def full_name(short: str) -> str:
    """The runtime's own spelling, for the providers that people usually ask for."""
    spelt = ("CPU", "CUDA", "OpenVINO", "WebGpu", "CoreML", "MIGraphX", "QNN", "VitisAI", "ROCM")
    return next((name for name in spelt if name.lower() == short), short.capitalize()) + SUFFIX


@dataclass(frozen=True)
class SessionSpec:
    """Everything that decides what a session runs, and how."""

    model: Path
    provider: str = "CPU" + SUFFIX
    threads: int = 1
    opt: str = "all"
    data_folder: Path | None = None
    provider_options: Mapping[str, str] = field(default_factory=dict)
    session_options: Mapping[str, str] = field(default_factory=dict)
    custom_ops: tuple[str, ...] = ()

    def message(self) -> dict[str, Any]:
        paths = {"model": str(self.model), "data_folder": str(self.data_folder or "")}
        return asdict(self) | paths


@dataclass(frozen=True)
class Runtime:
    """The onnxruntime that an interpreter imports."""

    interpreter: Interpreter
    python: str
    version: str
    providers: list[str]
    known_providers: list[str]
    packages: list[str]

    def full_name(self, provider: str) -> str:
        names = {short_name(name): name for name in self.providers + self.known_providers}
        names |= {name: full_name(name) for name in _INSTALL.keys() - names.keys()}
        if short_name(provider) not in names:
            raise InputError(f"--provider {provider} is unknown. {choices(provider, names)}")
        return names[short_name(provider)]

    def clash(self) -> str | None:
        builds = [name for name in self.packages if not re.search("-ep-|genai|extensions", name)]
        if len(builds) < 2:
            return None
        return (
            f"{' and '.join(builds)} are both installed and overwrite each other's files. "
            f"Run pip uninstall {' '.join(builds)}, then install only one"
        )


def find_runtime(interpreter: Interpreter) -> Runtime:
    if not shutil.which(interpreter.python):
        raise InputError(f"--python {interpreter.python} is not a program. Give a Python's path.")
    try:
        with WorkerProcess(interpreter) as worker:
            runtime = Runtime(interpreter, **worker.ask("describe", wait_s=120))
    except (WorkerError, OSError) as error:
        raise InputError(
            f"{interpreter.python} cannot run a worker ({error}). It needs Python 3.10 or later "
            "with numpy and onnxruntime installed."
        ) from error
    if tuple(map(int, runtime.version.split(".")[:2])) < OLDEST_RUNTIME:
        raise InputError(f"onnxruntime {runtime.version} is too old. Install 1.20 or later.")
    return runtime


def why_unusable(runtime: Runtime, spec: SessionSpec, inputs: Path) -> str | None:
    """Run a tiny model on the provider. None if it works, otherwise the cause and the fix."""
    short = short_name(spec.provider)
    if spec.provider not in runtime.providers:
        fix = runtime.clash() or _INSTALL.get(short, "Install a build that has it")
        return f"{short} is not in this onnxruntime {runtime.version}. {fix}."
    with WorkerProcess(runtime.interpreter) as worker:
        try:
            worker.ask("load", spec=spec.message())
            worker.ask("feed", inputs=str(inputs))
            worker.ask("run", calls=1)
        except WorkerError as error:
            return f"{short} does not work here: {diagnose(spec, str(error), worker.output())}."
    return None


def diagnose(spec: SessionSpec, error: str, output: list[str]) -> str:
    """The cause of a provider's failure, which the runtime often only prints."""
    short = short_name(spec.provider)
    printed = " ".join([*output, error])
    library = re.search(
        r"(lib[\w.+-]+): cannot open shared object|\"(\w+\.dll)\" which is", printed
    )
    missing = library and (library[1] or library[2])
    if short in NVIDIA and not nvidia.gpu_names():
        detail = f" ({missing} is missing)" if missing else ""
        return (
            f"no NVIDIA driver or GPU was found{detail}. Install the driver until nvidia-smi "
            "works; start a container with --gpus all"
        )
    if missing:
        return f"{missing} is missing. Install it, or add its folder to the library path"
    if "offers no device" in error:
        return f"{error}. {_NO_DEVICE.get(short, 'Check its driver')}"
    cause = next((line for line in output if re.search("error|fail", line, re.I)), error)
    check = ". Check each --provider-option" if spec.provider_options else ""
    return cause.rstrip(".") + check
