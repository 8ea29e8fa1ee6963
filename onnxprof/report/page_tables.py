"""The data for the report's sections on the selected case and on the environment."""

from collections import defaultdict
from typing import Any

import pandas as pd

from onnxprof.bench.number_format import error_text, interval, number, percent
from onnxprof.profiler.roofline import best_peaks
from onnxprof.profiler.scaling import swept_axes
from onnxprof.profiler.tables import Tables, title
from onnxprof.report.breakdowns import breakdown_tables
from onnxprof.report.case_tables import input_table
from onnxprof.report.deployment import memory_table
from onnxprof.report.kernel_tables import MAX_COLUMNS, op_type_table, slowest_kernels
from onnxprof.report.sample_tables import every_sample
from onnxprof.report.summary import Table, with_rows
from onnxprof.results.measurement import Measurement
from onnxprof.results.settings import KEYED, flag_of
from onnxprof.results.sweeps import series
from onnxprof.text import counted

MAX_ROWS = 12
MAX_FOLDED = 40
_TIMING = {
    "clocks": "the sum of all kernels' times",
    "host": "the sum of all kernels' times",
    "device": "the provider's kernel events",
    "synchronised": "each launch waited for the device",
    "launch": "launch times only, not cost",
}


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
        ("Without copies", unit("without_copies_ms", "{} ms"), "with IO binding"),
        ("Kernel time", unit("kernels_ms", "{} ms"), timing),
        ("Multiply-adds", macs, costed and f"FLOPs known for {costed} of the time"),
        ("Load time", unit("load_ms", "{} ms"), unit("first_run_ms", "first run {} ms")),
        ("Peak memory", unit("peak_rss_mb", "{} MB"), unit("peak_device_mb", "device {} MB")),
        ("Output error", error_text(row["output_error"], row["error_samples"]), error_basis),
        ("First token", unit("first_token_ms", "{} ms"), unit("tokens_per_s", "then {} tokens/s")),
        ("99th percentile", unit("p99_ms", "{} ms"), unit("served_per_s", "at {} calls/s")),
    ]
    return [fact for fact in all_facts if fact[1]]


def case_names(tables: Tables) -> list[str]:
    """Return the selector's name for each case, with its status if it did not run."""
    statuses = (measurement.shown_status()[0] for measurement in tables.measurements)
    return [
        label if status == "ok" else f"{label} ({status})"
        for label, status in zip(tables.labels, statuses, strict=True)
    ]


def case_groups(tables: Tables) -> list[list[int]]:
    """Return lists of case indices to show side by side in one table.

    Cases that differ only in the first swept setting go together. The rest are grouped by model.
    """
    axes = swept_axes(tables)
    groups = series(tables.timed, axes[0]) if axes else []
    rest: dict[str, list[int]] = defaultdict(list)
    for index in sorted(tables.timed.keys() - {index for group in groups for index in group}):
        rest[tables.timed[index].model].append(index)
    return [
        group[start : start + MAX_COLUMNS]
        for group in [*groups, *rest.values()]
        for start in range(0, len(group), MAX_COLUMNS)
    ]


def total_tables(tables: Tables, index: int) -> list[Table]:
    """Return a case's kernel time added up in several ways, such as by operator type."""
    if index not in tables.timed:
        return []
    patterns = tables.rows(tables.patterns, index)
    fused = {
        "<layers in the kernel": patterns["pattern"],
        "kernels": (f"{count:,}" for count in patterns["count"]),
        "ms": map(number, patterns["time_ms"]),
        "share": map(percent, patterns["share"]),
    }
    kernels = tables.kernels_of[index]
    return with_rows(
        *(op_type_table(tables, group) for group in case_groups(tables) if index in group),
        *breakdown_tables(tables, index),
        # Without repeats or fusions, these would say nothing that other tables do not.
        slowest_kernels(tables, index, MAX_ROWS) if kernels["block"].notna().any() else None,
        Table.of("Time by fusion", fused) if (kernels["layers"].str.len() > 1).any() else None,
    )


def memory_tables(tables: Tables, index: int) -> list[Table]:
    tensors = tables.rows(tables.tensors, index)
    alive = {
        "<tensor": tensors["tensor"],
        "MB": (number(size / 1e6) for size in tensors["bytes"]),
        "<written by": tensors["layer"],
        "<last read by": tensors["read_by"],
    }
    return with_rows(
        memory_table(tables, index),
        Table.of("Activations in memory at the peak", alive),
        _traffic_table(tables.kernels_of[index]) if index in tables.kernels_of else None,
    )


def call_tables(tables: Tables, index: int) -> list[Table]:
    """Return the tables of what a case was called with, and of what it generated."""
    steps = tables.rows(tables.steps, index)
    generated = {
        "<step": (f"token {step}" for step in steps["step"]),
        "ms": map(number, steps["latency_ms"]),
        "context": map(str, steps["context"]),
        "id": map(str, steps["token"]),
    }
    return with_rows(
        every_sample(tables, index),
        Table.of("Generated tokens", generated),
        input_table(tables, index),
    )


def _traffic_table(kernels: pd.DataFrame) -> Table:
    moved = ("read_bytes", "written_bytes", "parameter_bytes")
    most: list[Any] = list(kernels[kernels["bytes"] > 0].nlargest(6, "bytes").itertuples())
    rows = [[title(x), *(number(getattr(x, name) / 1e6) for name in moved)] for x in most]
    headings = ["<layer", "read", "written", "parameters"]
    members = [[title(kernel)] for kernel in most]
    return Table("The kernels with the most memory traffic, in MB", headings, rows, members=members)


def folded(measurement: Measurement) -> str:
    """List the layers for which no kernel ran."""
    names = [f"{name} ({op_type})" for name, op_type in measurement.folded[:MAX_FOLDED]]
    more = len(measurement.folded) - len(names)
    return ", ".join(names) + (f", and {more:,} more in profile.json" if more else "")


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
        rates.append(f"{number(peak.gb_per_s)} GB/s")
        rows.append([f"Peak compute and bandwidth: {where}", " · ".join(rates)])
    options = {f"{m.case.provider} options": m.provider_options for m in tables.measurements}
    options |= {flag_of(name): getattr(recording.settings, name) for name in KEYED}
    for name, pairs in options.items():
        rows.append([name, " ".join(f"{key}={value}" for key, value in pairs.items())])
    return Table("Environment", ["<what", "<details"], [row for row in rows if row[1]])
