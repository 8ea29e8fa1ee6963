"""Builds the nodes that compute which row of a tensor holds which pixel.

Between Winograd convolutions, a tensor is a matrix with one row of channels for each pixel, in the
order in which the last convolution produced them. One Gather then cuts the next convolution's
overlapping tiles. Its indices are computed in the graph from the input's shape, so the model works
at any size. Layers of the same geometry share them.
"""

import math
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from onnxprof.graph.builder import GraphBuilder
from onnxprof.passes.winograd.tiling import ConvAxis


@dataclass(frozen=True)
class Layout:
    """The order of a tensor's pixels in its rows. Without `tile`, that is plain channels-last."""

    # The names of one-element tensors that hold the batch size and each spatial size.
    sizes: tuple[str, ...]
    # A tile's pixels along each axis, and the distance between them.
    tile: tuple[tuple[int, int], ...] = ()
    # Rows are ordered by block of this many tiles, then by pixel of the tile, then by tile.
    block: int = 0


class Indexer:
    """Adds index tensors to a graph, each only once."""

    def __init__(self, builder: GraphBuilder) -> None:
        self._builder = builder
        self._resized, self._groups = cache(self._new_size), cache(self._new_groups)
        self.rows, self.windows = cache(self._new_rows), cache(self._new_windows)

    def channels_last(self, x: str, rank: int) -> Layout:
        """Return the layout of `x`, whose last axis holds the channels."""
        shape = self._builder("Shape", x)
        return Layout(tuple(self._builder("Gather", shape, [axis]) for axis in range(rank - 1)))

    def after(self, source: Layout, axes: tuple[ConvAxis, ...], block: int) -> Layout:
        """Return the layout that a convolution with these axes produces."""
        pairs = zip(source.sizes[1:], axes, strict=True)
        sizes = (self._resized(size, axis.growth, axis.stride) for size, axis in pairs)
        tile = tuple((axis.outputs, axis.dilation) for axis in axes)
        return Layout((source.sizes[0], *sizes), tile, block)

    def _new_size(self, size: str, growth: int, divisor: int) -> str:
        """Compute `ceil((size + growth) / divisor)`."""
        b = self._builder
        size = b("Add", size, [growth + divisor - 1]) if growth + divisor != 1 else size
        return b("Div", size, [divisor]) if divisor > 1 else size

    def _new_groups(self, layout: Layout) -> tuple[list[str], str, str]:
        """Compute the groups of interleaved tiles along each axis, and the tiles and the blocks."""
        b, pairs = self._builder, zip(layout.sizes[1:], layout.tile, strict=True)
        groups = [self._resized(size, 0, pixels * gap) for size, (pixels, gap) in pairs]
        interleaved = math.prod(gap for _, gap in layout.tile)
        tiles = b.reduce("ReduceProd", b.shape(layout.sizes[0], *groups, interleaved), [0], 1)
        # A Scan needs at least one step, even for an empty batch.
        return groups, tiles, b.maximum(self._resized(tiles, 0, layout.block), [1])

    def _counted(self, count: str) -> str:
        return self._builder("Range", 0, self._builder.squeeze(count, 0), 1)

    def _new_rows(self, layout: Layout) -> str:
        """Compute the number of each pixel's row, as a tensor of the shape [batch, *spatial]."""
        b, (batch, *sizes) = self._builder, layout.sizes
        if not layout.tile:
            shape = b.shape(*layout.sizes)
            return b.reshape_exactly(self._counted(b.reduce("ReduceProd", shape, [0], 1)), shape)
        (groups, tiles, blocks), count = self._groups(layout), len(sizes)
        pixels, gaps = zip(*layout.tile, strict=True)
        rows = self._counted(b("Mul", blocks, [layout.block * math.prod(pixels)]))
        rows = b.transpose(b.reshape(rows, -1, math.prod(pixels), layout.block), [0, 2, 1])
        rows = b("Slice", b.reshape(rows, -1, math.prod(pixels)), [0], tiles)
        by_tile = (part for pair in zip(groups, gaps, strict=True) for part in pair)
        rows = b.reshape_exactly(rows, batch, *by_tile, *pixels)
        order = (at for i in range(count) for at in (1 + 2 * i, 1 + 2 * count + i, 2 + 2 * i))
        covered = b("Mul", b.shape(*groups), np.multiply(pixels, gaps).tolist())
        rows = b.reshape_exactly(b.transpose(rows, [0, *order]), batch, covered)
        return b("Slice", rows, [0] * count, b.shape(*sizes), list(range(1, count + 1)))

    def _new_windows(self, source: Layout, target: Layout, axes: tuple[ConvAxis, ...]) -> str:
        """Compute the rows of `source` that each tile of `target` reads, with -1 for padding.

        The result's axes are the block, the point, the tile and the short filter.
        """
        b, count = self._builder, len(axes)
        groups, tiles, blocks = self._groups(target)
        spans = [axis.outputs * axis.dilation * axis.stride for axis in axes]
        reaches = [
            np.arange(axis.dilation)[:, None, None]
            + np.add.outer(axis.stride * np.arange(axis.points), axis.starts) * axis.dilation
            for axis in axes
        ]
        after = [axis.pads[1] + int(reach.max()) for axis, reach in zip(axes, reaches, strict=True)]
        rows = b("Pad", self.rows(source), [0, *(axis.pads[0] for axis in axes), 0, *after], -1)
        for at in reversed(range(count)):
            corners = b("Mul", b.unsqueeze(self._counted(groups[at]), 1, 2, 3), spans[at])
            rows = b("Gather", rows, b("Add", corners, reaches[at].astype(np.int64)), axis=1 + at)
        # Each axis has become four: the group, the tile in that, the point and the filter.
        by_tile = [0, *(1 + 4 * at + part for at in range(count) for part in (0, 1))]
        by_point, by_filter = (range(part, 1 + 4 * count, 4) for part in (3, 4))
        points, filters = (math.prod(reach.shape[at] for reach in reaches) for at in (1, 2))
        rows = b.transpose(rows, [*by_tile, *by_point, *by_filter])
        spare = b("Sub", b("Mul", blocks, [target.block]), tiles)
        rows = b("Flatten", rows, axis=len(by_tile))
        rows = b("Pad", rows, b.shape(0, 0, spare, 0), -1)
        return b.transpose(b.reshape(rows, -1, target.block, points, filters), [0, 2, 1, 3])

    def reordering(self, source: Layout, target: Layout) -> str:
        """Compute the row of `source` for each row of `target`, which must have the same sizes."""
        identity = ConvAxis(1, 1, 1, (0, 0))
        axes = tuple(replace(identity, outputs=pixels, dilation=gap) for pixels, gap in target.tile)
        return self._builder.reshape(self.windows(source, target, axes), -1)
