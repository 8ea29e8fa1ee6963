"""Measures the roofline's ceilings in turns with the cases that are held against them."""

import shutil
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from onnxprof.bench.scheduler import Schedule
from onnxprof.graph.op_types import is_heavy
from onnxprof.profiler.correction import corrected_us
from onnxprof.profiler.peak_model import STREAM, device_peak_model, peak_model
from onnxprof.profiler.profile import Keep, profile_cases
from onnxprof.profiler.roofline import arithmetic
from onnxprof.results.case import Case
from onnxprof.results.measurement import Measurement
from onnxprof.results.recording import Peak, Recording
from onnxprof.runtime.context import Context
from onnxprof.runtime.devices.nvidia import Gpu
from onnxprof.runtime.devices.providers import provider_named
from onnxprof.runtime.plan import Plan, built_plan

MAX_SCALE = 16
# A card with this much free memory is taken to be a large one, which needs more work to fill it.
ROOMY_MB = 14_000


def profile_with_peaks(
    recording: Recording, plans: Sequence[Plan], schedule: Schedule, context: Context, keep: Keep
) -> list[Measurement]:
    """As `measure_cases`, and add a ceiling for each provider and thread count."""
    earlier, count = list(recording.peaks), len(plans)

    def keep_both(newest: list[Measurement]) -> None:
        keep(newest[:count])
        ceilings = (best_rates(each, schedule.first_group) for each in newest[count:])
        recording.peaks = [*earlier, *filter(None, ceilings)]

    with tempfile.TemporaryDirectory(dir=context.scratch, ignore_cleanup_errors=True) as folder:
        try:
            peak_plans = _plans(plans, Path(folder))
        except OSError as error:
            peak_plans = []
            shutil.rmtree(folder)
            recording.note(f"The ceilings were not measured: {error.strerror}. Check TMPDIR.")
        measured = profile_cases([*plans, *peak_plans], schedule, context, keep_both)
    for each in measured[count:]:
        if each.reason:
            recording.note(f"The ceilings were not measured: {each.reason}.")
    return measured[:count]


def _plans(cases: Sequence[Plan], scratch: Path) -> list[Plan]:
    needed: dict[tuple[str | None, int | None], set[str]] = defaultdict(set)
    for plan in cases:
        provider = provider_named(plan.case.provider)
        # Without kernel times there is nothing to hold against a ceiling.
        timed = not provider.asynchronous or (provider.blocking_env and not provider.compiles)
        if plan.measurement.may_run and timed and not provider.pytorch:
            precisions = {plan.runs.precision, (plan.case.precision or "")[:4]}
            needed[provider.name, plan.case.threads] |= precisions
    plans = []
    for (name, threads), precisions in needed.items():
        host, folder = cases[0].host, Path(tempfile.mkdtemp(dir=scratch))
        case = Case("ceilings", name, 1, threads, host=host.name)
        if gpu := host.gpu_of(host.config(folder, case)) or provider_named(name).nvidia:
            roomy = isinstance(gpu, Gpu) and (gpu.free_mb() or 0) >= ROOMY_MB
            built = device_peak_model(precisions, 4 if roomy else 1)
        else:
            # The work must keep every core busy.
            built = peak_model(precisions, min(threads or 1, MAX_SCALE))
        plans.append(replace(built_plan(case, host, *built, folder), needs_latency=False))
    return plans


def best_rates(measurement: Measurement, group: int) -> Peak | None:
    """From each kernel's quickest turn. None if the ceilings' model got no kernel times."""
    if (
        measurement.timing == "launch"
        or not measurement.kernels
        or not measurement.kernels[0].turns_us
    ):
        return None
    case, gflops, gb_per_s = measurement.case, dict[str, float](), 0.0
    for kernel, best_us in zip(
        measurement.kernels, corrected_us(measurement).min(axis=1).tolist(), strict=True
    ):
        if kernel.provider != case.provider or best_us <= 0:
            continue
        if is_heavy(kernel.op_type) and kernel.flops:
            precision, rate = arithmetic(kernel), round(kernel.flops / best_us / 1e3, 2)
            gflops[precision] = max(gflops.get(precision, 0), rate)
        elif kernel.layers == [STREAM] and kernel.read_bytes and kernel.written_bytes:
            moved_bytes = kernel.read_bytes + kernel.written_bytes
            gb_per_s = max(gb_per_s, round(moved_bytes / best_us / 1e3, 2))
    if not gflops or not gb_per_s:
        return None
    return Peak(case.host, case.provider or "", case.threads or 1, gflops, gb_per_s, group)
