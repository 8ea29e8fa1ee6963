"""Describes what a search gained with a change to the user's code, apart from the winner's gain."""

import statistics
from collections.abc import Iterator
from pathlib import Path

from onnxprof.bench.number_format import by_rounds, factor_text, number
from onnxprof.redaction import with_tilde
from onnxprof.report import trials
from onnxprof.report.summary import Step, Table
from onnxprof.results.recording import TuneRecording
from onnxprof.results.tune import CODE_CHANGE_FILE, Outcome, Trial
from onnxprof.runtime.devices.providers import provider_named
from onnxprof.tuner.code_changes import CUDA_GRAPH, PINNED_MEMORY, SHAPE_PROFILE
from onnxprof.tuner.outcomes import marked_if_slower

ONLY_WITH_CODE = "The only speed-up that was found needs a change to your code."
# For each change: words that follow "with", and what the user's code must then observe.
_WORDS = {
    CUDA_GRAPH: ("a CUDA graph", "The input shapes must then stay fixed."),
    SHAPE_PROFILE: (
        "a TensorRT shape profile",
        "Inputs that are smaller or larger than all your samples then raise an error.",
    ),
    PINNED_MEMORY.name: (
        "I/O binding on pinned memory",
        "Your code must write its inputs straight into pinned arrays, and each call overwrites the "
        "last one's outputs. The times leave out filling the inputs.",
    ),
}


def _gain(search: TuneRecording, trial: Trial) -> str:
    before_ms, after_ms = (
        statistics.median(statistics.median(turn.calls_ms) for turn in turns)
        for turns in (trial.best_turns, trial.turns)
    )
    other = "the tuned model" if search.result.winner else "the original"
    text = f"{factor_text(trials.speed_up(trial))} as fast as {other}"
    if by_rounds(trial.ratio or 1, before_ms, after_ms):
        return text
    return f"{text}, at {number(after_ms)} ms a call instead of {number(before_ms)}"


def offer(search: TuneRecording, folder: Path | None, model: str = "the model") -> Iterator[Step]:
    """Yield the gain of the fastest code change, what it asks of the code, and where that is."""
    if not (trial := search.result.code_change):
        return
    names = trial.name.split(" + ")
    parts = [_WORDS[name] for name in names if name in _WORDS]
    moves = (c for c in trial.candidate if c.slot == "provider" and c not in search.result.winner)
    where = "".join(f"on the {provider_named(str(c.value)).spelling} provider " for c in moves)
    how = f"{where}with {' and '.join(words for words, _ in parts)}" if parts else where.strip()
    rules = [rule for _, rule in parts] or ["Once it runs there, tune it again for more."]
    if {CUDA_GRAPH, PINNED_MEMORY.name} & set(names):
        rules.append("All calls must come from one thread.")
    file = with_tilde(str((folder or Path()) / CODE_CHANGE_FILE))
    lead = "More is possible with a change to your code. " * bool(search.result.winner)
    yield Step(
        f"{lead}When it ran {how}, {model} was {_gain(search, trial)}. Its outputs passed "
        f"validation. {' '.join(rules)} The code is in {file}."
    )


def code_table(search: TuneRecording, title: str) -> Table:
    def result(trial: Trial) -> str:
        status = "faster" if trial.status is Outcome.KEPT else trial.status.value
        return ": ".join(filter(None, [status, trial.reason]))

    listed = list(map(marked_if_slower, search.result.code_trials))
    heading = f"speed-up over the {'tuned model' if search.result.winner else 'original'}"
    columns = {
        "<change": (trial.name for trial in listed),
        heading: map(trials.speed_up_cell, listed),
        "<result": map(result, listed),
    }
    return Table.of(title, columns)
