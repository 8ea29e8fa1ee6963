"""Sentences on faster candidates that `tune` did not hand over, with the commands that get them."""

from collections.abc import Iterator
from pathlib import Path

from onnxprof.bench.number_format import number
from onnxprof.redaction import shell_line, with_tilde
from onnxprof.results.recording import TuneRecording
from onnxprof.results.tune import Outcome, Trial
from onnxprof.tuner.outcomes import outcomes
from onnxprof.tuner.pareto_front import fastest_unproven


def take_command(folder: Path | None, trial: int | str) -> str:
    """An unsaved result has no folder yet, so that is left for the user to fill in."""
    path = with_tilde(str(folder or "FOLDER"))
    path = f"./{path}" if path.startswith("-") else path
    return shell_line(["onnxprof", "tune", "--resume", path, "--take", str(trial)])


def unproven_offer(
    search: TuneRecording, folder: Path | None, model: str = "", earlier_trials: int = 0
) -> Iterator[tuple[str, str]]:
    """A program numbers the trials of all its models in one series, after `earlier_trials`."""
    if point := fastest_unproven(search):
        yield (
            f"Not proven: {point.words} made {model or 'the model'} {number(point.speed)}× as fast "
            f"in a short trial. It was left out because {point.trial.reason}. To accept the risk "
            "and take it anyway:",
            take_command(folder, earlier_trials + point.number),
        )


def taken_sentence(search: TuneRecording) -> str:
    """Say that the user chose the winner, and why the search had not."""
    assert search.request.taken
    trial = search.trials[search.request.taken - 1]
    refused = trial.status in (Outcome.NOT_PROVEN, Outcome.OVER_LIMIT)
    why = f" It is {trial.status.value}: {trial.reason}." if refused else ""
    return f"You chose this candidate with --take.{why}"


def awaiting_consent(search: TuneRecording, model: str = "") -> Iterator[tuple[Trial, str]]:
    """The changes that won their trial, but alter values that the user may read."""
    for trial in outcomes(search):
        if trial.status is Outcome.NOT_PROVEN and trial.faulty and trial.ratio:
            yield (
                trial,
                (
                    f"Not proven: {trial.name} made {model or 'the model'} "
                    f"{number(1 / trial.ratio)}× as fast in a short trial. It was left out because "
                    f"{trial.reason}."
                ),
            )
