"""Activations that take far more memory than the weights."""

import math

from onnxprof.bench.number_format import number
from onnxprof.profiler.diagnostic import Finding, TimingDiagnostic
from onnxprof.profiler.memory import peak_text
from onnxprof.profiler.tables import Tables

# Activations are a finding from this size, and this many times that of the weights.
LARGE_MB, OVER_WEIGHTS = 100.0, 4


def _activations(tables: Tables, index: int) -> Finding | None:
    row, measurement = tables.cases.iloc[index], tables.measurements[index]
    if not row["activations_mb"] >= max(LARGE_MB, OVER_WEIGHTS * row["weights_mb"]):
        return None
    text = (
        f"Its activations take {number(row['activations_mb'])} MB, beside "
        f"{number(row['weights_mb'])} MB of weights. {peak_text(measurement)}"
    )
    return Finding(math.nan, text, [each.layer for each in measurement.alive])


DIAGNOSTICS = [TimingDiagnostic("activations", _activations)]
