"""The charts of an operator benchmark."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

from onnxprof.bench.number_format import number
from onnxprof.profiler.opbench.table import operator_table, row_labels
from onnxprof.profiler.roofline import best_peaks
from onnxprof.profiler.tables import Tables
from onnxprof.report.charts.canvas import Chart, log_axis, new_chart
from onnxprof.report.charts.case import draw_roofline
from onnxprof.report.charts.styles import GREY, style
from onnxprof.text import counted

_REPEATED_PEAKS = (
    "The peaks were measured several times. The lines show the highest, and the table uses the one "
    "that was measured together with each operator."
)


def explained_name(names: Iterable[str]) -> str:
    """Spell out the first of the names that encodes a convolution's shape, if any does."""
    for name in names:
        if found := re.fullmatch(r"(\d+)to(\d+)_(\d+)_k(\d+)s(\d+)", name):
            inputs, outputs, size, side, stride = found.groups()
            return (
                f"{name} is a convolution from {inputs} to {outputs} channels on a {size}×{size} "
                f"input, with a {side}×{side} filter and stride {stride}."
            )
    return ""


def timed_operators(tables: Tables) -> Any:
    """Return the rows of the operator table that have a GFLOP/s value, with a `label` column."""
    operators = operator_table(tables)
    return operators.assign(label=row_labels(operators)).dropna(subset="gflops_per_s")


def achieved_rates(tables: Tables) -> Chart | None:
    """Plot the GFLOP/s or GB/s of each benchmarked operator, with a point for each setting."""
    if (rows := timed_operators(tables)).empty:
        return None
    is_memory_bound = (rows["suite"] == "add-quantized").all()
    column, unit = ("gb_per_s", "GB/s") if is_memory_bound else ("gflops_per_s", "GFLOP/s")
    ways = [label.strip() or rows["dtype"].iloc[0] for label in row_labels(rows.assign(name=""))]
    rows = rows.assign(way=ways)
    if rows["name"].nunique() == 1:
        rows = rows.assign(name=ways, way=rows["name"])
    names, legend = list(rows["name"].unique()), list(rows["way"].unique())
    chart, axes = new_chart("Speed of each operator", unit, legend=legend, rows=names)
    handles = []
    for position, (_, group) in enumerate(rows.groupby("way", sort=False)):
        places = group["name"].map(names.index)
        handles += axes.plot(group[column], places, linestyle="", **style(position))
    for row in rows.to_dict("records"):
        text = f"{row['label']}: {number(row[column])} {unit}"
        chart.mark(row[column], names.index(row["name"]), text, name=row["label"])
    chart.caption = explained_name(names)
    axes.grid(axis="y", color=GREY, alpha=0.15, linewidth=0.6)
    axes.set_xlim(0, axes.get_xlim()[1] * 1.05)
    chart.add_legend(handles)
    return chart


def _operator_mark(row: Any) -> tuple[str, dict[str, str]]:
    return f"{row.label}: {number(row.time_ms)} ms", {"name": row.label}


def rooflines(tables: Tables) -> Iterator[Chart]:
    """Draw one roofline of all the operators for each provider and thread count."""
    operators = timed_operators(tables)
    for peak in best_peaks(tables.recording.peaks):
        is_alike = (operators["provider"] == peak.provider) & (operators["threads"] == peak.threads)
        kinds = operators[is_alike].groupby(["pass", "dtype"], sort=False)
        if groups := [(" ".join(key), style(i), rows) for i, (key, rows) in enumerate(kinds)]:
            title = f"Roofline: {peak.provider}, {counted(peak.threads, 'thread')}"
            chart = draw_roofline(title, groups, peak, _operator_mark, {})
            is_repeated = len({measured.group for measured in tables.recording.peaks}) > 1
            chart.caption = _REPEATED_PEAKS * is_repeated
            yield chart


def thread_scaling(tables: Tables, efficiency: bool = False) -> Chart | None:
    if (rows := timed_operators(tables)).empty:
        return None
    rows = rows.assign(curve=row_labels(rows, without="threads"))
    rows = rows.sort_values("threads", kind="stable")
    counts, crowded = sorted(set(rows["threads"])), rows["threads"][rows["oversubscribed"]]
    legend = [*rows["curve"].unique(), "perfect"]
    legend += ["more threads than cores"] if len(crowded) else []
    column = "thread_efficiency" if efficiency else "thread_speedup"
    title = "Efficiency" if efficiency else "Speed-up"
    against = f"against {counted(counts[0], 'thread')}"
    chart, axes = new_chart(f"{title} with threads", "threads", against, legend)
    handles: list[Any] = []
    for position, (_, curve) in enumerate(rows.groupby("curve", sort=False)):
        threads = curve["threads"].astype(float)
        handles += axes.plot(threads, curve[column], linewidth=1.2, **style(position))
    for row in rows.to_dict("records"):
        text = f"{row['label']}: {title.lower()} {number(row[column])}"
        chart.mark(row["threads"], row[column], text, name=row["label"])
    perfect = [1 if efficiency else count / counts[0] for count in counts]
    handles += axes.plot(counts, perfect, color=GREY, linestyle="--", linewidth=0.9)
    if len(crowded):
        left, right = crowded.min() / 1.2, counts[-1] * 1.2
        handles.append(axes.axvspan(left, right, color=GREY, alpha=0.15, linewidth=0))
    log_axis(axes, "x", counts)
    axes.set_ylim(0, max(axes.get_ylim()[1], 1.1))
    chart.add_legend(handles)
    return chart
