"""Makes a recording from a trace that ONNX Runtime wrote for another program."""

import tempfile
from pathlib import Path

import numpy as np

from onnxprof.attribution.kernels import Attributed, kernel_records, place_kernels
from onnxprof.errors import InputError
from onnxprof.measure.providers import is_cpu, short_name
from onnxprof.measure.timing import judge_timing
from onnxprof.measure.trace import Trace, Tracing
from onnxprof.measure.trace_reader import read_trace
from onnxprof.model.model import open_model
from onnxprof.results.case import Case
from onnxprof.results.recording import Measurement, Recording, Source, Status, new_recording
from onnxprof.text import counted

# A trace's runs are averaged in up to this many equal stretches, which gives each kernel a spread.
STRETCHES = 12
# Leading runs this much slower than the median are still warming up.
WARM = 1.25


def from_trace(path: Path, model: Path | None) -> Recording:
    trace = read_trace(path)
    if not trace.kernels:
        raise InputError(
            f"{path} holds no complete inference run with node events. Call run() at least once "
            "before end_profiling()."
        )
    recording = new_recording("profile")
    recording.measured_by = "trace"
    recording.sources = [Source(path.stem, str(path), str(model or ""))]
    runs = _warm_runs(trace)
    count = next(n for n in range(STRETCHES, 0, -1) if len(runs) % n == 0)
    stretches = [runs[i : i + len(runs) // count] for i in range(0, len(runs), len(runs) // count)]
    tracing = Tracing(trace.kernels, trace.average(stretches, trimmed=False))
    providers = [short_name(kernel.provider) for kernel in trace.kernels if kernel.provider]
    busy_us, run_us = (float(np.median(each[runs])) for each in (trace.busy_us, trace.run_us))
    measurement = Measurement(
        Case(path.stem, min(providers, key=is_cpu, default=None)),
        Status.OK,
        kernels=kernel_records(tracing, _attributed(tracing, path, model) if model else None, {}),
        timing=judge_timing(trace.kernels, busy_us, run_us, blocking=False),
    )
    recording.measurements = [measurement]
    left_out = f"{runs.start} left out as warm-up" if runs.start else "which includes warm-up"
    recording.note(
        f"From a trace of {counted(len(trace.run_us), 'run')}, {left_out}. Kernel times are means "
        "and are uncorrected: they include the profiler's own cost. A profiled run took "
        f"{run_us / 1e3:.4g} ms; for true latency, profile the model itself."
    )
    if trace.truncated:
        recording.note("The trace is truncated. Only its complete runs are counted.")
    if not model:
        recording.note("Kernels have the runtime's names. To find their layers, add --model FILE.")
    return recording


def _attributed(tracing: Tracing, path: Path, model: Path) -> Attributed:
    with tempfile.TemporaryDirectory() as scratch:
        graph = open_model(model, model.stem, Path(scratch)).graph
    attributed = place_kernels(graph, tracing)
    if not any(placed.placement.layers for placed in attributed.placed):
        raise InputError(
            f"No kernel of {path} is named after a layer of {model}. Give the model that was "
            "traced, or leave out --model."
        )
    return attributed


def _warm_runs(trace: Trace) -> range:
    count = len(trace.run_us)
    first = min(1, count - 1)
    usual_us = np.median(trace.run_us[first:])
    while first < count // 2 and trace.run_us[first] > WARM * usual_us:
        first += 1
    return range(first, count)
