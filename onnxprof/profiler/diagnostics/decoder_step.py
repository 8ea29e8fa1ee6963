"""What limits a decoder's step: reading its weights, and its head."""

from collections.abc import Iterator
from typing import Any

from onnxprof.bench.number_format import number, percent
from onnxprof.graph.op_types import family
from onnxprof.profiler.diagnostics.old_findings import WORTHWHILE, Finding, where
from onnxprof.profiler.roofline import ceiling_for
from onnxprof.profiler.tables import Tables, title

# Weights smaller than this stay in a cache, where main memory's speed says nothing.
LEAST_WEIGHT_BYTES = 20e6
BITS = {"fp32": 32, "fp16": 16}


def decoding_findings(tables: Tables, index: int) -> Iterator[Finding]:
    kernels, measurement = tables.kernels_of[index], tables.measurements[index]
    rows = kernels[kernels["op_type"].map(family).eq("MatMul") & (kernels["parameter_bytes"] > 0)]
    if rows.empty:
        return
    size, time_ms, share = (rows[name].sum() for name in ("parameter_bytes", "time_ms", "share"))
    ceiling = ceiling_for(tables.recording.ceilings, measurement)
    if ceiling and size >= LEAST_WEIGHT_BYTES:
        rate = size / time_ms / 1e6
        text = (
            f"A step reads {number(size / 1e6)} MB of weights in {number(time_ms)} ms "
            f"({percent(share)}). That is {number(rate)} GB/s, or "
            f"{percent(rate / ceiling.gb_per_s)} of the measured memory bandwidth."
        )
        if bits := BITS.get(measurement.case.precision or ""):
            gain = 1 / (1 - share * (1 - 8 / bits))
            text += f" Read at that rate, 8-bit weights would make it {number(gain, 2)}× as fast."
        layers = list(map(title, rows.sort_values("time_ms", ascending=False).itertuples()))
        yield Finding("weight_bandwidth", time_ms, text, layers, index, where(tables, index))
    head: Any = next(rows.tail(1).itertuples())
    outputs = measurement.kernels[head.Index].outputs
    if head.share >= WORTHWHILE and outputs and outputs[0][1]:
        text = (
            f"The head, {title(head)}, takes {number(head.time_ms)} ms ({percent(head.share)}) of "
            f"a step. It reads {number(head.parameter_bytes / 1e6)} MB of weights to score "
            f"{outputs[0][1][-1]:,} tokens."
        )
        yield Finding("head", head.time_ms, text, [title(head)], index, where(tables, index))
