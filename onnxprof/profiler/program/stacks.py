"""Reads the stacks that the recorder sampled."""

import ast
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path, PurePath
from typing import Any

from onnxprof.results.program import STANDARD, Function, Stack

# Past this many, the lightest are saved without their functions.
MOST_STACKS = 3_000
_INSTALLED = {"site-packages", "dist-packages"}


def _package(file: str, standard: str) -> str:
    parts = PurePath(file).parts
    if places := [at for at, part in enumerate(parts[:-1]) if part in _INSTALLED]:
        return parts[places[-1] + 1]
    return STANDARD if file.startswith(("<frozen", standard)) else ""


def read_stacks(
    folder: Path, logs: Iterable[str], models: Mapping[tuple[str, int], str]
) -> tuple[list[Function], list[Stack]]:
    """Of the processes with these logs. `models` has the name for each log and place in it."""
    seconds: dict[Any, float] = Counter()  # type: ignore[assignment]
    packages: dict[str, str] = {}
    pids = {log.partition("-")[0] for log in logs}
    for path in sorted(each for pid in pids for each in folder.glob(f"{pid}-*.stacks")):
        known: list[Any] = []
        # A last line without an end was cut off.
        for line in path.read_text().split("\n")[:-1]:
            new, counts, standard = ast.literal_eval(line)
            known += [(places, work, models.get(name, name)) for places, work, name in new]
            packages |= {x[1]: _package(x[1], standard) for places, _, _ in new for x in places}
            for number, each_s in counts.items():
                seconds[known[number]] += each_s
    for stack in sorted(seconds, key=lambda each: -seconds[each])[MOST_STACKS:]:
        lost_s = seconds.pop(stack)
        seconds[(), *stack[1:]] += lost_s
    numbers: dict[tuple[str, str, int], int] = {}
    stacks = [
        Stack(
            [numbers.setdefault(place[:3], len(numbers)) for place in places],
            [place[3] for place in places],
            round(each_s * 1e3, 2),
            work,
            name if isinstance(name, str) else "",
        )
        for (places, work, name), each_s in seconds.items()
    ]
    return [Function(*each, packages[each[1]]) for each in numbers], stacks
