"""Builds the tables that every view is made from. An unknown value is missing, never 0."""

from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from typing import Any, Generic

import pandas as pd
from msgspec.structs import asdict

from onnxprof.bench import statistics
from onnxprof.bench.load_statistics import load_figures
from onnxprof.graph.op_types import may_be_heavy
from onnxprof.profiler.blocks import block_names
from onnxprof.profiler.correction import KernelTimes, kernel_times
from onnxprof.profiler.gpu import gpu_figures
from onnxprof.profiler.kernel_columns import kernel_row, speedups
from onnxprof.profiler.kernel_text import operator_text
from onnxprof.profiler.memory import memory_figures
from onnxprof.profiler.roofline import add_rates, macs_at_peak_ms, peak_for
from onnxprof.profiler.tokens import first_token_ms, step_rows, tokens_per_s
from onnxprof.results import columns
from onnxprof.results.case import AXES, Case
from onnxprof.results.measurement import Measurement, Status
from onnxprof.results.recording import Kind
from onnxprof.results.score import Score
from onnxprof.results.sweeps import identifiers, labels, series
from onnxprof.runtime.devices.providers import CPU
from onnxprof.text import short

_REMAINDER = {
    "the call itself": "call_ms",
    "copying in": "copy_in_ms",
    "copying out": "copy_out_ms",
    "device idle": "idle_ms",
}
_NO_MODULE = {"model": "(top level)", "inserted": "(inserted)", "unknown": "(unknown)"}
# Deeper module paths are rolled up into their ancestor at this depth.
MAX_MODULE_DEPTH = 16
_Rows = Callable[[Measurement], Iterable[dict[str, Any]]]


def table(rows: pd.DataFrame | list[dict[str, Any]], spec: columns.Columns) -> pd.DataFrame:
    """Return the rows as a frame with exactly the columns of `spec`, in its order and types."""
    frame = pd.DataFrame(rows, columns=list(spec), dtype=object) if isinstance(rows, list) else rows
    types = {name: kind for name, kind in spec.items() if kind}
    return frame[list(spec)].astype(types).infer_objects()


def title(kernel: Any) -> str:
    """Return the name that a row of the kernel table is known by: its main layer's, or its own."""
    return str(kernel.layers[0] if kernel.layers else kernel.kernel)


def _settings(case: Case) -> dict[str, Any]:
    axes = {axis.name: getattr(case, axis.name) for axis in AXES}
    return {"model": case.model, **axes, "dims": " ".join(case.dim_sizes) or None}


def _has_costs(measurement: Measurement) -> bool:
    return measurement.has_kernel_times and measurement.timing != "launch"


def score_figures(score: Score | None) -> dict[str, Any]:
    low, high = score.interval() if score else (None, None)
    return {
        "metric": score and score.metric,
        "quality": score and score.after,
        "quality_drop": score and score.drop,
        "quality_drop_low": low,
        "quality_drop_high": high,
        "quality_before": score and score.before,
        "quality_samples": score and score.samples,
    }


class Tables(Generic[Kind]):
    """A recording's tables, each computed on first use. Case `i` is measurement `i`."""

    def __init__(self, recording: Kind) -> None:
        self.recording = recording
        self.measurements = recording.measurements
        cases = [measurement.case for measurement in self.measurements]
        self.ids = identifiers(cases)
        self.labels = labels(cases)
        self.latencies = [statistics.latency(measurement) for measurement in self.measurements]
        self.measured: dict[int, Case] = {
            index: m.case
            for index, m in enumerate(self.measurements)
            if m.status is Status.OK and (m.turns or m.kernels or m.overload)
        }
        # The latencies that a conclusion may rest on.
        self.trusted = [statistics.latency(statistics.trusted(m)) for m in self.measurements]
        self.trusted_ms = {i: latency.value for i in self.measured if (latency := self.trusted[i])}
        # The cases that have kernel times which are costs, and not launch times.
        self.timed = {
            index: case
            for index, case in self.measured.items()
            if _has_costs(self.measurements[index])
        }

    @cached_property
    def kernels_of(self) -> dict[int, pd.DataFrame]:
        """The table of each traced case's kernels, in the order that they ran."""
        frames = {i: self._kernel_frame(i) for i, m in enumerate(self.measurements) if m.kernels}
        for fewest, *others in series(self.timed, "threads"):
            for index in (fewest, *others):
                frames[index]["thread_speedup"] = speedups(frames[fewest], frames[index])
        return frames

    def layers_ms(self, index: int, layers: Iterable[str]) -> float:
        """Return the time of a case's kernels that compute any of these layers."""
        kernels, names = self.kernels_of[index], set(layers)
        return float(kernels["time_ms"][[not names.isdisjoint(x) for x in kernels["layers"]]].sum())

    def with_short_names(self, text: str) -> str:
        """Return a text in which the long names of layers and tensors are shortened."""
        for name in self._long_names:
            text = text.replace(name, short(name))
        return text

    @cached_property
    def _long_names(self) -> list[str]:
        names = {name for m in self.measurements for k in m.kernels for name in (k.name, *k.layers)}
        names |= {tensor.tensor for m in self.measurements for tensor in m.alive}
        return sorted((name for name in names if short(name) != name), key=len, reverse=True)

    def where(self, index: int) -> str:
        """Return the label that identifies a case in a message, or "" if it is the only case."""
        return self.labels[index] if len(self.ids) > 1 else ""

    @cached_property
    def _times(self) -> dict[int, KernelTimes]:
        return {i: kernel_times(m) for i, m in enumerate(self.measurements) if m.has_kernel_times}

    def _kernel_frame(self, index: int) -> pd.DataFrame:
        measurement = self.measurements[index]
        rows = [kernel_row(kernel) for kernel in measurement.kernels]
        frame = table(rows, columns.KERNELS)
        frame["case"], frame["resolved"] = self.ids[index], False
        settings = _settings(measurement.case)
        for name, dtype in columns.SETTINGS.items():
            frame[name] = pd.Series(settings[name], frame.index, dtype)
        frame["operator"] = list(map(operator_text, measurement.kernels))
        frame["block"] = pd.Series(block_names(measurement.kernels), dtype=object)
        times = self._times.get(index)
        if times and measurement.timing == "launch":
            frame["launch_ms"] = times.raw_ms
        elif times:
            frame["time_ms"], frame["raw_time_ms"] = times.time_ms, times.raw_ms
            frame["spread_ms"], frame["resolved"] = times.spread_ms, times.resolved
            frame["share"] = frame["time_ms"] / (frame["time_ms"].sum() or float("nan"))
        add_rates(frame, measurement.kernels, peak_for(self.recording.peaks, measurement))
        return frame

    @cached_property
    def kernels(self) -> pd.DataFrame:
        frames = list(self.kernels_of.values())
        return table(pd.concat(frames, ignore_index=True) if frames else [], columns.KERNELS)

    @cached_property
    def cases(self) -> pd.DataFrame:
        return table([self._case_row(index) for index in range(len(self.ids))], columns.CASES)

    def _case_row(self, index: int) -> dict[str, Any]:
        measurement, estimate = self.measurements[index], self.latencies[index]
        case, calls = measurement.case, statistics.all_calls(measurement)
        copy_in_ms, copy_out_ms = statistics.copies_ms(measurement)
        load = load_figures(measurement)
        calls_per_s = load["served_per_s"] or (estimate and 1e3 / estimate.value)
        status, reason = measurement.shown_status()
        timer = "clocks" if measurement.clockings else "trace" if measurement.overheads else None
        return {
            # Some columns are a field of the same name. `table` drops the other fields.
            **asdict(measurement),
            "case": self.ids[index],
            **_settings(case),
            "status": status,
            "reason": reason or None,
            "latency_ms": estimate and estimate.value,
            "latency_low_ms": estimate and estimate.low,
            "latency_high_ms": estimate and estimate.high,
            "mean_ms": statistics.mean_ms(measurement),
            "p95_ms": statistics.p95(measurement),
            "samples_per_s": calls_per_s and case.batch and case.batch * calls_per_s,
            "macs": total_macs(measurement),
            "host": case.host or None,
            "variant": case.variant or None,
            "without_copies_ms": statistics.latency_without_copies(measurement),
            "rounds": len(measurement.turns) or None,
            "calls": len(calls) or None,
            "inference_s": measurement.inference_s or None,
            "runtime": measurement.runtime or None,
            "busy_share": statistics.busy_share(measurement),
            "undisturbed_ms": self._undisturbed_ms(index),
            "method": timer,
            **self._kernel_figures(index),
            "copy_in_ms": copy_in_ms,
            "copy_out_ms": copy_out_ms,
            "idle_ms": statistics.idle_ms(measurement),
            "tweaks": case.words().get("tweaks"),
            "fixes": case.words().get("fixes"),
            "samples": measurement.given_samples,
            "top1_agreement": measurement.top1,
            **score_figures(measurement.score),
            "p99_ms": statistics.p99(measurement),
            **load,
            **memory_figures(measurement),
            **gpu_figures(measurement),
            "first_token_ms": first_token_ms(measurement),
            "tokens_per_s": tokens_per_s(measurement),
            "cache_mb": measurement.generation and measurement.generation.cache_mb,
            "prompt_tokens": measurement.generation and measurement.generation.prompt_tokens,
        }

    def _undisturbed_ms(self, index: int) -> float | None:
        """Return a busy case's latency without other programs: measured, or else added up."""
        measurement = self.measurements[index]
        if not statistics.is_busy(measurement) or measurement.load_intervals:
            return None
        if clean := self.trusted[index]:
            return clean.value
        # On a device, the kernels are only a part of a call.
        times = self._times.get(index) if measurement.timing == "host" else None
        return float(times.time_ms.sum()) + (times.call_ms or 0) if times else None

    def _kernel_figures(self, index: int) -> dict[str, Any]:
        """Return the columns of a case's row that come from its kernel times, if it has any."""
        if not _has_costs(self.measurements[index]):
            return {}
        kernels, estimate = self.kernels_of[index], self.latencies[index]
        total_ms, shares = kernels["time_ms"].sum(), kernels["share"]
        at_peak_ms = macs_at_peak_ms(kernels) if total_macs(self.measurements[index]) else None
        return {
            "efficiency": at_peak_ms and estimate and at_peak_ms / estimate.value,
            "kernels_ms": total_ms,
            "raw_kernels_ms": kernels["raw_time_ms"].sum(),
            "remainder_ms": estimate and estimate.value - total_ms,
            "integer_share": shares[kernels["arithmetic"] == "int8"].sum(),
            "inserted_share": shares[kernels["origin"] == "inserted"].sum(),
            "unknown_share": shares[kernels["origin"] == "unknown"].sum(),
            "costed_share": shares[kernels["flops"].notna()].sum(),
            "call_ms": self._times[index].call_ms,
        }

    def _totals(self, spec: columns.Columns, *keys: str) -> pd.DataFrame:
        """Sum each case's kernels by the columns `keys`."""
        groups = self.kernels.groupby(["case", *keys], sort=False, dropna=False)
        frame = groups[["time_ms", "share", "macs", "flops", "lost_ms"]].sum(min_count=1)
        frame["count"], frame["source_code"] = groups.size(), groups["source_code"].first()
        is_rated = (groups["flops"].count() == frame["count"]) & groups["resolved"].any()
        rates = frame["flops"].astype(float) / frame["time_ms"].where(frame["time_ms"] > 0) / 1e6
        return self._of_cases(frame.assign(gflops_per_s=rates.where(is_rated)).reset_index(), spec)

    def _of_cases(self, frame: pd.DataFrame, spec: columns.Columns) -> pd.DataFrame:
        """Add each row's settings, and sort the rows by case and then from the slowest down."""
        settings = self.cases[["case", "provider", *columns.SETTINGS]]
        frame = frame.sort_values("time_ms", ascending=False, kind="stable")
        return table(
            settings.merge(frame.astype({"case": settings["case"].dtype}), on="case"), spec
        )

    @cached_property
    def op_types(self) -> pd.DataFrame:
        return self._totals(columns.OP_TYPES, "op_type")

    @cached_property
    def patterns(self) -> pd.DataFrame:
        return self._totals(columns.PATTERNS, "pattern")

    @cached_property
    def kinds(self) -> pd.DataFrame:
        return self._totals(columns.KINDS, "kind")

    @cached_property
    def shapes(self) -> pd.DataFrame:
        return self._totals(columns.SHAPES, "kind", "op_type", "shape")

    @cached_property
    def lines(self) -> pd.DataFrame:
        return self._totals(columns.LINES, "source").dropna(subset="source", ignore_index=True)

    @cached_property
    def modules(self) -> pd.DataFrame:
        """The time of each PyTorch module, submodules included. Depth 1 covers all kernel time."""
        kernels, own = self.kernels, self.kernels["module"]
        names = own.where(own.notna(), kernels["origin"].map(_NO_MODULE))
        groups = kernels.assign(module=names).groupby(["case", "module"], sort=False)
        frame = groups[["time_ms", "share"]].sum(min_count=1).reset_index()
        frame["module"] = frame["module"].map(_ancestry)
        frame = frame.explode("module").groupby(["case", "module"], sort=False).sum(min_count=1)
        frame = frame.reset_index()
        frame["depth"] = [name.count(".") + 1 for name in frame["module"]]
        return self._of_cases(frame, columns.MODULES)

    def _of_each_case(self, rows_of: _Rows, spec: columns.Columns) -> pd.DataFrame:
        cases = zip(self.ids, self.measurements, strict=True)
        return table([{"case": name, **row} for name, m in cases for row in rows_of(m)], spec)

    @cached_property
    def samples(self) -> pd.DataFrame:
        return self._of_each_case(_sample_rows, columns.SAMPLES)

    @cached_property
    def steps(self) -> pd.DataFrame:
        return self._of_each_case(step_rows, columns.STEPS)

    @cached_property
    def tensors(self) -> pd.DataFrame:
        return self._of_each_case(lambda m: map(asdict, m.alive), columns.TENSORS)

    def rows(self, frame: pd.DataFrame, index: int) -> pd.DataFrame:
        return frame[frame["case"] == self.ids[index]]


def _sample_rows(measurement: Measurement) -> Iterator[dict[str, Any]]:
    times_ms = iter(measurement.samples_ms())
    for sample in measurement.samples:
        row = {"sample": sample.name, "shapes": sample.shapes, "share": sample.weight}
        yield row | {"latency_ms": next(times_ms, None) if sample.weight else None}


def _ancestry(module: str) -> list[str]:
    parts = module.split(".")[:MAX_MODULE_DEPTH]
    return [".".join(parts[: depth + 1]) for depth in range(len(parts))]


def uncounted(measurement: Measurement) -> list[str]:
    """Return the operator types whose multiply-adds are unknown, so a case's total lacks them."""
    return [
        op
        for kernel in measurement.kernels
        if kernel.macs is None
        for op in kernel.layer_types or [kernel.op_type]
        if may_be_heavy(op)
    ]


def total_macs(measurement: Measurement) -> int | None:
    known = [kernel.macs for kernel in measurement.kernels if kernel.macs is not None]
    return sum(known) if known and not uncounted(measurement) else None


def blames_other_programs(tables: Tables, index: int) -> bool:
    """Tell whether a case's kernel times leave out a disturbance that its only latency includes."""
    measurement = tables.measurements[index]
    is_immune = measurement.quickest or measurement.timing == "device"
    return bool(is_immune and tables.latencies[index] and not tables.trusted[index])


def remainder_parts(tables: Tables, index: int) -> dict[str, float]:
    """Break down the part of a case's latency that is spent in no kernel, as {cause: ms}.

    The last entry is whatever the measured causes do not explain.
    """
    row, trusted_latency = tables.cases.iloc[index], tables.trusted[index]
    if pd.isna(row["remainder_ms"]):
        return {}
    parts = {name: row[column] for name, column in _REMAINDER.items() if pd.notna(row[column])}
    if pd.notna(row["back_to_back_ms"]):
        parts["waits and pauses"] = row["latency_ms"] - row["back_to_back_ms"]
    if "device idle" in parts:
        # While a node runs on the CPU the device is idle too, and that time is already counted.
        kernels = tables.kernels_of[index]
        on_cpu_ms = kernels["time_ms"][kernels["provider"] == CPU.name].sum()
        parts["device idle"] = max(parts["device idle"] - on_cpu_ms, 0)
    if trusted_latency and trusted_latency != tables.latencies[index]:
        parts["other programs"] = row["latency_ms"] - trusted_latency.value
    rest = "unexplained" if parts else "remainder"
    if blames_other_programs(tables, index):
        rest = "other programs"
    return parts | {rest: row["remainder_ms"] - sum(parts.values())}
