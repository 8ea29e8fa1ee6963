"""What a tuned program gained, and what shows that its answers held."""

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


def time_ratio(proof: ProgramValidation) -> Estimate | None:
    """The whole command's time with the winners over that without."""
    return command_ratio(proof.before_s, proof.after_s)


def busy_ratio(proof: ProgramValidation) -> Estimate | None:
    """The same for the time that it spends loading and calling its models."""
    return command_ratio(proof.before_busy_s, proof.after_busy_s)


def replayed_ratio(search: TuneRecording) -> Estimate | None:
    """Of one model's search: its winner's time over the original's, if that was measured afresh."""
    if search.result.default is None or search.result.best in (None, search.result.default):
        return None
    default, best = (
        search.measurements[index or 0] for index in (search.result.default, search.result.best)
    )
    is_fresh = were_interleaved(default, best) and not search.result.out_of_time
    return cost_ratio(default, best, search.request)[0] if is_fresh else None


def _replayed(recording: ProgramTuneRecording) -> tuple[float, Estimate]:
    """The recorded seconds of all calls, and the share of them that the replays leave."""
    ratios = {each.sources[0].name: replayed_ratio(each) for each in recording.searches}
    parts = [
        (s.total_ms, ratios.get(s.model) or Estimate(1, 1, 1)) for s in recording.program.sessions
    ]
    total_ms = sum(ms for ms, _ in parts) or 1e-9
    value, low, high = (
        sum(ms * (getattr(ratio, end) or math.nan) for ms, ratio in parts) / total_ms
        for end in ("value", "low", "high")
    )
    return total_ms / 1e3, Estimate(value, low, high) if low < high else Estimate(value)


def checked_by(proof: ProgramValidation) -> str:
    """What showed that the program's answers hold."""
    return "replayed calls" if proof.replayed_only else " and ".join(proof.checked_by) or "nothing"


def program_table(tables: Tables[ProgramTuneRecording]) -> pd.DataFrame:
    proof = tables.recording.validation
    before_s, ratio = proof.usual_s, time_ratio(proof)
    if proof.replayed_only:
        before_s, ratio = _replayed(tables.recording)
    elif ratio:
        before_s = statistics.geometric_mean(proof.before_s)
    elif not proof.edits and not tables.recording.interrupted:
        ratio = Estimate(1)
    shares = [
        seen.share for seen in (proof.difference, proof.file_difference) if seen and seen.lines
    ]
    row = {
        "before_s": before_s,
        "after_s": before_s * ratio.value if before_s and ratio else None,
        "ratio": ratio and ratio.value,
        "ratio_low": ratio and ratio.low,
        "ratio_high": ratio and ratio.high,
        "quality_drop": max(shares, default=None),
        "checked_by": checked_by(proof),
    }
    return table([row], columns.PROGRAM)


def time_sentences(recording: ProgramTuneRecording) -> Iterator[str]:
    proof = recording.validation
    if not proof.edits:
        why = "No change was shown to make it faster"
        if recording.interrupted:
            why = "Nothing was proved before the interrupt"
        elif not recording.searches:
            why = "No model could be tuned"
        yield f"{why}, so the program stays as it is."
    elif proof.replayed_only:
        seconds, ratio = _replayed(recording)
        speed = f"they are {factor(ratio.inverse())} as fast with the changes"
        yield (
            f"The program's calls to its models took {duration(seconds * 1e3)}. Replayed, "
            f"{speed if ratio.value != 1 else 'their gain could not be measured'}."
        )
        is_told = any(proof.replayed_only in note for note in recording.notes)
        why = "" if is_told or proof.needs_rerun else f" ({proof.replayed_only})"
        yield (
            f"The changes were validated on the recorded calls only{why}, so the program's own "
            "time and output with them were not checked."
        )
    elif timed := time_ratio(proof):
        before, after = (
            duration(1e3 * statistics.geometric_mean(x)) for x in (proof.before_s, proof.after_s)
        )
        yield (
            f"The whole command takes {after} instead of {before}: it is {factor(timed.inverse())} "
            f"as fast, over {counted(len(proof.after_s), 'pair')} of interleaved runs."
            + ("" if verdict(timed) == "faster" else f" {_why_kept(recording)}")
        )
    else:
        yield "The program was not timed with the winners."
    if proof.usual_s and proof.busy_s and (share := proof.busy_s / proof.usual_s) < 1:
        busy, whole = duration(proof.busy_s * 1e3), duration(proof.usual_s * 1e3)
        text = f"Unchanged, it spent {busy} of {whole} ({percent(share)}) "
        text += "loading and calling its models"
        # Fewer spinning threads also speed up the rest of a program, and noise can pass the limit.
        timed = time_ratio(proof)
        limit = f", so faster models alone could make it at most {number(1 / (1 - share))}× as fast"
        yield f"{text}{'' if timed and timed.value < 1 - share else limit}."


def _why_kept(recording: ProgramTuneRecording) -> str:
    """For changes whose gain the whole command's time does not show."""
    doubt = "Those runs are too few or too noisy to confirm a gain."
    if any(each.request.fixes for each in recording.searches):
        return f"{doubt} The changes are kept because --fix named them."
    if busy := busy_ratio(recording.validation):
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


def answer_sentences(proof: ProgramValidation) -> Iterator[str]:
    if not proof.edits or proof.replayed_only:
        return
    said = ["--check passes with the changes."] * bool(proof.check)
    for seen, noun, where in (
        (proof.difference, "line", "that it prints"),
        (proof.file_difference, "item", "that it writes to files (lines, rows or whole files)"),
    ):
        said += [_changes(seen, noun, where)] if seen and seen.lines else []
    if not proof.checked_by:
        said.append(
            "Its output holds nothing that looks like its answers, so only each model's own "
            "outputs were validated. To test the answers, add --check COMMAND."
        )
    yield " ".join(said)
