"""Summarizes experiments: timed trials of a change to a model or to its session options."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING

from onnxprof.bench.number_format import number
from onnxprof.bench.statistics import SESSION_NOISE, Estimate, one_process_ratio, verdict
from onnxprof.results.measurement import Experiment
from onnxprof.text import counted

if TYPE_CHECKING:
    from onnxprof.profiler.tables import Tables

# A change whose measured effect is under this share of a call is not worth acting on.
MIN_EFFECT = 0.03
# Another change is preferred to an exact rewrite only if it is faster by this factor.
OVER_EXACT = 1.25
# Threads that gain less than this are not being used.
IDLE_THREADS = 1.15
_TRIED = {
    "weight_values": "other weight values",
    "input_values": "other input values",
    "awkward_sizes": "larger sizes",
}


def ratio_of(experiment: Experiment) -> Estimate:
    return one_process_ratio(experiment.before_ms, experiment.after_ms)


def has_won(experiment: Experiment) -> bool:
    return verdict(ratio_of(experiment)) == "faster"


def is_promising(experiment: Experiment) -> bool:
    """Return whether an experiment's speedup, even if uncertain, is worth trying in `tune`."""
    return ratio_of(experiment).value < 1 - MIN_EFFECT


def times_ms(experiment: Experiment) -> tuple[float, float]:
    """Return the median time of one call before an experiment's change, and after it."""
    before, after = experiment.before_ms, experiment.after_ms
    return statistics.median(before) / experiment.calls, statistics.median(after) / experiment.calls


def winners(
    experiments: Iterable[Experiment], won: Callable[[Experiment], bool] = has_won
) -> list[Experiment]:
    """Keep the experiments that gave a speedup, and only the best of those that compete.

    Experiments compete if they timed the same extracted layers, or the same change to the whole
    model.
    """

    def rank(experiment: Experiment) -> float:
        return ratio_of(experiment).value * (1 if experiment.effect == "exact" else OVER_EXACT)

    groups = defaultdict(list)
    for experiment in filter(won, experiments):
        groups[tuple(experiment.extracted) or experiment.key].append(experiment)
    return [min(group, key=rank) for group in groups.values()]


def saved_ms(tables: "Tables", index: int, experiment: Experiment, latency_ms: float) -> float:
    """Estimate the time that an experiment's change would save in one call of the whole model.

    A gain that was measured on a few extracted layers is scaled up to all the similar layers.
    """
    gain = 1 - ratio_of(experiment).value
    if not experiment.extracted:
        return latency_ms * gain
    before_ms, after_ms = times_ms(experiment)
    group_ms, own_ms = (
        tables.layers_ms(index, layers) for layers in (experiment.layers, experiment.extracted)
    )
    return min(min(before_ms - after_ms, own_ms * gain) * group_ms / (own_ms or 1), latency_ms)


def measured_text(experiment: Experiment) -> str:
    """Return a sentence that gives the time with an experiment's change and without it."""
    (before, after), extracted = map(number, times_ms(experiment)), experiment.extracted
    subject = "A call takes" if experiment.calls == 1 else "On average, a call takes"
    if len(extracted) > 1:
        subject = f"Extracted from the model, {len(extracted)} of them take"
    elif extracted:
        name = extracted[0] if experiment.layers[1:] else "it"
        subject = f"Extracted from the model, {name} takes"
    return f"{subject} {before} ms unchanged, and {after} ms {experiment.change}."


def no_gain_text(experiments: Sequence[Experiment], layer: str) -> str:
    """Return a sentence on the changes that did not speed up a layer, or "" if none was tried."""
    tried = {e.key: e for e in experiments if layer in e.extracted}
    # A change that looked faster, though not significantly, has not been shown to fail.
    if any(ratio_of(e).value * (1 + SESSION_NOISE) < 1 for e in tried.values()):
        return ""
    rewrites = sum(bool(experiment.effect) for experiment in tried.values())
    changes = [words for key, words in _TRIED.items() if key in tried]
    changes += [counted(rewrites, "rewrite")] if rewrites else []
    listed = " or ".join(filter(None, [", ".join(changes[:-1]), *changes[-1:]]))
    parts = [f"is no faster with {listed}"] if changes else []
    if "one_thread" in tried and (ratio_of(tried["one_thread"]).high or 9) < IDLE_THREADS:
        parts.append("gains nothing from more than one thread")
    return f" Extracted from the model, it {', and '.join(parts)}." if parts else ""
