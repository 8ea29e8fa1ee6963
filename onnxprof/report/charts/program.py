"""The charts of where a recorded program's time went, and of its time before and after tuning."""

from matplotlib.patches import Patch

from onnxprof.bench.number_format import duration, percent
from onnxprof.report.charts.canvas import Chart, new_chart
from onnxprof.report.charts.styles import GOOD, GREY, PLAIN
from onnxprof.report.charts.tuning import BAR_WIDTH, label_bars
from onnxprof.results.program import Program
from onnxprof.results.recording import ProgramTuneRecording
from onnxprof.tuner.program.summary import RunTime, is_faster, replayed_calls, run_times

OUTSIDE = "outside ONNX Runtime"
# The opacity of the part of a bar that is not the models'.
PALE = 0.4
MAX_BARS = 12


def outside_ms(program: Program) -> float:
    """Return the time a program spent outside ONNX Runtime, in ms.

    If the program ran several processes in parallel, this is only a lower bound.
    """
    return max(program.wall_ms - program.inside_ms, 0)


def time_bars(program: Program) -> Chart:
    sessions, rest = program.sessions[:MAX_BARS], program.sessions[MAX_BARS:]
    bars = [(stats.model, stats.total_ms, stats.load_ms) for stats in sessions]
    if rest:
        times_ms = sum(stats.total_ms for stats in rest), sum(stats.load_ms for stats in rest)
        bars.append((f"{len(rest)} more models", *times_ms))
    names, calls_ms, loads_ms = zip(*bars, strict=True)
    heading, rows = "Time in the program", range(len(bars))
    legend = ["calling the model", "loading it"]
    chart, axes = new_chart(heading, "ms", "", legend, [*names, OUTSIDE])
    handles = [
        axes.barh(rows, calls_ms, 0.6, color=PLAIN),
        axes.barh(rows, loads_ms, 0.6, calls_ms, color=PLAIN, alpha=PALE),
    ]
    axes.barh(len(bars), outside_ms(program), 0.6, color=GREY)
    for place, (name, calls, loads) in enumerate(bars):
        text = f"{name}: {duration(calls)} in calls, {duration(loads)} to load"
        link: dict[str, object] = {"name": name} if place < MAX_BARS else {"inert": 1}
        chart.mark_bar(calls + loads, place, text, 0.6, **link)
    text = f"Outside ONNX Runtime: {duration(outside_ms(program))}"
    chart.mark_bar(outside_ms(program), len(bars), text, name=OUTSIDE)
    chart.add_legend(handles)
    return chart


def before_and_after(recording: ProgramTuneRecording) -> Chart:
    """Chart a tuned program's time. If it was not rerun, chart only that of its model calls."""
    validation, (before, after) = recording.validation, run_times(recording)
    title, bars = "Time of the whole program", {"original": before, "tuned": after}
    if validation.edits and validation.replayed_only:
        calls_s, ratio = replayed_calls(recording)
        estimate = RunTime(calls_s * ratio.value, None) if ratio.value != 1 else None
        title = "Time in model calls"
        bars = {"original": RunTime(calls_s, None), "tuned (from a replay)": estimate}
    shown = {name: time for name, time in bars.items() if time}
    is_split = all(time.share for time in shown.values())
    legend = ["in its models", "other work"] * is_split
    chart, axes = new_chart(title, "", "seconds", legend)
    for place, (name, time) in enumerate(shown.items()):
        color = GOOD if place and is_faster(recording) else GREY
        solid_s = time.whole_s * (time.share if is_split and time.share else 1)
        axes.bar(place, solid_s, BAR_WIDTH, color=color)
        axes.bar(place, time.whole_s - solid_s, BAR_WIDTH, solid_s, color=color, alpha=PALE)
        text = f"{name.capitalize()}: {duration(1e3 * time.whole_s)}"
        text += f", {percent(time.share)} of it in its models" if time.share else ""
        corners = (place - BAR_WIDTH / 2, 0), (place + BAR_WIDTH / 2, time.whole_s)
        chart.mark_box(*corners, text, inert=1)
    heights = [time.whole_s for time in shown.values()]
    label_bars(axes, list(shown), heights, [duration(1e3 * seconds) for seconds in heights])
    chart.add_legend([Patch(color=GREY), Patch(color=GREY, alpha=PALE, linewidth=0)])
    return chart
