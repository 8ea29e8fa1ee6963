"""Turns the inputs that the recorder kept into a folder that `--inputs` takes."""

import contextlib
import json
import math
import zipfile
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from onnxprof.inputs.sample_files import COUNTS_FILE
from onnxprof.inputs.samples import evenly
from onnxprof.inputs.sources.zoo import sha256
from onnxprof.profiler.program.events import Calls
from onnxprof.runtime.recorder.input_store import MAX_BYTES, MAX_FILES, TUNING_BYTES, TUNING_FILES
from onnxprof.runtime.recorder.values import read_sample

# Shapes count as the same within this `_distance`, which is about the width of a class.
NEAR = 0.2


@dataclass(frozen=True)
class Kept:
    folder: Path
    files: int
    # The share of the calls' time that was at shapes of which a sample was kept.
    covered: float
    # How many of the files differ from all the others.
    distinct: int = 0


def save_kept(
    classes: list[Calls], folder: Path, for_tuning: bool, hurry: Callable[[], bool]
) -> Kept:
    """Each file stands for the calls of its shapes, and for the nearest ones that have no file.

    Once there is a `hurry`, one file is enough.
    """
    known = [each for each in classes if each.shapes is not None]
    by_names: dict[frozenset[str], list[Calls]] = defaultdict(list)
    for each in known:
        by_names[frozenset(each.shapes or ())].append(each)
    # All the samples of one folder must hold the same inputs.
    chosen = max(by_names.values(), key=lambda calls: sum(c.total_s for c in calls), default=[])
    sizes = [file.stat().st_size for each in chosen for file in each.files] or [1]
    files, room = MAX_FILES, MAX_BYTES
    if for_tuning:
        files, room = files * TUNING_FILES, room * TUNING_BYTES
    most = max(min(files, room * len(sizes) // max(sum(sizes), 1)), 1)
    chosen.sort(key=lambda each: _size(each.shapes))
    saved: list[tuple[str, Calls]] = []
    contents = set()
    for file, calls in evenly([(file, each) for each in chosen for file in each.files], most):
        if saved and hurry():
            break
        # The last file of a program that was killed can be incomplete.
        with contextlib.suppress(ValueError):
            arrays, name = read_sample(file), f"{len(saved) + 1}.npz"
            folder.mkdir(parents=True, exist_ok=True)
            _save_npz(folder / name, arrays)
            saved.append((name, calls))
            contents.add(sha256(file))
    if not saved:
        return Kept(folder, 0, 0.0)
    counts = dict.fromkeys((name for name, _ in saved), 0.0)
    covered_s = 0.0
    for each in chosen:
        own = [name for name, calls in saved if calls is each]
        distances = [0.0] if own else [_distance(each.shapes, x.shapes) for _, x in saved]
        least = min(distances)
        names = own or [name for (name, _), x in zip(saved, distances, strict=True) if x == least]
        for name in names:
            counts[name] += each.count / len(names)
        covered_s += each.total_s if least < NEAR else 0
    (folder / COUNTS_FILE).write_text(json.dumps(counts, indent=1))
    succeeded_s = sum(each.total_s for each in classes if not each.failed)
    return Kept(folder, len(saved), covered_s / (succeeded_s or 1), len(contents))


def _size(shapes: dict[str, list[int]] | None) -> int:
    return sum(map(math.prod, (shapes or {}).values()))


def _distance(a: Any, b: Any) -> float:
    """The logarithm of the largest factor between an input's size in one and in the other."""
    logs = (math.log((math.prod(a[name]) + 1) / (math.prod(b[name]) + 1)) for name in a)
    return max(map(abs, logs), default=0.0)


def _save_npz(path: Path, arrays: dict[str, Any]) -> None:
    """`numpy.savez` would take an input named `file` for its own argument."""
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)
