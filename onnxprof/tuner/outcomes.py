"""Summarizes a tuning run as one table row for each change that was tried, such as threads=4."""

from msgspec.structs import replace

from onnxprof.results.recording import TuneRecording
from onnxprof.results.tune import Outcome, Trial


def outcomes(search: TuneRecording) -> list[Trial]:
    """Return one trial for each change that the tuner considered, for the results table.

    It is the trial that put the change into the final model, or else the change's latest trial.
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
            rows[change.name] = replace(row, status=Outcome.KEPT, reason=reason)
    spent = {name: [t.seconds or 0 for t in trials if t.name == name] for name in rows}
    return [replace(row, seconds=round(sum(spent[name]), 2) or None) for name, row in rows.items()]


def _overtaken(trial: Trial, later: list[Trial], search: TuneRecording) -> Trial:
    """Return a copy of a winning `trial` that says why its change is not in the final model."""
    if rival := next((other for other in later if trial.change not in other.candidate), None):
        ratio, low, high = (x and 1 / x for x in (rival.ratio, rival.ratio_high, rival.ratio_low))
        trial = replace(trial, ratio=ratio, ratio_low=low, ratio_high=high)
        return replace(trial, status=Outcome.NO_GAIN, reason=f"it led until {rival.name} beat it")
    if search.request.taken:
        return replace(trial, status=Outcome.NO_GAIN, reason="it won, but --take asked for another")
    if search.result.best is None and not search.result.too_busy:
        return replace(trial, status=Outcome.OVER_OTHER_LIMIT, reason="it won, but missed a limit")
    reason = "it won its trial, but not when measured afresh"
    return replace(trial, status=Outcome.INCONCLUSIVE, reason=reason)
