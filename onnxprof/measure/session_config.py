"""A config holds everything that decides what a session runs, and writes it as Python.

Workers open their sessions by running that code, and `tune` hands users the same code.
"""

import pprint
import re
import textwrap
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from onnxprof.measure.devices.providers import CPU, Provider, is_cpu, provider_named, pytorch_device
from onnxprof.model.model import Model
from onnxprof.results.case import AXES, Case
from onnxprof.results.settings import Settings

# A path that starts with this is beside the code that names it.
BESIDE = "<here>"
_DATA_FOLDER = "session.model_external_initializers_file_folder_path"
DISABLED_OPTIMISERS = "optimization.disable_specified_optimizers"
_LIST_PARTITIONS = "session.record_ep_graph_assignment_info"
# The fields of SessionOptions that hold text, even if it looks like a number.
_TEXT_FIELDS = ("logid", "optimized_model_filepath", "profile_file_prefix")
_FLAG_PREFIXES = ("enable_", "use_")
_FLAGS = {"1": "True", "true": "True", "0": "False", "false": "False"}
_BY_NAME = "add_free_dimension_override_by_name"
_FREE_DIMENSION = re.compile(r"(add_free_dimension_override_by_(?:name|denotation))\((.*)\)")
_ENUMS = {
    "graph_optimization_level": "GraphOptimizationLevel",
    "execution_mode": "ExecutionMode",
    "execution_order": "ExecutionOrder",
}


@dataclass(frozen=True)
class GenerationSpec:
    """How a decoder generates. `workers/script/generation.py` reads the wiring."""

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

    @property
    def device_id(self) -> int:
        text = self.provider_options.get("device_id", "0")
        return int(text) if text.isdecimal() else 0

    @property
    def replays(self) -> bool:
        """Whether the provider replays recorded launches, which needs buffers that never move."""
        return self.provider_options.get(self.provider.replay_option, "").lower() in ("1", "true")

    def without_replay(self) -> "SessionConfig":
        options = {
            k: v for k, v in self.provider_options.items() if k != self.provider.replay_option
        }
        return replace(self, provider_options=options)

    def with_cache(self, scratch: Path, cache: str) -> "SessionConfig":
        """With `cache` in the place of any provider option that is a path within `scratch`."""
        kept = {k: v for k, v in self.provider_options.items() if not v.startswith(str(scratch))}
        moved = dict.fromkeys(self.provider_options.keys() - kept.keys(), cache)
        options = {k: (kept | moved)[k] for k in self.provider_options}
        return replace(self, provider_options=kept if self.provider.stale_cache else options)

    def with_sizes(self, sizes: Mapping[str, int]) -> "SessionConfig":
        """With these free dimensions fixed, unless the user has fixed them."""
        fixed = {f"{_BY_NAME}({name})": str(size) for name, size in sizes.items()}
        return replace(self, session_options={**fixed, **self.session_options})

    def as_data(self) -> dict[str, Any]:
        """What opens the same session in any language. Every value is text."""
        options = self.session_options
        sizes = {key: found for key in options if (found := _FREE_DIMENSION.fullmatch(key))}
        rest = {key: text for key, text in options.items() if key not in sizes}
        return {
            "model": str(self.model).replace(BESIDE, ""),
            "provider": self.provider.full_name,
            "plugin": self.provider.plugin or "",
            "provider_options": {
                k: v.replace(BESIDE, "") for k, v in self.provider_options.items()
            },
            "session_options": {key: text for key, text in rest.items() if "." not in key},
            "config_entries": {key: text for key, text in rest.items() if "." in key},
            "free_dimensions": {x[2]: options[k] for k, x in sizes.items() if x[1] == _BY_NAME},
            "custom_ops": list(self.custom_ops),
            "env": dict(self.env),
        }

    def code(self) -> str:
        """A program that leaves the session in the variable `session`."""
        lines = [
            "import onnxruntime as ort",
            *self._libraries(),
            "",
            *self._options(),
            *(
                f"# Run with {k!r} set to {text!r} in the environment."
                for k, text in self.env.items()
            ),
            self._opening(),
            *self._calling(),
            *(
                ["# To generate as measured, use generator() from best.py."]
                if self.generation
                else []
            ),
        ]
        return "\n".join(lines).replace(BESIDE, "")

    def module(self) -> str:
        """The same program as a function, in a file that finds what it needs from any folder."""
        lines = [
            '"""session() opens what onnxprof tune measured. apply() swaps it into a program."""',
            "",
            *(["import os"] if self.env else []),
            "from pathlib import Path",
            "",
            *(f"os.environ[{key!r}] = {value!r}" for key, value in self.env.items()),
            "HERE = Path(__file__).resolve().parent",
        ]
        parts = ["\n".join(lines), self._function("session"), *self._generator()]
        return "\n\n\n".join(parts) + "\n"

    def _function(self, function: str) -> str:
        lines = ["import onnxruntime as ort", *self._libraries(), ""]
        lines += [*self._options(), self._opening(), *self._calling()]
        text = "\n".join([*lines, *["session.replay = run"] * self.replays, "return session"])
        return f"def {function}():\n" + textwrap.indent(with_here(text, self), "    ")

    def changes_from(self, other: "SessionConfig") -> tuple[list[str], str]:
        """Code that makes the other's `options` into these, and the arguments that it replaces.

        A program that calls `session.run` cannot replay recorded launches, so that is left out.
        """
        changed = {
            k: v for k, v in self.session_options.items() if other.session_options.get(k) != v
        }
        lines = [_set_option(key, text) for key, text in changed.items()]
        arguments = ["'disabled_optimizers': None"] if DISABLED_OPTIMISERS in changed else []
        plain = self if other.replays else self.without_replay()
        if plain._providers() != other._providers():
            lines += [*plain._libraries(), *plain._providers()]
            arguments.append("'providers': providers, 'provider_options': None")
        return lines, ", ".join(arguments)

    def _generator(self) -> Iterator[str]:
        if not self.generation:
            return
        for role, model in self.generation.companions.items():
            yield replace(self, model=model.source.absolute(), data_folder=None)._function(role)
        sessions = "".join(f", {role!r}: {role}()" for role in self.generation.companions)
        yield (
            "def generator():\n"
            '    """Call its generate(prompt, count), with a dict of inputs as the prompt."""\n'
            f"    return Generator({{'decoder': session(){sessions}}}, WIRING)"
        )
        source = (Path(__file__).parent / "workers/script/generation.py").read_text(
            encoding="utf-8"
        )
        yield source.partition("\n")[2].strip()
        yield f"WIRING = {pprint.pformat(self._wiring(), width=140, sort_dicts=False)}"

    def _wiring(self) -> dict[str, Any]:
        assert self.generation
        device = self.provider.device_memory
        return {**self.generation.wiring, "device": [device, self.device_id] if device else []}

    def _generation_message(self) -> dict[str, Any] | None:
        if not self.generation:
            return None
        companions = {
            role: replace(
                self, model=each.path, data_folder=each.data_folder, generation=None
            ).message()
            for role, each in self.generation.companions.items()
        }
        return {
            "wiring": self._wiring(),
            "tokens": self.generation.tokens,
            "companions": companions,
        }

    def _opening(self) -> str:
        return f"session = ort.InferenceSession({str(self.model)!r}, options, providers)"

    def message(self) -> dict[str, Any]:
        """The same program in parts, so that a worker can time the load and add profiling."""
        elsewhere = not is_cpu(self.provider.name) and _LIST_PARTITIONS not in self.session_options
        return {
            "model": str(self.model),
            "provider": self.provider.full_name,
            "libraries": "\n".join(self._libraries()),
            "options": "\n".join(self._options()),
            "calling": "\n".join(self._calling()),
            "generation": self._generation_message(),
            "pytorch": self.pytorch,
            "device": self.provider.device_memory,
            "device_id": self.device_id,
            "entries": {_LIST_PARTITIONS: "1"} if elsewhere else {},
        }

    def _libraries(self) -> list[str]:
        if self.provider.plugin:
            name = self.provider.full_name
            return [
                f"import {self.provider.plugin} as plugin",
                # A process can register it only once, and may open several winners.
                f"if {name!r} not in [d.ep_name for d in ort.get_ep_devices()]:",
                f"    ort.register_execution_provider_library({name!r}, plugin.get_library_path())",
            ]
        # Runtimes before 1.21 have no such function, and find the libraries on the path.
        lines = [
            "if hasattr(ort, 'preload_dlls'):",
            "    ort.preload_dlls()",
        ] * self.provider.nvidia
        if module := self.provider.libraries:
            lines += ["import importlib.util", f"if importlib.util.find_spec({module!r}):"]
            lines.append(f"    import {module}")
        return lines

    def _calling(self) -> list[str]:
        """Defines `run`, where `session.run` will not do."""
        if not self.replays:
            return []
        place = f"{self.provider.device_memory!r}, {self.device_id}"
        return [
            "binding, on_device = session.io_binding(), {}",
            "for output in session.get_outputs():",
            f"    binding.bind_output(output.name, {place})",
            "def run(feed):  # Call this instead of session.run, always with the same shapes.",
            "    for name, array in feed.items():",
            "        if name not in on_device:",
            f"            on_device[name] = ort.OrtValue.ortvalue_from_numpy(array, {place})",
            "            binding.bind_ortvalue_input(name, on_device[name])",
            "        on_device[name].update_inplace(array)",
            "    session.run_with_iobinding(binding)",
            "    return binding.copy_outputs_to_cpu()",
        ]

    def _options(self) -> list[str]:
        options = dict(self.session_options)
        if self.data_folder:
            options.setdefault(_DATA_FOLDER, str(self.data_folder))
        return [
            "options = ort.SessionOptions()",
            *(_set_option(key, text) for key, text in options.items()),
            *(f"options.register_custom_ops_library({path!r})" for path in self.custom_ops),
            *self._providers(),
        ]

    def _providers(self) -> list[str]:
        provider, options = self.provider, dict(self.provider_options)
        if not provider.plugin:
            first = (provider.full_name, options) if options else provider.full_name
            on_device = (provider.fallback, {"device_id": str(self.device_id)})
            return [f"providers = {[first, on_device] if provider.fallback else [first]!r}"]
        tests = filter(
            None, [f"d.ep_name == {provider.full_name!r}", provider.plugin_device(options)]
        )
        return [
            f"devices = [d for d in ort.get_ep_devices() if {' and '.join(tests)}]",
            "assert devices, 'the plugin offers no device on this machine'",
            f"options.add_provider_for_devices(devices[:1], {options!r})",
            "providers = None",
        ]


def with_here(code: str, config: SessionConfig) -> str:
    """The config's code, with each path that is `BESIDE` it found from the variable `HERE`."""
    paths = {str(config.model), *config.provider_options.values()}
    for name in (each for each in paths if each.startswith(BESIDE)):
        code = code.replace(repr(name), f"str(HERE / {name.removeprefix(BESIDE)!r})")
    return code


def config_for(
    case: Case, model: Path, settings: Settings, built_in: Iterable[str], cache: str = "cache"
) -> SessionConfig:
    """`built_in` lists the providers that are part of the runtime that will open the session."""
    provider = provider_named(case.provider, built_in)
    given = dict(provider.precision_options.get(case.precision or "", {}))
    given |= provider.cache_options(cache) if provider.cache_options else {}
    given |= {} if is_cpu(provider.name) else settings.provider_option | dict(case.tweaks)
    if provider.pytorch:
        device = pytorch_device(settings.provider, settings.provider_option)
        given = {"device": device, "compile_cache": cache if provider.compiles else ""}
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
    )


def _set_option(key: str, text: str) -> str:
    """One line of code. The user's text only ever appears in it as a name or a literal."""
    if dimension := _FREE_DIMENSION.fullmatch(key):
        return (
            f"options.{dimension[1]}({dimension[2]!r}, {int(text) if text.isdecimal() else text!r})"
        )
    if "." in key:
        return f"options.add_session_config_entry({key!r}, {text!r})"
    value = repr(text)
    if key in _ENUMS and text.isidentifier():
        value = f"ort.{_ENUMS[key]}.{text}"
    elif key.startswith(_FLAG_PREFIXES):
        # No flag takes a string, so any other text is refused.
        value = _FLAGS.get(text.lower(), value)
    elif key not in _TEXT_FIELDS and re.fullmatch(r"\s*[-+]?\d+\s*", text):
        value = str(int(text))
    return (
        f"options.{key} = {value}" if key.isidentifier() else f"setattr(options, {key!r}, {value})"
    )
