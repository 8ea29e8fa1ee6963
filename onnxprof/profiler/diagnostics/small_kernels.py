"""Charges the time of many small kernels to the loop or the repeated subgraph that they make up."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd

from onnxprof.results.recording import Kernel
from onnxprof.text import counted, some

# A loop with fewer steps, or a subgraph with fewer copies, is not what makes kernels many.
LEAST_STEPS, LEAST_COPIES = 8, 16


@dataclass(frozen=True)
class Structure:
    words: str
    kernels: pd.DataFrame


def _in_body(kernel: Kernel, loop: str) -> bool:
    return kernel.within in (loop, f"{loop} (body)")


def loop_steps(kernels: Sequence[Kernel], loop: str) -> float:
    """In one call. It is 0 if the body's kernels were not timed."""
    return max((each.calls for each in kernels if _in_body(each, loop)), default=0)


def largest_loop(kernels: Sequence[Kernel], rows: pd.DataFrame) -> Structure | None:
    """`rows` is the table of the same kernels."""
    loops = []
    for kernel in (k for k in kernels if k.op_type in ("Loop", "Scan")):
        name = [*kernel.layers, kernel.name][0]
        body = [_in_body(each, name) for each in kernels]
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
