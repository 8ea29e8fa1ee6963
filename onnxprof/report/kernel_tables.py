"""The tables of time by operator type and by kernel."""

import re
from dataclasses import replace
from typing import Any

import pandas as pd

from onnxprof.bench.number_format import SAME_RATIO, number, percent
from onnxprof.graph.op_types import family
from onnxprof.profiler.blocks import by_block
from onnxprof.profiler.caveats import is_mismatched
from onnxprof.profiler.kernel_rows import main_value_by
from onnxprof.profiler.tables import Tables, remainder_parts
from onnxprof.report.model_tables import times_by
from onnxprof.report.summary import Table, titled
from onnxprof.results.sweeps import label_words, labels
from onnxprof.text import short, some

MAX_COLUMNS, MAX_TYPES, MAX_KERNELS = 6, 8, 8
# Without --verbose, the terminal has room for this many types.
GLANCE_TYPES = 4
_REMAINDER = {
    "the call itself": "The call itself is the time before the first kernel and after the last.",
    "copying in": "Copying is the transfer of inputs and outputs, each timed separately.",
    "copying out": "",
    "device idle": "The device is idle while it waits for the next kernel launch.",
    "other programs": "Other programs is the latency minus that of the undisturbed calls.",
    "waits and pauses": "Waits and pauses are the latency minus that of back-to-back calls.",
    "unexplained": "Unexplained is the latency minus all the other rows.",
    "remainder": "The remainder is the latency minus the sum of the kernel times.",
}
KERNEL_LEGEND = "A kernel is a node that the runtime ran, and can compute several of your layers."
_KERNEL_TERMS = {
    "± ms": "± is half the interquartile range of repeated timings.",
    "share": "Share is the percentage of all kernel time.",
}


def types_at_a_glance(tables: Tables, group: list[int]) -> Table:
    table = replace(op_type_table(tables, group, brief=True), legend="")
    if len(group) <= MAX_COLUMNS:
        return table
    # So many labels do not fit side by side, so each case gets a row.
    types, *times = zip(*table.rows, strict=True)
    transposed = [
        [label, *(cell.partition(" ")[0] for cell in cells)]
        for label, cells in zip(table.headings[1:], times, strict=True)
    ]
    return replace(table, headings=["<configuration", *types], rows=transposed)


def type_labels(tables: Tables, group: list[int]) -> dict[str, str]:
    """Label the operator types that the user knows by another name, as in QuickGelu (SiLU)."""
    kernels = pd.concat(
        [tables.kernels_of[index][["op_type", "operator", "time_ms"]] for index in group]
    )
    operators = main_value_by(kernels, "op_type", "operator")
    return {op: f"{op} ({own})" for op, own in operators.items() if family(own) != family(op)}


def op_type_table(tables: Tables, group: list[int], brief: bool = False) -> Table:
    """Tabulate time by operator type. `brief` lists fewer types and omits time outside kernels."""
    most = GLANCE_TYPES if brief else MAX_TYPES
    times = times_by(tables, "op_type", group).rename(index=type_labels(tables, group))
    totals = times.sum()
    others = list(map(str, times.index[most:])) if len(times) > most + 1 else []
    if others:
        rest = times[most:].sum(min_count=1).to_frame(f"{len(others)} other types")
        times = pd.concat([times[:most], rest.T])

    def cell(time_ms: Any, index: Any) -> str:
        share = percent(time_ms / (totals[index] or 1))
        return "" if pd.isna(time_ms) else f"{number(time_ms)}  {share:>4}"

    rows = [[str(name), *map(cell, row, group)] for name, row in times.iterrows()]
    remainder = pd.DataFrame([remainder_parts(tables, index) for index in group])
    for name in [] if brief else remainder:
        rows.append([str(name), *(number(ms, 2) + " " * 6 for ms in remainder[name])])
    cases = [tables.timed[index] for index in group]
    case_columns = labels(cases) if len(group) > 1 else ["ms"]
    in_heading = label_words(cases)[0] if len(group) > 1 else []
    in_label = label_words([m.case for m in tables.measurements])[group[0]]
    shared = [word for word in in_label if word not in in_heading]
    where = f" ({', '.join(shared)})" if shared and len(tables.ids) > len(group) else ""
    legend = [f"The other types are {', '.join(others)}."] * bool(others)
    legend += filter(None, (_REMAINDER[str(name)] for name in remainder))
    off = some((tables.labels[index] for index in group if is_mismatched(tables, index)), 2, "; ")
    note = ""
    if off:
        note = f"For {off}, these times are approximate, because they do not add up to the latency."
    elif (totals > (1 + SAME_RATIO) * tables.cases["latency_ms"][group]).any():
        note = "Kernels are timed in separate calls, so their sum can exceed the latency."
    heading = f"Time per operator type, in ms{where}"
    return Table(heading, ["<type", *case_columns], rows, note, len(group) == 1, " ".join(legend))


def slowest_kernels(
    tables: Tables, index: int, most: int = MAX_KERNELS, brief: bool = False
) -> Table:
    """Tabulate the slowest kernels. `brief` gives their shapes in place of the finer figures."""
    groups: Any = by_block(tables.kernels_of[index])
    rows = list(groups[:most].itertuples())
    columns = {
        "<layer": map(_group_name, rows),
        "<operation": (_computes(row) if brief else row.pattern for row in rows),
        "<shape": (row.shape for row in rows if brief),
        "ms": (("" if row.resolved else "~") + number(row.time_ms) for row in rows),
        "± ms": (number(row.spread_ms, 1) for row in rows),
        "share": (percent(row.share) for row in rows),
        "GFLOP/s": (number(row.gflops_per_s or None) for row in rows),
    }
    for heading in ("± ms", "GFLOP/s") if brief else ():
        del columns[heading]
    notes = []
    if not all(row.resolved for row in rows):
        notes.append("~ marks a time too short to measure reliably.")
    if odd := [f"{short(name)} ({number(ratio, 2)}×)" for row in rows for name, ratio in row.odd]:
        notes.append(
            f"These layers differ from the median of the layers in their row: {some(odd)}."
        )
    title, members = titled("Slowest kernels", tables, index), [row.members for row in rows]
    repeats = " A row with a count adds up repeated layers." * any(x.repeats > 1 for x in rows)
    note, legend = " ".join(notes), KERNEL_LEGEND + repeats
    table = Table.of(title, columns, note, legend=legend, terms=_KERNEL_TERMS, members=members)
    return replace(table, per_case=True, most=most)


def _computes(row: Any) -> str:
    return str(row.kind if row.kind.endswith(" conv") else row.operator)


def _group_name(row: Any) -> str:
    """Return the label for a row of repeated layers, such as "Conv_1 and 3 like it"."""
    if row.repeats == 1:
        return str(row.name)
    if re.search(r"\*$| #\d+$", row.name):
        return f"{short(row.first)} and {row.repeats - 1} like it"
    return f"{short(row.name)} ({row.repeats} layers)"
