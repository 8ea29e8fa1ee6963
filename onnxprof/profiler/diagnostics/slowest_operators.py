"""The operator type that takes the most time, and the one furthest below the machine's peak speed.

Finds: `dominant` reports an operator type that takes over half of a call. `under_ceiling` reports
kernels that reach under 40% of the peak compute or bandwidth, if running at the peak would save at
least 5% of a call. Neither names a cause, so neither is listed first if another finding does.
Why it is slow: A kernel near the peak simply has much work to do. One far below the peak is badly
suited to its shapes.
Example: Conv dominates a ResNet, and the depthwise convolutions of a MobileNet are under the peak.
"""

from typing import Any

from onnxprof.bench.number_format import number, percent
from onnxprof.graph.op_types import is_heavy, is_integer
from onnxprof.profiler.diagnostic import WORTHWHILE, Finding, Role, TimingDiagnostic
from onnxprof.profiler.experiments import no_gain_text
from onnxprof.profiler.kernel_rows import (
    TINY_MS,
    cost_text,
    is_mostly,
    lacks_int8_kernels,
    slowest_layers,
)
from onnxprof.profiler.tables import Tables, title
from onnxprof.profiler.tune_command import tune_command
from onnxprof.text import counted

# A kernel under the first share of the peak is slow. From the second, little can be gained.
UNDER_PEAK, NEAR_PEAK = 0.4, 0.6


def _under_peak(tables: Tables, index: int) -> Finding | None:
    kernels = tables.kernels_of[index]
    slow = kernels[(kernels["ceiling_share"] < UNDER_PEAK) & (kernels["origin"] == "model")]
    slow = slow[slow["time_ms"] >= TINY_MS * slow["calls"]]
    if slow.empty or lacks_int8_kernels(tables.timed[index]):
        return None
    rows = slow[slow["op_type"] == slow.groupby("op_type")["lost_ms"].sum().idxmax()]
    lost_ms = rows["lost_ms"].sum()
    if lost_ms < WORTHWHILE * kernels["time_ms"].sum():
        return None
    worst: Any = next(rows.nlargest(1, "lost_ms").itertuples())
    others = f" With {counted(len(rows) - 1, 'more such kernel')} it" if len(rows) > 1 else " It"
    text = (
        f"{title(worst)} ({worst.op_type}) reaches {percent(worst.ceiling_share)} of the measured "
        f"{worst.bound} ceiling.{others} loses {number(lost_ms)} ms against that ceiling."
    )
    layers = slowest_layers(rows)
    text += no_gain_text(tables.measurements[index].experiments, layers[0])
    return Finding(lost_ms, text, layers)


def _dominant(tables: Tables, index: int) -> Finding | None:
    kernels = tables.kernels_of[index]
    op_type = str(kernels.groupby("op_type")["time_ms"].sum().idxmax())
    rows = kernels[kernels["op_type"] == op_type]
    if not rows["share"].sum() > 0.5 or op_type == "Partition":
        return None
    slowest: Any = next(rows.nlargest(1, "time_ms").itertuples())
    level = int((slowest.time_ms - rows["time_ms"] < slowest.spread_ms).sum())
    tie = f" ({level - 1} more within its spread)" if level > 1 else ""
    text = f"{op_type} takes {cost_text(rows)}"
    if rows["lost_ms"].notna().all():
        reached = 1 - rows["lost_ms"].sum() / rows["time_ms"].sum()
        if reached >= NEAR_PEAK:
            # A kernel that beats the peak loses nothing, so `reached` stops at 1.
            height = f"{percent(reached)} of" if reached < 1 else "or above"
            bound = "memory" if is_mostly(rows, rows["bound"] == "memory") else "compute"
            text += f", and runs at {height} the measured {bound} ceiling"
    text += f". The slowest {op_type} is {title(slowest)}{tie}."
    layers, other = slowest_layers(rows), _under_peak(tables, index)
    if not other or other.layers[0] != layers[0]:
        text += no_gain_text(tables.measurements[index].experiments, layers[0])
    is_float = tables.measured[index].precision == "fp32" and not is_integer(op_type)
    command = tune_command(tables, index, lossy=True) if is_float and is_heavy(op_type) else ""
    return Finding(rows["time_ms"].sum(), text, layers, command=command)


DIAGNOSTICS = [
    TimingDiagnostic("under_ceiling", _under_peak, role=Role.DESCRIPTION),
    TimingDiagnostic("dominant", _dominant, role=Role.DESCRIPTION),
]
