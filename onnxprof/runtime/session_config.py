"""A config holds everything that decides what a session runs, and writes it as Python.

Workers open their sessions by running that code. `tune` hands users the same code, but without
secrets or the home folder, and with its thread count tied to the size of the machine.
"""

import pprint
import re
import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from onnxprof.graph.model import Model
from onnxprof.redaction import is_secret
from onnxprof.results.case import AXES, Case
from onnxprof.results.settings import Settings
from onnxprof.runtime import literals
from onnxprof.runtime.devices.providers import (
    CPU,
    THREADS,
    Provider,
    is_cpu,
    provider_named,
    pytorch_device,
)
from onnxprof.runtime.literals import Writer

_DATA_FOLDER = "session.model_external_initializers_file_folder_path"
DISABLED_OPTIMIZERS = "optimization.disable_specified_optimizers"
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

_COUNT_CPUS = "len(os.sched_getaffinity(0)) if hasattr(os, 'sched_getaffinity') else os.cpu_count()"
# The runtime's own update_inplace checks no shape, and from 1.26 to 1.29 it ignores strides.
_REPLAY = """\
import numpy as np
binding, on_device, recorded = session.io_binding(), {{}}, {{}}
for output in session.get_outputs():
    binding.bind_output(output.name, {place})
def run(feed):  # Every call must have the inputs, shapes and types of the first.
    arrays = {{name: np.asarray(array, order='C') for name, array in feed.items()}}
    given = {{name: (array.shape, array.dtype) for name, array in arrays.items()}}
    if not recorded:
        binding.clear_binding_inputs()
    elif given != recorded:
        raise ValueError(f'The CUDA graph was recorded for the inputs {{recorded}}, not {{given}}.')
    for name, array in arrays.items():
        if recorded:
            on_device[name].update_inplace(array)
        else:
            on_device[name] = ort.OrtValue.ortvalue_from_numpy(array, {place})
            binding.bind_ortvalue_input(name, on_device[name])
    session.run_with_iobinding(binding)
    recorded.update(given)
    return binding.copy_outputs_to_cpu()"""
# The session's own method would return nothing from its second call on.
_RUN_THROUGH_REPLAY = """\
def run_by_name(output_names, input_feed, run_options=None):
    outputs = dict(zip([output.name for output in session.get_outputs()], run(input_feed)))
    return [outputs[name] for name in output_names or outputs]
session.run, session.replay = run_by_name, run"""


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

    def with_cache(self, folder: str) -> "SessionConfig":
        """Move the provider's compile cache, if it has one, to the folder."""
        paths = self.provider.cache_paths(folder)
        options = {key: paths.get(key, text) for key, text in self.provider_options.items()}
        return replace(self, provider_options=options)

    def without_cache(self) -> "SessionConfig":
        """Turn the compile cache off, as code must that cannot tell if the weights have changed."""
        keys = self.provider.cache_options("") if self.provider.cache_options else {}
        options = {key: text for key, text in self.provider_options.items() if key not in keys}
        return replace(self, provider_options=options)

    def without_threads(self) -> "SessionConfig":
        """Leave the thread count to the runtime, and to a provider that has its own pool."""
        return replace(
            self,
            session_options={k: v for k, v in self.session_options.items() if k != THREADS},
            provider_options=self.provider.without_threads(self.provider_options),
        )

    def with_sizes(self, sizes: Mapping[str, int]) -> "SessionConfig":
        """With these free dimensions fixed, unless the user has fixed them."""
        fixed = {f"{_BY_NAME}({name})": str(size) for name, size in sizes.items()}
        return replace(self, session_options={**fixed, **self.session_options})

    def as_data(self, tuned_cpus: int = 0) -> dict[str, Any]:
        """Return what opens the same session in any language. Every value is text.

        With `tuned_cpus`, the thread count only holds for that many logical CPUs.
        """
        config = self.without_cache().without_replay()
        config = config.without_threads() if tuned_cpus else config
        options = _shared(config.session_options)
        sizes = {key: found for key in options if (found := _FREE_DIMENSION.fullmatch(key))}
        rest = {key: text for key, text in options.items() if key not in sizes}
        threads = self.session_options.get(THREADS) if tuned_cpus else None
        return {
            "model": literals.as_text(str(self.model)),
            "provider": self.provider.full_name,
            "plugin": self.provider.plugin or "",
            "provider_options": _shared(config.provider_options),
            "io_binding_options": {
                key: text
                for key, text in self.provider_options.items()
                if self.replays and key == self.provider.replay_option
            },
            "session_options": {key: text for key, text in rest.items() if "." not in key},
            "threads_by_cpus": {str(tuned_cpus): threads} if threads else {},
            "config_entries": {key: text for key, text in rest.items() if "." in key},
            "free_dimensions": {x[2]: options[k] for k, x in sizes.items() if x[1] == _BY_NAME},
            "custom_ops": list(map(literals.as_text, self.custom_ops)),
            "env": {
                name: f"${{{name}}}" if is_secret(name, text) else literals.as_text(text)
                for name, text in self.env.items()
            },
        }

    def code(self, tuned_cpus: int = 0) -> str:
        """Write a program that leaves the session in the variable `session`.

        With `tuned_cpus`, it only sets the thread count where it finds that many logical CPUs.
        """
        config, write = self.without_cache(), literals.in_snippet
        lines = config._options(write)
        if tuned_cpus and (anywhere := config.without_threads()._options(write)) != lines:
            test = f"if cpus == {tuned_cpus}:  # The thread count was tuned for this many."
            lines = [f"cpus = {_COUNT_CPUS}", *branched(test, lines, anywhere)]
        lines += [
            f"# Run with {name!r} set to {text!r} in the environment."
            for name, text in self.as_data()["env"].items()
        ]
        if config != self:
            lines.append("# session() in best.py also caches what the provider compiles.")
        lines += [self._opening(write), *self._calling(), *[_RUN_THROUGH_REPLAY] * self.replays]
        if self.generation:
            lines.append("# To generate as measured, use generator() from best.py.")
        text = "\n".join(["import onnxruntime as ort", *self.libraries(), "", *lines])
        return literals.with_imports(text)

    def module(self, tuned_cores: int = 0) -> str:
        """Write the start of best.py, in which the same program is the function `session`.

        With `tuned_cores`, it only sets the thread count where it finds that many usable cores.
        """
        lines = [
            '"""session() opens what onnxprof tune measured. apply() swaps it into a program."""',
            "",
            "import os",
            *(
                f"# It was tuned with {name!r} set. That is a secret, so it is not stored here."
                if is_secret(name, text)
                else f"os.environ[{name!r}] = {literals.in_best_py(text)}"
                for name, text in self.env.items()
            ),
        ]
        functions = [self._function("session", tuned_cores), *self._generator(tuned_cores)]
        return "\n\n\n".join(["\n".join(lines), *functions]) + "\n"

    def _function(self, function: str, tuned_cores: int) -> str:
        write = literals.in_best_py
        lines = self._options(write)
        if tuned_cores and (anywhere := self.without_threads()._options(write)) != lines:
            anywhere.append(f"options.{THREADS} = default_threads()")
            lines = branched(f"if usable_cores() == {tuned_cores}:", lines, anywhere)
        lines = ["import onnxruntime as ort", *self.libraries(), "", *lines, self._opening(write)]
        lines += [*self._calling(), *[_RUN_THROUGH_REPLAY] * self.replays, "return session"]
        body = textwrap.indent("\n".join(lines), " " * 8)
        return f"def {function}():\n    with checked(**CHECKS[{function!r}]):\n{body}"

    def _generator(self, tuned_cores: int) -> Iterator[str]:
        if not self.generation:
            return
        for role, model in self.generation.companions.items():
            companion = replace(self, model=model.source.absolute(), data_folder=None)
            yield companion._function(role, tuned_cores)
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

    def _opening(self, write: Writer) -> str:
        return f"session = ort.InferenceSession({write(str(self.model), '')}, options, providers)"

    def message(self) -> dict[str, Any]:
        """The same program in parts, so that a worker can time the load and add profiling."""
        elsewhere = not is_cpu(self.provider.name) and _LIST_PARTITIONS not in self.session_options
        return {
            "model": str(self.model),
            "provider": self.provider.full_name,
            "libraries": "\n".join(self.libraries()),
            "options": "\n".join(self._options(literals.exact)),
            "calling": "\n".join(self._calling()),
            "generation": self._generation_message(),
            "pytorch": self.pytorch,
            "device": self.provider.device_memory,
            "device_id": self.device_id,
            "entries": {_LIST_PARTITIONS: "1"} if elsewhere else {},
        }

    def libraries(self) -> list[str]:
        """Write the code that loads what the provider needs."""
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
        """Define `run`, where `session.run` will not do."""
        place = f"{self.provider.device_memory!r}, {self.device_id}"
        return [_REPLAY.format(place=place)] if self.replays else []

    def _options(self, write: Writer) -> list[str]:
        options = dict(self.session_options)
        if self.data_folder:
            options.setdefault(_DATA_FOLDER, str(self.data_folder))
        return [
            "options = ort.SessionOptions()",
            *(set_option(key, text, write) for key, text in options.items()),
            *(f"options.register_custom_ops_library({write(x, '')})" for x in self.custom_ops),
            *self._providers(write),
        ]

    def _providers(self, write: Writer) -> list[str]:
        provider, options = self.provider, literals.dictionary(self.provider_options, write)
        if provider.plugin:
            adding = f"options.add_provider_for_devices(devices[:1], {options})"
            return [*self.plugin_devices(), adding, "providers = None"]
        name = repr(provider.full_name)
        entries = [f"({name}, {options})" if self.provider_options else name]
        if provider.fallback:
            entries.append(repr((provider.fallback, {"device_id": str(self.device_id)})))
        return [f"providers = [{', '.join(entries)}]"]

    def plugin_devices(self) -> list[str]:
        """Write the code that leaves the plugin's suitable devices in the variable `devices`."""
        tests = [f"d.ep_name == {self.provider.full_name!r}"]
        tests += filter(None, [self.provider.plugin_device(self.provider_options)])
        return [
            f"devices = [d for d in ort.get_ep_devices() if {' and '.join(tests)}]",
            "assert devices, 'the plugin offers no device on this machine'",
        ]


def _shared(options: Mapping[str, str]) -> dict[str, str]:
    return {key: literals.as_text(text, key) for key, text in options.items()}


def branched(test: str, if_true: Sequence[str], otherwise: Sequence[str]) -> list[str]:
    """Join two versions of some code: the lines that they share, then the others under `test`."""
    only_true, only_false = (
        [f"    {line}" for line in lines if line not in others]
        for lines, others in ((if_true, otherwise), (otherwise, if_true))
    )
    shared = [line for line in if_true if line in otherwise]
    if not only_true:
        return shared
    return [*shared, test, *only_true, *(["else:", *only_false] if only_false else [])]


def fixes_threads(settings: Settings) -> bool:
    """Whether the user gave the one thread count to use, which then holds on any machine."""
    return len(settings.threads) == 1 or THREADS in settings.session_option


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


def set_option(key: str, text: str, write: Writer) -> str:
    """Write one line of code. The user's text only ever appears in it as a name or a literal."""
    if dimension := _FREE_DIMENSION.fullmatch(key):
        return (
            f"options.{dimension[1]}({dimension[2]!r}, {int(text) if text.isdecimal() else text!r})"
        )
    if "." in key:
        return f"options.add_session_config_entry({key!r}, {write(text, key)})"
    value = write(text, key)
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
