"""Reads the stacks that the recorder sampled."""

import ast
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path, PurePath
from typing import Any

from onnxprof.results.program import STANDARD, Function, Stack

# Past this many stacks, those with the least time are saved without their functions.
MAX_STACKS = 3_000
_INSTALLED = {"site-packages", "dist-packages"}


def _package(file: str, standard: str) -> str:
    parts = PurePath(file).parts
    if indices := [at for at, part in enumerate(parts[:-1]) if part in _INSTALLED]:
        return parts[indices[-1] + 1]
    return STANDARD if file.startswith(("<frozen", standard)) else ""


def read_stacks(
    folder: Path, logs: Iterable[str], models: Mapping[tuple[str, int], str]
) -> tuple[list[Function], list[Stack]]:
    """Read the Python call stacks that were sampled in a program, and the functions in them.

    `logs` names the event logs of the processes to include. `models` maps (log name, number of a
    session config in that log) to the model's name.
    """
    seconds: dict[Any, float] = defaultdict(float)
    packages: dict[str, str] = {}
    pids = {log.partition("-")[0] for log in logs}
    for path in sorted(path for pid in pids for path in folder.glob(f"{pid}-*.stacks")):
        known: list[Any] = []
        # A last line without a newline was cut off when its process died.
        for line in path.read_text().split("\n")[:-1]:
            new, counts, standard = ast.literal_eval(line)
            known += [(frames, work, models.get(name, name)) for frames, work, name in new]
            files = (frame[1] for frames, _, _ in new for frame in frames)
            packages |= {file: _package(file, standard) for file in files}
            for number, stack_s in counts.items():
                seconds[known[number]] += stack_s
    for stack in sorted(seconds, key=lambda stack: -seconds[stack])[MAX_STACKS:]:
        lost_s = seconds.pop(stack)
        seconds[(), *stack[1:]] += lost_s
    numbers: dict[tuple[str, str, int], int] = {}
    stacks = [
        Stack(
            [numbers.setdefault(frame[:3], len(numbers)) for frame in frames],
            [frame[3] for frame in frames],
            round(stack_s * 1e3, 2),
            work,
            name if isinstance(name, str) else "",
        )
        for (frames, work, name), stack_s in seconds.items()
    ]
    return [Function(name, file, line, packages[file]) for name, file, line in numbers], stacks
