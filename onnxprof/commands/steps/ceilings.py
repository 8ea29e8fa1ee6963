"""Measures the roofline's ceilings through the same provider, thread count and engine."""

import tempfile
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from onnxprof.analysis.roofline import arithmetic, ceiling_for, is_beaten
from onnxprof.commands.steps.cases import Job, run_jobs
from onnxprof.measure.case_workers import Task
from onnxprof.measure.host import Host
from onnxprof.measure.turns import Schedule
from onnxprof.measure.worker.arrays import save_arrays
from onnxprof.model.ceiling_model import STREAM, ceiling_model
from onnxprof.model.model import open_model
from onnxprof.model.op_types import is_heavy
from onnxprof.results.case import Case
from onnxprof.results.recording import Ceiling, Kernel, Measurement, Recording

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
        host.bench.progress(f"Measuring the ceilings of {provider}", None)
        kernels: list[Kernel] = []
        for _ in range(ATTEMPTS):
            kernels += _measure(host, Case("ceilings", provider, 1, threads), precisions)
            ceiling = _best_rates(kernels, host.name, provider, threads)
            if not ceiling or not any(is_beaten(ceiling, m) for m in recording.measurements):
                break
        if ceiling:
            recording.ceilings.append(ceiling)


def _measure(host: Host, case: Case, precisions: set[str]) -> list[Kernel]:
    with tempfile.TemporaryDirectory(dir=host.bench.scratch) as folder:
        job = _job(host, case, precisions, Path(folder))
        quiet = replace(host.bench, progress=lambda *_: None, save=lambda: None)
        run_jobs([job], Schedule(budget_s=1, runs=ROUNDS, warmup=1), quiet)
    return job.measurement.kernels if job.measurement.timing != "launch" else []


def _job(host: Host, case: Case, precisions: set[str], folder: Path) -> Job:
    assert case.provider and case.threads
    # The work must keep every core, or a whole GPU, busy.
    scale = 16 if case.provider in ("cuda", "tensorrt") else min(case.threads, 16)
    proto, inputs = ceiling_model(precisions, scale)
    (folder / "ceilings.onnx").write_bytes(proto.SerializeToString())
    save_arrays(folder / "inputs.npz", inputs)
    model = open_model(folder / "ceilings.onnx", case.model, folder)
    measurement = Measurement(case)
    spec = host.spec(model, case.provider, case.threads)
    task = Task(measurement, spec, host.interpreter, folder / "inputs.npz", len(model.graph.nodes))
    return Job(measurement, host, model, model, {n: list(a.shape) for n, a in inputs.items()}, task)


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
