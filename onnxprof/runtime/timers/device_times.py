"""Attributes the GPU work that CUPTI recorded to the nodes of an ONNX Runtime trace.

Each GPU kernel or copy carries the id of the CUDA call that launched it. It belongs to the node
that was running on the host when that call started.
"""

import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from onnxprof.runtime.devices.providers import is_cpu
from onnxprof.runtime.timers.trace import Floats, Ints, Trace
from onnxprof.runtime.workers.process import WorkerError

# At least this share of the device's time must belong to some node.
JOINED = 0.95
# A stream cannot work for longer than the run. This much is allowed for the two clocks.
OVERRUN = 1.05
# The trace is in whole microseconds, so an event can really end this much later than it says.
ROUNDING_US = 2.0


class Records(msgspec.Struct):
    """What CUPTI recorded in a worker. All times are nanoseconds on CUPTI's clock."""

    # The id and the start of each call into CUDA.
    calls: list[tuple[int, int]]
    # For each kernel, copy and fill: its call's id, its start, its end, its stream and its name.
    work: list[tuple[int, int, int, int, str]]
    # Readings of CUPTI's clock, each with the nanoseconds since the trace began.
    clocks: list[tuple[int, int]]


def join(
    trace: Trace, records: Records, runs: list[int], samples: int = 1
) -> tuple[Trace, dict[int, float]]:
    """Put CUPTI's GPU times into a trace's nodes. Return the trace and {run index: GPU busy µs}.

    `runs` has the indices of the runs to use, which cycle through `samples` different inputs. A run
    with missing records gets no busy time. Raise `WorkerError` if the records do not fit the trace.
    """
    # CUPTI leaves the times at 0 where it could not take them.
    work = [piece for piece in records.work if 0 < piece[1] <= piece[2]]
    if not work or not records.clocks:
        raise WorkerError("CUPTI recorded no work on the device")
    call_ids, starts_ns, ends_ns, streams, names = zip(*work, strict=True)
    called = dict(reversed(records.calls))
    start_us, end_us = _on_trace_clock(starts_ns, records), _on_trace_clock(ends_ns, records)
    launch_us = _on_trace_clock(map(called.get, call_ids, starts_ns), records)
    event = np.where([call in called for call in call_ids], _innermost(trace, launch_us), -1)
    run = _containing(trace.run_start_us, trace.run_us, launch_us)
    took_us, wanted = end_us - start_us, np.isin(run, runs)
    if (joined := took_us[wanted & (event >= 0)].sum()) <= JOINED * took_us[wanted].sum():
        share = joined / (took_us[wanted].sum() or 1)
        raise WorkerError(f"only {share:.0%} of the device's time could be matched to nodes")

    pieces: dict[int, list[int]] = defaultdict(list)
    for index in np.flatnonzero(wanted).tolist():
        pieces[int(run[index])].append(index)
    # Every run of a sample does the same work, so one with fewer records has lost some.
    counts: dict[int, list[int]] = defaultdict(list)
    for number in runs:
        counts[number % samples].append(len(pieces[number]))
    usual = {sample: max(statistics.median_high(seen), 1) for sample, seen in counts.items()}
    busy_us, stream_of = {}, np.array(streams)
    for number in runs:
        if len(in_run := pieces[number]) < usual[number % samples]:
            continue
        used = stream_of[in_run]
        longest_us = max(took_us[in_run][used == stream].sum() for stream in set(used))
        if longest_us > OVERRUN * trace.run_us[number] + ROUNDING_US:
            raise WorkerError("CUPTI's times add up to more than the run took")
        busy_us[number] = _covered_us(start_us[in_run], end_us[in_run])
    return _with_device_times(trace, event, took_us, names, wanted), busy_us


def _on_trace_clock(times_ns: Iterable[Any], records: Records) -> Floats:
    # These are too large for floats to hold exactly, so the first reading is subtracted first.
    origin = records.clocks[0][0]
    on_cupti, on_trace = np.array([(ns - origin, wall) for ns, wall in records.clocks], float).T
    since = np.array([ns - origin for ns in times_ns], float)
    times_us: Floats = (since + np.interp(since, on_cupti, on_trace - on_cupti)) / 1e3
    return times_us


def _containing(starts_us: Floats, lengths_us: Floats, times_us: Floats) -> Ints:
    """Return the index of the span that holds each time, or -1. Spans are sorted and disjoint."""
    index = np.searchsorted(starts_us, times_us, side="right") - 1
    inside = (index >= 0) & (times_us <= (starts_us + lengths_us)[index] + ROUNDING_US)
    return np.where(inside, index, -1)


def _innermost(trace: Trace, times_us: Floats) -> Ints:
    """Return the index of the innermost trace event that was running at each time, or -1."""
    depths: list[int] = []
    for kernel in trace.kernels:
        depths.append(0 if kernel.parent is None else depths[kernel.parent] + 1)
    innermost = np.full(len(times_us), -1)
    for depth in sorted(set(depths)):
        events = np.flatnonzero(np.array(depths)[trace.event_kernel] == depth)
        events = events[np.argsort(trace.event_start_us[events], kind="stable")]
        index = _containing(trace.event_start_us[events], trace.event_whole_us[events], times_us)
        innermost = np.where(index >= 0, events[index], innermost)
    return innermost


def _covered_us(starts_us: Floats, ends_us: Floats) -> float:
    """Return the total time during which at least one of the spans was running."""
    order = np.argsort(starts_us)
    reached = np.maximum.accumulate(ends_us[order])
    idle = np.maximum(starts_us[order][1:] - reached[:-1], 0).sum()
    return float(reached[-1] - starts_us.min() - idle)


def _with_device_times(
    trace: Trace, event: Ints, took_us: Floats, names: Sequence[str], wanted: NDArray[np.bool_]
) -> Trace:
    spent: dict[int, Counter[str]] = defaultdict(Counter)
    for index in np.flatnonzero(wanted & (event >= 0)).tolist():
        spent[int(trace.event_kernel[event[index]])][names[index]] += round(took_us[index] * 1e3)
    kernels = list(trace.kernels)
    for index, kernel in enumerate(kernels):
        if not is_cpu(kernel.provider):
            launched = [name for name, _ in spent[index].most_common()]
            kernels[index] = replace(kernel, from_device=True, device_kernels=launched)
    device_us = np.bincount(event[event >= 0], took_us[event >= 0], len(trace.event_kernel))
    on_device = np.array([kernel.from_device for kernel in kernels])[trace.event_kernel]
    self_us = np.where(on_device, device_us, trace.event_self_us)
    # The profiler's cost lies on the host, so none of it is to be subtracted from these.
    children = np.where(on_device, 0, trace.event_children)
    return replace(trace, kernels=kernels, event_self_us=self_us, event_children=children)
