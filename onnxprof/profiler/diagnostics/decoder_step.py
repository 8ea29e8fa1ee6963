"""What limits a decoder's step: reading the weights, and the head.

Finds: `weight_bandwidth` reports how near a step with 20 MB of weights or more is to the peak
memory bandwidth, and what 8-bit weights would gain. `head` reports the last MatMul, if it takes at
least 5% of a step. With `--generate`, both are ranked by their total over all the steps.
Why it is slow: A step reads every weight to compute one token, so memory sets its speed.
Example: A language model in fp32 that generates at batch 1.
"""

from collections.abc import Iterator
from typing import Any

import pandas as pd

from onnxprof.bench.number_format import number, percent
from onnxprof.graph.op_types import family
from onnxprof.profiler.diagnostic import WORTHWHILE, Finding, TimingDiagnostic
from onnxprof.profiler.kernel_rows import slowest_layers
from onnxprof.profiler.roofline import peak_for
from onnxprof.profiler.tables import Tables, title

# Weights smaller than this stay in a cache, where main memory's speed says nothing.
MIN_WEIGHT_BYTES = 20e6
BITS = {"fp32": 32, "fp16": 16}


def _matmuls(tables: Tables, index: int) -> pd.DataFrame:
    """Return the kernel table's rows for MatMuls with weights. Only a decode-phase case has any."""
    kernels = tables.kernels_of[index]
    has_weights = kernels["op_type"].map(family).eq("MatMul") & (kernels["parameter_bytes"] > 0)
    return kernels[has_weights & (tables.measured[index].phase == "decode")]


def _weight_bandwidth(tables: Tables, index: int) -> Iterator[Finding]:
    rows, measurement = _matmuls(tables, index), tables.measurements[index]
    size, time_ms, share = (rows[name].sum() for name in ("parameter_bytes", "time_ms", "share"))
    peak = peak_for(tables.recording.peaks, measurement)
    if not peak or size < MIN_WEIGHT_BYTES:
        return
    rate = size / time_ms / 1e6
    text = (
        f"A decoding step reads {number(size / 1e6)} MB of weights in {number(time_ms)} ms "
        f"({percent(share)}). That is {number(rate)} GB/s, or "
        f"{percent(rate / peak.gb_per_s)} of this machine's measured peak bandwidth."
    )
    if bits := BITS.get(measurement.case.precision or ""):
        gain = 1 / (1 - share * (1 - 8 / bits))
        text += (
            f" At the same read rate, 8-bit weights would make the step {number(gain, 2)}× as fast."
        )
    yield Finding(time_ms, text, slowest_layers(rows))


def _head(tables: Tables, index: int) -> Iterator[Finding]:
    head: Any = next(_matmuls(tables, index).tail(1).itertuples(), None)
    outputs = head and tables.measurements[index].kernels[head.Index].outputs
    if not (outputs and outputs[0][1] and head.share >= WORTHWHILE):
        return
    text = (
        f"The language-model head, {title(head)}, takes {number(head.time_ms)} ms "
        f"({percent(head.share)}) of a step. It reads {number(head.parameter_bytes / 1e6)} MB of "
        f"weights to score {outputs[0][1][-1]:,} tokens."
    )
    yield Finding(head.time_ms, text, [title(head)])


DIAGNOSTICS = [
    TimingDiagnostic("weight_bandwidth", _weight_bandwidth, fix="weights_8bit", lossy=True),
    TimingDiagnostic("head", _head, fix="weights_8bit", lossy=True),
]
