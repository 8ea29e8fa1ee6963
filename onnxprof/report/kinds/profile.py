"""The summary of a profile."""

from collections import defaultdict
from typing import Any

import pandas as pd

from onnxprof.analysis.findings import crossovers, findings
from onnxprof.analysis.scaling import scaling_table, swept_axes
from onnxprof.analysis.tables import Tables, title
from onnxprof.analysis.wording import interval, number, percent, small
from onnxprof.report.summary import Summary, Table
from onnxprof.results.case import labels, series
from onnxprof.text import some

MOST_COLUMNS = 6
MOST_TYPES = 8
MOST_KERNELS = 8
MOST_INPUTS = 8
# Of each kind of table in the details.
MOST_TABLES = 4


def describe(summary: Summary, tables: Tables) -> None:
    summary.findings = findings(tables)
    summary.headlines = crossovers(tables)
    if len(tables.recording.sources) > 1:
        summary.overview.append(_models(tables))
    if any(tables.latencies):
        summary.overview.append(latency_table(tables, list(range(len(tables.ids)))))
    groups = case_groups(tables)[:MOST_TABLES]
    summary.details += [_op_types(tables, group) for group in groups]
    firsts = [i for group in groups for i in (group[:1] if swept_axes(tables) else group)]
    summary.details += [slowest_kernels(tables, index) for index in firsts[:MOST_TABLES]]
    summary.details += growth_tables(tables, "op_type")[:1] + input_tables(tables)[:MOST_TABLES]


def case_groups(tables: Tables) -> list[list[int]]:
    """Cases with kernel times that belong side by side: a sweep's, or else one model's."""
    axes = swept_axes(tables)
    groups = series(tables.timed, axes[0]) if axes else []
    rest: dict[str, list[int]] = defaultdict(list)
    for index in sorted(tables.timed.keys() - {index for group in groups for index in group}):
        rest[tables.timed[index].model].append(index)
    return [
        group[start : start + MOST_COLUMNS]
        for group in [*groups, *rest.values()]
        for start in range(0, len(group), MOST_COLUMNS)
    ]


def latency_table(tables: Tables, indices: list[int], heading: str = "Latency") -> Table:
    rows = []
    for index in indices:
        row, estimate = tables.cases.iloc[index], tables.latencies[index]
        rows.append(
            [
                tables.labels[index],
                number(row["latency_ms"]),
                interval(estimate),
                *(number(row[c]) for c in ("p95_ms", "samples_per_s", "without_copies_ms")),
                small(row["output_error"]),
                "" if row["status"] == "ok" else row["status"],
            ]
        )
    headings = [
        "<case",
        "ms",
        "95% interval",
        "p95 ms",
        "samples/s",
        "no copies ms",
        "error",
        "<status",
    ]
    return Table(heading, headings, rows).without_empty_columns()


def _models(tables: Tables) -> Table:
    rows = []
    hosts = len(tables.recording.machines) > 1
    for (model, host), cases in tables.cases.groupby(["model", "host"], sort=False, dropna=False):
        ok = cases[cases["status"] == "ok"]
        types = tables.op_types[tables.op_types["case"].isin(ok["case"][:1])].dropna()
        rows.append(
            [
                str(model),
                str(host) if hosts and not pd.isna(host) else "",
                number(ok["latency_ms"].min()),
                number(ok["samples_per_s"].max()),
                number((ok["macs"] / ok["batch"] / 1e9).min()),
                some(f"{row.op_type} {percent(row.share)}" for row in types[:1].itertuples()),
                f"{len(ok)} of {len(cases)}",
            ]
        )
    headings = [
        "<model",
        "<host",
        "least ms",
        "most samples/s",
        "GMAC/sample",
        "<mostly",
        "cases ok",
    ]
    return Table("Models", headings, rows).without_empty_columns()


def _op_types(tables: Tables, group: list[int]) -> Table:
    columns = [tables.rows(tables.op_types, index).set_index("op_type") for index in group]
    times = pd.concat([column["time_ms"] for column in columns], axis=1, keys=group)
    totals = times.sum()
    times = times.loc[(times / totals).max(axis=1).sort_values(ascending=False).index]
    if len(times) > MOST_TYPES + 1:
        rest = (
            times[MOST_TYPES:].sum(min_count=1).to_frame(f"{len(times) - MOST_TYPES} other types")
        )
        times = pd.concat([times[:MOST_TYPES], rest.T])

    def cell(time_ms: Any, index: Any) -> str:
        return (
            ""
            if pd.isna(time_ms)
            else f"{number(time_ms)}  {percent(time_ms / (totals[index] or 1)):>4}"
        )

    rows = [[str(name), *map(cell, row, group)] for name, row in times.iterrows()]
    remainder = tables.cases["remainder_ms"][group]
    if remainder.notna().any():
        rows.append(["remainder", *(number(time_ms, 2) + " " * 6 for time_ms in remainder)])
    cases = [tables.timed[index] for index in group]
    own = labels(cases) if len(group) > 1 else ["ms"]
    shared = [
        word for word in tables.labels[group[0]].split(", ") if word not in own[0].split(", ")
    ]
    where = f" ({', '.join(shared)})" if shared and len(tables.ids) > len(group) else ""
    note = "The remainder is the latency less the kernels' sum." if remainder.notna().any() else ""
    return Table(
        f"Time per operator type, in ms{where}",
        ["<type", *own],
        rows,
        note,
        per_case=len(group) == 1,
    )


def slowest_kernels(tables: Tables, index: int) -> Table:
    kernels: Any = tables.kernels_of[index].nlargest(MOST_KERNELS, "time_ms")
    rows = [
        [
            title(kernel),
            kernel.pattern,
            ("" if kernel.resolved else "~") + number(kernel.time_ms),
            number(kernel.spread_ms, 1),
            percent(kernel.share),
            number(kernel.gflops_per_s or None),
        ]
        for kernel in kernels.itertuples()
    ]
    where = f" ({tables.labels[index]})" if len(tables.ids) > 1 else ""
    note = "" if kernels["resolved"].all() else "~ marks a time too short to resolve."
    headings = ["<layer", "<computes", "ms", "±", "share", "GFLOP/s"]
    return Table(f"Slowest kernels{where}", headings, rows, note).without_empty_columns()


def growth_tables(tables: Tables, level: str) -> list[Table]:
    scaling = scaling_table(tables)
    found = []
    for (name, axis), fits in scaling[scaling["level"] == level].groupby(
        ["series", "axis"], sort=False
    ):
        rows = [
            [fit["name"], number(fit["fixed_ms"]), number(fit["per_unit_ms"]), fit["growth"]]
            for fit in fits[:MOST_TYPES].fillna({"growth": ""}).to_dict("records")
        ]
        unit = "sample" if axis == "batch" else "unit"
        each = "type" if level == "op_type" else "layer"
        headings = [f"<{each}", "fixed ms", f"ms per {unit}", "<growth"]
        table = Table(f"Growth with {axis}, by {each} ({name})", headings, rows)
        found.append(table.without_empty_columns())
    return found


def input_tables(tables: Tables) -> list[Table]:
    """For the first case of each model and phase."""
    firsts: dict[tuple[str, str], int] = {}
    for index, measurement in enumerate(tables.measurements):
        if measurement.inputs:
            firsts.setdefault((measurement.case.model, measurement.case.variant), index)
    return [input_table(tables, index) for index in firsts.values()]


def input_table(tables: Tables, index: int) -> Table:
    inputs = tables.measurements[index].inputs
    rows = [
        [
            each.name,
            each.dtype,
            "×".join(map(str, each.shape or ())) or "scalar",
            each.values,
            each.flags,
        ]
        for each in inputs[:MOST_INPUTS]
    ]
    where = f" ({tables.labels[index]})" if len(tables.ids) > 1 else ""
    note = (
        f"And {len(inputs) - MOST_INPUTS} more, listed in profile.json."
        if len(inputs) > MOST_INPUTS
        else ""
    )
    return Table(
        f"Inputs{where}",
        ["<input", "<type", "<shape", "<values", "<change with"],
        rows,
        note,
        per_case=True,
    )
