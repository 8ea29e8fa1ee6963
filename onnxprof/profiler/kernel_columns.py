"""Derives columns of the table of kernels from a kernel's record, or from another case's table."""

from typing import Any

import pandas as pd
from msgspec.structs import asdict

from onnxprof.profiler.kernel_text import computed_types, shape_text, shapes_of
from onnxprof.profiler.kinds import kind_of_operator
from onnxprof.profiler.roofline import arithmetic, resolved_ms
from onnxprof.results.measurement import Kernel


def kernel_row(kernel: Kernel) -> dict[str, Any]:
    inputs, outputs = shapes_of(kernel)
    line, code = kernel.source_lines[0] if kernel.source_lines else (None, None)
    implementation = kernel.implementation or kernel.inferred_implementation
    moved = (kernel.read_bytes, kernel.written_bytes)
    return {
        # Most columns are a field of the same name. `table` drops the other fields.
        **asdict(kernel),
        **{name: getattr(kernel, name) or None for name in ("module", "within", "caused_by")},
        "kind": kernel.kind or kind_of_operator(kernel.op_type),
        "shape": shape_text(kernel) or None,
        "input_shapes": inputs,
        "output_shapes": outputs,
        "source": line,
        "source_code": code or None,
        "implementation": implementation or None,
        "implementation_inferred": not kernel.implementation if implementation else None,
        "implementation_note": kernel.implementation_note or None,
        "kernel": kernel.name,
        "bytes": None if None in moved else sum(filter(None, moved)),
        "arithmetic": arithmetic(kernel),
        "live_mb": None if kernel.live_bytes is None else kernel.live_bytes / 1e6,
        "pattern": " + ".join(dict.fromkeys(computed_types(kernel)))
        or f"{kernel.op_type} ({kernel.origin})",
    }


def speedups(before: pd.DataFrame, after: pd.DataFrame) -> "pd.Series[float]":
    """Return how many times as fast each kernel is in one case as the same kernel in another."""

    def times_ms(kernels: pd.DataFrame) -> "pd.Series[float]":
        # The runtime's own names can change from one session to the next.
        parts = [kernels["layers"].str[0], *(kernels[x] for x in ("op_type", "caused_by", "shape"))]
        keys = pd.Series(list(map(repr, zip(*parts, strict=True))))
        index = pd.MultiIndex.from_arrays([keys, keys.groupby(keys).cumcount()])
        return resolved_ms(kernels).set_axis(index)

    after_ms = times_ms(after)
    return (times_ms(before).reindex(after_ms.index) / after_ms).set_axis(after.index)
