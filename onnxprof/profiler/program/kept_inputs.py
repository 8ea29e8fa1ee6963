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
from onnxprof.profiler.program.events import RecordedCalls
from onnxprof.runtime.recorder.input_store import MAX_BYTES, MAX_FILES, TUNING_BYTES, TUNING_FILES
from onnxprof.runtime.recorder.values import read_sample

# Shapes count as the same within this `_distance`, which the recorder's groups of calls also span.
NEAR = 0.2


@dataclass(frozen=True)
class KeptInputs:
    folder: Path
    files: int = 0
    # The share of the calls' time that was at shapes of which a sample was kept.
    covered: float = 0.0
    # How many of the files differ from all the others.
    distinct: int = 0


def save_kept(
    groups: list[RecordedCalls], folder: Path, for_tuning: bool, hurry: Callable[[], bool]
) -> KeptInputs:
    """Save the inputs recorded for a model as .npz files, and how many calls each file stands for.

    A call whose inputs were not recorded is counted under the files with the nearest shapes. Saving
    stops early, after at least one file, once `hurry()` returns True.
    """
    by_names: dict[frozenset[str], list[RecordedCalls]] = defaultdict(list)
    for group in groups:
        if group.shapes is not None:
            by_names[frozenset(group.shapes)].append(group)
    # All the samples of one folder must hold the same inputs.
    chosen = max(by_names.values(), key=lambda alike: sum(g.total_s for g in alike), default=[])
    chosen.sort(key=lambda group: sum(map(math.prod, (group.shapes or {}).values())))
    samples = [(file, group) for group in chosen for file in group.files]
    total_bytes = sum(file.stat().st_size for file, _ in samples)
    most_files, most_bytes = MAX_FILES, MAX_BYTES
    if for_tuning:
        most_files, most_bytes = MAX_FILES * TUNING_FILES, MAX_BYTES * TUNING_BYTES
    most_files = max(min(most_files, most_bytes * len(samples) // max(total_bytes, 1)), 1)
    saved: dict[str, RecordedCalls] = {}
    contents = set()
    for file, group in evenly(samples, most_files):
        if saved and hurry():
            break
        # The last file of a program that was killed can be incomplete.
        with contextlib.suppress(ValueError):
            arrays, name = read_sample(file), f"{len(saved) + 1}.npz"
            folder.mkdir(parents=True, exist_ok=True)
            _save_npz(folder / name, arrays)
            saved[name] = group
            contents.add(sha256(file))
    if not saved:
        return KeptInputs(folder)
    counts, covered_s = dict.fromkeys(saved, 0.0), 0.0
    for group in chosen:
        own = {name: 0.0 for name in saved if saved[name] is group}
        distances = own or {name: _distance(group.shapes, saved[name].shapes) for name in saved}
        least = min(distances.values())
        nearest = [name for name, distance in distances.items() if distance == least]
        for name in nearest:
            counts[name] += group.count / len(nearest)
        covered_s += group.total_s if least < NEAR else 0
    (folder / COUNTS_FILE).write_text(json.dumps(counts, indent=1))
    succeeded_s = sum(group.total_s for group in groups if not group.failed)
    return KeptInputs(folder, len(saved), covered_s / (succeeded_s or 1), len(contents))


def _distance(a: Any, b: Any) -> float:
    """Return the log of the largest factor by which an input's size differs between two calls."""
    logs = (math.log((math.prod(a[name]) + 1) / (math.prod(b[name]) + 1)) for name in a)
    return max(map(abs, logs), default=0.0)


def _save_npz(path: Path, arrays: dict[str, Any]) -> None:
    """Save arrays as `numpy.savez` does, but also allow an input that is named `file`."""
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)
