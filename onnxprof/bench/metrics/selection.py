"""Chooses a metric for each of a model's outputs, from their names, shapes and values."""

import re
from collections.abc import Sequence

from onnxprof.bench.metrics.audio import Audio
from onnxprof.bench.metrics.boxes import Boxes
from onnxprof.bench.metrics.classes import DecodedSequence, Top1
from onnxprof.bench.metrics.embeddings import Embedding
from onnxprof.bench.metrics.masks import Masks
from onnxprof.bench.metrics.metric import Example, Metric
from onnxprof.bench.metrics.values import Values
from onnxprof.errors import InputError
from onnxprof.text import some

# An output gets the first of these that it looks like.
KINDS: tuple[type[Metric], ...] = (Boxes, Audio, Masks, Top1, DecodedSequence, Embedding, Values)
WITH_LABELS = (Top1, DecodedSequence, Masks)
# With fewer, a model can get all of them wrong by chance.
LEAST_EXAMPLES = 20
_CACHE = re.compile(r"^present(_key_values)?[._]\d", re.IGNORECASE)


def having(examples: Sequence[Example], outputs: Sequence[str]) -> list[Example]:
    return [each for each in examples if each.outputs.keys() >= set(outputs)]


def _of_kinds(
    kinds: Sequence[type[Metric]], examples: Sequence[Example], asked: bool
) -> list[Metric]:
    # A sequence can have another number of items for each sample.
    free = list(dict.fromkeys(name for each in examples for name in each.outputs))
    # A decoder's cache is no answer. Any harm to it shows in the next step's scores.
    free = [name for name in free if not _CACHE.search(name)] or free
    metrics = []
    for kind in kinds:
        for name in tuple(free):
            if name in free and (metric := kind.of(name, having(examples, (name,)), asked)):
                metrics.append(metric)
                free = [each for each in free if each not in metric.outputs]
    return metrics


def metrics_for(examples: Sequence[Example], name: str | None, labelled: bool) -> list[Metric]:
    """With a `name` or with labels, only the outputs that those fit are judged."""
    if not name and not labelled:
        return [
            each
            for metric in _of_kinds(KINDS, examples, False)
            for each in (
                [metric]
                if metric.could_fail(having(examples, metric.outputs))
                else [Values((x,)) for x in metric.outputs]
            )
        ]
    kinds = WITH_LABELS if name in (None, "accuracy") else [k for k in KINDS if k.name == name]
    metrics = _of_kinds(kinds, examples, False) or _of_kinds(kinds, examples, True)
    if not metrics:
        outputs = examples[0].outputs.items()
        shapes = some(f"{key} {'×'.join(map(str, array.shape))}" for key, array in outputs)
        raise InputError(
            f"{f'--metric {name}' if name else '--labels'} fits none of the outputs ({shapes}). "
            "Give your own measure with --metric FILE.py:FUNCTION."
        )
    return metrics


def for_labels(examples: Sequence[Example], name: str | None, labels: str) -> Metric:
    """That of the output which the labels fit best."""
    fits, refusals = {}, []
    for metric in metrics_for(examples, name, labelled=True):
        try:
            matches = [
                metric.match(
                    metric.read(x.outputs, x.sample), metric.read_label(x.sample[labels], x)
                )
                for x in having(examples, metric.outputs)
            ]
            fits[metric] = sum(score for score, weight in matches if weight)
        except InputError as error:
            refusals.append(error)
    if not fits:
        raise refusals[0]
    if not max(fits.values()) and len(examples) >= LEAST_EXAMPLES:
        raise InputError(
            f"The original gets none of {len(examples)} labels right, so no change could lose "
            "anything. Save the labels in the form in which the model gives its answers."
        )
    return max(fits, key=fits.__getitem__)
