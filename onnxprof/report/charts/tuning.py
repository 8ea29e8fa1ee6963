"""The charts for the results of `onnxprof tune`."""

from typing import Any

from matplotlib.axes import Axes

from onnxprof.bench.number_format import drop_text, factor, number
from onnxprof.profiler.tables import Tables
from onnxprof.report.charts.canvas import FONT_PT, Chart, case_link, log_axis, new_chart
from onnxprof.report.charts.styles import COLOURS, GREY, Style, style
from onnxprof.report.trials import speed_up, without_load
from onnxprof.results.recording import TuneRecording
from onnxprof.results.tune import Outcome
from onnxprof.tuner.limits import NO_DROP, excess, latency_front, over_limits
from onnxprof.tuner.outcomes import outcomes
from onnxprof.tuner.pareto_front import pareto_front, points

_FRONT: Style = {"color": GREY, "linestyle": "--", "linewidth": 1}
_OVER_LIMIT: Style = {"color": GREY, "marker": "x"}
_RING: Style = {"marker": "o", "markersize": 11, "markerfacecolor": "none", "markeredgewidth": 1.5}
_BEST, _DEFAULT = _RING | {"color": COLOURS[2]}, _RING | {"color": COLOURS[1], "marker": "s"}


def latency_against_throughput(tables: Tables[TuneRecording]) -> Chart | None:
    if not tables.measured:
        return None
    request, result = tables.recording.request, tables.recording.result
    measured = without_load(tables)
    over = [index for index in measured if excess(measured[index], request) > 1]
    groups: dict[str, tuple[list[Any], Style]] = {
        "frontier": (latency_front(measured), _FRONT),
        "within the limits": ([index for index in measured if index not in over], style(0)),
        "over a limit": (over, _OVER_LIMIT),
        "default": ([result.default], _DEFAULT),
        "best": ([result.best], _BEST),
    }
    groups = {name: group for name, group in groups.items() if set(group[0]) & measured.keys()}
    heading = "Latency against throughput"
    chart, axes = new_chart(heading, "ms per call", "samples per second", list(groups))
    latencies, rates = tables.cases["latency_ms"], tables.cases["samples_per_s"]
    handles = [_plot(axes, latencies[cases], rates[cases], look) for cases, look in groups.values()]
    for index, measurement in measured.items():
        ms, rate = latencies[index], rates[index]
        text = f"{tables.labels[index]}: {number(ms)} ms, {number(rate)} samples/s"
        text = f"{text}, {over_limits(measurement, request)}".removesuffix(", ")
        chart.mark(ms, rate, text, **case_link(tables, index))
    chart.caption = "The frontier joins the settings that no other beats in both."
    log_axis(axes, "x")
    axes.set_ylim(0, axes.get_ylim()[1] * 1.1)
    chart.add_legend(handles)
    return chart


def speed_against_quality(search: TuneRecording) -> Chart | None:
    timed, on_front = points(search), pareto_front(search)
    if not any(abs(point.drop) > NO_DROP for point in timed):
        return None
    over = [point for point in timed if point.trial.status is Outcome.OVER_LIMIT]
    unproven = [point for point in timed if point.trial.status is Outcome.NOT_PROVEN]
    winner = [point for point in timed if point.trial.candidate == search.result.winner]
    groups = {
        "front": (on_front, _FRONT),
        "within the limits": ([point for point in timed if point not in over + unproven], style(0)),
        "not proven": (unproven, style(1)),
        "over a limit": (over, _OVER_LIMIT),
        "best": (winner, _BEST),
    }
    groups = {name: group for name, group in groups.items() if group[0]}
    scale, unit = (1, "") if search.settings.has_own_metric else (100, ", in %")
    x_label = f"quality that is lost{unit}"
    chart, axes = new_chart("Speed against quality", x_label, "times as fast", list(groups))
    axes.axhline(1, color=GREY, linewidth=1)
    if search.request.max_drop is not None:
        axes.axvline(scale * search.request.max_drop, color=COLOURS[4], linestyle=":")
    handles = []
    for group, look in groups.values():
        losses, speeds = [scale * point.drop for point in group], [point.speed for point in group]
        handles.append(_plot(axes, losses, speeds, look))
    for point in on_front:
        place = (scale * point.drop, point.speed)
        axes.annotate(str(point.number), place, (7, 5), textcoords="offset points", size=FONT_PT)
    for point in timed:
        text = f"Trial {point.number}, {point.words}: {number(point.speed)}×"
        text += f", loses {drop_text(point.drop, point.score)}"
        chart.mark(scale * point.drop, point.speed, text, name=point.trial.name)
    axes.margins(0.12)
    chart.caption = "Each candidate that was timed. The front's numbers are for --take."
    chart.add_legend(handles)
    return chart


def fix_gains(search: TuneRecording) -> Chart | None:
    trials = [trial for trial in outcomes(search) if trial.ratio]
    if not trials:
        return None
    statuses = list(dict.fromkeys(trial.status for trial in trials))
    heading, names = "Gain of each fix, with 95% intervals", [trial.name for trial in trials]
    chart, axes = new_chart(heading, "times as fast", legend=statuses, rows=names)
    axes.axvline(1, color=GREY, linestyle="--")
    handles = {}
    for place, trial in enumerate(trials):
        gain, look = speed_up(trial), style(list(Outcome).index(trial.status))
        axes.hlines(place, gain.low or gain.value, gain.high or gain.value, color=look["color"])
        handles[trial.status] = _plot(axes, gain.value, place, look)
        text = f"{trial.name}: {factor(gain)}, {trial.status}"
        chart.mark(gain.value, place, text, name=trial.name)
    log_axis(axes, "x")
    chart.add_legend(handles.values())
    return chart


def _plot(axes: Axes, x: Any, y: Any, look: Style) -> Any:
    """Plot points and return their legend handle. No line joins them unless `look` sets one."""
    options: Style = {"linestyle": ""} | look
    return axes.plot(x, y, **options)[0]
