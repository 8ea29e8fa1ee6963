"""Scores a changed model beside the original, sample by sample."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from msgspec.structs import replace

from onnxprof.bench.metrics.classes import Top1, predicted_flips
from onnxprof.bench.metrics.function import Function, UsersMetric
from onnxprof.bench.metrics.loss_bound import Losses
from onnxprof.bench.metrics.metric import Arrays, Example, Match, Metric
from onnxprof.bench.metrics.selection import for_labels, having, metrics_for
from onnxprof.results.score import RUINED, Score

# The metrics are chosen from this many samples, or from as many as take this much memory.
MOST_EXAMPLES, EXAMPLE_BYTES = 200, 200e6
# A random model must agree with itself this well for its own spread to be a measure.
LEAST_OWN = 0.4
CANNOT_FAIL = "The original gives one answer for every sample, so this says little."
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
    """The samples at these places in a call of `size`. If its outputs have no batch, the call."""
    outputs = (*call.actual.values(), *call.expected.values())
    if size == 1 or not all(size in array.shape or array.size == 1 for array in outputs):
        yield call
        return

    def at(arrays: Arrays, place: int) -> Arrays:
        return {
            name: np.take(x, [place], x.shape.index(size)) if size in getattr(x, "shape", ()) else x
            for name, x in arrays.items()
        }

    for place in places:
        other = call.other and at(call.other, place)
        yield Row(at(call.actual, place), at(call.expected, place), at(call.sample, place), other)


def paired_score(
    metric: str, outputs: tuple[str, ...], before: list[Match], after: list[Match], counts: bool
) -> tuple[Score, Losses] | None:
    """None if no sample had anything to match. `counts` is as for `Metric`."""
    (old, old_weights), (new, weights) = (
        np.array(x, float).reshape(-1, 2).T for x in (before, after)
    )
    weights = (weights + old_weights) / 2
    old, new, weights = (each[weights > 0] for each in (old, new, weights))
    if not weights.size:
        return None
    drop, shares = np.average(old - new, weights=weights), weights / weights.mean()
    deviation = np.std(shares * (old - new - drop), ddof=1) if weights.size > 1 else abs(drop)
    step = max(abs(shares * (old - new)).max(), counts / weights.mean())
    means = (float(np.average(each, weights=weights)) for each in (old, new))
    score = Score(
        metric, outputs, next(means), next(means), weights.size, float(deviation), float(step)
    )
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
    """Without a metric's name or a function, each output gets the metric that it looks like."""

    metric: str | None = None
    function: Function | None = None
    labels: str | None = None

    def score(self, rows: Callable[[], Iterator[Row]]) -> Scored | None:
        """That of the output which lost most. `rows` is called more than once."""
        if not (examples := _examples(rows())):
            return None
        if self.function:
            own = UsersMetric(tuple(examples[0].outputs), self.function, self.metric or "")
            tallies = [_Tally(own, None)]
        elif self.labels:
            tallies = [_Tally(for_labels(examples, self.metric, self.labels), self.labels)]
            tallies += [_Tally(each, None) for each in metrics_for(examples, None, False)]
        else:
            tallies = [_Tally(each, None) for each in metrics_for(examples, self.metric, False)]
        for number, row in enumerate(rows()):
            for tally in tallies:
                tally.add(number, row)
        scores = [(*scored, tally) for tally in tallies if (scored := tally.score(examples))]
        if not scores:
            return None
        if any(x.against == "another run" and x.before < LEAST_OWN for x, _, _ in scores):
            # Two runs are so far apart that nothing could do worse, so equal seeds are compared.
            return self.score(lambda: (Row(x.actual, x.expected, x.sample) for x in rows()))
        first = scores[0][0]
        if first.against == "labels" and not first.doubt:
            # The labels decide, unless an output that they say nothing of is ruined.
            scores[1:] = [
                x for x in scores[1:] if x[0].drop > RUINED and x[0].outputs != first.outputs
            ]
        score, _, tally = max(scores, key=lambda scored: scored[0].drop)
        worst = next(itertools.islice(rows(), tally.worst(), None))
        return Scored(
            replace(score, doubt=score.doubt or first.doubt),
            worst,
            [x.metric for x in tallies],
            [losses for _, losses, _ in scores],
        )


def _examples(rows: Iterator[Row]) -> list[Example]:
    examples, room = [], EXAMPLE_BYTES
    for row in itertools.islice(rows, MOST_EXAMPLES):
        examples.append(Example(row.expected, row.sample))
        if (room := room - sum(each.nbytes for each in row.expected.values())) < 0:
            break
    return examples


def _has_nan(array: Any) -> bool:
    return array.dtype.kind == "f" and bool(np.isnan(array).any())


class _Tally:
    """One metric's matches so far."""

    def __init__(self, metric: Metric, labels: str | None) -> None:
        self.metric, self._labels = metric, labels
        self._against = "function" if isinstance(metric, UsersMetric) else labels and "labels"
        # The answers of the changed model, those of the original, and what both are held against.
        self._waiting: list[tuple[Any, Any, Any]] = []
        self._before: list[Match] = []
        self._after: list[Match] = []
        self._details, self._classes = "", Counter[Any]()
        self._numbers: list[int] = []
        self._unreadable: list[bool] = []
        self._margins: list[tuple[float, float]] = []

    def _answer(self, row: Row) -> Any:
        """The changed model's. None if it cannot be read, or has a NaN where there was none."""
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
            truth, self._against = (
                metric.read(row.other, row.sample),
                self._against or "another run",
            )
        elif isinstance(metric, Top1) and answer is not None:
            self._margins += metric.margins(row.actual, row.expected)
        self._waiting.append((expected if answer is None else answer, expected, truth))
        if len(self._waiting) == metric.together:
            self._match()

    def _match(self) -> None:
        if self._waiting:
            actual, expected, truths = map(list, zip(*self._waiting, strict=True))
            after, details = self.metric.match_all(actual, truths)
            before = [(1.0, weight) for _, weight in after]
            self._before += self.metric.match_all(expected, truths)[0] if self._against else before
            self._after += after
            self._waiting, self._details = [], self._details or details

    def worst(self) -> int:
        drops = [b - a for (b, _), (a, _) in zip(self._before, self._after, strict=True)]
        return self._numbers[int(np.argmax(drops))]

    def score(self, examples: Sequence[Example]) -> tuple[Score, Losses] | None:
        self._match()
        metric, examples = self.metric, having(examples, self.metric.outputs)
        usual = max(float(np.mean([weight for _, weight in self._after] or 1)), 1e-30)
        for index in np.flatnonzero(self._unreadable):
            weight = max(self._after[index][1], usual)
            self._before[index], self._after[index] = (self._before[index][0], weight), (0, weight)
        name = metric.text if isinstance(metric, UsersMetric) else metric.name
        name = "accuracy" if self._labels and isinstance(metric, Top1) else name
        if not (
            paired := paired_score(name, metric.outputs, self._before, self._after, metric.counts)
        ):
            return None
        score, losses = paired
        if isinstance(metric, UsersMetric):
            # Its range is unknown. A sample may lose its whole score, or twice the most seen.
            best = max(abs(before) for before, _ in self._before)
            losses = Losses(losses.values, losses.weights, max(best, 2 * abs(losses.values).max()))
        doubt = "" if self._labels or metric.could_fail(examples) else CANNOT_FAIL
        if len(self._classes) > 1 and score.before * self._classes.total() <= max(
            self._classes.values()
        ):
            doubt = AT_CHANCE
        score = replace(score, predicted=predicted_flips(self._margins))
        return replace(
            score, against=self._against or "", details=self._details, doubt=doubt
        ), losses
