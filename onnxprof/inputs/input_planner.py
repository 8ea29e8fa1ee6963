"""Works out a model's input shapes and values from its graph, the user's flags and user data."""

import copy
import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from onnxprof.errors import InputError, choices
from onnxprof.graph.model import Model
from onnxprof.inputs.declared import Declared, declared_inputs, defaulted_inputs, steering_inputs
from onnxprof.inputs.dimensions import STATE_INPUT, Dimension, assign_dimensions, resolution_sizes
from onnxprof.inputs.hints import stated_guesses
from onnxprof.inputs.values import InputFacts, given_fill, guess_fill
from onnxprof.inputs.workload import Feed, Guess, Point, Workload
from onnxprof.results.settings import Settings
from onnxprof.text import named

# A model with a state takes its signal in frames: 32 ms at 16 kHz.
STREAMING_SAMPLES = 512
GUESSES = (
    Guess(),
    *(Guess(image=size, volume=size // 4) for size in (256, 640, 512, 64, 32, 28)),
    *(Guess(sequence=size, samples=size) for size in (64, 16, 512)),
    *(Guess(samples=size) for size in (4096, 1024, 256)),
    Guess(channels=1),
    Guess(unknown_integer=0),
    Guess(size_value=None),
    Guess(trust_names=False),
    Guess(batched=False),
)


class InputPlanner:
    """Works out the shapes and values of a model's inputs. `data` is one sample, or empty."""

    def __init__(
        self, model: Model, settings: Settings, data: dict[str, Any], is_sized: bool = False
    ) -> None:
        """With `is_sized`, the model was exported at its --size, and has no axes to set."""
        self._graph, self._is_sized = model.graph, is_sized
        self._settings = settings
        self._defaulted = defaulted_inputs(model)
        self._declared = declared_inputs(model)
        names = [declared.name for declared in (*self._declared, *self._defaulted)]
        for flag, given in (("--shape", settings.shape), ("--value", settings.value)):
            for name in given:
                if name not in names:
                    raise InputError(f"{flag}: {name} is not an input. {choices(name, names)}")
                if name in data:
                    raise InputError(f"{name} is set by both {flag} and --inputs. Remove one.")
        self._take(data)
        names = [declared.name for declared in self._inputs]
        self._steering = steering_inputs(model.graph, names)
        self._streaming = any(named(name, STATE_INPUT) for name in names)
        self.roles = {
            axis.label: axis.role
            for axes in self._axes(Guess()).values()
            for axis in reversed(axes)
            if axis.size is None
        }
        self._stated = stated_guesses(model, self.roles)
        for name in settings.dim:
            if self.roles.get(name, "total") == "total":
                free = [label for label, role in self.roles.items() if role != "total"]
                raise InputError(f"--dim: {name} is not a dynamic dimension. {choices(name, free)}")

    def _take(self, data: dict[str, Any]) -> None:
        self.data, given = data, {*data, *self._settings.shape, *self._settings.value}
        # An optional input that the user's data leaves out is not made up.
        self._inputs = [x for x in self._declared if x.name in given or not (data and x.optional)]
        self._inputs += [x for x in self._defaulted if x.name in given]
        self._shapes = {name: list(shape) for name, shape in self._settings.shape.items()}
        for name, value in data.items():
            self._shapes[name] = list(np.shape(value[0] if isinstance(value, list) else value))

    def with_data(self, data: dict[str, Any]) -> "InputPlanner":
        """Return a copy of this planner that uses another sample, `data`, for the same inputs."""
        other = copy.copy(self)
        other._take(data)
        return other

    def without_data(self) -> "InputPlanner":
        """Return a planner that generates values in the shapes of the user's data."""
        other = copy.copy(self)
        other.data = {}
        return other

    @property
    def has_state(self) -> bool:
        """Return whether a call takes a state or a cache that an earlier call returned."""
        return self._streaming or "past" in self.roles.values()

    def _axes(self, guess: Guess) -> dict[str, list[Dimension]]:
        ranks = {name: len(shape) for name, shape in self._shapes.items()}
        return assign_dimensions(self._inputs, self._graph, ranks, guess.trust_names, guess.batched)

    def batches(self) -> tuple[int, ...]:
        """Return the batch sizes that the user gave with `--batch`, or with `--dim`."""
        dims = [sizes for name, sizes in self._settings.dim.items() if self.roles[name] == "batch"]
        if dims and (self._settings.batch or 0 in dims[0]):
            raise InputError("--dim names the batch axis. Give the sizes with --batch instead.")
        return dims[0] if dims else self._settings.batch

    def points(self) -> list[Point]:
        sizes = self._settings.size or [None]
        return [replace(point, size=size) for size in sizes for point in self._dim_points()]

    def _swept(self, axes: dict[str, list[Dimension]], point: Point) -> dict[str, int]:
        """Return the sizes that `--dim` and `--size` give to free axes, by their labels."""
        swept = dict(point.dims)
        if point.size and not self._is_sized:
            for label, side in resolution_sizes(axes, point.size).items():
                if swept.setdefault(label, side) != side:
                    raise InputError(f"{label} is set by both --dim and --size. Remove one.")
        return swept

    def _dim_points(self) -> list[Point]:
        swept = {n: sizes for n, sizes in self._settings.dim.items() if self.roles[n] != "batch"}
        grid = [tuple(zip(swept, at, strict=True)) for at in itertools.product(*swept.values())]
        set_roles = {self.roles[name] for name in swept}
        axes = self._axes(Guess())
        given_roles = {axis.role for name in self._shapes for axis in axes[name]}
        has_own_cache = "past" in given_roles or {"past", "sequence"} <= set_roles
        if has_own_cache or "past" not in self.roles.values():
            return [Point(dims) for dims in grid]
        decode = [Point(dims, "decode") for dims in grid]
        if "sequence" not in {self.roles[label] for label in self.roles if "encoder" not in label}:
            return decode
        prefill = [
            Point(tuple(dim for dim in dims if self.roles[dim[0]] != "past"), "prefill")
            for dims in grid
        ]
        return list(dict.fromkeys(prefill)) + ([] if "sequence" in given_roles else decode)

    def candidates(self, point: Point) -> Iterator[Workload]:
        """Yield guesses at the model's input shapes and values, the likeliest to run first."""
        seen = []
        axes = self._axes(Guess())
        batches = {
            size
            for name in self.data
            for axis, size in zip(axes[name], self._shapes[name], strict=False)
            if axis.role == "batch"
        }
        for guess in [*self._stated, *GUESSES]:
            # Data whose first axes disagree in length has no batch.
            guess = replace(guess, batched=False) if len(batches - {1}) > 1 else guess
            if guess.trust_names or not point.dims:
                workload = self.workload(point, guess)
                if (described := workload.describe(workload.default_batch)) not in seen:
                    seen.append(described)
                    yield workload

    def workload(self, point: Point, guess: Guess) -> Workload:
        if guess.samples is None:
            samples = STREAMING_SAMPLES if self._streaming else guess.sample_rate
            guess = replace(guess, samples=samples)
        axes = self._axes(guess)
        all_axes = list(itertools.chain(*axes.values()))
        known = self._known_sizes(axes, point, guess)
        sizes = _label_sizes(all_axes, known, point, guess)
        lengths = [sizes[a.label] for a in all_axes if a.role in ("sequence", "samples")]
        past = next((sizes[axis.label] for axis in all_axes if axis.role == "past"), 0)
        # With nothing free, a length most likely refers to the first input's second axis.
        lengths += [input_axes[1].size or 1 for input_axes in axes.values() if len(input_axes) > 1]
        feeds, swept = [], self._swept(axes, point)
        for declared in self._inputs:
            name = declared.name
            input_sizes = self._sizes(declared, axes[name], sizes, swept)
            fill = None
            guessed = [
                f"{axis.label}={size}"
                for axis, size in zip(axes[name], input_sizes, strict=True)
                if axis.role not in ("fixed", "batch", "total") and axis.label not in known
            ]
            if name in self._settings.value:
                fill = given_fill(declared, self._settings.value[name], input_sizes)
            elif name not in self.data:
                op = self._steering.get(name, "")
                facts = InputFacts(math.prod(input_sizes), lengths[0] if lengths else 1, past, op)
                fill = guess_fill(declared, self._graph, facts, guess)
                if fill.kind == "words":
                    guessed.append(f"the text of {name}")
                elif op:
                    guessed.append(f"the values of {name} (read by {op})")
            data = self.data.get(name)
            feeds.append(Feed(declared, axes[name], input_sizes, fill, data, tuple(guessed)))
        fixed = next((axis.size for axis in all_axes if axis.role == "batch" and axis.size), None)
        given = [
            self._shapes[feed.declared.name][feed.batch_axis]
            for feed in feeds
            if feed.declared.name in self._shapes and feed.batch_axis is not None
        ]
        if 0 in given:
            raise InputError("An input was given with a batch of 0. Give at least one sample.")
        # A file with a fixed batch takes the user's samples that many at a time.
        default = fixed if fixed and self.data else next(iter(given), fixed or 1)
        return Workload(feeds, default, fixed, guess=guess)

    def _known_sizes(
        self, axes: dict[str, list[Dimension]], point: Point, guess: Guess
    ) -> dict[str, int]:
        """Return the dynamic axis sizes set by the user, or else by model metadata or configs."""
        sizes = self._swept(axes, point)
        for name, shape in self._shapes.items():
            for axis, size in zip(axes[name], shape, strict=False):
                sizes.setdefault(axis.label, size)
        return dict(guess.stated) | sizes

    def _sizes(
        self,
        declared: Declared,
        axes: list[Dimension],
        sizes: dict[str, int],
        swept: dict[str, int],
    ) -> list[int]:
        chosen = [
            1 if axis.role == "batch" else sizes[axis.label] if axis.size is None else axis.size
            for axis in axes
        ]
        if (given := self._shapes.get(declared.name)) is None:
            return chosen
        # Each axis has the size that it must have, or its label if it may have any size.
        expected = [
            size if axis.role == "fixed" or axis.label in swept else axis.label
            for axis, size in zip(axes, chosen, strict=True)
        ]
        if len(given) != len(expected) or any(
            isinstance(needed, int) and size != needed
            for size, needed in zip(given, expected, strict=True)
        ):
            sweep = " and --size need" if self._settings.size else " and --dim need"
            raise InputError(
                f"{declared.name} was given the shape {given}, but the model"
                f"{sweep if swept else ' needs'} [{', '.join(map(str, expected))}]. "
                "Change the shape to match."
            )
        return [1 if axis.role == "batch" else n for axis, n in zip(axes, given, strict=True)]


def _label_sizes(
    axes: list[Dimension], known: dict[str, int], point: Point, guess: Guess
) -> dict[str, int]:
    """Return a size for each dynamic axis, by its name: from `known`, or else from `guess`."""
    sizes = dict(known)
    free = [axis for axis in axes if axis.size is None]
    sequences = (axis.label for axis in free if axis.role == "sequence")
    tokens = [label for label in sequences if "encoder" not in label.lower()]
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
