"""Measures cases in turns, and ties what ran to the layers of the user's model."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from onnxprof.attribution.joining import KnownShapes, with_kernels
from onnxprof.measure.case_workers import CaseWorkers
from onnxprof.measure.context import Context
from onnxprof.measure.plan import Plan
from onnxprof.measure.turns import Schedule, measure
from onnxprof.results.recording import Measurement

# Puts the newest measurements, one for each plan, into a recording.
Keep = Callable[[list[Measurement]], None]


def measure_cases(
    plans: Sequence[Plan], schedule: Schedule, context: Context, keep: Keep = lambda _: None
) -> list[Measurement]:
    """A measurement for each plan. `keep` gets them after each round, and after an interrupt."""
    cases = [CaseWorkers(plan, schedule.traced, schedule.warmup) for plan in plans]

    def save() -> None:
        keep([case.measurement for case in cases])
        context.save()

    try:
        runnable = [case for case in cases if case.measurement.may_run]
        measure(runnable, schedule, replace(context, save=save))
    finally:
        found = [case.measurement for case in cases]
        keep(found)
        shapes: KnownShapes = {}
        for index, case in enumerate(cases):
            if case.tracing:
                context.progress("Finding each kernel's layers", index / len(cases))
                found[index] = with_kernels(case.plan.knowing(found[index]), case.tracing, shapes)
                keep(found)
    return found
