"""Charts for an operator benchmark."""

from typing import Any

from onnxprof.bench.number_format import number
from onnxprof.profiler.opbench.table import operator_table, row_labels
from onnxprof.profiler.roofline import highest
from onnxprof.profiler.tables import Tables
from onnxprof.report.charts.canvas import GREY, Chart, add_legend, log_axis, new_chart, style
from onnxprof.report.charts.case import draw_roofline
from onnxprof.text import counted


def timed(tables: Tables) -> Any:
    operators = operator_table(tables)
    operators["label"] = row_labels(operators)
    return operators[operators["gflops_per_s"].notna()]


def rates(tables: Tables) -> Chart:
    """A row for each shape, and a mark for each way in which it ran."""
    rows = timed(tables)
    adding = (rows["suite"] == "add-quantized").all()
    column, unit = ("gb_per_s", "GB/s") if adding else ("gflops_per_s", "GFLOP/s")
    ways = [label.strip() or rows["dtype"].iloc[0] for label in row_labels(rows.assign(name=""))]
    rows = rows.assign(way=ways)
    if rows["name"].nunique() == 1:
        rows = rows.assign(name=ways, way=rows["name"])
    names = list(dict.fromkeys(rows["name"]))
    legend = list(dict.fromkeys(rows["way"]))
    chart, axes = new_chart("Achieved rate", unit, legend=legend, rows=names)
    handles = []
    for position, way in enumerate(legend):
        of_way = rows[(rows["way"] == way) & rows["name"].isin(names)]
        handles += axes.plot(
            of_way[column], of_way["name"].map(names.index), linestyle="", **style(position)
        )
    for row in rows.to_dict("records"):
        text = f"{row['label']}: {number(row[column])} {unit}"
        chart.mark(row[column], names.index(row["name"]), text, name=row["label"])
    axes.grid(axis="y", color=GREY, alpha=0.15, linewidth=0.6)
    axes.set_xlim(0, axes.get_xlim()[1] * 1.05)
    add_legend(chart, handles, legend)
    return chart


def rooflines(tables: Tables) -> list[Chart]:
    charts, rows = [], timed(tables)
    for ceiling in highest(tables.recording.peaks):
        under_ceiling = rows[
            (rows["provider"] == ceiling.provider) & (rows["threads"] == ceiling.threads)
        ]
        kinds = under_ceiling.groupby(["pass", "dtype"], sort=False)
        groups = [
            (" ".join(key), style(position), each) for position, (key, each) in enumerate(kinds)
        ]
        if groups:
            title = f"Roofline: {ceiling.provider}, {counted(ceiling.threads, 'thread')}"
            charts.append(
                draw_roofline(title, groups, ceiling, lambda row: (row.label, {"name": row.label}))
            )
    return charts


def threads(tables: Tables, efficiency: bool = False) -> Chart:
    rows = timed(tables)
    rows = rows.assign(curve=row_labels(rows, without="threads")).sort_values(
        "threads", kind="stable"
    )
    names = list(dict.fromkeys(rows["curve"]))
    counts = sorted(set(rows["threads"]))
    crowded = rows["threads"][rows["oversubscribed"]]
    legend = [*names, "perfect", *(["more threads than cores"] if len(crowded) else [])]
    column, title = (
        ("thread_efficiency", "Efficiency") if efficiency else ("thread_speedup", "Speed-up")
    )
    against = f"against {counted(counts[0], 'thread')}"
    chart, axes = new_chart(f"{title} with threads", "threads", against, legend)
    handles: list[Any] = []
    for position, name in enumerate(names):
        curve = rows[rows["curve"] == name]
        handles += axes.plot(
            curve["threads"].astype(float), curve[column], linewidth=1.2, **style(position)
        )
    for row in rows.to_dict("records"):
        text = f"{row['label']}: {title.lower()} {number(row[column])}"
        chart.mark(row["threads"], row[column], text, name=row["label"])
    perfect = [1 if efficiency else count / counts[0] for count in counts]
    handles += axes.plot(counts, perfect, color=GREY, linestyle="--", linewidth=0.9)
    if len(crowded):
        handles.append(
            axes.axvspan(crowded.min() / 1.2, counts[-1] * 1.2, color=GREY, alpha=0.15, linewidth=0)
        )
    log_axis(axes, "x", counts)
    axes.set_ylim(0, max(axes.get_ylim()[1], 1.1))
    add_legend(chart, handles, legend)
    return chart
