"""The charts for the results of `onnxprof compare`."""

from onnxprof.bench.number_format import number
from onnxprof.profiler.comparison import comparison_table, pair_changes, real_changes
from onnxprof.profiler.tables import Tables
from onnxprof.report.charts.canvas import Chart, new_chart
from onnxprof.report.charts.styles import COLOURS, GREY
from onnxprof.results.recording import CompareRecording

MOST_CHANGES = 10


def ratios(tables: Tables[CompareRecording]) -> Chart | None:
    pairs = comparison_table(tables).dropna(subset="ratio")
    if pairs.empty:
        return None
    heading, places = "B's time over A's, with 95% intervals", range(len(pairs))
    chart, axes = new_chart(heading, "under 1, B is faster", rows=list(pairs["pair"]))
    axes.axvline(1, color=GREY, linestyle="--")
    axes.hlines(places, pairs["ratio_low"], pairs["ratio_high"], color=COLOURS[0], linewidth=2)
    axes.plot(pairs["ratio"], places, "o", color=COLOURS[0])
    for place, name, ratio in zip(places, pairs["pair"], pairs["ratio"], strict=True):
        chart.mark(ratio, place, f"{name}: B takes {number(ratio)}× A's time", name=name)
    return chart


def changes(tables: Tables[CompareRecording], level: str = "layer") -> Chart | None:
    """Plot how many ms each layer or operator family gained or lost from model A to model B.

    Only changes beyond the noise are drawn, for the first pair of cases that has any.
    """
    pairs = (pair_changes(tables, index) for index in range(len(tables.recording.pairs)))
    frames = [rows[rows["level"] == level] for rows in pairs if not rows.empty]
    if not frames:
        return None
    chosen = next((rows for rows in frames if not real_changes(rows).empty), frames[0])
    real = real_changes(chosen)
    count = f" ({MOST_CHANGES} of {len(real)})" if len(real) > MOST_CHANGES else ""
    heading, rows = f"Change by {level}{count}: {chosen['pair'].iloc[0]}", real[:MOST_CHANGES]
    chart, axes = new_chart(heading, "ms that B adds", rows=list(rows["name"]))
    colours = [COLOURS[4] if change > 0 else COLOURS[0] for change in rows["change_ms"]]
    axes.barh(range(len(rows)), rows["change_ms"], height=0.6, color=colours)
    axes.axvline(0, color=GREY, linewidth=1)
    for place, (name, ms) in enumerate(zip(rows["name"], rows["change_ms"], strict=True)):
        chart.mark_bar(ms, place, f"{name}: B adds {number(ms)} ms", name=name)
    if rows.empty:
        axes.text(0.5, 0.5, "No change exceeds its noise", ha="center", transform=axes.transAxes)
    return chart
