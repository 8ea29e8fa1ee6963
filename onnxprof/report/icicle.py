"""A case's time as a tree of modules with kernels as its leaves.

A parent is the sum of its parts.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from onnxprof.bench.number_format import number, percent
from onnxprof.profiler.tables import MAX_MODULE_DEPTH, Tables, title
from onnxprof.report.charts.canvas import OTHER, type_styles
from onnxprof.text import counted

# Parts under this share of the whole would be too thin to point at, so they are drawn as one.
LEAST_SHARE = 0.004


@dataclass
class Part:
    name: str
    # The module that it is, or that it is in.
    module: str
    time_ms: float = 0.0
    # For a kernel: its position, and the colour of its type.
    kernel: int | None = None
    colour: str = ""
    parts: list["Part"] = field(default_factory=list)
    text: str = ""
    # Whether it leads to rows of the kernels, and their case if that may not be the selected one.
    leads: bool = True
    case: int | None = None
    # The kernels that it is drawn in the place of, as they are too thin.
    small: list[int] = field(default_factory=list)

    def within(self) -> Iterator["Part"]:
        yield self
        for each in self.parts:
            yield from each.within()


def icicle(tables: Tables, index: int) -> Part | None:
    if index not in tables.timed or not tables.kernels_of[index]["time_ms"].sum():
        return None
    styles = type_styles(tables)
    by_path: dict[tuple[str, ...], Part] = {(): Part("all kernels", "")}
    kernel: Any
    for kernel in tables.kernels_of[index].itertuples():
        names = (
            tuple(kernel.module.split(".")[:MAX_MODULE_DEPTH])
            if isinstance(kernel.module, str)
            else ()
        )
        for depth in range(len(names) + 1):
            if (path := names[:depth]) not in by_path:
                by_path[path] = Part(path[-1], ".".join(path))
                by_path[path[:-1]].parts.append(by_path[path])
            by_path[path].time_ms += kernel.time_ms
        colour = styles.get(kernel.op_type, styles[OTHER])["color"]
        leaf = Part(title(kernel), ".".join(names), kernel.time_ms, kernel.Index, colour)
        by_path[names].parts.append(leaf)
    return _drawn(by_path[()], by_path[()].time_ms)


def small_in(tables: Tables, index: int) -> list[str | None]:
    """For each kernel, the module among whose small parts it is drawn, if it is."""
    parts = top.within() if (top := icicle(tables, index)) else ()
    modules = {kernel: part.module for part in parts for kernel in part.small}
    return [modules.get(kernel) for kernel in tables.kernels_of[index].index]


def _drawn(part: Part, total_ms: float) -> Part:
    # A module with one submodule and nothing else needs no row of its own.
    while part.module and len(part.parts) == 1 and (only := part.parts[0]).kernel is None:
        part.name, part.module, part.parts = f"{part.name}.{only.name}", only.module, only.parts
    wide = [each for each in part.parts if each.time_ms >= LEAST_SHARE * total_ms]
    thin = [each for each in part.parts if each.time_ms < LEAST_SHARE * total_ms]
    if len(thin) > 1 or (thin and thin[0].parts):
        small = [x.kernel for each in thin for x in each.within() if x.kernel is not None]
        time_ms = sum(each.time_ms for each in thin)
        thin = [Part(counted(len(small), "small part"), part.module, time_ms, small=small)]
    name = part.module if part.parts and part.module else part.name
    part.text = f"{name}: {number(part.time_ms)} ms, {percent(part.time_ms / total_ms)}"
    part.parts = [_drawn(each, total_ms) for each in [*wide, *thin] if each.time_ms > 0]
    return part
