"""Compares each kernel's work with the machine's measured peak compute and peak bandwidth."""

import math
import statistics
from collections.abc import Sequence

import numpy as np
import pandas as pd

from onnxprof.graph.model import PRECISIONS
from onnxprof.graph.op_types import TRANSCENDENTAL, is_heavy, is_integer
from onnxprof.results.measurement import Kernel, Measurement
from onnxprof.results.recording import Peak

_IMPLEMENTATIONS = {"i8": "int8", "u8": "int8", "f16": "fp16", "bf16": "bf16"}
# A rate this far over a peak is more than the noise of either.
OVER_PEAK = 1.1
# A kernel under this share of a peak is not bound by that peak.
UNDER_PEAK = 0.4
# From this share of the peak, a better kernel would gain too little to matter.
AT_PEAK = 0.75


def arithmetic(kernel: Kernel) -> str:
    """Return the precision that a kernel computes in."""
    if is_integer(kernel.op_type):
        return "int8"
    if kernel.implementation:
        return _IMPLEMENTATIONS.get(kernel.implementation.rpartition("_")[2].lower(), "fp32")
    return PRECISIONS.get(kernel.inputs[0][0] if kernel.inputs else "", "fp32")


def peak_for(peaks: list[Peak], measurement: Measurement) -> Peak | None:
    """Return the latest `Peak` for a case's host, provider and threads, not newer than the case."""
    case = measurement.case
    wanted = (case.host, case.provider, case.threads)
    matching = [peak for peak in peaks if (peak.host, peak.provider, peak.threads) == wanted]
    # Times from disturbed calls are not exact enough to say how far from the peak a kernel is.
    earlier = [p for p in matching if p.group <= measurement.group and not measurement.quickest]
    return max(earlier, key=lambda peak: peak.group, default=None)


def best_peaks(peaks: list[Peak]) -> list[Peak]:
    """Return the highest GFLOP/s and GB/s measured for each host, provider and thread count."""
    best: dict[tuple[str, str, int], Peak] = {}
    for peak in peaks:
        old = best.setdefault(key := (peak.host, peak.provider, peak.threads), peak)
        rates = {k: max(rate, old.gflops_per_s.get(k, 0)) for k, rate in peak.gflops_per_s.items()}
        best[key] = Peak(*key, old.gflops_per_s | rates, max(old.gb_per_s, peak.gb_per_s))
    return list(best.values())


def exceeds_peak(peaks: list[Peak], measurement: Measurement) -> bool:
    """Return whether a Conv's or MatMul's median FLOP/s exceeds the machine's measured peak."""
    peak = peak_for(peaks, measurement)
    if not peak or measurement.timing == "launch" or not measurement.has_kernel_times:
        return False
    return any(
        kernel.flops / 1e3 > OVER_PEAK * rate * statistics.median(kernel.turns_us) > 0
        for kernel in measurement.kernels
        if kernel.flops and is_heavy(kernel.op_type) and kernel.provider == peak.provider
        if (rate := peak.gflops_per_s.get(arithmetic(kernel)))
    )


def resolved_ms(kernels: pd.DataFrame) -> "pd.Series[float]":
    """Return the times that are long enough to divide by, and NaN for the others."""
    return kernels["time_ms"].where(kernels["resolved"] & (kernels["time_ms"] > 0))


def add_rates(frame: pd.DataFrame, kernels: Sequence[Kernel], peak: Peak | None) -> None:
    """Add roofline columns to the table of `kernels`: GFLOP/s, GB/s, and what bounds each.

    `lost_ms` is how much less time the kernel would take if it ran at the machine's `peak`.
    """
    time_ms = resolved_ms(frame)
    flops, size = (frame[name].astype(float) for name in ("flops", "bytes"))
    frame["gflops_per_s"] = flops / time_ms / 1e6
    frame["gb_per_s"] = size / time_ms / 1e6
    gflops = frame["arithmetic"].map(peak.gflops_per_s if peak else {}).astype(float)
    # A kernel that fell back to another provider has another peak.
    gflops = gflops.where(frame["provider"] == (peak.provider if peak else ""))
    frame["peak_gflops_per_s"] = gflops
    compute_ms = flops / gflops / 1e6
    if peak and peak.sigmoids_per_ns:
        compute_ms += np.array(list(map(_function_values, kernels))) / peak.sigmoids_per_ns / 1e6
    memory_ms = size / (peak.gb_per_s if peak else np.nan) / 1e6
    least_ms = pd.Series(np.maximum(compute_ms, memory_ms)).where(time_ms.notna())
    least_ms = least_ms.where(least_ms > 0)
    nearer = pd.Series(np.where(compute_ms >= memory_ms, "compute", "memory"), frame.index)
    frame["nearer_peak"], frame["ceiling_share"] = nearer, least_ms / time_ms
    bound = nearer.where(frame["ceiling_share"] >= UNDER_PEAK, "neither")
    frame["bound"] = bound.where(least_ms.notna())
    frame["lost_ms"] = (time_ms - least_ms).clip(lower=0)


def _function_values(kernel: Kernel) -> float:
    """Count the values of a function such as exp or tanh that a kernel computes in one call."""
    if kernel.outputs and not TRANSCENDENTAL.isdisjoint(kernel.layer_types):
        return math.prod(kernel.outputs[0][1]) * kernel.calls
    return 0


def macs_at_peak_ms(kernels: pd.DataFrame) -> float | None:
    """Return how long the kernels' multiply-adds would take at peak compute, if that is known."""
    heavy = kernels[kernels["macs"].fillna(0) > 0]
    times_ms = 2 * heavy["macs"].astype(float) / heavy["peak_gflops_per_s"] / 1e6
    return float(times_ms.sum()) if len(heavy) and times_ms.notna().all() else None
