"""The local machine as a place to measure: its runtime, and the providers that work on it."""

import contextlib
import hashlib
import itertools
import sys
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import psutil
from msgspec import structs

from onnxprof.errors import InputError
from onnxprof.graph.builder import layered_model
from onnxprof.graph.file import is_ort_format
from onnxprof.graph.model import Model
from onnxprof.results.case import SETTING_AXES, Case
from onnxprof.results.recording import Recording, RunRecording
from onnxprof.results.settings import KEYED, SIDE_PREFIXES, Settings
from onnxprof.runtime.context import Context
from onnxprof.runtime.devices import nvidia
from onnxprof.runtime.devices.gpu_load import OtherJobs
from onnxprof.runtime.devices.machine import describe_machine, host_name
from onnxprof.runtime.devices.providers import CPU, PROVIDERS, is_cpu, is_pytorch, provider_named
from onnxprof.runtime.devices.runtime import find_runtime, other_runtime, why_unusable
from onnxprof.runtime.session_config import LOAD_FORMAT, SessionConfig, config_for
from onnxprof.runtime.timers.blocking_launches import Blocking, check_blocking
from onnxprof.runtime.timers.overhead import save_model, write_overhead_model
from onnxprof.runtime.workers.process import Interpreter, WorkerError, WorkerProcess
from onnxprof.runtime.workers.untimed import UntimedWorker

UNNOTICED = (
    "This system does not report when other programs disturb a call, so close them while measuring."
)
# On such a system, the processor load is sampled once, for this long.
LOAD_SAMPLE_S = 0.3


def working_host(settings: Settings, context: Context, pytorch: bool = False) -> "Host":
    """Return this machine's `Host`. Raise `InputError` if no requested provider works on it."""
    host = Host(settings, context, pytorch)
    if not host.working:
        raise InputError(" ".join(filter(None, host.providers.values())))
    return host


class Host:
    """The local machine, with the onnxruntime and the providers that the settings select.

    `pytorch` says whether the command accepts `--provider torch`.
    """

    def __init__(self, settings: Settings, context: Context, pytorch: bool = False) -> None:
        for name in filter(is_pytorch, settings.provider):
            if not pytorch:
                raise InputError(
                    f"--provider {name} is for profiling, comparing or tuning a model on this "
                    "machine. Remove it."
                )
            if settings.python or settings.generate:
                raise InputError(f"--provider {name} takes neither --python nor --generate.")
        if len(settings.python) > 1:
            raise InputError("Give one --python. To compare two runtimes, use onnxprof compare.")
        for key in (key for option in KEYED for key in getattr(settings, option)):
            if key.lower().startswith(SIDE_PREFIXES):
                raise InputError(f"{key} is for one side of onnxprof compare. Remove its prefix.")
        self.settings, self.context = settings, context
        self.name, self.machine = host_name(), describe_machine()
        python = settings.python[0] if settings.python else sys.executable
        self.interpreter = Interpreter(python, settings.env, settings.timeout)
        self.runtime = find_runtime(self.interpreter)
        self._gpus: dict[int, OtherJobs | None] = {}
        self._blocking: dict[str, Blocking] = {}

    @cached_property
    def providers(self) -> dict[str, str | None]:
        """Map each selected provider's name to None if it works, or else to the reason why not."""
        asked = [self.runtime.known_name(name) for name in self.settings.provider]
        self._check_options()
        reasons: dict[str, str | None] = dict.fromkeys(asked or self._default_providers())
        for name in asked:
            if not is_cpu(name) and not is_pytorch(name):
                reasons[name] = self.why_unusable(name)
        if self.settings.provider_option and all(map(is_cpu, reasons)):
            raise InputError("The CPU takes no --provider-option. Name another --provider.")
        return reasons

    def _default_providers(self) -> list[str]:
        names = [CPU.name]
        for provider in PROVIDERS:
            if provider.by_default and provider.nvidia and nvidia.gpu_names():
                if self.why_unusable(provider.name):
                    problem = f"There is a GPU, but {provider.spelling} does not work."
                    self.context.notice(f"{problem} Run onnxprof doctor.")
                else:
                    names.append(provider.name)
        return names

    @property
    def working(self) -> list[str]:
        return [name for name, reason in self.providers.items() if not reason]

    @cached_property
    def all_working(self) -> list[str]:
        """The names of all built-in and plugin providers that work here, requested or not."""
        return [
            name
            for name in self.runtime.installed_providers()
            if self.machine.gpus or not provider_named(name).nvidia
            if name in self.working or not (self.why_unusable(name) or self.simulates(name))
        ]

    def simulates(self, provider: str) -> bool:
        """Return whether the provider emulates missing hardware, such as an NPU, on the CPU."""
        config = self.config(Path(), Case("", provider))
        if not (config.provider.may_simulate and config.provider.plugin):
            return False
        with WorkerProcess(self.interpreter) as worker:
            return set(worker.ask("plugin_devices", config=config.message())) == {"CPU"}

    def _check_options(self) -> None:
        if self.settings.session_option or self.settings.custom_ops:
            with self.untimed_worker() as worker:
                try:
                    worker.load(self.config(write_overhead_model(self.context.scratch).model))
                except WorkerError as error:
                    raise InputError(
                        f"The runtime refuses a --session-option or --custom-ops value: {error}. "
                        "An option is a dotted config key, or a field of SessionOptions."
                    ) from error

    def why_unusable(self, provider: str) -> str | None:
        """Run a tiny model on the provider. Return why it fails and what to do, or else None."""
        self.context.progress(f"Checking that {provider} works", None)
        # cuDNN and cuBLAS are only loaded when a Conv and a MatMul need them, and the Sigmoid is
        # one of the runtime's own kernels. A simulated device takes a minute for larger layers.
        files = save_model(self.context.scratch / "check", *layered_model({"": 1}, 1, 4, "Sigmoid"))
        try:
            config = self.config(files.model, Case("", provider, threads=1))
        except (ValueError, AttributeError) as error:
            return f"{provider} does not work here: {error}. Check each --provider-option."
        given = bool(self.settings.provider_option)
        return why_unusable(self.runtime, config, files.inputs, self.gpu_of(config), given)

    def jobs_on_gpu(self, config: SessionConfig) -> OtherJobs | None:
        """Return the watcher of the NVIDIA GPU that the session runs on, if one is known."""
        if (index := config.cuda_device) is None or not self.machine.gpus:
            return None
        if index not in self._gpus:
            uuid = None
            with contextlib.suppress(WorkerError), WorkerProcess(self.interpreter) as worker:
                uuid = worker.ask("gpu_uuid", device_id=index)
            gpu = nvidia.find_gpu(uuid)
            self._gpus[index] = OtherJobs(gpu) if gpu else None
        return self._gpus[index]

    def gpu_of(self, config: SessionConfig) -> nvidia.Gpu | None:
        return jobs.gpu if (jobs := self.jobs_on_gpu(config)) else None

    def blocking(self, provider: str) -> Blocking:
        """Test, only once, whether the provider can wait for its device after each node."""
        if provider not in self._blocking:
            config = self.config(Path(), Case("", provider, opt="none")).without_binding()
            able = config.provider.blocking_env or not config.provider.asynchronous
            checked = able and check_blocking(self.interpreter, config, self.context.scratch)
            self._blocking[provider] = checked or Blocking(False)
        return self._blocking[provider]

    def sweep(self, case: Case) -> list[Case]:
        """Return a copy of `case` for each requested combination of provider, threads and so on.

        Only the provider and the settings that are None in `case` are varied.
        """
        defaults = {"threads": (self.machine.cores,)}
        values = {
            axis.name: getattr(self.settings, axis.name) or defaults.get(axis.name, [axis.default])
            for axis in SETTING_AXES
            if getattr(case, axis.name) is None
        } | {"provider": self.providers}
        return [
            structs.replace(case, host=self.name, **dict(zip(values, chosen, strict=True)))
            for chosen in itertools.product(*values.values())
        ]

    def config(self, model: Model | Path, case: Case | None = None) -> SessionConfig:
        """Build the session config for a model and a case. The default is the CPU on all cores."""
        case = case or Case("")
        case = structs.replace(case, threads=case.threads or self.machine.cores)
        path = model if isinstance(model, Path) else model.path
        # What is compiled for one case does not fit another's shapes or precision.
        key = hashlib.sha256(repr((path, structs.replace(case, side=""))).encode()).hexdigest()
        cache = str(self.context.scratch / f"cache-{key[:16]}")
        config = config_for(case, path, self.settings, self.runtime.built_in, cache)
        if path.suffix.lower() != ".ort" and is_ort_format(path):
            # The runtime goes by the file's name, and a model recorded from bytes has none.
            config = replace(config, session_options={LOAD_FORMAT: "ORT", **config.session_options})
        # In the user's own cache, a rewritten model would get what was compiled for other weights.
        is_copy = path.is_relative_to(self.context.scratch)
        config = config.with_cache(cache) if is_copy else config
        if (shared := config.provider.shared_cache_option) in config.provider_options:
            folder = self.settings.provider_option.get(shared, str(self.context.scratch))
            config = replace(config, provider_options={**config.provider_options, shared: folder})
        return replace(
            config,
            custom_ops=tuple(str(Path(library).absolute()) for library in self.settings.custom_ops),
            data_folder=None if isinstance(model, Path) else model.data_folder,
        )

    def untimed_worker(self) -> UntimedWorker:
        return UntimedWorker(self.interpreter, self.context.scratch)

    def describe_in(self, recording: Recording) -> None:
        """Add this machine's description, and any caveats about it, to the recording."""
        recording.machines[self.name] = structs.replace(
            self.machine,
            versions=self.machine.versions | {"python": self.runtime.python},
            built_in=self.runtime.built_in,
            simulated=[name for name in self.working if self.simulates(name)],
        )
        chose_python = self.settings.python or isinstance(recording, RunRecording)
        if not chose_python and (warning := other_runtime(self.runtime)):
            recording.note(warning)
        if not self.runtime.notices_load and not any(UNNOTICED in note for note in recording.notes):
            percent = psutil.cpu_percent(LOAD_SAMPLE_S)
            recording.note(f"{UNNOTICED} As it began, the machine was {percent:.0f}% busy.")
        if clash := self.runtime.clash():
            recording.note(f"{clash}.")
