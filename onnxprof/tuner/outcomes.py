"""Summarizes a tuning run as one table row for each change that was tried, such as threads=4."""

from msgspec.structs import replace

from onnxprof.bench.statistics import verdict
from onnxprof.results.recording import TuneRecording
from onnxprof.results.tune import Candidate, Outcome, Trial, without
from onnxprof.tuner.fixes import FIXES, is_lossy
from onnxprof.tuner.policy import POLICY
from onnxprof.tuner.trial_log import output_changes, ratio_of


def outcomes(search: TuneRecording) -> list[Trial]:
    """Return one trial for each change that the tuner considered, for the results table.

    It is the trial that put the change into the final model, or the one that was taken out of it
    again, or else the change's latest trial.
    """
    trials, taken, winner = search.trials, search.request.taken, search.result.winner
    kept = [trial for trial in trials if trial.status is Outcome.KEPT]
    # A search that was interrupted has no winner yet.
    if search.result.default is None and kept:
        winner = kept[-1].candidate
    rows: dict[str, Trial] = {}
    for trial in (*trials, *(trials[taken - 1 : taken] if taken else ())):
        earlier = rows.setdefault(trial.name, trial)
        is_settled = earlier.status is not Outcome.INCONCLUSIVE and trial.out_of_time
        # The removal came after the later trials, although it amends an earlier one.
        is_settled |= earlier.taken_out and trial.change not in winner
        if not (is_settled or (earlier.status is Outcome.KEPT and earlier.change in winner)):
            rows[trial.name] = trial
    for name, trial in rows.items():
        if trial.status is Outcome.KEPT and trial.change not in winner:
            rows[name] = _overtaken(trial, kept[kept.index(trial) + 1 :], search)
    for change in winner:
        row = rows.get(change.name) or Trial(change, Outcome.KEPT)
        if row.status is not Outcome.KEPT or change.name not in rows:
            needing = next((t.name for t in kept if change in t.candidate), "the winner")
            reason = "--take asked for it" if taken else f"{needing} needs it"
            if row.short and row.status is Outcome.INCONCLUSIVE and not taken:
                reason = f"confirmed together with {needing}"
            rows[change.name] = replace(row, status=Outcome.KEPT, reason=reason)
    spent = {name: [t.seconds or 0 for t in trials if t.name == name] for name in rows}
    return [
        replace(marked_if_slower(row), seconds=round(sum(spent[name]), 2) or None)
        for name, row in rows.items()
    ]


def marked_if_slower(trial: Trial) -> Trial:
    """Give a trial without a gain the status `slower`, if its whole interval is slower."""
    # A short trial of a slow model has too few rounds for an interval.
    is_far = trial.short and trial.ratio_low is None and (trial.ratio or 1) > POLICY.hopeless_ratio
    is_slower = trial.status is Outcome.NO_GAIN and (is_far or verdict(ratio_of(trial)) == "slower")
    return replace(trial, status=Outcome.SLOWER) if is_slower else trial


def added_error(trial: Trial) -> float | None:
    """Return the output error that a trial's change adds to that of the candidate's others."""
    if trial.added_error is None and output_changes(trial.candidate) == (trial.change,):
        return trial.output_error
    return trial.added_error


def added_drop(trial: Trial, trials: list[Trial]) -> float | None:
    """Return the accuracy loss that a trial's change adds to that of the candidate's others.

    It is None if the change cannot alter the outputs, or if `trials` has no figure to subtract.
    """
    change, score = trial.change, trial.score
    if not score or not output_changes((change,)):
        return None
    if not (others := _lossy(without(trial.candidate, change.slot))):
        return score.drop
    before = [
        other.score
        for other in trials
        if other.score and other.score.metric == score.metric
        if _lossy(other.candidate) == others and change not in other.candidate
    ]
    alike = [other for other in before if other.samples == score.samples]
    # For an exact change, a figure from other samples would only show how the samples differ.
    usable = alike or (before if is_lossy(change) else [])
    return score.drop - usable[-1].drop if usable else None


def _lossy(candidate: Candidate) -> Candidate:
    return tuple(filter(is_lossy, candidate))


def untried(search: TuneRecording) -> list[Trial]:
    """Return a trial for each change that the lack of time kept from a verdict."""
    return [t for t in outcomes(search) if t.out_of_time and t.status is not Outcome.KEPT]


def unfinished(search: TuneRecording) -> list[Trial]:
    """Return the trials of promising changes that ran out of time, the most promising first.

    A change is promising if it looked faster, or if it is of a kind that often gains much and the
    winner has nothing in its place.
    """
    slots = {change.slot for change in search.result.winner}

    def promise(trial: Trial) -> float:
        if trial.ratio:
            return 1 / trial.ratio if trial.ratio * POLICY.process_noise < 1 else 0
        if not trial.change.is_large or trial.change.slot in slots:
            return 0
        gain = fix.gain if (fix := FIXES.get(trial.change.fix)) else POLICY.large_gain
        return gain if gain >= POLICY.large_gain else 0

    return sorted(filter(promise, untried(search)), key=promise, reverse=True)


def _overtaken(trial: Trial, later: list[Trial], search: TuneRecording) -> Trial:
    """Return a copy of a winning `trial` that says why its change is not in the final model."""
    if rival := next((other for other in later if trial.change not in other.candidate), None):
        ratio, low, high = (x and 1 / x for x in (rival.ratio, rival.ratio_high, rival.ratio_low))
        trial = replace(trial, ratio=ratio, ratio_low=low, ratio_high=high)
        status, reason = Outcome.NO_GAIN, f"it was the best until {rival.name} beat it"
    elif search.request.taken:
        status, reason = Outcome.NO_GAIN, "it won, but --take chose another trial"
    elif search.result.best is None and not search.result.too_busy:
        status, reason = Outcome.OVER_OTHER_LIMIT, "it won, but missed a limit"
    else:
        status, reason = Outcome.INCONCLUSIVE, "it won its trial, but the gain was not reproduced"
    return replace(trial, status=status, reason=reason)
