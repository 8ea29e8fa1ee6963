"""Writes a `SessionConfig` as Python code.

Workers open their sessions by running this code. `tune` hands users the same code, but without
secrets or the home folder, and with its thread count tied to the size of the machine.
"""

from __future__ import annotations

import pprint
import re
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from onnxprof.redaction import is_secret
from onnxprof.runtime import literals
from onnxprof.runtime.binding_code import binding_code
from onnxprof.runtime.devices.providers import THREADS, is_cpu
from onnxprof.runtime.literals import Writer

if TYPE_CHECKING:
    from onnxprof.runtime.session_config import SessionConfig

_GENERATOR_SOURCE = Path(__file__).parent / "workers/script/generation.py"
_DATA_FOLDER = "session.model_external_initializers_file_folder_path"
_LIST_PARTITIONS = "session.record_ep_graph_assignment_info"
# The fields of SessionOptions that hold text, even if it looks like a number.
_TEXT_FIELDS = ("logid", "optimized_model_filepath", "profile_file_prefix")
_FLAG_PREFIXES = ("enable_", "use_")
_FLAGS = {"1": "True", "true": "True", "0": "False", "false": "False"}
# An option with a key of this pattern fixes the size of a free dimension.
FREE_DIMENSION = re.compile(r"(add_free_dimension_override_by_(?:name|denotation))\((.*)\)")
_ENUMS = {
    "graph_optimization_level": "GraphOptimizationLevel",
    "execution_mode": "ExecutionMode",
    "execution_order": "ExecutionOrder",
}

NO_FALLBACK = "session.disable_fallback()  # Or one shape out of range would drop TensorRT."
_COUNT_CPUS = "len(os.sched_getaffinity(0)) if hasattr(os, 'sched_getaffinity') else os.cpu_count()"


def snippet(config: SessionConfig, tuned_cpus: int = 0) -> str:
    """Return Python code that opens the config's session and assigns it to `session`.

    With `tuned_cpus`, the code sets the thread count only on machines with that many logical CPUs.
    """
    uncached, write = config.without_cache(), literals.in_snippet
    lines = _option_lines(uncached, write)
    if tuned_cpus and (anywhere := _option_lines(uncached.without_threads(), write)) != lines:
        test = f"if cpus == {tuned_cpus}:  # The thread count was tuned for this many."
        lines = [f"cpus = {_COUNT_CPUS}", *branched(test, lines, anywhere)]
    for name, text in config.as_data()["env"].items():
        lines.append(f"# Run with {name!r} set to {text!r} in the environment.")
    if uncached != config:
        lines.append("# session() in best.py also caches what the provider compiles.")
    lines = _program(config, lines, write)
    if config.generation:
        lines.append("# To generate as measured, use generator() from best.py.")
    return literals.with_imports("\n".join(lines))


def best_py_heading(config: SessionConfig, tuned_cores: int = 0) -> str:
    """Return the first part of best.py, the script that `tune` writes, which defines `session()`.

    With `tuned_cores`, the code sets the thread count only on machines with that many usable cores.
    """
    summary = "session() opens what onnxprof tune measured. apply() swaps it into a program."
    lines = [f'"""{summary}"""', "", "import os"]
    for name, text in config.env.items():
        if is_secret(name, text):
            why = "That is a secret, so it is not stored here."
            lines.append(f"# It was tuned with {name!r} set. {why}")
        else:
            lines.append(f"os.environ[{name!r}] = {literals.in_best_py(text)}")
    functions = [_function(config, "session", tuned_cores), *_generator_parts(config, tuned_cores)]
    return "\n\n\n".join(["\n".join(lines), *functions]) + "\n"


def worker_message(config: SessionConfig) -> dict[str, Any]:
    """Return the dict that is sent to a worker process to make it open this config's session.

    It holds Python code in separate pieces, so the worker can time the load and turn profiling on.
    """
    elsewhere = not is_cpu(config.provider.name) and _LIST_PARTITIONS not in config.session_options
    generation = None
    if spec := config.generation:
        plain = replace(config, generation=None)
        companions = {
            role: worker_message(replace(plain, model=model.path, data_folder=model.data_folder))
            for role, model in spec.companions.items()
        }
        generation = {"wiring": _wiring(config), "tokens": spec.tokens, "companions": companions}
    return {
        "model": str(config.model),
        "provider": config.provider.full_name,
        "libraries": "\n".join(library_lines(config)),
        "options": "\n".join(_option_lines(config, literals.exact)),
        "calling": calling_code(config),
        "replays": config.replays,
        "generation": generation,
        "pytorch": config.pytorch,
        "device": config.provider.device_memory,
        "device_id": config.device_id,
        "entries": {_LIST_PARTITIONS: "1"} if elsewhere else {},
    }


def _program(config: SessionConfig, option_lines: list[str], write: Writer) -> list[str]:
    """Return the lines of a program: imports, then `option_lines`, then opening the session."""
    opening = f"session = ort.InferenceSession({write(str(config.model), '')}, options, providers)"
    lines = ["import onnxruntime as ort", *library_lines(config), "", *option_lines, opening]
    return [*lines, *[NO_FALLBACK] * config.has_shape_profile, *calling_code(config).splitlines()]


def _function(config: SessionConfig, name: str, tuned_cores: int) -> str:
    """Write a function for best.py that opens the session and returns it."""
    write = literals.in_best_py
    lines = _option_lines(config, write)
    if tuned_cores and (anywhere := _option_lines(config.without_threads(), write)) != lines:
        anywhere.append(f"options.{THREADS} = default_threads()")
        lines = branched(f"if usable_cores() == {tuned_cores}:", lines, anywhere)
    body = textwrap.indent("\n".join([*_program(config, lines, write), "return session"]), " " * 8)
    return f"def {name}():\n    with checked(**CHECKS[{name!r}]):\n{body}"


def _generator_parts(config: SessionConfig, tuned_cores: int) -> Iterator[str]:
    """Yield the definitions that best.py needs to generate tokens, if the model is a decoder."""
    if not config.generation:
        return
    for role, model in config.generation.companions.items():
        companion = replace(config, model=model.source.absolute(), data_folder=None)
        yield _function(companion, role, tuned_cores)
    sessions = "".join(f", {role!r}: {role}()" for role in config.generation.companions)
    yield (
        "def generator():\n"
        '    """Call its generate(prompt, count), with a dict of inputs as the prompt."""\n'
        f"    return Generator({{'decoder': session(){sessions}}}, WIRING)"
    )
    yield _GENERATOR_SOURCE.read_text(encoding="utf-8").partition("\n")[2].strip()
    yield f"WIRING = {pprint.pformat(_wiring(config), width=140, sort_dicts=False)}"


def _wiring(config: SessionConfig) -> dict[str, Any]:
    assert config.generation
    device = config.provider.device_memory
    return {**config.generation.wiring, "device": [device, config.device_id] if device else []}


def calling_code(config: SessionConfig) -> str:
    """Write the code that defines `run(feed)`, or "" if `session.run` is the way to call."""
    if not (config.replays or config.pinned):
        return ""
    device = str(config.provider.device_memory)
    return binding_code(device, config.device_id, config.replays, config.pinned)


def library_lines(config: SessionConfig) -> list[str]:
    """Write the code that loads the provider's plugin or native libraries."""
    provider, name = config.provider, config.provider.full_name
    if provider.plugin:
        return [
            f"import {provider.plugin} as plugin",
            # A process can register a plugin only once, and may open several winners.
            f"if {name!r} not in [d.ep_name for d in ort.get_ep_devices()]:",
            f"    ort.register_execution_provider_library({name!r}, plugin.get_library_path())",
        ]
    # Runtimes before 1.21 have no such function, and find the libraries on the path.
    lines = ["if hasattr(ort, 'preload_dlls'):", "    ort.preload_dlls()"] * provider.nvidia
    if module := provider.libraries:
        lines += ["import importlib.util", f"if importlib.util.find_spec({module!r}):"]
        lines.append(f"    import {module}")
    return lines


def _option_lines(config: SessionConfig, write: Writer) -> list[str]:
    """Write the code that defines the variables `options` and `providers`."""
    options, provider = dict(config.session_options), config.provider
    if config.data_folder:
        options.setdefault(_DATA_FOLDER, str(config.data_folder))
    lines = ["options = ort.SessionOptions()"]
    lines += [set_option(key, text, write) for key, text in options.items()]
    lines += [f"options.register_custom_ops_library({write(ops, '')})" for ops in config.custom_ops]
    name, provider_options = provider.full_name, literals.dictionary(config.provider_options, write)
    if provider.plugin:
        adding = f"options.add_provider_for_devices(devices[:1], {provider_options})"
        return [*lines, *plugin_device_lines(config), adding, "providers = None"]
    entries = [f"({name!r}, {provider_options})" if config.provider_options else repr(name)]
    if provider.fallback:
        entries.append(repr((provider.fallback, {"device_id": str(config.device_id)})))
    return [*lines, f"providers = [{', '.join(entries)}]"]


def plugin_device_lines(config: SessionConfig) -> list[str]:
    """Write the code that leaves the plugin's suitable devices in the variable `devices`."""
    tests = [f"d.ep_name == {config.provider.full_name!r}"]
    tests += filter(None, [config.provider.plugin_device(config.provider_options)])
    return [
        f"devices = [d for d in ort.get_ep_devices() if {' and '.join(tests)}]",
        "assert devices, 'the plugin offers no device on this machine'",
    ]


def set_option(key: str, text: str, write: Writer) -> str:
    """Write the line that sets one session option. The user's text is never run as code."""
    if dimension := FREE_DIMENSION.fullmatch(key):
        size = int(text) if text.isdecimal() else text
        return f"options.{dimension[1]}({dimension[2]!r}, {size!r})"
    value = write(text, key)
    if "." in key:
        return f"options.add_session_config_entry({key!r}, {value})"
    if key in _ENUMS and text.isidentifier():
        value = f"ort.{_ENUMS[key]}.{text}"
    elif key.startswith(_FLAG_PREFIXES):
        # No flag takes a string, so any other text is refused.
        value = _FLAGS.get(text.lower(), value)
    elif key not in _TEXT_FIELDS and re.fullmatch(r"\s*[-+]?\d+\s*", text):
        value = str(int(text))
    if key.isidentifier():
        return f"options.{key} = {value}"
    return f"setattr(options, {key!r}, {value})"


def branched(test: str, if_true: Sequence[str], otherwise: Sequence[str]) -> list[str]:
    """Merge two lists of code lines into one, with the lines that differ in an `if` and `else`.

    The shared lines come first. `test` is the whole `if ...:` line.
    """
    only_true, only_false = (
        [f"    {line}" for line in lines if line not in others]
        for lines, others in ((if_true, otherwise), (otherwise, if_true))
    )
    shared = [line for line in if_true if line in otherwise]
    if not only_true:
        return shared
    return [*shared, test, *only_true, *(["else:", *only_false] if only_false else [])]
