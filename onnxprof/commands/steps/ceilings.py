"""Measures the roofline's ceilings through the same provider, thread count and engine."""

import tempfile
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from onnxprof.analysis.roofline import arithmetic, ceiling_for, is_beaten
from onnxprof.commands.steps.cases import measure_cases
from onnxprof.measure.host import Host
from onnxprof.measure.plan import built_plan
from onnxprof.measure.providers import provider_named
from onnxprof.measure.turns import Schedule
from onnxprof.model.ceiling_model import STREAM, ceiling_model
from onnxprof.model.op_types import is_heavy
from onnxprof.results.case import Case
from onnxprof.results.recording import Ceiling, Kernel, Recording

ROUNDS = 8
# Ceilings are measured after the cases, and a slow spell just then would leave them too low.
ATTEMPTS = 3


def add_ceilings(recording: Recording, host: Host) -> None:
    """For each provider and thread count that has kernel times on this host."""
    needed: dict[tuple[str, int], set[str]] = defaultdict(set)
    for measurement in recording.measurements:
        case = measurement.case
        timed = measurement.timing != "launch" and any(k.flops for k in measurement.kernels)
        if timed and case.host == host.name and not ceiling_for(recording.ceilings, case):
            assert case.provider and case.threads
            precisions = {"fp32", *map(arithmetic, measurement.kernels)}
            needed[case.provider, case.threads] |= precisions
    for (provider, threads), precisions in needed.items():
        host.context.progress(f"Measuring the ceilings of {provider}", None)
        kernels: list[Kernel] = []
        for _ in range(ATTEMPTS):
            kernels += _measure(host, Case("ceilings", provider, 1, threads), precisions)
            ceiling = _best_rates(kernels, host.name, provider, threads)
            if not ceiling or not any(is_beaten(ceiling, m) for m in recording.measurements):
                break
        if ceiling:
            recording.ceilings.append(ceiling)


def _measure(host: Host, case: Case, precisions: set[str]) -> list[Kernel]:
    # The work must keep every core, or a whole GPU, busy.
    scale = 16 if provider_named(case.provider).nvidia else min(case.threads or 1, 16)
    with tempfile.TemporaryDirectory(dir=host.context.scratch) as folder:
        plan = built_plan(case, host, *ceiling_model(precisions, scale), Path(folder))
        quiet = replace(host.context, progress=lambda *_: None, save=lambda: None)
        (found,) = measure_cases([plan], Schedule(budget_s=1, runs=ROUNDS, warmup=1), quiet)
    return list(found.kernels) if found.timing != "launch" else []


def _best_rates(kernels: list[Kernel], host: str, provider: str, threads: int) -> Ceiling | None:
    gflops: dict[str, float] = {}
    gb_per_s = 0.0
    for kernel in kernels:
        best_us = min(kernel.turns_us)
        if kernel.provider != provider or not best_us:
            continue
        if is_heavy(kernel.op_type) and kernel.flops:
            precision = arithmetic(kernel)
            gflops[precision] = max(
                gflops.get(precision, 0), round(kernel.flops / best_us / 1e3, 2)
            )
        elif kernel.layers == [STREAM] and kernel.read_bytes and kernel.written_bytes:
            moved_bytes = kernel.read_bytes + kernel.written_bytes
            gb_per_s = max(gb_per_s, round(moved_bytes / best_us / 1e3, 2))
    return Ceiling(host, provider, threads, gflops, gb_per_s) if gflops and gb_per_s else None
