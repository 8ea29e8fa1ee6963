"""Batches the user's samples into inference calls, and chooses which calls to time."""

import hashlib
import itertools
import math
import tempfile
from collections import defaultdict
from collections.abc import Sequence, Set
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from onnxprof.errors import InputError
from onnxprof.inputs.workload import Workload
from onnxprof.runtime.workers.script.arrays import save_arrays
from onnxprof.text import some

# With more calls than this, evenly spaced ones stand for the rest.
MAX_CALLS = 2_000
# However slow the model is, this many calls are timed: the two extremes, and four between them.
MIN_TIMED = 6
# A file's place among the files, and a sample's place along that file's batch axis.
Row = tuple[int, int]


@dataclass(frozen=True)
class UserSample:
    """One sample from the user: its arrays by input name, converted to the inputs' dtypes."""

    name: str
    arrays: dict[str, Any]
    calls: float = 1.0
    # The arrays that are no input, such as labels. One that only pickle could read is None.
    extras: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Call:
    name: str
    # The samples in the call. They are repeated if they are fewer than `batch`.
    rows: tuple[Row, ...]
    # None for a whole file, exactly as it was given.
    batch: int | None
    weight: float


class Samples:
    """The user's sample files. Model inputs that a file lacks are filled with generated values."""

    def __init__(self, given: list[UserSample], workloads: list[Workload], scratch: Path) -> None:
        self._given, self._workloads = given, workloads
        self._counts = [workload.given_samples for workload in workloads]
        self.count, self.files = sum(self._counts), len(given)
        self.batches_differ = len(set(self._counts)) > 1
        self._folder = Path(tempfile.mkdtemp(dir=scratch))
        self._files: dict[tuple[tuple[Row, ...], int | None], Path] = {}

    def calls(
        self, batch: int | None, only: Set[Row] | None = None, most: int = MAX_CALLS
    ) -> list[Call]:
        """Group the samples into at most `most` inference calls of up to `batch` samples each.

        `only` selects samples by (file, row). Nothing is padded, so a batch has samples of one
        shape.
        """
        files = [
            Call(given.name, tuple((file, row) for row in range(count)), None, given.calls)
            for file, (given, count) in enumerate(zip(self._given, self._counts, strict=True))
        ]
        rows = [row for file in files for row in file.rows if only is None or row in only]
        whole = [file for file in files if only is None or only >= set(file.rows)]
        as_given = set(self._counts) == {batch} and len(rows) == len(whole) * self._counts[0]
        if batch is None or as_given or not self._workloads[0].batch_axes:
            return evenly(whole, most)
        keys = list(map(_batching_key, self._workloads))
        alike: dict[object, list[Row]] = defaultdict(list)
        for row in rows:
            alike[keys[row[0]]].append(row)
        parts = [same[i : i + batch] for same in alike.values() for i in range(0, len(same), batch)]
        return [self._batch(part, batch) for part in evenly(sorted(parts), most)]

    @cached_property
    def distinct_rows(self) -> set[Row]:
        """Return the (file, row) index of each sample, leaving out duplicate samples."""
        firsts: dict[bytes, Row] = {}
        for file, workload in enumerate(self._workloads):
            feeds = [feed for feed in workload.feeds if not feed.fill]
            for row in range(self._counts[file]):
                digest = hashlib.blake2b()
                for feed in feeds:
                    axis = feed.batch_axis
                    data = feed.data if axis is None else _stacked([(feed.data, row)], axis)
                    for array in data if isinstance(data, list) else [data]:
                        is_text = array.dtype.kind == "O"
                        digest.update(repr(array.tolist()).encode() if is_text else array.tobytes())
                firsts.setdefault(digest.digest(), (file, row))
        return set(firsts.values())

    def _batch(self, rows: list[Row], batch: int) -> Call:
        names = []
        for file, of_file in itertools.groupby(rows, lambda row: row[0]):
            places = [row for _, row in of_file]
            part = f"{places[0]}" if len(places) == 1 else f"{places[0]}:{places[-1] + 1}"
            names.append(self._given[file].name + f"[{part}]" * (len(places) < self._counts[file]))
        weight = sum(self._given[file].calls for file, _ in rows) / batch
        return Call(some(names), tuple(rows), batch, weight)

    def _workload(self, call: Call) -> Workload:
        return self._workloads[call.rows[0][0]]

    def shapes(self, call: Call) -> dict[str, list[int]]:
        return self._workload(call).shapes(call.batch or len(call.rows))

    def size_bytes(self, call: Call) -> int:
        return self._workload(call).size_bytes(call.batch or len(call.rows))

    def shape_texts(self, calls: list[Call]) -> list[str]:
        """Return a text such as "input_ids 1×128" for each call, naming the shapes that vary.

        If all the calls have the same shapes, those are shown.
        """
        shapes = [self.shapes(call) for call in calls]
        # Inputs whose shapes always agree, such as ids and their mask, are named once.
        by_sizes: dict[object, str] = {}
        for name in shapes[0]:
            by_sizes.setdefault(tuple(tuple(call.get(name, ())) for call in shapes), name)
        names = list(by_sizes.values())
        varying = [name for name in names if any(s.get(name) != shapes[0][name] for s in shapes)]

        def text(name: str, shape: list[int]) -> str:
            return f"{name} {'×'.join(map(str, shape)) or 'scalar'}"

        shown = varying or names
        return ["; ".join(text(n, call[n]) for n in shown if n in call) for call in shapes]

    def arrays(self, call: Call) -> dict[str, Any]:
        workload = self._workload(call)
        if call.batch is None:
            given = {feed.declared.name: feed.data for feed in workload.feeds if not feed.fill}
            return workload.arrays(len(call.rows)) | given
        rows = list(itertools.islice(itertools.cycle(call.rows), call.batch))
        arrays = workload.arrays(call.batch)
        for position, feed in enumerate(workload.feeds):
            if not feed.fill and feed.batch_axis is not None:
                parts = [(self._workloads[file].feeds[position].data, at) for file, at in rows]
                arrays[feed.declared.name] = _stacked(parts, feed.batch_axis)
        return arrays

    def extras(self, rows: Sequence[Row]) -> dict[str, Any]:
        """Return the labels and other non-input arrays of some samples, stacked into a batch."""
        parts: dict[str, list[Any]] = defaultdict(list)
        for file, row in rows:
            count = self._counts[file]
            for name, array in self._given[file].extras.items():
                if isinstance(array, np.ndarray):
                    parts[name].append(array[row] if array.shape[:1] == (count,) else array)
        return {k: np.stack(v) for k, v in parts.items() if len({x.shape for x in v}) == 1}

    def check_labels(self, name: str) -> None:
        for file, count in zip(self._given, self._counts, strict=True):
            shape = np.shape(file.extras[name])
            if count > 1 and shape and shape[0] != count:
                raise InputError(
                    f"{file.name} has {count:,} samples, but {shape[0]:,} rows in {name}. Give a "
                    "label for each sample."
                )

    def file(self, call: Call) -> Path:
        if (key := (call.rows, call.batch)) not in self._files:
            self._files[key] = self._folder / f"{len(self._files)}.npz"
            save_arrays(self._files[key], self.arrays(call))
        return self._files[key]


def _stacked(parts: list[tuple[Any, int]], axis: int) -> Any:
    if isinstance(parts[0][0], list):
        items = range(len(parts[0][0]))
        return [_stacked([(data[item], row) for data, row in parts], axis) for item in items]
    rows = [np.take(data, [row % data.shape[axis]], axis) for data, row in parts]
    return np.concatenate(rows, axis)


def _batching_key(workload: Workload) -> object:
    """Return what samples must share to be batched: their shapes, and any unbatched values."""
    key: list[object] = []
    for feed in workload.feeds:
        arrays = [] if feed.fill else feed.data if feed.declared.sequence else [feed.data]
        key.append(tuple(feed.sizes))
        key += [tuple(array.ravel().tolist()) if feed.batch_axis is None else 0 for array in arrays]
    return tuple(key)


def evenly(items: list[Any], most: int) -> list[Any]:
    """Return up to `most` of the items, evenly spaced."""
    count = min(len(items), most)
    return [items[index * len(items) // count] for index in range(count)]


def timed_weights(weights: Sequence[float], costs: Sequence[float], most: int) -> list[float]:
    """Choose up to `most` calls whose weighted mean time stands for that of all the calls.

    `weights` says how often each call occurs, and `costs` roughly how long it takes. Return new
    weights that sum to 1, with 0 for a call that is not chosen. The fastest and slowest calls are
    always chosen. The others are grouped by cost, and one typical call gets each group's weight.
    """
    shares, cost = np.array(weights) / math.fsum(weights), np.array(costs)
    if len(shares) <= most:
        return list(map(float, shares))
    order = np.argsort(cost, kind="stable")
    middle = order[1:-1]
    # Bands get an equal part of the calls and of the time, so that a costly tail is not lumped in.
    spent = shares[middle] * cost[middle]
    sizes = shares[middle] / shares[middle].sum() + spent / (spent.sum() or 1)
    band = ((np.cumsum(sizes) - sizes / 2) / sizes.sum() * (most - 2)).astype(int)
    timed = np.zeros(len(shares))
    for members in [order[:1], order[-1:], *(middle[band == number] for number in np.unique(band))]:
        mean = np.average(cost[members], weights=shares[members])
        timed[members[np.argmin(abs(cost[members] - mean))]] = shares[members].sum()
    return list(map(float, timed))
