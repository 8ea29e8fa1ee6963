"""Everything that decides what a session runs: its model, its provider and their options."""

from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from onnxprof.graph.model import Model
from onnxprof.redaction import is_secret
from onnxprof.results.case import AXES, Case
from onnxprof.results.settings import Settings
from onnxprof.runtime import literals, session_code
from onnxprof.runtime.devices import providers
from onnxprof.runtime.devices.providers import CPU, THREADS, Provider

DISABLED_OPTIMIZERS = "optimization.disable_specified_optimizers"
LOAD_FORMAT = "session.load_model_format"
# Among a case's tweaks, this is no option of the provider, but a way of calling the session.
PINNED = ("io_binding", "pinned")
_BY_NAME = "add_free_dimension_override_by_name"


@dataclass(frozen=True)
class GenerationSpec:
    """The settings for generating tokens with a decoder. See `workers/script/generation.py`."""

    wiring: Mapping[str, Any]
    tokens: int
    # The encoder, and the decoder for the first token, where the model has them.
    companions: Mapping[str, Model] = field(default_factory=dict, compare=False)

    def sharing(self, shared: bool) -> "GenerationSpec":
        return replace(self, wiring={**self.wiring, "shared": shared})


@dataclass(frozen=True)
class SessionConfig:
    model: Path
    provider: Provider = CPU
    provider_options: Mapping[str, str] = field(default_factory=dict)
    # Config entries, which have dotted names, and fields of SessionOptions.
    session_options: Mapping[str, str] = field(default_factory=dict)
    custom_ops: tuple[str, ...] = ()
    env: Mapping[str, str] = field(default_factory=dict)
    # Where the external data is, if the model is a copy that was saved away from it.
    data_folder: Path | None = None
    generation: GenerationSpec | None = None
    # For PyTorch, what `workers/script/pytorch.py` loads in the place of a session.
    pytorch: Mapping[str, Any] | None = None
    # Whether it is called through an I/O binding, with its inputs and outputs in pinned memory.
    pinned: bool = False

    # These methods write the config as Python code.
    code, module = session_code.snippet, session_code.best_py_heading
    libraries, plugin_devices = session_code.library_lines, session_code.plugin_device_lines
    message, calling = session_code.worker_message, session_code.calling_code

    @property
    def device_id(self) -> int:
        text = self.provider_options.get("device_id", "0")
        return int(text) if text.isdecimal() else 0

    @property
    def cuda_device(self) -> int | None:
        """The CUDA index of the GPU that it runs on, or None if it does not run on NVIDIA's."""
        if self.provider.pytorch:
            return providers.pytorch_gpu(self.provider_options.get("device", ""))
        return self.device_id if self.provider.nvidia else None

    @property
    def replays(self) -> bool:
        """Whether graph capture and replay, such as CUDA Graphs, is on in the provider options."""
        return self.provider_options.get(self.provider.replay_option, "").lower() in ("1", "true")

    @property
    def has_shape_profile(self) -> bool:
        return any(key in self.provider_options for key in self.provider.shape_options)

    @property
    def limits_shapes(self) -> bool:
        """Whether its session refuses input shapes that the model itself takes."""
        return self.replays or self.has_shape_profile

    def without_binding(self) -> "SessionConfig":
        """Return a copy that is called with `session.run`."""
        options = _without(self.provider_options, [self.provider.replay_option])
        return replace(self, provider_options=options, pinned=False)

    def with_defaults(self, options: Mapping[str, str]) -> "SessionConfig":
        """Add provider options, except those that are set already."""
        return replace(self, provider_options={**options, **self.provider_options})

    def with_cache(self, folder: str) -> "SessionConfig":
        """Move the provider's compile cache, if it has one, to the folder."""
        paths = self.provider.cache_paths(folder)
        options = {key: paths.get(key, text) for key, text in self.provider_options.items()}
        return replace(self, provider_options=options)

    def without_cache(self) -> "SessionConfig":
        """Return a copy with the provider's compile cache off.

        It is for generated code, which cannot check whether the cached weights are out of date.
        """
        keys = self.provider.cache_options("") if self.provider.cache_options else {}
        return replace(self, provider_options=_without(self.provider_options, keys))

    def without_threads(self) -> "SessionConfig":
        """Return a copy with no thread count, so the runtime and the provider choose their own."""
        return replace(
            self,
            session_options=_without(self.session_options, [THREADS]),
            provider_options=self.provider.without_threads(self.provider_options),
        )

    def with_sizes(self, sizes: Mapping[str, int]) -> "SessionConfig":
        """Fix the sizes of these free dimensions, unless the user has fixed them already."""
        fixed = {f"{_BY_NAME}({name})": str(size) for name, size in sizes.items()}
        return replace(self, session_options={**fixed, **self.session_options})

    def as_data(self, tuned_cpus: int = 0) -> dict[str, Any]:
        """Return the session's settings as a dict of strings, for use outside Python.

        With `tuned_cpus`, the thread count is listed as applying only to that many logical CPUs.
        """
        config = self.without_cache().without_binding()
        config = config.without_threads() if tuned_cpus else config
        options = _redacted(config.session_options)
        matches = list(filter(None, map(session_code.FREE_DIMENSION.fullmatch, options)))
        rest = _without(options, [match[0] for match in matches])
        sizes = {match[2]: options[match[0]] for match in matches if match[1] == _BY_NAME}
        replay = self.provider.replay_option
        threads = self.session_options.get(THREADS) if tuned_cpus else None
        return {
            "model": literals.as_text(str(self.model)),
            "provider": self.provider.full_name,
            "plugin": self.provider.plugin or "",
            "provider_options": _redacted(config.provider_options),
            "io_binding_options": {replay: self.provider_options[replay]} if self.replays else {},
            "session_options": {key: text for key, text in rest.items() if "." not in key},
            "threads_by_cpus": {str(tuned_cpus): threads} if threads else {},
            "config_entries": {key: text for key, text in rest.items() if "." in key},
            "free_dimensions": sizes,
            "custom_ops": list(map(literals.as_text, self.custom_ops)),
            "env": {
                name: f"${{{name}}}" if is_secret(name, text) else literals.as_text(text)
                for name, text in self.env.items()
            },
        }


def _without(options: Mapping[str, str], keys: Container[str]) -> dict[str, str]:
    return {key: text for key, text in options.items() if key not in keys}


def _redacted(options: Mapping[str, str]) -> dict[str, str]:
    return {key: literals.as_text(text, key) for key, text in options.items()}


def fixes_threads(settings: Settings) -> bool:
    """Return whether the user asked for exactly one thread count, to be used on every machine."""
    return len(settings.threads) == 1 or THREADS in settings.session_option


def config_for(
    case: Case, model: Path, settings: Settings, built_in: Iterable[str], cache: str = "cache"
) -> SessionConfig:
    """Build a case's session config. `built_in` lists the providers that need no plugin."""
    provider = providers.provider_named(case.provider, built_in)
    given = dict(provider.precision_options.get(case.precision or "", {}))
    given |= provider.cache_options(cache) if provider.cache_options else {}
    tweaks = dict(tweak for tweak in case.tweaks if tweak != PINNED)
    given |= {} if providers.is_cpu(provider.name) else settings.provider_option | tweaks
    if provider.pytorch:
        device = providers.pytorch_device(settings.provider, settings.provider_option)
        given = {"device": device, "compile_cache": cache if provider.compiles else ""}
    elif any(map(providers.is_pytorch, settings.provider)):
        # That option is PyTorch's, and a provider of the runtime would refuse it.
        given.pop("device", None)
    # A provider can refuse two options that choose the same thing, as QNN does for its backend.
    stems = {key.partition("_")[0] for key in given}
    given |= {k: v for k, v in provider.default_options.items() if k.partition("_")[0] not in stems}
    swept: dict[str, str] = {}
    for axis in AXES:
        if (value := getattr(case, axis.name)) is not None:
            swept |= axis.session_options(value)
    return SessionConfig(
        model=model,
        provider=provider,
        provider_options=provider.with_threads(given, case.threads or 1),
        session_options=swept | settings.session_option | dict(case.options),
        custom_ops=settings.custom_ops,
        env=settings.env,
        pinned=PINNED in case.tweaks,
    )
