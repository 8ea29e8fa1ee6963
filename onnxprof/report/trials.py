"""Tables and sentences on tuning trials, and on faster candidates that were not chosen."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from msgspec.structs import asdict

from onnxprof.bench.number_format import error_text, factor, number
from onnxprof.bench.statistics import Estimate
from onnxprof.profiler.tables import Tables
from onnxprof.redaction import shell_line, with_tilde
from onnxprof.report.case_tables import drop_cell
from onnxprof.report.summary import Table
from onnxprof.results.measurement import Measurement
from onnxprof.results.recording import TuneRecording
from onnxprof.results.tune import Outcome, Trial
from onnxprof.text import some
from onnxprof.tuner.outcomes import outcomes
from onnxprof.tuner.pareto_front import fastest_unproven


def speed_up(trial: Trial) -> Estimate:
    """Return how many times faster a trial's candidate was than the best one before it."""
    return Estimate(trial.ratio or 1, trial.ratio_low, trial.ratio_high).inverse()


def without_load(tables: Tables) -> dict[int, Measurement]:
    """Return the measurements of the cases that are not load tests, by case index."""
    return {i: tables.measurements[i] for i, case in tables.measured.items() if not case.workers}


def fix_rows(trials: list[Trial], model: str) -> list[dict[str, Any]]:
    return [
        asdict(trial)
        | {
            "fix": trial.name,
            "status": trial.status.value,
            "reason": trial.reason or None,
            "model": model,
            "quality_drop": trial.score and trial.score.drop,
        }
        for trial in trials
    ]


def trials_table(all_trials: list[Trial], title: str) -> Table:
    untried: dict[str, list[str]] = {}
    trials = []
    for trial in sorted(all_trials, key=lambda trial: trial.status is not Outcome.KEPT):
        if trial.status is Outcome.NOT_TRIED:
            untried.setdefault(trial.reason, []).append(trial.name)
        else:
            trials.append(trial)
    if not trials:
        return Table.of("Not tried", {"<fix": map(", ".join, untried.values()), "<reason": untried})
    groups = "; ".join(f"{', '.join(names)} ({reason})" for reason, names in untried.items())
    scores = [trial.score if trial.output_error != 0 else None for trial in trials]
    metrics = some(score.metric for score in scores if score)
    columns = {
        "<fix": (trial.name for trial in trials),
        "<status": (trial.status.value for trial in trials),
        "speed-up": (factor(speed_up(trial)) if trial.ratio else "" for trial in trials),
        "error": (error_text(trial.output_error, trial.error_samples) for trial in trials),
        "drop": map(drop_cell, scores),
        "<reason": (trial.reason for trial in trials),
    }
    legend = "Each speed-up is over the best until then."
    legend += f" Drops are by {metrics}." if metrics else ""
    return Table.of(title, columns, groups and f"Not tried: {groups}.", legend=legend)


def take_command(folder: Path | None, trial: int | str) -> str:
    """Return the `onnxprof tune --take` command that saves a trial's candidate as the result.

    If `folder` is None, the command has the placeholder FOLDER.
    """
    path = with_tilde(str(folder or "FOLDER"))
    path = f"./{path}" if path.startswith("-") else path
    return shell_line(["onnxprof", "tune", "--resume", path, "--take", str(trial)])


def _left_out(change: str, model: str, speed: float, reason: str) -> str:
    return (
        f"Not proven: {change} made {model} {number(speed)}× as fast in a short trial. "
        f"It was left out because {reason}."
    )


def unproven_offer(
    search: TuneRecording, folder: Path | None, model: str = "the model", earlier_trials: int = 0
) -> Iterator[tuple[str, str]]:
    """Yield a sentence on the fastest candidate of unproven accuracy, and a command to use it.

    `earlier_trials` is added to the trial number in the command, since trials are numbered across
    all of a program's models.
    """
    if point := fastest_unproven(search):
        text = _left_out(point.words, model, point.speed, point.trial.reason)
        command = take_command(folder, earlier_trials + point.number)
        yield f"{text} To accept the risk and take it anyway:", command


def awaiting_consent(search: TuneRecording, model: str = "the model") -> Iterator[tuple[str, str]]:
    """Yield the name of each change that needs the user's consent, and a sentence about it.

    These faster changes were left out because they alter values that the user may read.
    """
    for trial in outcomes(search):
        if trial.status is Outcome.NOT_PROVEN and trial.faulty and trial.ratio:
            yield trial.name, _left_out(trial.name, model, 1 / trial.ratio, trial.reason)


def taken_sentence(search: TuneRecording) -> str:
    """Return a sentence saying that the user picked the candidate with --take, or "" if not."""
    if not search.request.taken:
        return ""
    trial = search.trials[search.request.taken - 1]
    refused = trial.status in (Outcome.NOT_PROVEN, Outcome.OVER_LIMIT)
    why = f" It is {trial.status.value}: {trial.reason}." if refused else ""
    return f"You chose this candidate with --take.{why}"
