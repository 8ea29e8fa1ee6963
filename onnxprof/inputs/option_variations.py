"""Makes test inputs that vary what is constant in the user's samples.

A changed model can be right on every sample and still ignore a mask that was always full, or clip a
setting that always had one value.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from onnxprof.graph.graph import Graph
from onnxprof.inputs.declared import compared_with
from onnxprof.inputs.workload import Workload

Arrays = dict[str, Any]
# An input with at most this many values for each sample is a setting.
SETTING_VALUES = 8
# Networks that halve an image several times need a size that is a multiple of this.
STRIDE = 32
SMALLER = "smaller inputs"


@dataclass(frozen=True)
class OptionVariation:
    # What is varied, in words that follow "with".
    name: str
    vary: Callable[[Arrays], Arrays]
    # The mask whose second half is turned off. Outputs at those positions mean nothing.
    mask: str = ""


def option_variations(
    samples: Sequence[Arrays], workload: Workload, graph: Graph
) -> Iterator[OptionVariation]:
    """Yield ways to change the inputs whose values or sizes are the same in all the `samples`.

    For example, a mask that is all ones in every sample can have its second half turned off.
    """
    for name, first in samples[0].items():
        if isinstance(first, np.ndarray) and first.size and first.dtype.kind in "biuf":
            arrays = [sample[name] for sample in samples if name in sample]
            yield from _of_input(name, arrays, workload.batch_axes.get(name), graph)
    if axes := _steady_axes(samples, workload):
        yield OptionVariation(SMALLER, partial(_cropped, axes))


def _of_input(
    name: str, arrays: list[Any], batch_axis: int | None, graph: Graph
) -> Iterator[OptionVariation]:
    first = arrays[0]
    value = first.flat[0]
    row = first if batch_axis is None else np.take(first, [0], batch_axis)
    uniform = all((array == value).all() for array in arrays)

    def setting(words: str, change: Callable[[Any], Any], mask: str = "") -> OptionVariation:
        def vary(feed: Arrays) -> Arrays:
            changed = np.broadcast_to(change(feed[name]), feed[name].shape)
            return feed | {name: changed.astype(first.dtype)}

        return OptionVariation(f"{name} {words}", vary, mask)

    free = row.size > 1 and row.shape[-1] > 1
    if uniform and free and (value == 1 or (value == 0 and first.dtype.kind != "f")):
        yield setting(f"half {int(not value)}", _half_flipped, name if value else "")
    elif uniform and value == 0 and row.size > SETTING_VALUES:
        noise = np.random.default_rng(0).standard_normal
        yield setting("not 0", lambda array: noise(array.shape) / 2)
    elif uniform or (row.size <= SETTING_VALUES and all(_repeats(array, row) for array in arrays)):
        if first.dtype.kind == "f":
            yield setting("doubled" if row.any() else "at 1", lambda x: 2 * x + (not x.any()))
            if row.any():
                yield setting("halved", lambda array: array / 2)
        else:
            other = int(value) // 2 if value > 1 else int(not value)
            yield setting(f"at {other}", lambda _: other)
            # A constant that the model tests it against is likely to choose a branch.
            if (tested := compared_with(graph, name)) not in (None, value, other):
                yield setting(f"at {tested}", lambda _: tested)


def _repeats(array: Any, row: Any) -> bool:
    broadcasts = array.ndim == row.ndim and all(
        size in (1, other) for size, other in zip(row.shape, array.shape, strict=True)
    )
    return bool(broadcasts and (array == row).all())


def _half_flipped(array: Any) -> Any:
    length = array.shape[-1]
    return np.where(np.arange(length) < kept_positions(length), array, array == 0)


def kept_positions(length: int) -> int:
    return (length + 1) // 2


def _steady_axes(samples: Sequence[Arrays], workload: Workload) -> list[tuple[str, int]]:
    """Return (input name, axis index) for the dynamic axes that a test input may crop.

    There are none if the `samples` already differ in size. An axis of at most half the longest
    size, like the height of a line of text, is left out: the model may accept nothing smaller.
    """
    axes = [
        (feed.declared.name, index)
        for feed in workload.feeds
        for index, axis in enumerate(feed.axes)
        if axis.role not in ("fixed", "batch", "channels") and not feed.declared.sequence
    ]
    sizes = [{call[name].shape[index] for call in samples if name in call} for name, index in axes]
    if any(len(seen) != 1 for seen in sizes) or (longest := max(map(max, sizes), default=0)) <= 1:
        return []
    return [axis for axis, (size,) in zip(axes, sizes, strict=True) if 2 * size > longest]


def _cropped(axes: list[tuple[str, int]], feed: Arrays) -> Arrays:
    feed = dict(feed)
    for name, index in axes:
        size = feed[name].shape[index]
        step = STRIDE if size > STRIDE and not size % STRIDE else 1
        feed[name] = np.take(feed[name], range(kept_positions(size // step) * step), index)
    return feed
