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
from onnxprof.results.score import RUINED, Score
from onnxprof.results.tune import Outcome
from onnxprof.runtime.devices.providers import is_pytorch
from onnxprof.text import counted, rounded_down, some

# Without a limit, the samples are held against this one.
USUAL_LIMIT = 0.01
# If the quality is kept despite an output error above this, the metric may be the wrong one.
LARGE_ERROR = 0.5
# Two files hold one architecture if their multiply-adds or their layers' sizes agree this far.
SAME_MACS, SHARED_LAYERS = 0.01, 0.7


def _figure(value: float, score: Score) -> str:
    return f"{value:.4g}" if score.against == "function" else f"{rounded_down(100 * value, 2)}%"


def quality_sentences(
    measurement: Measurement, limit: float | None, validated: bool = False
) -> str:
    """Describe a case's quality and accuracy loss, and say if more samples are needed to judge it.

    `limit` is --max-drop. `validated` means that a separate validation set already showed the loss
    to be within that limit, so no more samples are asked for.
    """
    if not (score := measurement.score):
        return ""
    metric = metric_type(score.metric)
    measure = f"{metric.name} ({metric.description})" if metric else score.metric
    measure += f" of {some(score.outputs)}" if score.against != "function" else ""
    after, before = _figure(score.after, score), _figure(score.before, score)
    against = {
        "": "agreement with the original",
        "another run": f"against another run of the original, which itself gets {before}",
    }.get(score.against, f"against the original's {before}")
    noun = "prompt" if measurement.case.generate else "sample"
    noun = f"separate test {noun}" if validated else noun
    samples = counted(score.samples, noun if measurement.error_samples else f"made-up {noun}")
    ends = " to ".join(drop_text(end, score) for end in score.interval())
    text = (
        f"Quality by {measure}: {after} {against}{score.details and f' ({score.details})'}. "
        f"The drop is {drop_text(score.drop, score)} ({ends}) on {samples}."
    )
    is_odd = (measurement.output_error or 0) > LARGE_ERROR and score.drop <= RUINED
    advice = metric.advice_on_large_error if metric and is_odd else ""
    too_few = "" if validated else _too_few(measurement, score, limit)
    return " ".join(filter(None, [text, advice, score.doubt, too_few]))


def validation_sentences(search: TuneRecording) -> list[str]:
    """Return a sentence on how the tuned model's accuracy loss was validated, if it was."""
    for trial in () if search.request.taken else reversed(search.trials):
        in_winner = trial.status is Outcome.KEPT and {*trial.candidate} <= {*search.result.winner}
        if in_winner and (score := trial.score) and trial.drop_bound is not None:
            return [
                f"The limit was proven on {counted(score.samples, 'validation sample')}: with 95% "
                f"confidence, the drop is at most {drop_text(trial.drop_bound, score)} on data "
                "like yours."
            ]
    return []


def _too_few(measurement: Measurement, score: Score, limit: float | None) -> str:
    if not measurement.error_samples:
        return "Only real samples can tell the quality: give --inputs."
    if limit is None and (score.against == "function" or not measurement.output_error):
        return ""
    limit = USUAL_LIMIT if limit is None else limit
    if (needed := score.samples_to_tell(limit)) == score.samples:
        return ""
    text = f"Those are too few to tell {drop_text(limit, score)}"
    if not needed:
        return f"{text}, as the drop is so near to it."
    text += f"; about {roughly(needed)} would."
    given = measurement.given_samples or 0
    if given > score.samples:
        text += f" The rest of your {given:,} were used for other steps, or had no answer."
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


def broken_limits(tables: Tables) -> dict[int, str]:
    """Return {case index: why it fails} for the cases that fail --max-drop or --max-error."""
    max_drop, max_error = _limits(tables.recording)
    broken = {}
    for index in changed_cases(tables) if (max_drop, max_error) != (None, None) else ():
        measurement, reasons = tables.measurements[index], []
        score, error = measurement.score, measurement.output_error
        if measurement.flattened:
            reasons.append(f"its outputs are ruined, as {measurement.flattened}")
        if max_drop is not None and not score:
            reasons.append("its quality could not be measured, so it does not pass --max-drop")
        elif max_drop is not None and score and score.drop > max_drop + 1e-12:
            drop, limit = drop_text(score.drop, score), drop_text(max_drop, score)
            reasons.append(f"it loses {drop} by {score.metric}, which is over --max-drop {limit}")
        if max_error is not None and error is None:
            reasons.append("its error could not be measured, so it does not pass --max-error")
        elif max_error is not None and error is not None and error > max_error:
            reasons.append(f"its error of {small(error)} is over --max-error {max_error:g}")
        if reasons:
            broken[index] = f"{_name(tables, index)} fails: {'; '.join(reasons)}."
    return broken


def _name(tables: Tables, index: int) -> str:
    return "B" if len(compared_pairs(tables.recording)) == 1 else tables.labels[index]


def quality_warnings(tables: Tables) -> list[str]:
    """Return a warning for each case that exceeds --max-drop or --max-error.

    If neither limit was given, warn of each case whose outputs are badly wrong.
    """
    if _limits(tables.recording) != (None, None):
        return list(broken_limits(tables).values())
    warnings = []
    for index in changed_cases(tables):
        measurement = tables.measurements[index]
        why = measurement.flattened
        if score := measurement.score:
            scale = abs(score.before) if score.against == "function" else 1
            if scale and score.drop > RUINED * scale:
                why = why or f"it loses {drop_text(score.drop, score)} by {score.metric}"
        if why and _is_another_model(tables, index):
            warnings.append(
                f"{_name(tables, index)} has other layers than A, and gives other answers. That is "
                "to be expected of two different models, but not of a converted copy."
            )
        elif why:
            warnings.append(
                f"WARNING: the outputs of {_name(tables, index)} are ruined, or are another "
                f"model's: {why}. Give --max-drop to fail on that."
            )
    return warnings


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
        if score and not score.against and score.drop > RUINED and _is_another_model(tables, index):
            continue
        if score and (measurement.output_error != 0 or score.against):
            text = quality_sentences(measurement, tables.recording.settings.max_drop)
            labels.setdefault(text, []).append(_name(tables, index))
    return [f"{some(names, 2, '; ')}: {text}" for text, names in labels.items()]
