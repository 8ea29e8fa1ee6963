"""Computes single elements of an operator's result, in float64 and from its definition."""

import numpy as np

from onnxprof.graph.builder import Array
from onnxprof.profiler.opbench.shapes import Convolution, MatMulShape, Sizes

SAMPLES = 400


def sample_positions(shape: Sizes) -> list[Sizes]:
    """Return random positions in a shape. Half are on the edges, where padding goes wrong."""
    random = np.random.default_rng(0)
    anywhere = random.integers(0, shape, (SAMPLES // 2, len(shape)))
    ends = random.integers(0, 2, anywhere.shape) * (np.array(shape) - 1)
    edges = np.where(random.random(anywhere.shape) < 0.5, ends, anywhere[::-1])
    return [tuple(position) for position in np.concatenate([anywhere, edges]).tolist()]


def _taps(shape: Convolution) -> list[Array]:
    """Return which input and filter positions contribute to each output of a convolution.

    Each spatial axis gets an array of three rows: output index, filter index and input index.
    """
    taps = []
    for axis, size in enumerate(shape.size):
        out, tap = np.indices((shape.output[2 + axis], shape.kernel[axis])).reshape(2, -1)
        source = out * shape.stride[axis] + tap * shape.dilation[axis] - shape.pads[axis]
        taps.append(np.stack([out, tap, source])[:, (source >= 0) & (source < size)])
    return taps


def convolution_at(
    shape: Convolution, pass_: str, first: Array, second: Array, positions: list[Sizes]
) -> Array:
    """Compute the elements of a convolution's result at the given `positions`.

    `first` and `second` are the input and weights for the pass "forward", the output gradient and
    weights for "backward-data", and the input and output gradient for "backward-filter".
    """
    taps = _taps(shape)
    inputs, outputs = shape.in_channels // shape.groups, shape.out_channels // shape.groups
    # Which index the position fixes, and which ones the two operands are read at.
    fixed, left, right = {"forward": (0, 2, 1), "backward-data": (2, 0, 1)}.get(pass_, (1, 2, 0))
    values = []
    for outer, channel, *place in positions:
        if pass_ == "forward":
            start = channel // outputs * inputs
            a, b = first[outer, start : start + inputs], second[channel]
        elif pass_ == "backward-data":
            group = slice(channel // inputs * outputs, (channel // inputs + 1) * outputs)
            a, b = first[outer, group], second[group, channel % inputs]
        else:
            a, b = first[:, outer // outputs * inputs + channel], second[:, outer]
        used = [axis[:, axis[fixed] == index] for axis, index in zip(taps, place, strict=True)]
        a, b = (x[:, *np.ix_(*(axis[i] for axis in used))] for x, i in ((a, left), (b, right)))
        values.append(np.sum(a.astype(np.float64) * b))
    return np.array(values)


def matmul_at(shape: MatMulShape, first: Array, second: Array, positions: list[Sizes]) -> Array:
    left, right = (np.broadcast_to(x, (*shape.output[:-2], *x.shape[-2:])) for x in (first, second))
    rows = (
        left[tuple(outer)][i].astype(np.float64) @ right[tuple(outer)][:, j]
        for *outer, i, j in positions
    )
    return np.fromiter(rows, np.float64)
