"""The icicle chart of a case: a tree of modules, with kernels as its leaves."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from onnxprof.bench.number_format import number, percent
from onnxprof.profiler.tables import MAX_MODULE_DEPTH, Tables
from onnxprof.report.charts.styles import type_color, type_styles
from onnxprof.report.kernel_tables import type_labels
from onnxprof.results.measurement import Kernel
from onnxprof.text import counted

# Parts under this share of the whole would be too thin to point at, so they are drawn as one.
MIN_SHARE = 0.004
# The rows of modules that are drawn above the kernels. The graph has the deeper ones.
MAX_LEVELS = 3
# A module with more than this share of its parent's time gets no row of its own.
WRAPPER = 0.88
# A row holds about this many characters on a laptop. A name that is cut to a stub is not shown.
ROW_CHARACTERS, STUB = 180, 10
INSERTED = "(inserted)"


@dataclass
class IcicleBox:
    """One box of an icicle chart or a flame graph, with the boxes under it as its `parts`."""

    name: str
    # The path of the module that the box stands for, or that its kernel is in.
    module: str
    time_ms: float = 0.0
    # For a kernel: its position, and the color of its type.
    kernel: int | None = None
    color: str = ""
    parts: list["IcicleBox"] = field(default_factory=list)
    text: str = ""
    share: str = ""
    has_room: bool = True
    # Whether a click on it selects kernels, and their case if that may not be the selected one.
    is_link: bool = True
    case: int | None = None
    # The positions of the kernels that it replaces, because they are too thin to draw.
    small: list[int] = field(default_factory=list)
    # For the root: the name and color of each operator type.
    key: list[tuple[str, str]] = field(default_factory=list)

    def walk(self) -> Iterator["IcicleBox"]:
        yield self
        for child in self.parts:
            yield from child.walk()


def module_name(kernel: Kernel) -> str:
    """Return the module that a kernel's time counts for. Inserted kernels have their own."""
    return kernel.module or f"{INSERTED}.{kernel.op_type}" * (kernel.origin == "inserted")


def icicle(tables: Tables, index: int) -> IcicleBox | None:
    """Return the root box of a case's tree, or None if the case has no kernel times."""
    if index not in tables.timed or not tables.kernels_of[index]["time_ms"].sum():
        return None
    styles = type_styles(tables)
    by_path: dict[tuple[str, ...], IcicleBox] = {(): IcicleBox("all kernels", "")}
    frame, kernels = tables.kernels_of[index], tables.measurements[index].kernels
    for place, (kernel, time_ms) in enumerate(zip(kernels, frame["time_ms"].tolist(), strict=True)):
        module = module_name(kernel)
        names = tuple(module.split(".")[:MAX_MODULE_DEPTH]) if module else ()
        for depth in range(len(names) + 1):
            if (path := names[:depth]) not in by_path:
                by_path[path] = IcicleBox(path[-1], ".".join(path))
                by_path[path[:-1]].parts.append(by_path[path])
            by_path[path].time_ms += time_ms
        color = type_color(styles, kernel.op_type)
        leaf = IcicleBox(kernel.main_layer, ".".join(names), time_ms, place, color)
        by_path[names].parts.append(leaf)
    root = _prepared(by_path[()], by_path[()].time_ms, 0)
    drawn, labels = {box.color for box in root.walk()}, type_labels(tables, [index])
    looks = ((labels.get(name, name), look["color"]) for name, look in styles.items())
    root.key = [(name, color) for name, color in looks if color in drawn]
    return root


def small_kernel_modules(root: IcicleBox) -> dict[int, str]:
    """Map the position of each kernel that is too small to draw to the module of its shared box."""
    return {kernel: part.module for part in root.walk() for kernel in part.small}


def _prepared(part: IcicleBox, total_ms: float, level: int) -> IcicleBox:
    """Make a tree ready to draw: merge the boxes that are too thin, and add tooltips."""
    # A module with one part and nothing else needs no row of its own.
    while level and len(part.parts) == 1:
        (part,) = part.parts
    # Nor does one that is nearly all of its parent, such as a model's backbone.
    while main := next(
        (x for x in part.parts if x.parts and x.time_ms > WRAPPER * part.time_ms), None
    ):
        part.parts = [x for child in part.parts for x in (main.parts if child is main else [child])]
    if level == MAX_LEVELS and part.parts:
        part.parts = sorted(_kernels_in([part]), key=lambda box: box.kernel or 0)
    wide = [child for child in part.parts if child.time_ms >= MIN_SHARE * total_ms]
    thin = [child for child in part.parts if child.time_ms < MIN_SHARE * total_ms]
    if len(small := _kernels_in(thin)) > 1:
        time_ms, colors = sum(box.time_ms for box in small), {box.color for box in small}
        places = [box.kernel or 0 for box in small]
        name, color = counted(len(small), "small kernel"), min(colors) * (len(colors) == 1)
        thin = [IcicleBox(name, part.module, time_ms, color=color, small=places)]
    name = part.module if part.parts and part.module else part.name
    part.share = percent(part.time_ms / total_ms)
    part.text = f"{name}: {number(part.time_ms)} ms, {part.share}"
    shown = (child for child in [*wide, *thin] if child.time_ms > 0)
    part.parts = [_prepared(child, total_ms, level + 1) for child in shown]
    for child in part.parts:
        child.name = name_within(child.module if child.parts else child.name, part.module)
        room = ROW_CHARACTERS * child.time_ms / total_ms
        child.has_room = room > min(len(child.name) + 1, STUB)
        child.share *= room > len(f"{child.name}  {child.share} ")
    return part


def name_within(name: str, module: str) -> str:
    """Return the end of a layer's or a module's name that the box of `module` does not show.

    A number keeps the word before it, as in `layer.3`.
    """
    words, outer = re.split(r"([./])", name.removeprefix("/")), module.split(".")
    names = words[::2]
    if len(names) <= len(outer) or names[: len(outer)] != outer:
        return name
    first = len(outer)
    while first and names[first].isdigit():
        first -= 1
    return "".join(words[2 * first :])


def _kernels_in(parts: list[IcicleBox]) -> list[IcicleBox]:
    return [box for part in parts for box in part.walk() if box.kernel is not None]
