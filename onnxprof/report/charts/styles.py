"""The colours and markers of chart series, and of operator types."""

from collections.abc import Iterable
from typing import Any

from onnxprof.profiler.tables import Tables

# After Okabe and Ito's palette, for colour blindness, and readable on white and on near-black.
COLOURS = ("#2a85c7", "#e69f00", "#009e73", "#cc79a7", "#d55e00", "#56b4e9", "#a39a1e")
GREY = "#8a8f98"
MARKERS = "osD^vPX<>"
OTHER = "other"
Style = dict[str, Any]


def style(position: int) -> Style:
    """Return the colour and marker of a chart's nth series. Colour alone never tells two apart."""
    colour, marker = COLOURS[position % len(COLOURS)], MARKERS[position % len(MARKERS)]
    return {"color": colour, "marker": marker, "markersize": 4.5}


def type_styles(tables: Tables) -> dict[str, Style]:
    """Return a style for each of the slowest operator types, and one for all the others."""
    shares = tables.op_types.groupby("op_type")["share"].sum(min_count=1).dropna()
    styles = {
        str(name): style(position)
        for position, name in enumerate(shares.nlargest(len(COLOURS)).index)
    }
    return styles | {OTHER: {"color": GREY, "marker": ".", "markersize": 4.5}}


def type_colour(styles: dict[str, Style], op_type: str) -> str:
    return str(styles.get(op_type, styles[OTHER])["color"])


def other_types(tables: Tables, op_types: Iterable[str]) -> str:
    """Return a caption that names the operator types which a chart draws as "other"."""
    others = sorted(set(op_types) - type_styles(tables).keys())
    return f"Other is {', '.join(others)}." if others else ""
