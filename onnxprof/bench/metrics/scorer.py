"""Scores the quality of a changed model and of the original, sample by sample."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from msgspec.structs import replace

from onnxprof.bench.metrics import selection
from onnxprof.bench.metrics.function import Function, UsersMetric
from onnxprof.bench.metrics.loss_bound import Losses
from onnxprof.bench.metrics.metric import Arrays, Example, Metric, SampleScore
from onnxprof.bench.metrics.top1 import Top1, predicted_flips
from onnxprof.results.score import BROKEN_LOSS, Score

# The metrics are chosen from this many samples, or from as many as take this much memory.
MAX_EXAMPLES, EXAMPLE_BYTES = 200, 200e6
# A random model is scored against a second run of itself only if the two runs agree this well.
MIN_OWN = 0.4
CANNOT_FAIL = "The original gives the same result for every sample, so this figure says little."
AT_CHANCE = "The original does no better than always giving the commonest label. Check the labels."


@dataclass(frozen=True)
class Row:
    """One sample, with what the changed model and the original returned for it."""

    actual: Arrays
    expected: Arrays
    sample: Arrays
    # What a model that is random by design returned in another run.
    other: Arrays | None = None


def split_call(call: Row, size: int, places: Iterable[int]) -> Iterator[Row]:
    """Split a batch's inputs and outputs into one `Row` for each batch index in `places`.

    If the outputs have no batch axis, yield the whole call as one row.
    """
    outputs = (*call.actual.values(), *call.expected.values())
    if size == 1 or not all(size in array.shape or array.size == 1 for array in outputs):
        yield call
        return

    def at(arrays: Arrays, place: int) -> Arrays:
        return arrays | {
            name: np.take(array, [place], array.shape.index(size))
            for name, array in arrays.items()
            if size in getattr(array, "shape", ())
        }

    for place in places:
        other = call.other and at(call.other, place)
        yield Row(at(call.actual, place), at(call.expected, place), at(call.sample, place), other)


def paired_score(
    metric: str,
    outputs: tuple[str, ...],
    before: list[SampleScore],
    after: list[SampleScore],
    counts: bool,
) -> tuple[Score, Losses] | None:
    """Return a metric's mean score before and after a model change, and each sample's loss.

    `before` and `after` hold a (score, weight) for each sample. Return None if all weights are 0.
    """
    old, old_weights = np.array(before, float).reshape(-1, 2).T
    new, new_weights = np.array(after, float).reshape(-1, 2).T
    weights = (new_weights + old_weights) / 2
    old, new, weights = (column[weights > 0] for column in (old, new, weights))
    if not weights.size:
        return None
    loss, shares = np.average(old - new, weights=weights), weights / weights.mean()
    deviation = np.std(shares * (old - new - loss), ddof=1) if weights.size > 1 else abs(loss)
    step = max(abs(shares * (old - new)).max(), counts / weights.mean())
    mean_old, mean_new = (float(np.average(scores, weights=weights)) for scores in (old, new))
    score = Score(metric, outputs, mean_old, mean_new, weights.size, float(deviation), float(step))
    return score, Losses(old - new, weights)


@dataclass(frozen=True)
class Scored:
    score: Score
    # The sample that lost most, and the metric of each output.
    worst: Row
    metrics: Sequence[Metric]
    # The samples' losses in each output that counts.
    losses: Sequence[Losses]


@dataclass(frozen=True)
class Scorer:
    """Scores outputs by the user's metric, function or labels, or else by a detected metric."""

    metric: str | None = None
    function: Function | None = None
    labels: str | None = None

    def score(self, rows: Callable[[], Iterator[Row]]) -> Scored | None:
        """Score the outputs over all the samples, and return the score with the largest loss.

        `rows` must return a new iterator each time, since the samples are read several times.
        """
        if not (examples := _examples(rows())):
            return None
        tallies = self._tallies(examples)
        for number, row in enumerate(rows()):
            for tally in tallies:
                tally.add(number, row)
        results = {tally: result for tally in tallies if (result := tally.result(examples))}
        if not (scores := {tally: score for tally, (score, _) in results.items()}):
            return None
        if any(s.against == "another run" and s.before < MIN_OWN for s in scores.values()):
            # Two runs are so far apart that nothing could do worse, so equal seeds are compared.
            return self.score(lambda: (Row(r.actual, r.expected, r.sample) for r in rows()))
        first = next(iter(scores.values()))
        if first.against == "labels" and not first.doubt:
            # The labels decide, unless an output that has no labels loses more than BROKEN_LOSS.
            scores = {
                tally: score
                for tally, score in scores.items()
                if score is first or (score.drop > BROKEN_LOSS and score.outputs != first.outputs)
            }
        worst = max(scores, key=lambda tally: scores[tally].drop)
        score = replace(scores[worst], doubt=scores[worst].doubt or first.doubt)
        row = next(itertools.islice(rows(), worst.worst_row(), None))
        losses = [results[tally][1] for tally in scores]
        return Scored(score, row, [tally.metric for tally in tallies], losses)

    def _tallies(self, examples: list[Example]) -> list["_Tally"]:
        if self.function:
            outputs = tuple(examples[0].outputs)
            return [_Tally(UsersMetric(outputs, self.function, self.metric or ""))]
        if self.labels:
            labeled = selection.metric_for_labels(examples, self.metric, self.labels)
            others = selection.automatic_metrics(examples)
            return [_Tally(labeled, self.labels), *map(_Tally, others)]
        if self.metric:
            return list(map(_Tally, selection.requested_metrics(examples, self.metric)))
        return list(map(_Tally, selection.automatic_metrics(examples)))


def _examples(rows: Iterator[Row]) -> list[Example]:
    examples, room = [], EXAMPLE_BYTES
    for row in itertools.islice(rows, MAX_EXAMPLES):
        examples.append(Example(row.expected, row.sample))
        if (room := room - sum(array.nbytes for array in row.expected.values())) < 0:
            break
    return examples


def _has_nan(array: Any) -> bool:
    return array.dtype.kind == "f" and bool(np.isnan(array).any())


class _Tally:
    """Accumulates one metric's per-sample scores for the original and the changed model."""

    def __init__(self, metric: Metric, labels: str | None = None) -> None:
        self.metric, self._labels = metric, labels
        self._against = "function" if isinstance(metric, UsersMetric) else labels and "labels"
        # The answers of the changed model, those of the original, and the reference for both.
        self._waiting: list[tuple[Any, Any, Any]] = []
        self._before: list[SampleScore] = []
        self._after: list[SampleScore] = []
        self._details, self._classes = "", Counter[Any]()
        self._numbers: list[int] = []
        self._unreadable: list[bool] = []
        self._margins: list[tuple[float, float]] = []

    def _answer(self, row: Row) -> Any:
        """Return the changed model's prediction, or None if it is unreadable or has a new NaN."""
        metric = self.metric
        if isinstance(metric, UsersMetric):
            return metric.read(row.actual, row.sample)
        for name in metric.outputs:
            if name not in row.actual or _has_nan(row.actual[name]) > _has_nan(row.expected[name]):
                return None
        try:
            return metric.read(row.actual, row.sample)
        except (ValueError, IndexError):
            return None

    def add(self, number: int, row: Row) -> None:
        metric = self.metric
        if not isinstance(metric, UsersMetric) and not row.expected.keys() >= set(metric.outputs):
            return
        answer = self._answer(row)
        self._numbers.append(number)
        self._unreadable.append(answer is None)
        truth = expected = metric.read(row.expected, row.sample)
        if self._labels:
            truth = metric.read_label(row.sample[self._labels], Example(row.expected, row.sample))
            self._classes.update(truth.tolist() if isinstance(metric, Top1) else ())
        elif row.other:
            truth = metric.read(row.other, row.sample)
            self._against = self._against or "another run"
        elif isinstance(metric, Top1) and answer is not None:
            self._margins += metric.margins(row.actual, row.expected)
        self._waiting.append((expected if answer is None else answer, expected, truth))
        if len(self._waiting) == metric.group_size:
            self._match()

    def _match(self) -> None:
        if self._waiting:
            actual, expected, truths = map(list, zip(*self._waiting, strict=True))
            after, details = self.metric.match_all(actual, truths)
            before = [(1.0, weight) for _, weight in after]
            self._before += self.metric.match_all(expected, truths)[0] if self._against else before
            self._after += after
            self._waiting, self._details = [], self._details or details

    def worst_row(self) -> int:
        losses = [b - a for (b, _), (a, _) in zip(self._before, self._after, strict=True)]
        return self._numbers[int(np.argmax(losses))]

    def result(self, examples: Sequence[Example]) -> tuple[Score, Losses] | None:
        self._match()
        metric, examples = self.metric, selection.having(examples, self.metric.outputs)
        usual = max(float(np.mean([weight for _, weight in self._after] or 1)), 1e-30)
        for index in np.flatnonzero(self._unreadable):
            weight = max(self._after[index][1], usual)
            self._before[index], self._after[index] = (self._before[index][0], weight), (0, weight)
        name = metric.text if isinstance(metric, UsersMetric) else metric.name
        name = "accuracy" if self._labels and isinstance(metric, Top1) else name
        paired = paired_score(name, metric.outputs, self._before, self._after, metric.counts)
        if not paired:
            return None
        score, losses = paired
        if isinstance(metric, UsersMetric):
            # Its range is unknown. A sample may lose its whole score, or twice the most seen.
            best = max(abs(before) for before, _ in self._before)
            losses = Losses(losses.values, losses.weights, max(best, 2 * abs(losses.values).max()))
        doubt = "" if self._labels or metric.could_fail(examples) else CANNOT_FAIL
        counts = self._classes.values()
        if len(counts) > 1 and score.before * sum(counts) <= max(counts):
            doubt = AT_CHANCE
        score = replace(score, against=self._against or "", details=self._details, doubt=doubt)
        return replace(score, predicted=predicted_flips(self._margins)), losses
