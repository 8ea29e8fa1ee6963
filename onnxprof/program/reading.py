"""Reads the recorder's files, and adds up the processes' counts for each model."""

import json
import os
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from onnxprof.recorder import startup
from onnxprof.recorder.keeping import SAMPLES


class Description(msgspec.Struct, frozen=True):
    """What `recorder.describing` wrote. Everything is empty for the setups past its limit."""

    path: str = ""
    stamp: list[int] = []
    copy: str = ""
    temporary: str = ""
    relative: bool = False
    asked: list[str] = []
    providers: list[str] = []
    provider_options: dict[str, dict[str, str]] = {}
    options: dict[str, str] = {}
    entries: dict[str, str] = {}
    custom_ops: dict[str, str] = {}
    unreplayed: dict[str, str] = {}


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


@dataclass
class Setup:
    """A model with its options, over all processes."""

    description: Description
    python: str
    env: dict[str, str]
    counts: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    classes: list[Calls] = field(default_factory=list)
    processes: int = 0

    @property
    def total_s(self) -> float:
        return sum(each.total_s for each in self.classes)


@dataclass
class Recorded:
    setups: list[Setup]
    inside_s: float
    recorder_s: float
    # The most processes that were using the runtime at one time.
    side_by_side: int
    fault: str


def read_recorded(folder: Path) -> Recorded:
    """The setups come with the one that took the most time first."""
    setups: dict[bytes, Setup] = {}
    files: dict[tuple[str, int], list[Path]] = defaultdict(list)
    for file in sorted((folder / SAMPLES).iterdir(), key=lambda f: int(f.name.split("_")[2])):
        process, place, _ = file.name.split("_")
        files[process, int(place)].append(file)
    totals: dict[str, float] = defaultdict(float)
    changes: Counter[float] = Counter()
    for log in sorted(folder.glob("*.events")):
        if not (events := _events(log)):
            continue
        counts = events[0]["counts"]
        for key in ("inside_s", "recorder_s"):
            totals[key] += counts[key]
        changes[events[0]["zero"] + counts["first_at"]] += 1
        changes[events[0]["zero"] + counts["last_at"]] -= 1
        _add_process(setups, events, folder, lambda place, name=log.stem: files[name, place])
    ranked = sorted(setups.values(), key=lambda each: -each.total_s - each.counts["load_s"])
    running = np.cumsum([0, *(changes[at] for at in sorted(changes))])
    fault = path.read_text() if (path := folder / startup.FAULT).exists() else ""
    return Recorded(ranked, totals["inside_s"], totals["recorder_s"], int(running.max()), fault)


def _events(log: Path) -> list[dict[str, Any]]:
    """Each with its counters' values under `counts`. A last line without an end was cut off."""
    values = np.fromfile(log.with_suffix(".counters")).tolist()
    events = [json.loads(line) for line in log.read_text().split("\n")[:-1]]
    return [
        each | {"counts": dict(zip(each["counters"], values[each["place"] :], strict=False))}
        for each in events
    ]


def _add_process(
    setups: dict[bytes, Setup], events: list[dict[str, Any]], folder: Path, files: Any
) -> None:
    python, env = events[0]["python"], events[0]["env"]
    paths = [each for each in env.pop("PYTHONPATH", "").split(os.pathsep) if each != str(folder)]
    env |= {"PYTHONPATH": os.pathsep.join(paths)} if any(paths) else {}
    own: dict[int, Setup] = {}
    unkept = {each["unkept"]: each["why"] for each in events if "unkept" in each}
    for event in events[1:]:
        place, counts = event["place"], event["counts"]
        if "shapes" in event:
            calls = Calls(event["shapes"], int(counts["calls"]), counts["total_s"], files(place))
            calls.unkept, calls.failed = unkept.get(place, ""), event["failed"]
            own[event["setup"]].classes += [calls] if calls.count else []
        elif counts:
            description = msgspec.convert(event, Description)
            key = msgspec.json.encode([python, msgspec.structs.replace(description, temporary="")])
            setup = own[place] = setups.setdefault(key, Setup(description, python, env))
            setup.processes += 1
            for name, value in counts.items():
                setup.counts[name] += value


def why_no_session(folder: Path) -> str:
    """What the marks that the recorder left say about a program that opened no session."""
    if (fault := folder / startup.FAULT).exists():
        return f"The recorder could not work in it: {fault.read_text()}."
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
        "onnxprof.record() inside the program."
    )
