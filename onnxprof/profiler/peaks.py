"""Measures peak compute and peak bandwidth, interleaved with the cases of a profile."""

import shutil
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from onnxprof.bench.scheduler import Schedule
from onnxprof.graph.builder import Array, GraphBuilder
from onnxprof.graph.op_types import is_heavy
from onnxprof.profiler.correction import corrected_us
from onnxprof.profiler.profile import Keep, profile_cases
from onnxprof.profiler.roofline import arithmetic
from onnxprof.results.case import Case
from onnxprof.results.measurement import Measurement
from onnxprof.results.recording import Peak, Recording
from onnxprof.runtime.context import Context
from onnxprof.runtime.devices.nvidia import Gpu
from onnxprof.runtime.devices.providers import provider_named
from onnxprof.runtime.plan import Plan, built_plan

# The name of the Add that measures the bandwidth.
STREAM = "stream"
# Three tensors of 48 MB, which is more than a core's share of any cache.
STREAM_ELEMENTS = 12_000_000
# The name of the Sigmoid that measures transcendental functions, on 1 MB for each thread.
FUNCTION, FUNCTION_ELEMENTS = "function", 250_000
# The work grows with the threads, but no further than for this many.
MAX_SCALE = 16
# A card with this much free memory is taken to be a large one, which needs more work to fill it.
LARGE_GPU_MB = 14_000


def profile_with_peaks(
    recording: Recording, plans: Sequence[Plan], schedule: Schedule, context: Context, keep: Keep
) -> list[Measurement]:
    """Profile the plans together with a benchmark of the machine's peak FLOP/s and bandwidth.

    Return the plans' measurements. `recording.peaks` gains a `Peak` for each provider and thread
    count.
    """
    earlier, count = list(recording.peaks), len(plans)

    def keep_both(newest: list[Measurement]) -> None:
        keep(newest[:count])
        peaks = (best_rates(m, schedule.first_group) for m in newest[count:])
        recording.peaks = [*earlier, *filter(None, peaks)]

    with tempfile.TemporaryDirectory(dir=context.scratch, ignore_cleanup_errors=True) as folder:
        try:
            peak_plans = _plans(plans, Path(folder))
        except OSError as error:
            peak_plans = []
            shutil.rmtree(folder)
            recording.note(
                f"Peak compute and bandwidth were not measured: {error.strerror}. Check TMPDIR."
            )
        measured = profile_cases([*plans, *peak_plans], schedule, context, keep_both)
    for reason in filter(None, (m.reason for m in measured[count:])):
        recording.note(f"Peak compute and bandwidth were not measured: {reason}.")
    return measured[:count]


def _plans(cases: Sequence[Plan], scratch: Path) -> list[Plan]:
    needed: dict[tuple[str | None, int | None], set[str]] = defaultdict(set)
    for plan in cases:
        provider = provider_named(plan.case.provider)
        # Without kernel times there is nothing to compare with a peak.
        timed = not provider.asynchronous or (provider.blocking_env and not provider.compiles)
        if plan.measurement.may_run and timed and not provider.pytorch:
            precisions = {plan.runs.precision, (plan.case.precision or "")[:4]}
            needed[provider.name, plan.case.threads] |= precisions
    plans = []
    for (name, threads), precisions in needed.items():
        host, folder = cases[0].host, Path(tempfile.mkdtemp(dir=scratch))
        case = Case("peaks", name, 1, threads, host=host.name)
        if gpu := host.gpu_of(host.config(folder, case)) or provider_named(name).nvidia:
            is_large = isinstance(gpu, Gpu) and (gpu.free_mb() or 0) >= LARGE_GPU_MB
            built = _gpu_model(precisions, 4 if is_large else 1)
        else:
            # The work must keep every core busy.
            built = _cpu_model(precisions, min(threads or 1, MAX_SCALE))
        plan = built_plan(case, host, *built, folder)
        plans.append(replace(plan, needs_latency=False, is_peak=True))
    return plans


def best_rates(measurement: Measurement, group: int) -> Peak | None:
    """Return the best GFLOP/s and GB/s that the peak benchmark reached, or None if unknown."""
    case, kernels = measurement.case, measurement.kernels
    if measurement.timing == "launch" or not kernels or not kernels[0].turns_us:
        return None
    gflops, gb_per_s, sigmoids = dict[str, float](), 0.0, 0.0
    quickest_us = corrected_us(measurement).min(axis=1).tolist()
    for kernel, best_us in zip(kernels, quickest_us, strict=True):
        if kernel.provider != case.provider or best_us <= 0:
            continue
        if is_heavy(kernel.op_type) and kernel.flops:
            precision, rate = arithmetic(kernel), round(kernel.flops / best_us / 1e3, 2)
            gflops[precision] = max(gflops.get(precision, 0), rate)
        elif kernel.layers == [STREAM] and kernel.read_bytes and kernel.written_bytes:
            moved_bytes = kernel.read_bytes + kernel.written_bytes
            gb_per_s = max(gb_per_s, round(moved_bytes / best_us / 1e3, 2))
        elif kernel.layers == [FUNCTION] and kernel.flops:
            sigmoids = round(kernel.flops / best_us / 1e3, 3)
    if not gflops or not gb_per_s:
        return None
    return Peak(
        case.host, case.provider or "", case.threads or 1, gflops, gb_per_s, group, sigmoids
    )


def _cpu_model(precisions: set[str], scale: int) -> tuple[onnx.ModelProto, dict[str, Array]]:
    """Build the model that measures a CPU's peak bandwidth (an Add) and peak FLOP/s, with inputs.

    It has both a Conv and a MatMul in each precision, as either may reach the higher FLOP/s.
    """
    builder, random = GraphBuilder(), np.random.default_rng(0)
    stream = [builder.input(np.broadcast_to(np.float32(1), STREAM_ELEMENTS)) for _ in range(2)]
    outputs: dict[str, Any] = {builder.node("Add", *stream, name=STREAM): np.float32}
    values = builder.input(random.standard_normal(scale * FUNCTION_ELEMENTS, np.float32))
    outputs[builder.node("Sigmoid", values, name=FUNCTION)] = np.float32
    work = {
        "Conv": ((scale, 128, 42, 42), (128, 128, 3, 3)),
        "MatMul": ((512 * scale, 768), (768, 768)),
    }
    for op, shapes in work.items():
        data, weights = (random.random(shape, np.float32) for shape in shapes)
        for dtype in [np.float32] + ([np.float16] if "fp16" in precisions else []):
            operands = builder.input(data.astype(dtype)), builder.constant(weights / 64, dtype)
            outputs[builder.node(op, *operands)] = dtype
        if "int8" in precisions:
            unsigned = builder.constant(0.01, np.float32), builder.constant(128, np.uint8)
            signed = unsigned[0], builder.constant(0, np.int8)
            left = builder.input((data * 255).astype(np.uint8))
            right = builder.constant(weights * 63, np.int8)
            result = builder.node(f"QLinear{op}", left, *unsigned, right, *signed, *unsigned)
            outputs[result] = np.uint8
    return builder.model(outputs), builder.inputs


def _gpu_model(precisions: set[str], scale: int) -> tuple[onnx.ModelProto, dict[str, Array]]:
    """Build the model that measures a GPU's peak bandwidth and peak FLOP/s, with its inputs.

    At `scale` 4 a kernel does over 200 GFLOP, or moves 768 MB. Only one row of each large tensor is
    an input, and it is expanded on the device.
    """
    builder, random = GraphBuilder(), np.random.default_rng(0)

    def large(shape: tuple[int, ...], dtype: Any) -> str:
        row = builder.input(random.random((1, *shape[1:])).astype(dtype))
        return builder.node("Expand", row, builder.constant(shape, np.int64))

    stream = [large((4096 * scale, 4096), np.float32) for _ in range(2)]
    outputs: dict[str, Any] = {builder.node("Add", *stream, name=STREAM): np.float32}
    work = {
        "Conv": ((16 * scale, 256, 58, 58), (256, 256, 3, 3)),
        "MatMul": ((8192 * scale, 2048), (2048, 2048)),
    }
    for op, (data, weights) in work.items():
        for dtype in [np.float32] + ([np.float16] if "fp16" in precisions else []):
            operands = large(data, dtype), builder.constant(random.random(weights) / 1024, dtype)
            outputs[builder.node(op, *operands)] = dtype
    return builder.model(outputs), builder.inputs
