"""Makes a recording from a trace that ONNX Runtime wrote for another program."""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from onnxprof.errors import InputError
from onnxprof.graph.model import open_model
from onnxprof.profiler.kernel_mapping.kernels import KernelMapping, kernel_records, map_kernels
from onnxprof.results.case import Case
from onnxprof.results.measurement import Measurement, Status
from onnxprof.results.recording import ProfileRecording, Recording, Source
from onnxprof.runtime.devices.providers import is_cpu, short_name
from onnxprof.runtime.timers.trace import (
    Floats,
    Ints,
    Trace,
    TracedKernel,
    Tracing,
    classify_timing,
)
from onnxprof.runtime.timers.trace_reader import read_trace
from onnxprof.text import counted

# A trace's runs are averaged in up to this many equal chunks, which gives each kernel a spread.
MAX_CHUNKS = 12
# Leading runs this much slower than the median are still warming up.
WARM = 1.25
# Runs at up to this many sets of shapes are separate cases. More, as in a decoder, make one case.
MAX_SHAPES = 8


def from_trace(path: Path, model: Path | None) -> Recording:
    trace = read_trace(path, MAX_SHAPES)
    if not trace.kernels:
        raise InputError(
            f"{path} holds no complete inference run with node events. Call run() at least once "
            "before end_profiling()."
        )
    recording = ProfileRecording(measured_by="trace")
    recording.sources = [Source(path.stem, str(path), str(model or ""))]
    run_shapes = trace.run_shapes
    groups = [np.flatnonzero(run_shapes == run_shapes[run]) for run in sorted(trace.in_run)]
    groups = groups or [np.arange(len(trace.run_us))]
    recording.measurements = [_measured(trace, runs, path, model) for runs in groups]
    if not trace.in_run and (shapes := len(set(run_shapes))) > 1:
        recording.note(
            f"Its runs have {shapes:,} different sets of shapes. Times are means over all of them, "
            "and the shapes that are shown are the first run's."
        )
    if trace.truncated:
        recording.note("The trace is truncated. Only its complete runs are counted.")
    if not model:
        recording.note(
            "Kernels are listed under the runtime's names. To map them to your model's layers, add "
            "--model FILE."
        )
    return recording


def _mapped(tracing: Tracing, path: Path, model: Path) -> KernelMapping:
    with tempfile.TemporaryDirectory() as scratch:
        graph = open_model(model, model.stem, Path(scratch)).graph
    mapping = map_kernels(graph, tracing)
    if not any(kernel.layers for kernel in mapping.kernels):
        raise InputError(
            f"No kernel of {path} is named after a layer of {model}. Give the model that was "
            "traced, or leave out --model."
        )
    return mapping


def _measured(trace: Trace, case_runs: Ints, path: Path, model: Path | None) -> Measurement:
    runs = case_runs[(warm_up := _warm_up(trace.run_us[case_runs])) :]
    count = next(n for n in range(MAX_CHUNKS, 0, -1) if len(runs) % n == 0)
    kernels = trace.in_run.get(case_runs[0], trace.kernels)
    tracing = Tracing(kernels, trace.average(runs.reshape(count, -1).tolist(), trimmed=False))
    providers = [short_name(kernel.provider) for kernel in kernels if kernel.provider]
    busy_us, run_us = (float(np.median(us[runs])) for us in (trace.busy_us, trace.run_us))
    left_out = f"{warm_up} left out as warm-up" if warm_up else "which includes warm-up"
    note = (
        f"From a trace of {counted(len(case_runs), 'run')}, {left_out}. Kernel times are means, "
        f"and include the profiler's own cost. A profiled run took {run_us / 1e3:.4g} ms; for true "
        "latency, profile the model itself."
    )
    return Measurement(
        Case(path.stem, min(providers, key=is_cpu, default=None), **_sizes(trace, kernels)),
        Status.OK,
        notes=[note],
        kernels=kernel_records(tracing, _mapped(tracing, path, model) if model else None, {}),
        timing=classify_timing(kernels, busy_us, run_us),
    )


def _sizes(trace: Trace, kernels: list[TracedKernel]) -> dict[str, Any]:
    """Infer the `batch` and `dims` of a `Case` from the input shapes of its traced `kernels`.

    They are read from the first kernel input whose shape differs between the runs of the trace.
    """
    for index, kernel in enumerate(kernels if trace.in_run else ()):
        others = [traced[index].inputs for traced in trace.in_run.values()]
        for at, (_, shape) in enumerate(kernel.inputs):
            shapes = [inputs[at][1] if at < len(inputs) else [] for inputs in others]
            axes = [a for a, n in enumerate(shape) if any(s[a : a + 1] != [n] for s in shapes)]
            if axes:
                dims = tuple((f"axis {axis}", shape[axis]) for axis in axes if axis)
                return {"batch": shape[0] or None if axes[0] == 0 else None, "dims": dims}
    return {}


def _warm_up(runs_us: Floats) -> int:
    """Return how many of a trace's first runs were still warming up."""
    first = min(1, len(runs_us) - 1)
    usual_us = np.median(runs_us[first:])
    while first < len(runs_us) // 2 and runs_us[first] > WARM * usual_us:
        first += 1
    return first
