"""Chooses the inference calls whose inputs are saved to disk, within time and size limits."""

from __future__ import annotations

import math
import random
from dataclasses import dataclass, field
from pathlib import Path
from time import perf_counter
from typing import Any

from .log import Log
from .values import arrays_of, write_sample

SAMPLES = "samples"
# A file with one of these names in the recorder's folder changes which calls are kept.
FOR_TUNING, KEEP_NONE = "for-tuning", "keep-none"
# A recording for tuning may keep this many times as many files, and as many bytes.
TUNING_FILES, TUNING_BYTES = 16, 4
# For one model. Its first sample is kept even if it is larger, up to MAX_SAMPLE_BYTES.
MAX_FILES, MAX_BYTES = 128, 128_000_000
MAX_SAMPLE_BYTES = 256_000_000
# For all models and processes together.
MAX_TOTAL_BYTES, MAX_TOTAL_FILES = 1_000_000_000, 4_000
# The share of the program's time that may go on keeping inputs.
TIME_SHARE = 0.008
# Nor may that take more than this share of the model's own time, plus these seconds.
MODEL_SHARE, EXTRA_S = 0.02, 0.02
# A write that takes longer than this, and than TIME_SHARE of its call, is made ever more rarely.
SLOW_WRITE_S = 0.001
# Other processes' files are only counted again after this many bytes or files.
RECOUNT_BYTES, RECOUNT_FILES = 16_000_000, 64


@dataclass
class ShapeClass:
    """A group of calls whose input sizes are all within about a fifth of each other."""

    # The index of its counters in the log.
    place: int
    # The call count at which inputs are next offered to be kept. Infinite for failed calls.
    due: float
    # The size of each kept file.
    files: dict[Path, int] = field(default_factory=dict)


class Keeper:
    """Saves a model's inputs to disk: the first call of each `ShapeClass`, then a random few."""

    wants_all, _file_factor, _byte_factor = False, 1, 1

    def __init__(self, log: Log, sequences: list[str]) -> None:
        self._log, self._sequences = log, sequences
        self.classes: list[ShapeClass] = []
        # The program's own random numbers must not change.
        self._random = random.Random(0)
        self._written, self._spent_s, self._last_s, self._not_before = 0, 0.0, 0.0, 0.0
        self._uncounted, self._full = math.inf, False

    def offer(self, shape_class: ShapeClass, feed: Any, call_s: float, allowed_s: float) -> None:
        """Save a call's inputs, unless the total time spent on saving would exceed `allowed_s`."""
        calls = self._log.counters[shape_class.place]
        # As in reservoir sampling, the chance that a call is kept falls as the calls mount up.
        shape_class.due = calls + self._random.expovariate(self._room() / calls)
        model_s = sum(self._log.counters[group.place + 1] for group in self.classes)
        allowed_s = min(allowed_s, MODEL_SHARE * model_s + EXTRA_S)
        # Most of the time is held back for shapes that are yet to come.
        allowed_s /= 4 if shape_class.files else 1
        if self._written and self._spent_s + self._last_s > allowed_s:
            return
        all_calls = sum(self._log.counters[group.place] for group in self.classes)
        if all_calls < self._not_before:
            return
        start = perf_counter()
        self._keep(shape_class, feed, int(all_calls))
        self._last_s = perf_counter() - start
        self._spent_s += self._last_s
        is_slow = self._last_s > max(SLOW_WRITE_S, TIME_SHARE * call_s)
        self._not_before = 2 * all_calls if is_slow else 0

    def _room(self) -> int:
        return max(MAX_FILES // len(self.classes), 1)

    def _keep(self, shape_class: ShapeClass, feed: Any, number: int) -> None:
        try:
            arrays = arrays_of(feed, self._sequences)
            size = sum(array.nbytes for array in arrays.values())
            if size > MAX_SAMPLE_BYTES:
                raise ValueError(f"a call's inputs take over {MAX_SAMPLE_BYTES // 10**6} MB")
            self._check_total(size)
            # The number of the call puts the files in order.
            path = self._log.folder / SAMPLES / f"{self._log.name}_{shape_class.place}_{number}"
            self._written += 1
            write_sample(path, arrays)
        except Exception as error:
            shape_class.due = math.inf
            self._log.add((), unkept=shape_class.place, why=str(error))
            return
        if len(shape_class.files) >= self._room():
            self._drop(shape_class)
        shape_class.files[path] = size
        self._trim()

    def _check_total(self, size: int) -> None:
        self._uncounted += max(size / RECOUNT_BYTES, 1 / RECOUNT_FILES)
        if self._uncounted >= 1:
            self._uncounted, sizes = 0, list(map(_size, (self._log.folder / SAMPLES).iterdir()))
            self._full = (
                sum(sizes) + size > MAX_TOTAL_BYTES * self._byte_factor
                or len(sizes) >= MAX_TOTAL_FILES * self._file_factor
            )
        if self._full:
            raise ValueError("other inputs had used up the room for them")

    def _drop(self, shape_class: ShapeClass) -> None:
        path = self._random.choice(list(shape_class.files))
        del shape_class.files[path]
        path.unlink()

    def _trim(self) -> None:
        """Delete files of saved inputs until their number and total size are within the limits.

        Each is taken from the `ShapeClass` with the most files, or in a tie the least total call
        time.
        """
        while True:
            sizes = [size for group in self.classes for size in group.files.values()]
            fits = sum(sizes) <= MAX_BYTES * self._byte_factor
            if len(sizes) < 2 or (fits and len(sizes) <= MAX_FILES * self._file_factor):
                return
            self.wants_all = False
            counters = self._log.counters
            self._drop(max(self.classes, key=lambda c: (len(c.files), -counters[c.place + 1])))


class TuningKeeper(Keeper):
    """Saves the inputs of every call for `tune`, and only a random sample once the limits are hit.

    The limits are on files and bytes. Unlike `Keeper`, it has no limit on the time spent saving.
    """

    wants_all, _file_factor, _byte_factor = True, TUNING_FILES, TUNING_BYTES

    def offer(self, shape_class: ShapeClass, feed: Any, call_s: float, allowed_s: float) -> None:
        calls = sum(self._log.counters[group.place] for group in self.classes)
        if not self.wants_all:
            chance = max(sum(len(group.files) for group in self.classes), 1) / calls
            skipped = self._random.expovariate(chance)
            shape_class.due = self._log.counters[shape_class.place] + skipped
        self._keep(shape_class, feed, int(calls))

    def _room(self) -> int:
        return MAX_FILES * TUNING_FILES + 1


class NoKeeper(Keeper):
    def offer(self, shape_class: ShapeClass, feed: Any, call_s: float, allowed_s: float) -> None:
        shape_class.due = math.inf


def keeper_for(log: Log, sequences: list[str]) -> Keeper:
    if (log.folder / FOR_TUNING).exists():
        return TuningKeeper(log, sequences)
    return (NoKeeper if (log.folder / KEEP_NONE).exists() else Keeper)(log, sequences)


def _size(path: Path) -> int:
    """Return a file's size, or 0 if another process has just removed it."""
    try:
        return path.stat().st_size
    except FileNotFoundError:
        return 0
