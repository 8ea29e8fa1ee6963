"""Parses the recorder's logs, and gathers what the processes counted for each session config."""

import json
import os
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from onnxprof.runtime.recorder.input_store import SAMPLES

# One line of a log, with its counters' values under `counts`.
Event = dict[str, Any]

# What `recorder.describing` writes of a config, and the value of each part that it leaves out.
# It leaves out all of them for the configs past its limit.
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


@dataclass
class Calls:
    """One process's calls with about the same shapes. `shapes` is None if those are unknown."""

    shapes: dict[str, list[int]] | None
    count: int
    total_s: float
    files: list[Path]
    # Why its inputs were not kept.
    unkept: str = ""
    failed: bool = False


def read_logs(folder: Path) -> dict[str, list[Event]]:
    """Each process's events, by the name of its log. The first is about the process itself."""
    logs = {log.stem: _events(log) for log in sorted(folder.glob("*.events"))}
    return {name: events for name, events in logs.items() if events}


def _events(log: Path) -> list[Event]:
    """A last line without an end was cut off."""
    values = np.fromfile(log.with_suffix(".counters")).tolist()
    events = [json.loads(line) for line in log.read_text().split("\n")[:-1]]
    return [
        each | {"counts": dict(zip(each["counters"], values[each["place"] :], strict=False))}
        for each in events
    ]


def total(events: list[Event], counter: str) -> float:
    return float(sum(event["counts"][counter] for event in events))


def most_side_by_side(processes: list[Event]) -> int:
    """The most processes that were using the runtime at one time."""
    changes: Counter[float] = Counter()
    for process in processes:
        changes[process["zero"] + process["counts"]["first_at"]] += 1
        changes[process["zero"] + process["counts"]["last_at"]] -= 1
    return int(np.cumsum([0, *(changes[at] for at in sorted(changes))]).max())


def elapsed_s(processes: list[Event]) -> float:
    """How much of the program's own time went on the runtime, however many processes were in it.

    Each process is taken to spread its time evenly between its first use and its last.
    """
    spans = [
        (each["zero"] + first, each["zero"] + last, each["counts"]["inside_s"] / (last - first))
        for each in processes
        if (last := each["counts"]["last_at"]) > (first := each["counts"]["first_at"])
    ]
    moments = np.unique([span[:2] for span in spans])
    shares = np.zeros(max(len(moments) - 1, 0))
    for start, end, share in spans:
        during = slice(*np.searchsorted(moments, [start, end]))
        shares[during] = np.maximum(shares[during], share)
    return float(shares @ np.diff(moments))


def by_config(logs: dict[str, list[Event]], folder: Path) -> list[tuple[list[Event], list[Calls]]]:
    """For each config, its opening in each process, and its calls in all of them.

    An opening is the event that holds the config, with its process's `log`, `python` and `env`
    added, and the outputs that each kind of call left `unread`.
    The config that took the most time comes first.
    """
    files = _sample_files(folder)
    openings: dict[str, list[Event]] = defaultdict(list)
    classes: dict[str, list[Calls]] = defaultdict(list)
    for name, (process, *events) in logs.items():
        shared = _interpreter(process, _without_recorder(process["env"], folder))
        key_at: dict[int, str] = {}
        for event in events:
            if event["counts"] and "shapes" not in event:
                notes = [x for x in events if "unread" in x and x["config"] == event["place"]]
                own = {"log": name, "unread": [each["unread"] for each in notes]}
                opening = _CONFIG_DEFAULTS | event | shared | own
                key_at[event["place"]] = key = _identity(opening)
                openings[key].append(opening)
        for config_place, calls in _calls(events, files[name]):
            classes[key_at[config_place]].append(calls)

    def time_s(key: str) -> float:
        return sum(each.total_s for each in classes[key]) + total(openings[key], "load_s")

    return [(openings[key], classes[key]) for key in sorted(openings, key=time_s, reverse=True)]


def _interpreter(process: Event, env: dict[str, str]) -> Event:
    """If the process's own is gone, its runtime may still be there for the Python behind it."""
    if os.path.lexists(process["python"]):
        return {"python": process["python"], "env": env, "gone": False}
    if all(Path(each).exists() for each in (process["base"], *process["packages"])):
        paths = filter(None, [*dict.fromkeys(process["packages"]), env.get("PYTHONPATH")])
        env = env | {"PYTHONPATH": os.pathsep.join(paths)}
        return {"python": process["base"], "env": env, "gone": False}
    return {"python": sys.executable, "env": env, "gone": True}


def _identity(opening: Event) -> str:
    """Equal models in temporary files count as one, whatever those files were called."""
    parts = [opening[name] for name in _CONFIG_DEFAULTS if name not in ("temporary", "opened_at")]
    return json.dumps([opening["python"], *parts])


def _calls(events: list[Event], files: dict[int, list[Path]]) -> Iterator[tuple[int, Calls]]:
    """One process's classes of calls, each after the place of its config's counters."""
    unkept = {each["unkept"]: each["why"] for each in events if "unkept" in each}
    for event in events:
        place, counts = event["place"], event["counts"]
        if "shapes" in event and counts["calls"]:
            calls = Calls(event["shapes"], int(counts["calls"]), counts["total_s"], files[place])
            calls.unkept, calls.failed = unkept.get(place, ""), event["failed"]
            yield event["config"], calls


def _sample_files(folder: Path) -> dict[str, dict[int, list[Path]]]:
    """By the name of their log, and then by the place of their class. The earliest comes first."""
    files: dict[str, dict[int, list[Path]]] = defaultdict(lambda: defaultdict(list))
    for file in sorted((folder / SAMPLES).iterdir(), key=lambda f: int(f.name.split("_")[2])):
        log, place, _ = file.name.split("_")
        files[log][int(place)].append(file)
    return files


def _without_recorder(env: dict[str, str], folder: Path) -> dict[str, str]:
    """The environment as it was before the recorder's folder was put on PYTHONPATH."""
    paths = [each for each in env.get("PYTHONPATH", "").split(os.pathsep) if each != str(folder)]
    others = {key: text for key, text in env.items() if key != "PYTHONPATH"}
    return others | {"PYTHONPATH": os.pathsep.join(paths)} if any(paths) else others
