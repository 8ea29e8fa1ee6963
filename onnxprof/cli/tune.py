"""The `tune` command, for a model or for a program after `--`."""

import shutil
import time
from pathlib import Path
from typing import Annotated

from cyclopts import Group, Parameter

from onnxprof.cli.console import INTERRUPTED
from onnxprof.cli.options import SHARE, Measuring, Names, Output, list_flag, quantity, single_flag
from onnxprof.errors import InputError

GOAL = Group("Goal and limits", sort_key=-1)
NARROWING = Group("What to try", sort_key=-0.5)
MILLISECONDS = {"": 1.0, "ms": 1.0, "s": 1e3, "us": 1e-3, "µs": 1e-3}
MEGABYTES = {"": 1.0, "kb": 1e-3, "m": 1.0, "mb": 1.0, "g": 1e3, "gb": 1e3}
MEGABYTES |= {"mi": 1.048576, "mib": 1.048576, "gi": 1073.741824, "gib": 1073.741824}


def tune(
    *words: Annotated[
        str,
        Parameter(
            name="MODEL",
            help="A torchvision name, an .onnx file, hf://OWNER/NAME[/FILE] or FILE.py:NAME; the "
            "folder of onnxprof run; or, after --, a program and its arguments.",
        ),
    ],
    goal: Annotated[
        str,
        single_flag(
            GOAL, "throughput (default), latency, or capacity: the highest rate within --max-p99."
        ),
    ] = "throughput",
    max_p95: Annotated[
        str | None, single_flag(GOAL, "The limit on a call's 95th percentile, as in 50ms.")
    ] = None,
    max_error: Annotated[
        str | None,
        single_flag(
            GOAL, "The limit on the relative output error, as in 0.05. Lets tune try int8."
        ),
    ] = None,
    max_p99: Annotated[
        str | None,
        single_flag(GOAL, "For --goal capacity, the limit on the 99th percentile, as in 50ms."),
    ] = None,
    max_memory: Annotated[
        str | None, single_flag(GOAL, "The limit on the process's peak memory, as in 500MB.")
    ] = None,
    check: Annotated[
        str | None,
        single_flag(GOAL, "A command that tests the program; status 0 is good. Implies --rerun."),
    ] = None,
    rerun: Annotated[
        bool,
        single_flag(GOAL, "Allow the program to be run again, to time it and compare its output."),
    ] = False,
    fix: Annotated[
        Names,
        list_flag(
            NARROWING,
            "Try only these fixes, or your own FILE.py:FUNCTION. Each is kept unless it is clearly "
            "slower or fails validation.",
        ),
    ] = None,
    only_layers: Annotated[
        Names, list_flag(NARROWING, "Patterns for the only layers or modules that may change.")
    ] = None,
    skip_layers: Annotated[
        Names, list_flag(NARROWING, "Patterns for layers or modules that must not change.")
    ] = None,
    resume: Annotated[
        Path | None, single_flag(NARROWING, "Continue the search in this folder.")
    ] = None,
    take: Annotated[
        int | None,
        single_flag(
            NARROWING, "With --resume, save the trial with this number, whatever its accuracy."
        ),
    ] = None,
    measuring: Measuring = Measuring(),
    output: Output = Output(),
) -> int:
    """Try fixes and settings, and save the fastest model or program within your limits.

    Example: onnxprof tune --max-drop 1% -- python app.py
    """
    started_s = time.perf_counter()
    model, program = _target(words)
    asked = {
        "fix": fix,
        "only_layers": only_layers,
        "skip_layers": skip_layers,
        "goal": goal,
        "max_p95_ms": quantity("--max-p95", max_p95, MILLISECONDS, "50ms"),
        "max_error": quantity("--max-error", max_error, SHARE, "0.05"),
        "max_p99_ms": quantity("--max-p99", max_p99, MILLISECONDS, "50ms"),
        "max_memory_mb": quantity("--max-memory", max_memory, MEGABYTES, "500MB"),
    }
    settings = measuring.settings()
    from onnxprof.cli.output import perform, tune_status
    from onnxprof.commands.tune import tune_any

    arguments = model, program, settings, asked, check, rerun, resume, take
    view, status = perform(lambda run: tune_any(run, *arguments), output, started_s)
    return status if status == INTERRUPTED else tune_status(view.recording)


def _target(words: tuple[str, ...]) -> tuple[str | None, tuple[str, ...] | None]:
    """Return the model and the program that `tune` was given. At least one of them is None."""
    at = words.index("--") if "--" in words else len(words)
    models, command = words[:at], words[at + 1 :]
    # A lone word after -- can also be a model, such as one whose name starts with a dash.
    word = command[0] if len(command) == 1 and not command[0].endswith(".py") else ""
    if word and (word.lower().endswith(".onnx") or not shutil.which(word)):
        models, command, at = (*models, word), (), len(words)
    if len(models) > 1 or (models and command):
        raise InputError(
            "tune takes one model, or a program after --, as in onnxprof tune -- python app.py."
        )
    return (models[0], None) if models else (None, command if at < len(words) else None)
