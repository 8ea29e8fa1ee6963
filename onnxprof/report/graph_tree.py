"""Nests a case's kernels into the boxes of the graph view: modules, repeated blocks and runs."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain, groupby
from operator import attrgetter
from typing import Any, Literal

import numpy as np

from onnxprof.profiler.tables import MAX_MODULE_DEPTH
from onnxprof.report.icicle import name_within
from onnxprof.results.measurement import Kernel

# An open box has at most this many parts, so that it is quick to lay out and possible to read.
MAX_PARTS = 48
# The fewest repeats that are folded, their fewest kernels in all, and a block's most parts.
MIN_REPEATS, MIN_FOLDED, LONGEST_BLOCK = 3, 9, 160
# Beside modules, this many kernels in a row go into one box if each takes under this share.
MIN_TINY, TINY_SHARE = 4, 0.001
# A module that runs in more separate short stretches than this gets no box.
MAX_CALLS = 4
_Path = tuple[str, ...]


@dataclass
class Box:
    """A kernel, by its `place` in the case's list, or a group of boxes."""

    role: Literal["kernel", "module", "run", "repeats", "shapes"]
    name: str
    parts: list["Box"] = field(default_factory=list)
    place: int = -1
    is_tiny: bool = False
    module: str = ""
    # For repeats: how many blocks it holds, and the name of the one that they are like.
    count: int = 0
    like: str = ""

    @cached_property
    def places(self) -> list[int]:
        """The places of its kernels, apart from those that only compute shapes."""
        if self.role == "shapes":
            return []
        return [*chain(*(part.places for part in self.parts))] if self.parts else [self.place]

    def as_json(self) -> Any:
        if self.role == "kernel":
            return [self.place, self.name]
        fields = {key: vars(self)[key] for key in ("role", "name", "module", "count", "like")}
        return fields | {"parts": [part.as_json() for part in self.parts]}


def graph_tree(kernels: Sequence[Kernel], shares: Sequence[float]) -> Box:
    """Return the box of the whole model, in which every kernel appears exactly once.

    `shares` has each kernel's share of the time, or NaN.
    """
    boxes: dict[_Path, Box] = {(): Box("module", "")}
    groups: dict[tuple[_Path, str], Box] = {}
    for place, (kernel, path) in enumerate(zip(kernels, _module_paths(kernels), strict=True)):
        for depth in range(1, len(path) + 1):
            if (inner := path[:depth]) not in boxes:
                boxes[inner] = Box("module", inner[-1], module=".".join(inner))
                boxes[inner[:-1]].parts.append(boxes[inner])
        owner = boxes[path]
        if (is_shape := _computes_shapes(kernel)) or (kernel.within and not path):
            group = Box("shapes", "shape arithmetic") if is_shape else Box("run", kernel.within)
            if groups.setdefault((path, group.name), group) is group:
                owner.parts.append(group)
            owner = groups[path, group.name]
        name = kernel.op_type if kernel.origin == "inserted" else kernel.main_layer
        owner.parts.append(Box("kernel", name, place=place, is_tiny=shares[place] < TINY_SHARE))
    return _tidied(boxes[()], [_signature(kernel) or place for place, kernel in enumerate(kernels)])


def _signature(kernel: Kernel) -> int | None:
    """Return a number that kernels share if they do the same work, or None if that is unknown."""
    if not (shapes := kernel.outputs or kernel.layer_outputs):
        return None
    return hash(
        str((kernel.op_type, shapes, kernel.layer_inputs, kernel.weights, kernel.attributes))
    )


def _computes_shapes(kernel: Kernel) -> bool:
    reads_values = any(dtype.startswith(("float", "double")) for dtype, _ in kernel.inputs)
    is_integer_work = kernel.op_type in ("Shape", "Size") or not reads_values
    return kernel.shape_arithmetic and is_integer_work and not kernel.writes


def _scattered(kernels: Sequence[Kernel]) -> set[str]:
    """Return the modules without submodules that are called again and again, such as a shared ReLU.

    As one box, such a module would have edges to and from the whole model.
    """
    modules = [k.module for k in kernels if k.layers and not _computes_shapes(k)]
    sizes, calls = Counter(modules), Counter(module for module, _ in groupby(modules))
    parents = {name[:end] for name in sizes for end, letter in enumerate(name) if letter == "."}
    return {
        name for name, count in calls.items() if name and count > max(MAX_CALLS, sizes[name] / 4)
    } - parents


def _module_paths(kernels: Sequence[Kernel]) -> Iterator[_Path]:
    """Yield each kernel's module. An inserted kernel stands beside the layer that needs it."""
    sizes = Counter(kernel.module for kernel in kernels)
    module_of = {name: kernel.module for kernel in kernels for name in kernel.layers}
    scattered = _scattered(kernels)
    for kernel in kernels:
        module = kernel.module
        if kernel.caused_by:
            module = module_of.get(kernel.caused_by, "")
            module = module.rpartition(".")[0] if sizes[module] == 1 else module
        while module in scattered:
            module = module.rpartition(".")[0]
        yield tuple(module.split(".")[:MAX_MODULE_DEPTH]) if module else ()


def _tidied(box: Box, signatures: list[int]) -> Box:
    """Remove the levels that hold a single part, fold repeats, and split long lists of parts."""
    if box.role == "kernel":
        return box
    parts = [_tidied(part, signatures) for part in box.parts]
    if box.module and len(parts) == 1:
        return parts[0]
    for part in parts:
        part.name = name_within(part.module or part.name, box.module)
    working = sorted((part for part in parts if part.places), key=lambda part: part.places[0])
    others = [part for part in parts if not part.places]
    if any(part.parts for part in working):
        runs = [[*run] for _, run in groupby(working, attrgetter("is_tiny"))]
        working = []
        for run in runs:
            working += [_run(run)] if run[0].is_tiny and len(run) >= MIN_TINY else run
    box.parts = _in_runs([*_folded(working, signatures), *others])
    return box


def _run(parts: list[Box]) -> Box:
    if len(parts) == 1:
        return parts[0]
    first, last = parts[0].name.partition(" … ")[0], parts[-1].name.rpartition(" … ")[2]
    return Box("run", f"{first} … {last}", _in_runs(parts))


def _in_runs(parts: list[Box]) -> list[Box]:
    """Return the parts, or if they are too many, a few runs of consecutive ones."""
    if len(parts) <= MAX_PARTS:
        return parts
    length = max(-(-len(parts) // (MAX_PARTS // 4)), MAX_PARTS // 2)
    return [_run(parts[start : start + length]) for start in range(0, len(parts), length)]


def _folded(parts: list[Box], signatures: list[int]) -> list[Box]:
    """Keep the first of consecutive blocks that are alike, and put the others into one box."""
    keys = [hash(tuple(sorted(signatures[place] for place in part.places))) for part in parts]
    folded, done = list[Box](), 0
    for start, period, count in _repeats(keys, [len(part.places) for part in parts]):
        starts = range(start, start + count * period, period)
        first, *others = (_run(parts[at : at + period]) for at in starts)
        rest = _run(others)
        rest.role, rest.count, rest.like = "repeats", len(others), first.name
        folded += [*parts[done:start], first, rest]
        done = start + count * period
    return folded + parts[done:]


def _repeats(keys: list[int], sizes: list[int]) -> list[tuple[int, int, int]]:
    """Return (start, period, count) for stretches of `keys` that repeat. They do not overlap."""
    if len(keys) < MIN_REPEATS or sum(sizes) < MIN_FOLDED:
        return []
    values, before, found = np.array(keys), np.cumsum([0, *sizes]), []
    for period in range(1, min(len(keys) // MIN_REPEATS, LONGEST_BLOCK) + 1):
        same = np.concatenate([[False], values[:-period] == values[period:], [False]])
        starts, ends = np.flatnonzero(np.diff(same)).reshape(-1, 2).T
        counts = (ends - starts) // period + 1
        covered = before[starts + counts * period] - before[starts]
        is_worth = (counts >= MIN_REPEATS) & (covered >= MIN_FOLDED)
        found += [
            (int(start), period, int(count))
            for start, count in zip(starts[is_worth], counts[is_worth], strict=True)
        ]
    is_taken, chosen = np.zeros(len(keys), bool), []
    for start, period, count in sorted(found, key=lambda stretch: -stretch[1] * stretch[2]):
        if not (span := is_taken[start : start + period * count]).any():
            span[:] = True
            chosen.append((start, period, count))
    return sorted(chosen)
