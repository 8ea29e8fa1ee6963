"""The tables that set several models side by side."""

import pandas as pd

from onnxprof.bench.number_format import number, percent
from onnxprof.bench.statistics import BUSY, is_busy
from onnxprof.profiler.tables import Tables
from onnxprof.report.case_tables import LATENCY_TERMS, undisturbed_cell
from onnxprof.report.summary import Table
from onnxprof.text import some

MAX_KINDS = 6


def _by_model(tables: Tables) -> list[pd.DataFrame]:
    return [rows for _, rows in tables.cases.groupby(["model", "host"], sort=False, dropna=False)]


def _quickest(rows: pd.DataFrame) -> pd.DataFrame:
    return rows[rows["status"] == "ok"].sort_values("latency_ms", kind="stable")[:1]


def quickest_cases(tables: Tables) -> list[int]:
    """Return the case with the least latency for each model on each host."""
    return [index for rows in _by_model(tables) for index in _quickest(rows).index]


def models_table(tables: Tables) -> Table:
    groups, hosts = _by_model(tables), len(tables.recording.machines) > 1
    good, best = [rows[rows["status"] == "ok"] for rows in groups], list(map(_quickest, groups))
    is_mixed = any(len(ok) != 1 or len(rows) > 1 for ok, rows in zip(good, groups, strict=True))
    columns = {
        "<model": (rows["model"].iloc[0] for rows in groups),
        "<host": (some(rows["host"].dropna()) if hosts else "" for rows in groups),
        "best ms" if any(len(rows) > 1 for rows in groups) else "ms": (
            number(ok["latency_ms"].min()) for ok in good
        ),
        "<machine": ("busy" * any(ok["busy_share"] > BUSY) for ok in good),
        "undisturbed ms": (_least_undisturbed(tables, ok) for ok in good),
        "best samples/s": (number(ok["samples_per_s"].max()) for ok in good),
        "GMAC/sample": (number((row["macs"] / row["batch"] / 1e9).min()) for row in best),
        "efficiency": (percent(row["efficiency"].min()) for row in best),
        "configurations measured": (
            f"{len(ok)} of {len(rows)}" * is_mixed for ok, rows in zip(good, groups, strict=True)
        ),
    }
    notes = [
        "GMAC is billions of multiply-adds. Efficiency is the time that they would take at this "
        "machine's peak compute, as a share of the latency."
        * int(tables.cases["efficiency"].notna().any()),
        "Do not rank a model by its ms if the machine was busy while it was timed."
        * any(map(is_busy, tables.measurements)),
    ]
    terms = {
        "best ms": "Best ms is the lowest latency among a model's configurations.",
        "undisturbed ms": LATENCY_TERMS["undisturbed ms"],
    }
    return Table.of("Models", columns, " ".join(filter(None, notes)), terms=terms)


def _least_undisturbed(tables: Tables, cases: pd.DataFrame) -> str:
    quickest = cases["undisturbed_ms"].nsmallest(1).dropna().index
    return some(undisturbed_cell(tables, index) for index in quickest)


def times_by(tables: Tables, key: str, cases: list[int]) -> pd.DataFrame:
    """Return ms with a row per "kind" or "op_type", the largest first, and a column per case."""
    totals = tables.kinds if key == "kind" else tables.op_types
    columns = [tables.rows(totals, index).set_index(key)["time_ms"] for index in cases]
    times = pd.concat(columns, axis=1, keys=cases)
    return times.loc[(times / times.sum()).max(axis=1).sort_values(ascending=False).index]


def kinds_of_models(tables: Tables) -> Table:
    cases = [index for index in quickest_cases(tables) if index in tables.timed]
    if not cases:
        return Table.of("", {})
    shares = (times := times_by(tables, "kind", cases)) / times.sum()
    columns = {str(kind): map(percent, row) for kind, row in shares[:MAX_KINDS].iterrows()}
    columns["the rest"] = map(percent, shares[MAX_KINDS:].sum(min_count=1))
    return Table.of(
        "Share of kernel time by kind", {"<model": (tables.labels[i] for i in cases), **columns}
    )
