"""Writes the warnings and notes that a reader needs before trusting a figure."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import partial

import numpy as np

from onnxprof.bench.number_format import number, percent
from onnxprof.bench.statistics import P99_CALLS, all_calls, busy_share, is_busy
from onnxprof.graph.op_types import COPIES, TYPE_CHANGES, is_heavy
from onnxprof.profiler.correction import measured_by_onnxprof, shifted_share
from onnxprof.profiler.diagnostics.sweeps import ratio_notes
from onnxprof.profiler.gpu import other_jobs_sentence, throttling_note
from onnxprof.profiler.roofline import exceeds_peak, macs_at_peak_ms
from onnxprof.profiler.tables import (
    Tables,
    blames_other_programs,
    remainder_parts,
    title,
    total_macs,
    uncounted,
)
from onnxprof.results.measurement import Status
from onnxprof.results.recording import ProfileRecording
from onnxprof.runtime.devices.providers import is_cpu, provider_named
from onnxprof.text import counted, some

# A note is given if the kernel times miss the latency by more than this share.
MISMATCH = 0.15
# A smaller share of the time in kernels whose layers are unknown changes no conclusion.
UNMAPPED = 0.01
# A note says when turns differ by this factor, and this share of the time moves with that.
OTHER_SPEED, SHIFTED = 1.2, 0.08
# The load generator is late if 1% of its calls start late by this long and this share of the p99.
LATE_MS, LATE_SHARE = 1.0, 0.1

# Yields the notes on one case.
Check = Callable[[Tables, int], Iterable[str]]


def caveats(tables: Tables, general: Iterable[str], checks: Iterable[Check]) -> list[str]:
    """Return the notes that can change what the reader of a result should do.

    The notes saved in the recording come first, then the texts in `general`, then the warnings
    about individual cases.
    """
    notes = list(tables.recording.notes)
    if tables.recording.interrupted:
        notes.append("The run was interrupted. These are the results up to that point.")
    return [*notes, *general, *_labeled(tables, partial(case_caveats, checks=checks))]


def method_notes(tables: Tables) -> list[str]:
    """Return the notes on how figures were measured that do not change what a reader should do."""
    notes = _labeled(tables, _method)
    if isinstance(tables.recording, ProfileRecording):
        notes += [*separate_groups(tables), *ratio_notes(tables)]
    if any(_total_exceeds_peak(tables, index) for index in tables.timed):
        notes.append(
            "Peak compute is the best rate of two test kernels, so a model can be a little faster."
        )
    return notes


def _labeled(tables: Tables, check: Check) -> list[str]:
    """Return each of a check's notes once, after its cases' labels unless it holds for all."""
    cases_of: dict[str, list[int]] = defaultdict(list)
    for index, measurement in enumerate(tables.measurements):
        if measurement.shown_status()[0] != Status.SKIPPED:
            for text in check(tables, index):
                cases_of[text].append(index)
    notes = []
    for text, indices in cases_of.items():
        everywhere = tables.measured.keys() <= set(indices)
        where = some((tables.labels[index] for index in indices), 2, "; ")
        notes.append(text if everywhere else f"{where}: {text}")
    return notes


def _method(tables: Tables, index: int) -> Iterator[str]:
    measurement = tables.measurements[index]
    yield from measurement.method_notes
    reported = (k for k in measurement.kernels if k.implementation and is_heavy(k.op_type))
    if index in tables.measured and (implementations := some(k.implementation for k in reported)):
        yield f"Convolutions and MatMuls ran as {implementations}."
    if index not in tables.timed:
        return
    if measurement.shapes_vary:
        yield "Shapes differ between samples, so multiply-adds, bytes and rates are not given."
    elif measured_by_onnxprof(measurement) and (types := uncounted(measurement)):
        yield f"The total of multiply-adds is unknown: they cannot be counted for {some(types)}."


def _total_exceeds_peak(tables: Tables, index: int) -> bool:
    """Return whether a case computed its multiply-adds faster than the measured peak."""
    kernels = tables.kernels_of[index]
    heavy_ms = kernels["time_ms"][kernels["macs"].fillna(0) > 0].sum()
    return bool(
        total_macs(tables.measurements[index]) and heavy_ms < (macs_at_peak_ms(kernels) or 0)
    )


def case_caveats(tables: Tables, index: int, checks: Iterable[Check]) -> list[str]:
    """Return the notes on one case. A skipped case has none, as it did not run."""
    if (measurement := tables.measurements[index]).shown_status()[0] == Status.SKIPPED:
        return []
    caveats = (text for check in checks for text in check(tables, index))
    return list(dict.fromkeys([*measurement.notes, *caveats]))


def is_mismatched(tables: Tables, index: int) -> bool:
    """Return whether a case's kernel times and overheads are far from adding up to its latency."""
    if blames_other_programs(tables, index) or not measured_by_onnxprof(tables.measurements[index]):
        return False
    latency = tables.trusted[index] or tables.latencies[index]
    return bool(latency and abs(_unexplained_ms(tables, index)) > MISMATCH * latency.value)


def _unexplained_ms(tables: Tables, index: int) -> float:
    return next(reversed(remainder_parts(tables, index).values()), 0)


def busy_warning(tables: Tables) -> list[str]:
    """Return the warning that other programs disturbed the run, if they did."""
    busy = [m for m in tables.measurements if is_busy(m)]
    if not busy:
        return list(filter(None, [_reliability_of_shares(tables)]))
    cases = "" if len(busy) == len(tables.measured) else " in the rows marked busy"
    lead = (
        f"The machine was busy: other programs disturbed {percent(busy_share(*busy))} of the "
        f"measuring time{cases}, so those latencies are too high."
    )
    clean = "Kernel times come from calls that were not disturbed." * bool(tables.timed)
    on_gpu = other_jobs_sentence(busy)
    if all(m.timing == "device" for m in busy) and not on_gpu:
        clean = "Kernel times can be trusted, since they were measured on the device."
    return [" ".join(filter(None, [lead, on_gpu, _reliability_of_shares(tables) or clean]))]


def _reliability_of_shares(tables: Tables) -> str:
    """Say how far to trust kernel times that are the quickest of disturbed calls, if any are."""
    estimates = [found for i in tables.timed if (found := tables.measurements[i].quickest)]
    if not estimates:
        return ""
    calls = counted(min(estimate.calls for estimate in estimates), "call")
    worst = max(1 if e.disagreement is None else e.disagreement for e in estimates)
    method = (
        f"Each kernel's time is its fastest in {calls}{' or more' * (len(estimates) > 1)}, which "
        "leaves out most of the disturbance."
    )
    if worst > SHIFTED:
        return (
            f"{method} With so few calls, the kernels' shares of the time are rough. Raise "
            "--budget for better ones."
        )
    return (
        f"{method} The kernels' shares of the time are good to a few percentage points: two halves "
        f"of the calls give shares that differ by {percent(worst)} in total. The times in ms can "
        "still be too high."
    )


def simulation_warning(tables: Tables) -> list[str]:
    machines = tables.recording.machines.values()
    names = some(name for machine in machines for name in machine.simulated)
    why = (
        "found no device and simulated one on the CPU. These times say nothing about a real device."
    )
    return [f"{names} {why}"] if names else []


def throttling_warning(tables: Tables) -> list[str]:
    return _labeled(tables, lambda _, i: filter(None, [throttling_note(tables.measurements[i])]))


def guess_warning(tables: Tables) -> list[str]:
    """Return a warning if the model's cost depends on input values or sizes that were guessed."""
    guessed = [text for m in tables.measurements for fed in m.inputs for text in fed.guessed]
    if not guessed:
        return []
    return [
        f"The latency depends on inputs that onnxprof had to guess: {some(guessed, 4)}. For the "
        "real latency, give your own with --inputs, or profile your program with onnxprof run."
    ]


def separate_groups(tables: Tables) -> Iterator[str]:
    """Yield a note for each model whose cases were timed in separate groups.

    The machine's speed can drift between groups, since only a group's own cases are interleaved.
    """
    groups: dict[tuple[str, str], dict[int, list[str]]] = defaultdict(lambda: defaultdict(list))
    for index, case in tables.measured.items():
        groups[case.model, case.host][tables.measurements[index].group].append(tables.labels[index])
    for labels_by_group in groups.values():
        if len(labels_by_group) > 1 and tables.recording.measured_by == "onnxprof":
            listed = " | ".join("; ".join(names) for names in labels_by_group.values())
            yield (
                "Configurations were interleaved only within these groups, and the machine's speed "
                f"may have changed between groups: {listed}."
            )


def _threads(tables: Tables, index: int) -> Iterator[str]:
    case = tables.measurements[index].case
    machine = tables.recording.machines.get(case.host)
    if machine and case.threads and case.threads > machine.cores:
        yield f"This uses more threads than the {counted(machine.cores, 'core')} available."


def _what_ran(tables: Tables, index: int) -> Iterator[str]:
    measurement, case = tables.measurements[index], tables.measurements[index].case
    provider = provider_named(case.provider)
    if index in tables.measured and provider.pytorch and provider.compiles:
        yield (
            "Its load time is the time that torch.compile took. Compiled code cannot be timed by "
            "module."
        )
    if index not in tables.measured or not measurement.kernels:
        return
    kernels = tables.kernels_of[index]
    if not measurement.has_kernel_times:
        yield (
            "Kernel times are unknown, because other programs disturbed too many calls. Close "
            "those programs, or raise --budget."
        )
    elif measurement.timing == "launch":
        yield (
            "Kernel times only cover the launch, because the device keeps working after each node "
            "returns. So they are not ranked or charted. For the cost of each layer, run onnxprof "
            "ops on the model."
        )
    if case.provider and not is_cpu(case.provider):
        on_cpu = [k for k in measurement.kernels if is_cpu(k.provider) and k.op_type not in COPIES]
        compute = [kernel.op_type for kernel in on_cpu if not kernel.shape_arithmetic]
        copies = int(kernels["op_type"].isin(COPIES).sum())
        # Shape arithmetic stays on the CPU on purpose, so by itself it is worth no note.
        if compute:
            yield (
                f"The provider fell back to the CPU for {counted(len(compute), 'compute kernel')} "
                f"({some(compute)}). Copies between providers: {copies}."
            )
    heavy = kernels[kernels["op_type"].map(is_heavy)]
    if case.precision == "fp16" and (wide := heavy[heavy["arithmetic"] == "fp32"]).size:
        yield (
            f"The model is fp16, but {len(wide)} of its {len(heavy)} compute-heavy kernels, such "
            "as Conv or MatMul, ran in fp32."
        )
    if exceeds_peak(tables.recording.peaks, measurement):
        yield (
            "Some kernels computed faster than this machine's measured peak compute. Either the "
            "machine's speed changed, or they do less arithmetic than is counted. Treat "
            "percentages of the peak as approximate."
        )


def _mismatch(tables: Tables, index: int) -> str:
    if not (latency := tables.trusted[index]):
        return (
            "The kernel times do not add up to the latency, and too few calls were undisturbed to "
            "check them. Treat them as approximate."
        )
    explained_ms = latency.value - _unexplained_ms(tables, index)
    which = "undisturbed " * is_busy(tables.measurements[index])
    return (
        f"Kernel times and overheads add up to {number(explained_ms)} ms, but the {which}latency "
        f"is {number(latency.value)} ms. Trust the latency, and treat the kernel times as "
        "approximate."
    )


def _under_load(tables: Tables, index: int) -> Iterator[str]:
    measurement = tables.measurements[index]
    if not measurement.load_intervals or not (calls := all_calls(measurement)):
        return
    if len(calls) < P99_CALLS:
        yield (
            f"The p99 latency is unknown, because fewer than {P99_CALLS} calls were made. Raise "
            "--budget to get it."
        )
    delays_ms = [ms for interval in measurement.load_intervals for ms in interval.late_ms]
    late_ms = np.percentile(delays_ms or [0], 99)
    if late_ms > max(LATE_MS, LATE_SHARE * np.percentile(calls, 99)):
        yield (
            f"The load generator ran late: one call in a hundred started over {number(late_ms)} ms "
            "after it was due, though a caller was free. That delay is counted as waiting time."
        )


def _totals(tables: Tables, index: int) -> Iterator[str]:
    if index not in tables.timed:
        return
    measurement, case = tables.measurements[index], tables.timed[index]
    kernels, row = tables.kernels_of[index], tables.cases.iloc[index]
    if case.precision in ("int8", "fp16"):
        converting = kernels["share"][kernels["op_type"].isin(TYPE_CHANGES)].sum()
        integer = f"{percent(row['integer_share'])} of kernel time is in integer kernels, and "
        lead = integer if case.precision == "int8" else "Of kernel time, "
        yield f"{lead}{percent(converting)} is spent on type conversions."
    if is_mismatched(tables, index):
        yield _mismatch(tables, index)
    factor, moved = shifted_share(measurement) if measurement.clockings else (1, 0)
    if factor > OTHER_SPEED and moved > SHIFTED:
        yield (
            f"The machine's speed varied {number(factor, 2)}-fold, and some kernels slowed more "
            "than others. Between fast and slow periods, the kernels' shares of the time differ by "
            f"{percent(moved)} in total."
        )
    if measured_by_onnxprof(measurement) and row["unknown_share"] > UNMAPPED:
        unknown = kernels[kernels["origin"] == "unknown"].nlargest(3, "time_ms")
        yield (
            f"{percent(row['unknown_share'])} of kernel time could not be mapped to layers of the "
            f"model ({some(map(title, unknown.itertuples()))})."
        )


# The checks for any case, and those for the case of a whole model.
CHECKS: tuple[Check, ...] = (_threads, _what_ran, _under_load)
MODEL_CHECKS = (*CHECKS, _totals)
