"""Writes the `onnxprof tune` command with which a finding can be tested."""

import oslex

from onnxprof.profiler.program.tables import outside
from onnxprof.profiler.tables import Tables
from onnxprof.redaction import shell_line
from onnxprof.results.measurement import Status
from onnxprof.results.program import Program
from onnxprof.results.recording import RunRecording
from onnxprof.results.settings import KEYED, flag_of
from onnxprof.results.sweeps import series
from onnxprof.runtime.recorder.stack_sampler import NEEDED

# Tuning is not suggested for a program whose models take less than this share of its time.
MIN_MODEL_SHARE = 0.25
# With less time than this in its own code, a program is too short for that share to count.
MIN_OWN_MS = 300
# These change a model's speed, and nothing else.
FREE_SETTINGS = ("threads", "opt")


def _is_ort(given: str) -> bool:
    """Return whether a model is an .ort file, which `tune` cannot change."""
    return given.lower().endswith(".ort")


def quickest_along(tables: Tables, index: int, *fields: str) -> int:
    """Return the case with the least latency that differs from this one only in these settings."""
    for field in fields:
        for group in series({i: tables.measured[i] for i in tables.trusted_ms}, field):
            index = min(group, key=tables.trusted_ms.__getitem__) if index in group else index
    return index


def are_models_minor(program: Program) -> bool:
    """Return whether a program's time is mostly its own code's, and not its models'.

    Importing numpy and the runtime counts for neither. A server that was stopped may have idled.
    """
    own_ms = sum(stack.ms for stack in outside(program) if stack.name not in NEEDED)
    total_ms = min(program.inside_ms + own_ms, program.wall_ms)
    is_minor = program.inside_ms < MIN_MODEL_SHARE * total_ms
    return is_minor and own_ms >= MIN_OWN_MS and not program.stopped


def _for_case(tables: Tables, index: int) -> str:
    """Return the `onnxprof tune` command for a case's model, inputs and settings.

    Return "" if the case has no model file, or was imported from another tool.
    """
    measurement, settings = tables.measurements[index], tables.recording.settings
    case = measurement.case
    given = next((s.given for s in tables.recording.sources if s.name == case.model), "")
    if not given or _is_ort(given) or tables.recording.measured_by != "onnxprof":
        return ""
    words = ["onnxprof", "tune", f"./{given}" if given[0] == "-" else given, "--goal", "latency"]
    values: dict[str, list[object]] = {
        name: [getattr(case, name)]
        for name in ("provider", "threads", "opt", "batch", "size", "generate")
        if getattr(settings, name) and getattr(case, name)
    }
    values["dim"] = list(case.dim_sizes)
    if case.phase and not case.generate:
        # Only setting every length picks out one of a decoder's phases.
        flags = (word for fed in measurement.inputs for word in oslex.split(fed.flags))
        sizes = [word for word in flags if word.rpartition("=")[2].isdigit()]
        values["dim"] = list(dict.fromkeys(sizes))
    values["shape"] = [f"{k}={'x'.join(map(str, v))}" for k, v in settings.shape.items()]
    values["value"] = [f"{k}={','.join(map(str, v))}" for k, v in settings.value.items()]
    values |= {name: [f"{k}={v}" for k, v in getattr(settings, name).items()] for name in KEYED}
    values |= {name: list(getattr(settings, name)) for name in ("custom_ops", "python")}
    values |= {name: [v] for name in ("inputs", "weights") if (v := getattr(settings, name))}
    words += [str(w) for name, texts in values.items() if texts for w in (flag_of(name), *texts)]
    return shell_line(words)


def program_tune_command(recording: RunRecording) -> str:
    """Return the command that tunes a recorded program, or "" if that cannot make it faster."""
    program = recording.program
    replays = zip(program.sessions, recording.measurements, strict=False)
    fixed = {source.name for source in recording.sources if _is_ort(source.given)}
    usable = (stats for stats, m in replays if m.status is not Status.FAILED)
    if are_models_minor(program) or not any(
        stats.kept_files and stats.model not in fixed for stats in usable
    ):
        return ""
    # A program that did not end by itself is not run again.
    if program.command and not program.status and not program.stopped:
        return f"onnxprof tune --max-drop 1% -- {program.command}"
    folder = f"./{program.folder}" if program.folder.startswith("-") else program.folder
    return shell_line(["onnxprof", "tune", folder]) + " --max-drop 1%"


def tune_command(tables: Tables, index: int, lossy: bool) -> str:
    """Return the `onnxprof tune` command for case `index`, or "" if its model cannot be tuned.

    If the result is of a recorded program, the command tunes that whole program.
    """
    if isinstance(tables.recording, RunRecording):
        return program_tune_command(tables.recording)
    command = _for_case(tables, quickest_along(tables, index, *FREE_SETTINGS))
    return f"{command} --max-error 0.05" if command and lossy else command
