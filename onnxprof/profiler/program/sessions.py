"""Reads the recorder's folder: how a program opened each session, and what the session did."""

import os
import re
import shutil
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import psutil
from msgspec.structs import replace

from onnxprof.graph.names import Namer
from onnxprof.inputs.sources.file_names import name_of
from onnxprof.profiler.program import events
from onnxprof.profiler.program.events import Event, RecordedCalls, total
from onnxprof.profiler.program.kept_inputs import KeptInputs, save_kept
from onnxprof.profiler.program.stacks import read_stacks
from onnxprof.profiler.program.unrecorded import unrecorded_notes
from onnxprof.results.case import LEVELS
from onnxprof.results.program import FURTHER_MODELS, KEPT_MODEL, Program, SessionStats
from onnxprof.results.recording import Source
from onnxprof.results.settings import KEYED, Settings
from onnxprof.runtime.context import Progress
from onnxprof.runtime.devices.providers import CPU, NOT_A_DEVICE, is_cpu, provider_named, short_name
from onnxprof.runtime.recorder import startup
from onnxprof.runtime.recorder.input_store import FOR_TUNING
from onnxprof.runtime.recorder.session_description import MODELS
from onnxprof.runtime.session_config import SessionConfig

# Options with these prefixes make a session write files, which a replay must not overwrite.
_WRITING = ("enable_profiling", "session.optimized_model", "ep.context_", "session.save_")
# An input counts as held if it is unchanged in this share of the calls, and in this many checks.
HELD_SHARE, MIN_CHECKS = 0.7, 3


@dataclass(frozen=True)
class RecordedSession:
    """All the sessions that a program's processes opened with one model and one set of options."""

    # Its `model` is the file to replay, and means nothing if `source` has no file.
    config: SessionConfig
    stats: SessionStats
    calls: list[RecordedCalls]
    source: Source
    # Why the model cannot be replayed. Empty if it can.
    no_replay: str


@dataclass(frozen=True)
class RecordedProgram:
    # Its command, wall time and exit status are left for the caller to fill in.
    program: Program
    # The most time-consuming comes first.
    sessions: list[RecordedSession]
    # An error inside the recorder, if there was one.
    fault: str
    # What the user should know of how the sessions were recorded.
    notes: list[str]


def read_recorded(
    folder: Path,
    kept: Path,
    progress: Progress = lambda *_: None,
    hurry: Callable[[], bool] = lambda: False,
) -> RecordedProgram:
    """Read a program's sessions and calls from the logs in `folder`.

    The inputs that were recorded for each session are saved in a subfolder of `kept`.
    """
    logs = events.read_logs(folder)
    configs = events.by_config(logs, folder)
    if configs:
        progress("Saving the recorded inputs", None)
    paths = {openings[0]["path"] for openings, _ in configs}
    names, folders = Namer(set(), "#"), Namer(set(), "-")
    sessions, notes, models = [], unrecorded_notes(folder), dict[tuple[str, int], str]()
    for openings, calls in configs:
        first = openings[0]
        name = names.new(_name(first, paths))
        target = kept / folders.new(re.sub(r"[^\w.-]+|^[.-]", "_", name.lower())[:60])
        inputs = save_kept(calls, target, (folder / FOR_TUNING).exists(), hurry)
        file, why_no_file = _model_file(first, folder / MODELS, target)
        config = _config(first, file or Path())
        stats = _stats(name, config, openings, calls, inputs)
        source = Source(name, first["path"] or first["temporary"], str(file or ""))
        no_replay = why_no_file if stats.calls else "the program never called it"
        sessions.append(RecordedSession(config, stats, calls, source, no_replay))
        models |= {(opening["log"], opening["place"]): name for opening in openings}
        if first["gone"]:
            notes.append(
                f"The Python that ran {name} was removed with its runtime when the program ended, "
                "so onnxprof's own runtime is used instead."
            )
        if first["relative"] and file:
            notes.append(
                f"{name} was opened by a relative path before the recording began. It is taken to "
                f"be {file}, which is wrong if the working folder had changed."
            )
    processes = [log[0] for log in logs.values()]
    program = Program(
        command="",
        wall_ms=0.0,
        inside_ms=total(processes, "inside_s") * 1e3,
        elapsed_ms=events.elapsed_s(processes) * 1e3,
        recorder_ms=total(processes, "recorder_s") * 1e3,
        side_by_side=events.most_side_by_side(processes),
        sessions=[session.stats for session in sessions],
    )
    program.functions, program.stacks = read_stacks(folder, logs, models)
    fault = path.read_text() if (path := folder / startup.FAULT).exists() else ""
    return RecordedProgram(program, sessions, fault, notes)


def _name(opening: Event, paths: set[str]) -> str:
    """Name a model after its file, and add the folder if another file has the same name."""
    if path := opening["path"] or opening["temporary"]:
        name = name_of(Path(path))
        clashes = any(name_of(Path(other)) == name for other in paths - {path, ""})
        return f"{Path(path).parent.name}/{name}" if clashes else name
    return "from bytes" if opening["copy"] else FURTHER_MODELS


def _model_file(opening: Event, copies: Path, target: Path) -> tuple[Path | None, str]:
    """Return (path, "") for the file of a model that a program loaded, or (None, why it is gone).

    A model that was loaded from memory or a temporary file is copied to the folder `target`.
    """
    if opening["copy"] and (copies / opening["copy"]).exists():
        shutil.copytree(copies / opening["copy"], target, dirs_exist_ok=True)
        return target / KEPT_MODEL, ""
    if not opening["path"]:
        return None, "there was no room to keep a copy of it"
    path = Path(opening["path"])
    if not path.is_file() or [path.stat().st_size, path.stat().st_mtime_ns] != opening["stamp"]:
        return None, f"{path} is not the file that the program loaded: it was removed or changed"
    return path, ""


def _first_device(providers: list[str]) -> str:
    return next((short_name(name) for name in providers if name != NOT_A_DEVICE), "")


def _config(opening: Event, model: Path) -> SessionConfig:
    provider = _first_device(opening["providers"]) or CPU.name
    given = {short_name(name): options for name, options in opening["provider_options"].items()}
    return SessionConfig(
        model=model,
        provider=provider_named(provider, opening["providers"]),
        provider_options=given.get(provider, {}),
        session_options=opening["options"] | opening["entries"],
        custom_ops=tuple(opening["custom_ops"]),
        env=opening["env"],
    )


def _stats(
    name: str,
    config: SessionConfig,
    openings: list[Event],
    calls: list[RecordedCalls],
    kept: KeptInputs,
) -> SessionStats:
    opening = openings[0]
    same_python = Path(opening["python"]).parent == Path(sys.executable).parent
    python = "" if same_python else opening["python"]
    settings = _settings(config, python)
    failed = [group for group in calls if group.failed]
    unread = [names for opened in openings for names in opened["unread"]] or [[]]
    whole = ("loads", "first_calls", "new_shapes", "overlapped", "crowded", "bound")
    return SessionStats(
        model=name,
        provider=settings.provider[0],
        asked=_first_device(opening["asked"]),
        threads=settings.threads[0],
        spins=settings.session_option.get("session.intra_op.allow_spinning") != "0",
        processes=len(openings),
        calls=sum(group.count for group in calls),
        total_ms=sum(group.total_s for group in calls) * 1e3,
        failed=sum(group.count for group in failed),
        failed_ms=sum(group.total_s for group in failed) * 1e3,
        load_ms=total(openings, "load_s") * 1e3,
        first_ms=total(openings, "first_s") * 1e3,
        between_ms=total(openings, "between_s") * 1e3,
        unreplayed=list(opening["unreplayed"]),
        kept=kept.folder.name,
        kept_files=kept.files,
        distinct_files=kept.distinct,
        kept_model=config.model == kept.folder / KEPT_MODEL,
        covered=kept.covered,
        python=python,
        config=settings,
        opened_at=opening["opened_at"],
        unread_outputs=[output for output in unread[0] if all(output in names for names in unread)],
        held_inputs=_mostly_held([check for opened in openings for check in opened["held"]]),
        **{key: int(total(openings, key)) for key in whole},  # type: ignore[arg-type]
    )


def _mostly_held(checks: list[tuple[list[str], int]]) -> list[str]:
    """Return the inputs that most calls repeated, given (repeated inputs, calls) of each check."""
    least = HELD_SHARE * sum(calls for _, calls in checks)
    names = dict.fromkeys(name for held, _ in checks for name in held)
    repeats = {name: [calls for held, calls in checks if name in held] for name in names}
    return [name for name, x in repeats.items() if len(x) >= MIN_CHECKS and sum(x) >= least]


def why_no_session(folder: Path) -> str:
    """Explain why no session was recorded, from the marker files that the recorder left."""
    if (fault := folder / startup.FAULT).exists():
        return f"The recorder could not work in it: {fault.read_text()}."
    if causes := unrecorded_notes(folder):
        return " ".join(causes)
    if native := [name for name in startup.NATIVE if (folder / name).exists()]:
        return (
            f"It uses {native[0]}, which calls the runtime from native code, where the recorder "
            "cannot see it. Profile its .onnx files with onnxprof MODEL."
        )
    if (folder / startup.IMPORTED).exists():
        return (
            "It imported onnxruntime, but did not get as far as using an InferenceSession. Give "
            "it arguments or requests that make it run a model."
        )
    if (folder / startup.STARTED).exists():
        return (
            "Its Python never imported onnxruntime. It may use another runtime, or run its "
            "models in another program, such as a server or a container. Run that one instead."
        )
    return (
        "No Python loaded the recorder. The command may not be a Python program, or may ignore "
        "PYTHONPATH, as python -I, -E and -S, sudo and containers do. Run Python directly, or use "
        "onnxprof.record() inside the program. For a program in another language, have the runtime "
        "write a trace, and give that to onnxprof report. The steps are in "
        "docs/guides/other-languages.md."
    )


def _settings(config: SessionConfig, python: str) -> Settings:
    """Return the settings that open a session as the recorded program did.

    `python` is the interpreter to use, or "" for the one that runs onnxprof.
    """
    options, provider = dict(config.session_options), short_name(config.provider.name)
    # Left to itself, the runtime takes every physical core, whatever this process may use.
    threads = int(options.pop("intra_op_num_threads", 0)) or psutil.cpu_count(logical=False) or 1
    level = options.get("graph_optimization_level", LEVELS["all"])
    opt = [name for name, spelling in LEVELS.items() if spelling == level]
    dropped = (*_WRITING, *["graph_optimization_level"] * len(opt))
    return Settings(
        provider=(provider,),
        threads=(threads,),
        opt=tuple(opt),
        session_option={key: text for key, text in options.items() if not key.startswith(dropped)},
        provider_option={} if is_cpu(provider) else dict(config.provider_options),
        env={key: text for key, text in config.env.items() if os.environ.get(key) != text},
        custom_ops=config.custom_ops,
        python=(python,) if python else (),
    )


def overridden(recorded: Settings, asked: Settings) -> Settings:
    """Return a program's recorded settings, with those that the user gave laid over them."""
    changes = {
        name: getattr(recorded, name) | value if name in KEYED else value
        for name in Settings.__struct_fields__
        if (value := getattr(asked, name)) != getattr(Settings(), name)
    }
    return replace(recorded, **changes)
