"""Time spent converting layouts and types.

Finds: Casts, quantize and dequantize kernels, and inserted reorders. Reported when the affected
time is at least 5% of a call.
Why it is slow: Each conversion is a pass over a whole tensor that computes nothing.
Example: A small CNN in which the layout changes before and after every convolution.
"""

from collections.abc import Iterator

from onnxprof.graph.op_types import COPIES, TYPE_CHANGES
from onnxprof.profiler import kernel_rows
from onnxprof.profiler.blocks import titles
from onnxprof.profiler.diagnostic import WORTHWHILE, Finding, Role, TimingDiagnostic
from onnxprof.profiler.tables import Tables
from onnxprof.text import some


def _conversions(tables: Tables, index: int) -> Iterator[Finding]:
    kernels, case = tables.kernels_of[index], tables.timed[index]
    rows = kernels[(kernels["origin"] == "inserted") | kernels["op_type"].isin(TYPE_CHANGES)]
    rows = rows[~rows["op_type"].isin(COPIES | {"Partition"})]
    if rows["share"].sum() < WORTHWHILE:
        return
    types, cost = kernel_rows.types_text(rows), kernel_rows.cost_text(rows)
    text = f"Layout and type conversions ({types}) cost {cost}."
    changes_type = rows["op_type"].isin(TYPE_CHANGES)
    if kernel_rows.lacks_int8_kernels(case) and kernel_rows.is_mostly(rows, changes_type):
        text += " This provider computes the layers between them in float."
    elif len(causes_ms := rows.groupby("caused_by")["time_ms"].sum()):
        layers = kernels.assign(layer=titles(kernels)).drop_duplicates("layer").set_index("layer")
        causes_ms = causes_ms.sort_values(ascending=False)
        operators_ms = causes_ms.groupby(layers["operator"]).sum().sort_values(ascending=False)
        text += (
            " The runtime inserts them around layers that need another layout or type "
            f"({some(operators_ms.index)}). The layer that causes the most is {causes_ms.index[0]}."
        )
    yield Finding(rows["time_ms"].sum(), text, kernel_rows.slowest_layers(rows))


DIAGNOSTICS = [TimingDiagnostic("conversions", _conversions, role=Role.DESCRIPTION)]
