"""Summarizes a tuned program, as a table and as sentences: its gain, and how it was validated."""

import math
import statistics
from collections.abc import Iterator
from dataclasses import dataclass

import pandas as pd

from onnxprof.bench.number_format import drop_text, duration, factor_text, number, percent
from onnxprof.bench.statistics import Estimate, command_ratio, verdict, were_interleaved
from onnxprof.profiler.tables import Tables, table
from onnxprof.results import columns
from onnxprof.results.program_validation import Difference, ProgramValidation
from onnxprof.results.recording import ProgramTuneRecording, TuneRecording
from onnxprof.text import counted
from onnxprof.tuner.limits import cost_ratio

# Above this share of a program's time, the most that faster models could gain is no real limit.
MOSTLY_MODELS = 0.9


def time_ratio(validation: ProgramValidation) -> Estimate | None:
    """Return the program's run time with the tuned models, divided by that with the originals."""
    return command_ratio(validation.before_s, validation.after_s)


def replayed_ratio(search: TuneRecording) -> Estimate | None:
    """Return the tuned model's time divided by the original's in the final benchmark, or None."""
    result = search.result
    if result.default is None or result.best is None or result.best == result.default:
        return None
    default, best = search.measurements[result.default], search.measurements[result.best]
    is_fresh = were_interleaved(default, best) and not result.out_of_time
    return cost_ratio(default, best, search.request)[0] if is_fresh else None


def replayed_calls(recording: ProgramTuneRecording) -> tuple[float, Estimate]:
    """Return the seconds a program spent in inference, and an estimate of tuned / original time."""
    ratios = {search.sources[0].name: replayed_ratio(search) for search in recording.searches}
    sessions = recording.program.sessions
    parts = [(stats.total_ms, ratios.get(stats.model) or Estimate(1, 1, 1)) for stats in sessions]
    total_ms = sum(ms for ms, _ in parts) or 1e-9
    value, low, high = (
        sum(ms * (getattr(ratio, end) or math.nan) for ms, ratio in parts) / total_ms
        for end in ("value", "low", "high")
    )
    return total_ms / 1e3, Estimate(value, low, high) if low < high else Estimate(value)


def program_table(tables: Tables[ProgramTuneRecording]) -> pd.DataFrame:
    validation = tables.recording.validation
    before_s, ratio = run_times(tables.recording)[0].whole_s, time_ratio(validation)
    if validation.replayed_only:
        before_s, ratio = replayed_calls(tables.recording)
    elif not ratio and not validation.edits and not tables.recording.interrupted:
        ratio = Estimate(1)
    differences = filter(None, (validation.difference, validation.file_difference))
    checked_by = ["replayed calls"] if validation.replayed_only else validation.checked_by
    row = {
        "before_s": before_s,
        "after_s": before_s * ratio.value if before_s and ratio else None,
        "ratio": ratio and ratio.value,
        "ratio_low": ratio and ratio.low,
        "ratio_high": ratio and ratio.high,
        "quality_drop": max((seen.share for seen in differences if seen.lines), default=None),
        "checked_by": " and ".join(checked_by) or "nothing",
    }
    return table([row], columns.PROGRAM)


@dataclass(frozen=True)
class RunTime:
    """The time of one run of a program, and the part of it that went to its models, if known."""

    whole_s: float
    models_s: float | None

    @property
    def share(self) -> float | None:
        return min(self.models_s / self.whole_s, 1) if self.models_s and self.whole_s else None


def run_times(recording: ProgramTuneRecording) -> tuple[RunTime, RunTime | None]:
    """Return the unchanged program's time, and its time with the changes if that was measured.

    Every sentence and chart uses these. The first comes from the best source that there is: the
    interleaved runs, or else the second run, or else the first, which the recorder slowed.
    """
    validation, program = recording.validation, recording.program
    usual = RunTime(program.wall_ms / 1e3, program.busy_ms / 1e3)
    if validation.usual_s:
        usual = RunTime(validation.usual_s, validation.busy_s)
    if not time_ratio(validation) or validation.replayed_only:
        return usual, None
    before = _typical(validation.before_s, validation.before_busy_s)
    if before.models_s is None and usual.share:
        before = RunTime(before.whole_s, usual.share * before.whole_s)
    return before, _typical(validation.after_s, validation.after_busy_s)


def _typical(whole_s: list[float], busy_s: list[float]) -> RunTime:
    models_s = statistics.geometric_mean(busy_s) if busy_s and all(busy_s) else None
    return RunTime(statistics.geometric_mean(whole_s), models_s)


def is_faster(recording: ProgramTuneRecording) -> bool:
    """Return whether the program, or without reruns its replayed calls, is surely faster."""
    validation = recording.validation
    ratio = replayed_calls(recording)[1] if validation.replayed_only else time_ratio(validation)
    return bool(validation.edits) and verdict(ratio) == "faster"


def _seconds(seconds: float) -> str:
    return duration(1e3 * seconds)


def speed_sentence(recording: ProgramTuneRecording) -> str:
    """Say how much faster the changes made the program, which must have some."""
    validation, (before, after) = recording.validation, run_times(recording)
    if validation.replayed_only:
        gain = replayed_calls(recording)[1].inverse()
        if gain.value == 1:
            return "The speed-up of the changes could not be measured."
        if is_faster(recording):
            return f"The program's recorded model calls are now {number(gain.value)}× as fast."
        return f"The program's recorded model calls measured {factor_text(gain)} as fast."
    if not after or not (timed := time_ratio(validation)):
        return "The program was not timed with the changes."
    times = f"{_seconds(after.whole_s)} instead of {_seconds(before.whole_s)}"
    if is_faster(recording):
        return f"The program is now {number(timed.inverse().value)}× as fast: it takes {times}."
    return f"No speed-up is confirmed: with the changes, the program took {times}."


def speed_evidence(recording: ProgramTuneRecording) -> Iterator[str]:
    """Yield how the speed-up was measured, and how much of the program's time its models take."""
    validation, (before, after) = recording.validation, run_times(recording)
    timed = time_ratio(validation) if after else None
    if validation.edits and validation.replayed_only:
        calls_s, ratio = replayed_calls(recording)
        text = f"The recorded calls took {_seconds(calls_s)}, in a run of "
        text += f"{_seconds(recording.program.wall_ms / 1e3)}."
        if is_faster(recording):
            text += f" Replaying them confirmed {factor_text(ratio.inverse())}."
        yield text
        return
    if timed:
        pairs = counted(len(validation.after_s), "pair")
        text = f"In {pairs} of interleaved runs, it was {factor_text(timed.inverse())} as fast."
        yield text if is_faster(recording) else f"{text} {_why_kept(recording)}"
    if (share := before.share) and share < 1:
        text = (
            f"The original program spends {percent(share)} of its {_seconds(before.whole_s)} "
            "loading and calling its models"
        )
        limit = f", so faster models alone could make it at most {number(1 / (1 - share))}× as fast"
        # Fewer spinning threads also speed up the rest of a program, and noise can pass the limit.
        is_passed = timed and timed.value < 1 - share
        yield f"{text}{'' if is_passed or share > MOSTLY_MODELS else limit}."


def _why_kept(recording: ProgramTuneRecording) -> str:
    """Say why the changes are kept although the whole command's time shows no clear gain."""
    doubt = "Those runs are too few or too noisy to confirm a gain."
    if any(search.request.fixes for search in recording.searches):
        return f"{doubt} The changes are kept because --fix named them."
    if busy := command_ratio(recording.validation.before_busy_s, recording.validation.after_busy_s):
        speed = factor_text(busy.inverse())
        return f"{doubt} The changes are kept because its models were {speed} as fast in them."
    return doubt


def _changes(seen: Difference, noun: str, where: str) -> str:
    text = f"Of the {counted(seen.lines, noun)} {where}, {seen.changed or 'none'} changed"
    if seen.moved:
        text += f", apart from decimal numbers that moved by {drop_text(seen.moved)} on average"
    return f"{text}."


def output_sentences(recording: ProgramTuneRecording) -> Iterator[str]:
    """Yield what shows that the tuned program gives the same results, the weightiest first."""
    validation = recording.validation
    if validation.replayed_only:
        is_told = any(validation.replayed_only in note for note in recording.notes)
        why = "" if is_told or validation.needs_rerun else f" ({validation.replayed_only})"
        yield f"The whole program's time and output with the changes were not checked{why}."
        return
    if not validation.checked_by:
        yield "Its output shows no results, so only each model's own outputs were checked."
    if validation.check:
        yield "Your --check command passes with the changes."
    in_files = "that it writes to files (lines, rows or whole files)"
    seen = [
        (validation.difference, "line", "that it prints"),
        (validation.file_difference, "item", in_files),
    ]
    compared = [(found, noun, where) for found, noun, where in seen if found and found.lines]
    yield from (_changes(*x) for x in sorted(compared, key=lambda x: (-x[0].share, -x[0].moved)))


def ignored_sentence(validation: ProgramValidation) -> str:
    differences = filter(None, (validation.difference, validation.file_difference))
    if not (count := sum(seen.ignored for seen in differences)):
        return ""
    return (
        f"The comparison of its output ignores {counted(count, 'value')} that can vary between any "
        "two runs, such as times."
    )
