"""Builds the table of results of an operator benchmark."""

from typing import Any

import pandas as pd
from msgspec.structs import asdict

from onnxprof.bench.statistics import is_busy
from onnxprof.graph.op_types import COPIES, REORDERS, VIEWS, is_heavy
from onnxprof.profiler.opbench.model_shapes import suite_name
from onnxprof.profiler.roofline import peak_for
from onnxprof.profiler.tables import Tables, table
from onnxprof.results.columns import OPS
from onnxprof.results.measurement import Measurement, Operator

_LAYOUT = REORDERS | COPIES | {"Transpose", "Partition"}
_SAME_SHAPE = ["suite", "name", "pass", "provider", "batch"]
# The columns that are the same as in the table of cases.
_FROM_CASE = ["case", "provider", "threads", "batch", "status", "reason"]
_FROM_CASE += ["latency_ms", "latency_low_ms", "latency_high_ms"]


def operator_table(tables: Tables) -> pd.DataFrame:
    rows = [
        _row(tables, index, measurement.operator)
        for index, measurement in enumerate(tables.measurements)
        if measurement.operator
    ]
    frame = table(rows, OPS)
    time_ms = frame["time_ms"]

    def baseline(rows: Any, *same: str) -> Any:
        keys = [frame[name] for name in (*_SAME_SHAPE, *same)]
        return time_ms.where(rows).groupby(keys, dropna=False).transform("max")

    least = frame["threads"].min()
    frame["speedup_vs_fp32"] = baseline(frame["dtype"] == "fp32", "threads") / time_ms
    frame["thread_speedup"] = baseline(frame["threads"] == least, "dtype") / time_ms
    frame["thread_efficiency"] = frame["thread_speedup"] * least / frame["threads"].astype(float)
    return frame


def _row(tables: Tables, index: int, operator: Operator) -> dict[str, Any]:
    measurement, whole = tables.measurements[index], tables.cases.iloc[index]
    case, machine = measurement.case, tables.recording.machines.get(measurement.case.host)
    time_ms = layout_ms = arithmetic = None
    if index in tables.timed:
        kernels = tables.kernels_of[index]
        layout = kernels["op_type"].isin(_LAYOUT) & ~kernels["layer_types"].map(_computes)
        time_ms, layout_ms = (float(kernels["time_ms"][rows].sum()) for rows in (~layout, layout))
        arithmetic = kernels[~layout].nlargest(1, "time_ms")["arithmetic"].max()
        heavy = kernels["arithmetic"][kernels["op_type"].map(is_heavy)]
        arithmetic = heavy.iloc[0] if len(heavy) else arithmetic
    elif index in tables.measured and not is_busy(measurement):
        # Without kernel times, the call is all that there is to go by.
        time_ms = whole[["without_copies_ms", "latency_ms"]].dropna().iloc[0]
    gflops, gb = (
        work / time_ms / 1e6 if work and time_ms else None
        for work in (operator.flops, operator.bytes)
    )
    peak, peak_share = peak_for(tables.recording.peaks, measurement), None
    if peak and gflops and gb and (peak_gflops := peak.gflops_per_s.get(str(arithmetic))):
        peak_share = max(gflops / peak_gflops, gb / peak.gb_per_s)
    return {
        **asdict(operator),
        **{name: whole[name] for name in _FROM_CASE},
        "pass": operator.pass_,
        "time_ms": time_ms,
        "layout_ms": layout_ms,
        "gflops_per_s": gflops,
        "gb_per_s": gb,
        "ceiling_share": peak_share,
        "arithmetic": arithmetic,
        "kernels": _kernel_names(measurement),
        "layout": _layout(measurement),
        "oversubscribed": bool(machine and case.threads and case.threads > machine.cores),
    }


def _computes(layer_types: list[str]) -> bool:
    return any(op not in _LAYOUT | VIEWS for op in layer_types)


def _kernel_names(measurement: Measurement) -> list[str]:
    kernels = [k for k in measurement.kernels if k.op_type not in VIEWS]
    computing = [k for k in kernels if k.op_type not in _LAYOUT or _computes(k.layer_types)]
    return list(dict.fromkeys(kernel.implementation or kernel.op_type for kernel in computing))


def _layout(measurement: Measurement) -> str | None:
    """Return the layout that the operator ran in, judging by the conversions around it."""
    inserted = {kernel.op_type for kernel in measurement.kernels if kernel.origin == "inserted"}
    if not measurement.kernels or any(k.op_type == "Partition" for k in measurement.kernels):
        return None
    if inserted & REORDERS:
        return "blocked"
    return "channels last" if "Transpose" in inserted else "plain"


def extracted_times(tables: Tables) -> list[dict[str, Any]]:
    """Compare the time of a model's layers when run one by one with their time inside the model.

    Return a dict for each whole-model case, with the two totals in ms as `alone` and `in_place`.
    """
    operators = operator_table(tables)
    forward = operators[(operators["pass"] == "forward") & operators["time_ms"].notna()]
    sums = []
    for index, case in tables.timed.items():
        if (measurement := tables.measurements[index]).operator:
            continue
        rows = forward[
            (forward["suite"] == suite_name(case))
            & (forward["provider"] == case.provider)
            & (forward["threads"] == case.threads)
            & (forward["batch"] == case.batch)
            & (forward["dtype"].str.removesuffix("-int32") == case.precision)
        ].drop_duplicates("name")
        extracted = {layer for layers in rows["layers"] for layer in layers}
        if not extracted:
            continue
        calls = {name: k.calls for k in measurement.kernels for name in k.layers}
        repeats = [sum(calls.get(layer, 0) for layer in layers) for layers in rows["layers"]]
        alone, in_place = rows["time_ms"].mul(repeats).sum(), tables.layers_ms(index, extracted)
        sums.append({"case": case, "layers": len(extracted), "alone": alone, "in_place": in_place})
    return sums


def row_labels(operators: Any, without: str = "") -> list[str]:
    """Return a label for each row of the operator table: its name, and the settings that vary.

    The column that `without` names is left out of the labels.
    """
    formats = dict.fromkeys(["suite", "pass", "dtype", "provider"], "{}")
    formats |= {"batch": "batch {}", "threads": "{}t"}
    shown = [name for name in formats if name != without and operators[name].nunique() > 1]
    return [
        " ".join([row["name"], *(formats[name].format(row[name]) for name in shown)])
        + ("*" if row["oversubscribed"] and without != "threads" else "")
        for row in operators.to_dict("records")
    ]
