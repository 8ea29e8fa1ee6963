"""Summarizes a tuned program, as a table and as sentences: its gain, and how it was validated."""

import math
import statistics
from collections.abc import Iterator

import pandas as pd

from onnxprof.bench.number_format import drop_text, duration, factor, number, percent
from onnxprof.bench.statistics import Estimate, command_ratio, verdict, were_interleaved
from onnxprof.profiler.tables import Tables, table
from onnxprof.results import columns
from onnxprof.results.program_validation import Difference, ProgramValidation
from onnxprof.results.recording import ProgramTuneRecording, TuneRecording
from onnxprof.text import counted
from onnxprof.tuner.limits import cost_ratio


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


def _replayed(recording: ProgramTuneRecording) -> tuple[float, Estimate]:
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
    before_s, ratio = validation.usual_s, time_ratio(validation)
    if validation.replayed_only:
        before_s, ratio = _replayed(tables.recording)
    elif ratio:
        before_s = statistics.geometric_mean(validation.before_s)
    elif not validation.edits and not tables.recording.interrupted:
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


def time_sentences(recording: ProgramTuneRecording) -> Iterator[str]:
    """Yield the summary's sentences on how much faster tuning made the program."""
    validation, timed = recording.validation, time_ratio(recording.validation)
    if not validation.edits:
        why = "No change was shown to make it faster"
        if recording.interrupted:
            why = "Nothing was proved before the interrupt"
        elif not recording.searches:
            why = "No model could be tuned"
        yield f"{why}, so the program stays as it is."
    elif validation.replayed_only:
        seconds, ratio = _replayed(recording)
        speed = f"they are {factor(ratio.inverse())} as fast with the changes"
        yield (
            f"The program's calls to its models took {duration(seconds * 1e3)}. Replayed, "
            f"{speed if ratio.value != 1 else 'their gain could not be measured'}."
        )
        is_told = any(validation.replayed_only in note for note in recording.notes)
        why = "" if is_told or validation.needs_rerun else f" ({validation.replayed_only})"
        yield (
            f"The changes were validated on the recorded calls only{why}, so the program's own "
            "time and output with them were not checked."
        )
    elif timed:
        before = duration(1e3 * statistics.geometric_mean(validation.before_s))
        after = duration(1e3 * statistics.geometric_mean(validation.after_s))
        yield (
            f"The whole command takes {after} instead of {before}: it is {factor(timed.inverse())} "
            f"as fast, over {counted(len(validation.after_s), 'pair')} of interleaved runs."
            + ("" if verdict(timed) == "faster" else f" {_why_kept(recording)}")
        )
    else:
        yield "The program was not timed with the winners."
    busy_s, usual_s = validation.busy_s, validation.usual_s
    if busy_s and usual_s and (share := busy_s / usual_s) < 1:
        busy, whole = duration(busy_s * 1e3), duration(usual_s * 1e3)
        text = f"Unchanged, it spent {busy} of {whole} ({percent(share)}) "
        text += "loading and calling its models"
        # Fewer spinning threads also speed up the rest of a program, and noise can pass the limit.
        limit = f", so faster models alone could make it at most {number(1 / (1 - share))}× as fast"
        yield f"{text}{'' if timed and timed.value < 1 - share else limit}."


def _why_kept(recording: ProgramTuneRecording) -> str:
    """Say why the changes are kept although the whole command's time shows no clear gain."""
    doubt = "Those runs are too few or too noisy to confirm a gain."
    if any(search.request.fixes for search in recording.searches):
        return f"{doubt} The changes are kept because --fix named them."
    if busy := command_ratio(recording.validation.before_busy_s, recording.validation.after_busy_s):
        speed = factor(busy.inverse())
        return f"{doubt} The changes are kept because its models were {speed} as fast in them."
    return doubt


def _changes(seen: Difference, noun: str, where: str) -> str:
    text = f"Of the {counted(seen.lines, noun)} {where}, {seen.changed or 'none'} changed"
    if seen.moved:
        text += f", apart from decimal numbers that moved by {drop_text(seen.moved)} on average"
    if seen.ignored:
        text += f" (ignoring {counted(seen.ignored, 'value')} that vary anyway, such as times)"
    return f"{text}."


def answer_sentences(validation: ProgramValidation) -> Iterator[str]:
    """Yield a summary of the evidence that the tuned program still gives the same results."""
    if not validation.edits or validation.replayed_only:
        return
    said = ["--check passes with the changes."] * bool(validation.check)
    if (seen := validation.difference) and seen.lines:
        said.append(_changes(seen, "line", "that it prints"))
    if (seen := validation.file_difference) and seen.lines:
        said.append(_changes(seen, "item", "that it writes to files (lines, rows or whole files)"))
    if not validation.checked_by:
        said.append(
            "Its output holds nothing that looks like its answers, so only each model's own "
            "outputs were validated. To test the answers, add --check COMMAND."
        )
    yield " ".join(said)
