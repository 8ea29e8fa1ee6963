"""Benchmarks single operators, from a suite or extracted from a model."""

import os
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from onnxprof.bench.planners.calls import CallPlanner
from onnxprof.bench.scheduler import MIN_ROUNDS, Schedule
from onnxprof.bench.statistics import settled
from onnxprof.errors import InputError
from onnxprof.inputs.sources.model_files import resolve_each
from onnxprof.passes.jobs import convert
from onnxprof.profiler.opbench import operator_plans, suites
from onnxprof.profiler.opbench.shapes import ADD_DTYPES, DTYPES, PASSES, Entry
from onnxprof.profiler.peaks import profile_with_peaks
from onnxprof.report.command_run import Run, stem
from onnxprof.results.measurement import Measurement, Status
from onnxprof.results.recording import OpsRecording, Recording, Source
from onnxprof.results.settings import Settings, pick, refuse_load_and_quality_options
from onnxprof.runtime.context import Context
from onnxprof.runtime.host import Host, working_host
from onnxprof.runtime.plan import Plan
from onnxprof.text import counted

CASE_BUDGET_S = 3.0
# These only estimate the run's length: the time to build and check a case, and a core's usual rate.
START_S, FLOPS_PER_S = 0.5, 40e9
LONG_RUN_S = 30

# An entry, and those of its cases that can run.
Pending = tuple[Entry, list[Measurement]]


def ops(
    run: Run,
    target: Any,
    settings: Settings,
    passes: Any = None,
    dtypes: Any = None,
    match: str | None = None,
    examples: Any = None,
) -> Recording:
    passes = pick("--pass", passes or (), PASSES)
    dtypes = pick("--dtype", dtypes or (), dict.fromkeys([*DTYPES, *ADD_DTYPES]))
    if settings.precision:
        raise InputError("For single operators, choose the type with --dtype, not --precision.")
    refuse_load_and_quality_options(settings, "onnxprof ops")
    if len(settings.opt) > 1:
        raise InputError("onnxprof ops takes one --opt level at a time.")
    recording = OpsRecording(settings=settings)
    with run.saving(recording, f"ops-{stem(target)}", [target]) as context:
        listed = suites.find(str(target)) if isinstance(target, str | os.PathLike) else []
        host = working_host(settings, context)
        host.describe_in(recording)
        if listed:
            recording.sources, wholes = [Source(listed[0].suite, str(target))], []
            chosen, sizes = operator_plans.matching(listed, match), settings.batch or [0]
            entries = [operator_plans.at_batch(entry, size) for entry in chosen for size in sizes]
        else:
            recording.sources = resolve_each([target], settings, context, examples)
            with CallPlanner(recording.sources[0], host, convert) as planner:
                wholes = planner.plans()
            entries = operator_plans.matching(operator_plans.model_entries(wholes), match)
        recording.measurements = [plan.measurement for plan in wholes]
        pending: list[Pending] = []
        for entry in entries:
            entry_cases = list(operator_plans.cases(entry, passes, dtypes, host))
            recording.measurements += entry_cases
            pending.append((entry, [m for m in entry_cases if m.may_run]))
        _explain(recording, context)
        # A model's layers are interleaved with the model. A suite's are too large to load together.
        for together in [pending] if wholes else [[alone] for alone in pending]:
            _measure(recording, wholes, together, host)
    return recording


def _measure(recording: Recording, wholes: list[Plan], together: list[Pending], host: Host) -> None:
    """Check the outputs of the single-operator benchmarks in `together`, then time them.

    `wholes` are plans for the full model that the operators came from, which is timed with them.
    """
    settings, context, everything = recording.settings, host.context, recording.measurements
    cases = [measurement for _, entry_cases in together for measurement in entry_cases]
    keep = recording.keeper([plan.measurement for plan in wholes] + cases)

    def keep_supported(measured: list[Measurement]) -> None:
        keep(list(map(operator_plans.unless_lacking, measured)))

    if not wholes:
        done = sum(m.status is not Status.PENDING for m in everything) / len(everything)
        text = f"Measuring {together[0][0].name}"
        context = replace(context, progress=lambda *_: host.context.progress(text, done))
    with tempfile.TemporaryDirectory(dir=context.scratch, ignore_cleanup_errors=True) as folder:
        with host.untimed_worker() as worker:
            plans: list[Plan] = []
            for pending in together:
                plans += operator_plans.checked_plans(*pending, host, worker, Path(folder))
        case_s = settings.budget / len(everything) if settings.budget else CASE_BUDGET_S
        schedule = Schedule(
            case_s * sum(plan.measurement.may_run for plan in plans) or CASE_BUDGET_S,
            settings.runs,
            settings.warmup,
            strict=settings.budget is not None,
            settled=settled,
            eager=True,
            brief=not (settings.budget or settings.runs),
            first_group=recording.next_group(),
        )
        profile_with_peaks(recording, [*wholes, *plans], schedule, context, keep_supported)


def _explain(recording: Recording, context: Context) -> None:
    """Note which benchmarks are emulated with other operators, and warn if the run will be long."""
    settings = recording.settings
    operators = [(m, m.operator) for m in recording.measurements if m.operator and m.may_run]
    if any(operator.pass_ != "forward" for _, operator in operators):
        recording.note(
            "The backward passes are compositions of inference operators, not training kernels: "
            "ConvTranspose for the data, and a Conv with swapped axes for the filter."
        )
    if any(operator.dtype == "int32" for _, operator in operators):
        recording.note(
            "The runtime has no int32 quantized Add, so it is composed of float operators."
        )
    seconds = 0.0
    for measurement, operator in operators:
        call_s = (operator.flops or 0) / FLOPS_PER_S / (measurement.case.threads or 1)
        least_s = 2 * call_s * ((settings.runs or MIN_ROUNDS) + 3)
        budget_s = settings.budget / len(operators) if settings.budget else CASE_BUDGET_S
        seconds += START_S + max(least_s, 0 if settings.runs else budget_s)
    if seconds > LONG_RUN_S:
        context.notice(
            f"{counted(len(operators), 'operator benchmark')} will take about {seconds / 60:.1f} "
            "minutes."
        )
