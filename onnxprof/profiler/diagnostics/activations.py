"""Activations that take far more memory than the weights.

Finds: Peak activation memory of at least 100 MB and at least 4 times the size of the weights.
The finding also names a skip connection that is alive at the peak.
Why it is slow: Tensors this large do not fit in the cache, and they limit the batch size.
Example: A U-Net on a large image, which holds its first feature map until its last layer.
"""

import math
from collections.abc import Iterator

from onnxprof.bench.number_format import number
from onnxprof.profiler.diagnostic import Finding, TimingDiagnostic
from onnxprof.profiler.memory import peak_text
from onnxprof.profiler.tables import Tables

# Activations are a finding from this size, and this many times that of the weights.
LARGE_MB, OVER_WEIGHTS = 100.0, 4


def _activations(tables: Tables, index: int) -> Iterator[Finding]:
    row, measurement = tables.cases.iloc[index], tables.measurements[index]
    if not row["activations_mb"] >= max(LARGE_MB, OVER_WEIGHTS * row["weights_mb"]):
        return
    text = (
        f"Its activations take {number(row['activations_mb'])} MB, beside "
        f"{number(row['weights_mb'])} MB of weights. {peak_text(measurement)}"
    )
    yield Finding(math.nan, text, [tensor.layer for tensor in measurement.alive])


DIAGNOSTICS = [TimingDiagnostic("activations", _activations)]
