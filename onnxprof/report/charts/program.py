"""The chart of a recorded program."""

from onnxprof.bench.number_format import number
from onnxprof.report.charts.canvas import COLOURS, GREY, Chart, add_legend, new_chart
from onnxprof.results.program import Program

MOST_BARS = 12


def outside_ms(program: Program) -> float:
    """Where processes overlap, this is the least that it can have been."""
    return max(program.wall_ms - program.inside_ms, 0)


def time_bars(program: Program) -> Chart:
    sessions, rest = program.sessions[:MOST_BARS], program.sessions[MOST_BARS:]
    bars = [(stats.model, stats.total_ms, stats.load_ms) for stats in sessions]
    if rest:
        times_ms = sum(stats.total_ms for stats in rest), sum(stats.load_ms for stats in rest)
        bars.append((f"{len(rest)} more models", *times_ms))
    names, calls_ms, loads_ms = zip(*bars, strict=True)
    labels, rows = ["calls", "loads"], range(len(bars))
    chart, axes = new_chart(
        "Where the program's time went", "ms", legend=labels, rows=[*names, "outside the runtime"]
    )
    handles = [
        axes.barh(rows, calls_ms, 0.6, color=COLOURS[0]),
        axes.barh(rows, loads_ms, 0.6, calls_ms, color=COLOURS[1]),
    ]
    axes.barh(len(bars), outside_ms(program), 0.6, color=GREY)
    for place, (name, calls, loads) in enumerate(bars):
        text = f"{name}: {number(calls)} ms in calls, {number(loads)} ms in loads"
        chart.bar(calls + loads, place, text, name=name)
    text = f"Outside the runtime: {number(outside_ms(program))} ms"
    chart.bar(outside_ms(program), len(bars), text, name="outside the runtime")
    add_legend(chart, handles, labels)
    return chart
