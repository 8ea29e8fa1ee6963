"""Tables and sentences on latency under load and on memory use."""

from collections.abc import Iterator

import pandas as pd

from onnxprof.bench.number_format import number
from onnxprof.bench.statistics import is_busy
from onnxprof.profiler.memory import peak_text
from onnxprof.profiler.tables import Tables
from onnxprof.report.case_tables import status_cell
from onnxprof.report.summary import Table, labels_without, prefixed, titled
from onnxprof.results.sweeps import series

_LOAD_TERMS = {
    "p50 ms": "Percentiles include the time that a call waits in the queue.",
    "waiting ms": "Waiting is the mean time in the queue.",
    "running ms": "Running is the mean time in the model.",
    "CPU cores": "CPU cores is how many the process kept busy.",
}
OVERLOADED = "An overloaded rate has no percentiles, because its queue keeps growing."
DIFFERENCE = (
    "The difference is memory that the graph does not show, such as repacked weights, the kernels' "
    "scratch space and unused space in the memory arena."
)
UNKNOWN_ACTIVATIONS = (
    "The size of the activations is unknown, because that needs one fixed set of kernels and "
    "shapes."
)


def load_table(tables: Tables) -> Table:
    indices = [index for index in tables.measured if tables.measurements[index].load_intervals]
    rows = tables.cases.iloc[indices]
    names = {"served/s": "served_per_s", "p50 ms": "latency_ms", "p95 ms": "p95_ms"}
    names |= {"p99 ms": "p99_ms", "waiting ms": "waiting_ms", "running ms": "running_ms"}
    columns = {
        "<configuration": (tables.labels[index] for index in indices),
        **{heading: map(number, rows[name]) for heading, name in names.items()},
        "CPU cores": (number(cores, 2) for cores in rows["cpu_cores"]),
        "<status": (status_cell(tables, index) for index in indices),
    }
    legend = OVERLOADED * any(rows["status"] == "overloaded")
    return Table.of("Under load", columns, legend=legend, terms=_LOAD_TERMS)


def rate_series(tables: Tables) -> dict[str, pd.DataFrame]:
    """Group the load-test cases that differ only in request rate. Sort each group by rate."""
    names = labels_without({i: case for i, case in tables.measured.items() if case.rate}, "rate")
    groups = tables.cases.iloc[list(names)].groupby(pd.Series(names), sort=False)
    return {str(name): rows.sort_values("rate") for name, rows in groups}


def rate_sentences(tables: Tables) -> Iterator[str]:
    """Say how many calls per second each configuration sustained, and how many overloaded it."""
    for name, rows in rate_series(tables).items():
        held, over = (rows[rows["status"] == status] for status in ("ok", "overloaded"))
        text = "The model sustains none of the tested rates"
        for row in held[-1:].to_dict("records"):
            tail = f", with a p99 latency of {p99} ms" if (p99 := number(row["p99_ms"])) else ""
            text = (
                f"The highest tested rate that the model sustains is {row['rate']:,g} calls a "
                f"second{tail}"
            )
        text += "."
        for row in over[:1].to_dict("records"):
            served = number(row["served_per_s"])
            text += (
                f" At {row['rate']:,g} calls a second it is overloaded, and serves only {served}."
            )
        if any(is_busy(tables.measurements[index]) for index in rows.index):
            text += " The machine was busy, so measure again on an idle one before relying on this."
        yield prefixed(name, text)


def memory_table(tables: Tables, index: int) -> Table:
    measurement, row = tables.measurements[index], tables.cases.iloc[index]
    title = titled("Memory, in MB", tables, index)
    headings = ["<part", "size in the graph", "measured"]
    if not (held := measurement.resident):
        return Table(title, headings, [])
    loaded, calling = held.loaded_mb - held.runtime_mb, held.calling_peak_mb - held.fed_mb
    known = row["weights_mb"] + row["activations_mb"]
    parts = [
        ("the runtime", None, held.runtime_mb),
        ("weights", row["weights_mb"], loaded),
        ("inputs", None, held.fed_mb - held.loaded_mb),
        ("activations", row["activations_mb"], calling),
        ("difference", loaded + calling - known, None),
        ("peak during a call", None, held.calling_peak_mb),
        ("extra while loading", None, row["load_spike_mb"]),
        ("overall peak", None, row["peak_rss_mb"]),
    ]
    rows = [[name, *("" if pd.isna(mb) else f"{mb:,.1f}" for mb in mbs)] for name, *mbs in parts]
    notes = [peak_text(measurement), _growth(tables, index), DIFFERENCE]
    note = UNKNOWN_ACTIVATIONS if pd.isna(known) else " ".join(filter(None, notes))
    return Table(title, headings, [cells for cells in rows if any(cells[1:])], note, per_case=True)


def _growth(tables: Tables, index: int) -> str:
    """Say how a case's activations grow with the batch size, if that was swept."""
    for group in (group for group in series(tables.measured, "batch") if index in group):
        if len(rows := tables.cases.iloc[group].dropna(subset="activations_mb")) > 1:
            first, last = rows.iloc[0], rows.iloc[-1]
            added_mb, samples = (last[name] - first[name] for name in ("activations_mb", "batch"))
            return (
                f"Activations grow by {number(added_mb / samples)} MB for each sample in the batch."
            )
    return ""


def largest_case(tables: Tables) -> list[int]:
    """Return `[index]` of the case with the highest peak memory, or `[]` if none was measured.

    A case whose activation sizes are known is preferred.
    """
    rows = tables.cases.iloc[list(tables.measured)].dropna(subset="runtime_mb")
    known = rows.dropna(subset="activations_mb")
    return list((known if len(known) else rows)["peak_rss_mb"].nlargest(1).index)


def memory_line(tables: Tables, index: int) -> str:
    row = tables.cases.iloc[index]
    sizes = {"runtime": "runtime_mb", "weights": "weights_mb", "activations": "activations_mb"}
    parts = {name: row[column] for name, column in sizes.items() if pd.notna(row[column])}
    parts["other"] = row["peak_rss_mb"] - sum(parts.values())
    listed = ", ".join(f"{name} {size:,.0f}" for name, size in parts.items())
    return f"{titled('Peak memory', tables, index)}: {row['peak_rss_mb']:,.0f} MB ({listed})."
