"""The table of an operator benchmark."""

from typing import Any

import pandas as pd

from onnxprof.bench.statistics import is_busy
from onnxprof.graph.op_types import COPIES, REORDERS, VIEWS, is_heavy
from onnxprof.profiler.opbench.model_shapes import suite_name
from onnxprof.profiler.roofline import peak_for
from onnxprof.profiler.tables import Tables, table
from onnxprof.results.columns import OPS
from onnxprof.results.measurement import Measurement, Operator

_LAYOUT = REORDERS | COPIES | {"Transpose", "Partition"}
_SAME_SHAPE = ["suite", "name", "pass", "provider", "batch"]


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
    ceiling = peak_for(tables.recording.peaks, measurement)
    peak = ceiling and ceiling.gflops_per_s.get(str(arithmetic))
    return {
        "suite": operator.suite,
        "name": operator.name,
        "pass": operator.pass_,
        "dtype": operator.dtype,
        "provider": case.provider,
        "threads": case.threads,
        "batch": case.batch,
        "status": whole["status"],
        "time_ms": time_ms,
        "flops": operator.flops,
        "gflops_per_s": gflops,
        "gb_per_s": gb,
        "error": operator.error,
        "reason": measurement.shown_status()[1] or None,
        "layout_ms": layout_ms,
        **{name: whole[name] for name in ("latency_ms", "latency_low_ms", "latency_high_ms")},
        "bytes": operator.bytes,
        "ceiling_share": max(gflops / peak, gb / ceiling.gb_per_s)
        if ceiling and peak and gflops and gb
        else None,
        "arithmetic": arithmetic,
        "kernels": _kernel_names(measurement),
        "layout": _layout(measurement),
        "oversubscribed": bool(machine and case.threads and case.threads > machine.cores),
        "layers": operator.layers,
        "case": tables.ids[index],
    }


def _computes(layer_types: list[str]) -> bool:
    return any(op not in _LAYOUT | VIEWS for op in layer_types)


def _kernel_names(measurement: Measurement) -> list[str]:
    kernels = [k for k in measurement.kernels if k.op_type not in VIEWS]
    computing = [k for k in kernels if k.op_type not in _LAYOUT or _computes(k.layer_types)]
    return list(dict.fromkeys(kernel.implementation or kernel.op_type for kernel in computing))


def _layout(measurement: Measurement) -> str | None:
    """What the conversions that the runtime inserted say about the layout in between."""
    inserted = {kernel.op_type for kernel in measurement.kernels if kernel.origin == "inserted"}
    if not measurement.kernels or any(k.op_type == "Partition" for k in measurement.kernels):
        return None
    if inserted & REORDERS:
        return "blocked"
    return "channels last" if "Transpose" in inserted else "plain"


def accounted(tables: Tables) -> list[dict[str, Any]]:
    """For a model's lifted layers: their time alone, against their time in the model."""
    operators = operator_table(tables)
    sums = []
    for index, case in tables.timed.items():
        if tables.measurements[index].operator is None:
            rows = operators[
                (operators["provider"] == case.provider)
                & (operators["threads"] == case.threads)
                & (operators["batch"] == case.batch)
                & (operators["dtype"].str.removesuffix("-int32") == case.precision)
                & (operators["pass"] == "forward")
                & operators["time_ms"].notna()
            ].drop_duplicates(["suite", "name"])
            rows = rows[rows["suite"] == suite_name(case)]
            lifted = {layer for layers in rows["layers"] for layer in layers}
            kernels = tables.kernels_of[index]
            in_place = kernels["time_ms"][~kernels["layers"].map(lifted.isdisjoint)].sum()
            runs = zip(kernels["layers"], kernels["calls"], strict=True)
            calls = {layer: count for layers, count in runs for layer in layers}
            repeats = [sum(calls.get(layer, 0) for layer in layers) for layers in rows["layers"]]
            alone = rows["time_ms"].mul(repeats).sum()
            if lifted:
                sums.append(
                    {"case": case, "layers": len(lifted), "alone": alone, "in_place": in_place}
                )
    return sums


def row_labels(operators: Any, without: str = "") -> list[str]:
    """Each row's name, with whatever else tells the rows apart."""
    forms = {
        "suite": "{}",
        "pass": "{}",
        "dtype": "{}",
        "provider": "{}",
        "batch": "batch {}",
        "threads": "{}t",
    }
    shown = [name for name in forms if name != without and operators[name].nunique() > 1]
    return [
        " ".join([row["name"], *(forms[name].format(row[name]) for name in shown)])
        + ("*" if row["oversubscribed"] and without != "threads" else "")
        for row in operators.to_dict("records")
    ]
