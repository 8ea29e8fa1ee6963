"""Writes code_change.py, the code that the fastest code change was measured with."""

import textwrap
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from onnxprof.results.tune import CODE_CHANGE_FILE
from onnxprof.runtime import literals
from onnxprof.runtime.plan import Plan
from onnxprof.runtime.session_code import NO_FALLBACK
from onnxprof.runtime.session_config import SessionConfig
from onnxprof.tuner.model import Winner

_USAGE = (
    "Call run(feed) instead of session.run(None, feed), always from the same thread. It takes a "
    "dict of arrays by input name, and returns a list of all the outputs."
)
_GRAPH_USAGE = (
    "The first call captures a CUDA graph, and later calls raise a ValueError unless their inputs "
    "have the same shapes and types. The runtime's own session.run cannot replay a graph, so it is "
    "replaced by a wrapper of run, whose outputs stay valid."
)
_PINNED_USAGE = """\
To gain from pinned memory, have your preprocessing write into arrays from pinned():

    x = pinned(shape, "float32")  # Allocate each input once.
    x[:] = ...  # Refill it before each call.
    outputs = run({input_name: x})  # The next call overwrites these, so copy any that you keep."""


def _plan(winner: Winner) -> Plan | None:
    trial = winner.subject.recording.result.code_change
    return winner.subject.plan(trial.candidate) if trial else None


def _docstring(first_line: str, configs: list[SessionConfig]) -> str:
    usage = [_USAGE] * any(config.calling() for config in configs)
    usage += [_GRAPH_USAGE] * any(config.replays for config in configs)
    paragraphs = [textwrap.fill(text, 96) for text in (first_line, *usage)]
    paragraphs += [_PINNED_USAGE] * any(config.pinned for config in configs)
    return '"""' + "\n\n".join(paragraphs) + '\n"""\n'


def _written(parts: list[str], folder: Path) -> list[Path]:
    (path := folder / CODE_CHANGE_FILE).write_text("\n".join([*parts, ""]), encoding="utf-8")
    return [path]


def for_model(winner: Winner, original: Path, tuned_cpus: int) -> list[Path]:
    """Write a module that opens the session and defines `run`. Return its path, if there is one."""
    if not (plan := _plan(winner)):
        return []
    is_changed = winner.subject.validator.files(plan)
    model = Path(f"{literals.BESIDE}best.onnx") if is_changed else original
    config = replace(plan.config, model=model, data_folder=None)
    beside = "os.path.join(os.path.dirname(__file__), 'best.onnx')"
    code = literals.with_imports(config.code(tuned_cpus).replace(repr("best.onnx"), beside))
    purpose = (
        "Importing this file opens `session` with the code change that onnxprof tune found "
        "fastest. You need not edit it."
    )
    heading = _docstring(purpose, [config])
    return _written([heading, code], winner.subject.context.scratch)


def for_program(winners: Mapping[str, Winner], folder: Path) -> list[Path]:
    """Write what to change for each of a program's models, by its name. Return the file's path."""
    parts, configs = [], []
    for name, winner in winners.items():
        if not (plan := _plan(winner)):
            continue
        configs.append(config := plan.config)
        provider, own = config.provider.full_name, winner.plan.config.provider_options
        parts.append(f"\n# For the model {name!r}:")
        if provider != winner.plan.config.provider.full_name:
            parts.append(f"# Put {provider} first in its providers, and do not use best.py.")
        options = config.without_cache().provider_options
        if added := {key: text for key, text in options.items() if own.get(key) != text}:
            added_code = literals.dictionary(added, literals.in_snippet)
            parts.append(f"# Add {added_code} to the options of {provider}.")
        parts += [f"# After opening it: {NO_FALLBACK}"] * config.has_shape_profile
        if code := config.calling():
            function, names = f"bind_{len(configs)}", "run" + ", pinned" * config.pinned
            parts.append(
                f"# Get {names} = {function}(session), and call run instead of session.run."
            )
            body = "\n".join(["import onnxruntime as ort", code, f"return {names}"])
            parts.append(f"def {function}(session):\n{textwrap.indent(body, '    ')}")
    heading = _docstring("Changes to your program's code that onnxprof tune measured.", configs)
    return _written([heading, *parts], folder) if parts else []
