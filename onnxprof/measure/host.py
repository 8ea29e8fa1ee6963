"""This machine as a place to measure: its runtime, and the providers that really work on it."""

import contextlib
import hashlib
import itertools
import sys
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from msgspec import structs

from onnxprof.errors import InputError
from onnxprof.measure import nvidia
from onnxprof.measure.blocking import Blocking, check_blocking
from onnxprof.measure.context import Context
from onnxprof.measure.machine import describe_machine, host_name
from onnxprof.measure.probe import write_probe, written
from onnxprof.measure.process import Interpreter, WorkerError, WorkerProcess
from onnxprof.measure.providers import CPU, PROVIDERS, is_cpu
from onnxprof.measure.recipe import Recipe, recipe_for
from onnxprof.measure.runtime import find_runtime, why_unusable
from onnxprof.measure.untimed import UntimedWorker
from onnxprof.model.building import layered_model
from onnxprof.model.model import Model
from onnxprof.results.case import SETTING_AXES, Case
from onnxprof.results.recording import Recording
from onnxprof.results.settings import KEYED, SIDE_PREFIXES, Settings


def working_host(settings: Settings, context: Context) -> "Host":
    """Refuses options and providers that cannot work, before anything is exported for them."""
    host = Host(settings, context)
    if not host.working:
        raise InputError(" ".join(filter(None, host.providers.values())))
    return host


class Host:
    def __init__(self, settings: Settings, context: Context) -> None:
        if len(settings.python) > 1:
            raise InputError("Give one --python. To compare two runtimes, use onnxprof compare.")
        for key in (key for option in KEYED for key in getattr(settings, option)):
            if key.lower().startswith(SIDE_PREFIXES):
                raise InputError(f"{key} is for one side of onnxprof compare. Drop its prefix.")
        self.settings, self.context = settings, context
        self.name, self.machine = host_name(), describe_machine()
        python = settings.python[0] if settings.python else sys.executable
        self.interpreter = Interpreter(python, settings.env, settings.timeout)
        self.runtime = find_runtime(self.interpreter)
        self._gpus: dict[int, nvidia.Gpu | None] = {}
        self._blocking: dict[str, Blocking] = {}

    @cached_property
    def providers(self) -> dict[str, str | None]:
        """Each provider to measure, with the reason if it cannot be."""
        asked = [self.runtime.known_name(name) for name in self.settings.provider]
        self._check_options()
        reasons = {name: None if is_cpu(name) else self.why_unusable(name) for name in asked}
        reasons = reasons or dict.fromkeys(self._default_providers())
        if self.settings.provider_option and all(map(is_cpu, reasons)):
            raise InputError("The CPU takes no --provider-option. Name another --provider.")
        return reasons

    def _default_providers(self) -> list[str]:
        names = [CPU.name]
        for each in PROVIDERS:
            if each.by_default and each.nvidia and nvidia.gpu_names():
                if self.why_unusable(each.name):
                    self.context.notice(
                        f"There is a GPU, but {each.spelling} does not work. Run onnxprof doctor."
                    )
                else:
                    names.append(each.name)
        return names

    @property
    def working(self) -> list[str]:
        return [name for name, reason in self.providers.items() if not reason]

    def _check_options(self) -> None:
        if self.settings.session_option or self.settings.custom_ops:
            with self.untimed_worker() as worker:
                try:
                    worker.load(self.recipe(write_probe(self.context.scratch).model))
                except WorkerError as error:
                    raise InputError(
                        f"The runtime refuses a --session-option or --custom-ops value: {error}. "
                        "An option is a dotted config key, or a field of SessionOptions."
                    ) from error

    def why_unusable(self, provider: str) -> str | None:
        self.context.progress(f"Trying {provider}", None)
        # cuDNN and cuBLAS are only loaded when a convolution and a matrix product need them.
        files = written(self.context.scratch / "check", *layered_model({"": 1}, 1))
        try:
            recipe = self.recipe(files.model, Case("", provider, threads=1))
        except (ValueError, AttributeError) as error:
            return f"{provider} does not work here: {error}. Check each --provider-option."
        given = bool(self.settings.provider_option)
        return why_unusable(self.runtime, recipe, files.inputs, self.gpu_of(recipe), given)

    def gpu_of(self, recipe: Recipe) -> nvidia.Gpu | None:
        """The NVIDIA GPU that the recipe's session runs on, if it does and the driver tells."""
        if not recipe.provider.nvidia or not self.machine.gpus:
            return None
        if recipe.device_id not in self._gpus:
            uuid = None
            with contextlib.suppress(WorkerError), WorkerProcess(self.interpreter) as worker:
                uuid = worker.ask("gpu_uuid", device_id=recipe.device_id)
            self._gpus[recipe.device_id] = nvidia.find_gpu(uuid)
        return self._gpus[recipe.device_id]

    def blocking(self, provider: str) -> Blocking:
        """Whether the provider's node times are costs. It is found out on first use."""
        if provider not in self._blocking:
            recipe = self.recipe(Path(), Case("", provider, opt="none")).without_replay()
            able = recipe.provider.blocking_env or not recipe.provider.asynchronous
            found = able and check_blocking(self.interpreter, recipe, self.context.scratch)
            self._blocking[provider] = found or Blocking(False)
        return self._blocking[provider]

    def sweep(self, case: Case, **defaults: tuple[Any, ...]) -> list[Case]:
        """The case under each combination of the swept settings that it leaves open.

        `defaults` gives the values for an axis that the user did not sweep.
        """
        defaults = {"threads": (self.machine.cores,)} | defaults
        values = {
            axis.name: getattr(self.settings, axis.name) or defaults.get(axis.name, [axis.default])
            for axis in SETTING_AXES
            if getattr(case, axis.name) is None
        } | {"provider": self.providers}
        return [
            structs.replace(case, host=self.name, **dict(zip(values, chosen, strict=True)))
            for chosen in itertools.product(*values.values())
        ]

    def recipe(self, model: Model | Path, case: Case | None = None) -> Recipe:
        """Without a case, or where the case does not say, it is the CPU with all its cores."""
        case = case or Case("")
        case = structs.replace(case, threads=case.threads or self.machine.cores)
        path = model if isinstance(model, Path) else model.path
        # What is compiled for one case does not fit another's shapes or precision.
        key = hashlib.sha256(repr((path, structs.replace(case, side=""))).encode()).hexdigest()
        cache = str(self.context.scratch / f"cache-{key[:16]}")
        return replace(
            recipe_for(case, path, self.settings, self.runtime.built_in, cache),
            custom_ops=tuple(str(Path(each).absolute()) for each in self.settings.custom_ops),
            data_folder=None if isinstance(model, Path) else model.data_folder,
        )

    def untimed_worker(self) -> UntimedWorker:
        return UntimedWorker(self.interpreter, self.context.scratch)

    def describe_in(self, recording: Recording) -> None:
        recording.machines[self.name] = structs.replace(
            self.machine,
            versions=self.machine.versions | {"python": self.runtime.python},
            built_in=self.runtime.built_in,
        )
        if clash := self.runtime.clash():
            recording.note(f"{clash}.")
