"""Calibrates what the profiler adds to each node, on chains of nodes that do next to nothing.

The profiler formats every input and output shape inside a node's duration. So there are two
chains: one with few dimensions to format, and one with many.
"""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx

from onnxprof.graph.builder import Array, GraphBuilder
from onnxprof.results.measurement import ProfilerOverhead
from onnxprof.runtime.timers.trace import Averages, Trace
from onnxprof.runtime.workers.script.arrays import save_arrays

CHAIN_NODES = 32
CALLS_PER_TURN = 8
# Tensors plus dimensions that the profiler formats for a node of each chain.
SMALL_ITEMS, LARGE_ITEMS = 4, 15


@dataclass(frozen=True)
class ModelFiles:
    model: Path
    inputs: Path


def written(folder: Path, model: onnx.ModelProto, inputs: dict[str, Array]) -> ModelFiles:
    files = ModelFiles(folder / "model.onnx", folder / "inputs.npz")
    folder.mkdir(exist_ok=True)
    onnx.save(model, files.model)
    save_arrays(files.inputs, inputs)
    return files


def write_overhead_model(scratch: Path) -> ModelFiles:
    builder = GraphBuilder()
    small, large = (builder.input(np.ones(shape, np.float32)) for shape in ([1], [1, 1, 1, 1]))
    first = large
    for _ in range(CHAIN_NODES):
        small, large = builder.node("Abs", small), builder.node("Sub", large, first)
    model = builder.model(dict.fromkeys([small, large], np.float32))
    return written(scratch / "probe", model, builder.inputs)


def calibrate(
    trace: Trace, plain_ms: float, wanted: dict[int, tuple[int, int]], model: Averages
) -> list[ProfilerOverhead]:
    """The profiler's cost in each turn: a profiled node's duration less its unprofiled time.

    `wanted` has the round and the restart of each turn to calibrate, by its position in the trace.
    """
    if not wanted:
        return []
    turns = [range(i * CALLS_PER_TURN, (i + 1) * CALLS_PER_TURN) for i in wanted]
    chain = trace.average(turns)
    true_us = plain_ms * 1e3 / (2 * CHAIN_NODES)
    small = np.array([kernel.op_type == "Abs" for kernel in trace.kernels])
    return [
        ProfilerOverhead(
            round=number,
            restart=restart,
            small_us=round(max(float(row[small].mean()) - true_us, 0.0), 3),
            large_us=round(max(float(row[~small].mean()) - true_us, 0.0), 3),
            gap_us=round(float(gap_us), 3),
            model_gap_us=round(float(model_gap_us), 3),
            body_gap_us=round(float(body_gap_us), 3),
        )
        for (number, restart), row, gap_us, model_gap_us, body_gap_us in zip(
            wanted.values(),
            chain.self_us,
            chain.gap_us,
            model.gap_us,
            model.body_gap_us,
            strict=True,
        )
    ]
