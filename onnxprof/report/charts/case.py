"""The charts of one case: its kernels, its memory, its samples and its calls."""

from collections.abc import Callable, Mapping
from functools import partial
from itertools import cycle
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.patches import Patch

from onnxprof.bench.number_format import number, percent
from onnxprof.bench.statistics import round_medians
from onnxprof.profiler.roofline import peak_for
from onnxprof.profiler.samples import timed_samples
from onnxprof.profiler.tables import Tables, title
from onnxprof.report.charts import styles
from onnxprof.report.charts.canvas import (
    BAR_UNDER_LABEL,
    FONT_PT,
    Chart,
    fitted,
    log_axis,
    new_chart,
)
from onnxprof.report.charts.styles import COLORS, GREY, OTHER, PLAIN, Style, type_color
from onnxprof.report.kernel_tables import type_labels
from onnxprof.report.summary import titled
from onnxprof.results.recording import Peak

# More marks than this would overlap. The slowest kernels are the ones kept.
MAX_MARKS = 250
MAX_BARS = 6
# A roofline names this many kernels, if each loses this share of a call against the peak.
MAX_NAMED, NAMED_LOSS, NAME_CHARACTERS, LABEL_PT = 3, 0.002, 26, 8
# A series of a chart: its name in the legend, its style, and its rows.
Group = tuple[str, Style, Any]
_CHARTED = "kernel layers op_type time_ms share gflops_per_s gb_per_s".split()


class Bar(NamedTuple):
    name: str
    time_ms: float
    share: float
    color: str
    link: dict[str, Any]


def _by_type(tables: Tables, index: int, kernels: Any) -> list[Group]:
    # Selecting rows takes pandas some time for each column.
    looks, kernels = styles.type_styles(tables), kernels[_CHARTED].nlargest(MAX_MARKS, "time_ms")
    types = kernels["op_type"].where(kernels["op_type"].isin(looks), OTHER)
    own, names = type_labels(tables, [index]), (name for name in looks if name in set(types))
    return [(own.get(name, name), looks[name], kernels[types == name]) for name in names]


def _kernel_mark(kernel: Any) -> tuple[str, dict[str, Any]]:
    time = f"{number(kernel.time_ms)} ms, {percent(kernel.share)}"
    return f"{title(kernel)} ({kernel.op_type}): {time}", {"kernel": kernel.Index}


def op_type_bars(tables: Tables, index: int) -> Chart | None:
    if index not in tables.timed:
        return None
    rows, looks = tables.rows(tables.op_types, index), styles.type_styles(tables)
    own, bars = type_labels(tables, [index]), []
    shown = len(rows) if len(rows) <= MAX_BARS else MAX_BARS - 1
    for name, time_ms, share in rows[["op_type", "time_ms", "share"]][:shown].to_numpy():
        link = {"case": index, "types": name}
        bars.append(Bar(own.get(name, name), time_ms, share, type_color(looks, name), link))
    if len(rest := rows[shown:]):
        link = {"case": index, "types": ", ".join(rest["op_type"])}
        time_ms, share = rest[["time_ms", "share"]].sum()
        bars.append(Bar(f"{len(rest)} others", time_ms, share, GREY, link))
    return _time_bars(titled("Time per operator type", tables, index), bars)


def slowest_layers(tables: Tables, index: int) -> Chart | None:
    if index not in tables.timed:
        return None
    looks, kernels = styles.type_styles(tables), tables.kernels_of[index]
    rows: Any = kernels[_CHARTED].nlargest(MAX_BARS, "time_ms").itertuples()
    bars = []
    for row in rows:
        link = {"case": index, "kernel": row.Index}
        bars.append(Bar(title(row), row.time_ms, row.share, type_color(looks, row.op_type), link))
    return _time_bars(titled("Slowest layers", tables, index), bars)


def _time_bars(heading: str, bars: list[Bar]) -> Chart:
    names, times_ms, shares, colors, _ = zip(*bars, strict=True)
    chart, axes = new_chart(heading, "ms per call", rows=names, above=True)
    drawn = axes.barh(range(len(bars)), times_ms, BAR_UNDER_LABEL, color=colors)
    axes.bar_label(drawn, list(map(percent, shares)), padding=3, size=FONT_PT)
    axes.set_xlim(0, 1.15 * max(times_ms) or 1)
    for place, bar in enumerate(bars):
        text = f"{bar.name}: {number(bar.time_ms)} ms, {percent(bar.share)}"
        chart.mark_bar(bar.time_ms, place, text, BAR_UNDER_LABEL, **bar.link)
    return chart


def _kernel_bars(
    chart: Chart, axes: Axes, kernels: Any, column: str, colors: Any, text_of: Callable[[Any], str]
) -> None:
    """Draw a bar for each kernel in execution order. Of too many, each bar shows the highest."""
    count = len(kernels)
    width = -(-count // MAX_MARKS)
    highest = kernels[column].fillna(0).groupby(np.arange(count) // width).idxmax()
    boxes = []
    for bar, row in enumerate(kernels.loc[highest, [*_CHARTED, "live_mb"]].itertuples()):
        left, top = bar * width + 0.5, getattr(row, column)
        right = min(left + width, count + 0.5)
        # A gap between the bars would hide them where they are thin.
        gap = 0.1 * (count <= MAX_MARKS / 4)
        left, right = left + gap, right - gap
        boxes.append([(left, 0), (left, top), (right, top), (right, 0)])
        chart.mark_box((left, 0), (right, top), text_of(row), kernel=row.Index)
    axes.add_collection(PolyCollection(boxes, facecolors=list(colors[highest]), linewidths=0))
    axes.set_xlim(0.5, count + 0.5)
    axes.set_ylim(0, 1.05 * kernels[column].max() or 1)
    axes.locator_params(axis="x", integer=True)
    chart.caption = f"Each bar is the highest of {width:,} kernels in a row." * (width > 1)


def kernel_times(tables: Tables, index: int) -> Chart | None:
    if index not in tables.timed:
        return None
    kernels, looks = tables.kernels_of[index], styles.type_styles(tables)
    groups = _by_type(tables, index, kernels)
    heading, names = "Kernels in execution order", [name for name, _, _ in groups]
    chart, axes = new_chart(heading, "position", "ms per call", names)
    colors = kernels["op_type"].map(partial(type_color, looks))
    _kernel_bars(chart, axes, kernels, "time_ms", colors, lambda row: _kernel_mark(row)[0])
    chart.caption = f"{chart.caption} {styles.other_types(tables, kernels['op_type'])}".strip()
    chart.add_legend(Patch(color=look["color"]) for _, look, _ in groups)
    return chart


def roofline(tables: Tables, index: int) -> Chart | None:
    if index not in tables.timed:
        return None
    kernels = tables.kernels_of[index]
    kernels = kernels[(kernels["gflops_per_s"] > 0) & (kernels["gb_per_s"] > 0)]
    if kernels.empty:
        return None
    peak = peak_for(tables.recording.peaks, tables.measurements[index])
    heading = "Roofline" if peak else "Rate against arithmetic intensity"
    heading += f" (slowest {MAX_MARKS})" if len(kernels) > MAX_MARKS else ""
    groups = _by_type(tables, index, kernels)
    # The layers that would gain most from running at the peak are named.
    losses = kernels["lost_ms"][[place for *_, rows in groups for place in rows.index]]
    worst = losses[losses > NAMED_LOSS * kernels["time_ms"].sum()].nlargest(MAX_NAMED).index
    named = {place: title(kernels.loc[place]) for place in worst}
    chart = draw_roofline(heading, groups, peak, _kernel_mark, named)
    chart.caption = "Numbered: the layers with most time to gain." * bool(named)
    return chart


def draw_roofline(
    heading: str,
    groups: list[Group],
    peak: Peak | None,
    mark_of: Callable[[Any], tuple[str, Any]],
    named: Mapping[Any, str],
) -> Chart:
    """Plot GFLOP/s against FLOPs per byte. `mark_of` gives each point's tooltip and link.

    `named` has the labels to write beside points, by the index of their rows.
    """
    rates = sorted(peak.gflops_per_s.items(), key=lambda item: -item[1]) if peak else []
    peak_names = [f"peak {precision} {number(rate)} GFLOP/s" for precision, rate in rates]
    # One peak is named above its line. Several can lie too close together for that.
    legend = [name for name, _, _ in groups] + peak_names * (len(rates) > 1)
    chart, axes = new_chart(heading, "FLOPs per byte", "GFLOP/s", legend)
    handles, points = [], {}
    for _, look, rows in groups:
        intensity = rows["gflops_per_s"] / rows["gb_per_s"]
        handles += axes.plot(intensity, rows["gflops_per_s"], linestyle="", alpha=0.85, **look)
        for row, x in zip(rows.itertuples(), intensity, strict=True):
            text, link = mark_of(row)
            chart.mark(x, row.gflops_per_s, f"{text}, {number(row.gflops_per_s)} GFLOP/s", **link)
            points[row.Index] = (x, row.gflops_per_s)
    if peak:
        lines = _draw_peaks(axes, peak.gb_per_s, [rate for _, rate in rates])
        handles += lines * (len(lines) > 1)
        font: Style = {"textcoords": "offset points", "va": "top", "size": LABEL_PT}
        texts = {"left": f"peak bandwidth {number(peak.gb_per_s)} GB/s"}
        texts |= {"right": peak_names[0]} if len(rates) == 1 else {}
        for x, (side, text) in enumerate(texts.items()):
            axes.annotate(text, (x, 1), (3 - 3 * x, 3), "axes fraction", ha=side, **font)
    log_axis(axes, "x")
    log_axis(axes, "y")
    if peak:
        # The labels of the peaks stand above the lines, and the numbers under the points.
        low, high = axes.get_ylim()
        axes.set_ylim(low / (high / low) ** (0.2 * bool(named)), high * (high / low) ** 0.12)
    _name_points(axes, {name: points[place] for place, name in named.items()})
    chart.add_legend(handles)
    return chart


def _draw_peaks(axes: Axes, gb_per_s: float, rates: list[float]) -> list[Any]:
    ridges, lines = [rate / gb_per_s for rate in rates], []
    low, high = min([axes.dataLim.xmin, *ridges]) / 2, max([axes.dataLim.xmax, *ridges]) * 2
    for rate, ridge, dashes in zip(rates, ridges, cycle(("-", "--", ":"))):
        x = np.array([low, ridge, high])
        roof = np.minimum(x * gb_per_s, rate)
        lines += axes.plot(x, roof, color=GREY, linestyle=dashes, linewidth=1.2, zorder=1)
    return lines


def _name_points(axes: Axes, points: dict[str, tuple[float, float]]) -> None:
    """Number some points, and list their names in the corner under a roofline's flat part."""
    line = {"arrowstyle": "-", "color": GREY, "linewidth": 0.6, "shrinkA": 0}
    look: Style = {"size": LABEL_PT, "textcoords": "offset points"}
    labels = fitted(list(points), NAME_CHARACTERS)
    from_left = sorted((point, rank) for rank, point in enumerate(points.values(), 1))
    for rank, (label, point) in enumerate(zip(labels, points.values(), strict=True), 1):
        # The points often lie close together, so their numbers fan out from left to right.
        offset = (12 * (from_left.index((point, rank)) - 1), -15)
        axes.annotate(str(rank), point, offset, ha="center", arrowprops=line, **look)
        offset = (0, 3 + round(1.55 * LABEL_PT) * (len(labels) - rank))
        axes.annotate(f"{rank}: {label}", (1, 0), offset, "axes fraction", ha="right", **look)


def live_memory(tables: Tables, index: int) -> Chart | None:
    if not tables.measurements[index].alive:
        return None
    kernels, heading = tables.kernels_of[index], titled("Activations during a call", tables, index)
    chart, axes = new_chart(heading, "kernel, in execution order", "MB in memory")
    colors = pd.Series(PLAIN, kernels.index)
    _kernel_bars(
        chart, axes, kernels, "live_mb", colors, lambda x: f"{title(x)}: {number(x.live_mb)} MB"
    )
    return chart


def sample_latencies(tables: Tables, index: int) -> Chart | None:
    """Plot the latency of each input sample, as a bar whose width is its share of all calls."""
    if not tables.measurements[index].samples_ms():
        return None
    rows = timed_samples(tables, index).sort_values("latency_ms")
    chart, axes = new_chart("Latency by sample, the quickest first", "% of calls", "ms per call")
    edges = 100 * np.concatenate([[0], rows["share"].cumsum()])
    axes.stairs(rows["latency_ms"], edges, fill=True, color=PLAIN)
    for row, left, right in zip(rows.to_dict("records"), edges, edges[1:], strict=False):
        text = f"{row['sample']} ({row['shapes']}): {number(row['latency_ms'])} ms"
        chart.mark_box((left, 0), (right, row["latency_ms"]), text, name=row["sample"])
    axes.set_xlim(0, 100)
    return chart


def timeline(tables: Tables, index: int) -> Chart | None:
    measurement = tables.measurements[index]
    if not measurement.turns:
        return None
    starts = [t.start_s + (np.cumsum(t.calls_ms) - t.calls_ms) / 1e3 for t in measurement.turns]
    at, calls = np.concatenate(starts), np.concatenate([t.calls_ms for t in measurement.turns])
    # Evenly by rank, so that the fastest and the slowest call are always among those shown.
    shown = np.argsort(calls)[np.unique(np.linspace(0, len(calls) - 1, MAX_MARKS).astype(int))]
    names = ["call", "median of a burst"]
    chart, axes = new_chart(
        titled("Latency over time", tables, index), "seconds into the run", "ms per call", names
    )
    handles = axes.plot(at[shown], calls[shown], ".", color=PLAIN, alpha=0.5, markersize=5)
    medians = list(round_medians(measurement).values())
    handles += axes.plot([turn.start_s for turn in measurement.turns], medians, color=COLORS[1])
    for turn, median in zip(measurement.turns, medians, strict=True):
        chart.mark(turn.start_s, median, f"Median of this burst: {number(median)} ms", inert=1)
    for call in np.sort(shown):
        chart.mark(at[call], calls[call], f"Call {call + 1}: {number(calls[call])} ms", inert=1)
    chart.caption = "The calls were timed in short bursts."
    if len(shown) < len(calls):
        chart.caption += f" {len(shown)} of {len(calls):,} calls are drawn, with the slowest."
    axes.set_ylim(0, calls.max() * 1.1)
    chart.add_legend(handles)
    return chart
