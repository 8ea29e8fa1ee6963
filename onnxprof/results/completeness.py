"""Finds a profile's unfinished cases, and replaces them with new measurements on a resume."""

from collections.abc import Iterable

from msgspec.structs import replace

from onnxprof.results.case import Case
from onnxprof.results.measurement import Measurement, Status
from onnxprof.results.recording import ProfileRecording


def is_complete(measurement: Measurement) -> bool:
    return (
        measurement.status is Status.OK
        and not measurement.cut_short
        and (measurement.has_kernel_times or bool(measurement.generation or measurement.overload))
    )


def mark_cut_short(recording: ProfileRecording, least_rounds: int) -> None:
    """Mark the cases that had too few rounds when a run stopped. A killed run cannot do that."""
    last = recording.next_group() - 1
    rounds = min(recording.settings.runs or least_rounds, least_rounds)
    for index, measured in enumerate(recording.measurements):
        if recording.interrupted and measured.group == last and 0 < len(measured.turns) < rounds:
            recording.measurements[index] = replace(measured, cut_short=True)


def cases_of(recording: ProfileRecording, model: str, host: str | None) -> list[Measurement]:
    """Return one model's measurements, only those from `host` if `recording.each_host` is set."""
    return [
        measurement
        for measurement in recording.measurements
        if measurement.case.model == model
        and (not recording.each_host or measurement.case.host in (host, ""))
    ]


def complete_cases(recording: ProfileRecording, model: str, host: str | None) -> list[Measurement]:
    return list(filter(is_complete, cases_of(recording, model, host)))


def is_missing(recording: ProfileRecording, model: str, host: str | None = None) -> bool:
    cases = cases_of(recording, model, host)
    return not cases or not all(map(is_complete, cases))


def put_cases(
    recording: ProfileRecording, model: str, host: str, new: Iterable[Measurement]
) -> None:
    """Replace a model's incomplete measurements with `new` ones, and keep the models in order."""
    stale = {id(m) for m in cases_of(recording, model, host) if not is_complete(m)}
    order = {source.name: position for position, source in enumerate(recording.sources)}
    kept = [m for m in recording.measurements if id(m) not in stale]
    recording.measurements = sorted([*kept, *new], key=lambda m: order[m.case.model])


def add_placeholders(recording: ProfileRecording) -> None:
    """Add a placeholder measurement for each model without one, so a crashed run can be resumed."""
    for source in recording.sources:
        if not any(m.case.model == source.name for m in recording.measurements):
            recording.measurements.append(Measurement(Case(source.name)))


def fail_model(recording: ProfileRecording, model: str, host: str, reason: str) -> None:
    put_cases(recording, model, host, [Measurement(Case(model, host=host)).failed(reason)])
