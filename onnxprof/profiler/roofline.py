"""Holds each kernel's work against what the machine was measured to be capable of."""

import statistics

import numpy as np
import pandas as pd

from onnxprof.graph.model import PRECISIONS
from onnxprof.graph.op_types import is_heavy, is_integer
from onnxprof.results.measurement import Kernel, Measurement
from onnxprof.results.recording import Peak

_IMPLEMENTATIONS = {"i8": "int8", "u8": "int8", "f16": "fp16", "bf16": "bf16"}
# A rate this far over a ceiling is more than the noise of either.
BEATEN = 1.1


def arithmetic(kernel: Kernel) -> str:
    """The precision that a kernel computes in."""
    if is_integer(kernel.op_type):
        return "int8"
    if kernel.implementation:
        return _IMPLEMENTATIONS.get(kernel.implementation.rpartition("_")[2].lower(), "fp32")
    return PRECISIONS.get(kernel.inputs[0][0] if kernel.inputs else "", "fp32")


def peak_for(ceilings: list[Peak], measurement: Measurement) -> Peak | None:
    """The one that took turns with the case, or else the last one before it."""
    case = measurement.case
    wanted = (case.host, case.provider, case.threads)
    matching = [c for c in ceilings if (c.host, c.provider, c.threads) == wanted]
    earlier = [ceiling for ceiling in matching if ceiling.group <= measurement.group]
    return max(earlier, key=lambda ceiling: ceiling.group, default=None)


def highest(ceilings: list[Peak]) -> list[Peak]:
    """For each host, provider and thread count, the best rates of all its ceilings."""
    best: dict[tuple[str, str, int], Peak] = {}
    for each in ceilings:
        old = best.setdefault(key := (each.host, each.provider, each.threads), each)
        rates = {
            name: max(rate, old.gflops_per_s.get(name, 0))
            for name, rate in each.gflops_per_s.items()
        }
        best[key] = Peak(*key, old.gflops_per_s | rates, max(old.gb_per_s, each.gb_per_s))
    return list(best.values())


def is_beaten(ceilings: list[Peak], measurement: Measurement) -> bool:
    """Whether a convolution or a matrix product usually computed faster than its ceiling."""
    ceiling = peak_for(ceilings, measurement)
    if not ceiling or measurement.timing == "launch" or not measurement.has_kernel_times:
        return False
    return any(
        kernel.flops / 1e3 > BEATEN * peak * statistics.median(kernel.turns_us) > 0
        for kernel in measurement.kernels
        if kernel.flops and is_heavy(kernel.op_type) and kernel.provider == ceiling.provider
        if (peak := ceiling.gflops_per_s.get(arithmetic(kernel)))
    )


def add_rates(kernels: pd.DataFrame, ceiling: Peak | None) -> None:
    """Add each kernel's rates, what bounds it, and the time that it loses against that bound."""
    time_ms = kernels["time_ms"].where(kernels["resolved"] & (kernels["time_ms"] > 0))
    flops, size = (kernels[name].astype(float) for name in ("flops", "bytes"))
    kernels["gflops_per_s"] = flops / time_ms / 1e6
    kernels["gb_per_s"] = size / time_ms / 1e6
    peak = kernels["arithmetic"].map(ceiling.gflops_per_s if ceiling else {}).astype(float)
    # A kernel that fell back to another provider has another ceiling.
    peak = peak.where(kernels["provider"] == (ceiling.provider if ceiling else ""))
    compute_ms = flops / peak / 1e6
    memory_ms = size / (ceiling.gb_per_s if ceiling else np.nan) / 1e6
    least_ms = pd.Series(np.maximum(compute_ms, memory_ms)).where(time_ms.notna())
    least_ms = least_ms.where(least_ms > 0)
    bound = pd.Series(np.where(compute_ms >= memory_ms, "compute", "memory"), kernels.index)
    kernels["bound"] = bound.where(least_ms.notna())
    kernels["ceiling_share"] = least_ms / time_ms
    kernels["lost_ms"] = (time_ms - least_ms).clip(lower=0)
