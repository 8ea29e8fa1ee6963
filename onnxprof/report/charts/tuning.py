"""The charts for the results of `onnxprof tune`."""

import textwrap
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from onnxprof.bench.number_format import drop_text, factor_text, number
from onnxprof.profiler.tables import Tables
from onnxprof.report.charts.canvas import ABOVE_CHARACTERS, FONT_PT, Chart, log_axis, new_chart
from onnxprof.report.charts.styles import BAD, COLORS, GOOD, GREY, Style, style
from onnxprof.report.trials import alternatives, point_name, speed_up
from onnxprof.report.tune_answer import TUNED, goal_column, settings_text, versions
from onnxprof.results.recording import TuneRecording
from onnxprof.results.tune import Outcome
from onnxprof.tuner.descriptions import description
from onnxprof.tuner.limits import NO_DROP, excess, latency_pareto_front, over_limits
from onnxprof.tuner.outcomes import outcomes
from onnxprof.tuner.pareto_front import pareto_front, points

BAR_WIDTH, MAX_FIXES = 0.55, 5
_PARETO_FRONT: Style = {"color": COLORS[0], "linestyle": "--", "linewidth": 1}
_OVER_LIMIT: Style = {"color": BAD, "marker": "x"}
_RING: Style = {"marker": "o", "markersize": 11, "markerfacecolor": "none", "markeredgewidth": 1.5}
_BEST, _ORIGINAL = _RING | {"color": GOOD}, _RING | {"color": GREY, "marker": "s"}
_STATUS_STYLES: dict[Outcome, Style] = {
    Outcome.KEPT: {"color": GOOD, "marker": "o"},
    Outcome.NO_GAIN: {"color": GREY, "marker": "s"},
    Outcome.INCONCLUSIVE: {"color": GREY, "marker": "d"},
    Outcome.NOT_PROVEN: {"color": COLORS[1], "marker": "D"},
    Outcome.SLOWER: {"color": BAD, "marker": "v"},
    Outcome.OVER_LIMIT: _OVER_LIMIT,
    Outcome.OVER_OTHER_LIMIT: {"color": BAD, "marker": "P"},
    Outcome.FAILED: {"color": BAD, "marker": "X"},
}


def label_bars(axes: Axes, names: list[str], heights: list[float], texts: list[str]) -> None:
    """Name the upright bars at 0, 1 and so on, and write each one's figure above it."""
    axes.set_xticks(range(len(names)), names)
    axes.set_xlim(-0.75, len(names) - 0.25)
    axes.set_ylim(0, 1.18 * max(heights))
    for place, (height, text) in enumerate(zip(heights, texts, strict=True)):
        look: Style = {"ha": "center", "size": FONT_PT + 1, "weight": "bold"}
        axes.annotate(text, (place, height), (0, 4), textcoords="offset points", **look)


def before_and_after(tables: Tables[TuneRecording], is_faster: bool) -> Chart | None:
    shown, column = versions(tables.recording), goal_column(tables)
    heights = list(tables.cases[column][list(shown.values())].dropna())
    if len(heights) < 2 or tables.recording.request.goal == "capacity":
        return None
    title, unit = "Latency (lower is better)", "ms per call"
    if column == "samples_per_s":
        title, unit = "Throughput (higher is better)", "samples per second"
    chart, axes = new_chart(title, "", unit)
    colors = [GOOD if name == TUNED and is_faster else GREY for name in shown]
    axes.bar(range(len(shown)), heights, BAR_WIDTH, color=colors)
    label_bars(axes, list(shown), heights, list(map(number, heights)))
    for place, (name, height) in enumerate(zip(shown, heights, strict=True)):
        corners = (place - BAR_WIDTH / 2, 0), (place + BAR_WIDTH / 2, height)
        chart.mark_box(*corners, f"{name.capitalize()}: {number(height)} {unit}", name=name)
    return chart


def latency_against_throughput(tables: Tables[TuneRecording]) -> Chart | None:
    if not tables.measured:
        return None
    request, result = tables.recording.request, tables.recording.result
    measured = {
        i: tables.measurements[i] for i, case in tables.measured.items() if not case.workers
    }
    over = [index for index in measured if excess(measured[index], request) > 1]
    groups: dict[str, tuple[list[Any], Style]] = {
        "Pareto front": (latency_pareto_front(measured), _PARETO_FRONT),
        "within the limits": ([index for index in measured if index not in over], style(0)),
        "over a limit": (over, _OVER_LIMIT),
        "original": ([result.default], _ORIGINAL),
        "chosen": ([result.best], _BEST),
    }
    groups = {name: group for name, group in groups.items() if set(group[0]) & measured.keys()}
    heading = "Latency against throughput"
    chart, axes = new_chart(heading, "ms per call", "samples per second", list(groups))
    latencies, rates = tables.cases["latency_ms"], tables.cases["samples_per_s"]
    handles = [_plot(axes, latencies[cases], rates[cases], look) for cases, look in groups.values()]
    for index, measurement in measured.items():
        ms, rate = latencies[index], rates[index]
        text = f"{settings_text(measurement.case)}: {number(ms)} ms, {number(rate)} samples/s"
        text = f"{text}, {over_limits(measurement, request)}".removesuffix(", ")
        chart.mark(ms, rate, text, inert=1)
    chart.caption = "The points were timed at different moments, so compare them only roughly."
    log_axis(axes, "x")
    axes.set_ylim(0, axes.get_ylim()[1] * 1.1)
    chart.add_legend(handles)
    return chart


def speed_against_quality(search: TuneRecording) -> Chart | None:
    timed, listed = points(search), alternatives(search)
    if not any(abs(point.drop) > NO_DROP for point in timed):
        return None
    over = [point for point in timed if point.trial.status is Outcome.OVER_LIMIT]
    unproven = [point for point in timed if point.trial.status is Outcome.NOT_PROVEN]
    winner = [point for point in timed if point.trial.candidate == search.result.winner]
    front = pareto_front(search)
    groups = {
        "Pareto front": (front if len(front) > 1 else [], _PARETO_FRONT),
        "within the limits": ([point for point in timed if point not in over + unproven], style(0)),
        "not proven": (unproven, _STATUS_STYLES[Outcome.NOT_PROVEN]),
        "over a limit": (over, _OVER_LIMIT),
        "chosen": (winner, _BEST),
    }
    groups = {name: group for name, group in groups.items() if group[0]}
    scale, unit = (1, "") if search.settings.has_own_metric else (100, ", %")
    title, limit = "Speed against accuracy, for each trial", search.request.max_drop
    labels = [*groups, "original", *["your limit"] * (limit is not None)]
    chart, axes = new_chart(title, f"accuracy loss{unit}", "times as fast", labels)
    handles = []
    for group, look in groups.values():
        losses, speeds = [scale * point.drop for point in group], [point.speed for point in group]
        handles.append(_plot(axes, losses, speeds, look))
    handles.append(_plot(axes, 0, 1, {"color": GREY, "marker": "s"}))
    chart.mark(0, 1, "The original: 1× as fast", inert=1)
    if limit is not None:
        handles.append(axes.axvline(scale * limit, color=BAD, linestyle=":"))
    for point in listed:
        place = (scale * point.drop, point.speed)
        axes.annotate(str(point.number), place, (7, 5), textcoords="offset points", size=FONT_PT)
    # The points that have a row come last, so that they lie on top of those that they overlap.
    for point in sorted(timed, key=listed.__contains__):
        text = f"Trial {point.number}, {point.words}: {number(point.speed)}× as fast"
        text += f", accuracy loss {drop_text(point.drop, point.score)}"
        link = {"name": point_name(point)} if point in listed else {"inert": 1}
        chart.mark(scale * point.drop, point.speed, text, **link)
    axes.margins(0.12)
    chart.add_legend(handles)
    return chart


def fix_gains(search: TuneRecording, model: str = "") -> Chart | None:
    trials = [trial for trial in outcomes(search) if trial.ratio]
    if not trials:
        return None
    trials.sort(key=lambda trial: (trial.status is not Outcome.KEPT, trial.ratio))
    title = "Short trials of each fix"
    if len(trials) > MAX_FIXES:
        title = f"Short trials of the best {MAX_FIXES} of {len(trials)} fixes"
    title, trials = title + f' on the model "{model}"' * bool(model), trials[:MAX_FIXES]
    statuses = list(dict.fromkeys(trial.status for trial in trials))
    texts = (description(trial.change).removesuffix(".") or trial.name for trial in trials)
    names = [textwrap.shorten(text, ABOVE_CHARACTERS, placeholder="…") for text in texts]
    unit = "speed-up over the best so far"
    chart, axes = new_chart(title, unit, legend=statuses, rows=names, above=True)
    chart.caption = "Each fix was tried on top of those that had been kept."
    # The line at 1 is broken, so that it runs through no label.
    places = np.arange(len(trials))
    axes.vlines(np.ones(len(trials)), places - 0.2, places + 0.2, color=GREY, linewidth=1)
    handles = {}
    for place, trial in enumerate(trials):
        gain, look = speed_up(trial), _STATUS_STYLES[trial.status]
        axes.hlines(place, gain.low or gain.value, gain.high or gain.value, color=look["color"])
        handles[trial.status] = _plot(axes, gain.value, place, look)
        text = f"{trial.name}: {factor_text(gain)}, {trial.status}"
        chart.mark(gain.value, place, text, name=trial.name)
    log_axis(axes, "x")
    chart.add_legend(handles.values())
    return chart


def _plot(axes: Axes, x: Any, y: Any, look: Style) -> Any:
    """Plot points and return their legend handle. No line joins them unless `look` sets one."""
    options: Style = {"linestyle": ""} | look
    return axes.plot(x, y, **options)[0]
