"""The chart of a generation."""

from typing import Any

from onnxprof.bench.number_format import number
from onnxprof.profiler.tables import Tables
from onnxprof.report.charts.canvas import Chart, add_legend, new_chart, style


def generating(tables: Tables) -> list[int]:
    """The cases that have steps after the first token."""
    return [index for index in tables.measured if len(tables.rows(tables.steps, index)) > 1]


def steps(tables: Tables, indices: list[int]) -> Chart:
    names = [tables.labels[index] for index in indices]
    chart, axes = new_chart(
        "Time for each token after the first", "tokens in the context", "ms per step", names
    )
    handles = []
    for position, index in enumerate(indices):
        rows = tables.rows(tables.steps, index)[1:]
        look: dict[str, Any] = style(position) | {
            "markevery": max(len(rows) // 12, 1),
            "linewidth": 1.2,
        }
        handles += axes.plot(rows["context"].astype(float), rows["latency_ms"], **look)
        for row in rows[:: look["markevery"]].to_dict("records"):
            text = f"{tables.labels[index]}, token {row['step']}: {number(row['latency_ms'])} ms"
            chart.mark(
                row["context"], row["latency_ms"], text, case=index, name=f"token {row['step']}"
            )
    axes.set_ylim(0, axes.get_ylim()[1] * 1.1)
    axes.locator_params(axis="x", integer=True)
    add_legend(chart, handles, names)
    return chart
