"""Defines `Workload`, which describes a model's inputs and builds them at any batch size."""

import math
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np
import oslex

from onnxprof.inputs.declared import Declared
from onnxprof.inputs.dimensions import Dimension
from onnxprof.results.case import Phase
from onnxprof.results.measurement import Input
from onnxprof.runtime.workers.script.arrays import as_records

SEQUENCE_ITEMS = 3
Array = np.ndarray[Any, Any]
WORDS = ("the", "quick", "model", "runs", "on", "Monday", "and", "every", "layer", "counts")


@dataclass(frozen=True)
class Fill:
    kind: Literal["normal", "below", "positions", "words", "constant", "state", "map"]
    description: str
    values: tuple[Any, ...] = ()


@dataclass(frozen=True)
class Guess:
    """Assumed sizes, such as a sequence length of 128, where the model and user give none."""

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
    sample_rate: int = 16_000
    # The sizes that the model's metadata or config files give, by the dimension's label.
    stated: tuple[tuple[str, int], ...] = ()


@dataclass(frozen=True)
class Point:
    """One combination of `--dim` sizes to benchmark, with a decoder's phase, such as "prefill"."""

    dims: tuple[tuple[str, int], ...] = ()
    phase: Phase = ""
    # The resolution of its images, as HEIGHTxWIDTH.
    size: str | None = None


@dataclass(frozen=True)
class Feed:
    """One model input's shape, and either a rule to generate it (`fill`) or the user's `data`."""

    declared: Declared
    axes: list[Dimension]
    # The batch axis holds the size for one sample.
    sizes: list[int]
    fill: Fill | None
    data: Any = None
    # What was guessed about the input that decides how much work is done.
    guessed: tuple[str, ...] = ()

    @property
    def batch_axis(self) -> int | None:
        return next((i for i, axis in enumerate(self.axes) if axis.role == "batch"), None)

    def shape(self, batch: int) -> list[int]:
        return [batch if i == self.batch_axis else size for i, size in enumerate(self.sizes)]

    def describe(self, batch: int) -> Input:
        name, dtype = self.declared.name, self.declared.dtype
        kind = "string" if dtype.kind == "O" else dtype.name
        kind = f"sequence of {kind}" if self.declared.sequence else kind
        kind = f"map to {kind}" if self.declared.keys else kind
        values = self.fill.description if self.fill else "your data"
        return Input(name, kind, self.shape(batch), values, _flags(self), self.guessed)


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
        """Return how many samples the user's data holds, which is 0 if all inputs are generated."""
        given = [feed for feed in self.feeds if feed.fill is None]
        arrays = [(f.data[0] if f.declared.sequence else f.data, f.batch_axis) for f in given]
        return max((1 if axis is None else array.shape[axis] for array, axis in arrays), default=0)

    def without_batch(self) -> "Workload":
        """Return the same workload with its batch axis turned into an ordinary fixed axis."""
        batch = self.fixed_batch or self.default_batch
        fixed, feeds = Dimension("fixed", size=batch), []
        for feed in self.feeds:
            axes = [fixed if axis.role == "batch" else axis for axis in feed.axes]
            feeds.append(replace(feed, axes=axes, sizes=feed.shape(batch)))
        return Workload(feeds, warnings=self.warnings, guess=self.guess)

    def shapes(self, batch: int) -> dict[str, list[int]]:
        return {feed.declared.name: feed.shape(batch) for feed in self.feeds}

    def size_bytes(self, batch: int) -> int:
        return sum(math.prod(f.shape(batch)) * f.declared.dtype.itemsize for f in self.feeds)

    def arrays(self, batch: int, seed: int = 0, distinct: bool = False) -> dict[str, Any]:
        """Build one call's input arrays. Another `seed` gives other values or user samples."""
        arrays: dict[str, Any] = {}
        # By name, so that two models get the same values in whatever order they declare them.
        names = sorted(feed.declared.name for feed in self.feeds)
        for feed in self.feeds:
            declared = feed.declared
            random = np.random.default_rng([seed, names.index(declared.name)])
            if feed.fill and feed.fill.kind == "map":
                items = [_generate_map(declared, feed.sizes[0], random)]
            elif feed.fill:
                items = [
                    _generate(feed.fill, declared.dtype, feed.shape(batch), random, distinct)
                    for _ in range(SEQUENCE_ITEMS if declared.sequence else 1)
                ]
            else:
                given = feed.data if declared.sequence else [feed.data]
                items = [_resample(part, feed.batch_axis, batch, seed, distinct) for part in given]
            arrays[declared.name] = items if declared.sequence else items[0]
        return arrays

    def describe(self, batch: int) -> list[Input]:
        return [feed.describe(batch) for feed in self.feeds]


def _resample(array: Any, axis: int | None, batch: int, seed: int, distinct: bool) -> Any:
    """Take `batch` of the user's samples along `axis`, and repeat them if there are too few."""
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


def arranged(values: tuple[Any, ...], dtype: np.dtype[Any], shape: list[int]) -> Array:
    """Reshape `values` to the trailing axes of `shape`, so that they broadcast to `shape`.

    For example, 6 values and the shape [8, 2, 3] give an array of shape [2, 3]. If no trailing axes
    have that many elements, the array is flat.
    """
    array = np.array(values, dtype)
    fitting = (shape[i:] for i in range(len(shape), -1, -1) if np.prod(shape[i:]) == array.size)
    return array.reshape(next(fitting, [-1]))


def _generate_map(declared: Declared, entries: int, random: np.random.Generator) -> Any:
    keys = random.permutation(declared.keys)[:entries].tolist()
    values = np.ones(len(keys), declared.dtype if declared.dtype.kind != "O" else str)
    return as_records(dict(zip(keys, values.tolist(), strict=True)))


def _generate(
    fill: Fill, dtype: np.dtype[Any], shape: list[int], random: np.random.Generator, distinct: bool
) -> Array:
    """Generate an input array by the rule `fill`. With `distinct`, a state is random, not zero."""
    array: Array
    if fill.kind == "normal" or (fill.kind == "state" and distinct):
        array = np.asarray(random.standard_normal(shape, np.float32))
        array *= fill.values[0] if fill.values else 1
    elif fill.kind == "state":
        array = np.zeros(shape, dtype)
    elif fill.kind == "below":
        array = random.integers(0, fill.values[0], shape, dtype)
    elif fill.kind == "words":
        array = random.choice(WORDS, shape)
    elif fill.kind == "positions" and shape:
        array = np.broadcast_to(fill.values[0] + np.arange(shape[-1]), shape)
    else:
        array = np.broadcast_to(arranged(fill.values, dtype, shape), shape)
    return np.asarray(array, dtype, order="C")
