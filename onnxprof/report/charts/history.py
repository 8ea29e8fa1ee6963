"""The chart of one case's latency, quality or memory over a series of saved results."""

from onnxprof.bench.number_format import number
from onnxprof.profiler.history import HistoryPoint, Series
from onnxprof.report.charts.canvas import Chart, new_chart, shorten
from onnxprof.report.charts.styles import COLOURS, style

UNITS = {"latency_ms": "ms", "quality": "", "peak_rss_mb": "MB"}
TITLES = {"latency_ms": "Latency", "quality": "Quality", "peak_rss_mb": "Peak memory"}
MOST_TICKS = 4


def amount(measure: str, value: float) -> str:
    return f"{number(value, 4 if measure == 'quality' else 3)} {UNITS[measure]}".strip()


def when(point: HistoryPoint) -> str:
    return f"{point.created:%Y-%m-%d %H:%M}"


def over_time(series: Series, measure: str, name: str) -> Chart:
    """Plot latency, quality or memory across saved results, evenly spaced from oldest to newest."""
    points = series.having(measure)
    values = [getattr(point, measure) for point in points]
    steps = [step for step in series.steps if step.measure == measure and step.is_established]
    legend = ["step"] * bool(steps)
    unit = UNITS[measure] or points[-1].metric
    chart, axes = new_chart(f"{TITLES[measure]}: {name}", "results, oldest first", unit, legend)
    axes.plot(values, linewidth=1, **style(0))
    edges = [points.index(step.point) - 0.5 for step in steps]
    lines = [axes.axvline(edge, color=COLOURS[4], ls="--") for edge in edges]
    chart.add_legend(lines[:1])
    if measure != "quality":
        axes.set_ylim(0, 1.1 * max(values))
    ticks = range(0, len(points), -(-len(points) // MOST_TICKS))
    axes.set_xticks(ticks, [f"{points[tick].created:%Y-%m-%d}" for tick in ticks])
    chart.caption = shorten(f"{series.key.processor}, {series.key.hardware}", 100)
    for place, (point, value) in enumerate(zip(points, values, strict=True)):
        parts = [when(point), point.commit, point.runtime, series.key.processor]
        text = f"{amount(measure, value)} · {' · '.join(filter(None, parts))}"
        chart.mark(place, value, text, name=point.result)
    return chart
