"""Reads a program's record: how each of its sessions was opened, and what it did."""

import re
import shutil
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from onnxprof.graph.names import Namer
from onnxprof.inputs.sources.file_names import name_of
from onnxprof.profiler.program.events import (
    Calls,
    Event,
    by_config,
    elapsed_s,
    most_side_by_side,
    read_logs,
    total,
)
from onnxprof.profiler.program.kept_inputs import Kept, save_kept
from onnxprof.profiler.program.process import Ending
from onnxprof.profiler.program.settings import program_settings
from onnxprof.profiler.program.stacks import read_stacks
from onnxprof.profiler.program.unrecorded import unrecorded_notes
from onnxprof.results.program import (
    FURTHER_MODELS,
    KEPT_MODEL,
    Function,
    Program,
    SessionStats,
    Stack,
)
from onnxprof.results.recording import Source
from onnxprof.runtime.devices.providers import CPU, NOT_A_DEVICE, provider_named, short_name
from onnxprof.runtime.recorder import startup
from onnxprof.runtime.recorder.input_store import FOR_TUNING
from onnxprof.runtime.recorder.session_description import MODELS
from onnxprof.runtime.session_config import SessionConfig


@dataclass(frozen=True)
class RecordedSession:
    """All the sessions with one config, over all processes."""

    # Its `model` is the file to replay, and means nothing if `source` has no file.
    config: SessionConfig
    stats: SessionStats
    calls: list[Calls]
    source: Source
    # Why it cannot be replayed, if it cannot.
    no_replay: str


@dataclass(frozen=True)
class Recorded:
    # The one that took the most time comes first.
    sessions: list[RecordedSession]
    inside_s: float
    elapsed_s: float
    recorder_s: float
    # The most processes that were using the runtime at one time.
    side_by_side: int
    fault: str
    # What the user should know of how the sessions were recorded.
    notes: list[str]
    functions: list[Function]
    stacks: list[Stack]

    def program(self, command: str, ending: Ending) -> Program:
        return Program(
            command=command,
            wall_ms=ending.seconds * 1e3,
            inside_ms=self.inside_s * 1e3,
            elapsed_ms=self.elapsed_s * 1e3,
            recorder_ms=self.recorder_s * 1e3,
            side_by_side=self.side_by_side,
            sessions=[session.stats for session in self.sessions],
            status=ending.status,
            stopped=ending.stopped,
            functions=self.functions,
            stacks=self.stacks,
        )


def read_recorded(
    folder: Path,
    kept: Path,
    progress: Callable[[str, float | None], None] = lambda *_: None,
    hurry: Callable[[], bool] = lambda: False,
) -> Recorded:
    """Read the recorder's folder, and save each session's kept inputs in a folder within `kept`."""
    logs = read_logs(folder)
    configs = by_config(logs, folder)
    if configs:
        progress("Saving the kept inputs", None)
    paths = {openings[0]["path"] for openings, _ in configs}
    names, folders = Namer(set(), "#"), Namer(set(), "-")
    sessions, notes, models = [], unrecorded_notes(folder), dict[tuple[str, int], str]()
    for openings, calls in configs:
        name = names.new(_name(openings[0], paths))
        target = kept / folders.new(re.sub(r"[^\w.-]+|^[.-]", "_", name.lower())[:60])
        inputs = save_kept(calls, target, (folder / FOR_TUNING).exists(), hurry)
        sessions.append(session := _session(name, openings, calls, folder / MODELS, inputs))
        models |= {(each["log"], each["place"]): name for each in openings}
        if openings[0]["gone"]:
            notes.append(
                f"The Python that ran {name} was removed with its runtime when the program ended, "
                "so onnxprof's own runtime stands in for it."
            )
        if openings[0]["relative"] and (file := session.source.file):
            notes.append(
                f"{name} was opened by a relative path before the recording began. It is taken to "
                f"be {file}, which is wrong if the working folder had changed."
            )
    processes = [events[0] for events in logs.values()]
    inside_s, recorder_s = total(processes, "inside_s"), total(processes, "recorder_s")
    fault = path.read_text() if (path := folder / startup.FAULT).exists() else ""
    times_s = inside_s, elapsed_s(processes), recorder_s
    sampled = read_stacks(folder, logs, models)
    return Recorded(sessions, *times_s, most_side_by_side(processes), fault, notes, *sampled)


def _name(opening: Event, paths: set[str]) -> str:
    """Different files of one name are told apart by their folders."""
    if path := opening["path"] or opening["temporary"]:
        name = name_of(Path(path))
        clashes = any(name_of(Path(other)) == name for other in paths - {path, ""})
        return f"{Path(path).parent.name}/{name}" if clashes else name
    return "from bytes" if opening["copy"] else FURTHER_MODELS


def _session(
    name: str, openings: list[Event], calls: list[Calls], copies: Path, kept: Kept
) -> RecordedSession:
    """Saves its model beside its kept inputs, if that had no lasting file."""
    opening = openings[0]
    file, why_no_file = _model_file(opening, copies, kept.folder)
    config = _config(opening, file or Path())
    stats = _stats(name, config, openings, calls, kept)
    source = Source(name, opening["path"] or opening["temporary"], str(file or ""))
    no_replay = why_no_file if stats.calls else "the program never called it"
    return RecordedSession(config, stats, calls, source, no_replay)


def _model_file(opening: Event, copies: Path, target: Path) -> tuple[Path | None, str]:
    """The file to replay, or else why there is none."""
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
    name: str, config: SessionConfig, openings: list[Event], calls: list[Calls], kept: Kept
) -> SessionStats:
    opening = openings[0]
    same_python = Path(opening["python"]).parent == Path(sys.executable).parent
    python = "" if same_python else opening["python"]
    settings = program_settings(config, python)
    failed = [each for each in calls if each.failed]
    unread = [names for each in openings for names in each["unread"]]
    whole = ("loads", "first_calls", "new_shapes", "overlapped", "crowded", "bound")
    return SessionStats(
        model=name,
        provider=settings.provider[0],
        asked=_first_device(opening["asked"]),
        threads=settings.threads[0],
        spins=settings.session_option.get("session.intra_op.allow_spinning") != "0",
        processes=len(openings),
        calls=sum(each.count for each in calls),
        total_ms=sum(each.total_s for each in calls) * 1e3,
        failed=sum(each.count for each in failed),
        failed_ms=sum(each.total_s for each in failed) * 1e3,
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
        unread_outputs=[x for x in (unread or [[]])[0] if all(x in each for each in unread)],
        **{key: int(total(openings, key)) for key in whole},  # type: ignore[arg-type]
    )


def why_no_session(folder: Path) -> str:
    """What the marks that the recorder left say about a program that opened no session."""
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
        "write a trace, and give that to onnxprof report; docs/other-languages.md has the steps."
    )
