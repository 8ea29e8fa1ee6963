"""The chart of one case's latency, quality or memory over a series of saved results."""

from onnxprof.bench.number_format import number
from onnxprof.profiler.history import HistoryPoint, HistoryStep, Series
from onnxprof.report.charts.canvas import Chart, fitted, new_chart, shorten
from onnxprof.report.charts.styles import BAD, GOOD, PLAIN

UNITS = {"latency_ms": "ms", "quality": "", "peak_rss_mb": "MB"}
TITLES = {"latency_ms": "Latency", "quality": "Quality", "peak_rss_mb": "Peak memory"}
MAX_TICKS = 4


def amount(measure: str, value: float) -> str:
    return f"{number(value, 4 if measure == 'quality' else 3)} {UNITS[measure]}".strip()


def when(point: HistoryPoint) -> str:
    return f"{point.created:%Y-%m-%d %H:%M}"


def is_worse(step: HistoryStep) -> bool:
    return (step.after > step.before) != (step.measure == "quality")


def over_time(series: Series, measure: str, name: str) -> Chart:
    """Plot latency, quality or memory across saved results, evenly spaced from oldest to newest."""
    points = series.having(measure)
    has_commits = len({point.commit for point in points} - {""}) > 1
    values = [getattr(point, measure) for point in points]
    steps = [step for step in series.steps if step.measure == measure and step.is_established]
    kinds = {worse: "got worse" if worse else "got better" for worse in map(is_worse, steps)}
    unit = UNITS[measure] or points[-1].metric
    x = f"{'commit' if has_commits else 'date'}, oldest first"
    chart, axes = new_chart(f"{TITLES[measure]}: {name}", x, unit, list(kinds.values()))
    axes.plot(values, "o-", color=PLAIN, linewidth=1, markersize=4.5)
    edges = [points.index(step.point) - 0.5 for step in steps]
    lines = {
        worse: axes.axvline(edge, color=BAD if worse else GOOD, ls="--")
        for edge, worse in zip(edges, map(is_worse, steps), strict=True)
    }
    chart.add_legend(lines.values())
    if measure != "quality":
        axes.set_ylim(0, 1.1 * max(values))
    ticks = range(0, len(points), -(-len(points) // MAX_TICKS))
    names = [point.commit[:7] if has_commits else f"{point.created:%Y-%m-%d}" for point in points]
    axes.set_xticks(ticks, fitted([names[tick] for tick in ticks]))
    chart.caption = shorten(f"{series.key.processor}, {series.key.hardware}", 100)
    for place, (point, value) in enumerate(zip(points, values, strict=True)):
        parts = [when(point), point.commit, point.runtime, series.key.processor]
        text = f"{amount(measure, value)} · {' · '.join(filter(None, parts))}"
        chart.mark(place, value, text, name=point.result)
    return chart
