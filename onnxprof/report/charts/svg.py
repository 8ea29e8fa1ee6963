"""Turns a chart into SVG for the report, with a tooltip over each of its marks."""

import html
import io
import math
import re
import warnings
from collections.abc import Iterator
from typing import Any

import matplotlib as mpl

from onnxprof.report.charts.canvas import TITLE_IN, Chart
from onnxprof.text import printable

POINTS_PER_INCH = 72
MARK_PT = 5


def inline_svg(chart: Chart, prefix: str) -> str:
    """Return a chart as inline SVG. `prefix` keeps its ids apart from those of other charts."""
    buffer = io.StringIO()
    settings: Any = {"svg.fonttype": "none", "svg.hashsalt": prefix}
    # The page has the title as a heading, which can wrap.
    chart.suptitle("")
    with mpl.rc_context(settings), warnings.catch_warnings():
        # The browser draws the text, with its own fonts.
        warnings.filterwarnings("ignore", "Glyph|Matplotlib currently does not support")
        metadata = dict.fromkeys(["Creator", "Date", "Format", "Type"])
        chart.savefig(buffer, format="svg", transparent=True, metadata=metadata)
    text = buffer.getvalue()
    text = re.sub(
        r'<style.*?</style>|(?<=<g) id="[^"]*"', "", text[text.index("<svg") :], flags=re.DOTALL
    )
    top, (width, height) = TITLE_IN * POINTS_PER_INCH, chart.get_size_inches() * POINTS_PER_INCH
    start = f'<svg role="group" viewBox="0 {top:.2f} {width:.2f} {height - top:.2f}">'
    text = start + text.partition(">")[2]
    # Only inside tags, so that no label is touched.
    text = re.sub(
        r"\s*(<[^>]+>)\s*", lambda tag: re.sub(r"(\.\d\d)\d+(?=[ \"\n])", r"\1", tag[1]), text
    )
    return text.removesuffix("</svg>") + "".join(_shapes(chart)) + "</svg>"


def _shapes(chart: Chart) -> Iterator[str]:
    """Yield an invisible SVG rectangle, with a tooltip, for each clickable area of a chart.

    The chart must have been drawn already, so that its axis limits are final.
    """
    scale, height = POINTS_PER_INCH / chart.dpi, chart.get_figheight() * POINTS_PER_INCH
    for number, mark in enumerate(chart.marks):
        corners = chart.axes[0].transData.transform(mark.corners) * scale
        if not math.isfinite(corners.sum()):
            continue
        # Each reaches a little past what is drawn. The page's script takes that off again.
        (left, _), (_, top) = corners.min(axis=0) - MARK_PT, corners.max(axis=0) + MARK_PT
        across, down = abs(corners[1] - corners[0]) + 2 * MARK_PT
        link = "".join(f' data-{k}="{html.escape(str(v))}"' for k, v in mark.link.items())
        # The arrow keys reach the others, so that a chart is one stop for the Tab key.
        yield (
            f'<rect class="mark" tabindex="{-bool(number)}" x="{left:.2f}" '
            f'y="{height - top:.2f}" width="{across:.2f}" height="{down:.2f}"{link}>'
            f"<title>{html.escape(printable(mark.text))}</title></rect>"
        )
