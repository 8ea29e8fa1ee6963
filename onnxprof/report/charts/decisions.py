"""Charts for comparing and tuning."""

from typing import Any

from onnxprof.bench.number_format import drop_text, factor, number
from onnxprof.bench.statistics import Estimate
from onnxprof.profiler.comparison import comparison_table, pair_changes, real_changes
from onnxprof.profiler.tables import Tables
from onnxprof.report.charts.canvas import (
    COLOURS,
    FONT_PT,
    GREY,
    Chart,
    add_legend,
    case_leads,
    log_axis,
    new_chart,
    style,
)
from onnxprof.results.recording import CompareRecording, TuneRecording
from onnxprof.results.tune import Outcome, Trial
from onnxprof.tuner.limits import NO_DROP, excess, frontier, over_limits
from onnxprof.tuner.outcomes import outcomes
from onnxprof.tuner.pareto_front import front, points

MOST_CHANGES = 10


def ratios(tables: Tables[CompareRecording]) -> Chart:
    pairs = comparison_table(tables).dropna(subset="ratio")
    chart, axes = new_chart(
        "B's time over A's, with 95% intervals", "under 1, B is faster", rows=list(pairs["pair"])
    )
    axes.axvline(1, color=GREY, linestyle="--")
    axes.hlines(
        range(len(pairs)), pairs["ratio_low"], pairs["ratio_high"], color=COLOURS[0], linewidth=2
    )
    axes.plot(pairs["ratio"], range(len(pairs)), "o", color=COLOURS[0])
    for place, row in enumerate(pairs.to_dict("records")):
        chart.mark(
            row["ratio"],
            place,
            f"{row['pair']}: B takes {number(row['ratio'])}× A's time",
            name=row["pair"],
        )
    return chart


def changes(tables: Tables[CompareRecording], level: str = "layer") -> Chart:
    """The changes that exceed their noise, for the first pair that has any at that level."""
    pairs = (pair_changes(tables, index) for index in range(len(tables.recording.pairs)))
    frames = [each[each["level"] == level] for each in pairs if not each.empty]
    rows = next((each for each in frames if not real_changes(each).empty), frames[0])
    pair, count = rows["pair"].iloc[0], len(rows := real_changes(rows))
    rows, level = (
        rows[:MOST_CHANGES],
        level + f" ({MOST_CHANGES} of {count})" * (count > MOST_CHANGES),
    )
    chart, axes = new_chart(f"Change by {level}: {pair}", "ms that B adds", rows=list(rows["name"]))
    colours = [COLOURS[4] if change > 0 else COLOURS[0] for change in rows["change_ms"]]
    axes.barh(range(len(rows)), rows["change_ms"], height=0.6, color=colours)
    axes.axvline(0, color=GREY, linewidth=1)
    for place, (name, ms) in enumerate(zip(rows["name"], rows["change_ms"], strict=True)):
        chart.bar(ms, place, f"{name}: B adds {number(ms)} ms", name=name)
    if rows.empty:
        axes.text(0.5, 0.5, "No change exceeds its noise", ha="center", transform=axes.transAxes)
    return chart


def frontier_chart(tables: Tables[TuneRecording]) -> Chart:
    search = tables.recording
    measured = {
        index: tables.measurements[index]
        for index in tables.measured
        if not tables.measured[index].workers
    }
    over = [
        index for index, measurement in measured.items() if excess(measurement, search.request) > 1
    ]
    ring = {"marker": "o", "markersize": 11, "markerfacecolor": "none", "markeredgewidth": 1.5}
    marks: dict[str, tuple[list[Any], dict[str, Any]]] = {
        "frontier": (frontier(measured), {"color": GREY, "linestyle": "--", "linewidth": 1}),
        "within the limits": ([index for index in measured if index not in over], style(0)),
        "over a limit": (over, {"color": GREY, "marker": "x"}),
        "default": ([search.result.default], ring | {"color": COLOURS[1], "marker": "s"}),
        "best": ([search.result.best], ring | {"color": COLOURS[2]}),
    }
    marks = {name: mark for name, mark in marks.items() if set(mark[0]) & measured.keys()}
    chart, axes = new_chart(
        "Latency against throughput", "ms per call", "samples per second", list(marks)
    )
    handles = []
    for indices, look in marks.values():
        rows = tables.cases.iloc[indices]
        look.setdefault("linestyle", "")
        handles += axes.plot(rows["latency_ms"], rows["samples_per_s"], **look)
    for index, measurement in measured.items():
        row = tables.cases.iloc[index]
        text = (
            f"{tables.labels[index]}: {number(row['latency_ms'])} ms, "
            f"{number(row['samples_per_s'])} samples/s"
        )
        text = f"{text}, {over_limits(measurement, search.request)}".removesuffix(", ")
        chart.mark(row["latency_ms"], row["samples_per_s"], text, **case_leads(tables, index))
    chart.caption = "The frontier joins the settings that no other beats in both."
    log_axis(axes, "x")
    axes.set_ylim(0, axes.get_ylim()[1] * 1.1)
    add_legend(chart, handles, list(marks))
    return chart


def has_losses(tables: Tables[TuneRecording]) -> bool:
    return any(abs(point.drop) > NO_DROP for point in points(tables.recording))


def quality_chart(tables: Tables[TuneRecording]) -> Chart:
    search = tables.recording
    every, best = points(search), front(search)
    own = tables.recording.settings.has_own_metric
    unit = 1 if own else 100
    ring = {"marker": "o", "markersize": 11, "markerfacecolor": "none", "markeredgewidth": 1.5}
    over = [point for point in every if point.trial.status is Outcome.OVER_LIMIT]
    unproven = [point for point in every if point.trial.status is Outcome.NOT_PROVEN]
    marks: dict[str, tuple[list[Any], dict[str, Any]]] = {
        "front": (best, {"color": GREY, "linestyle": "--", "linewidth": 1}),
        "within the limits": ([point for point in every if point not in over + unproven], style(0)),
        "not proven": (unproven, style(1)),
        "over a limit": (over, {"color": GREY, "marker": "x"}),
        "best": (
            [x for x in every if x.trial.candidate == search.result.winner],
            ring | {"color": COLOURS[2]},
        ),
    }
    marks = {name: mark for name, mark in marks.items() if mark[0]}
    lost = "quality that is lost" + ("" if own else ", in %")
    chart, axes = new_chart("Speed against quality", lost, "times as fast", list(marks))
    axes.axhline(1, color=GREY, linewidth=1)
    if search.request.max_drop is not None:
        axes.axvline(unit * search.request.max_drop, color=COLOURS[4], linestyle=":")
    handles = []
    for shown, look in marks.values():
        drops, speeds = [unit * x.drop for x in shown], [x.speed for x in shown]
        look.setdefault("linestyle", "")
        handles += axes.plot(drops, speeds, **look)
    for point in best:
        place = (unit * point.drop, point.speed)
        axes.annotate(str(point.number), place, (7, 5), textcoords="offset points", size=FONT_PT)
    for point in every:
        text = f"Trial {point.number}, {point.words}: {number(point.speed)}×"
        text += f", loses {drop_text(point.drop, point.score)}"
        chart.mark(unit * point.drop, point.speed, text, name=point.trial.name)
    axes.margins(0.12)
    chart.caption = "Each candidate that was timed. The front's numbers are for --take."
    add_legend(chart, handles, list(marks))
    return chart


def timed_fixes(tables: Tables[TuneRecording]) -> list[Trial]:
    return [trial for trial in outcomes(tables.recording) if trial.ratio]


def fixes(tables: Tables[TuneRecording]) -> Chart:
    trials = timed_fixes(tables)
    statuses = list(dict.fromkeys(each.status for each in trials))
    names = [each.name for each in trials]
    chart, axes = new_chart(
        "Gain of each fix, with 95% intervals", "times as fast", legend=statuses, rows=names
    )
    axes.axvline(1, color=GREY, linestyle="--")
    handles = {}
    for place, each in enumerate(trials):
        gain = Estimate(each.ratio or 1, each.ratio_low, each.ratio_high).inverse()
        look = style(list(Outcome).index(each.status))
        axes.hlines(place, gain.low or gain.value, gain.high or gain.value, color=look["color"])
        (handles[each.status],) = axes.plot(gain.value, place, linestyle="", **look)
        chart.mark(gain.value, place, f"{each.name}: {factor(gain)}, {each.status}", name=each.name)
    log_axis(axes, "x")
    add_legend(chart, handles.values(), statuses)
    return chart
