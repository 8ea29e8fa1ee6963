"""The data behind the report's sections on one case, and on the environment."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import pandas as pd

from onnxprof.analysis.roofline import highest
from onnxprof.analysis.tables import Tables, remainder_parts, title
from onnxprof.analysis.wording import error_text, interval, number, percent
from onnxprof.report.charts.canvas import OTHER, type_styles
from onnxprof.report.summary import Table
from onnxprof.results.columns import KERNELS, REAL
from onnxprof.results.recording import Measurement
from onnxprof.results.settings import KEYED, flag_of
from onnxprof.text import counted

MOST_BARS = 12
MOST_CHILDREN = 25
# A module under this share of the time is not opened up any further.
OPENED_SHARE = 0.002
MOST_FOLDED = 40
_TIMING = {
    "host": "the CPU's own work",
    "device": "the provider's kernel events",
    "synchronised": "each launch waited for the device",
    "launch": "launch times only, not cost",
}
# The page gets the columns of kernels.csv, except for these.
_NOT_IN_PAGE = ("case", "bytes", "arithmetic", "pattern")


@dataclass
class Bar:
    name: str
    time: str
    share: str
    # Of the full width, in percent.
    length: float
    colour: str = ""
    children: list["Bar"] = field(default_factory=list)


def _bar(name: str, time_ms: Any, share: Any, colour: str = "") -> Bar:
    length = 0 if pd.isna(share) else round(100 * min(max(share, 0), 1), 1)
    return Bar(name, number(time_ms), percent(share), length, colour)


def facts(tables: Tables, index: int) -> list[tuple[str, str, str]]:
    """A label, a figure, and a line under it."""
    row, measurement = tables.cases.iloc[index], tables.measurements[index]

    def unit(column: str, text: str, scale: float = 1) -> str:
        return "" if pd.isna(row[column]) else text.format(number(row[column] / scale))

    ends = interval(tables.latencies[index])
    costed = percent(row["costed_share"])
    large = pd.notna(row["macs"]) and row["macs"] >= 1e6
    macs = unit("macs", "{} G", 1e9) if large else unit("macs", "{}")
    found = [
        ("Latency", unit("latency_ms", "{} ms"), ends and f"95% interval {ends}"),
        ("Throughput", unit("samples_per_s", "{}/s"), "samples"),
        ("95th percentile", unit("p95_ms", "{} ms"), f"of {row['calls']} calls"),
        ("Without copies", unit("without_copies_ms", "{} ms"), "bound to the device"),
        (
            "Kernels",
            unit("kernels_ms", "{} ms"),
            "timed by clock nodes"
            if measurement.clockings
            else _TIMING.get(measurement.timing or "", ""),
        ),
        ("Multiply-adds", macs, costed and f"FLOPs known for {costed} of the time"),
        ("Load", unit("load_ms", "{} ms"), unit("first_run_ms", "first run {} ms")),
        ("Peak memory", unit("peak_rss_mb", "{} MB"), unit("peak_device_mb", "device {} MB")),
        ("Output error", error_text(row["output_error"], row["error_samples"]), "relative L2"),
    ]
    return [fact for fact in found if fact[1]]


def share_lists(tables: Tables, index: int) -> list[tuple[str, list[Bar]]]:
    if index not in tables.timed:
        return []
    styles = type_styles(tables)
    lists = []
    for heading, table, key in (
        ("Time per operator type", tables.op_types, "op_type"),
        ("Time per fused pattern", tables.patterns, "pattern"),
    ):
        rows = tables.rows(table, index)
        looks = styles if key == "op_type" else {}
        bars = []
        for row in rows[:MOST_BARS].to_dict("records"):
            colour = looks.get(row[key], looks[OTHER])["color"] if looks else ""
            bars.append(_bar(f"{row[key]} ×{row['count']}", row["time_ms"], row["share"], colour))
        if len(rest := rows[MOST_BARS:]):
            time_ms, share = rest["time_ms"].sum(), rest["share"].sum()
            bars.append(_bar(f"{len(rest)} more", time_ms, share, styles[OTHER]["color"]))
        if key == "op_type":
            bars += [_bar(name, ms, None) for name, ms in remainder_parts(tables, index).items()]
        lists.append((heading, bars))
    return lists


def module_tree(tables: Tables, index: int) -> list[Bar]:
    if index not in tables.timed or tables.kernels_of[index]["module"].isna().all():
        return []
    children: dict[str | None, list[dict[Any, Any]]] = defaultdict(list)
    for row in tables.rows(tables.modules, index).to_dict("records"):
        children[row["module"].rpartition(".")[0] if row["depth"] > 1 else None].append(row)

    def bars(parent: str | None) -> list[Bar]:
        found = []
        for row in children[parent][:MOST_CHILDREN]:
            name, path = row["module"].rpartition(".")[2], row["module"]
            # A module with a single child has nothing to choose between.
            while len(children[path]) == 1 and children[path][0]["time_ms"] >= row["time_ms"]:
                path = children[path][0]["module"]
                name += "." + path.rpartition(".")[2]
            found.append(bar := _bar(name, row["time_ms"], row["share"]))
            bar.children = bars(path) if row["share"] >= OPENED_SHARE else []
        if rest := children[parent][MOST_CHILDREN:]:
            time_ms, share = (sum(row[column] for row in rest) for column in ("time_ms", "share"))
            found.append(_bar(f"{len(rest)} more", time_ms, share))
        return found

    return bars(None)


def memory(tables: Tables, index: int) -> Table | None:
    if index not in tables.kernels_of:
        return None
    kernels = tables.kernels_of[index]
    moved = ("read_bytes", "written_bytes", "parameter_bytes")
    kernels = kernels[kernels["bytes"] > 0].nlargest(6, "bytes")
    rows = [
        [title(kernel), *(number(getattr(kernel, name) / 1e6) for name in moved)]
        for kernel in kernels.itertuples()
    ]
    headings = ["<layer", "read", "written", "parameters"]
    return Table("Most memory traffic, in MB", headings, rows) if rows else None


def folded(measurement: Measurement) -> str:
    names = [f"{name} ({op_type})" for name, op_type in measurement.folded[:MOST_FOLDED]]
    more = len(measurement.folded) - len(names)
    return ", ".join(names) + (f", and {more:,} more in profile.json" if more else "")


def kernel_columns(tables: Tables, index: int) -> dict[str, list[Any]]:
    if index not in tables.kernels_of:
        return {}
    frame, kernels = tables.kernels_of[index], tables.measurements[index].kernels
    columns: dict[str, list[Any]] = {}
    for name, kind in KERNELS.items():
        if kind == REAL:
            columns[name] = [None if v != v else float(f"{v:.4g}") for v in frame[name].tolist()]
        elif name not in _NOT_IN_PAGE:
            columns[name] = frame[name].astype(object).where(frame[name].notna(), None).tolist()
    return columns | {
        "inputs": [k.inputs for k in kernels],
        "outputs": [k.outputs for k in kernels],
    }


def environment(tables: Tables) -> Table:
    recording = tables.recording
    made = "Measured" if recording.measured_by == "onnxprof" else "Imported"
    rows = [[made, f"{recording.created} by onnxprof {recording.onnxprof}"]]
    for source in recording.sources:
        weights_mb = number((source.weight_bytes or 0) / 1e6)
        size = f"{source.layers:,} layers, {weights_mb} MB of weights" if source.layers else ""
        digest = source.sha256 and f"SHA-256 {source.sha256[:16]}"
        parts = [source.given, size, source.weights, digest]
        rows.append([source.name, " · ".join(filter(None, parts))])
    for host, machine in recording.machines.items():
        cores = f"{counted(machine.cores, 'usable core')} of {machine.logical_cpus} logical"
        versions = [f"{name} {version}" for name, version in machine.versions.items()]
        memory_gb = f"{machine.memory_mb / 1e3:.1f} GB"
        parts = [machine.system, machine.cpu, cores, memory_gb, *machine.gpus, *versions]
        rows.append([f"Host {host}", " · ".join(parts)])
        rows.append(["Instruction sets", " ".join(machine.instruction_sets)])
    for ceiling in highest(recording.ceilings):
        rates = [f"{number(rate)} GFLOP/s in {name}" for name, rate in ceiling.gflops_per_s.items()]
        where = f"{ceiling.provider}, {counted(ceiling.threads, 'thread')}" + (
            f", {ceiling.host}" if len(recording.machines) > 1 else ""
        )
        rows.append(
            [f"Ceilings: {where}", " · ".join([*rates, f"{number(ceiling.gb_per_s)} GB/s"])]
        )
    options = {f"{m.case.provider} options": m.provider_options for m in tables.measurements}
    options |= {flag_of(name): getattr(recording.settings, name) for name in KEYED}
    rows += [[name, " ".join(f"{k}={v}" for k, v in own.items())] for name, own in options.items()]
    return Table("Environment", ["<what", "<details"], [row for row in rows if row[1]])
