"""A workload: everything about a model's inputs but the batch size."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import oslex

from onnxprof.inputs.declared import Declared
from onnxprof.inputs.dimensions import Dimension
from onnxprof.inputs.values import SAMPLE_RATE, Fill, generate
from onnxprof.results.case import Phase
from onnxprof.results.measurement import Input

SEQUENCE_ITEMS = 3


@dataclass(frozen=True)
class Guess:
    """Sizes by role, and the other choices, for whatever the file and the user leave open."""

    sequence: int = 128
    image: int = 224
    volume: int = 32
    channels: int = 3
    samples: int | None = None
    unknown_integer: int = 1
    trust_names: bool = True
    batched: bool = True
    # For an input whose values are the size of a result. None treats it like any other.
    size_value: int | None = 640
    sample_rate: int = SAMPLE_RATE
    # The sizes that the model's metadata or config files give, by the dimension's label.
    stated: tuple[tuple[str, int], ...] = ()


@dataclass(frozen=True)
class Point:
    """One point of a `--dim` sweep, and for a decoder one of its two phases."""

    dims: tuple[tuple[str, int], ...] = ()
    phase: Phase = ""


@dataclass(frozen=True)
class Feed:
    declared: Declared
    axes: list[Dimension]
    # The batch axis holds the size for one sample.
    sizes: list[int]
    fill: Fill | None
    data: Any = None
    # As in `Input`.
    guessed: tuple[str, ...] = ()

    @property
    def batch_axis(self) -> int | None:
        return next((i for i, axis in enumerate(self.axes) if axis.role == "batch"), None)

    def shape(self, batch: int) -> list[int]:
        return [batch if i == self.batch_axis else size for i, size in enumerate(self.sizes)]


@dataclass(frozen=True)
class Workload:
    feeds: list[Feed]
    # The batch to run when none is asked for, and the one that the file insists on, if it does.
    default_batch: int = 1
    fixed_batch: int | None = None
    warnings: list[str] = field(default_factory=list)
    guess: Guess = Guess()

    @property
    def batch_axes(self) -> dict[str, int]:
        return {f.declared.name: axis for f in self.feeds if (axis := f.batch_axis) is not None}

    @property
    def given_samples(self) -> int:
        """How many samples the user's own data holds. 0 if all inputs are generated."""
        given = [feed for feed in self.feeds if feed.fill is None]
        arrays = [(f.data[0] if f.declared.sequence else f.data, f.batch_axis) for f in given]
        return max((1 if axis is None else array.shape[axis] for array, axis in arrays), default=0)

    def without_batch(self) -> "Workload":
        """The same inputs, with what was taken for a fixed batch axis as an ordinary one."""
        batch = self.fixed_batch or self.default_batch
        feeds = [
            replace(
                feed,
                axes=[
                    Dimension("fixed", size=batch) if a.role == "batch" else a for a in feed.axes
                ],
                sizes=feed.shape(batch),
            )
            for feed in self.feeds
        ]
        return Workload(feeds, warnings=self.warnings, guess=self.guess)

    def shapes(self, batch: int) -> dict[str, list[int]]:
        return {feed.declared.name: feed.shape(batch) for feed in self.feeds}

    def size_bytes(self, batch: int) -> int:
        return sum(math.prod(f.shape(batch)) * f.declared.dtype.itemsize for f in self.feeds)

    def arrays(self, batch: int, seed: int = 0, distinct: bool = False) -> dict[str, Any]:
        """The same values every time. Each `seed` gives other ones, or the user's next samples."""
        arrays: dict[str, Any] = {}
        # By name, so that two models get the same values in whatever order they declare them.
        names = sorted(feed.declared.name for feed in self.feeds)
        for feed in self.feeds:
            each = feed.declared
            random = np.random.default_rng([seed, names.index(each.name)])
            if feed.fill:
                items = [
                    generate(feed.fill, each.dtype, feed.shape(batch), random, distinct)
                    for _ in range(SEQUENCE_ITEMS if each.sequence else 1)
                ]
            else:
                given = feed.data if each.sequence else [feed.data]
                items = [_resample(item, feed.batch_axis, batch, seed, distinct) for item in given]
            arrays[each.name] = items if each.sequence else items[0]
        return arrays

    def describe(self, batch: int) -> list[Input]:
        return [
            Input(
                name=feed.declared.name,
                dtype=("sequence of " if feed.declared.sequence else "")
                + ("string" if feed.declared.dtype.kind == "O" else feed.declared.dtype.name),
                shape=feed.shape(batch),
                values=feed.fill.description if feed.fill else "your data",
                flags=_flags(feed),
                guessed=feed.guessed,
            )
            for feed in self.feeds
        ]


def _resample(array: Any, axis: int | None, batch: int, seed: int, distinct: bool) -> Any:
    """The user's samples, repeated if there are too few."""
    if axis is None:
        return array
    count = array.shape[axis]
    samples = [np.take(array, [(seed * batch + i) % count], axis) for i in range(batch)]
    if distinct:
        samples = [np.roll(sample, i // count) for i, sample in enumerate(samples)]
    return np.concatenate(samples, axis)


def _flags(feed: Feed) -> str:
    if feed.fill is None:
        return "--inputs"
    flags = {
        f"--dim {oslex.quote(f'{axis.label}={size}')}": None
        for axis, size in zip(feed.axes, feed.sizes, strict=True)
        if axis.role not in ("fixed", "batch", "total")
    }
    if feed.fill.kind == "constant":
        flags[f"--value {oslex.quote(feed.declared.name + '=V')}"] = None
    return " ".join(flags) or "--inputs FILE.npz (its size is fixed)"
