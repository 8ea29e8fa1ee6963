"""Groups a case's kernels into regions: neighbors that form one operation, and their repeats."""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from itertools import groupby
from typing import Any

import pandas as pd

from onnxprof.graph.op_types import TYPE_CHANGES, is_heavy
from onnxprof.profiler.diagnostic import WORTHWHILE
from onnxprof.profiler.kernel_rows import TINY_MS
from onnxprof.profiler.kinds import CONTROL_FLOW, OTHER
from onnxprof.profiler.roofline import UNDER_PEAK

# A kernel that reaches this share of the peak is not slow, whatever its neighbors are.
NEAR_PEAK = 0.6
MAX_REGIONS = 3
# Going through rows takes pandas some time for each column.
_USED = (
    "origin op_type layer_types kind source implementation_note calls time_ms ceiling_share".split()
)


def slow_regions(kernels: pd.DataFrame) -> list[pd.DataFrame]:
    """Return the regions that run well under the peak, as rows of `kernels`, the worst first.

    Regions are merged if they come from one source line, or without lines, if they have one main
    kind. The kernels of regions that are still small are then grouped by kind. Conversions and tiny
    kernels are left out, as they have findings of their own.
    """
    affected = affected_ms(kernels).to_numpy()
    by_line: dict[Hashable, list[Any]] = defaultdict(list)
    for rows in _neighbors(kernels[_USED].assign(affected_ms=affected)):
        worst = _of_worst_line(rows)
        # What belongs to the same operation counts too, however fast it is.
        region = (x for x in rows if _line(x) == _line(worst) or not x.ceiling_share >= NEAR_PEAK)
        by_line[_line(worst), _is_non_gemm(worst) or _kind(worst)] += region
    members: dict[Hashable, list[int]] = defaultdict(list)
    least_ms = WORTHWHILE * kernels["time_ms"].sum()
    for key, rows in by_line.items():
        is_small = sum(row.affected_ms for row in rows) < least_ms
        for row in rows:
            members[_kind(row) if is_small else key].append(row.Index)
    ranked = sorted(members.values(), key=lambda indices: -affected[indices].sum())
    return [kernels.iloc[indices] for indices in ranked[:MAX_REGIONS]]


def affected_ms(kernels: pd.DataFrame) -> "pd.Series[float]":
    """Return the most that each kernel could save: its loss against the peak, or all its time."""
    return kernels["lost_ms"].fillna(kernels["time_ms"])


def _is_non_gemm(row: Any) -> bool:
    return not _is_heavy(row) and row.kind not in (OTHER, CONTROL_FLOW)


def _is_heavy(row: Any) -> bool:
    return any(map(is_heavy, row.layer_types or [row.op_type]))


def _kind(row: Any) -> Hashable:
    """Return a kernel's kind. A slow convolution or MatMul with a likely cause is kept apart."""
    has_cause = _is_heavy(row) and isinstance(row.implementation_note, str)
    return row.op_type if row.kind == OTHER else row.kind, has_cause


def _line(row: Any) -> Hashable:
    return row.source if isinstance(row.source, str) else _kind(row)


def _neighbors(kernels: pd.DataFrame) -> Iterator[list[Any]]:
    """Yield each run of kernels between two convolutions or MatMuls, and each slow one of those."""
    own: Any = kernels[(kernels["origin"] != "inserted") & ~kernels["op_type"].isin(TYPE_CHANGES)]
    for is_non_gemm, run in groupby(own.itertuples(), _is_non_gemm):
        rows: list[Any] = [row for row in run if row.time_ms >= TINY_MS * row.calls]
        if is_non_gemm and not all(row.ceiling_share >= UNDER_PEAK for row in rows):
            yield rows
        for row in () if is_non_gemm else rows:
            is_unknown = row.kind == OTHER and row.op_type != "Partition"
            if row.ceiling_share < UNDER_PEAK or (is_unknown and pd.isna(row.ceiling_share)):
                yield [row]


def _of_worst_line(rows: list[Any]) -> Any:
    """Return a kernel of the source line, or else of the kind, that has the most affected time."""
    totals: dict[Hashable, float] = defaultdict(float)
    for row in rows:
        totals[_line(row)] += row.affected_ms
    return max(rows, key=lambda row: totals[_line(row)])
