"""The look that all charts share. Margins are fixed, since automatic layout is slow."""

import io
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator

from onnxprof.profiler.tables import Tables
from onnxprof.text import printable

# After Okabe and Ito's palette, for colour blindness, and readable on white and on near-black.
COLOURS = ("#2a85c7", "#e69f00", "#009e73", "#cc79a7", "#d55e00", "#56b4e9", "#a39a1e")
GREY = "#8a8f98"
MARKERS = "osD^vPX<>"
OTHER = "other"
WIDTH_IN, PLOT_IN, ROW_IN = 4.8, 2.3, 0.2
FONT_PT = 9
# A generous width for one character at that size.
CHARACTER_IN = 0.075
LABEL_CHARACTERS = 52
ROW_CHARACTERS = 26
# A logarithmic axis spans at least this factor, so that it has ticks and noise stays small.
NARROWEST = 2


@dataclass(frozen=True)
class Mark:
    """A point or a box that the report makes live. A point's two corners are the same."""

    corners: tuple[tuple[float, float], tuple[float, float]]
    text: str
    # Its row: a `case`, a `kernel` by its position, kernels to `find`, or a table's row by `name`.
    leads: Mapping[str, Any]


class Chart(Figure):
    """A figure that shows itself in a notebook without a pyplot backend."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.marks: list[Mark] = []
        # What the report says under it.
        self.caption = ""

    def mark(self, x: Any, y: Any, text: str, **leads: Any) -> None:
        self.box((x, y), (x, y), text, **leads)

    def bar(self, length: Any, place: float, text: str, height: float = 0.6, **leads: Any) -> None:
        """As `barh` draws one."""
        self.box((0, place - height / 2), (length, place + height / 2), text, **leads)

    def box(self, one: tuple[Any, Any], other: tuple[Any, Any], text: str, **leads: Any) -> None:
        if not any(map(pd.isna, (*one, *other))):
            corners = (float(one[0]), float(one[1])), (float(other[0]), float(other[1]))
            self.marks.append(Mark(corners, text, leads))

    def _repr_png_(self) -> bytes:
        buffer = io.BytesIO()
        self.savefig(buffer, format="png", dpi=110)
        return buffer.getvalue()


def fitted(labels: Sequence[str], most: int = LABEL_CHARACTERS, lines: int = 1) -> list[str]:
    """Long labels lose their middle, at whichever place leaves the most of them distinct."""
    texts = [printable(label) for label in labels]
    heads = sorted(range(most), key=lambda head: abs(head - most // 3))
    cuts = (
        [t if len(t) <= most else f"{t[:head]}…{t[len(t) + head + 1 - most :]}" for t in texts]
        for head in heads
    )
    width = most // lines
    # A dollar sign must not start maths.
    return [
        "\n".join(text[at : at + width] for at in range(0, len(text), width)).replace("$", r"\$")
        for text in max(cuts, key=lambda cut: len(set(cut)))
    ]


def shorten(text: str, most: int = LABEL_CHARACTERS) -> str:
    return fitted([text], most)[0]


def style(position: int) -> dict[str, Any]:
    """No two series differ by colour alone."""
    return {
        "color": COLOURS[position % len(COLOURS)],
        "marker": MARKERS[position % len(MARKERS)],
        "markersize": 4.5,
    }


def other_types(tables: Tables, types: Iterable[str]) -> str:
    """A sentence on those that have no look of their own."""
    others = sorted(set(types) - type_styles(tables).keys())
    return f"Other is {', '.join(others)}." if others else ""


def case_leads(tables: Tables, index: Any) -> dict[str, Any]:
    return {"case": index, "name": tables.labels[index]}


def type_styles(tables: Tables) -> dict[str, dict[str, Any]]:
    """One look for each of the weightiest operator types, the same in every chart."""
    shares = tables.op_types.dropna().groupby("op_type")["share"].sum().nlargest(len(COLOURS))
    styles = {str(name): style(position) for position, name in enumerate(shares.index)}
    return styles | {OTHER: {"color": GREY, "marker": ".", "markersize": 4.5}}


def new_chart(
    title: str, x: str, y: str = "", legend: Sequence[str] = (), rows: Sequence[str] = ()
) -> tuple[Chart, Axes]:
    """`legend` reserves room for those labels. `rows` makes it a chart of labelled rows."""
    row_labels = fitted(rows, 2 * ROW_CHARACTERS, lines=2)
    row_in = ROW_IN * (1.8 if any("\n" in label for label in row_labels) else 1.2)
    plot_in = max(len(rows), 2) * row_in if rows else PLOT_IN
    longest = min(max(map(len, row_labels), default=0), ROW_CHARACTERS)
    left_in = 0.2 + longest * CHARACTER_IN if rows else 0.75
    below_in = (
        0.55 + ROW_IN * math.ceil(len(legend) / _legend_columns(legend)) + (0.1 if legend else 0)
    )
    height_in = below_in + plot_in + 0.35
    chart = Chart(figsize=(WIDTH_IN, height_in))
    axes = chart.add_axes(
        (
            left_in / WIDTH_IN,
            below_in / height_in,
            1 - (left_in + 0.25) / WIDTH_IN,
            plot_in / height_in,
        )
    )
    chart.suptitle(
        shorten(title), x=0.01, y=1 - 0.05 / height_in, ha="left", size=FONT_PT + 1, weight="bold"
    )
    axes.set_xlabel(shorten(x, 40), size=FONT_PT)
    axes.set_ylabel(shorten(y, 32), size=FONT_PT)
    axes.tick_params(labelsize=FONT_PT, length=0)
    # Clear of the lowest label on the other axis.
    axes.tick_params(axis="x", pad=9)
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.spines["bottom"].set_color(GREY)
    axes.grid(axis="x" if rows else "y", color=GREY, alpha=0.25, linewidth=0.6)
    axes.set_axisbelow(True)
    axes.locator_params(nbins=5)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(FuncFormatter(_tick))
    if rows:
        axes.set_yticks(range(len(rows)), row_labels)
        axes.set_ylim(len(rows) - 0.4, -0.6)
    return chart, axes


def _tick(value: float, _: object = None) -> str:
    if abs(value) >= 1e6:
        return f"{value / 1e6:g}M"
    return f"{value / 1e3:g}k" if abs(value) >= 1e4 else f"{value:.4g}"


def _legend_columns(labels: Sequence[str]) -> int:
    widest_in = 0.55 + CHARACTER_IN * min(max(map(len, labels), default=0), LABEL_CHARACTERS)
    return max(int(WIDTH_IN / widest_in), 1)


def add_legend(chart: Chart, handles: Iterable[Any], labels: Sequence[str]) -> None:
    if labels:
        # A label that starts with an underscore would be left out.
        texts = [f" {label}" for label in fitted(labels)]
        columns = _legend_columns(labels)
        chart.legend(
            list(handles),
            texts,
            loc="lower left",
            ncols=columns,
            frameon=False,
            fontsize=FONT_PT,
            borderaxespad=0.1,
            handletextpad=0.5,
            columnspacing=1.0,
            labelspacing=0.45,
        )


def log_axis(axes: Axes, which: str, ticks: Sequence[float] = ()) -> None:
    """Call it after plotting. `ticks` are thinned where their labels would touch."""
    getattr(axes, f"set_{which}scale")("log")
    axis = getattr(axes, f"{which}axis")
    low, high = axis.get_view_interval()
    if high < NARROWEST * low:
        middle = math.sqrt(low * high)
        low, high = middle / math.sqrt(NARROWEST), middle * math.sqrt(NARROWEST)
        getattr(axes, f"set_{which}lim")(low, high)
    decades = math.log10(high / low)
    axis.set_minor_locator(NullLocator())
    if ticks:
        kept = [min(ticks)]
        for tick in sorted(ticks):
            if math.log10(tick / kept[-1]) > decades / 12:
                kept.append(tick)
        axis.set_ticks(kept)
    else:
        steps = (1,) if decades > 2.5 else (1, 2, 5) if decades > 0.8 else (1, 1.5, 2, 3, 4, 5, 7)
        axis.set_major_locator(LogLocator(subs=steps, numticks=7))
    axis.set_major_formatter(FuncFormatter(_tick))
