"""The data behind the report's sections on one case, and on the environment."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import pandas as pd

from onnxprof.analysis.tables import Tables, title
from onnxprof.analysis.wording import interval, number, percent, small
from onnxprof.report.charts.canvas import OTHER, type_styles
from onnxprof.report.summary import Table
from onnxprof.results.recording import Measurement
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
_NUMBERS = (
    "time_ms raw_time_ms spread_ms launch_ms share calls gflops_per_s gb_per_s lost_ms "
    "ceiling_share"
).split()
_COUNTS = "macs flops read_bytes written_bytes parameter_bytes".split()
_TEXTS = (
    "kernel op_type layers layer_types module origin provider bound implementation within resolved"
).split()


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
    found = [
        ("Latency", unit("latency_ms", "{} ms"), ends and f"95% interval {ends}"),
        ("Throughput", unit("samples_per_s", "{}/s"), "samples"),
        ("95th percentile", unit("p95_ms", "{} ms"), f"of {row['calls']} calls"),
        ("Without copies", unit("without_copies_ms", "{} ms"), "bound to the device"),
        ("Kernels", unit("kernels_ms", "{} ms"), _TIMING.get(measurement.timing or "", "")),
        (
            "Multiply-adds",
            unit("macs", "{} G", 1e9)
            if measurement.kernels and row["macs"] is not pd.NA and row["macs"] >= 1e6
            else unit("macs", "{}"),
            costed and f"FLOPs known for {costed} of the time",
        ),
        ("Load", unit("load_ms", "{} ms"), unit("first_run_ms", "first run {} ms")),
        ("Peak memory", unit("peak_rss_mb", "{} MB"), unit("peak_device_mb", "device {} MB")),
        ("Output error", small(row["output_error"]), "relative L2"),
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
        bars = [
            _bar(
                f"{row[key]} ×{row['count']}",
                row["time_ms"],
                row["share"],
                styles.get(row[key], styles[OTHER])["color"] if key == "op_type" else "",
            )
            for row in rows[:MOST_BARS].to_dict("records")
        ]
        if len(rest := rows[MOST_BARS:]):
            bars.append(
                _bar(
                    f"{len(rest)} more",
                    rest["time_ms"].sum(),
                    rest["share"].sum(),
                    styles[OTHER]["color"],
                )
            )
        if key == "op_type" and not pd.isna(remainder := tables.cases["remainder_ms"][index]):
            bars.append(_bar("remainder (latency less kernels)", remainder, None))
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
    kernels = kernels[kernels["bytes"] > 0].nlargest(6, "bytes")
    rows = [
        [title(kernel), *(number(getattr(kernel, name) / 1e6) for name in _COUNTS[2:])]
        for kernel in kernels.itertuples()
    ]
    return (
        Table("Most memory traffic, in MB", ["<layer", "read", "written", "parameters"], rows)
        if rows
        else None
    )


def folded(measurement: Measurement) -> str:
    names = [f"{name} ({op_type})" for name, op_type in measurement.folded[:MOST_FOLDED]]
    more = len(measurement.folded) - len(names)
    return ", ".join(names) + (f", and {more:,} more in profile.json" if more else "")


def kernel_columns(tables: Tables, index: int) -> dict[str, list[Any]]:
    if index not in tables.kernels_of:
        return {}
    frame, kernels = tables.kernels_of[index], tables.measurements[index].kernels
    columns = {
        name: frame[name].astype(object).where(frame[name].notna(), None).tolist()
        for name in _TEXTS + _COUNTS
    }
    columns |= {
        name: [None if v != v else float(f"{v:.4g}") for v in frame[name].tolist()]
        for name in _NUMBERS
    }
    return columns | {
        "inputs": [k.inputs for k in kernels],
        "outputs": [k.outputs for k in kernels],
    }


def environment(tables: Tables) -> Table:
    recording = tables.recording
    made = "Measured" if recording.measured_by == "onnxprof" else "Imported"
    rows = [[made, f"{recording.created} by onnxprof {recording.onnxprof}"]]
    for source in recording.sources:
        size = (
            f"{source.layers:,} layers, {number((source.weight_bytes or 0) / 1e6)} MB of weights"
            if source.layers
            else ""
        )
        parts = [
            source.given,
            size,
            source.weights,
            source.sha256 and f"SHA-256 {source.sha256[:16]}",
        ]
        rows.append([source.name, " · ".join(filter(None, parts))])
    for host, machine in recording.machines.items():
        cores = f"{counted(machine.cores, 'usable core')} of {machine.logical_cpus} logical"
        versions = [f"{name} {version}" for name, version in machine.versions.items()]
        parts = [
            machine.system,
            machine.cpu,
            cores,
            f"{machine.memory_mb / 1e3:.1f} GB",
            *machine.gpus,
            *versions,
        ]
        rows += [
            [f"Host {host}", " · ".join(parts)],
            ["Instruction sets", " ".join(machine.instruction_sets)],
        ]
    for ceiling in recording.ceilings:
        rates = [f"{number(rate)} GFLOP/s in {name}" for name, rate in ceiling.gflops_per_s.items()]
        where = f"{ceiling.provider}, {counted(ceiling.threads, 'thread')}" + (
            f", {ceiling.host}" if len(recording.machines) > 1 else ""
        )
        rows.append(
            [f"Ceilings: {where}", " · ".join([*rates, f"{number(ceiling.gb_per_s)} GB/s"])]
        )
    settings = recording.settings
    options = {f"{m.case.provider} options": m.provider_options for m in tables.measurements}
    options |= {
        "--provider-option": settings.provider_option,
        "--session-option": settings.session_option,
        "--env": settings.env,
    }
    rows += [[name, " ".join(f"{k}={v}" for k, v in own.items())] for name, own in options.items()]
    return Table("Environment", ["<what", "<details"], [row for row in rows if row[1]])
