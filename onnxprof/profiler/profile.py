"""Measures cases interleaved, and maps the kernels that ran to the layers of the user's model."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from onnxprof.bench.scheduler import Schedule, measure
from onnxprof.errors import own_fault
from onnxprof.profiler.findings import with_causes
from onnxprof.profiler.kernel_mapping.profile_kernels import KnownShapes, with_kernels
from onnxprof.results.measurement import Measurement
from onnxprof.runtime.context import Context
from onnxprof.runtime.plan import Plan
from onnxprof.runtime.workers.case_workers import CaseWorkers

# Puts the newest measurements, one for each plan, into a recording.
Keep = Callable[[list[Measurement]], None]


def profile_cases(
    plans: Sequence[Plan], schedule: Schedule, context: Context, keep: Keep = lambda _: None
) -> list[Measurement]:
    """Time the plans' cases interleaved, and return a measurement for each.

    `keep` is called with the measurements so far after each round, and after an interrupt.
    """
    cases = [CaseWorkers(plan, schedule.traced, schedule.warmup) for plan in plans]
    with profiling(cases, context, keep) as saving:
        measure([case for case in cases if case.measurement.may_run], schedule, saving)
    return [case.measurement for case in cases]


@contextmanager
def profiling(cases: list[CaseWorkers], context: Context, keep: Keep) -> Iterator[Context]:
    """Wrap a `with` block that times the cases, and map their kernels to layers when it ends.

    The mapping also happens after an error. The yielded context's `save` first passes the
    measurements so far to `keep`.
    """

    def keep_all() -> None:
        keep([case.measurement for case in cases])

    def save() -> None:
        keep_all()
        context.save()

    try:
        yield replace(context, save=save)
    finally:
        keep_all()
        shapes: KnownShapes = {}
        for index, case in enumerate(cases):
            if case.tracing:
                context.progress("Mapping kernels to layers", index / len(cases))
                plan = case.plan.knowing(case.measurement)
                try:
                    joined = with_kernels(plan, case.tracing, shapes)
                    case.measurement = joined if plan.module else with_causes(plan.knowing(joined))
                except Exception as error:
                    note = f"No kernel times: {own_fault(error)}."
                    case.measurement = plan.measurement.noting(note)
                keep_all()
