"""Puts a changed model's quality into sentences, and checks it against the user's limits."""

import math
from collections import Counter

from onnxprof.bench.metrics.selection import metric_type
from onnxprof.bench.number_format import drop_text, roughly, small
from onnxprof.graph.op_types import is_heavy
from onnxprof.profiler.kernel_text import shapes_of
from onnxprof.profiler.tables import Tables, total_macs
from onnxprof.results.measurement import Measurement
from onnxprof.results.recording import CompareRecording, Recording, TuneRecording, compared_pairs
from onnxprof.results.score import BROKEN_LOSS, Score
from onnxprof.results.tune import Outcome
from onnxprof.runtime.devices.providers import is_pytorch
from onnxprof.text import counted, rounded_down, some

# Without --max-drop, the number of samples is judged against this limit.
DEFAULT_LIMIT = 0.01
# If the quality is kept despite an output error above this, the metric may be the wrong one.
LARGE_ERROR = 0.5
# Two files hold one architecture if their multiply-adds or their layers' sizes agree this far.
SAME_MACS, SHARED_LAYERS = 0.01, 0.7


def score_text(value: float, score: Score) -> str:
    """Format a value of a score's metric: as a percentage, unless the metric is the user's own."""
    if score.against == "function":
        return f"{value:.4g}"
    return f"{rounded_down(100 * value, 2).rstrip('0').removesuffix('.')}%"


def _measured(score: Score) -> str:
    """Say what a score's metric measures, and its value with and without the change."""
    after, before = score_text(score.after, score), score_text(score.before, score)
    if score.against == "function":
        return f"Your metric {score.metric} is {after}, against the original's {before}"
    metric, outputs = metric_type(score.metric), some(f'"{name}"' for name in score.outputs)
    how = f", measured as {metric.description}," if metric else ""
    if not score.against:
        return f"The agreement of the output {outputs} with the original's{how} is {after}"
    if score.against == "another run":
        return (
            f"The model is random by design. The agreement of the output {outputs} with a run of "
            f"the original{how} is {after}, and two runs of the original reach {before}"
        )
    return f"The accuracy of the output {outputs}{how} is {after}, against the original's {before}"


def quality_sentences(
    measurement: Measurement, limit: float | None, validated: bool = False
) -> str:
    """Describe a case's quality and accuracy loss, and say if more samples are needed to judge it.

    `limit` is --max-drop. `validated` means that a separate validation set already showed the loss
    to be within that limit, so no more samples are asked for.
    """
    if not (score := measurement.score):
        return ""
    if measurement.error_samples == 0:
        own_metric = f"{_measured(score)}. " if score.against == "function" else ""
        return (
            f"{own_metric}The outputs were compared only on random inputs, so the accuracy on real "
            "data is unknown. To measure it, give samples with --inputs."
        )
    noun = "prompt" if measurement.case.generate else "sample"
    noun = f"held-out test {noun}" if validated else noun
    samples = counted(score.samples, noun)
    ends = " to ".join(drop_text(end, score) for end in score.interval())
    text = (
        f"{_measured(score)}{score.details and f' ({score.details})'}. That is an accuracy loss "
        f"of {drop_text(score.drop, score)} (95% interval {ends}) on {samples}."
    )
    metric = metric_type(score.metric)
    is_odd = (measurement.output_error or 0) > LARGE_ERROR and score.drop <= BROKEN_LOSS
    advice = metric.advice_on_large_error if metric and is_odd else ""
    too_few = "" if validated else _too_few(measurement, score, limit)
    return " ".join(filter(None, [text, advice, score.doubt, too_few]))


def validation_sentences(search: TuneRecording) -> list[str]:
    """Return a sentence on how the tuned model's accuracy loss was validated, if it was."""
    for trial in () if search.request.taken else reversed(search.trials):
        in_winner = trial.status is Outcome.KEPT and {*trial.candidate} <= {*search.result.winner}
        if in_winner and (score := trial.score) and trial.drop_bound is not None:
            basis = {"labels": "your labels", "function": "your metric"}.get(score.against)
            return [
                f"Validation on {score.samples:,} of your samples shows with 95% confidence that "
                f"the accuracy loss on such data is at most {drop_text(trial.drop_bound, score)}, "
                f"judged by {basis or 'agreement with the original'}."
            ]
    return []


def _too_few(measurement: Measurement, score: Score, limit: float | None) -> str:
    if limit is None and (score.against == "function" or not measurement.output_error):
        return ""
    limit = DEFAULT_LIMIT if limit is None else limit
    if (needed := score.samples_needed(limit)) == score.samples:
        return ""
    question = f"whether the loss is under {drop_text(limit, score)}"
    if not needed:
        return f"No practical number of samples would show {question}, as it is so close to that."
    text = f"It takes about {roughly(needed)} samples to show {question}."
    given = measurement.given_samples or 0
    if given > score.samples:
        text += f" The rest of your {given:,} were used for other steps, or had no result to score."
    return text


def changed_cases(tables: Tables) -> list[int]:
    """Return the indices of the cases that ran and had their outputs compared with another's."""
    recording = tables.recording
    if isinstance(recording, CompareRecording):
        ran = (b for a, b in recording.pairs if {a, b} <= tables.measured.keys())
        return [b for b in ran if recording.paired and _is_whole(tables.measurements[b])]
    return [i for i in tables.measured if tables.measurements[i].error_samples is not None]


def _is_whole(measurement: Measurement) -> bool:
    """Return False for a case that times only one phase of text generation, such as decode."""
    return not measurement.case.generate or measurement.case.phase == "generate"


def _limits(recording: Recording) -> tuple[float | None, float | None]:
    """Return --max-drop and --max-error."""
    max_error = recording.max_error if isinstance(recording, CompareRecording) else None
    return recording.settings.max_drop, max_error


def has_limits(recording: Recording) -> bool:
    return _limits(recording) != (None, None)


def broken_limits(tables: Tables) -> dict[int, str]:
    """Return {case index: why it fails} for the cases that fail --max-drop or --max-error."""
    max_drop, max_error = _limits(tables.recording)
    broken = {}
    for index in changed_cases(tables) if has_limits(tables.recording) else ():
        measurement, reasons = tables.measurements[index], []
        score, error = measurement.score, measurement.output_error
        if measurement.flattened:
            reasons.append(f"its outputs are unusable, as {measurement.flattened}")
        if max_drop is not None and not score:
            reasons.append("its accuracy could not be measured, so it does not pass --max-drop")
        elif max_drop is not None and score and score.drop > max_drop + 1e-12:
            drop, limit = drop_text(score.drop, score), drop_text(max_drop, score)
            reasons.append(
                f"its accuracy loss of {drop} (metric: {score.metric}) is over --max-drop {limit}"
            )
        if max_error is not None and error is None:
            reasons.append(
                "its output error could not be measured, so it does not pass --max-error"
            )
        elif max_error is not None and error is not None and error > max_error:
            reasons.append(f"its output error of {small(error)} is over --max-error {max_error:g}")
        if reasons:
            broken[index] = f"{_name(tables, index)} fails: {'; '.join(reasons)}."
    return broken


def _name(tables: Tables, index: int) -> str:
    return "B" if len(compared_pairs(tables.recording)) == 1 else tables.labels[index]


def quality_warnings(tables: Tables) -> list[str]:
    """Return a warning for each case that exceeds --max-drop or --max-error.

    If neither limit was given, warn of each case whose outputs are badly wrong.
    """
    if has_limits(tables.recording):
        return list(broken_limits(tables).values())
    return [
        f"WARNING: the outputs of {_name(tables, index)} are wrong, or come from a different "
        f"model: {why}. To make this an error, give --max-drop."
        for index in changed_cases(tables)
        if (why := _why_wrong(tables.measurements[index])) and not _is_another_model(tables, index)
    ]


def other_model_notes(tables: Tables) -> list[str]:
    """Return a remark on each B that differs from its A in both its layers and its outputs."""
    return [
        f"{_name(tables, index)} has different layers and outputs from A. That is to be expected "
        "of two different models, but not of a converted copy."
        for index in changed_cases(tables)
        if _why_wrong(tables.measurements[index]) and _is_another_model(tables, index)
    ]


def _why_wrong(measurement: Measurement) -> str:
    if (score := measurement.score) and not measurement.flattened:
        scale = abs(score.before) if score.against == "function" else 1
        if scale and score.drop > BROKEN_LOSS * scale:
            return f"its accuracy loss is {drop_text(score.drop, score)} (metric: {score.metric})"
    return measurement.flattened


def _is_another_model(tables: Tables, index: int) -> bool:
    """Return whether a comparison's B has another architecture than its A.

    A converted or rewritten copy keeps the multiply-adds, or the sizes of most layers' outputs.
    """
    pair = next((pair for pair in compared_pairs(tables.recording) if pair[1] == index), ())
    sides = [tables.measurements[side] for side in pair]
    sizes = list(map(_heavy_output_sizes, sides))
    if not sizes or not all(sizes) or sides[0].case.model == sides[1].case.model:
        return False
    a_macs, b_macs = map(total_macs, sides)
    if a_macs and b_macs and math.isclose(a_macs, b_macs, rel_tol=SAME_MACS):
        return False
    return (sizes[0] & sizes[1]).total() < SHARED_LAYERS * max(x.total() for x in sizes)


def _heavy_output_sizes(measurement: Measurement) -> Counter[int]:
    heavy = (kernel for kernel in measurement.kernels if is_heavy(kernel.op_type))
    return Counter(math.prod(shape) for kernel in heavy for shape in shapes_of(kernel)[1][:1])


def quality_lines(tables: Tables) -> list[str]:
    """Describe the quality of each changed case. Cases with the same figures share a line."""
    labels: dict[str, list[str]] = {}
    for index in changed_cases(tables):
        measurement = tables.measurements[index]
        score = measurement.score
        # PyTorch's outputs are the model's own, so their error tells all that is needed.
        sides = next((pair for pair in compared_pairs(tables.recording) if index in pair), [index])
        if any(is_pytorch(tables.measurements[i].case.provider) for i in sides):
            continue
        # Agreement with a different model is no measure of quality. Accuracy on labels is.
        if (
            score
            and not score.against
            and score.drop > BROKEN_LOSS
            and _is_another_model(tables, index)
        ):
            continue
        if score and (measurement.output_error != 0 or score.against):
            text = quality_sentences(measurement, tables.recording.settings.max_drop)
            labels.setdefault(text, []).append(_name(tables, index))
    return [f"{some(names, 2, '; ')}: {text}" for text, names in labels.items()]
