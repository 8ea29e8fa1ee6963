"""The speed and the quality of each candidate that a search timed, and the best among them."""

from dataclasses import dataclass

from onnxprof.results.recording import TuneRecording
from onnxprof.results.score import Score
from onnxprof.results.tune import Outcome, Trial


@dataclass(frozen=True)
class ParetoPoint:
    # Its trial's place in the search, from 1.
    number: int
    trial: Trial
    # Over the baseline, as the product of short trials.
    speed: float
    score: Score | None

    @property
    def drop(self) -> float:
        return self.score.drop if self.score else 0

    @property
    def words(self) -> str:
        return " + ".join(change.name for change in self.trial.candidate)


def points(search: TuneRecording) -> list[ParetoPoint]:
    """The last timing of each candidate that could be handed over.

    A change that cannot move the outputs has no score, and gets that of the best that it raced.
    """
    by_candidate: dict[object, ParetoPoint] = {}
    speed, score = 1.0, None
    for number, trial in enumerate(search.trials, 1):
        unfit = trial.faulty or trial.status is Outcome.FAILED
        unfit = unfit or (trial.status is Outcome.OVER_LIMIT and not trial.score)
        if trial.ratio and not unfit:
            point = ParetoPoint(number, trial, speed / trial.ratio, trial.score or score)
            by_candidate[trial.candidate] = point
            if trial.status is Outcome.KEPT:
                speed, score = point.speed, point.score
    return list(by_candidate.values())


def nearest_over_limit(search: TuneRecording) -> ParetoPoint | None:
    """Of those that were faster than the winner and lost too much, the one that lost least."""
    shown = front(search)
    kept = [point.speed for point in shown if point.trial.status is Outcome.KEPT]
    return next((point for point in shown if point.speed > max(kept, default=1)), None)


def fastest_unproven(search: TuneRecording) -> ParetoPoint | None:
    """The candidate that only lacked proof, if it was faster than the winner."""
    timed = points(search)
    winner = [point.speed for point in timed if point.trial.candidate == search.result.winner]
    unproven = [
        point
        for point in timed
        if point.trial.status is Outcome.NOT_PROVEN and point.speed > max(winner, default=1)
    ]
    return max(unproven, key=lambda point: point.speed, default=None)


def front(search: TuneRecording) -> list[ParetoPoint]:
    """Those that no other beats in both, nor the baseline. The one that loses least is first."""
    kept, fastest = [], 1.0
    # One that did not win is no faster than the best that it raced, for all that is known.
    shown = (Outcome.KEPT, Outcome.OVER_LIMIT, Outcome.NOT_PROVEN)
    for point in sorted(points(search), key=lambda each: (round(each.drop, 5), -each.speed)):
        if point.speed > fastest and point.trial.status in shown:
            kept.append(point)
            fastest = point.speed
    return kept
