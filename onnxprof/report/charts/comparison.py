"""The charts for the results of `onnxprof compare`."""

from onnxprof.bench.number_format import number
from onnxprof.profiler.comparison import comparison_table, pair_changes, real_changes
from onnxprof.profiler.tables import Tables
from onnxprof.report.charts.canvas import BAR_UNDER_LABEL, FONT_PT, Chart, new_chart
from onnxprof.report.charts.styles import BAD, GOOD, GREY
from onnxprof.results.recording import CompareRecording

MAX_CHANGES, MAX_PAIRS = 6, 8
LEVEL_NAMES = {"family": "operator type", "layer": "layer"}
_COLORS = {"faster": GOOD, "slower": BAD}


def latencies(tables: Tables[CompareRecording]) -> Chart | None:
    """Draw A's and B's latency as bars, with B's in the color of the verdict."""
    pairs = comparison_table(tables).dropna(subset=["a_ms", "b_ms"])[:MAX_PAIRS]
    if pairs.empty:
        return None
    bars = [
        (f"{side}, {row['pair']}" if len(pairs) > 1 else side, row[column], color, row["pair"])
        for row in pairs.to_dict("records")
        for side, column, color in (
            ("A", "a_ms", GREY),
            ("B", "b_ms", _COLORS.get(row["verdict"], GREY)),
        )
    ]
    names, times_ms, colors, _ = zip(*bars, strict=True)
    chart, axes = new_chart("Latency", "ms per call", rows=names)
    drawn = axes.barh(range(len(bars)), times_ms, 0.6, color=colors)
    axes.bar_label(drawn, list(map(number, times_ms)), padding=3, size=FONT_PT)
    axes.set_xlim(0, 1.25 * max(times_ms))
    for place, (name, ms, _, pair) in enumerate(bars):
        chart.mark_bar(ms, place, f"{name}: {number(ms)} ms", name=pair)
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
    where = f" ({chosen['pair'].iloc[0]})" * (len(tables.recording.pairs) > 1)
    heading, rows = f"Largest changes, by {LEVEL_NAMES[level]}{where}", real[:MAX_CHANGES]
    chart, axes = new_chart(
        heading, "change from A to B, in ms", rows=list(rows["name"]), above=level == "layer"
    )
    colors = [BAD if change > 0 else GOOD for change in rows["change_ms"]]
    axes.barh(range(len(rows)), rows["change_ms"], BAR_UNDER_LABEL, color=colors)
    axes.axvline(0, color=GREY, linewidth=1)
    for place, (name, ms) in enumerate(zip(rows["name"], rows["change_ms"], strict=True)):
        text = f"{name}: {number(abs(ms))} ms {'slower' if ms > 0 else 'faster'} in B"
        chart.mark_bar(ms, place, text, name=name)
    chart.caption = "Only the largest changes that exceed the noise are drawn." * (len(rows) > 0)
    if rows.empty:
        axes.text(0.5, 0.5, "No change exceeds the noise", ha="center", transform=axes.transAxes)
    return chart
