"""The onnxruntime that an interpreter imports, and whether a provider really works in it."""

import re
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from onnxprof.errors import InputError, choices
from onnxprof.measure import nvidia
from onnxprof.measure.process import Interpreter, WorkerError, WorkerProcess
from onnxprof.measure.providers import PROVIDERS, short_name
from onnxprof.measure.recipe import Recipe
from onnxprof.results.recording import Fault

OLDEST_RUNTIME = (1, 20)


@dataclass(frozen=True)
class Runtime:
    interpreter: Interpreter
    python: str
    version: str
    # The providers that are part of this build, and those that any build could have.
    built_in: list[str]
    known_providers: list[str]
    packages: list[str]
    # The major version of CUDA that it was built for, and the versions of NVIDIA's packages.
    cuda_major: int | None = None
    nvidia_packages: Sequence[str] = ()

    def known_name(self, provider: str) -> str:
        """The short name of a provider that the user typed."""
        names = [*map(short_name, self.built_in + self.known_providers)]
        names = list(dict.fromkeys(names + [each.name for each in PROVIDERS]))
        if short_name(provider) not in names:
            raise InputError(f"--provider {provider} is unknown. {choices(provider, names)}")
        return short_name(provider)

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


def why_unusable(
    runtime: Runtime, recipe: Recipe, inputs: Path, gpu: nvidia.Gpu | None, given: bool
) -> str | None:
    """Run a tiny model on the provider. None if it works, otherwise the cause and the fix."""
    provider = recipe.provider
    with WorkerProcess(runtime.interpreter) as worker:
        try:
            as_plugin = provider.plugin and worker.ask("has_module", name=provider.plugin)
            if provider.full_name not in runtime.built_in and not as_plugin:
                fix = runtime.clash() or provider.install
                return f"{provider.name} is not in this onnxruntime {runtime.version}. {fix}."
            worker.ask("load", recipe=recipe.message())
            worker.ask("feed", inputs=[str(inputs)])
            worker.ask("run", calls=1)
        except WorkerError as error:
            old = nvidia.why_too_old(gpu, runtime.cuda_major) if provider.nvidia else None
            cause = old or diagnose(recipe, error, worker.output(), given)
            return f"{provider.name} does not work here: {cause}."
    return None


def diagnose(recipe: Recipe, error: WorkerError, output: list[str], given: bool = False) -> str:
    """The cause of a provider's failure, which the runtime often only prints.

    `given` says whether the user gave any provider options.
    """
    printed = " ".join([*output, str(error)])
    library = re.search(
        r"(lib[\w.+-]+): cannot open shared object|\"(\w+\.dll)\" which is", printed
    )
    missing = library and (library[1] or library[2])
    if recipe.provider.nvidia and not nvidia.gpu_names():
        detail = f" ({missing} is missing)" if missing else ""
        return (
            f"no NVIDIA driver or GPU was found{detail}. Install the driver until nvidia-smi "
            "works; start a container with --gpus all"
        )
    if missing:
        return f"{missing} is missing. {recipe.provider.no_library}"
    if error.fault is Fault.NO_DEVICE:
        return f"{error}. {recipe.provider.no_device}"
    cause = next((line for line in output if re.search("error|fail", line, re.I)), str(error))
    check = ". Check each --provider-option" if given else ""
    return cause.rstrip(".") + check
