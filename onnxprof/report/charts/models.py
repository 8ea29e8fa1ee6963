"""The charts that compare models: where their time goes, and how well they use the machine."""

import numpy as np

from onnxprof.bench.number_format import number, percent
from onnxprof.profiler.tables import Tables
from onnxprof.report.charts.canvas import Chart, case_link, log_axis, new_chart, shorten
from onnxprof.report.charts.styles import (
    COLORS,
    GREY,
    MARKERS,
    OTHER,
    PLAIN,
    Style,
    style,
    type_styles,
)
from onnxprof.report.kernel_tables import type_labels
from onnxprof.report.model_tables import quickest_cases, times_by

_HEADINGS = {"kind": "Time by kind of layer", "op_type": "Time per operator type"}
# The markers and colors tell this many models apart in a legend.
MAX_NAMED = 24
MIN_SLICE = 0.02


def stacked_times(
    tables: Tables, key: str, cases: list[int], as_shares: bool = False
) -> Chart | None:
    """Draw a bar for each case, split by "kind" or by "op_type", in ms or in percent."""
    if not (cases := [index for index in cases if index in tables.timed]):
        return None
    times = times_by(tables, key, cases)
    colors = {name: look["color"] for name, look in type_styles(tables).items()}
    if key == "kind":
        kinds = (kind for kind in times.index if kind != OTHER)
        colors = dict(zip(kinds, COLORS, strict=False))
    # A slice that is too thin to see would only lengthen the legend.
    is_seen = (times / times.sum()).max(axis=1) >= MIN_SLICE
    colors = {name: color for name, color in colors.items() if is_seen.get(name, False)}
    colors |= {OTHER: GREY}
    others = [name for name in times.index if name not in colors]
    times = times.groupby(lambda name: name if name in colors else OTHER).sum()
    lengths_of = 100 * times / times.sum() if as_shares else times
    legend = [name for name in colors if name in times.index]
    rows = [tables.labels[index] for index in cases]
    own = type_labels(tables, cases) if key == "op_type" else {}
    labels = [own.get(name, name) for name in legend]
    chart, axes = new_chart(
        _HEADINGS[key], "% of kernel time" if as_shares else "ms per call", legend=labels, rows=rows
    )
    handles, starts = [], np.zeros(len(cases))
    for name in legend:
        lengths = lengths_of.loc[name].fillna(0).to_numpy(float)
        handles.append(axes.barh(range(len(cases)), lengths, 0.6, starts, color=colors[name]))
        for place, (index, start, length) in enumerate(zip(cases, starts, lengths, strict=True)):
            ms, share = times[index][name], percent(times[index][name] / (times[index].sum() or 1))
            link = {"case": index, "types": ", ".join(others) if name == OTHER else name}
            if length:
                text, end = f"{rows[place]}, {name}: {number(ms)} ms, {share}", start + length
                link = link if key == "op_type" else case_link(tables, index)
                chart.mark_box((start, place - 0.3), (end, place + 0.3), text, **link)
        starts = starts + lengths
    axes.set_xlim(0, 1.03 * starts.max() or 1)
    chart.add_legend(handles)
    return chart


def latency_against_macs(tables: Tables) -> Chart | None:
    """Plot each model's quickest case by its multiply-adds and latency, with its efficiency."""
    rows = tables.cases.iloc[quickest_cases(tables)].dropna(subset=["macs", "latency_ms"])
    if (rows := rows[rows["macs"] > 0]).empty:
        return None
    gmacs, times_ms = rows["macs"].astype(float) / 1e9, rows["latency_ms"]
    names = [
        shorten(tables.labels[index], 30)
        + (f" ({share} of peak)" if (share := percent(efficiency)) else "")
        for index, efficiency in zip(rows.index, rows["efficiency"], strict=True)
    ]
    ms_per_gmac = (rows["efficiency"] * times_ms / gmacs).dropna()
    legend = names[:MAX_NAMED] + ["at peak compute"] * bool(len(ms_per_gmac))
    heading, x = "Latency against multiply-adds", "billions of multiply-adds"
    chart, axes = new_chart(heading, x, "ms per call", legend)
    handles = []
    for place, (index, name) in enumerate(zip(rows.index, names, strict=True)):
        look: Style = style(place) | {"markersize": 7, "linestyle": ""}
        # While the markers tell the models apart, the colors stay those of the operator types.
        look |= {"color": PLAIN} if len(names) <= len(MARKERS) else {}
        handles += axes.plot(gmacs[index], times_ms[index], **look)[: place < MAX_NAMED]
        text = f"{name}: {number(times_ms[index])} ms for {number(gmacs[index])} G multiply-adds"
        chart.mark(gmacs[index], times_ms[index], text, **case_link(tables, index))
    if len(ms_per_gmac):
        ends = np.array([gmacs.min() / 1.3, gmacs.max() * 1.3])
        handles += axes.plot(ends, ends * ms_per_gmac.min(), color=GREY, linestyle="--", zorder=1)
        chart.caption = "Further above the line is less efficient."
    log_axis(axes, "x")
    log_axis(axes, "y")
    chart.add_legend(handles)
    return chart
