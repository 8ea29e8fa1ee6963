"""The icicle chart of a case: a tree of modules, with kernels as its leaves."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from onnxprof.bench.number_format import number, percent
from onnxprof.profiler.tables import MAX_MODULE_DEPTH, Tables, title
from onnxprof.report.charts.styles import type_colour, type_styles
from onnxprof.text import counted

# Parts under this share of the whole would be too thin to point at, so they are drawn as one.
LEAST_SHARE = 0.004


@dataclass
class IcicleBox:
    """One box of an icicle chart or a flame graph, with the boxes under it as its `parts`."""

    name: str
    # The path of the module that the box stands for, or that its kernel is in.
    module: str
    time_ms: float = 0.0
    # For a kernel: its position, and the colour of its type.
    kernel: int | None = None
    colour: str = ""
    parts: list["IcicleBox"] = field(default_factory=list)
    text: str = ""
    # Whether a click on it selects kernels, and their case if that may not be the selected one.
    is_link: bool = True
    case: int | None = None
    # The positions of the kernels that it replaces, because they are too thin to draw.
    small: list[int] = field(default_factory=list)

    def walk(self) -> Iterator["IcicleBox"]:
        yield self
        for child in self.parts:
            yield from child.walk()


def icicle(tables: Tables, index: int) -> IcicleBox | None:
    """Return the root box of a case's tree, or None if the case has no kernel times."""
    if index not in tables.timed or not tables.kernels_of[index]["time_ms"].sum():
        return None
    styles = type_styles(tables)
    by_path: dict[tuple[str, ...], IcicleBox] = {(): IcicleBox("all kernels", "")}
    kernel: Any
    for kernel in tables.kernels_of[index].itertuples():
        has_module = isinstance(kernel.module, str)
        names = tuple(kernel.module.split(".")[:MAX_MODULE_DEPTH]) if has_module else ()
        for depth in range(len(names) + 1):
            if (path := names[:depth]) not in by_path:
                by_path[path] = IcicleBox(path[-1], ".".join(path))
                by_path[path[:-1]].parts.append(by_path[path])
            by_path[path].time_ms += kernel.time_ms
        colour = type_colour(styles, kernel.op_type)
        leaf = IcicleBox(title(kernel), ".".join(names), kernel.time_ms, kernel.Index, colour)
        by_path[names].parts.append(leaf)
    return _prepared(by_path[()], by_path[()].time_ms)


def small_kernel_modules(tables: Tables, index: int) -> list[str | None]:
    """Return, for each kernel of a case, the module whose icicle box it was merged into.

    Only kernels too small to draw are merged. The entry is None for the others.
    """
    parts = top.walk() if (top := icicle(tables, index)) else ()
    modules = {kernel: part.module for part in parts for kernel in part.small}
    return [modules.get(kernel) for kernel in tables.kernels_of[index].index]


def _prepared(part: IcicleBox, total_ms: float) -> IcicleBox:
    """Make a tree ready to draw: merge the boxes that are too thin, and add tooltips."""
    # A module with one submodule and nothing else needs no row of its own.
    while part.module and len(part.parts) == 1 and (only := part.parts[0]).kernel is None:
        part.name, part.module, part.parts = f"{part.name}.{only.name}", only.module, only.parts
    wide = [child for child in part.parts if child.time_ms >= LEAST_SHARE * total_ms]
    thin = [child for child in part.parts if child.time_ms < LEAST_SHARE * total_ms]
    if len(thin) > 1 or (thin and thin[0].parts):
        small = [box.kernel for child in thin for box in child.walk() if box.kernel is not None]
        time_ms = sum(child.time_ms for child in thin)
        thin = [IcicleBox(counted(len(small), "small part"), part.module, time_ms, small=small)]
    name = part.module if part.parts and part.module else part.name
    part.text = f"{name}: {number(part.time_ms)} ms, {percent(part.time_ms / total_ms)}"
    part.parts = [_prepared(child, total_ms) for child in [*wide, *thin] if child.time_ms > 0]
    return part
