"""What a case's experiments show: which changes won, and words for what each measured."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

from onnxprof.bench.number_format import number
from onnxprof.bench.statistics import Estimate, median_interval
from onnxprof.passes.base import Safety
from onnxprof.passes.layer_rewrites import FORMS
from onnxprof.passes.registry import RULES
from onnxprof.profiler.diagnostics.old_findings import LEAST_EFFECT
from onnxprof.results.experiment import Experiment
from onnxprof.text import counted

# Two sessions of one model can differ by nearly this much, as their memory lies differently.
LEAST_GAIN = 1.1
# A change that is no exact fix explains a group's time only if it beats each by this factor.
OVER_EXACT = 1.25
# Threads that gain less than this are not being used.
IDLE_THREADS = 1.15
_TRIED = {
    "weight_values": "fresh weights",
    "input_values": "fresh inputs",
    "awkward_sizes": "rounder sizes",
}


def ratio_of(experiment: Experiment) -> Estimate:
    """After over before, from the rounds' own ratios."""
    pairs = zip(experiment.before_ms, experiment.after_ms, strict=True)
    return median_interval([max(after, 1e-4) / max(before, 1e-4) for before, after in pairs])


def has_won(experiment: Experiment) -> bool:
    ratio = ratio_of(experiment)
    return ratio.value * LEAST_GAIN < 1 and (ratio.high or 1) < 1


def is_promising(experiment: Experiment) -> bool:
    """A search asks less than a finding does, since its own trial follows."""
    return ratio_of(experiment).value < 1 - LEAST_EFFECT


def times_ms(experiment: Experiment) -> tuple[float, float]:
    """Before and after, for one call."""
    before, after = experiment.before_ms, experiment.after_ms
    return statistics.median(before) / experiment.calls, statistics.median(after) / experiment.calls


def winners(
    experiments: Iterable[Experiment], won: Callable[[Experiment], bool] = has_won
) -> list[Experiment]:
    """Every win on whole calls, and the best for each group of lifted layers."""

    def rank(experiment: Experiment) -> float:
        rule = RULES[experiment.key]
        exact = rule.fix and rule.safety is Safety.EXACT
        return ratio_of(experiment).value * (1 if exact else OVER_EXACT)

    groups = defaultdict(list)
    for each in (x for x in experiments if x.key in RULES and won(x)):
        groups[tuple(each.lifted) or each.key].append(each)
    return [min(group, key=rank) for group in groups.values()]


def measured_text(experiment: Experiment) -> str:
    (before, after), count = map(number, times_ms(experiment)), len(experiment.lifted)
    subject = "A call takes" if experiment.calls == 1 else "On average, a call takes"
    if count:
        subject = "Lifted out of the model, " + (
            f"{count} of them take"
            if count > 1
            else f"{experiment.lifted[0]} takes"
            if experiment.layers[1:]
            else "it takes"
        )
    words = RULES[experiment.key].experiment.format(detail=experiment.detail)
    return f"{subject} {after} ms {words}, not {before}."


def in_vain_text(experiments: Sequence[Experiment], layer: str) -> str:
    """A sentence on what was tried on the layer without a gain. It is empty if nothing was."""
    tried = {each.key: each for each in experiments if layer in each.lifted}
    # A change that was ahead without winning has not been shown to fail.
    if any(ratio_of(each).value * LEAST_GAIN < 1 for each in tried.values()):
        return ""
    forms = len(tried.keys() & FORMS.keys())
    changes = [words for key, words in _TRIED.items() if key in tried]
    changes += [counted(forms, "equal form")] if forms else []
    listed = " or ".join(filter(None, [", ".join(changes[:-1]), *changes[-1:]]))
    parts = [f"is no faster with {listed}"] if changes else []
    if "one_thread" in tried and (ratio_of(tried["one_thread"]).high or 9) < IDLE_THREADS:
        parts.append("gains nothing from more than one thread")
    return f" Lifted out of the model, it {', and '.join(parts)}." if parts else ""
