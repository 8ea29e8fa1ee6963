"""Finds the metrics, and chooses one for each of a model's outputs by name, shape and values."""

import importlib
import re
from collections.abc import Iterable, Sequence

from onnxprof.bench.metrics.metric import Example, Metric
from onnxprof.bench.metrics.values import Values
from onnxprof.errors import InputError
from onnxprof.results.settings import METRICS
from onnxprof.text import some

# With fewer, a model can get all of them wrong by chance.
MIN_EXAMPLES = 20
_CACHE = re.compile(r"^present(_key_values)?[._]\d", re.IGNORECASE)


def metric_type(name: str) -> type[Metric] | None:
    """Return the `Metric` subclass for a --metric name, or None if there is no such class.

    "accuracy" has no class of its own, since it is top1 scored against labels.
    """
    if name not in METRICS or name == "accuracy":
        return None
    defined: dict[str, type[Metric]] = vars(importlib.import_module(f"{__package__}.{name}"))
    return next(kind for kind in defined.values() if getattr(kind, "name", None) == name)


def having(examples: Sequence[Example], outputs: Sequence[str]) -> list[Example]:
    return [example for example in examples if example.outputs.keys() >= set(outputs)]


def _detect(kinds: Iterable[type[Metric]], examples: list[Example], asked: bool) -> list[Metric]:
    """Choose for each output the first metric class in `kinds` whose `detect` accepts it."""
    # A sequence can have another number of items for each sample.
    free = list(dict.fromkeys(name for example in examples for name in example.outputs))
    # A decoder's key-value cache is no prediction. An error in it shows in the next step's logits.
    free = [name for name in free if not _CACHE.search(name)] or free
    metrics = []
    for kind in kinds:
        for name in tuple(free):
            if name in free and (metric := kind.detect(name, having(examples, (name,)), asked)):
                metrics.append(metric)
                free = [other for other in free if other not in metric.outputs]
    return metrics


def automatic_metrics(examples: list[Example]) -> list[Metric]:
    """Choose a quality metric for every output, from the original model's example outputs.

    Where the predictions never vary, such as always one class, relative error (`Values`) is used.
    """
    kinds = sorted(filter(None, map(metric_type, METRICS)), key=lambda kind: kind.rank)
    metrics: list[Metric] = []
    for metric in _detect(kinds, examples, asked=False):
        could_fail = metric.could_fail(having(examples, metric.outputs))
        metrics += [metric] if could_fail else [Values((output,)) for output in metric.outputs]
    return metrics


def requested_metrics(examples: list[Example], name: str | None) -> list[Metric]:
    """Return the metric `name` for each output that it fits, or raise if it fits none.

    Without a name, choose among the metrics that support --labels.
    """
    if named := metric_type(name or ""):
        kinds = [named]
    else:
        every = filter(None, map(metric_type, METRICS))
        kinds = [kind for kind in every if kind.read_label is not Metric.read_label]
    metrics = _detect(kinds, examples, asked=False) or _detect(kinds, examples, asked=True)
    if not metrics:
        outputs = examples[0].outputs.items()
        shapes = some(f"{key} {'×'.join(map(str, array.shape))}" for key, array in outputs)
        raise InputError(
            f"{f'--metric {name}' if name else '--labels'} fits none of the outputs ({shapes}). "
            "Give your own metric with --metric FILE.py:FUNCTION."
        )
    return metrics


def metric_for_labels(examples: list[Example], name: str | None, labels: str) -> Metric:
    """Find which model output the user's labels describe, and return the metric for that output.

    It is the output whose predictions agree best with the sample array named `labels`.
    """
    fits, refusals = {}, []
    for metric in requested_metrics(examples, name):
        try:
            usable = having(examples, metric.outputs)
            answers = [metric.read(example.outputs, example.sample) for example in usable]
            truths = [metric.read_label(example.sample[labels], example) for example in usable]
            matches = map(metric.match, answers, truths)
            fits[metric] = sum(score for score, weight in matches if weight)
        except InputError as error:
            refusals.append(error)
    if not fits:
        raise refusals[0]
    if not max(fits.values()) and len(examples) >= MIN_EXAMPLES:
        raise InputError(
            f"The original gets none of {len(examples)} labels right, so no change could lose "
            "anything. Save the labels in the form in which the model gives its answers."
        )
    return max(fits, key=fits.__getitem__)
