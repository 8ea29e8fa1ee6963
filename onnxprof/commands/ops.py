"""Benchmarks single operators: each is checked, then timed by the one engine."""

import fnmatch
import itertools
import os
import re
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from onnxprof.analysis.statistics import settled
from onnxprof.commands.steps.cases import Job, run_jobs, tensor_shapes
from onnxprof.commands.steps.ceilings import add_ceilings
from onnxprof.errors import InputError, choices
from onnxprof.measure.case_workers import Task
from onnxprof.measure.host import Host, working_host
from onnxprof.measure.machine import available_bytes
from onnxprof.measure.process import WorkerError
from onnxprof.measure.turns import MIN_ROUNDS, Bench, Schedule
from onnxprof.measure.untimed import Trial
from onnxprof.measure.worker.arrays import save_arrays
from onnxprof.model.model import open_model
from onnxprof.model.op_types import is_heavy
from onnxprof.opbench import graphs, suites
from onnxprof.opbench.lifting import lift, suite_name
from onnxprof.opbench.shapes import ADD_DTYPES, Addition, Entry
from onnxprof.prepare.planning import Subject
from onnxprof.results.case import Case
from onnxprof.results.recording import NOT_MEASURED, Measurement, Operator, Recording, Source
from onnxprof.sources.resolving import resolve
from onnxprof.text import counted

CASE_BUDGET_S = 1.5
# For the estimate only: starting and checking a case, and one core's usual rate.
START_S, FLOPS_PER_S = 2.0, 40e9
LONG_RUN_S = 30
# Each element is held as float32 by this process, the check and both workers.
BYTES_PER_ELEMENT = 16
_LACKING = re.compile(
    r"Could not find an implementation|(took|ran) none of|not supported", re.IGNORECASE
)


@dataclass(frozen=True)
class Selection:
    passes: Sequence[str]
    dtypes: Sequence[str]
    match: str | None
    # What to export a torch module with.
    examples: Any = None


def benchmark(recording: Recording, target: Any, selection: Selection, bench: Bench) -> None:
    settings = recording.settings
    if settings.precision:
        raise InputError("For single operators, choose the type with --dtype, not --precision.")
    listed = suites.find(str(target)) if isinstance(target, str | os.PathLike) else []
    if len(settings.opt) > 1:
        raise InputError("onnxprof ops takes one --opt level at a time.")
    host = working_host(settings, bench)
    recording.sources = (
        [Source(listed[0].suite, str(target))]
        if listed
        else resolve([target], settings, bench, selection.examples)
    )
    if listed:
        sizes = settings.batch or [0]
        listed = [_at_batch(e, size) for e in _matching(listed, selection.match) for size in sizes]
    host.enter(recording)
    wholes = [] if listed else _whole_model(recording, host)
    entries = listed or _matching(_lifted(wholes), selection.match)
    plans = [(entry, _measurements(entry, selection, host)) for entry in entries]
    recording.measurements += [m for _, measurements in plans for m in measurements]
    _explain(recording, plans, bench)
    # A model's layers take turns with the model. A suite's are too large to be held together.
    for together in [plans] if wholes else [[plan] for plan in plans]:
        with tempfile.TemporaryDirectory(dir=bench.scratch) as folder, host.trial() as trial:
            jobs = [job for plan in together for job in _checked(*plan, host, trial, Path(folder))]
            trial.close()
            share = len(jobs) / len(recording.measurements)
            budget_s = settings.budget * share if settings.budget else CASE_BUDGET_S * len(jobs)
            schedule = Schedule(
                budget_s or CASE_BUDGET_S, settings.runs, settings.warmup, settled=settled
            )
            done = sum(m.reason != NOT_MEASURED for m in recording.measurements) / len(
                recording.measurements
            )
            name = together[0][0].name

            def progress(
                text: str, part: float | None, done: float = done, name: str = name
            ) -> None:
                bench.progress(*((text, part) if wholes else (f"Measuring {name}", done)))

            own = replace(schedule, first_group=recording.next_group())
            run_jobs([*wholes, *jobs], own, replace(bench, progress=progress))
        for job in jobs:
            _skip_if_lacking(job.measurement)
    add_ceilings(recording, host)


def _at_batch(entry: Entry, batch: int) -> Entry:
    return (
        replace(entry, shape=replace(entry.shape, batch=batch)) if batch and entry.shape else entry
    )


def _matching(entries: list[Entry], pattern: str | None) -> list[Entry]:
    glob = f"*{pattern or ''}*".lower()
    chosen = [
        e for e in entries if any(fnmatch.fnmatchcase(n.lower(), glob) for n in (e.name, *e.layers))
    ]
    if not chosen:
        raise InputError(
            f"--match {pattern} fits no shape. {choices(pattern or '', [e.name for e in entries])}"
        )
    return chosen


def _whole_model(recording: Recording, host: Host) -> list[Job]:
    with Subject(recording.sources[0], host) as subject:
        jobs = subject.jobs()
    recording.measurements += [job.measurement for job in jobs]
    return jobs


def _lifted(wholes: list[Job]) -> list[Entry]:
    entries: list[Entry] = []
    for job in {job.task.inputs: job for job in wholes if job.task}.values():
        graph, case = job.source.graph, job.measurement.case
        layers = [node for node in graph.nodes if is_heavy(node.op) and not graph.is_static(node)]
        shapes = tensor_shapes(job, layers)
        # A layer of a branch that is not taken has no shapes.
        ran = [layer for layer in layers if not layer.owner or layer.outputs[0] in shapes]
        entries += lift(suite_name(case), graph, ran, shapes, case.batch or 1)
    if not entries:
        reason = next((job.measurement.reason for job in wholes if not job.task), None)
        raise InputError(reason or "The model has no convolution or matrix product to time alone.")
    return entries


def _measurements(entry: Entry, selection: Selection, host: Host) -> list[Measurement]:
    shape = entry.shape
    dtypes = selection.dtypes or (ADD_DTYPES if isinstance(shape, Addition) else [entry.dtype])
    grid = itertools.product(selection.passes or ["forward"], dtypes, host.providers, host.threads)
    measurements = []
    for pass_, dtype, provider, threads in grid:
        batch = entry.batch or (shape.batch if shape else None)
        case = Case(entry.name, provider, batch, threads, dtype, host.opts[0], (), pass_, host.name)
        operator = Operator(
            entry.suite,
            entry.name,
            pass_,
            dtype,
            shape.flops if shape else None,
            layers=entry.layers,
        )
        measurements.append(
            measurement := Measurement(case, reason=NOT_MEASURED, operator=operator)
        )
        if reason := host.providers[provider]:
            measurement.fail(reason)
        elif shape is None:
            measurement.skip(
                "only convolutions and matrix products of known shape can be lifted out"
            )
        elif reason := graphs.why_unavailable(shape, pass_, dtype):
            measurement.skip(reason)
        elif shape.elements * BYTES_PER_ELEMENT > available_bytes():
            measurement.skip("its tensors do not fit in memory; use a smaller --batch")
    return measurements


def _explain(
    recording: Recording, plans: list[tuple[Entry, list[Measurement]]], bench: Bench
) -> None:
    settings = recording.settings
    operators = [
        (m, m.operator) for _, own in plans for m in own if m.operator and m.reason == NOT_MEASURED
    ]
    if any(operator.pass_ != "forward" for _, operator in operators):
        recording.note(
            "The backward passes are compositions of inference operators, not training kernels: "
            "ConvTranspose for the data, and a Conv with swapped axes for the filter."
        )
    if any(operator.dtype == "int32" for _, operator in operators):
        recording.note(
            "The runtime has no int32 quantised add, so it is composed of float operators."
        )
    seconds = 0.0
    for measurement, operator in operators:
        call_s = (operator.flops or 0) / FLOPS_PER_S / (measurement.case.threads or 1)
        least_s = 2 * call_s * ((settings.runs or MIN_ROUNDS) + 3)
        budget_s = settings.budget / len(operators) if settings.budget else CASE_BUDGET_S
        seconds += START_S + max(least_s, 0 if settings.runs else budget_s)
    if seconds > LONG_RUN_S:
        bench.notice(
            f"{counted(len(operators), 'case')} will take about {seconds / 60:.1f} minutes."
        )


def _checked(
    entry: Entry, measurements: list[Measurement], host: Host, trial: Trial, scratch: Path
) -> list[Job]:
    """The jobs whose result is right. The others get no time."""
    jobs = []
    waiting = [m for m in measurements if m.reason == NOT_MEASURED]
    for (pass_, dtype), same in itertools.groupby(
        waiting, lambda m: (m.case.variant, m.case.precision)
    ):
        assert entry.shape and dtype
        built = graphs.build(entry.shape, pass_, dtype)
        folder = Path(tempfile.mkdtemp(dir=scratch))
        (folder / "operator.onnx").write_bytes(built.model.SerializeToString())
        save_arrays(folder / "inputs.npz", built.inputs)
        model = open_model(folder / "operator.onnx", entry.name, folder)
        shapes = {name: list(array.shape) for name, array in built.inputs.items()}
        for measurement in same:
            case, operator = measurement.case, measurement.operator
            assert operator and case.provider and case.threads and case.opt
            spec = host.spec(model, case.provider, case.threads, case.opt)
            try:
                (output,) = trial.outputs(spec, folder / "inputs.npz").values()
            except WorkerError as error:
                measurement.fail(str(error))
                _skip_if_lacking(measurement)
                continue
            operator.bytes, operator.error = built.bytes, built.error(output)
            if not operator.error <= built.tolerance:
                measurement.fail(
                    f"wrong result: off by {operator.error:.2g}, over {built.tolerance:g}"
                )
                continue
            task = Task(
                measurement, spec, host.interpreter, folder / "inputs.npz", len(model.graph.nodes)
            )
            task.least_bytes = 2 * built.bytes
            jobs.append(Job(measurement, host, model, model, shapes, task))
    return jobs


def _skip_if_lacking(measurement: Measurement) -> None:
    """A time must not carry a provider's name if the CPU did the work for it."""
    provider = measurement.case.provider
    elsewhere = any("operator" in k.layers and k.provider != provider for k in measurement.kernels)
    if elsewhere or (measurement.status == "failed" and _LACKING.search(measurement.reason)):
        measurement.skip(f"{provider} has no kernel for this operator in this type")
        measurement.turns, measurement.kernels, measurement.probes = [], [], []
