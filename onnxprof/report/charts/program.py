"""The chart of where a recorded program's time went."""

from onnxprof.bench.number_format import number
from onnxprof.report.charts.canvas import Chart, new_chart
from onnxprof.report.charts.styles import COLOURS, GREY
from onnxprof.results.program import Program

MOST_BARS = 12


def outside_ms(program: Program) -> float:
    """Return the time a program spent outside ONNX Runtime, in ms.

    If the program ran several processes in parallel, this is only a lower bound.
    """
    return max(program.wall_ms - program.inside_ms, 0)


def time_bars(program: Program) -> Chart:
    sessions, rest = program.sessions[:MOST_BARS], program.sessions[MOST_BARS:]
    bars = [(stats.model, stats.total_ms, stats.load_ms) for stats in sessions]
    if rest:
        times_ms = sum(stats.total_ms for stats in rest), sum(stats.load_ms for stats in rest)
        bars.append((f"{len(rest)} more models", *times_ms))
    names, calls_ms, loads_ms = zip(*bars, strict=True)
    heading, rows = "Where the program's time went", range(len(bars))
    chart, axes = new_chart(heading, "ms", "", ["calls", "loads"], [*names, "outside the runtime"])
    handles = [
        axes.barh(rows, calls_ms, 0.6, color=COLOURS[0]),
        axes.barh(rows, loads_ms, 0.6, calls_ms, color=COLOURS[1]),
    ]
    axes.barh(len(bars), outside_ms(program), 0.6, color=GREY)
    for place, (name, calls, loads) in enumerate(bars):
        text = f"{name}: {number(calls)} ms in calls, {number(loads)} ms in loads"
        chart.mark_bar(calls + loads, place, text, name=name)
    text = f"Outside the runtime: {number(outside_ms(program))} ms"
    chart.mark_bar(outside_ms(program), len(bars), text, name="outside the runtime")
    chart.add_legend(handles)
    return chart
