"""Describes how a convolution is cut into tiles, and estimates which tilings are worth timing.

Along one axis, F(m, r) computes m outputs of a filter with r taps from m + r - 1 multiplications
(Lavin and Gray, 2015). A longer or a strided filter is first split into several short ones, whose
inputs then count as further channels.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import msgspec
import numpy as np

from onnxprof.graph.graph import Node

# The points at which polynomials are evaluated, besides infinity. These round least.
_POINTS = np.array([0, 1, -1, 0.5, -2, 2, -0.5])
# Rounding error grows with the points of a tile, so more axes get fewer each.
_MAX_POINTS = {1: 8, 2: 7, 3: 6}
# A block of tiles should stay in the cache, but needs enough rows to pay for reading the weights.
_BLOCK_BYTES, _MIN_BLOCK = 2_000_000, 96
# Costs in multiply-adds, fitted on one core with AVX2. They only choose the tilings to time.
_COPY, _TRANSFORM, _GATHERED_ROW, _READ_WEIGHT, _PACK_WEIGHT, _NODE = 8, 13, 200, 10, 8, 60_000
# The direct convolution is often well under the peak, so a tiling is timed up to this cost.
_MAX_COST = 1.1


@dataclass(frozen=True)
class ConvAxis:
    """One spatial axis of a convolution, and the F(outputs, taps) that is used along it."""

    kernel: int
    stride: int
    dilation: int
    pads: tuple[int, int]
    outputs: int = 1
    taps: int = 1

    @property
    def overlaps(self) -> bool:
        """Whether neighboring outputs read the same inputs. Only then is there work to save."""
        return self.kernel > self.stride

    @property
    def points(self) -> int:
        return self.outputs + self.taps - 1

    @property
    def starts(self) -> list[int]:
        """The first tap of each short filter. Its other taps follow at the stride."""
        groups = range(0, self.kernel, self.taps * self.stride)
        starts = (group + phase for group in groups for phase in range(self.stride))
        return [start for start in starts if start < self.kernel]

    @property
    def growth(self) -> int:
        """How much longer the output is than the input, before striding."""
        return sum(self.pads) - (self.kernel - 1) * self.dilation

    def tiles(self, size: int) -> int:
        """Return the number of tiles for an input of this size."""
        length = (size + self.growth - 1) // self.stride + 1
        return -(-length // (self.outputs * self.dilation)) * self.dilation

    def transforms(self) -> tuple[Any, Any, Any]:
        """Return the matrices for the inputs, for each short filter, and for the outputs."""

        def evaluation(terms: int) -> Any:
            powers = np.vander(_POINTS[: self.points - 1], terms, increasing=True)
            return np.vstack([powers, np.eye(terms)[-1]])

        taps = np.add.outer(self.starts, self.stride * np.arange(self.taps))
        weights = evaluation(self.taps) @ (taps[..., None] == np.arange(self.kernel))
        return np.linalg.inv(evaluation(self.points)).T, weights, evaluation(self.outputs).T


def axes_of(node: Node, kernel: Sequence[int]) -> list[ConvAxis]:
    """Return a convolution's spatial axes, or [] if its padding depends on the input's size."""
    given, count = node.attributes, len(kernel)
    mode, pads = given.get("auto_pad", "NOTSET"), given.get("pads", [0] * 2 * count)
    strides, dilations = (given.get(name, [1] * count) for name in ("strides", "dilations"))
    if max(strides) > 1 and (max(dilations) > 1 or "SAME" in mode):
        return []
    if mode != "NOTSET":
        total = np.subtract(kernel, 1) * dilations * (mode != "VALID")
        before = (total + (mode == "SAME_LOWER")) // 2
        pads = [*before.tolist(), *(total - before).tolist()]
    ends = zip(pads[:count], pads[count:], strict=True)
    return list(map(ConvAxis, kernel, strides, dilations, ends))


class Tiling(msgspec.Struct, frozen=True, array_like=True):
    """One way to compute a convolution. As JSON, it is a variant of the pass."""

    # The (m, r) of F(m, r), for each axis whose kernel is longer than its stride.
    filters: tuple[tuple[int, int], ...]
    # The number of tiles that are computed together.
    block: int
    # Whether each point has a MatMul of its own. The runtime prepacks only 2-D weights.
    prepacked: bool

    def fits(self, axes: Sequence[ConvAxis]) -> bool:
        return sum(axis.overlaps for axis in axes) == len(self.filters)

    def applied_to(self, axes: Sequence[ConvAxis]) -> list[ConvAxis]:
        filters = iter(self.filters)
        pairs = ((axis, next(filters) if axis.overlaps else (1, 1)) for axis in axes)
        return [replace(axis, outputs=m, taps=r) for axis, (m, r) in pairs]


def _filters(axis: ConvAxis, most_points: int) -> Iterator[tuple[int, int]]:
    phase = -(-axis.kernel // axis.stride)
    for taps in {-(-phase // parts) for parts in range(1, phase)}:
        yield from ((outputs, taps) for outputs in range(2, most_points + 2 - taps))


def _costed(
    axes: list[ConvAxis], shape: Sequence[int], outputs: int
) -> Iterator[tuple[float, Tiling]]:
    """Yield (estimated multiply-adds, tiling) for these axes, with and without prepacking."""
    tiles = shape[0] * math.prod(map(ConvAxis.tiles, axes, shape[2:]))
    points = math.prod(axis.points for axis in axes)
    parts = math.prod(len(axis.starts) for axis in axes)
    inputs, passes = shape[1] * parts, sum(axis.overlaps for axis in axes)
    fitting = max(_BLOCK_BYTES // (4 * points * max(inputs, outputs)), _MIN_BLOCK)
    blocks, weights = -(-tiles // fitting), points * inputs * outputs
    moved = points * tiles * (inputs + outputs)
    cost = weights * (tiles + _READ_WEIGHT) + points * tiles * parts * _GATHERED_ROW
    cost += moved * (_COPY + passes * _TRANSFORM) + blocks * 12 * _NODE
    filters = tuple((axis.outputs, axis.taps) for axis in axes if axis.overlaps)
    block = -(-tiles // blocks)
    yield cost + blocks * weights * _PACK_WEIGHT, Tiling(filters, block, False)
    yield cost + blocks * points * _NODE + moved * _COPY, Tiling(filters, block, True)


def ranked(axes: list[ConvAxis], shape: Sequence[int], outputs: int) -> list[tuple[float, Tiling]]:
    """Return all tilings, cheapest first, each after its cost over the direct convolution's.

    `shape` is the input's, and `outputs` the number of output channels.
    """
    tiled = [axis for axis in axes if axis.overlaps]
    untiled = (replace(axis, dilation=1, kernel=1, pads=(0, axis.growth)) for axis in axes)
    pixels = shape[0] * math.prod(map(ConvAxis.tiles, untiled, shape[2:]))
    direct = (pixels + _READ_WEIGHT) * shape[1] * outputs * math.prod(x.kernel for x in axes)
    by_axis = (_filters(axis, _MAX_POINTS[len(tiled)]) for axis in tiled)
    options = [
        (cost / direct, tiling)
        for filters in itertools.product(*by_axis)
        for cost, tiling in _costed(Tiling(filters, 0, False).applied_to(axes), shape, outputs)
    ]
    return sorted(options, key=lambda option: option[0])


def worth_timing(options: list[tuple[float, Tiling]]) -> list[Tiling]:
    """Pick the cheapest few of the `ranked` tilings, leaving out mirror images of earlier ones.

    Prepacking splits the work into small MatMuls, which threads share badly. So there are some
    tilings with it and some without.
    """
    distinct: dict[Any, Tiling] = {}
    for tiling in (tiling for cost, tiling in options if cost < _MAX_COST):
        distinct.setdefault((*sorted(tiling.filters), tiling.prepacked), tiling)
    tilings = list(distinct.values())
    usual = [tiling for tiling in tilings if tiling.prepacked == tilings[0].prepacked]
    return usual[:2] + [tiling for tiling in tilings if tiling not in usual][:1]
