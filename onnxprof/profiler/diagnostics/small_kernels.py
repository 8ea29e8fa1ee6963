"""Charges the time of many small kernels to the loop or the repeated subgraph that they make up."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd

from onnxprof.bench.number_format import number
from onnxprof.graph.graph import LOOPS
from onnxprof.profiler.diagnostic import (
    WORTHWHILE,
    ExperimentDiagnostic,
    Finding,
    Role,
    TimingDiagnostic,
)
from onnxprof.profiler.kernel_rows import TINY_MS, cost_text, is_mostly, slowest_layers, types_text
from onnxprof.profiler.model_context import in_body, loop_steps
from onnxprof.profiler.tables import Tables
from onnxprof.results.measurement import Kernel
from onnxprof.text import counted, some

# A loop with fewer steps, or a subgraph with fewer copies, is not what makes kernels many.
LEAST_STEPS, LEAST_COPIES = 8, 16


@dataclass(frozen=True)
class Structure:
    words: str
    kernels: pd.DataFrame


def largest_loop(kernels: Sequence[Kernel], rows: pd.DataFrame) -> Structure | None:
    """`rows` is the table of the same kernels."""
    loops = []
    for kernel in (k for k in kernels if k.op_type in ("Loop", "Scan")):
        name = [*kernel.layers, kernel.name][0]
        body = [in_body(each, name) for each in kernels]
        if (steps := loop_steps(kernels, name)) >= LEAST_STEPS:
            words = (
                f"The {kernel.op_type} {name} runs {steps:,.0f} steps of "
                f"{counted(sum(body), 'kernel')} ({some(rows['op_type'][body])})"
            )
            loops.append(
                Structure(
                    words, rows[[x or k is kernel for x, k in zip(body, kernels, strict=True)]]
                )
            )
    return max(loops, key=lambda each: each.kernels["time_ms"].sum(), default=None)


def copies(kernels: Sequence[Kernel], rows: pd.DataFrame) -> Structure | None:
    """Kernels of one type and shape come once, or a few times, in each copy of a subgraph."""
    kinds: list[Any] = [(k.op_type, repr(k.outputs)) if not k.within else None for k in kernels]
    counts = {kind: n for kind, n in Counter(kinds).items() if kind and n >= LEAST_COPIES}

    def repeated(count: int) -> dict[Any, int]:
        # The first copy and the last can lack a kernel.
        times = {kind: round(n / count) for kind, n in counts.items()}
        return {kind: k for kind, k in times.items() if k and abs(counts[kind] - k * count) <= k}

    if not counts:
        return None
    count = max(sorted(counts.values()), key=lambda n: sum(map(counts.__getitem__, repeated(n))))
    each = repeated(count)
    words = (
        f"The model runs {counted(sum(each.values()), 'kernel')} of the same types and shapes "
        f"({some(op for op, _ in each)}) {count:,} times over, as copies of a subgraph do"
    )
    return Structure(words, rows[[kind in each for kind in kinds]])


MANY_KERNELS = 50
# A loop or a repeated subgraph is a finding from this share, if most of that is in kernels
# which take less than this.
STRUCTURE_SHARE, STEP_MS = 0.25, 0.015


def _of_structure(structure: Structure | None) -> Finding | None:
    """Where its kernels are large, they are the cause of its time, and it is not."""
    if not structure or (rows := structure.kernels)["share"].sum() < STRUCTURE_SHARE:
        return None
    # A loop's own time is what it spends between its steps.
    if not is_mostly(
        rows, (rows["time_ms"] < STEP_MS * rows["calls"]) | rows["op_type"].isin(LOOPS)
    ):
        return None
    each_us = number(1e3 * rows["time_ms"].sum() / rows["calls"].sum(), 2)
    text = f"{structure.words}. That takes {cost_text(rows)}, or {each_us} µs a kernel."
    return Finding(rows["time_ms"].sum(), text, slowest_layers(rows))


def _loop(tables: Tables, index: int) -> Finding | None:
    return _of_structure(largest_loop(tables.measurements[index].kernels, tables.kernels_of[index]))


def _copies(tables: Tables, index: int) -> Finding | None:
    return _of_structure(copies(tables.measurements[index].kernels, tables.kernels_of[index]))


def _tiny_kernels(tables: Tables, index: int) -> Finding | None:
    """Those that no loop or repeated subgraph accounts for."""
    kernels = tables.kernels_of[index]
    records = tables.measurements[index].kernels
    rows = kernels[kernels["time_ms"] < TINY_MS * kernels["calls"]]
    for structure in filter(None, (largest_loop(records, kernels), copies(records, kernels))):
        if structure.kernels["share"].sum() >= STRUCTURE_SHARE:
            rows = rows.drop(structure.kernels.index, errors="ignore")
    calls = round(rows["calls"].sum())
    if calls < MANY_KERNELS or rows["share"].sum() < 2 * WORTHWHILE:
        return None
    text = (
        f"{calls:,} kernel calls of under {TINY_MS * 1e3:g} µs each ({types_text(rows)}) add up to "
        f"{cost_text(rows)}."
    )
    return Finding(rows["time_ms"].sum(), text, slowest_layers(rows))


DIAGNOSTICS = [
    TimingDiagnostic("loop", _loop, role=Role.DESCRIPTION),
    TimingDiagnostic("copies", _copies, role=Role.DESCRIPTION),
    TimingDiagnostic("tiny_kernels", _tiny_kernels, role=Role.DESCRIPTION),
    ExperimentDiagnostic(
        "merge_copies",
        "{detail} stand side by side, and each runs by itself",
        "That gives the same outputs.",
        fix="merge_copies",
    ),
]
