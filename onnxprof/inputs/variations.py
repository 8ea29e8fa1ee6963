"""Makes test inputs of varied sizes and magnitudes, to check that a graph rewrite is exact.

Each dynamic axis is set to 0, to 1, and to sizes below and above those of the other axes. Axes are
changed singly and also in groups, since a model may require several axes to have the same size.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx

from onnxprof.graph.graph import Graph
from onnxprof.inputs.declared import declared_in, steering_inputs
from onnxprof.inputs.dimensions import Dimension, assign_dimensions
from onnxprof.inputs.option_variations import Arrays
from onnxprof.inputs.samples import evenly
from onnxprof.text import named, some

# An input's name, and the index of one of its axes.
Axis = tuple[str, int]
Sizes = dict[Axis, int]

# Sizes are varied from a call that is no larger than this, which keeps the test quick. The sizes
# for images and sound leave something after the usual strides.
SMALL_SIZE, SMALL_SIZES = 8, {"image": 64, "volume": 16, "samples": 2048}
ROWS = 3
# An axis grows to at most this many times its size, which bounds the memory of a call.
MAX_GROWTH = 8
# A model with a hundred inputs has only this many of its axes varied by themselves.
MAX_AXES = 24
# The second saturates a Sigmoid or a Tanh, and the third overflows an Exp.
SCALES = (0.001, 30, 1000)
# An input that steers one of these can only choose among values that exist. One that steers any
# other operator may be a size, and would then ask for gigabytes if it were scaled up.
_CHOOSING = ("If", "NonZero", "Unique", "Compress", "NonMaxSuppression", "Slice")


@dataclass(frozen=True)
class Variation:
    # What is varied, in words that follow "with".
    name: str
    feed: Arrays


class Variations:
    """Derives test inputs from the `usual` inputs, and keeps those that the model accepts.

    `runs` is a callback that runs the model on some inputs and returns whether it succeeded.
    """

    def __init__(
        self, model: onnx.ModelProto, graph: Graph, usual: Arrays, runs: Callable[[Variation], bool]
    ) -> None:
        self._graph, self._usual, self._runs = graph, usual, runs
        inputs = [x for x in declared_in(model, graph) if isinstance(usual.get(x.name), np.ndarray)]
        ranks = {declared.name: usual[declared.name].ndim for declared in inputs}
        self._free: dict[Axis, Dimension] = {
            (name, index): dimension
            for name, dimensions in assign_dimensions(inputs, graph, ranks, True, True).items()
            for index, dimension in enumerate(dimensions[: ranks[name]])
            if dimension.role != "fixed"
        }
        self._masks = [name for name in ranks if _is_padding_mask(name, usual[name])]
        self.free_axes = len(self._free)

    def small(self) -> Variation | None:
        """Return small test inputs that the model accepts, with a batch above 1 if possible."""
        usual = self._sizes(self._usual)
        batch = {dimension.label for dimension in self._free.values() if dimension.role == "batch"}
        rows = [axis for axis, dimension in self._free.items() if dimension.label in batch]
        # Axes of one size may be tied, so they shrink alike.
        limits: dict[int, int] = defaultdict(int)
        for axis in usual.keys() - rows:
            limit = SMALL_SIZES.get(self._free[axis].role, SMALL_SIZE)
            limits[usual[axis]] = max(limits[usual[axis]], limit)
        choices = [
            {axis: min(size or ROWS, factor * limits[size]) for axis, size in usual.items()}
            | dict.fromkeys(rows, count)
            for factor in (1, 4, max([1, *usual.values()]))
            for count in (ROWS, 1)
        ]
        for sizes in dict.fromkeys(tuple(sizes.items()) for sizes in (*choices, usual)):
            feed = self._resized(self._usual, self._with_totals(dict(sizes)))
            shapes = some([f"{name} of shape {list(np.shape(x))}" for name, x in feed.items()])
            if self._runs(variation := Variation(shapes, feed)):
                return variation
        return None

    def of_sizes(self, feed: Arrays) -> Iterator[Variation]:
        """Yield copies of `feed` with dynamic axes resized, if the model accepts them."""
        sizes, tried = self._sizes(feed), list[Sizes]()
        # The groups that took another size, other than a 1 that may have been broadcast.
        resizable = set[tuple[Axis, ...]]()
        for group in self._groups(sizes, resizable):
            for size in self._other_sizes(group[0], sizes):
                changed = self._with_totals(sizes | dict.fromkeys(group, size))
                # The runtime's Concat skips an empty input without checking its shape, so a model
                # can seem to take a 0 for an axis that is tied to another.
                if changed in (sizes, *tried) or not (size or group in resizable):
                    continue
                tried.append(changed)
                axes = some([f"axis {index} of {name}" for name, index in group])
                variation = Variation(f"a size of {size} for {axes}", self._resized(feed, changed))
                if self._runs(variation):
                    resizable.update([group] if size > 1 else ())
                    yield variation

    def of_values(self, feed: Arrays) -> Iterator[Variation]:
        """Yield copies of `feed` with values multiplied by a factor, in all inputs or in just one.

        Copies that the model rejects are skipped.
        """
        names = [name for name, array in feed.items() if _has_scale(name, array)]
        nodes = [replace(n, op="Identity") if n.op in _CHOOSING else n for n in self._graph.nodes]
        sizing = steering_inputs(replace(self._graph, nodes=nodes), names)
        for scale in SCALES:
            safe = [name for name in names if scale < 1 or name not in sizing]
            singly = [(name,) for name in evenly(safe, MAX_AXES // len(SCALES))]
            for group in filter(None, dict.fromkeys([tuple(safe), *singly])):
                scaled = feed | {name: _scaled(feed[name], scale) for name in group}
                variation = Variation(f"the values of {some(group)} times {scale:g}", scaled)
                if self._runs(variation):
                    yield variation

    def of_padding(self, feed: Arrays) -> Iterator[Variation]:
        """Yield a copy of `feed` with its padding on the left, if it has any and is accepted."""
        padded = [name for name in self._masks if (feed[name] != feed[name][:, ::-1]).any()]
        flipped = feed | {name: feed[name][:, ::-1].copy() for name in padded}
        if padded and self._runs(left := Variation(f"{some(padded)} padded on the left", flipped)):
            yield left

    def _sizes(self, feed: Arrays) -> Sizes:
        return {(name, index): feed[name].shape[index] for name, index in self._free}

    def _groups(self, sizes: Sizes, resizable: set[tuple[Axis, ...]]) -> Iterator[tuple[Axis, ...]]:
        """Yield sets of dynamic axes to resize: each axis alone, then those of one name or size.

        While it iterates, the caller adds to `resizable` each set whose new size the model
        accepted. Axes that could not be resized alone are then also tried together.
        """
        axes = [axis for axis in sizes if self._free[axis].role != "total"]
        yield from ((axis,) for axis in evenly(axes, MAX_AXES))
        groups: dict[Hashable, list[Axis]] = defaultdict(list)
        for axis in axes:
            label, size, index = self._free[axis].label, sizes[axis], axis[1]
            for key in (label, size, (size, index), (size, index, (axis,) in resizable)):
                groups[key].append(axis)
        yield from dict.fromkeys(tuple(group) for group in groups.values() if len(group) > 1)

    def _other_sizes(self, axis: Axis, sizes: Sizes) -> list[int]:
        is_batch = self._free[axis].role == "batch"
        peers = [n for x, n in sizes.items() if (self._free[x].role == "batch") == is_batch]
        smaller = min((n for n in peers if n > 2), default=2) // 2 + 1
        larger = min(max(peers) * 3 // 2, MAX_GROWTH * max(sizes[axis], SMALL_SIZE))
        return [max(larger, sizes[axis] + 2), smaller, 1, 0]

    def _with_totals(self, sizes: Sizes) -> Sizes:
        """Return `sizes` with a decoder's mask length set to cache length plus new tokens."""
        first = {self._free[axis].role: size for axis, size in reversed(sizes.items())}
        total = first.get("past", 0) + first.get("sequence", 1)
        return sizes | {axis: total for axis in sizes if self._free[axis].role == "total"}

    def _resized(self, feed: Arrays, sizes: Mapping[Axis, int]) -> Arrays:
        feed, random = dict(feed), np.random.default_rng(0)
        for (name, index), size in sizes.items():
            feed[name] = _with_size(feed[name], index, size, random)
        for name in self._masks:
            # A decoder's outputs at padded positions mean nothing, and they reach its cache.
            is_total = (name, 1) in self._free and self._free[name, 1].role == "total"
            feed[name] = _mask_like(name, feed[name], padded=not is_total)
        return feed


def _with_size(array: Any, axis: int, size: int, random: np.random.Generator) -> Any:
    """Cut an axis short, or lengthen it with values like those that it has."""
    if size <= (own := array.shape[axis]):
        return np.take(array, range(size), axis)
    if not array.size:
        shape = (*array.shape[:axis], size, *array.shape[axis + 1 :])
        fresh = random.standard_normal(shape) if array.dtype.kind == "f" else np.zeros(shape)
        return fresh.astype(str if array.dtype.kind == "O" else array.dtype).astype(array.dtype)
    added = np.take(array, range(size - own), axis, mode="wrap")
    if array.dtype.kind == "f" and (array != array.round()).any():
        # Copies would tie in a ranking, and would hide rows that were mixed up.
        added = (added * random.uniform(0.5, 1, added.shape)).astype(array.dtype)
    return np.concatenate([array, added], axis)


def _is_padding_mask(name: str, array: Any) -> bool:
    is_named = named(name, "mask") and array.ndim == 2 and array.dtype.kind in "biuf"
    return bool(is_named and np.isin(array, (0, 1)).all())


def _mask_like(name: str, mask: Any, padded: bool) -> Any:
    """Return a padding mask. If `padded`, its rows vary in length, and none is empty."""
    rows, width = mask.shape
    lengths = np.maximum(width - (2 * np.arange(rows) + 1) % max(width, 1) * padded, 1)
    kept = np.arange(width) < lengths[:, None]
    # PyTorch's padding masks are true where a position is to be left out.
    return (~kept if named(name, "pad|padding") else kept).astype(mask.dtype)


def _has_scale(name: str, array: Any) -> bool:
    """Return whether an input holds floats, pixels or sound, and not ids, lengths or a mask."""
    if not isinstance(array, np.ndarray) or named(name, "mask"):
        return False
    is_signal = array.dtype.kind == "f" or (array.dtype.kind in "iu" and array.itemsize <= 2)
    return bool(is_signal and array.any())


def _scaled(array: Any, scale: float) -> Any:
    limits: Any = (np.finfo if array.dtype.kind == "f" else np.iinfo)(array.dtype)
    scaled = np.clip(array.astype(np.float64) * scale, limits.min, limits.max)
    return np.asarray(np.where(np.isfinite(array), scaled, array), array.dtype)
