"""Latency that differs between the user's samples.

Finds: A sample that steadily takes 1.25 times as long as another, and the operator that grows most.
Why it is slow: The work depends on the shape or on the values of the input.
Example: A detector whose NonMaxSuppression takes longer on a crowded image.
"""

from collections.abc import Iterator

from onnxprof.bench.number_format import number
from onnxprof.profiler.diagnostic import Finding, Role, TimingDiagnostic
from onnxprof.profiler.samples import contrast
from onnxprof.profiler.tables import Tables


def _samples_differ(tables: Tables, index: int) -> Iterator[Finding]:
    if not (extremes := contrast(tables, index)):
        return
    quick, slow = extremes.quickest, extremes.slowest
    same = quick["shapes"] == slow["shapes"]
    ends = []
    for row in (quick, slow):
        label = row["sample"] if same else f"{row['sample']}, {row['shapes']}"
        ends.append(f"{number(row['latency_ms'])} ms ({label})")
    text = f"Calls take from {ends[0]} to {ends[1]}"
    text += ", though their shapes are the same." if same else "."
    if len(added := extremes.kernels.groupby("op_type")["added_ms"].sum()):
        op_type = str(added.idxmax())
        rows = extremes.kernels[extremes.kernels["op_type"] == op_type]
        before, after = (number(rows[name].sum()) for name in ("quickest_ms", "slowest_ms"))
        worst = rows["layer"].iloc[0]
        text += (
            f" {op_type} grows from {before} to {after} ms, with the largest increase in {worst}."
        )
    added_ms = max(extremes.mean_ms - quick["latency_ms"], 0)
    yield Finding(added_ms, text, list(extremes.kernels["layer"][:1]))


DIAGNOSTICS = [TimingDiagnostic("samples_differ", _samples_differ, role=Role.DESCRIPTION)]
