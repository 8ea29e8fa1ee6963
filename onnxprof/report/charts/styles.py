"""The colors and markers of chart series, and of operator types."""

from collections.abc import Iterable
from typing import Any

from onnxprof.profiler.tables import Tables

# These are readable on white and on near-black. None is green or red, since those two are kept for
# what is faster or passed, and what is slower or failed.
COLORS = ("#2f7ed8", "#f0a020", "#9467d6", "#27b3c9", "#e07bb5", "#a9744f", "#b5b02f")
# For a figure that belongs to no operator type, such as a latency.
PLAIN = "#5d7aa6"
GOOD, BAD = "#1a9e62", "#e0493e"
GREY = "#8a8f98"
MARKERS = "osD^vPX<>"
OTHER = "other"
Style = dict[str, Any]


def style(position: int) -> Style:
    """Return the color and marker of a chart's nth series. Color alone never tells two apart."""
    color, marker = COLORS[position % len(COLORS)], MARKERS[position % len(MARKERS)]
    return {"color": color, "marker": marker, "markersize": 4.5}


def type_styles(tables: Tables) -> dict[str, Style]:
    """Return a style for each of the slowest operator types, and one for all the others."""
    shares = tables.op_types.groupby("op_type")["share"].sum(min_count=1).dropna()
    styles = {
        str(name): style(position)
        for position, name in enumerate(shares.nlargest(len(COLORS)).index)
    }
    return styles | {OTHER: {"color": GREY, "marker": ".", "markersize": 4.5}}


def type_color(styles: dict[str, Style], op_type: str) -> str:
    return str(styles.get(op_type, styles[OTHER])["color"])


def other_types(tables: Tables, op_types: Iterable[str]) -> str:
    """Return a caption that names the operator types which a chart draws as "other"."""
    others = sorted(set(op_types) - type_styles(tables).keys())
    return f"Other is {', '.join(others)}." if others else ""
