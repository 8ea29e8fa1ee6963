"""What became of each change that a search tried, from all its trials."""

from msgspec.structs import replace

from onnxprof.results.recording import TuneRecording
from onnxprof.results.tune import Outcome, Trial


def outcomes(search: TuneRecording) -> list[Trial]:
    """One trial for each change: the one that made it a part of the winner, or else its last."""
    kept = [trial for trial in search.trials if trial.status is Outcome.KEPT]
    # A search that was interrupted has no winner yet.
    winner = (
        search.result.winner
        if search.result.default is not None or not kept
        else kept[-1].candidate
    )
    rows: dict[str, Trial] = {}
    taken = (
        search.trials[search.request.taken - 1 : search.request.taken]
        if search.request.taken
        else []
    )
    for trial in (*search.trials, *taken):
        earlier = rows.get(trial.name)
        settled = earlier and earlier.status is not Outcome.INCONCLUSIVE and trial.out_of_time
        if not (
            settled or (earlier and earlier.status is Outcome.KEPT and earlier.change in winner)
        ):
            rows[trial.name] = trial
    for name, trial in rows.items():
        if trial.status is Outcome.KEPT and trial.change not in winner:
            rows[name] = _overtaken(trial, kept[kept.index(trial) + 1 :], search)
    for change in winner:
        row = rows.get(change.name) or Trial(change, Outcome.KEPT)
        if row.status is not Outcome.KEPT or change.name not in rows:
            needing = next(
                (trial.name for trial in kept if change in trial.candidate), "the winner"
            )
            reason = "--take asked for it" if search.request.taken else f"{needing} needs it"
            rows[change.name] = replace(row, status=Outcome.KEPT, reason=reason)
    spent = {name: [t.seconds or 0 for t in search.trials if t.name == name] for name in rows}
    return [replace(row, seconds=round(sum(spent[name]), 2) or None) for name, row in rows.items()]


def _overtaken(trial: Trial, later: list[Trial], search: TuneRecording) -> Trial:
    """For a change that won its trial and is not in the winner."""
    if rival := next((each for each in later if trial.change not in each.candidate), None):
        ratio, low, high = (x and 1 / x for x in (rival.ratio, rival.ratio_high, rival.ratio_low))
        reason = f"it led until {rival.name} beat it"
        return replace(
            trial,
            status=Outcome.NO_GAIN,
            reason=reason,
            ratio=ratio,
            ratio_low=low,
            ratio_high=high,
        )
    if search.request.taken:
        return replace(trial, status=Outcome.NO_GAIN, reason="it won, but --take asked for another")
    if search.result.best is None and not search.result.too_busy:
        return replace(trial, status=Outcome.OVER_OTHER_LIMIT, reason="it won, but missed a limit")
    reason = "it won its trial, but not when measured afresh"
    return replace(trial, status=Outcome.INCONCLUSIVE, reason=reason)
