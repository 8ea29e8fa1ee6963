"""Time that goes on converting layouts and types.

Finds: Casts, quantize and dequantize kernels, and inserted reorders, from 5% of a call.
Why it is slow: Each conversion is a pass over a whole tensor that computes nothing.
Example: A small CNN in which the layout changes before and after every convolution.
"""

from onnxprof.graph.op_types import COPIES, TYPE_CHANGES
from onnxprof.profiler.diagnostic import WORTHWHILE, Finding, Role, TimingDiagnostic
from onnxprof.profiler.kernel_rows import (
    cost_text,
    is_mostly,
    lacks_int8_kernels,
    slowest_layers,
    types_text,
)
from onnxprof.profiler.tables import Tables


def _conversions(tables: Tables, index: int) -> Finding | None:
    kernels, case = tables.kernels_of[index], tables.timed[index]
    rows = kernels[(kernels["origin"] == "inserted") | kernels["op_type"].isin(TYPE_CHANGES)]
    rows = rows[~rows["op_type"].isin(COPIES | {"Partition"})]
    if rows["share"].sum() < WORTHWHILE:
        return None
    text = f"Layout and type conversions ({types_text(rows)}) cost {cost_text(rows)}."
    if lacks_int8_kernels(case) and is_mostly(rows, rows["op_type"].isin(TYPE_CHANGES)):
        text += " This provider computes the layers between them in float."
    return Finding(rows["time_ms"].sum(), text, slowest_layers(rows))


DIAGNOSTICS = [TimingDiagnostic("conversions", _conversions, role=Role.DESCRIPTION)]
