"""`onnxprof tune MODEL`, and `onnxprof tune -- COMMAND...`"""

import shutil
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import Group, Parameter

from onnxprof.cli.console import INCOMPLETE, INTERRUPTED, OVER_LIMIT_STATUS
from onnxprof.cli.options import SHARE, Measuring, Names, Output, many, one, quantity
from onnxprof.errors import InputError

if TYPE_CHECKING:
    from onnxprof.results.recording import RunRecording, TuneRecording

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
            help="A torchvision name, an .onnx file or a hub address; the folder of onnxprof run; "
            "or, after --, a program and its arguments.",
        ),
    ],
    goal: Annotated[
        str,
        one(GOAL, "throughput (default), latency, or capacity: the highest rate within --max-p99."),
    ] = "throughput",
    max_p95: Annotated[
        str | None, one(GOAL, "The limit on a call's 95th percentile, as in 50ms.")
    ] = None,
    max_error: Annotated[
        str | None, one(GOAL, "The limit on output error, as in 0.05. Lets precision change.")
    ] = None,
    max_p99: Annotated[
        str | None, one(GOAL, "For --goal capacity, the limit on the 99th percentile, as in 50ms.")
    ] = None,
    max_memory: Annotated[
        str | None, one(GOAL, "The limit on the process's peak memory, as in 500MB.")
    ] = None,
    check: Annotated[
        str | None,
        one(GOAL, "A command that tests the program; status 0 is good. Implies --rerun."),
    ] = None,
    rerun: Annotated[
        bool,
        one(GOAL, "Allow the program to be run again, to time it and compare its output."),
    ] = False,
    fix: Annotated[
        Names, many(NARROWING, "Try only these fixes, and keep them unless slower.")
    ] = None,
    only_layers: Annotated[
        Names, many(NARROWING, "Patterns for the only layers or modules that may change.")
    ] = None,
    skip_layers: Annotated[
        Names, many(NARROWING, "Patterns for layers or modules that must not change.")
    ] = None,
    resume: Annotated[Path | None, one(NARROWING, "Go on with the search in this folder.")] = None,
    take: Annotated[
        int | None, one(NARROWING, "With --resume, hand over this trial, whatever it loses.")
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
    from onnxprof.cli.output import perform
    from onnxprof.commands import tune as command
    from onnxprof.commands.tune_program import (
        ONLY_THE_FOLDER,
        resume_program,
        saved_program,
        tune_program,
    )

    target = saved_program(Path(model)) if model and not resume else program
    if target is not None or check is not None or rerun:
        if resume or take is not None:
            raise InputError(ONLY_THE_FOLDER)
        view, status = perform(
            lambda run: tune_program(run, target or (), settings, asked, check, rerun),
            output,
            started_s,
        )
        return _program_status(view.recording, status)
    if resume and (saved := saved_program(resume, resuming=True)):
        view, status = perform(
            lambda run: resume_program(run, resume, saved, settings, asked, take), output, started_s
        )
        return _program_status(view.recording, status)
    view, status = perform(
        lambda run: command.tune(run, model, settings, asked, None, resume, take), output, started_s
    )
    search: TuneRecording = view.recording
    if status == INTERRUPTED:
        return status
    if search.result.best is None:
        return INCOMPLETE if search.result.nearest_miss is None else OVER_LIMIT_STATUS
    # A setting that the search itself thought of was not asked for, so it may fail.
    settings, failed = view.recording.settings, (t for t in search.trials if t.status == "failed")
    changes = [trial.change for trial in failed]
    wanted = any(
        each.fix in search.request.fixes or getattr(settings, each.slot, ()) for each in changes
    )
    ran = {each.case.provider for each in view.recording.measurements if each.may_run}
    unusable = any(
        each.status == "failed" and each.case.provider not in ran and settings.provider
        for each in view.recording.measurements
    )
    return INCOMPLETE if wanted or unusable else 0


def _target(words: tuple[str, ...]) -> tuple[str | None, tuple[str, ...] | None]:
    """The model, or the command."""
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


def _program_status(recording: "RunRecording", status: int) -> int:
    from onnxprof.results.recording import ProgramTuneRecording

    if status == INTERRUPTED:
        return status
    if not isinstance(recording, ProgramTuneRecording):
        return INTERRUPTED if recording.program.stopped else INCOMPLETE
    return 0 if recording.searches and not recording.validation.lost_files else INCOMPLETE
