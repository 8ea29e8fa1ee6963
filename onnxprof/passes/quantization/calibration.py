"""Runs a model on the calibration set, and keeps statistics of its tensors."""

import pickle
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from onnxprof.passes.editor import Editor
from onnxprof.runtime.workers.script.arrays import load_arrays

# Of each tensor, about this many positions are kept whole, or fewer if they hold too many values.
POSITIONS, MAX_VALUES, MIN_POSITIONS = 512, 2**16, 64
# A tensor's name, and its channels: 0 for a convolution's, or else the size of its last axis.
Key = tuple[str, int]


@dataclass(frozen=True)
class TensorStats:
    """What a tensor held on the calibration set. Each array has a column for each channel."""

    # With a row for each call.
    lowest: Any
    highest: Any
    mean: Any
    # With a row for each of some random positions, and how many positions a call had on average.
    values: Any
    positions: float

    @property
    def magnitudes(self) -> Any:
        """Return the largest absolute value of each channel in each call."""
        return np.maximum(self.highest, -self.lowest)


def calibrated(editor: Editor, keys: Iterable[Key]) -> dict[Key, TensorStats]:
    """Return calibration statistics for the tensors in `keys`, and for any that are cached.

    Only the tensors that no earlier pass has calibrated are measured.
    """
    file = Path(editor.context.cache, "seen.pickle") if editor.context.cache else None
    if "seen" not in editor.shared:
        editor.shared["seen"] = pickle.loads(file.read_bytes()) if file and file.exists() else {}
    seen: dict[Key, TensorStats] = editor.shared["seen"]
    if editor.context.samples and (missing := sorted(set(keys) - seen.keys())):
        seen |= _observed(editor, missing)
        if file:
            (partial := file.with_suffix(".partial")).write_bytes(pickle.dumps(seen))
            partial.replace(file)
    return seen


def _observed(editor: Editor, keys: list[Key]) -> dict[Key, TensorStats]:
    """Run the calibration samples, and return statistics of the tensors in `keys`.

    The statistics are computed inside the graph, so the tensors are not all in memory at once.
    """
    samples, random = editor.context.samples, np.random.default_rng(0)
    picks = editor.constant(random.integers(0, 2**40, max(POSITIONS // len(samples), 8)))
    outputs = []
    for name, width in keys:
        x = editor.add("Reshape", name, [-1, width] if width else [0, 0, -1])
        axes = [0] if width else [0, 2]
        outputs += [editor.reduce(f"Reduce{op}", x, axes, 1) for op in ("Min", "Max", "Mean")]
        shape = editor.add("Shape", x)
        places = editor.add("Mod", picks, editor.add("Gather", shape, np.int64(axes[-1])))
        outputs += [editor.add("Gather", x, places, axis=axes[-1]), shape]
    session = editor.session(outputs)
    calls: list[list[tuple[Any, ...]]] = [[] for _ in keys]
    for file in samples:
        results = session.run(None, load_arrays(Path(file)))
        for index, kept in enumerate(calls):
            *reduced, values, shape = results[5 * index : 5 * index + 5]
            values = np.moveaxis(values, 1, -1).reshape(-1, shape[1])
            most = min(max(MAX_VALUES // shape[1], MIN_POSITIONS), POSITIONS)
            values = random.permutation(values)[: -(-most // len(samples))]
            kept.append((*(x.reshape(1, -1) for x in reduced), values, [shape.prod() / shape[1]]))
    seen = {}
    for key, kept in zip(keys, calls, strict=True):
        joined = (np.concatenate(parts) for parts in zip(*kept, strict=True))
        finite = (np.nan_to_num(x, posinf=0, neginf=0) for x in joined)
        lowest, highest, means, values, counts = finite
        mean = np.average(means, 0, counts)
        seen[key] = TensorStats(lowest, highest, mean, values, counts.mean())
    return seen
