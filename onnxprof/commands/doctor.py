"""Tries every provider on a tiny model, and checks how a GPU's kernels are timed."""

import os
import tempfile
from pathlib import Path

from onnxprof.bench.scheduler import Schedule
from onnxprof.bench.statistics import is_busy
from onnxprof.graph.builder import layered_model
from onnxprof.profiler.profile import profile_cases
from onnxprof.profiler.tables import Tables
from onnxprof.results.case import Case
from onnxprof.results.recording import ProfileRecording
from onnxprof.runtime.devices import nvidia
from onnxprof.runtime.devices.providers import NOT_A_DEVICE, PROVIDERS, short_name
from onnxprof.runtime.host import Host
from onnxprof.runtime.plan import built_plan

# The known workload: two blocks of equal convolutions. The first layer also reads the input from
# memory, so it belongs to neither. The batch is large enough that no card waits for launches.
BLOCKS, BATCH, RUNS = {"first": 1, "small": 2, "large": 6}, 512, 40
TOLERANCE = 0.25


def check_providers(host: Host) -> dict[str, str | None]:
    """Try each provider. Return why it does not work and how to fix that, or None if it works."""
    asked = [host.runtime.known_name(name) for name in host.settings.provider]
    is_x86 = host.machine.system.lower().endswith(("x86_64", "amd64"))
    installed = host.runtime.packages
    usual = [
        known.name
        for known in PROVIDERS
        if known.usual and (is_x86 or not known.x86_only or (known.nvidia and host.machine.gpus))
    ]
    usual += [p.name for p in PROVIDERS if (p.plugin or "").replace("_", "-") in installed]
    built_in = [short_name(name) for name in host.runtime.built_in if name != NOT_A_DEVICE]
    return {name: host.why_unusable(name) for name in dict.fromkeys(asked or usual + built_in)}


def check_timing(host: Host, provider: str) -> tuple[bool, list[str]]:
    """Profile a known workload. Return whether its kernel times are right, and the evidence."""
    case = Case("check", provider, BATCH, host.machine.cores, host=host.name)
    folder = Path(tempfile.mkdtemp(dir=host.context.scratch))
    plan = built_plan(case, host, *layered_model(BLOCKS, BATCH), folder)
    recording = ProfileRecording()
    recording.measurements = (measurement,) = profile_cases([plan], Schedule(1, RUNS), host.context)
    tables = Tables(recording)
    if 0 not in tables.timed:
        why = measurement.reason or f"no kernel times ({measurement.timing or 'not traced'})"
        return False, [why, *measurement.notes, *measurement.method_notes]
    row, modules = tables.cases.iloc[0], tables.modules.set_index("module")["time_ms"]
    call_ms = row[["without_copies_ms", "latency_ms"]].dropna().iloc[0]
    total = row["kernels_ms"] / call_ms
    lines = [
        f"{measurement.timing}; the kernels account for {total:.0%} of a test call of "
        f"{call_ms:.3g} ms"
    ]
    ratios = [total]
    # A provider that compiles the graph has one kernel for both blocks.
    if {"small", "large"} <= set(modules.index):
        expected, seen = BLOCKS["large"] / BLOCKS["small"], modules["large"] / modules["small"]
        lines.append(f"a test block with {expected:g} times the work took {seen:.2f} times as long")
        ratios.append(seen / expected)
    if is_busy(measurement):
        lines.append("the machine was busy, so try again when it is idle")
    lines += [*measurement.notes, *measurement.method_notes]
    return all(abs(ratio - 1) <= TOLERANCE for ratio in ratios), lines


def gpu_details(host: Host, provider: str) -> dict[str, str]:
    """Return the facts that a bug report about an NVIDIA provider needs."""
    gpu = host.gpu_of(host.config(Path(), Case("", provider)))
    built = host.runtime.cuda_major
    details = {
        "CUDA": f"runtime built for {built}; driver supports {nvidia.driver_cuda()}",
        "packages": ", ".join(host.runtime.nvidia_packages) or "none from NVIDIA",
    }
    if gpu:
        capability = ".".join(map(str, gpu.capability or ["unknown"]))
        free = f"{gpu.free_mb() or 0:,.0f} MB free"
        mode = "exclusive" if gpu.exclusive else "shared"
        details["chosen"] = f"{gpu.name}; compute capability {capability}; {free}; {mode}"
    variables = {**os.environ, **host.settings.env}
    if chosen := [f"{name}={text}" for name, text in variables.items() if name.startswith("CUDA_")]:
        details["variables"] = " ".join(sorted(chosen))
    return details
