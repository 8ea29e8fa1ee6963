"""Makes a recording from a file that onnxprof did not write: a runtime's trace or a Caffe2 log."""

import re
import tempfile
from pathlib import Path

import numpy as np

from onnxprof.attribution.kernels import kernel_records, place_kernels
from onnxprof.errors import InputError
from onnxprof.measure.case_workers import Tracing
from onnxprof.measure.providers import short_name
from onnxprof.measure.timing import judge_timing
from onnxprof.measure.trace import Trace, read_trace
from onnxprof.model.model import open_model
from onnxprof.results.case import Case
from onnxprof.results.recording import Kernel, Measurement, Recording, Source, Turn, new_recording
from onnxprof.results.storage import SIGNATURE, read_recording
from onnxprof.text import counted

MAX_LOG_BYTES = 100_000_000
# A trace's runs are averaged in up to this many equal stretches, which gives each kernel a spread.
STRETCHES = 12
# Leading runs this much slower than the median are still warming up.
WARM = 1.25
_NUMBER = r"(\d*\.?\d+(?:e[-+]?\d+)?)"
_BATCH = re.compile(r"batch[ _]size\s*[=:]\s*(\d+)", re.IGNORECASE)
_MAIN_RUN = re.compile(rf"Milliseconds\s+per\s+iter:\s*{_NUMBER}\.?(\s|$)", re.IGNORECASE)
_OPERATOR = re.compile(rf"Operator\s+#\d+\s+\((.*),\s*(\w+)\)\s+{_NUMBER}\s*ms/iter", re.IGNORECASE)


def is_saved_result(path: Path) -> bool:
    if not path.is_file():
        return path.is_dir()
    with path.open("rb") as file:
        head = file.read(256)
    return SIGNATURE in head or path.name == "profile.json"


def open_any(path: Path, model: Path | None = None) -> Recording:
    """A saved result, a trace or a log, told apart by content."""
    try:
        if not path.exists() or is_saved_result(path):
            return read_recording(path)
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            head = file.read(256)
        if re.match(r"\s*\[\s*[{\]]", head):
            return _from_trace(path, model)
        return read_recording(path) if head.lstrip().startswith("{") else _from_caffe2(path)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from error


def _from_trace(path: Path, model: Path | None) -> Recording:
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
    attributed = None
    if model:
        with tempfile.TemporaryDirectory() as scratch:
            graph = open_model(model, model.stem, Path(scratch)).graph
        attributed = place_kernels(graph, tracing, None)
        if not any(placed.placement.layers for placed in attributed.placed):
            raise InputError(
                f"No kernel of {path} is named after a layer of {model}. Give the model that was "
                "traced, or leave out --model."
            )
    providers = [short_name(kernel.provider) for kernel in trace.kernels if kernel.provider]
    provider = next((name for name in providers if name != "cpu"), "cpu" if providers else None)
    measurement = Measurement(Case(path.stem, provider), "ok")
    measurement.kernels = kernel_records(tracing, attributed, {})
    busy_us, run_us = (float(np.median(each[runs])) for each in (trace.busy_us, trace.run_us))
    measurement.timing = judge_timing(trace.kernels, busy_us, run_us, blocking=False)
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


def _warm_runs(trace: Trace) -> range:
    count = len(trace.run_us)
    first = min(1, count - 1)
    usual_us = np.median(trace.run_us[first:])
    while first < count // 2 and trace.run_us[first] > WARM * usual_us:
        first += 1
    return range(first, count)


def _from_caffe2(path: Path) -> Recording:
    if path.stat().st_size > MAX_LOG_BYTES:
        raise InputError(
            f"{path} is not a result or a trace, and is over 100 MB, the limit for a log."
        )
    measurements: list[Measurement] = []
    batch = None
    lines = path.read_text(encoding="utf-8-sig", errors="replace").splitlines()
    for number, line in enumerate(lines, 1):
        if found := _BATCH.search(line):
            batch = int(found[1]) or None
        elif (found := _MAIN_RUN.search(line)) and float(found[1]) > 0:
            turns = [Turn(0, 0.0, [float(found[1])])]
            case = Case(path.stem, batch=batch)
            measurements.append(
                Measurement(case, "ok", group=len(measurements), turns=turns, timing="host")
            )
        elif (found := _OPERATOR.search(line)) and measurements:
            name, op_type, time_ms = found.groups()
            kernel = Kernel(name, op_type, [float(time_ms) * 1e3], None, "model", [name], [op_type])
            measurements[-1].kernels.append(kernel)
        elif re.search(r"Operator\s+#\d|Milliseconds\s+per\s+iter", line, re.IGNORECASE):
            raise InputError(
                f"{path}, line {number}, is cut off, changed, or has no 'Main run finished' line "
                "before it. Give the log as Caffe2 wrote it."
            )
    if not measurements:
        raise InputError(
            f"{path} is not a saved result, an ONNX Runtime trace or a Caffe2 benchmark log. "
            "To profile a model, leave out 'report'."
        )
    recording = new_recording("profile")
    recording.measured_by, recording.measurements = "caffe2", measurements
    recording.sources = [Source(path.stem, str(path))]
    recording.note("From a Caffe2 log, which gives one mean for each figure and so no intervals.")
    return recording
