"""The charts of load and of memory."""

from collections import defaultdict
from typing import Any, cast

from onnxprof.bench.number_format import number
from onnxprof.profiler.tables import Tables, title
from onnxprof.report.charts.canvas import (
    COLOURS,
    GREY,
    Chart,
    add_legend,
    case_leads,
    log_axis,
    new_chart,
    style,
)
from onnxprof.report.charts.case import MOST_MARKS
from onnxprof.results.sweeps import labels


def paced(tables: Tables) -> list[int]:
    return [index for index, case in tables.measured.items() if case.rate]


def latency_by_rate(tables: Tables) -> Chart:
    indices, groups = paced(tables), defaultdict(list)
    for index, name in zip(
        indices, labels([tables.measured[i] for i in indices], "rate"), strict=True
    ):
        groups[name].append(index)
    lines = {"p99": "-", "p50": ":"}
    names = [f"{name} {line}".strip() for name in groups for line in lines]
    over = tables.cases.iloc[indices].query("status == 'overloaded'")["rate"]
    names += ["overloaded"] * bool(len(over))
    chart, axes = new_chart(
        "Latency against rate", "calls offered a second", "ms from when due", names
    )
    handles: list[Any] = []
    for position, group in enumerate(groups.values()):
        rows = tables.cases.iloc[group].sort_values("rate")
        for column, dashes in zip(("p99_ms", "latency_ms"), lines.values(), strict=True):
            handles += axes.plot(rows["rate"], rows[column], linestyle=dashes, **style(position))
            for index, ms in zip(rows.index, rows[column], strict=True):
                text = (
                    f"{tables.labels[index]}: {'p99' if dashes == '-' else 'p50'} {number(ms)} ms"
                )
                chart.mark(rows["rate"][index], ms, text, **case_leads(tables, index))
    handles += [axes.axvline(rate, color=GREY, linestyle="--") for rate in over][:1]
    rates = [tables.measured[index].rate or 1 for index in indices]
    axes.set_xlim(min(rates) / 1.2, max(rates) * 1.2)
    log_axis(axes, "x")
    if len(over) < len(indices):
        log_axis(axes, "y")
    add_legend(chart, handles, names)
    return chart


def with_live(tables: Tables) -> list[int]:
    return [index for index, each in enumerate(tables.measurements) if each.alive]


def live_memory(tables: Tables, index: int) -> Chart:
    sizes = tables.kernels_of[index]["live_mb"]
    chart, axes = new_chart("Activations across the call", "kernel, in execution order", "MB alive")
    axes.stairs(
        sizes, [place + 0.5 for place in range(len(sizes) + 1)], fill=True, color=COLOURS[0]
    )
    for row in tables.kernels_of[index].nlargest(MOST_MARKS, "live_mb").sort_index().itertuples():
        text = f"{title(row)}: {number(row.live_mb)} MB alive"
        chart.mark(cast(int, row.Index) + 1, row.live_mb, text, kernel=row.Index)
    chart.caption = "Activations are the results that layers hand to each other."
    axes.locator_params(axis="x", integer=True)
    return chart
