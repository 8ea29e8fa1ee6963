"""The data for the report's sections on the selected case and on the environment."""

from dataclasses import dataclass, field
from typing import Any

import pandas as pd

from onnxprof.bench.number_format import error_text, interval, number, percent
from onnxprof.profiler.roofline import best_peaks
from onnxprof.profiler.tables import Tables, remainder_parts, title
from onnxprof.report.breakdowns import breakdown_tables
from onnxprof.report.case_tables import input_table
from onnxprof.report.charts.styles import OTHER, type_colour, type_styles
from onnxprof.report.deployment import memory_table
from onnxprof.report.icicle import small_kernel_modules
from onnxprof.report.kernel_tables import slowest_kernels, type_labels
from onnxprof.report.sample_tables import every_sample
from onnxprof.report.summary import Table
from onnxprof.results.columns import KERNELS, REAL, SETTINGS
from onnxprof.results.measurement import Measurement
from onnxprof.results.settings import KEYED, flag_of
from onnxprof.text import counted

MOST_BARS = 12
MOST_FOLDED = 40
_TIMING = {
    "clocks": "timed by clock nodes",
    "host": "the CPU's own work",
    "device": "the provider's kernel events",
    "synchronised": "each launch waited for the device",
    "launch": "launch times only, not cost",
}
# The page gets the columns of kernels.csv, except for these.
_NOT_IN_PAGE = (
    "case",
    "bytes",
    "arithmetic",
    "pattern",
    "input_shapes",
    "output_shapes",
    *SETTINGS,
)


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
    """Return a case's key figures, each as a label, a value and a line of detail."""
    row, measurement = tables.cases.iloc[index], tables.measurements[index]

    def unit(column: str, text: str, scale: float = 1) -> str:
        return "" if pd.isna(row[column]) else text.format(number(row[column] / scale))

    ends = interval(tables.latencies[index])
    costed = percent(row["costed_share"])
    large = pd.notna(row["macs"]) and row["macs"] >= 1e6
    macs = unit("macs", "{} G", 1e9) if large else unit("macs", "{}")
    timing = _TIMING.get("clocks" if measurement.clockings else measurement.timing or "", "")
    error_basis = "of the next token" if measurement.generation else "relative to the original"
    all_facts = [
        ("Latency", unit("latency_ms", "{} ms"), ends and f"95% interval {ends}"),
        ("Throughput", unit("samples_per_s", "{}/s"), "samples"),
        ("95th percentile", unit("p95_ms", "{} ms"), f"of {row['calls']} calls"),
        ("Without copies", unit("without_copies_ms", "{} ms"), "bound to the device"),
        ("Kernels", unit("kernels_ms", "{} ms"), timing),
        ("Multiply-adds", macs, costed and f"FLOPs known for {costed} of the time"),
        ("Load", unit("load_ms", "{} ms"), unit("first_run_ms", "first run {} ms")),
        ("Peak memory", unit("peak_rss_mb", "{} MB"), unit("peak_device_mb", "device {} MB")),
        ("Output error", error_text(row["output_error"], row["error_samples"]), error_basis),
        ("First token", unit("first_token_ms", "{} ms"), unit("tokens_per_s", "then {} tokens/s")),
        ("99th percentile", unit("p99_ms", "{} ms"), unit("served_per_s", "at {} calls/s")),
    ]
    return [fact for fact in all_facts if fact[1]]


def share_lists(tables: Tables, index: int) -> list[tuple[str, list[Bar]]]:
    """Return (title, bars) for a case's time by operator type, and by fused operator types."""
    if index not in tables.timed:
        return []
    styles, names = type_styles(tables), type_labels(tables, [index])

    def bars(frame: pd.DataFrame, key: str) -> list[Bar]:
        rows, shown = tables.rows(frame, index), []
        for row in rows.to_dict("records"):
            colour = type_colour(styles, row[key]) if key == "op_type" else ""
            label = f"{names.get(row[key], row[key])} ({row['count']})"
            shown.append(_bar(label, row["time_ms"], row["share"], colour))
        if len(rest := rows[MOST_BARS:]):
            time_ms, share = rest["time_ms"].sum(), rest["share"].sum()
            more = _bar(f"{len(rest)} more", time_ms, share, type_colour(styles, OTHER))
            more.children, shown = shown[MOST_BARS:], [*shown[:MOST_BARS], more]
        return shown

    remainder = [_bar(name, ms, None) for name, ms in remainder_parts(tables, index).items()]
    return [
        ("Time per operator type", bars(tables.op_types, "op_type") + remainder),
        ("Time per fused pattern", bars(tables.patterns, "pattern")),
    ]


def case_tables(tables: Tables, index: int) -> list[Table]:
    steps, tensors = tables.rows(tables.steps, index), tables.rows(tables.tensors, index)
    generated = {
        "<step": (f"token {step}" for step in steps["step"]),
        "ms": map(number, steps["latency_ms"]),
        "context": map(str, steps["context"]),
        "id": map(str, steps["token"]),
    }
    alive = {
        "<tensor": tensors["tensor"],
        "MB": (number(size / 1e6) for size in tensors["bytes"]),
        "<made by": tensors["layer"],
        "<last read by": tensors["read_by"],
    }
    candidates = [
        slowest_kernels(tables, index, MOST_BARS) if index in tables.timed else None,
        *breakdown_tables(tables, index),
        every_sample(tables, index),
        Table.of("Generated tokens", generated),
        memory_table(tables, index),
        Table.of("Alive at the peak", alive),
        _traffic_table(tables.kernels_of[index]) if index in tables.kernels_of else None,
        input_table(tables, index),
    ]
    return [table for table in candidates if table and table.rows]


def _traffic_table(kernels: pd.DataFrame) -> Table:
    moved = ("read_bytes", "written_bytes", "parameter_bytes")
    rows = [
        [title(kernel), *(number(getattr(kernel, name) / 1e6) for name in moved)]
        for kernel in kernels[kernels["bytes"] > 0].nlargest(6, "bytes").itertuples()
    ]
    headings = ["<layer", "read", "written", "parameters"]
    return Table("The kernels with the most memory traffic, in MB", headings, rows)


def folded(measurement: Measurement) -> str:
    """List the layers for which no kernel ran."""
    names = [f"{name} ({op_type})" for name, op_type in measurement.folded[:MOST_FOLDED]]
    more = len(measurement.folded) - len(names)
    return ", ".join(names) + (f", and {more:,} more in profile.json" if more else "")


def kernel_columns(tables: Tables, index: int) -> dict[str, list[Any]]:
    """Return a case's kernels column by column, for the page's script to sort and filter."""
    if index not in tables.kernels_of:
        return {}
    frame, kernels = tables.kernels_of[index], tables.measurements[index].kernels
    columns: dict[str, list[Any]] = {}
    for name, kind in KERNELS.items():
        if kind == REAL:
            columns[name] = [None if v != v else float(f"{v:.7g}") for v in frame[name].tolist()]
        elif name not in _NOT_IN_PAGE:
            columns[name] = frame[name].astype(object).where(frame[name].notna(), None).tolist()
    return columns | {
        "small_in": small_kernel_modules(tables, index),
        "weights": [k.weights for k in kernels],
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
    for peak in best_peaks(recording.peaks):
        rates = [f"{number(rate)} GFLOP/s in {name}" for name, rate in peak.gflops_per_s.items()]
        where = f"{peak.provider}, {counted(peak.threads, 'thread')}"
        where += f", {peak.host}" if len(recording.machines) > 1 else ""
        rows.append([f"Ceilings: {where}", " · ".join([*rates, f"{number(peak.gb_per_s)} GB/s"])])
    options = {f"{m.case.provider} options": m.provider_options for m in tables.measurements}
    options |= {flag_of(name): getattr(recording.settings, name) for name in KEYED}
    for name, pairs in options.items():
        rows.append([name, " ".join(f"{key}={value}" for key, value in pairs.items())])
    return Table("Environment", ["<what", "<details"], [row for row in rows if row[1]])
