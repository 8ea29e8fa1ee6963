"""The figure, axes and labels that all charts share. Margins are fixed, as auto-layout is slow."""

import io
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator

from onnxprof.profiler.tables import Tables
from onnxprof.report.charts.styles import GREY
from onnxprof.text import printable

WIDTH_IN, PLOT_IN, ROW_IN, TITLE_IN = 4.4, 1.6, 0.19, 0.27
FONT_PT = 9
# A chart is small, so that its text is large on a slide. As a PNG, it needs this resolution.
SLIDE_DPI, NOTEBOOK_DPI = 300, 150
# A generous width for one character at that size, and that of a legend's symbol and gaps.
CHARACTER_IN, HANDLE_IN = 0.075, 0.37
LABEL_CHARACTERS = 46
ROW_CHARACTERS, ABOVE_CHARACTERS = 21, 58
# The thickness of a bar whose label stands above it, as a share of its row.
BAR_UNDER_LABEL = 0.36
# A logarithmic axis spans at least this factor, so that it has ticks and noise stays small.
NARROWEST = 2
_LEGEND_STYLE: dict[str, Any] = {
    "loc": "lower left",
    "frameon": False,
    "fontsize": FONT_PT,
    "borderaxespad": 0.1,
    "handlelength": 1.3,
    "handletextpad": 0.3,
    "columnspacing": 0.9,
    "labelspacing": 0.45,
}


@dataclass(frozen=True)
class Mark:
    """A clickable area of a chart, with a tooltip. For a point, the two `corners` are equal."""

    corners: tuple[tuple[float, float], tuple[float, float]]
    text: str
    # What a click selects: a `case`, a `kernel` by position, operator `types`, or a row by its
    # `name`. With `inert`, it selects nothing.
    link: Mapping[str, Any]


class Chart(Figure):
    """A matplotlib figure with clickable areas (`marks`). A notebook shows it without pyplot."""

    def __init__(self, legend_labels: Sequence[str] = (), **options: Any) -> None:
        super().__init__(**options)
        self.marks: list[Mark] = []
        self.heading, self.caption, self._legend_labels = "", "", legend_labels
        # The axes that the user passed as `ax`, if the chart is drawn on those.
        self.user_axes: Axes | None = None

    def mark(self, x: Any, y: Any, text: str, **link: Any) -> None:
        self.mark_box((x, y), (x, y), text, **link)

    def mark_bar(self, length: Any, y: float, text: str, height: float = 0.6, **link: Any) -> None:
        """Add a clickable area with the tooltip `text`, over a bar drawn by `barh`."""
        self.mark_box((0, y - height / 2), (length, y + height / 2), text, **link)

    def mark_box(
        self, start: tuple[Any, Any], end: tuple[Any, Any], text: str, **link: Any
    ) -> None:
        if not any(map(pd.isna, (*start, *end))):
            corners = (float(start[0]), float(start[1])), (float(end[0]), float(end[1]))
            self.marks.append(Mark(corners, text, link))

    def add_legend(self, handles: Iterable[Any]) -> None:
        """Draw the legend, with one handle for each label that was given to `new_chart`."""
        if not (labels := self._legend_labels):
            return
        # A label that starts with an underscore would be left out.
        texts = [f" {label}" for label in fitted(labels)]
        if self.user_axes:
            self.user_axes.legend(list(handles), texts, frameon=False, fontsize="small")
        else:
            self.legend(list(handles), texts, ncols=_legend_columns(labels), **_LEGEND_STYLE)

    def savefig(self, *args: Any, **options: Any) -> None:
        super().savefig(*args, **{"dpi": SLIDE_DPI, **options})

    def _repr_png_(self) -> bytes:
        buffer = io.BytesIO()
        self.savefig(buffer, format="png", dpi=NOTEBOOK_DPI)
        return buffer.getvalue()


_USER_AXES: ContextVar[Axes | None] = ContextVar("axes", default=None)


@contextmanager
def drawing_on(axes: Axes) -> Iterator[None]:
    """Make `new_chart` use the caller's axes for the length of a `with`."""
    token = _USER_AXES.set(axes)
    try:
        yield
    finally:
        _USER_AXES.reset(token)


def case_link(tables: Tables, index: Any) -> dict[str, Any]:
    """Return a `Mark.link` that selects a case and its table row when it is clicked."""
    return {"case": index, "name": tables.labels[index]}


def fitted(labels: Sequence[str], most: int = LABEL_CHARACTERS, lines: int = 1) -> list[str]:
    """Shorten labels to `most` characters, placing the ellipsis so that they stay distinct."""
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


def new_chart(
    title: str,
    x: str,
    y: str = "",
    legend: Sequence[str] = (),
    rows: Sequence[str] = (),
    above: bool = False,
) -> tuple[Chart, Axes]:
    """Return an empty chart with room for its legend.

    `rows` are labels down the y axis. With `above` they stand over their bars, where long ones fit.
    """
    row_labels = (
        fitted(rows, ABOVE_CHARACTERS) if above else fitted(rows, 2 * ROW_CHARACTERS, lines=2)
    )
    chart, font = Chart(legend), {}
    chart.heading = printable(title)
    if axes := _USER_AXES.get():
        chart.user_axes = axes
        axes.set_title(shorten(title), loc="left", weight="bold")
    else:
        axes = _laid_out(chart, title, legend, ["\n"] * len(rows) if above else row_labels)
        font = {"size": FONT_PT}
        axes.tick_params(labelsize=FONT_PT)
    axes.set_xlabel(shorten(x, 40), font)
    axes.set_ylabel(shorten(y, 24), font)
    axes.tick_params(length=0)
    # Clear of the lowest label on the other axis.
    axes.tick_params(axis="x", pad=9)
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.spines["bottom"].set_color(GREY)
    # Grid lines would run through labels that stand above their bars.
    axes.grid(axis="x" if rows else "y", color=GREY, alpha=0.25 * (not above), linewidth=0.6)
    axes.set_axisbelow(True)
    axes.locator_params(nbins=5)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(FuncFormatter(_tick))
    if rows:
        axes.set_yticks(range(len(rows)), [""] * len(rows) if above else row_labels)
        axes.set_ylim(len(rows) - 0.4 - 0.2 * above, -0.6 - 0.15 * above)
    for place, label in enumerate(row_labels if above else ()):
        axes.text(0, place - 0.36, label, font, transform=axes.get_yaxis_transform())
    return chart, axes


def _laid_out(chart: Chart, title: str, legend: Sequence[str], rows: Sequence[str]) -> Axes:
    """Size a chart for its legend and its rows' labels, give it its title, and return its axes."""
    row_in = ROW_IN * (2.1 if any("\n" in label for label in rows) else 1.2)
    plot_in = max(len(rows) * row_in, min(PLOT_IN, 2.4 * row_in * len(rows))) if rows else PLOT_IN
    longest = min(max(map(len, rows), default=0), ROW_CHARACTERS)
    left_in = 0.2 + longest * CHARACTER_IN if rows else 0.65
    legend_rows = math.ceil(len(legend) / _legend_columns(legend))
    below_in = 0.5 + ROW_IN * legend_rows + (0.05 if legend else 0)
    height_in = below_in + plot_in + 0.08 + TITLE_IN
    chart.set_size_inches(WIDTH_IN, height_in)
    top = 1 - 0.05 / height_in
    chart.suptitle(shorten(title), x=0.01, y=top, ha="left", size=FONT_PT + 1, weight="bold")
    left, width = left_in / WIDTH_IN, 1 - (left_in + 0.25) / WIDTH_IN
    return chart.add_axes((left, below_in / height_in, width, plot_in / height_in))


def _tick(value: float, _: object = None) -> str:
    if abs(value) >= 1e6:
        return f"{value / 1e6:g}M"
    return f"{value / 1e3:g}k" if abs(value) >= 1e4 else f"{value:.4g}"


def _legend_columns(labels: Sequence[str]) -> int:
    """Return the most columns that fit. They are filled one by one, each as wide as its longest."""
    lengths = np.minimum(list(map(len, labels)), LABEL_CHARACTERS)

    def width_in(count: int) -> float:
        return sum(HANDLE_IN + CHARACTER_IN * part.max() for part in np.array_split(lengths, count))

    return max((n for n in range(1, len(labels) + 1) if width_in(n) <= WIDTH_IN), default=1)


def log_axis(axes: Axes, which: str, ticks: Sequence[float] = ()) -> None:
    """Make the "x" or "y" axis logarithmic, after plotting. Crowded `ticks` are thinned out."""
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
        axis.label.set_text(f"{axis.label.get_text()} (log)")
        steps = (1,) if decades > 2.5 else (1, 2, 5) if decades > 0.8 else (1, 1.5, 2, 3, 4, 5, 7)
        axis.set_major_locator(LogLocator(subs=steps, numticks=7))
    axis.set_major_formatter(FuncFormatter(_tick))
