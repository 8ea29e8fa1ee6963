"""Charts of one case."""

from collections.abc import Callable
from typing import Any, cast

import numpy as np

from onnxprof.bench.number_format import number, percent
from onnxprof.bench.statistics import round_medians
from onnxprof.profiler.roofline import peak_for
from onnxprof.profiler.tables import Tables, title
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
    type_styles,
)
from onnxprof.results.recording import Peak

# More marks than this cannot be told apart. The slowest kernels are the ones kept.
MOST_MARKS = 250


def _by_type(tables: Tables, kernels: Any) -> list[tuple[str, dict[str, Any], Any]]:
    styles = type_styles(tables)
    kernels = kernels.nlargest(MOST_MARKS, "time_ms")
    kinds = kernels["op_type"].where(kernels["op_type"].isin(styles), OTHER)
    return [
        (name, look, kernels[kinds == name])
        for name, look in styles.items()
        if (kinds == name).any()
    ]


def _about(kernel: Any) -> str:
    return (
        f"{title(kernel)} ({kernel.op_type}): {number(kernel.time_ms)} ms, {percent(kernel.share)}"
    )


def op_type_bars(tables: Tables, index: int) -> Chart:
    rows, styles = tables.rows(tables.op_types, index), type_styles(tables)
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
    for row in kernels.nlargest(MOST_MARKS, "time_ms").sort_index().itertuples():
        chart.mark(cast(int, row.Index) + 1, row.time_ms, _about(row), kernel=row.Index)
    chart.caption = other_types(tables, kernels["op_type"])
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
    ceiling = peak_for(tables.recording.peaks, tables.measurements[index])
    heading, kernels = (
        "Roofline" if ceiling else "Rate against arithmetic intensity",
        rated(tables, index),
    )
    heading += f" (slowest {MOST_MARKS})" * (len(kernels) > MOST_MARKS)
    chart = draw_roofline(
        heading,
        _by_type(tables, kernels),
        ceiling,
        lambda row: (_about(row), {"kernel": row.Index}),
    )
    chart.caption = f"{chart.caption} {other_types(tables, kernels['op_type'])}".strip()
    return chart


def draw_roofline(
    heading: str,
    groups: list[tuple[str, dict[str, Any], Any]],
    ceiling: Peak | None,
    about: Callable[[Any], tuple[str, dict[str, Any]]],
) -> Chart:
    """`about` gives a row's words, and what its mark leads to."""
    peaks = dict(sorted(ceiling.gflops_per_s.items())) if ceiling else {}
    names = [name for name, _, _ in groups] + [f"{precision} ceiling" for precision in peaks]
    chart, axes = new_chart(heading, "FLOPs per byte", "GFLOP/s", names)
    handles: list[Any] = []
    for _, look, rows in groups:
        intensity = rows["gflops_per_s"] / rows["gb_per_s"]
        handles += axes.plot(intensity, rows["gflops_per_s"], linestyle="", alpha=0.85, **look)
        for row, x in zip(rows.itertuples(), intensity, strict=True):
            text, leads = about(row)
            chart.mark(x, row.gflops_per_s, f"{text}, {number(row.gflops_per_s)} GFLOP/s", **leads)
    if ceiling:
        chart.caption = (
            "A ceiling is the best rate that was measured here. Under its slope a kernel is held "
            "back by memory, and under its flat part by arithmetic."
        )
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
    for turn, median in zip(measurement.turns, medians, strict=True):
        chart.mark(
            turn.start_s,
            median,
            f"A round's median: {number(median)} ms",
            **case_leads(tables, index),
        )
    for each in np.sort(shown):
        chart.mark(
            at[each],
            calls[each],
            f"Call {each + 1}: {number(calls[each])} ms",
            **case_leads(tables, index),
        )
    chart.caption = "In a round, each case has one short turn."
    if len(shown) < len(calls):
        chart.caption += f" {len(shown)} of {len(calls):,} calls are drawn, with the slowest."
    axes.set_ylim(0, calls.max() * 1.1)
    add_legend(chart, handles, names)
    return chart
