"""The code that opens a winner in other languages than Python, from its settings as data."""

import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from onnxprof.measure.devices.providers import CPU, SUFFIX

_LEVELS = ("ORT_DISABLE_ALL", "ORT_ENABLE_BASIC", "ORT_ENABLE_EXTENDED", "ORT_ENABLE_ALL")
_MODES = ("ORT_SEQUENTIAL", "ORT_PARALLEL")
_Line = Callable[[str], str]


def _text(value: str) -> str:
    """A string literal, which all four languages write as JSON does."""
    return json.dumps(value, ensure_ascii=False)


def _number(form: str) -> _Line:
    return lambda text: form.format(int(text))


def _flag(form: str, on: str = "true", off: str = "false") -> _Line:
    return lambda text: form.format(on if text.lower() in ("1", "true") else off)


def _choice(form: str, names: tuple[str, ...], own: str = "") -> _Line:
    """`own` has the language's words for the runtime's names, if they differ."""
    return lambda text: form.format((own.split() or names)[names.index(text)])


@dataclass(frozen=True)
class Language:
    start: str
    # The line for each field of the session's options that it has.
    fields: Mapping[str, _Line]
    # The lines for a config entry, a fixed size and a library of operators. Empty if it has none.
    entry: str
    size: str
    library: str
    # From a provider's short name and its options. It gives None for one that it cannot add.
    provider: Callable[[str, dict[str, str]], str | None]
    end: str

    def code(self, settings: Mapping[str, Any]) -> str:
        return "\n".join(
            [self.start, *self._lines(settings), self.end.format(_text(settings["model"]))]
        )

    def _lines(self, settings: Mapping[str, Any]) -> Iterator[str]:
        lacking = []
        for name, text in settings["session_options"].items():
            try:
                yield self.fields[name](text)
            except (KeyError, ValueError):
                lacking.append(f"{name}={text}")
        for key, text in settings["config_entries"].items():
            yield self.entry.format(_text(key), _text(text))
        for name, size in settings["free_dimensions"].items():
            if self.size:
                yield self.size.format(_text(name), int(size))
            else:
                lacking.append(f"{name} fixed at {size}")
        if self.library:
            yield from (self.library.format(_text(path)) for path in settings["custom_ops"])
        else:
            lacking += settings["custom_ops"]
        if (provider := settings["provider"]) != CPU.full_name:
            options = settings["provider_options"]
            if line := not settings["plugin"] and self.provider(
                provider.removesuffix(SUFFIX), options
            ):
                yield line
            else:
                lacking.append(f"{provider} with {options}")
        yield from (
            f"// It was measured with {_text(each)}, which this does not set." for each in lacking
        )
        for name, text in settings["env"].items():
            yield f"// Run it with {_text(f'{name}={text}')} in the environment."


def _pairs(form: str, options: dict[str, str], separator: str = ", ") -> str:
    return separator.join(form.format(_text(key), _text(text)) for key, text in options.items())


# These two have structures of their own for their options. The others are added by name.
_CPP_OPTIONS = {"CUDA": "CUDA", "Tensorrt": "TensorRT"}
_BY_NAME = {"CoreML": "CoreML", "QNN": "QNN", "Xnnpack": "XNNPACK", "OpenVINO": "OpenVINO"}


def _cpp_provider(name: str, options: dict[str, str]) -> str | None:
    given = "{" + _pairs("{{{}, {}}}", options) + "}"
    if kind := _CPP_OPTIONS.get(name):
        return (
            f"Ort::{kind}ProviderOptions provider;\nprovider.Update({given});\n"
            f"options.AppendExecutionProvider_{kind}_V2(*provider);"
        )
    return (
        f'options.AppendExecutionProvider("{_BY_NAME[name]}", {given});'
        if name in _BY_NAME
        else None
    )


def _csharp_provider(name: str, options: dict[str, str]) -> str | None:
    given = "new Dictionary<string, string> { " + _pairs("[{}] = {}", options) + " }"
    if kind := _CPP_OPTIONS.get(name):
        return (
            f"using var provider = new Ort{kind}ProviderOptions();\n"
            f"provider.UpdateOptions({given});\noptions.AppendExecutionProvider_{name}(provider);"
        )
    return (
        f'options.AppendExecutionProvider("{_BY_NAME[name]}", {given});'
        if name in _BY_NAME
        else None
    )


def _java_provider(name: str, options: dict[str, str]) -> str | None:
    if kind := _CPP_OPTIONS.get(name):
        lines = [f"var provider = new ai.onnxruntime.providers.Ort{kind}ProviderOptions();"]
        lines += [_pairs("provider.add({}, {});", options, "\n"), f"options.add{name}(provider);"]
        return "\n".join(filter(None, lines))
    return None


def _javascript_provider(name: str, options: dict[str, str]) -> str | None:
    """Its providers take few options, under names of their own."""
    return None if options else f'options.executionProviders = [{_text(name.lower())}, "cpu"];'


LANGUAGES = {
    "C++": Language(
        "// #include <onnxruntime_cxx_api.h>\nOrt::Env env;\nOrt::SessionOptions options;",
        {
            "intra_op_num_threads": _number("options.SetIntraOpNumThreads({});"),
            "inter_op_num_threads": _number("options.SetInterOpNumThreads({});"),
            "graph_optimization_level": _choice("options.SetGraphOptimizationLevel({});", _LEVELS),
            "execution_mode": _choice("options.SetExecutionMode({});", _MODES),
            "enable_cpu_mem_arena": _flag("options.{}CpuMemArena();", "Enable", "Disable"),
            "enable_mem_pattern": _flag("options.{}MemPattern();", "Enable", "Disable"),
        },
        "options.AddConfigEntry({}, {});",
        "Ort::ThrowOnError(Ort::GetApi().AddFreeDimensionOverrideByName(options, {}, {}));",
        "options.RegisterCustomOpsLibrary(ORT_TSTR({}));",
        _cpp_provider,
        "Ort::Session session(env, ORT_TSTR({}), options);",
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
        "options.AddSessionConfigEntry({}, {});",
        "options.AddFreeDimensionOverrideByName({}, {});",
        "options.RegisterCustomOpLibrary({});",
        _csharp_provider,
        "using var session = new InferenceSession({}, options);",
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
        "options.addConfigEntry({}, {});",
        "options.setSymbolicDimensionValue({}, {});",
        "options.registerCustomOpLibrary({});",
        _java_provider,
        "var session = OrtEnvironment.getEnvironment().createSession({}, options);",
    ),
    "JavaScript": Language(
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
        "options.extra[{}] = {};",
        # Its documentation has an option for this, which the binding never reads.
        "",
        "",
        _javascript_provider,
        "const session = await ort.InferenceSession.create({}, options);",
    ),
}


def snippets(settings: Mapping[str, Any]) -> dict[str, str]:
    """By language. Results of early releases have no settings, and so get none."""
    return {name: each.code(settings) for name, each in LANGUAGES.items()} if settings else {}
