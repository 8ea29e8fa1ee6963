"""Makes a recording from the log of Caffe2's benchmark."""

import re
from pathlib import Path

from onnxprof.errors import InputError
from onnxprof.results.case import Case
from onnxprof.results.measurement import Kernel, Measurement, Status
from onnxprof.results.recording import ProfileRecording, Recording, Source
from onnxprof.results.turn import Turn
from onnxprof.runtime.timers.trace_events import open_trace

MAX_LOG_BYTES = 100_000_000
_NUMBER = r"(\d*\.?\d+(?:e[-+]?\d+)?)"
_BATCH = re.compile(r"batch[ _]size\s*[=:]\s*(\d+)", re.IGNORECASE)
_MAIN_RUN = re.compile(rf"Milliseconds\s+per\s+iter:\s*{_NUMBER}\.?\s", re.IGNORECASE)
_OPERATOR = re.compile(rf"Operator\s+#\d+\s+\((.*),\s*(\w+)\)\s+{_NUMBER}\s*ms/iter", re.IGNORECASE)


def from_caffe2(path: Path) -> Recording:
    with open_trace(path) as file:
        content = file.read(MAX_LOG_BYTES + 1)
    if len(content) > MAX_LOG_BYTES:
        raise InputError(
            f"{path} is not a result or a trace, and is over 100 MB, the limit for a log."
        )
    # For each main run: its batch, its time, and its operators.
    runs: list[tuple[int | None, float, list[Kernel]]] = []
    batch = None
    lines = content.decode("utf-8-sig", "replace").splitlines(keepends=True)
    for number, line in enumerate(lines, 1):
        if match := _BATCH.search(line):
            batch = int(match[1]) or None
        elif (match := _MAIN_RUN.search(line)) and float(match[1]) > 0:
            runs.append((batch, float(match[1]), []))
        elif (match := _OPERATOR.search(line)) and runs:
            name, op_type, time_ms = match.groups()
            kernel = Kernel(name, op_type, [float(time_ms) * 1e3], None, "model", [name], [op_type])
            runs[-1][2].append(kernel)
        elif re.search(r"Operator\s+#\d|Milliseconds\s+per\s+iter", line, re.IGNORECASE):
            raise InputError(
                f"{path}, line {number}, is cut off, changed, or has no 'Main run finished' line "
                "before it. Give the log as Caffe2 wrote it."
            )
    if not runs:
        raise InputError(
            f"{path} is not a saved result, an ONNX Runtime trace or a Caffe2 benchmark log, in "
            "UTF-8 and either plain or gzipped. To profile a model, leave out 'report'."
        )
    recording = ProfileRecording(measured_by="caffe2", sources=[Source(path.stem, str(path))])
    for group, (batch, main_ms, kernels) in enumerate(runs):
        case, turns = Case(path.stem, batch=batch), [Turn(0, 0.0, [main_ms])]
        recording.measurements.append(
            Measurement(case, Status.OK, group=group, turns=turns, timing="host", kernels=kernels)
        )
    recording.note(
        "These figures are from a Caffe2 log, which holds only means, so they have no confidence "
        "intervals."
    )
    return recording
