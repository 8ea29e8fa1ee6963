"""Tables and sentences on tuning trials, and on faster candidates that were not chosen."""

import itertools
import operator
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from msgspec.structs import asdict

from onnxprof.bench.number_format import drop_text, factor, number, small
from onnxprof.bench.statistics import Estimate
from onnxprof.passes.user_rewrite import LOSSY
from onnxprof.redaction import path_argument, shell_line
from onnxprof.report.case_tables import drop_cell
from onnxprof.report.summary import Step, Table
from onnxprof.results.recording import TuneRecording
from onnxprof.results.tune import Change, Outcome, Trial
from onnxprof.text import counted, some
from onnxprof.tuner.descriptions import description, explained
from onnxprof.tuner.fixes import FIXES, is_lossy, is_users, precision_of
from onnxprof.tuner.outcomes import added_drop, added_error, outcomes, unfinished, untried
from onnxprof.tuner.pareto_front import ParetoPoint, fastest_unproven, pareto_front
from onnxprof.tuner.trial_log import ratio_of

OUTPUT_ERROR = (
    "The output error is the relative L2 error against the original's outputs, or for labels the "
    "share that differ."
)
ON_RANDOM_INPUTS = "The losses were measured on random inputs, so they say little about real data."
# The budget to suggest for going on, if the search had the default one.
LONGER_BUDGET_S = 600


def speed_up(trial: Trial) -> Estimate:
    """Return how many times faster a trial's candidate was than the best one before it."""
    return (ratio_of(trial) or Estimate(1)).inverse()


def speed_up_cell(trial: Trial) -> str:
    return factor(speed_up(trial)) if trial.ratio else ""


def fix_rows(shown: list[Trial], every: list[Trial], model: str) -> list[dict[str, Any]]:
    """Return the rows of fixes.csv for the trials in `shown`, which are some of `every`."""
    return [
        asdict(trial)
        | {
            "fix": trial.name,
            "status": trial.status.value,
            "reason": trial.reason or None,
            "model": model,
            "added_error": added_error(trial),
            "quality_drop": trial.score and trial.score.drop,
            "added_drop": added_drop(trial, every),
        }
        for trial in shown
    ]


def tried_table(trials: list[Trial], title: str, named: Iterable[str] = ()) -> Table:
    """Return a table of what became of each fix that was tried, or that --fix `named`."""
    listed = [t for t in trials if t.status is not Outcome.NOT_TRIED or t.change.fix in named]
    listed.sort(key=lambda trial: trial.status is not Outcome.KEPT)
    heading = "speed-up over the best so far"
    columns = {
        "<fix": (trial.name for trial in listed),
        "<what it does": (description(trial.change) for trial in listed),
        heading: map(speed_up_cell, listed),
        "<result": (": ".join(filter(None, [t.status.value, t.reason])) for t in listed),
    }
    terms = {
        heading: "A trial is a short, interleaved benchmark of a fix against the best "
        "configuration until then. The 95% interval is in brackets."
    }
    return Table.of(title, columns, terms=terms)


def untried_table(trials: list[Trial], title: str, named: Iterable[str] = ()) -> Table:
    listed = [t for t in trials if t.status is Outcome.NOT_TRIED and t.change.fix not in named]
    columns = {
        "<fix": (trial.name for trial in listed),
        "<what it does": (description(trial.change) for trial in listed),
        "<reason": (trial.reason for trial in listed),
    }
    return Table.of(title, columns)


def added_table(shown: list[Trial], every: list[Trial], title: str) -> Table:
    """Return a table of the output error and the accuracy loss that each fix adds by itself."""
    added = ((trial, added_error(trial), added_drop(trial, every)) for trial in shown)
    rows = [(trial, error, drop) for trial, error, drop in added if (error, drop) != (None, None)]
    columns = {
        "<fix": (trial.name for trial, _, _ in rows),
        "added output error": (small(error) for _, error, _ in rows),
        "added accuracy loss": ("" if x is None else drop_text(x, t.score) for t, _, x in rows),
        "<metric": (t.score.metric if t.score and x is not None else "" for t, _, x in rows),
    }
    is_random = any(trial.error_samples == 0 for trial, _, _ in rows)
    note = ON_RANDOM_INPUTS * is_random
    legend = (
        "Each figure is what the fix adds to the other changes that it was tried with, on the "
        "samples of its trial."
    )
    return Table.of(title, columns, note, legend, {"added output error": OUTPUT_ERROR})


def alternatives(search: TuneRecording) -> list[ParetoPoint]:
    """Return the Pareto front of speed and accuracy, if it has a lossy point besides the winner."""
    front, winner = pareto_front(search), search.result.winner
    return front if any(point.drop and point.trial.candidate != winner for point in front) else []


def point_name(point: ParetoPoint) -> str:
    return f"trial {point.number}"


def pareto_table(search: TuneRecording, folder: Path | None) -> Table:
    points = alternatives(search)

    def result(trial: Trial) -> str:
        if trial.candidate == search.result.winner:
            return "chosen"
        return "" if trial.status is Outcome.KEPT else trial.status.value

    columns = {
        "<trial": map(point_name, points),
        "<fixes": (point.words for point in points),
        "total speed-up in trials": (f"{number(point.speed)}×" for point in points),
        "total accuracy loss": (drop_cell(point.score) for point in points),
        "<metric": (point.score.metric if point.score else "" for point in points),
        "<result": (result(point.trial) for point in points),
        "$to use it": (resume_command(folder, "--take", point.number) for point in points),
    }
    how = f"To use one, give its number: {resume_command(folder, '--take', 'NUMBER')}"
    if any(point.score and point.trial.error_samples == 0 for point in points):
        how = f"{ON_RANDOM_INPUTS} {how}"
    legend = "No other trial was both faster and more accurate than one of these."
    return Table.of("Pareto front of speed and accuracy", columns, how, legend)


def resume_command(folder: Path | None, flag: str, value: int | str) -> str:
    """Return an `onnxprof tune --resume` command. Without a folder, it has a placeholder."""
    path = path_argument(folder or "FOLDER")
    return shell_line(["onnxprof", "tune", "--resume", path, flag, str(value)])


def longer_search(folder: Path | None, budget_s: float | None) -> str:
    """Return the command that continues a search, with twice its budget."""
    seconds = max(round(2 * budget_s), 60) if budget_s else LONGER_BUDGET_S
    return resume_command(folder, "--budget", seconds)


def time_ran_out(searches: Sequence[TuneRecording], models: Sequence[str] = ()) -> str:
    """Say what the search had no time for, or return "" if it got through its list.

    `models` names a program's models whose search never started.
    """
    if models:
        return f"Time ran out before {some(models)} could be tuned."
    if not (left := [trial for search in searches for trial in untried(search)]):
        return ""
    promising = [trial for search in searches for trial in unfinished(search)]
    first = min(promising or left, key=lambda trial: trial.ratio or 1)
    fix = FIXES.get(first.change.fix)
    is_quantizer = fix and (precision := precision_of(fix)).startswith("int")
    what = f"{precision} quantization ({first.name})" if is_quantizer else explained(first.change)
    text = f"Time ran out before {what} was {'tried' if first.lacked_time else 'measured'}."
    if first in promising and first.ratio:
        looked = number(speed_up(first).value)
        text = f"Time ran out before {what} was confirmed. It looked {looked}× as fast."
    others = counted(len(left) - 1, "other change")
    return f"{text} There was no time for {others} either." if left[1:] else text


def refused_rewrites(search: TuneRecording, model: str = "") -> Iterator[str]:
    """Yield why each of the user's own rewrites was refused or failed, naming `model` if given."""
    latest = {t.name.removesuffix(LOSSY): t for t in outcomes(search) if is_users(t.change)}
    verbs = {Outcome.FAILED: "failed", Outcome.OVER_LIMIT: "was refused"}
    for name, trial in latest.items():
        if verb := verbs.get(trial.status):
            where = model and f" for {model}"
            yield f"Your rewrite {name} {verb}{where}: {trial.reason.rstrip('.')}."


def lacked_time(search: TuneRecording) -> bool:
    """Return whether a longer search would have anything to try or to confirm."""
    left = [*untried(search), *(t for t in search.result.code_trials if t.out_of_time)]
    return search.result.out_of_time or bool(left)


def exact_sentence(search: TuneRecording, model: str = "the model") -> str:
    """Say how much of a lossy winner's gain needs no loss, or return "" if none of it does."""
    result, kept = search.result, [t for t in search.trials if t.status is Outcome.KEPT]
    speeds = itertools.accumulate((1 / (trial.ratio or 1) for trial in kept), operator.mul)
    speed_of = dict(zip((trial.candidate for trial in kept), speeds, strict=True))
    # Once a change is taken out, the trials that it took part in no longer time what is left.
    is_timed = {result.exact, result.winner} <= speed_of.keys()
    if not (result.exact and is_timed) or any(trial.taken_out for trial in search.trials):
        return ""
    exact, added = speed_of[result.exact], speed_of[result.winner] / speed_of[result.exact]
    names = " + ".join(change.name for change in result.exact)
    return (
        f"With exact changes alone ({names}), the search's trials made {model} {number(exact)}× as "
        f"fast. The lossy version was {number(added)}× as fast as that."
    )


def needing_a_limit(search: TuneRecording) -> str:
    """Name the lossy fixes that were passed over because no limit was given, or return ""."""
    skipped = (trial.change for trial in search.trials if trial.status is Outcome.NOT_TRIED)
    fixes = [FIXES.get(change.fix) for change in skipped if is_lossy(change)]
    if search.request.allows_loss or not fixes:
        return ""
    precisions = some(precision_of(fix) for fix in fixes if fix and precision_of(fix))
    return f"{precisions and f'{precisions} and other '}fixes that change the outputs a little"


def changes_text(changes: Iterable[Change]) -> str:
    return "; ".join(dict.fromkeys(map(explained, changes)))


def _left_out(changes: Iterable[Change], model: str, speed: float, reason: str) -> str:
    return (
        f"{some(map(explained, changes), 4, ' + ')} made {model} {number(speed)}× as fast in a "
        f"short trial, but was left out because {reason}."
    )


def unproven_offer(
    search: TuneRecording, folder: Path | None, model: str = "the model", earlier_trials: int = 0
) -> Iterator[Step]:
    """Yield a sentence on the fastest candidate of unproven accuracy, and a command to use it.

    `earlier_trials` is added to the trial number in the command, since trials are numbered across
    all of a program's models.
    """
    if point := fastest_unproven(search):
        text = _left_out(point.trial.candidate, model, point.speed, point.trial.reason)
        command = resume_command(folder, "--take", earlier_trials + point.number)
        yield Step(f"{text} To accept the risk and use it anyway:", command)


def awaiting_consent(search: TuneRecording, model: str = "the model") -> Iterator[tuple[str, str]]:
    """Yield the name of each change that needs the user's consent, and a sentence about it.

    These faster changes were left out because they alter values that the user may read.
    """
    for trial in outcomes(search):
        if trial.status is Outcome.NOT_PROVEN and trial.faulty and trial.ratio:
            yield trial.name, _left_out([trial.change], model, 1 / trial.ratio, trial.reason)


def taken_sentence(search: TuneRecording) -> str:
    """Return a sentence saying that the user picked the candidate with --take, or "" if not."""
    if not search.request.taken:
        return ""
    trial = search.trials[search.request.taken - 1]
    refused = trial.status in (Outcome.NOT_PROVEN, Outcome.OVER_LIMIT)
    why = f" The search had rejected it as {trial.status.value}: {trial.reason}." if refused else ""
    return f"You chose this trial with --take.{why}"
