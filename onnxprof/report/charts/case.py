"""Charts of one case."""

from typing import Any

import numpy as np

from onnxprof.analysis.roofline import ceiling_for
from onnxprof.analysis.statistics import round_medians
from onnxprof.analysis.tables import Tables
from onnxprof.report.charts.canvas import (
    COLOURS,
    GREY,
    OTHER,
    Chart,
    add_legend,
    log_axis,
    new_chart,
    type_styles,
)
from onnxprof.results.recording import Ceiling

# More marks than this cannot be told apart. The slowest kernels are the ones kept.
MOST_MARKS = 250
MOST_TYPES = 12


def _by_type(tables: Tables, kernels: Any) -> list[tuple[str, dict[str, Any], Any]]:
    styles = type_styles(tables)
    kernels = kernels.nlargest(MOST_MARKS, "time_ms")
    kinds = kernels["op_type"].where(kernels["op_type"].isin(styles), OTHER)
    return [
        (name, look, kernels[kinds == name])
        for name, look in styles.items()
        if (kinds == name).any()
    ]


def op_type_bars(tables: Tables, index: int) -> Chart:
    rows, styles = tables.rows(tables.op_types, index)[:MOST_TYPES], type_styles(tables)
    chart, axes = new_chart("Time per operator type", "ms per call", rows=list(rows["op_type"]))
    colours = [styles.get(name, styles[OTHER])["color"] for name in rows["op_type"]]
    axes.barh(range(len(rows)), rows["time_ms"], height=0.6, color=colours)
    return chart


def layers(tables: Tables, index: int) -> Chart:
    kernels = tables.kernels_of[index]
    groups = _by_type(tables, kernels)
    names = [name for name, _, _ in groups]
    slowest = f" (slowest {MOST_MARKS})" if len(kernels) > MOST_MARKS else ""
    chart, axes = new_chart(
        f"Kernels in execution order{slowest}", "position", "ms per call", names
    )
    handles = []
    for _, look, rows in groups:
        axes.vlines(rows.index + 1, 0, rows["time_ms"], color=look["color"], linewidth=1.2)
        smaller: dict[str, Any] = look | {"markersize": 3.5}
        handles += axes.plot(rows.index + 1, rows["time_ms"], linestyle="", **smaller)
    axes.set_xlim(-0.01 * len(kernels), 1.01 * len(kernels) + 1)
    axes.set_ylim(bottom=0)
    axes.locator_params(axis="x", integer=True)
    add_legend(chart, handles, names)
    return chart


def rated(tables: Tables, index: int) -> Any:
    """The kernels that have a place on a roofline."""
    kernels = tables.kernels_of[index]
    return kernels[(kernels["gflops_per_s"] > 0) & (kernels["gb_per_s"] > 0)]


def roofline(tables: Tables, index: int) -> Chart:
    ceiling = ceiling_for(tables.recording.ceilings, tables.measurements[index])
    title = "Roofline" if ceiling else "Rate against arithmetic intensity"
    return draw_roofline(title, _by_type(tables, rated(tables, index)), ceiling)


def draw_roofline(
    title: str, groups: list[tuple[str, dict[str, Any], Any]], ceiling: Ceiling | None
) -> Chart:
    peaks = dict(sorted(ceiling.gflops_per_s.items())) if ceiling else {}
    names = [name for name, _, _ in groups] + [f"{precision} ceiling" for precision in peaks]
    chart, axes = new_chart(title, "FLOPs per byte", "GFLOP/s", names)
    handles: list[Any] = []
    for _, look, rows in groups:
        intensity = rows["gflops_per_s"] / rows["gb_per_s"]
        handles += axes.plot(intensity, rows["gflops_per_s"], linestyle="", alpha=0.85, **look)
    low, high = axes.dataLim.intervalx
    for dashes, peak in zip(("-", "--", ":"), peaks.values(), strict=False):
        assert ceiling
        ridge = peak / ceiling.gb_per_s
        x = np.array([min(low, ridge) / 2, ridge, max(high, ridge) * 2])
        handles += axes.plot(
            x, np.minimum(x * ceiling.gb_per_s, peak), color=GREY, linestyle=dashes, zorder=1
        )
    log_axis(axes, "x")
    log_axis(axes, "y")
    add_legend(chart, handles, names)
    return chart


def timeline(tables: Tables, index: int) -> Chart:
    measurement = tables.measurements[index]
    starts = [t.start_s + (np.cumsum(t.calls_ms) - t.calls_ms) / 1e3 for t in measurement.turns]
    at, calls = np.concatenate(starts), np.concatenate([t.calls_ms for t in measurement.turns])
    # Evenly by rank, so that the fastest and the slowest call are always among those shown.
    shown = np.argsort(calls)[np.unique(np.linspace(0, len(calls) - 1, MOST_MARKS).astype(int))]
    names = ["call", "round's median"]
    chart, axes = new_chart("Latency over time", "seconds into the run", "ms per call", names)
    handles = axes.plot(at[shown], calls[shown], ".", color=COLOURS[0], alpha=0.5, markersize=5)
    medians = list(round_medians(measurement).values())
    handles += axes.plot([turn.start_s for turn in measurement.turns], medians, color=COLOURS[1])
    axes.set_ylim(0, calls.max() * 1.1)
    add_legend(chart, handles, names)
    return chart
