"""Profiles models on this machine: all of one model's cases take turns."""

from collections.abc import Iterable

from msgspec.structs import replace

from onnxprof.analysis.statistics import settled
from onnxprof.commands.steps.cases import run_jobs
from onnxprof.commands.steps.ceilings import add_ceilings
from onnxprof.errors import InputError
from onnxprof.measure.host import Host
from onnxprof.measure.turns import Schedule
from onnxprof.prepare.planning import Subject
from onnxprof.results.case import Case
from onnxprof.results.recording import NOT_MEASURED, Measurement, Recording, Source

DEFAULT_BUDGET_S = 30.0


def is_complete(measurement: Measurement) -> bool:
    return measurement.status == "ok" and bool(measurement.kernels)


def cases_of(recording: Recording, model: str, host: str | None) -> list[Measurement]:
    """One model's cases. The host matters only where each host runs every model."""
    return [
        m
        for m in recording.measurements
        if m.case.model == model and (not recording.each_host or m.case.host in (host, ""))
    ]


def is_missing(recording: Recording, model: str, host: str | None = None) -> bool:
    cases = cases_of(recording, model, host)
    return not cases or not all(map(is_complete, cases))


def put_cases(recording: Recording, model: str, host: str, new: Iterable[Measurement]) -> None:
    """Replace what is incomplete of a model's cases, and keep the models in their given order."""
    stale = {id(m) for m in cases_of(recording, model, host) if not is_complete(m)}
    order = {source.name: position for position, source in enumerate(recording.sources)}
    kept = [m for m in recording.measurements if id(m) not in stale]
    recording.measurements = sorted([*kept, *new], key=lambda m: order[m.case.model])


def hold_places(recording: Recording) -> None:
    """Give each model a case from the start, so that a run that dies can still be resumed."""
    for source in recording.sources:
        if not any(m.case.model == source.name for m in recording.measurements):
            recording.measurements.append(Measurement(Case(source.name), reason=NOT_MEASURED))


def fail_model(recording: Recording, model: str, host: str, reason: str) -> None:
    put_cases(recording, model, host, [Measurement(Case(model, host=host), "failed", reason)])


def sweep_here(recording: Recording, host: Host) -> None:
    """Measure whatever the recording lacks. Of several models, an unusable one fails alone."""
    refusals = []
    for source in recording.sources:
        if is_missing(recording, source.name, host.name):
            try:
                sweep_model(recording, source, host)
            except InputError as error:
                refusals.append(error)
                fail_model(recording, source.name, host.name, str(error))
    if len(refusals) == len(recording.sources) and not any(m.turns for m in recording.measurements):
        raise refusals[0]
    add_ceilings(recording, host)


def sweep_model(recording: Recording, source: Source, host: Host) -> None:
    settings = recording.settings
    host.enter(recording)
    own = cases_of(recording, source.name, host.name)
    done = {replace(m.case, host="") for m in own if is_complete(m)}
    with Subject(source, host) as subject:
        jobs = [j for j in subject.jobs() if replace(j.measurement.case, host="") not in done]
    put_cases(recording, source.name, host.name, [job.measurement for job in jobs])
    schedule = Schedule(
        budget_s=settings.budget or DEFAULT_BUDGET_S,
        runs=settings.runs,
        warmup=settings.warmup,
        settled=settled,
        first_group=recording.next_group(),
    )
    run_jobs(jobs, schedule, host.bench)
