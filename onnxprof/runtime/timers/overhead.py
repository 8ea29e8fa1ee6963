"""Calibrates what the profiler adds to each node, on chains of nodes that do next to nothing.

The profiler formats every input and output shape inside a node's duration. So there are two
chains: one with few dimensions to format, and one with many.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx

from onnxprof.graph.builder import Array, GraphBuilder
from onnxprof.runtime.timers.trace import Trace
from onnxprof.runtime.workers.script.arrays import save_arrays

CHAIN_NODES = 32
CALLS_PER_TURN = 8
# Tensors plus dimensions that the profiler formats for a node of each chain.
SMALL_ITEMS, LARGE_ITEMS = 4, 15


class ModelFiles(NamedTuple):
    model: Path
    inputs: Path


def save_model(folder: Path, model: onnx.ModelProto, inputs: Mapping[str, Array]) -> ModelFiles:
    files = ModelFiles(folder / "model.onnx", folder / "inputs.npz")
    folder.mkdir(exist_ok=True)
    files.model.write_bytes(model.SerializeToString())
    save_arrays(files.inputs, inputs)
    return files


def write_overhead_model(scratch: Path) -> ModelFiles:
    builder = GraphBuilder()
    small, large = (builder.input(np.ones(shape, np.float32)) for shape in ([1], [1, 1, 1, 1]))
    first = large
    for _ in range(CHAIN_NODES):
        small, large = builder.node("Abs", small), builder.node("Sub", large, first)
    model = builder.model(dict.fromkeys([small, large], np.float32))
    return save_model(scratch / "overhead", model, builder.inputs)


def calibrate(trace: Trace, plain_ms: float, turn: int) -> dict[str, float]:
    """Measure the µs that profiling adds to a node, and return fields for `ProfilerOverhead`.

    `trace` profiles a calibration model of near-empty nodes, and `turn` is the index of the turn to
    use. `plain_ms` is the time of one call of that model without profiling.
    """
    chains = trace.average([range(turn * CALLS_PER_TURN, (turn + 1) * CALLS_PER_TURN)])
    added_us = chains.self_us[0] - plain_ms * 1e3 / (2 * CHAIN_NODES)
    is_small = np.array([kernel.op_type == "Abs" for kernel in trace.kernels])
    small_us, large_us = (max(added_us[nodes].mean(), 0.0) for nodes in (is_small, ~is_small))
    return {"small_us": small_us, "large_us": large_us, "gap_us": chains.gap_us[0]}
