"""Parses the event logs that `onnxprof run` collects from a program's processes.

Events are grouped by *config*, which is a model with its session options.
"""

import json
import os
import sys
from collections import Counter, defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from onnxprof.runtime.recorder.input_store import SAMPLES

# One line of a log, with its counters' values under `counts`.
Event = dict[str, Any]

# The parts of a config, with the value that each has if the recorder's `session_description` leaves
# it out. All are left out once a process has more configs than the recorder's limit.
_CONFIG_DEFAULTS: Event = {
    "path": "",
    "stamp": [],
    "copy": "",
    "temporary": "",
    "opened_at": "",
    "relative": False,
    "asked": [],
    "providers": [],
    "provider_options": {},
    "options": {},
    "entries": {},
    "custom_ops": {},
    "unreplayed": {},
}


@dataclass(frozen=True)
class RecordedCalls:
    """The calls that one process made to one model with about the same input shapes."""

    # None if the recorder could not read them.
    shapes: dict[str, list[int]] | None
    count: int
    total_s: float
    files: list[Path]
    # Why no inputs of these calls were kept.
    unkept: str = ""
    failed: bool = False


def read_logs(folder: Path) -> dict[str, list[Event]]:
    """Return each process's events by log name. The first event describes the process itself."""
    logs = {log.stem: _events(log) for log in sorted(folder.glob("*.events"))}
    return {name: events for name, events in logs.items() if events}


def _events(log: Path) -> list[Event]:
    values = np.fromfile(log.with_suffix(".counters")).tolist()
    # A last line without a newline was cut off when its process died.
    events = [json.loads(line) for line in log.read_text().split("\n")[:-1]]
    for event in events:
        event["counts"] = dict(zip(event["counters"], values[event["place"] :], strict=False))
    return events


def total(events: list[Event], counter: str) -> float:
    return float(sum(event["counts"][counter] for event in events))


def _span(process: Event) -> tuple[float, float]:
    """Return the times at which a process first and last used the runtime."""
    zero, counts = process["zero"], process["counts"]
    return zero + counts["first_at"], zero + counts["last_at"]


def most_side_by_side(processes: list[Event]) -> int:
    """Return the largest number of processes that were using the runtime at one time."""
    changes = Counter(start for start, _ in map(_span, processes))
    changes.subtract(end for _, end in map(_span, processes))
    return int(np.cumsum([0, *(changes[at] for at in sorted(changes))]).max())


def elapsed_s(processes: list[Event]) -> float:
    """Return the wall time during which any process was loading or calling a model.

    Each process is taken to spread its time evenly between its first use and its last.
    """
    spans = [(*_span(process), process["counts"]["inside_s"]) for process in processes]
    spans = [(start, end, inside_s) for start, end, inside_s in spans if end > start]
    moments = np.unique([span[:2] for span in spans])
    shares = np.zeros(max(len(moments) - 1, 0))
    for start, end, inside_s in spans:
        during = slice(*np.searchsorted(moments, [start, end]))
        shares[during] = np.maximum(shares[during], inside_s / (end - start))
    return float(shares @ np.diff(moments))


def by_config(
    logs: dict[str, list[Event]], folder: Path
) -> list[tuple[list[Event], list[RecordedCalls]]]:
    """Group the logged events by config (a model with its session options), the slowest first.

    Return (openings, calls) for each config. An opening is the event that a process logged on
    loading the model. It gains that process's `log`, `python` and `env`. It also gains `unread`,
    the outputs that its calls did not ask for, and `held`, the inputs that calls repeated.
    """
    files = _sample_files(folder)
    openings: dict[str, list[Event]] = defaultdict(list)
    calls: dict[str, list[RecordedCalls]] = defaultdict(list)
    for name, (process, *events) in logs.items():
        shared = _interpreter(process, _without_recorder(process["env"], folder))
        unkept = {event["unkept"]: event["why"] for event in events if "unkept" in event}
        key_at: dict[int, str] = {}
        for event in events:
            place, counts = event["place"], event["counts"]
            if counts and "shapes" not in event:
                notes = [note for note in events if note.get("config") == place]
                own = {key: [x[key] for x in notes if key in x] for key in ("unread", "held")}
                opening = _CONFIG_DEFAULTS | event | shared | own | {"log": name}
                key_at[place] = key = _identity(opening)
                openings[key].append(opening)
            elif "shapes" in event and counts["calls"]:
                count, kept = int(counts["calls"]), files[name][place]
                why, failed = unkept.get(place, ""), event["failed"]
                group = RecordedCalls(event["shapes"], count, counts["total_s"], kept, why, failed)
                calls[key_at[event["config"]]].append(group)

    def time_s(key: str) -> float:
        return sum(group.total_s for group in calls[key]) + total(openings[key], "load_s")

    return [(openings[key], calls[key]) for key in sorted(openings, key=time_s, reverse=True)]


def _interpreter(process: Event, env: dict[str, str]) -> Event:
    """Choose the Python with which to profile a recorded process's models again.

    It is the process's own executable if that still exists, else the base Python of its virtual
    environment, else the one that runs onnxprof.
    """
    if os.path.lexists(process["python"]):
        return {"python": process["python"], "env": env, "gone": False}
    if all(Path(path).exists() for path in (process["base"], *process["packages"])):
        paths = filter(None, [*dict.fromkeys(process["packages"]), env.get("PYTHONPATH")])
        env = env | {"PYTHONPATH": os.pathsep.join(paths)}
        return {"python": process["base"], "env": env, "gone": False}
    return {"python": sys.executable, "env": env, "gone": True}


def _identity(opening: Event) -> str:
    """Return a key that is equal for equal configs, whatever their temporary files were called."""
    parts = [opening[name] for name in _CONFIG_DEFAULTS if name not in ("temporary", "opened_at")]
    return json.dumps([opening["python"], *parts])


def _sample_files(folder: Path) -> dict[str, dict[int, list[Path]]]:
    """Return the files of recorded model inputs, as `files[log name][call group]`, in call order.

    A call group is the calls to one model with about the same input shapes.
    """
    files: dict[str, dict[int, list[Path]]] = defaultdict(lambda: defaultdict(list))
    for file in sorted((folder / SAMPLES).iterdir(), key=lambda f: int(f.name.split("_")[2])):
        log, place, _ = file.name.split("_")
        files[log][int(place)].append(file)
    return files


def _without_recorder(env: dict[str, str], folder: Path) -> dict[str, str]:
    """Return the environment as it was before the recorder's folder was put on PYTHONPATH."""
    paths = [path for path in env.get("PYTHONPATH", "").split(os.pathsep) if path != str(folder)]
    others = {key: text for key, text in env.items() if key != "PYTHONPATH"}
    return others | {"PYTHONPATH": os.pathsep.join(paths)} if any(paths) else others
