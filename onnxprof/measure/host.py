"""This machine as a place to measure: its runtime, and the providers that really work on it."""

import sys
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from msgspec import structs

from onnxprof.errors import InputError
from onnxprof.measure import nvidia
from onnxprof.measure.machine import describe_machine, host_name
from onnxprof.measure.probe import write_probe
from onnxprof.measure.process import Interpreter, WorkerError
from onnxprof.measure.providers import SessionSpec, find_runtime, short_name, why_unusable
from onnxprof.measure.turns import Bench
from onnxprof.measure.untimed import Trial
from onnxprof.model.model import Model
from onnxprof.results.recording import Recording
from onnxprof.results.settings import Settings

# Only `compare` has two sides, and a key that starts with one of these is for that side alone.
SIDES = ("a:", "b:")


def working_host(settings: Settings, bench: Bench) -> "Host":
    """Refuses options and providers that cannot work, before anything is exported for them."""
    host = Host(settings, bench)
    if not host.working:
        raise InputError(" ".join(filter(None, host.providers.values())))
    return host


class Host:
    def __init__(self, settings: Settings, bench: Bench) -> None:
        if len(settings.python) > 1:
            raise InputError("Give one --python. To compare two runtimes, use onnxprof compare.")
        for key in (*settings.provider_option, *settings.session_option, *settings.env):
            if key.lower().startswith(SIDES):
                raise InputError(f"{key} is for one side of onnxprof compare. Drop its prefix.")
        self.settings, self.bench = settings, bench
        self.name, self.machine = host_name(), describe_machine()
        python = settings.python[0] if settings.python else sys.executable
        self.interpreter = Interpreter(python, settings.env, settings.timeout)
        self.runtime = find_runtime(self.interpreter)
        self.threads = settings.threads or (self.machine.cores,)
        self.opts = settings.opt or ("all",)

    @cached_property
    def providers(self) -> dict[str, str | None]:
        """Each provider to measure, with the reason if it cannot be."""
        asked = [short_name(self.runtime.full_name(name)) for name in self.settings.provider]
        self._check_options()
        if not asked:
            cuda = nvidia.gpu_names() and not self.why_unusable("cuda")
            if nvidia.gpu_names() and not cuda:
                self.bench.notice("There is a GPU, but CUDA does not work. Run onnxprof doctor.")
            asked = ["cpu", "cuda"] if cuda else ["cpu"]
            reasons: dict[str, str | None] = dict.fromkeys(asked)
        else:
            reasons = {name: None if name == "cpu" else self.why_unusable(name) for name in asked}
        if self.settings.provider_option and asked == ["cpu"]:
            raise InputError("The CPU takes no --provider-option. Name another --provider.")
        return reasons

    @property
    def working(self) -> list[str]:
        return [name for name, reason in self.providers.items() if not reason]

    def _check_options(self) -> None:
        if self.settings.session_option or self.settings.custom_ops:
            with self.trial() as trial:
                try:
                    trial.load(self.spec(write_probe(self.bench.scratch).model))
                except WorkerError as error:
                    raise InputError(
                        f"The runtime refuses a --session-option or --custom-ops value: {error}. "
                        "An option is a dotted config key, or a field of SessionOptions."
                    ) from error

    def why_unusable(self, provider: str) -> str | None:
        self.bench.progress(f"Trying {provider}", None)
        files = write_probe(self.bench.scratch)
        return why_unusable(self.runtime, self.spec(files.model, provider, 1), files.inputs)

    def spec(
        self, model: Model | Path, provider: str = "cpu", threads: int = 0, opt: str = "all"
    ) -> SessionSpec:
        spec = SessionSpec(
            model=model if isinstance(model, Path) else model.path,
            provider=self.runtime.full_name(provider),
            threads=threads or self.machine.cores,
            opt=opt,
            provider_options={} if provider == "cpu" else self.settings.provider_option,
            session_options=self.settings.session_option,
            custom_ops=tuple(str(Path(path).absolute()) for path in self.settings.custom_ops),
        )
        return spec if isinstance(model, Path) else replace(spec, data_folder=model.data_folder)

    def trial(self) -> Trial:
        return Trial(self.interpreter, self.bench.scratch)

    def enter(self, recording: Recording) -> None:
        """Describe this machine in the recording."""
        versions = self.machine.versions | {"python": self.runtime.python}
        recording.machines[self.name] = structs.replace(self.machine, versions=versions)
        if clash := self.runtime.clash():
            recording.note(f"{clash}.")
