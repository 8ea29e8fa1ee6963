"""The tables of a case's time by kind of kernel, by unique shape and by source line."""

from collections.abc import Iterable
from pathlib import PurePath
from typing import Any

import pandas as pd

from onnxprof.bench.number_format import number, percent
from onnxprof.profiler.kernel_rows import main_value_by
from onnxprof.profiler.roofline import UNDER_PEAK, macs_at_peak_ms
from onnxprof.profiler.tables import Tables, total_macs
from onnxprof.report.summary import Table, titled

MAX_ROWS, BRIEF_KINDS = 8, 5
# The report shows this many rows, and the CSV files all.
REPORT_ROWS = 200
_BOUNDS = {"compute": "compute-bound", "memory": "memory-bound", "neither": "far below peak"}
_KINDS = {
    "dense conv": "Dense conv is a standard convolution.",
    "pointwise conv": "Pointwise conv has a 1×1 filter.",
    "weight MatMul": "Weight MatMul multiplies by constant weights.",
}
_TERMS = {
    "share": "Share is the percentage of all kernel time.",
    "MAC share": "MAC share is the percentage of the model's multiply-adds.",
    "ms it could save": (
        "The ms it could save are how much less time the kernels would take at this machine's "
        "peak compute or peak bandwidth."
    ),
    "<roofline": f"Far below peak means under {UNDER_PEAK:.0%} of both peaks.",
}


def _time_columns(rows: pd.DataFrame) -> dict[str, Iterable[str]]:
    return {
        "kernels": (f"{count:,}" for count in rows["count"]),
        "ms": map(number, rows["time_ms"]),
        "share": map(percent, rows["share"]),
    }


def _texts(column: "pd.Series[Any]") -> Iterable[str]:
    return (text if isinstance(text, str) else "" for text in column)


def _rates(rows: pd.DataFrame) -> Iterable[str]:
    """Format the GFLOP/s of the rows that have multiply-adds. Other FLOPs do not compare."""
    return map(number, rows["gflops_per_s"].where(rows["macs"].fillna(0) > 0))


def _table(title: str, columns: dict[str, Iterable[str]], legend: str = "") -> Table:
    return Table.of(title, columns, legend=legend, terms=_TERMS, per_case=True, most=MAX_ROWS)


def kind_table(tables: Tables, index: int, brief: bool = False) -> Table:
    """Tabulate a case's time by kind. `brief` adds up the smaller kinds in one row."""
    rows, kernels = tables.rows(tables.kinds, index), tables.kernels_of[index]
    if brief and len(rest := rows[BRIEF_KINDS:]) > 1:
        sums = rest[["count", "time_ms", "share", "macs", "lost_ms"]].sum(min_count=1).to_dict()
        others = pd.DataFrame([{"kind": f"{len(rest)} other kinds", **sums}])
        rows = pd.concat([rows[:BRIEF_KINDS], others.astype(rows.dtypes[others.columns])])
    macs = total_macs(tables.measurements[index])
    bounds = main_value_by(kernels, "kind", "bound")
    columns = {
        "<kind": rows["kind"],
        **_time_columns(rows),
        "MAC share": (percent(x / macs) if macs and x else "" for x in rows["macs"].fillna(0)),
        "GFLOP/s": _rates(rows),
        "ms it could save": map(number, rows["lost_ms"]),
        "<roofline": (_BOUNDS.get(bounds.get(kind, ""), "") for kind in rows["kind"]),
    }
    legend = " ".join(_KINDS[kind] for kind in rows["kind"] if kind in _KINDS)
    # Only this one of the column's values needs explaining.
    terms = _TERMS | ({} if "neither" in rows["kind"].map(bounds).values else {"<roofline": ""})
    note = _against_macs(kernels, macs) if macs else ""
    title = titled("Time by kind", tables, index)
    return Table.of(title, columns, note, legend=legend, terms=terms, per_case=True)


def _against_macs(kernels: pd.DataFrame, macs: int) -> str:
    """Explain the gap between a case's kernel time and what its multiply-adds would predict."""
    if (at_peak_ms := macs_at_peak_ms(kernels)) is None:
        return ""
    mac_kernels_ms = kernels["time_ms"][kernels["macs"].fillna(0) > 0].sum()
    others_ms = kernels["time_ms"].sum() - mac_kernels_ms
    count = f"{number(macs / 1e9)} G" if macs >= 1e7 else f"{macs:,}"
    return (
        f"The model's {count} multiply-adds (MACs, 2 FLOPs each) would take {number(at_peak_ms)} "
        f"ms at this machine's measured peak of {number(2 * macs / at_peak_ms / 1e6)} GFLOP/s. "
        f"The kernels that compute them take {number(mac_kernels_ms)} ms, and the other kernels "
        f"{number(others_ms)} ms."
    )


def shape_table(tables: Tables, index: int) -> Table:
    rows = tables.rows(tables.shapes, index)[:REPORT_ROWS]
    columns = {
        "<kind": rows["kind"],
        "<type": rows["op_type"],
        "<shape": _texts(rows["shape"]),
        **_time_columns(rows),
        "GFLOP/s": _rates(rows),
    }
    return _table(titled("Time by shape", tables, index), columns)


def line_table(tables: Tables, index: int) -> Table:
    rows = tables.rows(tables.lines, index)[:REPORT_ROWS]
    names = [PurePath(place).name for place in rows["source"]]
    columns = {
        "<line": names if len(set(names)) == len(names) else rows["source"],
        **_time_columns(rows),
        "<code": _texts(rows["source_code"]),
    }
    legend = (
        "A fused kernel is counted under the line of its main layer. A kernel that the runtime "
        "inserted is counted under the line that makes it necessary."
    )
    return _table(titled("Time by source line", tables, index), columns, legend=legend)


def breakdown_tables(tables: Tables, index: int) -> list[Table]:
    if index not in tables.timed:
        return []
    return [build(tables, index) for build in (kind_table, line_table, shape_table)]
