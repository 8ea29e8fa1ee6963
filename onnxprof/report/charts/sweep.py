"""Charts across the cases of a profile."""

from typing import Any

import numpy as np
import pandas as pd

from onnxprof.bench.number_format import number
from onnxprof.profiler.scaling import swept_axes
from onnxprof.profiler.tables import Tables
from onnxprof.report.charts.canvas import (
    COLOURS,
    GREY,
    OTHER,
    Chart,
    add_legend,
    case_leads,
    log_axis,
    new_chart,
    other_types,
    style,
    type_styles,
)
from onnxprof.results.sweeps import labels, series

# An axis ends this factor beyond its values. A wider interval runs off it, and flattens no curve.
MOST_ROOM = 2


def curve_axes(tables: Tables) -> list[str]:
    timed = {i: case for i, case in tables.measured.items() if tables.latencies[i]}
    return [axis for axis in [*swept_axes(tables), "threads"] if series(timed, axis)]


def _size_axis(axes: Any, sizes: list[int]) -> None:
    if min(sizes) > 0:
        log_axis(axes, "x", sorted(set(sizes)))


def _axis_name(axis: str) -> str:
    return "batch size" if axis == "batch" else axis.removeprefix("dim ")


def curves(tables: Tables, axis: str, throughput: bool) -> Chart:
    """Latency or throughput against a swept size, with intervals and the line of linear scaling."""
    groups = series(tables.measured, axis)
    names = labels([tables.measured[group[0]] for group in groups], without=axis)
    ideal = "perfect speed-up" if axis == "threads" else f"time in proportion to {_axis_name(axis)}"
    legend = [name or tables.measured[g[0]].model for name, g in zip(names, groups, strict=True)]
    unit = "samples per second" if throughput else "ms per call"
    chart, axes = new_chart(
        "Throughput" if throughput else "Latency", _axis_name(axis), unit, [*legend, ideal]
    )
    handles: list[Any] = []
    guides: list[Any] = []
    for position, group in enumerate(groups):
        rows = tables.cases.iloc[group]
        sizes = np.array([tables.measured[index].size(axis) for index in group], float)
        lines = rows[["latency_ms", "latency_low_ms", "latency_high_ms"]].to_numpy(float).T
        first = int(np.argmax(sizes > 0))
        growth = sizes[first] / sizes if axis == "threads" else sizes / sizes[first]
        lines = np.vstack([lines, np.where(sizes > 0, lines[0, first] * growth, np.nan)])
        if throughput:
            lines = rows["batch"].fillna(1).to_numpy(float) * 1e3 / lines
        handles += axes.plot(sizes, lines[0], linewidth=1.5, **style(position))
        for index, size, value in zip(group, sizes, lines[0], strict=True):
            text = f"{tables.labels[index]}: {number(value)} {unit}"
            chart.mark(size, value, text, **case_leads(tables, index))
        axes.fill_between(
            sizes, lines[1], lines[2], color=style(position)["color"], alpha=0.2, linewidth=0
        )
        guides += axes.plot(sizes, lines[3], color=GREY, linestyle="--", linewidth=0.9, zorder=1)
    _size_axis(
        axes, [tables.measured[index].size(axis) or 0 for group in groups for index in group]
    )
    drawn = np.concatenate([line.get_ydata() for line in [*handles, *guides]])
    bottom = max(axes.dataLim.ymin, np.nanmin(drawn) / MOST_ROOM)
    top = min(axes.dataLim.ymax, np.nanmax(drawn) * MOST_ROOM)
    axes.set_ylim(0 if throughput else bottom / 1.1, top * 1.1)
    if not throughput:
        log_axis(axes, "y")
    add_legend(chart, [*handles, guides[0]], [*legend, ideal])
    return chart


def op_type_curves(tables: Tables, axis: str, group: list[int]) -> Chart:
    styles = type_styles(tables)
    columns = [
        tables.rows(tables.op_types, index).set_index("op_type")["time_ms"] for index in group
    ]
    times = pd.concat(columns, axis=1, keys=group)
    caption = other_types(tables, times.index)
    others = ", ".join(name for name in times.index if name not in styles)
    times = times.groupby(lambda name: name if name in styles else OTHER).sum(min_count=1)
    times = times.loc[[name for name in styles if name in times.index]]
    where = labels(list(tables.measured.values()), without=axis)[
        list(tables.measured).index(group[0])
    ]
    legend = list(map(str, times.index))
    chart, axes = new_chart(
        "Time per operator type" + (f": {where}" if where else ""),
        _axis_name(axis),
        "ms per call",
        legend,
    )
    sizes = [tables.measured[index].size(axis) or 0 for index in group]
    # Under a microsecond is below what a trace resolves.
    shown = times.where(times >= 1e-3)
    handles = [
        axes.plot(sizes, shown.loc[name], linewidth=1.5, **styles[name])[0] for name in legend
    ]
    for name in legend:
        for index, size, ms in zip(group, sizes, shown.loc[name], strict=True):
            text = f"{name}, {tables.labels[index]}: {number(ms)} ms"
            chart.mark(size, ms, text, case=index, types=others if name == OTHER else name)
    chart.caption = caption
    _size_axis(axes, sizes)
    if shown.notna().any(axis=None):
        log_axis(axes, "y")
    add_legend(chart, handles, legend)
    return chart


def by_case(tables: Tables, column: str, title: str, unit: str) -> Chart:
    """A bar for each case."""
    rows = tables.cases.iloc[list(tables.measured)].dropna(subset=column)
    chart, axes = new_chart(title, unit, rows=[tables.labels[index] for index in rows.index])
    axes.barh(range(len(rows)), rows[column], height=0.6, color=COLOURS[0])
    for place, (index, value) in enumerate(zip(rows.index, rows[column], strict=True)):
        text = f"{tables.labels[index]}: {number(value)} {unit}"
        chart.bar(value, place, text, **case_leads(tables, index))
    if column == "latency_ms":
        axes.hlines(
            range(len(rows)),
            rows["latency_low_ms"],
            rows["latency_high_ms"],
            color=COLOURS[1],
            linewidth=2,
        )
        axes.set_xlim(0, min(axes.get_xlim()[1], rows[column].max() * MOST_ROOM))
    return chart
