"""Finds the onnxruntime that an interpreter imports, and checks that a provider works in it."""

import os
import re
import shutil
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import distributions
from pathlib import Path

import oslex

from onnxprof.errors import InputError, choices
from onnxprof.extras import require_runtime
from onnxprof.results.measurement import Fault
from onnxprof.runtime.devices import cuda_install, nvidia
from onnxprof.runtime.devices.providers import (
    CUDA,
    INSTALL,
    NOT_A_DEVICE,
    PROVIDERS,
    PYTORCH,
    short_name,
)
from onnxprof.runtime.session_config import SessionConfig
from onnxprof.runtime.workers.process import Interpreter, WorkerError, WorkerProcess

OLDEST_RUNTIME = (1, 20)
QNN_PLUGIN_FROM = 2
_MISSING_LIBRARY = re.compile(r'(lib[\w.+-]+): cannot open shared object|"(\w+\.dll)" which is')


@dataclass(frozen=True)
class Runtime:
    interpreter: Interpreter
    python: str
    version: str
    # The providers that are part of this build, and those that any build could have.
    built_in: list[str]
    known_providers: list[str]
    # The versions of its packages whose names start with onnxruntime.
    packages: dict[str, str]
    # The major version of CUDA that it was built for, and the versions of NVIDIA's packages.
    cuda_major: int | None = None
    nvidia_packages: Sequence[str] = ()
    # Whether its workers can tell that another program took a core from them.
    notices_load: bool = True

    def known_name(self, provider: str) -> str:
        """Return the short name of a provider that the user typed, or raise `InputError`."""
        names = [*map(short_name, self.built_in + self.known_providers)]
        names = list(dict.fromkeys(names + [known.name for known in (*PROVIDERS, *PYTORCH)]))
        if short_name(provider) not in names:
            raise InputError(f"--provider {provider} is unknown. {choices(provider, names)}")
        return short_name(provider)

    def installed_providers(self) -> list[str]:
        """Return the short names of the built-in providers, and of the installed plugins."""
        names = [short_name(name) for name in self.built_in if name != NOT_A_DEVICE]
        names += [p.name for p in PROVIDERS if (p.plugin or "").replace("_", "-") in self.packages]
        return list(dict.fromkeys(names))

    def clash(self) -> str | None:
        """Return a warning if several onnxruntime builds are installed over each other."""
        if len(builds := _builds(self.packages)) < 2:
            return None
        return (
            f"{' and '.join(builds)} are both installed and overwrite each other's files. "
            f"Run pip uninstall {' '.join(builds)}, then install only one"
        )


def other_runtime(runtime: Runtime) -> str | None:
    """Return a warning if the active virtual environment's onnxruntime is not the one measured."""
    active = os.environ.get("VIRTUAL_ENV") or os.environ.get("CONDA_PREFIX")
    if not active or Path(active).resolve() == Path(sys.prefix).resolve():
        return None
    folders = [*Path(active).glob("lib/python*/site-packages"), Path(active, "Lib/site-packages")]
    packages = [package for package in distributions(path=list(map(str, folders))) if package.name]
    installed = {package.name.lower().replace("_", "-"): package.version for package in packages}
    theirs = [(name, installed[name]) for name in _builds(installed)]
    if not theirs or theirs == [(name, runtime.version) for name in _builds(runtime.packages)]:
        return None
    places = (Path(active, name) for name in ("bin/python", "Scripts/python.exe", "python.exe"))
    python = next(filter(Path.exists, places), Path(active, "bin/python"))
    return (
        f"This measures onnxprof's own onnxruntime {runtime.version}, but the active environment "
        f"has {' '.join(theirs[0])}. To measure that, add --python {oslex.quote(str(python))}"
    )


def _builds(packages: Mapping[str, str]) -> list[str]:
    """Return the names of the packages that are full onnxruntime builds, not plugins or add-ons."""
    return [
        name
        for name, version in packages.items()
        if name.startswith("onnxruntime") and not re.search("-ep-|genai|extensions", name)
        if not (name.endswith("-qnn") and int(version.partition(".")[0]) >= QNN_PLUGIN_FROM)
    ]


def find_runtime(interpreter: Interpreter) -> Runtime:
    if interpreter.python == sys.executable and "PYTHONPATH" not in interpreter.env:
        require_runtime("Running a model", "Give --python with a Python that has it.")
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


def why_unusable(
    runtime: Runtime, config: SessionConfig, inputs: Path, gpu: nvidia.Gpu | None, given: bool
) -> str | None:
    """Run a tiny model on the provider. Return why it fails and what to do, or None if it works."""
    provider = config.provider
    with WorkerProcess(runtime.interpreter) as worker:
        try:
            as_plugin = provider.plugin and worker.ask("has_module", name=provider.plugin)
            if provider.full_name not in runtime.built_in and not as_plugin:
                fix = runtime.clash() or _with_packages(provider.install, gpu, None)
                return f"{provider.name} is not in this onnxruntime {runtime.version}. {fix}."
            worker.ask("load", config=config.message())
            worker.ask("feed", inputs=[str(inputs)])
            worker.ask("run", calls=1)
        except WorkerError as error:
            cause = cuda_install.why_too_old(gpu, runtime.cuda_major) if provider.nvidia else None
            if not cause and error.fault is Fault.NO_KERNEL_IMAGE:
                cause = cuda_install.why_no_kernel_image(gpu)
            cause = cause or failure_cause(config, error, worker.output(), given)
            cause = _with_packages(cause, gpu, runtime.cuda_major)
            return f"{provider.name} does not work here: {cause}."
    return None


def _with_packages(advice: str, gpu: nvidia.Gpu | None, cuda: int | None) -> str:
    """Fill in a provider's advice for this CUDA version, or else for the newest one that works."""
    cuda = cuda if cuda in cuda_install.NEEDS else None
    cuda = cuda or cuda_install.newest_usable(gpu) or max(cuda_install.NEEDS)
    return advice.replace(INSTALL, cuda_install.install_line(cuda, gpu)).replace(CUDA, str(cuda))


def failure_cause(
    config: SessionConfig, error: WorkerError, output: list[str], given: bool = False
) -> str:
    """Find the cause of a provider's failure in its error and in what the runtime printed.

    `given` says whether the user gave any provider options.
    """
    printed = " ".join([*output, str(error)])
    library = _MISSING_LIBRARY.search(printed)
    missing = library and (library[1] or library[2])
    if config.provider.nvidia and not nvidia.gpu_names():
        detail = f" ({missing} is missing)" if missing else ""
        return (
            f"no NVIDIA driver or GPU was found{detail}. Install the driver until nvidia-smi "
            "works; start a container with --gpus all"
        )
    if missing:
        return f"{missing} is missing. {config.provider.no_library}"
    if error.fault is Fault.NO_DEVICE:
        return f"{error}. {config.provider.no_device}"
    cause = next((line for line in output if re.search("error|fail", line, re.I)), str(error))
    check = ". Check each --provider-option" if given else ""
    return cause.rstrip(".") + check
