"""Charts that set several cases side by side."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from onnxprof.bench.number_format import number
from onnxprof.profiler.scaling import swept_axes
from onnxprof.profiler.tables import Tables
from onnxprof.report.charts.canvas import FONT_PT, Chart, case_link, log_axis, new_chart
from onnxprof.report.charts.styles import BAD, GREY, OTHER, PLAIN, other_types, style, type_styles
from onnxprof.report.deployment import rate_series
from onnxprof.report.kernel_tables import type_labels
from onnxprof.report.model_tables import times_by
from onnxprof.report.summary import labels_without
from onnxprof.results.case import Case
from onnxprof.results.sweeps import labels, series

# An axis ends at most this factor beyond its values, so that a wide interval flattens no curve.
MAX_ROOM = 2


def curve_axes(tables: Tables) -> list[str]:
    """Return the swept settings, such as the batch size, against which latency can be plotted."""
    timed = {i: case for i, case in tables.measured.items() if tables.latencies[i]}
    return [axis for axis in [*swept_axes(tables), "threads"] if series(timed, axis)]


def timed_series(tables: Tables) -> list[tuple[str, list[int]]]:
    """Return pairs of a swept setting and the profiled cases that differ only in that setting.

    For example, `("batch", [0, 1, 2])`, where the numbers are case indices.
    """
    return [(axis, group) for axis in curve_axes(tables) for group in series(tables.timed, axis)]


def _size_axis(axes: Any, axis: str, cases: list[Case]) -> None:
    """Make the x axis logarithmic, with ticks at the cases' values of a swept setting."""
    values = {case.amount(axis) or 0: case.values()[axis] for case in cases}
    if min(values) > 0:
        log_axis(axes, "x", sorted(values))
    if axis == "size":
        axes.set_xticks(ticks := axes.get_xticks(), [values[tick] for tick in ticks])


def _axis_name(axis: str) -> str:
    return {"batch": "batch size", "size": "pixels"}.get(axis, axis.removeprefix("dim "))


def curves(tables: Tables, axis: str, throughput: bool) -> Chart:
    """Plot latency or throughput against a setting, such as the batch size, named by `axis`.

    A dashed line shows what linear scaling would give.
    """
    groups = series(tables.measured, axis)
    names = labels([tables.measured[group[0]] for group in groups], without=axis)
    ideal = {"threads": "perfect speed-up", "batch": "no gain from batching"}.get(
        axis, f"time in proportion to {_axis_name(axis)}"
    )
    legend = [name or tables.measured[g[0]].model for name, g in zip(names, groups, strict=True)]
    unit = "samples per second" if throughput else "ms per call"
    heading = f"{'Throughput' if throughput else 'Latency'} by {_axis_name(axis)}"
    chart, axes = new_chart(heading, _axis_name(axis), unit, [*legend, ideal])
    handles, guides = [], []
    for position, group in enumerate(groups):
        rows = tables.cases.iloc[group]
        sizes = np.array([tables.measured[index].amount(axis) for index in group], float)
        lines = rows[["latency_ms", "latency_low_ms", "latency_high_ms"]].to_numpy(float).T
        first = int(np.argmax(sizes > 0))
        growth = sizes[first] / sizes if axis == "threads" else sizes / sizes[first]
        lines = np.vstack([lines, np.where(sizes > 0, lines[0, first] * growth, np.nan)])
        if throughput:
            lines = rows["batch"].fillna(1).to_numpy(float) * 1e3 / lines
        look: dict[str, Any] = style(position) | ({"color": PLAIN} if len(groups) == 1 else {})
        handles += axes.plot(sizes, lines[0], linewidth=1.5, **look)
        for index, size, value in zip(group, sizes, lines[0], strict=True):
            text = f"{tables.labels[index]}: {number(value)} {unit}"
            chart.mark(size, value, text, **case_link(tables, index))
        axes.fill_between(sizes, lines[1], lines[2], color=look["color"], alpha=0.2, linewidth=0)
        guides += axes.plot(sizes, lines[3], color=GREY, linestyle="--", linewidth=0.9, zorder=1)
    _size_axis(axes, axis, [tables.measured[index] for group in groups for index in group])
    drawn = np.concatenate([line.get_ydata() for line in [*handles, *guides]])
    bottom = max(axes.dataLim.ymin, np.nanmin(drawn) / MAX_ROOM)
    top = min(axes.dataLim.ymax, np.nanmax(drawn) * MAX_ROOM)
    axes.set_ylim(0 if throughput else bottom / 1.1, top * 1.1)
    if not throughput:
        log_axis(axes, "y")
    chart.add_legend([*handles, guides[0]])
    return chart


def op_type_curves(tables: Tables, axis: str, group: list[int]) -> Chart:
    styles = type_styles(tables)
    times = times_by(tables, "op_type", group)
    caption = other_types(tables, times.index)
    others = ", ".join(name for name in times.index if name not in styles)
    times = times.groupby(lambda name: name if name in styles else OTHER).sum(min_count=1)
    times = times.loc[[name for name in styles if name in times.index]]
    where, legend = labels_without(tables.measured, axis)[group[0]], list(map(str, times.index))
    x, own = _axis_name(axis), type_labels(tables, group)
    heading = f"Scaling of each operator type with {x}" + (f": {where}" if where else "")
    chart, axes = new_chart(heading, x, "ms per call", [own.get(name, name) for name in legend])
    sizes = [tables.measured[index].amount(axis) or 0 for index in group]
    # Under a microsecond is below what a trace resolves.
    shown = times.where(times >= 1e-3)
    handles = []
    for name in legend:
        handles += axes.plot(sizes, shown.loc[name], linewidth=1.5, **styles[name])
        for index, size, ms in zip(group, sizes, shown.loc[name], strict=True):
            text = f"{name}, {tables.labels[index]}: {number(ms)} ms"
            chart.mark(size, ms, text, case=index, types=others if name == OTHER else name)
    chart.caption = caption
    _size_axis(axes, axis, [tables.measured[index] for index in group])
    if shown.notna().any(axis=None):
        log_axis(axes, "y")
    chart.add_legend(handles)
    return chart


def by_case(tables: Tables, column: str, title: str, unit: str) -> Chart:
    """Draw one column of the cases table, with a bar for each case."""
    rows = tables.cases.iloc[list(tables.measured)].dropna(subset=column)
    chart, axes = new_chart(title, unit, rows=[tables.labels[index] for index in rows.index])
    ends = rows[["latency_low_ms", "latency_high_ms"]].to_numpy(float).T
    errors = np.nan_to_num(abs(ends - rows[column].to_numpy(float))) * (column == "latency_ms")
    drawn = axes.barh(range(len(rows)), rows[column], 0.6, xerr=errors, color=PLAIN, ecolor=GREY)
    chart.caption = "The lines at the ends are 95% intervals." * bool(errors.any())
    axes.bar_label(drawn, list(map(number, rows[column])), padding=3, size=FONT_PT)
    axes.set_xlim(0, 1.25 * (rows[column] + errors[1]).max() or 1)
    for place, (index, value) in enumerate(zip(rows.index, rows[column], strict=True)):
        text = f"{tables.labels[index]}: {number(value)} {unit}"
        chart.mark_bar(value, place, text, **case_link(tables, index))
    return chart


def latency_by_rate(tables: Tables) -> Chart | None:
    paced = {index: case for index, case in tables.measured.items() if case.rate}
    if not paced:
        return None
    groups = rate_series(tables)
    lines = {"p99": ("p99_ms", "-"), "median": ("latency_ms", ":")}
    lines = {name: line for name, line in lines.items() if tables.cases[line[0]].notna().any()}
    overloaded = [case.rate or 1 for i, case in paced.items() if tables.measurements[i].overload]
    legend = [f"{name} {line}".strip() for name in groups for line in lines]
    legend += ["overloaded"] if overloaded else []
    heading = "Latency at each offered rate"
    chart, axes = new_chart(heading, "calls per second", "ms with queueing", legend)
    handles = []
    for position, rows in enumerate(groups.values()):
        for percentile, (column, dashes) in lines.items():
            handles += axes.plot(rows["rate"], rows[column], linestyle=dashes, **style(position))
            for index, ms in zip(rows.index, rows[column], strict=True):
                text = f"{tables.labels[index]}: {percentile} {number(ms)} ms"
                chart.mark(rows["rate"][index], ms, text, **case_link(tables, index))
    handles += [axes.axvline(rate, color=BAD, linestyle="--") for rate in overloaded][:1]
    rates = [case.rate or 1 for case in paced.values()]
    axes.set_xlim(min(rates) / 1.2, max(rates) * 1.2)
    log_axis(axes, "x")
    if len(overloaded) < len(paced):
        log_axis(axes, "y")
    chart.add_legend(handles)
    return chart


def token_steps(tables: Tables, indices: Iterable[int]) -> Chart | None:
    """Draw the time of each generated token after the first, with a curve for each case."""
    steps = {i: tables.rows(tables.steps, i)[1:] for i in indices if i in tables.measured}
    steps = {index: rows for index, rows in steps.items() if len(rows)}
    if not steps:
        return None
    heading, legend = "Time for each token after the first", [tables.labels[i] for i in steps]
    chart, axes = new_chart(heading, "tokens in the context", "ms per step", legend)
    handles = []
    for position, (index, rows) in enumerate(steps.items()):
        stride, contexts = max(len(rows) // 12, 1), rows["context"].astype(float)
        look: dict[str, Any] = style(position) | {"markevery": stride, "linewidth": 1.2}
        handles += axes.plot(contexts, rows["latency_ms"], **look)
        for row in rows[::stride].to_dict("records"):
            name, ms = f"token {row['step']}", row["latency_ms"]
            text = f"{tables.labels[index]}, {name}: {number(ms)} ms"
            chart.mark(row["context"], ms, text, case=index, name=name)
    axes.set_ylim(0, axes.get_ylim()[1] * 1.1)
    axes.locator_params(axis="x", integer=True)
    chart.add_legend(handles)
    return chart
