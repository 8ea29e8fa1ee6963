"""The charts of one case: its kernels, its memory, its samples and its calls."""

from collections.abc import Callable
from typing import Any, cast

import numpy as np

from onnxprof.bench.number_format import number, percent
from onnxprof.bench.statistics import round_medians
from onnxprof.profiler.roofline import peak_for
from onnxprof.profiler.samples import timed_samples
from onnxprof.profiler.tables import Tables, title
from onnxprof.report.charts import styles
from onnxprof.report.charts.canvas import Chart, case_link, log_axis, new_chart
from onnxprof.report.charts.styles import COLOURS, GREY, OTHER, Style
from onnxprof.report.kernel_tables import type_labels
from onnxprof.report.summary import titled
from onnxprof.results.recording import Peak

# More marks than this would overlap. The slowest kernels are the ones kept.
MOST_MARKS = 250
# A series of a chart: its name in the legend, its style, and its rows.
Group = tuple[str, Style, Any]
_CHARTED = "kernel layers op_type time_ms share gflops_per_s gb_per_s".split()


def _by_type(tables: Tables, index: int, kernels: Any) -> list[Group]:
    # Selecting rows takes pandas some time for each column.
    looks, kernels = styles.type_styles(tables), kernels[_CHARTED].nlargest(MOST_MARKS, "time_ms")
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
    names = list(rows["op_type"].replace(type_labels(tables, [index])))
    chart, axes = new_chart(
        titled("Time per operator type", tables, index), "ms per call", rows=names
    )
    colours = [styles.type_colour(looks, name) for name in rows["op_type"]]
    axes.barh(range(len(rows)), rows["time_ms"], height=0.6, color=colours)
    return chart


def kernel_times(tables: Tables, index: int) -> Chart | None:
    if index not in tables.timed:
        return None
    kernels = tables.kernels_of[index]
    groups = _by_type(tables, index, kernels)
    heading = "Kernels in execution order" + _truncation(kernels)
    chart, axes = new_chart(heading, "position", "ms per call", [name for name, _, _ in groups])
    handles = []
    for _, look, rows in groups:
        axes.vlines(rows.index + 1, 0, rows["time_ms"], color=look["color"], linewidth=1.2)
        smaller: Style = look | {"markersize": 3.5}
        handles += axes.plot(rows.index + 1, rows["time_ms"], linestyle="", **smaller)
    for row in kernels[_CHARTED].nlargest(MOST_MARKS, "time_ms").sort_index().itertuples():
        text, link = _kernel_mark(row)
        chart.mark(cast(int, row.Index) + 1, row.time_ms, text, **link)
    chart.caption = styles.other_types(tables, kernels["op_type"])
    axes.set_xlim(-0.01 * len(kernels), 1.01 * len(kernels) + 1)
    axes.set_ylim(bottom=0)
    axes.locator_params(axis="x", integer=True)
    chart.add_legend(handles)
    return chart


def _truncation(kernels: Any) -> str:
    return f" (slowest {MOST_MARKS})" if len(kernels) > MOST_MARKS else ""


def roofline(tables: Tables, index: int) -> Chart | None:
    if index not in tables.timed:
        return None
    kernels = tables.kernels_of[index]
    kernels = kernels[(kernels["gflops_per_s"] > 0) & (kernels["gb_per_s"] > 0)]
    if kernels.empty:
        return None
    peak = peak_for(tables.recording.peaks, tables.measurements[index])
    heading = ("Roofline" if peak else "Rate against arithmetic intensity") + _truncation(kernels)
    chart = draw_roofline(heading, _by_type(tables, index, kernels), peak, _kernel_mark)
    chart.caption = f"{chart.caption} {styles.other_types(tables, kernels['op_type'])}".strip()
    return chart


def draw_roofline(
    heading: str, groups: list[Group], peak: Peak | None, mark_of: Callable[[Any], tuple[str, Any]]
) -> Chart:
    """Plot GFLOP/s against FLOPs per byte. `mark_of` gives each point's tooltip and link."""
    peak_rates = dict(sorted(peak.gflops_per_s.items())) if peak else {}
    names = [name for name, _, _ in groups] + [f"{precision} ceiling" for precision in peak_rates]
    chart, axes = new_chart(heading, "FLOPs per byte", "GFLOP/s", names)
    handles = []
    for _, look, rows in groups:
        intensity = rows["gflops_per_s"] / rows["gb_per_s"]
        handles += axes.plot(intensity, rows["gflops_per_s"], linestyle="", alpha=0.85, **look)
        for row, x in zip(rows.itertuples(), intensity, strict=True):
            text, link = mark_of(row)
            chart.mark(x, row.gflops_per_s, f"{text}, {number(row.gflops_per_s)} GFLOP/s", **link)
    if peak:
        chart.caption = (
            "A ceiling is the best rate that was measured here. Under its slope a kernel is held "
            "back by memory, and under its flat part by arithmetic."
        )
        low, high = axes.dataLim.intervalx
        for dashes, rate in zip(("-", "--", ":"), peak_rates.values(), strict=False):
            ridge = rate / peak.gb_per_s
            x = np.array([min(low, ridge) / 2, ridge, max(high, ridge) * 2])
            roof = np.minimum(x * peak.gb_per_s, rate)
            handles += axes.plot(x, roof, color=GREY, linestyle=dashes, zorder=1)
    log_axis(axes, "x")
    log_axis(axes, "y")
    chart.add_legend(handles)
    return chart


def live_memory(tables: Tables, index: int) -> Chart | None:
    if not tables.measurements[index].alive:
        return None
    kernels = tables.kernels_of[index]
    chart, axes = new_chart("Activations across the call", "kernel, in execution order", "MB alive")
    axes.stairs(kernels["live_mb"], np.arange(len(kernels) + 1) + 0.5, fill=True, color=COLOURS[0])
    for row in kernels.nlargest(MOST_MARKS, "live_mb").sort_index().itertuples():
        text = f"{title(row)}: {number(row.live_mb)} MB alive"
        chart.mark(cast(int, row.Index) + 1, row.live_mb, text, kernel=row.Index)
    chart.caption = "Activations are the results that layers hand to each other."
    axes.locator_params(axis="x", integer=True)
    return chart


def sample_latencies(tables: Tables, index: int) -> Chart | None:
    """Plot the latency of each input sample, as a bar whose width is its share of all calls."""
    if not tables.measurements[index].samples_ms():
        return None
    rows = timed_samples(tables, index).sort_values("latency_ms")
    chart, axes = new_chart("Latency by sample, the quickest first", "% of calls", "ms per call")
    edges = 100 * np.concatenate([[0], rows["share"].cumsum()])
    axes.stairs(rows["latency_ms"], edges, fill=True, color=COLOURS[0])
    for row, left, right in zip(rows.to_dict("records"), edges, edges[1:], strict=False):
        text = f"{row['sample']} ({row['shapes']}): {number(row['latency_ms'])} ms"
        chart.mark_box((left, 0), (right, row["latency_ms"]), text, name=row["sample"])
    axes.set_xlim(0, 100)
    return chart


def timeline(tables: Tables, index: int) -> Chart | None:
    measurement, link = tables.measurements[index], case_link(tables, index)
    if not measurement.turns:
        return None
    starts = [t.start_s + (np.cumsum(t.calls_ms) - t.calls_ms) / 1e3 for t in measurement.turns]
    at, calls = np.concatenate(starts), np.concatenate([t.calls_ms for t in measurement.turns])
    # Evenly by rank, so that the fastest and the slowest call are always among those shown.
    shown = np.argsort(calls)[np.unique(np.linspace(0, len(calls) - 1, MOST_MARKS).astype(int))]
    names = ["call", "round's median"]
    chart, axes = new_chart("Latency over time", "seconds into the run", "ms per call", names)
    handles = axes.plot(at[shown], calls[shown], ".", color=COLOURS[0], alpha=0.5, markersize=5)
    medians = list(round_medians(measurement).values())
    handles += axes.plot([turn.start_s for turn in measurement.turns], medians, color=COLOURS[1])
    for turn, median in zip(measurement.turns, medians, strict=True):
        chart.mark(turn.start_s, median, f"A round's median: {number(median)} ms", **link)
    for call in np.sort(shown):
        chart.mark(at[call], calls[call], f"Call {call + 1}: {number(calls[call])} ms", **link)
    chart.caption = "In a round, each case has one short turn."
    if len(shown) < len(calls):
        chart.caption += f" {len(shown)} of {len(calls):,} calls are drawn, with the slowest."
    axes.set_ylim(0, calls.max() * 1.1)
    chart.add_legend(handles)
    return chart
