"""Chooses the timing experiments to run on a profiled model, and runs them within a time limit."""

import contextlib
import math
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path

import msgspec
import numpy as np
import pandas as pd
from msgspec import structs

from onnxprof.bench.statistics import is_busy
from onnxprof.errors import InputError, own_fault
from onnxprof.extras import require_runtime
from onnxprof.graph.file import is_ort_format
from onnxprof.graph.model import load_arguments
from onnxprof.inputs.memory_estimates import why_no_conversion
from onnxprof.inputs.option_variations import Arrays
from onnxprof.inputs.samples import evenly
from onnxprof.passes.jobs import pass_context
from onnxprof.passes.registry import PASSES
from onnxprof.profiler.diagnostic import WORTHWHILE, GraphDiagnostic
from onnxprof.profiler.findings import DIAGNOSTICS, with_causes
from onnxprof.profiler.model_context import ModelContext
from onnxprof.profiler.tables import Tables
from onnxprof.results.measurement import Cause, Experiment, Measurement
from onnxprof.results.program import SessionStats
from onnxprof.results.recording import ProfileRecording, Recording, RunRecording
from onnxprof.runtime.deadline import Deadline, OutOfTime
from onnxprof.runtime.devices.providers import CPU
from onnxprof.runtime.plan import Plan
from onnxprof.runtime.workers.children import call_in_child
from onnxprof.runtime.workers.process import WorkerError
from onnxprof.runtime.workers.script.arrays import load_arrays
from onnxprof.tuner.experiments import child
from onnxprof.tuner.experiments.calls import CallExperiments
from onnxprof.tuner.experiments.suspects import suspects
from onnxprof.tuner.experiments.timer import ExperimentTimer

# A model's experiments may add this share to a budget that the user gave.
SHARE = 0.2
# Otherwise they get the time of this many calls, within these bounds.
USUAL_CALLS, USUAL_S, MAX_S = 40, 5.0, 15.0
MAX_CALLS = 32
# With fewer samples than this, an input may be the same in all of them by chance.
MIN_STEADY = 3
# A model with more weights than this would not be read in the time.
MAX_WEIGHT_BYTES = 1_000_000_000
# What is left for a child to write its last result.
GRACE_S = 0.2


def steady_inputs(calls: Sequence[Arrays]) -> list[str]:
    """Return the names of the inputs that have the same value in every call, or [] if all do."""
    steady = [
        name
        for name, first in calls[0].items()
        if isinstance(first, np.ndarray)
        and all(np.array_equal(first, call.get(name, ())) for call in calls)
    ]
    return steady if len(calls) >= MIN_STEADY and len(steady) < len(calls[0]) else []


def _is_plain(plan: Plan) -> bool:
    """Return whether a plan is for an unchanged, profiled model on the CPU.

    On a GPU, experiments would mostly measure copies to and from the device.
    """
    plain = plan.case.provider == CPU.name and plan.runs is plan.source and not plan.generation
    return plain and plan.measurement.has_kernel_times


def _is_undisturbed(measurement: Measurement) -> bool:
    return not is_busy(measurement) and not measurement.quickest


def _can_experiment(plan: Plan) -> bool:
    return _is_plain(plan) and _is_undisturbed(plan.measurement)


def add_experiments(
    recording: Recording,
    plans: Sequence[Plan],
    measured: Sequence[Measurement],
    stats: SessionStats | None = None,
    most_s: float = math.inf,
) -> None:
    """Run timing experiments on the first suitable plan, and store the results in `recording`.

    `stats` describes how a recorded program called the model, if the model came from one. The
    experiments take no longer than `most_s`.
    """
    plan = next(filter(_can_experiment, map(Plan.knowing, plans, measured)), None)
    if not plan or most_s <= 0 or ((settings := plan.host.settings).runs and not settings.budget):
        return
    keep = recording.keeper([plan.measurement])
    plan.host.context.progress("Experimenting on the slowest layers", None)
    try:
        keep([_experimented(recording, plan, stats, most_s)])
    except Exception as error:
        keep([plan.measurement.noting(f"No experiments: {own_fault(error)}.")])


def _experimented(
    recording: Recording, plan: Plan, stats: SessionStats | None, most_s: float
) -> Measurement:
    settings, started = plan.host.settings, time.perf_counter()
    calls = list(map(load_arrays, evenly(list(plan.sample_files) or [plan.inputs], MAX_CALLS)))
    plan = plan.knowing(structs.replace(plan.measurement, steady_inputs=steady_inputs(calls)))
    plan = plan.knowing(with_causes(plan))
    tables = Tables(structs.replace(recording, measurements=[plan.measurement]))
    kernels = tables.kernels_of[0]
    call_ms = tables.latencies[0].value if tables.latencies[0] else kernels["time_ms"].sum()
    usual_s = min(max(USUAL_S, USUAL_CALLS * call_ms / 1e3), MAX_S)
    wanted_s = SHARE * settings.budget if settings.budget and not stats else usual_s
    deadline = Deadline(started + min(wanted_s, most_s))
    with contextlib.closing(ExperimentTimer(plan.host.interpreter, deadline)) as timer:
        on_calls, tried = CallExperiments(plan, calls, call_ms, timer), list[Experiment | None]()
        if isinstance(recording, RunRecording) and stats:
            tried += on_calls.of_program(recording.program, stats)
        tried += on_calls.of_model(ModelContext(plan.source, plan.measurement, plan.host.machine))
    plan = plan.knowing(structs.replace(plan.measurement, experiments=list(filter(None, tried))))
    done = _on_layers(plan, kernels, deadline, screening_only=False)
    spent_s = round(time.perf_counter() - started, 1) if done.experiments else 0
    return structs.replace(done, experiments_s=spent_s)


def with_layer_experiments(plan: Plan, seconds: float) -> Measurement:
    """Time slow layers with and without each pass, and return the measurement with the results.

    This covers only the passes that the tuner restricts to layers where they were measured to help.
    """
    if not _is_plain(plan):
        return plan.measurement
    tables = Tables(ProfileRecording(measurements=[plan.measurement]))
    return _on_layers(plan, tables.kernels_of[0], Deadline().within(seconds), screening_only=True)


def _costly_matches(context: ModelContext, kernels: pd.DataFrame) -> Iterator[Cause]:
    """Yield each pass to time on the whole model, if its matched layers take enough time."""
    for key, rewrite in PASSES.items():
        is_whole = rewrite.screening and not rewrite.screening.on_layers
        if is_whole and (match := rewrite.find(context)).nodes:
            names = {node.name for node in match.nodes}
            share = kernels["share"][[not names.isdisjoint(x) for x in kernels["layers"]]].sum()
            if share >= (rewrite.least_share or WORTHWHILE):
                yield Cause(key, [node.name for node in match.nodes], match.detail)


def _on_layers(
    plan: Plan, kernels: pd.DataFrame, deadline: Deadline, screening_only: bool
) -> Measurement:
    """Run, in a child process, the timing experiments that rewrite or extract layers.

    Return the plan's measurement with the results added.
    """
    measurement, host, model = plan.measurement, plan.host, plan.source
    is_large = model.weight_bytes > MAX_WEIGHT_BYTES or why_no_conversion(model, True)
    if is_large or is_ort_format(model.path):
        return measurement
    context = ModelContext(model, measurement, host.machine)
    in_graph = {key: x for key, x in DIAGNOSTICS.items() if isinstance(x, GraphDiagnostic)}
    known = (cause for cause in measurement.causes if in_graph[cause.key].least_share <= WORTHWHILE)
    explained = {name for cause in known for name in cause.layers}
    groups = suspects(context, kernels, explained, screening_only)
    whole = [] if screening_only else list(_costly_matches(context, kernels))
    observed, observers = [], {}
    for key, diagnostic in () if screening_only else in_graph.items():
        if (observe := diagnostic.observe) and (nodes := diagnostic.find(context).nodes):
            observed.append(Cause(key, [node.name for node in nodes]))
            observers[key] = f"{observe.__module__}:{observe.__name__}"
    if not (groups or whole or observed) or deadline.left_s <= 0:
        return measurement
    try:
        require_runtime("Experimenting on layers")
    except InputError as error:
        return measurement.noting(str(error))
    single, scratch = structs.replace(plan.case, threads=1), host.context.scratch
    # On a busy machine, only the processor time of a single thread can be trusted.
    case = plan.case if _is_undisturbed(measurement) else single
    with tempfile.TemporaryDirectory(dir=scratch, ignore_cleanup_errors=True) as folder:
        job = child.ExperimentJob(
            load_arguments(model),
            pass_context(context, host, Path(folder), plan.inputs),
            asdict(host.interpreter),
            host.config(model, case).message(),
            None if single == case else host.config(model, single).message(),
            time.time() + deadline.left_s - GRACE_S,
            whole,
            observed,
            observers,
            groups,
        )
        try:
            with contextlib.suppress(OutOfTime), deadline.enforced():
                call_in_child(f"{child.__name__}:run", msgspec.to_builtins(job))
        except WorkerError as error:
            measurement = measurement.noting(f"The experiments on its layers ended early: {error}.")
        results = Path(folder, child.RESULTS)
        texts = results.read_bytes().split(b"\n")[:-1] if results.exists() else []
    lines = [msgspec.json.decode(text, type=child.ResultLine) for text in texts]
    experiments = [*measurement.experiments, *(x.experiment for x in lines if x.experiment)]
    causes = [*measurement.causes, *(x.cause for x in lines if x.cause)]
    return structs.replace(measurement, experiments=experiments, causes=causes)
