"""A workload: everything about a model's inputs but the batch size."""

import itertools
import math
import shlex
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from onnxprof.errors import InputError, choices
from onnxprof.model.model import Model
from onnxprof.prepare.declared import Declared, declared_inputs, steering_inputs
from onnxprof.prepare.dimensions import STATE_INPUT, Dimension, assign_dimensions
from onnxprof.prepare.values import MILD, SAMPLE_RATE, Fill, generate, given_fill, guess_fill
from onnxprof.results.case import Phase
from onnxprof.results.recording import Input
from onnxprof.results.settings import Settings

SEQUENCE_ITEMS = 3
# A model with a state takes its signal in frames: 32 ms at 16 kHz.
STREAMING_SAMPLES = 512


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


GUESSES = (
    Guess(),
    *(Guess(image=size, volume=size // 4) for size in (256, 640, 512, 64, 32, 28)),
    *(Guess(sequence=size, samples=size) for size in (64, 16, 512)),
    *(Guess(samples=size) for size in (4096, 1024, 256)),
    Guess(channels=1),
    Guess(unknown_integer=0),
    Guess(trust_names=False),
    Guess(batched=False),
)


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
        batch = self.fixed_batch or 1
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
        return Workload(feeds, warnings=self.warnings)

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
        f"--dim {shlex.quote(f'{axis.label}={size}')}": None
        for axis, size in zip(feed.axes, feed.sizes, strict=True)
        if axis.role not in ("fixed", "batch", "total")
    }
    if feed.fill.kind == "constant":
        flags[f"--value {shlex.quote(feed.declared.name + '=V')}"] = None
    return " ".join(flags) or "--inputs FILE.npz (its size is fixed)"


class InputPlanner:
    """Makes a model's workloads from its graph, the user's flags and the user's data."""

    def __init__(self, model: Model, settings: Settings, data: dict[str, Any]) -> None:
        self._graph = model.graph
        self._settings = settings
        self._data = data
        self._inputs = declared_inputs(model)
        names = [each.name for each in self._inputs]
        for flag, given in (("--shape", settings.shape), ("--value", settings.value)):
            for name in given:
                if name not in names:
                    raise InputError(f"{flag}: {name} is not an input. {choices(name, names)}")
                if name in data:
                    raise InputError(f"{name} is set by both {flag} and --inputs. Drop one.")
        self._shapes = {name: list(shape) for name, shape in settings.shape.items()}
        for name, value in data.items():
            self._shapes[name] = list(np.shape(value[0] if isinstance(value, list) else value))
        self._steering = steering_inputs(model.graph, names)
        self._streaming = any(STATE_INPUT.search(name) for name in names)
        self.roles = {
            axis.label: axis.role
            for axes in self._axes(Guess()).values()
            for axis in reversed(axes)
            if axis.size is None
        }
        for name in settings.dim:
            if self.roles.get(name, "total") == "total":
                free = [label for label, role in self.roles.items() if role != "total"]
                raise InputError(f"--dim: {name} is not a free dimension. {choices(name, free)}")

    def _axes(self, guess: Guess) -> dict[str, list[Dimension]]:
        ranks = {name: len(shape) for name, shape in self._shapes.items()}
        return assign_dimensions(self._inputs, self._graph, ranks, guess.trust_names, guess.batched)

    def batches(self) -> tuple[int, ...]:
        """The batch sizes asked for, by `--batch` or by the batch axis's own name."""
        named = [sizes for name, sizes in self._settings.dim.items() if self.roles[name] == "batch"]
        if named and (self._settings.batch or 0 in named[0]):
            raise InputError("--dim names the batch axis. Give the sizes with --batch instead.")
        return named[0] if named else self._settings.batch

    def points(self) -> list[Point]:
        swept = {n: sizes for n, sizes in self._settings.dim.items() if self.roles[n] != "batch"}
        grid = [tuple(zip(swept, at, strict=True)) for at in itertools.product(*swept.values())]
        set_roles = {self.roles[name] for name in swept}
        axes = self._axes(Guess())
        given_roles = {axis.role for name in self._shapes for axis in axes[name]}
        if "past" not in self.roles.values() or "past" in given_roles:
            return [Point(dims) for dims in grid]
        if {"past", "sequence"} <= set_roles:
            return [Point(dims) for dims in grid]
        decode = [Point(dims, "decode") for dims in grid]
        if "sequence" not in {self.roles[label] for label in self.roles if "encoder" not in label}:
            return decode
        prefill = [
            Point(tuple(dim for dim in dims if self.roles[dim[0]] != "past"), "prefill")
            for dims in grid
        ]
        return list(dict.fromkeys(prefill)) + ([] if "sequence" in given_roles else decode)

    def candidates(self, point: Point) -> Iterator[tuple[Guess, Workload]]:
        """Plausible workloads, the likeliest first."""
        seen = []
        for guess in GUESSES:
            if guess.trust_names or not point.dims:
                workload = self.workload(point, guess)
                if (described := workload.describe(workload.default_batch)) not in seen:
                    seen.append(described)
                    yield guess, workload

    def workload(self, point: Point, guess: Guess) -> Workload:
        if guess.samples is None:
            guess = replace(guess, samples=STREAMING_SAMPLES if self._streaming else SAMPLE_RATE)
        axes = self._axes(guess)
        sizes = self._label_sizes(axes, point, guess)
        all_axes = [axis for own in axes.values() for axis in own]
        lengths = [sizes[a.label] for a in all_axes if a.role in ("sequence", "samples")]
        past = next((sizes[axis.label] for axis in all_axes if axis.role == "past"), 0)
        # With nothing free, a length most likely refers to the first input's second axis.
        lengths += [own[1].size or 1 for own in axes.values() if len(own) > 1]
        feeds, steering = [], []
        for each in self._inputs:
            own = self._sizes(each, axes[each.name], sizes, point)
            fill = None
            if each.name in self._settings.value:
                fill = given_fill(each, self._settings.value[each.name], own)
            elif each.name not in self._data:
                length = lengths[0] if lengths else 1
                unknown = guess.unknown_integer
                fill = guess_fill(each, self._graph, math.prod(own), length, past, unknown)
                if op := self._steering.get(each.name):
                    fill = MILD if fill.kind == "normal" else fill
                    steering.append(f"{each.name} (read by {op})")
            feeds.append(Feed(each, axes[each.name], own, fill, self._data.get(each.name)))
        fixed = next((axis.size for axis in all_axes if axis.role == "batch" and axis.size), None)
        given = [
            self._shapes[feed.declared.name][feed.batch_axis]
            for feed in feeds
            if feed.declared.name in self._shapes and feed.batch_axis is not None
        ]
        if 0 in given:
            raise InputError("An input was given with a batch of 0. Give at least one sample.")
        # A file with a fixed batch takes the user's samples that many at a time.
        default = fixed if fixed and self._data else next(iter(given), fixed or 1)
        warning = (
            f"The work depends on the guessed values of {', '.join(steering)}. "
            "Set them with --value or --inputs."
        )
        return Workload(feeds, default, fixed, [warning] if steering else [])

    def _label_sizes(
        self, axes: dict[str, list[Dimension]], point: Point, guess: Guess
    ) -> dict[str, int]:
        """The user's sizes, which other inputs with the same labels follow, then the guesses."""
        sizes = dict(point.dims)
        for name, shape in self._shapes.items():
            for axis, size in zip(axes[name], shape, strict=False):
                sizes.setdefault(axis.label, size)
        free = [axis for own in axes.values() for axis in own if axis.size is None]
        tokens = [
            a.label for a in free if a.role == "sequence" and "encoder" not in a.label.lower()
        ]
        for axis in free:
            if axis.role not in ("batch", "past", "total"):
                sizes.setdefault(axis.label, getattr(guess, axis.role))
        # Decoding adds one token to a cache that holds the prompt.
        prompt = sizes[tokens[0]] if tokens else guess.sequence
        if point.phase == "decode":
            sizes |= dict.fromkeys(tokens, 1)
        past = 0
        for axis in free:
            if axis.role == "past":
                past = sizes.setdefault(axis.label, prompt if point.phase == "decode" else 0)
        total = past + (sizes[tokens[0]] if tokens else 1)
        return {axis.label: total for axis in free if axis.role == "total"} | sizes

    def _sizes(
        self, each: Declared, axes: list[Dimension], sizes: dict[str, int], point: Point
    ) -> list[int]:
        own = [
            1 if axis.role == "batch" else sizes[axis.label] if axis.size is None else axis.size
            for axis in axes
        ]
        if (given := self._shapes.get(each.name)) is None:
            return own
        swept = dict(point.dims)
        settled = [axis.role == "fixed" or axis.label in swept for axis in axes]
        if len(given) != len(own) or any(
            fixed and a != b for fixed, a, b in zip(settled, given, own, strict=True)
        ):
            expected = [
                size if f else a.label for a, size, f in zip(axes, own, settled, strict=True)
            ]
            raise InputError(
                f"{each.name} was given the shape {given}, but the model"
                f"{' and --dim' if swept else ''} need [{', '.join(map(str, expected))}]. "
                "Change the shape to match."
            )
        return [1 if axis.role == "batch" else n for axis, n in zip(axes, given, strict=True)]
