"""Generates the code that opens a tuned session in C++, C#, Java and JavaScript."""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from onnxprof.runtime.devices.providers import CPU, SUFFIX, THREADS, provider_named

_LEVELS = ("ORT_DISABLE_ALL", "ORT_ENABLE_BASIC", "ORT_ENABLE_EXTENDED", "ORT_ENABLE_ALL")
_MODES = ("ORT_SEQUENTIAL", "ORT_PARALLEL")
_Line = Callable[[str], str]
# Each provider's options by its short name, in the order in which they get the nodes.
_Providers = dict[str, dict[str, str]]
# In the settings, these stand for a secret that is in the environment, and for the home folder.
_SECRET = re.compile(r"\$\{(ONNXPROF_\w+)\}")
_HOME = re.compile(r"(?<![\w.~/\\-])~(?![\w.-])")


def _text(value: str) -> str:
    """Quote text as a string literal. JSON's syntax is valid in C++, C#, Java and JavaScript."""
    return json.dumps(value, ensure_ascii=False)


def _number(template: str) -> _Line:
    return lambda text: template.format(int(text))


def _flag(template: str, on: str = "true", off: str = "false") -> _Line:
    return lambda text: template.format(on if text.lower() in ("1", "true") else off)


def _choice(template: str, names: tuple[str, ...], own: str = "") -> _Line:
    """Return a function that fills `template` with an enum value, given as one of `names`.

    `own` lists the target language's spellings of `names`, separated by spaces, if they differ.
    """
    return lambda text: template.format((own.split() or names)[names.index(text)])


@dataclass(frozen=True)
class Language:
    """The code templates for one programming language."""

    start: str
    # For each field of SessionOptions that the language has, a function that writes its line.
    fields: Mapping[str, _Line]
    # The lines for a config entry, a fixed size and a library of operators. Empty if it has none.
    entry: str
    size: str
    library: str
    # Writes the code that adds the providers. None if it cannot.
    providers: Callable[[_Providers], str | None]
    end: str
    # Expressions: the number of logical CPUs, the home folder, and an environment variable, for
    # its name and a message for when it is not set.
    cpus: str
    home: str
    variable: str
    # Templates for a string computed at run time, a path computed at run time, and a fixed path.
    computed: str = "{}"
    computed_path: str = "{}"
    literal_path: str = "{}"

    def code(self, settings: Mapping[str, Any]) -> str:
        opening = self.end.format(self._path(settings["model"]))
        return "\n".join([self.start, *self._lines(settings), opening])

    def _expression(self, text: str) -> str:
        """Return code that expands a `${ONNXPROF_...}` variable or a `~` in `text` at run time.

        Return "" if `text` has neither.
        """
        if secret := _SECRET.fullmatch(text):
            message = f"Set the environment variable {secret[1]}."
            return self.variable.format(name=_text(secret[1]), message=_text(message))
        start, *rests = _HOME.split(text)
        parts = [f"{self.home} + {_text(rest)}" for rest in rests]
        return " + ".join([_text(start), *parts] if start and parts else parts)

    def _value(self, text: str) -> str:
        return self.computed.format(code) if (code := self._expression(text)) else _text(text)

    def _path(self, text: str) -> str:
        code = self._expression(text)
        return self.computed_path.format(code) if code else self.literal_path.format(_text(text))

    def _lines(self, settings: Mapping[str, Any]) -> Iterator[str]:
        unsupported = []
        for cpus, threads in settings.get("threads_by_cpus", {}).items():
            yield "// The thread count was tuned for this many logical CPUs."
            yield f"if ({self.cpus} == {int(cpus)}) {self.fields[THREADS](threads)}"
        for name, text in settings["session_options"].items():
            try:
                yield self.fields[name](text)
            except (KeyError, ValueError):
                unsupported.append(f"{name}={text}")
        for key, text in settings["config_entries"].items():
            yield self.entry.format(_text(key), self._value(text))
        for name, size in settings["free_dimensions"].items():
            if self.size:
                yield self.size.format(_text(name), int(size))
            else:
                unsupported.append(f"{name} fixed at {size}")
        if self.library:
            yield from (self.library.format(self._path(path)) for path in settings["custom_ops"])
        else:
            unsupported += settings["custom_ops"]
        if (name := settings["provider"]) != CPU.full_name:
            provider, options = provider_named(name), settings["provider_options"]
            if settings["io_binding_options"]:
                yield (
                    f"// It was measured with {provider.replay_option}, which gives wrong results "
                    "without I/O binding.\n// Turn that on only if you bind every input and output "
                    "to a fixed buffer on the device."
                )
            if provider.cache_options:
                yield "// If you add a compile cache, give it a new folder for each new model file."
            values = {key: self._value(text) for key, text in options.items()}
            chain = {name.removesuffix(SUFFIX): values}
            if provider.fallback:
                device = {key: _text(text) for key, text in options.items() if key == "device_id"}
                chain[provider.fallback.removesuffix(SUFFIX)] = device
            if line := not settings["plugin"] and self.providers(chain):
                yield line
            else:
                then = f", and then {provider.fallback}" if provider.fallback else ""
                unsupported.append(f"{name} with {options}{then}")
        for setting in unsupported:
            yield f"// It was measured with {_text(setting)}, which this does not set."
        for name, text in settings["env"].items():
            yield f"// Run it with {_text(f'{name}={text}')} in the environment."


def _pairs(template: str, options: dict[str, str], separator: str = ", ") -> str:
    return separator.join(template.format(_text(key), value) for key, value in options.items())


# These two have structures of their own for their options. The others are added by name.
_OPTION_STRUCTS = {"CUDA": "CUDA", "Tensorrt": "TensorRT"}
_BY_NAME = {"CoreML": "CoreML", "QNN": "QNN", "Xnnpack": "XNNPACK", "OpenVINO": "OpenVINO"}


def _by_name(name: str, given: str) -> str | None:
    known = _BY_NAME.get(name)
    return known and f'options.AppendExecutionProvider("{known}", {given});'


def _cpp_provider(name: str, options: dict[str, str]) -> str | None:
    given = "{" + _pairs("{{{}, {}}}", options) + "}"
    if kind := _OPTION_STRUCTS.get(name):
        return (
            f"Ort::{kind}ProviderOptions {name.lower()};\n{name.lower()}.Update({given});\n"
            f"options.AppendExecutionProvider_{kind}_V2(*{name.lower()});"
        )
    return _by_name(name, given)


def _csharp_provider(name: str, options: dict[str, str]) -> str | None:
    given = "new Dictionary<string, string> { " + _pairs("[{}] = {}", options) + " }"
    if kind := _OPTION_STRUCTS.get(name):
        return (
            f"using var {name.lower()} = new Ort{kind}ProviderOptions();\n"
            f"{name.lower()}.UpdateOptions({given});\n"
            f"options.AppendExecutionProvider_{name}({name.lower()});"
        )
    return _by_name(name, given)


def _java_provider(name: str, options: dict[str, str]) -> str | None:
    if kind := _OPTION_STRUCTS.get(name):
        variable = name.lower()
        lines = [f"var {variable} = new ai.onnxruntime.providers.Ort{kind}ProviderOptions();"]
        lines.append(_pairs(variable + ".add({}, {});", options, "\n"))
        lines.append(f"options.add{name}({variable});")
        return "\n".join(filter(None, lines))
    return None


def _one_by_one(
    write: Callable[[str, dict[str, str]], str | None],
) -> Callable[[_Providers], str | None]:
    def write_all(providers: _Providers) -> str | None:
        lines = [write(name, options) or "" for name, options in providers.items()]
        return "\n".join(lines) if all(lines) else None

    return write_all


def _javascript_providers(providers: _Providers) -> str | None:
    """Return the JavaScript line that selects the providers, or None if one has options.

    Provider options have other names in JavaScript.
    """
    names = ", ".join(_text(name.lower()) for name in (*providers, CPU.name))
    return None if any(providers.values()) else f"options.executionProviders = [{names}];"


LANGUAGES = {
    "C++": Language(
        "// #include <onnxruntime_cxx_api.h>, <cstdlib>, <filesystem> and <thread>\n"
        "Ort::Env env;\nOrt::SessionOptions options;",
        {
            "intra_op_num_threads": _number("options.SetIntraOpNumThreads({});"),
            "inter_op_num_threads": _number("options.SetInterOpNumThreads({});"),
            "graph_optimization_level": _choice("options.SetGraphOptimizationLevel({});", _LEVELS),
            "execution_mode": _choice("options.SetExecutionMode({});", _MODES),
            "enable_cpu_mem_arena": _flag("options.{}CpuMemArena();", "Enable", "Disable"),
            "enable_mem_pattern": _flag("options.{}MemPattern();", "Enable", "Disable"),
        },
        entry="options.AddConfigEntry({}, {});",
        size="Ort::ThrowOnError(Ort::GetApi().AddFreeDimensionOverrideByName(options, {}, {}));",
        library="options.RegisterCustomOpsLibrary({});",
        providers=_one_by_one(_cpp_provider),
        end="Ort::Session session(env, {}, options);",
        cpus="std::thread::hardware_concurrency()",
        home='std::string(std::getenv("HOME") ? std::getenv("HOME") : '
        'std::getenv("USERPROFILE") ? std::getenv("USERPROFILE") : "~")',
        variable="std::string(std::getenv({name}) ? std::getenv({name}) : "
        "throw std::runtime_error({message}))",
        computed="({}).c_str()",
        computed_path="std::filesystem::path({}).c_str()",
        literal_path="ORT_TSTR({})",
    ),
    "C#": Language(
        "// using Microsoft.ML.OnnxRuntime;\nusing var options = new SessionOptions();",
        {
            "intra_op_num_threads": _number("options.IntraOpNumThreads = {};"),
            "inter_op_num_threads": _number("options.InterOpNumThreads = {};"),
            "graph_optimization_level": _choice(
                "options.GraphOptimizationLevel = GraphOptimizationLevel.{};", _LEVELS
            ),
            "execution_mode": _choice("options.ExecutionMode = ExecutionMode.{};", _MODES),
            "enable_cpu_mem_arena": _flag("options.EnableCpuMemArena = {};"),
            "enable_mem_pattern": _flag("options.EnableMemoryPattern = {};"),
        },
        entry="options.AddSessionConfigEntry({}, {});",
        size="options.AddFreeDimensionOverrideByName({}, {});",
        library="options.RegisterCustomOpLibrary({});",
        providers=_one_by_one(_csharp_provider),
        end="using var session = new InferenceSession({}, options);",
        cpus="Environment.ProcessorCount",
        home="Environment.GetFolderPath(Environment.SpecialFolder.UserProfile)",
        variable="Environment.GetEnvironmentVariable({name}) ?? "
        "throw new InvalidOperationException({message})",
    ),
    "Java": Language(
        "// import ai.onnxruntime.*;\nvar options = new OrtSession.SessionOptions();",
        {
            "intra_op_num_threads": _number("options.setIntraOpNumThreads({});"),
            "inter_op_num_threads": _number("options.setInterOpNumThreads({});"),
            "graph_optimization_level": _choice(
                "options.setOptimizationLevel(OrtSession.SessionOptions.OptLevel.{}_OPT);",
                _LEVELS,
                "NO BASIC EXTENDED ALL",
            ),
            "execution_mode": _choice(
                "options.setExecutionMode(OrtSession.SessionOptions.ExecutionMode.{});",
                _MODES,
                "SEQUENTIAL PARALLEL",
            ),
            "enable_cpu_mem_arena": _flag("options.setCPUArenaAllocator({});"),
            "enable_mem_pattern": _flag("options.setMemoryPatternOptimization({});"),
        },
        entry="options.addConfigEntry({}, {});",
        size="options.setSymbolicDimensionValue({}, {});",
        library="options.registerCustomOpLibrary({});",
        providers=_one_by_one(_java_provider),
        end="var session = OrtEnvironment.getEnvironment().createSession({}, options);",
        cpus="Runtime.getRuntime().availableProcessors()",
        home='System.getProperty("user.home")',
        variable="java.util.Objects.requireNonNull(System.getenv({name}), {message})",
    ),
    "JavaScript": Language(
        'import os from "node:os";\n'
        'import * as ort from "onnxruntime-node";\nconst options = { extra: {} };',
        {
            "intra_op_num_threads": _number("options.intraOpNumThreads = {};"),
            "inter_op_num_threads": _number("options.interOpNumThreads = {};"),
            "graph_optimization_level": _choice(
                'options.graphOptimizationLevel = "{}";', _LEVELS, "disabled basic extended all"
            ),
            "execution_mode": _choice(
                'options.executionMode = "{}";', _MODES, "sequential parallel"
            ),
            "enable_cpu_mem_arena": _flag("options.enableCpuMemArena = {};"),
            "enable_mem_pattern": _flag("options.enableMemPattern = {};"),
        },
        entry="options.extra[{}] = {};",
        # Its documentation has an option for this, which the binding never reads.
        size="",
        library="",
        providers=_javascript_providers,
        end="const session = await ort.InferenceSession.create({}, options);",
        cpus="os.availableParallelism()",
        home="os.homedir()",
        variable="process.env[{name}] ?? (() => {{ throw new Error({message}); }})()",
    ),
}


def snippets(settings: Mapping[str, Any]) -> dict[str, str]:
    """Return the code that opens a session with these settings, by language."""
    return {name: writer.code(settings) for name, writer in LANGUAGES.items()} if settings else {}
