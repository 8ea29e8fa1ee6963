"""Many small kernels, and the loop or the repeated subgraph that they make up.

Finds: `loop` reports a loop of 8 steps or more, with what its body spends the time on. `copies`
reports 16 or more copies of a subgraph of small kernels. Either must take at least 25% of a call.
`tiny_kernels` reports 50 or more other kernel calls of under 10 µs, if they take at least 10%.
`merge_copies` reports 4 or more copies side by side, if batching them saves 3% in an experiment.
Why it is slow: Dispatching such a kernel costs about as much as its arithmetic.
Example: A model that applies a small network to each of 30 frequency bands separately.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import pandas as pd

from onnxprof.bench.number_format import number, percent
from onnxprof.graph.graph import LOOPS
from onnxprof.profiler.diagnostic import (
    WORTHWHILE,
    ExperimentDiagnostic,
    Finding,
    Role,
    TimingDiagnostic,
)
from onnxprof.profiler.kernel_rows import (
    TINY_MS,
    cost_text,
    example_text,
    is_mostly,
    kind_text,
    slowest_layers,
    types_text,
)
from onnxprof.profiler.model_context import in_body, loop_steps
from onnxprof.profiler.tables import Tables
from onnxprof.text import counted, some

# A loop with fewer steps, or a subgraph with fewer copies, is not what makes kernels many.
MIN_STEPS, MIN_COPIES = 8, 16
# A loop or a repeated subgraph is a finding from this share. Its kernels are small if they take
# less than this.
STRUCTURE_SHARE, STEP_MS = 0.25, 0.015
# Any model has a few tiny kernels.
MANY_KERNELS = 50
# The description of a loop or a repeated subgraph, and its rows in the table of kernels.
_Structure = tuple[str, pd.DataFrame]
_Finder = Callable[[Tables, int], _Structure | None]


def _slowest_loop(tables: Tables, index: int) -> _Structure | None:
    kernels, rows = tables.measurements[index].kernels, tables.kernels_of[index]
    loops = []
    for loop in (kernel for kernel in kernels if kernel.op_type in LOOPS):
        name = loop.main_layer
        body = [in_body(kernel, name) for kernel in kernels]
        if (steps := loop_steps(kernels, name)) >= MIN_STEPS:
            size = counted(sum(body), "kernel")
            words = f"The {loop.op_type} {name} runs {steps:,.0f} steps of {size}"
            loops.append((words, rows[[in_body(k, name) or k is loop for k in kernels]]))
    return max(loops, key=lambda structure: structure[1]["time_ms"].sum(), default=None)


def _repeated_subgraph(tables: Tables, index: int) -> _Structure | None:
    """Find copies of a subgraph by their kernels, whose types and shapes recur in each copy."""
    kernels = tables.measurements[index].kernels
    kinds: list[Any] = [(k.op_type, repr(k.outputs)) if not k.within else None for k in kernels]
    counts = {kind: n for kind, n in Counter(kinds).items() if kind and n >= MIN_COPIES}

    def repeated(count: int) -> dict[Any, int]:
        # The first copy and the last can lack a kernel.
        times = {kind: round(n / count) for kind, n in counts.items()}
        return {kind: k for kind, k in times.items() if k and abs(counts[kind] - k * count) <= k}

    if not counts:
        return None
    count = max(sorted(counts.values()), key=lambda n: sum(map(counts.__getitem__, repeated(n))))
    per_copy = repeated(count)
    words = (
        f"The model runs {counted(sum(per_copy.values()), 'kernel')} of the same types and shapes "
        f"({some(op for op, _ in per_copy)}) {count:,} times each, which suggests copies of one "
        "subgraph"
    )
    return words, tables.kernels_of[index][[kind in per_copy for kind in kinds]]


def _of_structure(find: _Finder, tables: Tables, index: int) -> Iterator[Finding]:
    """Yield a finding on a loop or a repeated subgraph, with what it spends its time on."""
    if not (structure := find(tables, index)):
        return
    words, rows = structure
    # A loop's own time is what it spends between its steps.
    small = (rows["time_ms"] < STEP_MS * rows["calls"]) | rows["op_type"].isin(LOOPS)
    is_loop, is_small = rows["op_type"].isin(LOOPS).any(), is_mostly(rows, small)
    if rows["share"].sum() < STRUCTURE_SHARE or not (is_small or is_loop):
        return
    kernel_us = number(1e3 * rows["time_ms"].sum() / rows["calls"].sum(), 2)
    text = f"{words}. That takes {cost_text(rows)}, or {kernel_us} µs per kernel."
    if is_loop:
        text += f" {_body_text(rows)}"
    # Where the steps are large, only their own overhead is the loop's fault.
    yield Finding(rows["time_ms"][small | is_small].sum(), text, slowest_layers(rows))


def _body_text(rows: pd.DataFrame) -> str:
    body = rows[~rows["op_type"].isin(LOOPS)]
    shares = body.groupby("kind")["time_ms"].sum().nlargest(3) / rows["time_ms"].sum()
    kinds = ", ".join(
        f"{percent(share)} on {kind_text(str(kind), body)}" for kind, share in shares.items()
    )
    return f"Its body spends {kinds}. {example_text(body)}" if len(body) else ""


def _tiny_kernels(tables: Tables, index: int) -> Iterator[Finding]:
    """Report the tiny kernels that no loop or repeated subgraph accounts for."""
    kernels = tables.kernels_of[index]
    rows = kernels[kernels["time_ms"] < TINY_MS * kernels["calls"]]
    structures = _slowest_loop(tables, index), _repeated_subgraph(tables, index)
    for _, inside in filter(None, structures):
        if inside["share"].sum() >= STRUCTURE_SHARE:
            rows = rows.drop(inside.index, errors="ignore")
    calls = round(rows["calls"].sum())
    if calls < MANY_KERNELS or rows["share"].sum() < 2 * WORTHWHILE:
        return
    text = (
        f"{calls:,} kernel calls of under {TINY_MS * 1e3:g} µs each ({types_text(rows)}) add up to "
        f"{cost_text(rows)}."
    )
    yield Finding(rows["time_ms"].sum(), text, slowest_layers(rows))


DIAGNOSTICS = [
    TimingDiagnostic("loop", partial(_of_structure, _slowest_loop), role=Role.DESCRIPTION),
    TimingDiagnostic("copies", partial(_of_structure, _repeated_subgraph), role=Role.DESCRIPTION),
    TimingDiagnostic("tiny_kernels", _tiny_kernels, role=Role.DESCRIPTION),
    ExperimentDiagnostic(
        "merge_copies",
        "{detail} are independent of each other, and each runs separately",
        "Merging them into one batch gives the same outputs.",
        fix="merge_copies",
    ),
]
