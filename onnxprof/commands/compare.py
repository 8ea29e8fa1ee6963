"""Compares two models, one model under two settings, or two saved results."""

from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace

from onnxprof.commands.steps.cases import Job
from onnxprof.commands.steps.pairs import measure_pairs
from onnxprof.errors import InputError
from onnxprof.measure.host import SIDES, Host, working_host
from onnxprof.measure.process import WorkerError
from onnxprof.measure.providers import short_name
from onnxprof.measure.turns import Bench, Schedule
from onnxprof.prepare.conversion import output_error
from onnxprof.prepare.planning import Subject
from onnxprof.results.case import Case, varying
from onnxprof.results.recording import Measurement, Recording
from onnxprof.results.settings import Settings
from onnxprof.text import some

DEFAULT_BUDGET_S = 20.0
# For one model, the first of these that has two values sets A against B.
SIDE_OPTIONS = ("python", "provider", "precision", "opt", "threads")
_KEYED = ("provider_option", "session_option", "env")


def _split_settings(settings: Settings, one_model: bool) -> tuple[Settings, Settings]:
    keyed = any(k.lower().startswith(SIDES) for name in _KEYED for k in getattr(settings, name))
    options = SIDE_OPTIONS if one_model and not keyed else ("python",)
    differing = next((name for name in options if len(getattr(settings, name)) == 2), None)
    sides = []
    for position, prefix in enumerate(SIDES):
        changes: dict[str, Any] = {
            name: _own_keys(getattr(settings, name), prefix) for name in _KEYED
        }
        if differing:
            changes[differing] = getattr(settings, differing)[position : position + 1]
        sides.append(replace(settings, **changes))
    return sides[0], sides[1]


def _own_keys(options: dict[str, str], prefix: str) -> dict[str, str]:
    shared = {key: text for key, text in options.items() if not key.lower().startswith(SIDES)}
    return shared | {
        key[2:]: text for key, text in options.items() if key.lower().startswith(prefix)
    }


def side_hosts(settings: Settings, one_model: bool, bench: Bench) -> tuple[Host, Host]:
    """One host twice, if the sides' settings are the same."""
    a, b = _split_settings(settings, one_model)
    if a.provider != b.provider:
        # Options are for the side that can take them.
        a, b = (
            replace(side, provider_option={}) if short_name(side.provider[0]) == "cpu" else side
            for side in (a, b)
        )
    first = working_host(a, bench)
    return first, first if a == b else working_host(b, bench)


def compare_live(recording: Recording, hosts: tuple[Host, Host]) -> None:
    sources, settings = recording.sources, recording.settings
    hosts[0].enter(recording)
    sides = []
    for name, source, host in zip("AB", (sources[0], sources[-1]), hosts, strict=True):
        with Subject(source, host) as subject:
            sides.append(subject.jobs())
        for job in sides[-1]:
            _mark(job.measurement, name)
    first, second = ([job.measurement for job in side] for side in sides)
    matches = _match(first, second)
    pairs = [(sides[0][a], sides[1][b]) for a, b in matches]
    _store(recording, [(a.measurement, b.measurement) for a, b in pairs])
    _compare_outputs(pairs)
    schedule = Schedule(settings.budget or DEFAULT_BUDGET_S, settings.runs, settings.warmup)
    measure_pairs(pairs, schedule, hosts[0].bench)
    for pair in pairs:
        for job in pair:
            if job.task and not job.measurement.turns and job.measurement.status == "skipped":
                job.measurement.skip("the other side could not run")
    versions = [host.runtime.version for host in hosts]
    if versions[0] != versions[1]:
        recording.note(f"A ran on onnxruntime {versions[0]} and B on {versions[1]}.")


def _mark(measurement: Measurement, side: str) -> None:
    measurement.case = replace(
        measurement.case, variant=f"{side} {measurement.case.variant}".strip()
    )


def _store(recording: Recording, pairs: list[tuple[Measurement, Measurement]]) -> None:
    for a, b in pairs:
        recording.pairs.append((len(recording.measurements), len(recording.measurements) + 1))
        recording.measurements += [a, b]
        by_name = [sorted(m.inputs, key=lambda each: each.name) for m in (a, b)]
        fed = [[(each.dtype, each.shape, each.values) for each in side] for side in by_name]
        if fed[0] and fed[1] and fed[0] != fed[1]:
            recording.note("A and B were given different inputs, so they did different work.")


def _match(first: list[Measurement], second: list[Measurement]) -> list[tuple[int, int]]:
    """Cases pair up if they agree on the workload, and on whatever either side sweeps."""
    swept = varying(m.case for m in first) | varying(m.case for m in second)

    def key(case: Case) -> object:
        words = {
            field: word for field, word in case.words().items() if field in swept - {"variant"}
        }
        return case.batch, case.dims, case.variant[1:], frozenset(words.items())

    others = {key(m.case): index for index, m in enumerate(second)}
    matches = [(i, others.pop(key(m.case))) for i, m in enumerate(first) if key(m.case) in others]
    if not matches:
        a, b = (
            some((" ".join(m.case.words().values()) for m in side), 2) for side in (first, second)
        )
        raise InputError(
            f"The two have no case in common: {a}; {b}. Give both the same batch sizes and sweeps."
        )
    return matches


def _compare_outputs(pairs: list[tuple[Job, Job]]) -> None:
    """B's `output_error` is its distance from A."""
    with pairs[0][0].host.trial() as first, pairs[0][1].host.trial() as second:
        for a, b in pairs:
            if not a.task or not b.task:
                continue
            outputs = []
            for trial, task in ((first, a.task), (second, b.task)):
                try:
                    outputs.append(trial.outputs(task.spec, task.inputs))
                except WorkerError as error:
                    task.measurement.fail(str(error))
            if len(outputs) == 2:
                b.measurement.output_error = output_error(outputs[1], outputs[0])
                if b.measurement.output_error is None:
                    b.measurement.notes.append("Its outputs have other shapes than A's.")


def compare_saved(recording: Recording, a: Recording, b: Recording) -> None:
    """The two never took turns, so they are put in different groups."""
    for each in (a, b):
        if each.kind != "profile":
            raise InputError(f"A saved {each.kind} result cannot be compared. Give two profiles.")
        if each.measured_by == "trace":
            raise InputError("A trace holds no true latency. Compare the models themselves.")
    recording.paired = False
    recording.sources = a.sources + b.sources
    recording.machines = a.machines | b.machines
    sides = []
    for group, (name, each) in enumerate((("A", a), ("B", b))):
        sides.append([replace(m, group=group) for m in each.measurements])
        for measurement in sides[-1]:
            _mark(measurement, name)
    matches = _match(*sides)
    _store(recording, [(sides[0][i], sides[1][j]) for i, j in matches])
    recording.note(
        "A and B were measured at different times, so the intervals allow for drift. For a sharper "
        "answer, compare the models themselves."
    )
    if left := len(sides[0]) + len(sides[1]) - 2 * len(matches):
        recording.note(f"Cases that have no match on the other side, and are left out: {left}.")
    for what, one, other in _conditions(a, b, recording):
        if one != other:
            recording.note(
                f"They differ in {what}: {one or 'none'} for A, {other or 'none'} for B."
            )


def _conditions(a: Recording, b: Recording, both: Recording) -> Iterator[tuple[str, str, str]]:
    for field, what in (("cpu", "processor"), ("cores", "cores"), ("gpus", "GPUs")):
        one, other = (some(str(getattr(m, field)) for m in r.machines.values()) for r in (a, b))
        yield what, one, other
    sides = [[both.measurements[pair[side]] for pair in both.pairs] for side in (0, 1)]
    for field in ("host", "provider", "threads", "precision", "opt"):
        one, other = (some(str(getattr(m.case, field)) for m in side) for side in sides)
        yield field, one, other
    yield "onnxruntime", some(m.runtime for m in sides[0]), some(m.runtime for m in sides[1])
    for name in _KEYED:
        one, other = (
            some(f"{k}={v}" for k, v in getattr(r.settings, name).items()) for r in (a, b)
        )
        yield f"--{name.replace('_', '-')}", one, other
