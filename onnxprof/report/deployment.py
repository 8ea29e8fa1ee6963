"""The tables on load and on memory."""

from collections.abc import Iterable, Iterator

import pandas as pd

from onnxprof.bench.number_format import number
from onnxprof.profiler.memory import peak_text
from onnxprof.profiler.tables import Tables
from onnxprof.report.summary import Table
from onnxprof.results.sweeps import labels, series

LOAD_NOTE = (
    "Percentiles count from when a call was due. Waiting and running are means, and CPU is "
    "in cores. "
    "An overloaded rate has no percentile, as its queue grows without end."
)
DIFFERENCE = (
    "The difference is what the graph does not show, such as repacked weights, the kernels' "
    "scratch "
    "space and the arena's spare room."
)


def load_tables(tables: Tables, indices: Iterable[int]) -> list[Table]:
    indices = [index for index in indices if tables.measurements[index].load_intervals]
    rows = tables.cases.iloc[indices]
    names = {"served/s": "served_per_s", "p50 ms": "latency_ms", "p95": "p95_ms", "p99": "p99_ms"}
    names |= {"waiting": "waiting_ms", "running": "running_ms"}
    columns = {
        "<case": (tables.labels[index] for index in indices),
        **{heading: map(number, rows[name]) for heading, name in names.items()},
        "CPU": (number(each, 2) for each in rows["cpu_cores"]),
        "<status": rows["status"].replace("ok", ""),
    }
    return [Table.of("Under load", columns, legend=LOAD_NOTE)] if indices else []


def rates_held(tables: Tables) -> Iterator[str]:
    """For each setting, the highest rate that was served and the lowest that was not."""
    paced = {index: case for index, case in tables.measured.items() if case.rate}
    names = dict(zip(paced, labels(list(paced.values()), without="rate"), strict=True))
    for name in dict.fromkeys(names.values()):
        rows = tables.cases.iloc[[i for i in paced if names[i] == name]].sort_values("rate")
        held, over = (rows[rows["status"] == each] for each in ("ok", "overloaded"))
        text = "No rate held"
        for row in held[-1:].to_dict("records"):
            tail = f", with a p99 of {p99} ms" if (p99 := number(row["p99_ms"])) else ""
            text = f"The highest rate that held is {row['rate']:,g} calls a second{tail}"
        text += f". At {over['rate'].iloc[0]:,g} it is overloaded." if len(over) else "."
        yield f"{name}: " * bool(name) + text


def memory_tables(tables: Tables, index: int) -> list[Table]:
    measurement, row = tables.measurements[index], tables.cases.iloc[index]
    if not (held := measurement.resident):
        return []
    loaded, calling = held.loaded_mb - held.runtime_mb, held.calling_peak_mb - held.fed_mb
    known = row["weights_mb"] + row["activations_mb"]
    parts = [
        ("the runtime", None, held.runtime_mb),
        ("weights", row["weights_mb"], loaded),
        ("inputs", None, held.fed_mb - held.loaded_mb),
        ("activations", row["activations_mb"], calling),
        ("difference", loaded + calling - known, None),
        ("peak in a call", None, held.calling_peak_mb),
        ("spike at load", None, row["load_spike_mb"]),
        ("peak", None, row["peak_rss_mb"]),
    ]
    rows = [
        [name, *("" if pd.isna(mb) else f"{mb:,.1f}" for mb in sizes)] for name, *sizes in parts
    ]
    notes = [peak_text(measurement), _growth(tables, index), DIFFERENCE]
    if pd.isna(known):
        notes = [
            "The activations cannot be told from the graph without one fixed set of kernels "
            "and shapes."
        ]
    where = f" ({tables.labels[index]})" if len(tables.ids) > 1 else ""
    headings, note = ["<part", "from the graph", "measured"], " ".join(filter(None, notes))
    return [
        Table(
            f"Memory, in MB{where}", headings, [r for r in rows if any(r[1:])], note, per_case=True
        )
    ]


def _growth(tables: Tables, index: int) -> str:
    for group in (group for group in series(tables.measured, "batch") if index in group):
        if len(rows := tables.cases.iloc[group].dropna(subset="activations_mb")) > 1:
            first, last = rows.iloc[0], rows.iloc[-1]
            each_mb = (last["activations_mb"] - first["activations_mb"]) / (
                last["batch"] - first["batch"]
            )
            return f"They grow by {number(each_mb)} MB for each sample."
    return ""


def largest(tables: Tables) -> list[int]:
    """The case with the highest peak, of those whose activations are known if there are any."""
    rows = tables.cases.dropna(subset="runtime_mb")
    known = rows.dropna(subset="activations_mb")
    return list((known if len(known) else rows)["peak_rss_mb"].nlargest(1).index)


def memory_line(tables: Tables, index: int) -> str:
    row = tables.cases.iloc[index]
    sizes = {"runtime": "runtime_mb", "weights": "weights_mb", "activations": "activations_mb"}
    parts = {name: row[column] for name, column in sizes.items() if pd.notna(row[column])}
    parts["the rest"] = row["peak_rss_mb"] - sum(parts.values())
    where = f" ({tables.labels[index]})" if len(tables.ids) > 1 else ""
    listed = ", ".join(f"{name} {size:,.0f}" for name, size in parts.items())
    return f"Memory{where}: {row['peak_rss_mb']:,.0f} MB at the peak: {listed}."
