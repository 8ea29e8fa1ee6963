"""The parts of a model that run far below the machine's peak, and the work that takes most time.

Finds: `under_ceiling` reports up to three regions that reach under 40% of the peak compute or
bandwidth, if running at the peak would save at least 5% of a call. A region is a group of slow
kernels that are neighbors, or that share a source line or a kind. Where the peak is unknown, a
region is reported from 15% of a call. `dominant` reports the kind of kernel that takes most of the
other time, from 25% of a call.
Why it is slow: A kernel far below the peak is badly suited to its shapes. One near the peak simply
has much work to do.
Example: A normalization that is written out as ReduceMean, Sub and Div on a channels-last tensor is
far below the peak. Dense convolutions dominate a ResNet.
"""

from collections.abc import Iterator

import pandas as pd

from onnxprof.bench.number_format import number, percent
from onnxprof.graph.op_types import is_heavy, is_integer
from onnxprof.profiler import kernel_rows
from onnxprof.profiler.diagnostic import WORTHWHILE, Finding, Role, TimingDiagnostic
from onnxprof.profiler.experiments import no_gain_text
from onnxprof.profiler.kernel_rows import (
    cost_text,
    example_text,
    main_kinds,
    operation_text,
    slowest_layers,
)
from onnxprof.profiler.regions import affected_ms, slow_regions
from onnxprof.profiler.roofline import AT_PEAK, UNDER_PEAK
from onnxprof.profiler.tables import Tables
from onnxprof.profiler.tune_command import quickest_along, tune_command
from onnxprof.runtime.devices.providers import is_cpu
from onnxprof.text import counted

# Without a peak, nothing shows that a region is slow for its work, so it must take this share.
UNRATED_SHARE = 0.15
DOMINANT_SHARE = 0.25


def _efficiency(rows: pd.DataFrame) -> float | None:
    """Return the share of the peak that kernels reach together, or None if it is unknown."""
    known = rows["lost_ms"].notna()
    if not kernel_rows.is_mostly(rows, known):
        return None
    return float(1 - rows["lost_ms"].sum() / rows["time_ms"][known].sum())


def _reported_regions(tables: Tables, index: int) -> Iterator[pd.DataFrame]:
    kernels = tables.kernels_of[index]
    if kernel_rows.lacks_int8_kernels(tables.timed[index]):
        return
    for rows in slow_regions(kernels):
        share, efficiency = affected_ms(rows).sum() / kernels["time_ms"].sum(), _efficiency(rows)
        is_slow = efficiency is not None and efficiency < UNDER_PEAK and share >= WORTHWHILE
        if is_slow or (efficiency is None and share >= UNRATED_SHARE):
            yield rows


def _under_peak(tables: Tables, index: int) -> Iterator[Finding]:
    kernels = tables.kernels_of[index]
    for rows in _reported_regions(tables, index):
        efficiency, layers = _efficiency(rows), slowest_layers(rows)
        operation = operation_text(rows, kernels)
        tried = no_gain_text(tables.measurements[index].experiments, layers[0])
        example = example_text(rows) + tried
        if efficiency is None:
            text = f"{cost_text(rows)} is spent in {operation}. {example}"
            yield Finding(rows["time_ms"].sum(), text, layers)
            continue
        lost_ms = rows["lost_ms"].sum()
        advice = "" if tried else ", so look for a faster way to write this part of the model"
        text = (
            f"In {operation}, {kernel_rows.count_text(rows, kernels)} {cost_text(rows)}, at only "
            f"{percent(efficiency)} of this machine's measured {_peak_name(rows)}. {example} "
            f"Reaching the peak would save {number(lost_ms)} ms{advice}."
        )
        yield Finding(lost_ms, text, layers)


def _is_nearer_bandwidth(rows: pd.DataFrame) -> bool:
    return kernel_rows.is_mostly(rows, rows["nearer_peak"] == "memory")


def _peak_name(rows: pd.DataFrame) -> str:
    is_int8 = kernel_rows.is_mostly(rows, rows["arithmetic"] == "int8")
    return "peak bandwidth" if _is_nearer_bandwidth(rows) else f"peak {'int8 ' * is_int8}compute"


def _dominant(tables: Tables, index: int) -> Iterator[Finding]:
    kernels = tables.kernels_of[index]
    reported = [position for rows in _reported_regions(tables, index) for position in rows.index]
    rest = kernels[kernels["origin"] != "inserted"].drop(reported)
    rest = rest[rest["op_type"] != "Partition"]
    # A source line that takes this much by itself decides which kinds are meant.
    line_shares = rest.groupby("source")["share"].transform("sum")
    line = rest[(line_shares == line_shares.max()) & (line_shares >= DOMINANT_SHARE)]
    kinds, of_line = main_kinds(rest)[:1], main_kinds(line)
    rows = rest[rest["kind"].isin(kinds if of_line[:1] in ([], kinds) else of_line)]
    call_ms = max(kernels["time_ms"].sum(), tables.trusted_ms.get(index, 0))
    if not rows["time_ms"].sum() > DOMINANT_SHARE * call_ms:
        return
    text = f"{cost_text(rows)} is spent in {operation_text(rows, kernels)}{_efficiency_text(rows)}."
    hottest = _slowest_shape(rows[rows.index.isin(line.index)] if len(line) else rows)
    lead = f"Of that, {number(hottest['time_ms'].sum())} ms is in" * (len(hottest) < len(rows))
    if lead and len(hottest) > 1:
        lead += f" {len(hottest):,} layers like"
    op_type = hottest["op_type"].iloc[0]
    can_quantize = tables.measured[index].precision == "fp32" and not is_integer(op_type)
    suits_int8 = can_quantize and is_heavy(op_type)
    # The command's goal is latency, which is least at the smallest batch.
    smallest = quickest_along(tables, index, "batch")
    command = tune_command(tables, smallest, True) if suits_int8 else ""
    text += f" {example_text(hottest, lead)}"
    left_out = kernels.loc[reported]
    if len(left_out := left_out[left_out["kind"].isin(rows["kind"])]):
        count = counted(len(left_out), "less efficient kernel")
        text += f" Another {number(left_out['time_ms'].sum())} ms is in {count} of the same kind."
    text += _remedy_text(rows, suits_int8, suits_int8 and is_cpu(tables.measured[index].provider))
    lost_ms = None if _efficiency(rows) is None else rows["lost_ms"].sum()
    layers = slowest_layers(hottest)
    yield Finding(hottest["time_ms"].sum(), text, layers, command=command, lost_ms=lost_ms)


def _efficiency_text(rows: pd.DataFrame) -> str:
    if (efficiency := _efficiency(rows)) is None:
        return ""
    # A kernel that beats the peak loses nothing, so `efficiency` stops at 1.
    relation = f"{percent(efficiency)} of" if efficiency < 1 else "or above"
    return f", at {relation} this machine's measured {_peak_name(rows)}"


def _remedy_text(rows: pd.DataFrame, suits_int8: bool, is_float_on_cpu: bool) -> str:
    """Say what can still speed up kernels that are near the peak, or return "" if they are not."""
    if (_efficiency(rows) or 0) < AT_PEAK:
        return ""
    if _is_nearer_bandwidth(rows):
        ways = "int8 or a smaller model" if suits_int8 else "smaller tensors or fused layers"
        return f" A large speed-up needs less memory traffic: {ways}."
    ways = f"{'int8, ' * suits_int8}a smaller input or a smaller model"
    if is_float_on_cpu and kernel_rows.is_mostly(rows, rows["kind"] == "dense conv"):
        ways = f"Winograd convolution (which tune tries), {ways}"
    return f" A large speed-up needs {ways}."


def _slowest_shape(rows: pd.DataFrame) -> pd.DataFrame:
    """Return the kernels of the one source line and shape that take the most time together."""
    groups = rows.groupby(
        [rows[name].fillna("") for name in ("source", "op_type", "shape")]
    ).ngroup()
    return rows[groups == rows["time_ms"].groupby(groups).sum().idxmax()]


DIAGNOSTICS = [
    TimingDiagnostic("under_ceiling", _under_peak, role=Role.DESCRIPTION),
    TimingDiagnostic("dominant", _dominant, role=Role.WORKLOAD),
]
