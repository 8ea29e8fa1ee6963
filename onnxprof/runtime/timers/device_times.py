"""Joins CUPTI's records of what the GPU did to the nodes of a trace.

Each piece of device work carries the id of the call that launched it, and that call started while
its node was running on the host. When the work itself ran does not matter.
"""

import statistics
from collections import Counter, defaultdict
from dataclasses import dataclass, replace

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
    """Times are nanoseconds on CUPTI's clock."""

    # The id and the start of each call into CUDA.
    calls: list[tuple[int, int]]
    # For each kernel, copy and fill: its call's id, its start, its end, its stream and its name.
    work: list[tuple[int, int, int, int, str]]
    # Readings of CUPTI's clock, each with the nanoseconds since the trace began.
    clocks: list[tuple[int, int]]


@dataclass(frozen=True)
class DeviceTimes:
    # The trace, with the device's time in place of the host's for each node on the device.
    trace: Trace
    # For each run whose records are whole, the time during which any stream was working.
    busy_us: dict[int, float]


def join(trace: Trace, records: Records, runs: list[int], samples: int = 1) -> DeviceTimes:
    """The runs go round the samples. Raises `WorkerError` if the records do not fit them."""
    # CUPTI leaves the times at 0 where it could not take them.
    work = [each for each in records.work if 0 < each[1] <= each[2]]
    if not work or not records.clocks:
        raise WorkerError("CUPTI recorded no work on the device")
    called = dict(reversed(records.calls))
    start_us = _on_trace_clock([each[1] for each in work], records)
    end_us = _on_trace_clock([each[2] for each in work], records)
    launch_us = _on_trace_clock([called.get(each[0], each[1]) for each in work], records)
    event = np.where([each[0] in called for each in work], _innermost(trace, launch_us), -1)
    run = _containing(trace.run_start_us, trace.run_us, launch_us)
    took_us, wanted = end_us - start_us, np.isin(run, runs)
    if (joined := took_us[wanted & (event >= 0)].sum()) <= JOINED * took_us[wanted].sum():
        share = joined / (took_us[wanted].sum() or 1)
        raise WorkerError(f"only {share:.0%} of the device's time could be joined to nodes")

    pieces: dict[int, list[int]] = defaultdict(list)
    for index in np.flatnonzero(wanted).tolist():
        pieces[int(run[index])].append(index)
    # Every run of a sample does the same work, so one with fewer records has lost some.
    counts: dict[int, list[int]] = defaultdict(list)
    for each in runs:
        counts[each % samples].append(len(pieces[each]))
    usual = {sample: max(statistics.median_high(each), 1) for sample, each in counts.items()}
    whole = [each for each in runs if len(pieces[each]) >= usual[each % samples]]
    streams = np.array([each[3] for each in work])
    for each in whole:
        in_run = pieces[each]
        longest = max(
            took_us[in_run][streams[in_run] == stream].sum() for stream in set(streams[in_run])
        )
        if longest > OVERRUN * trace.run_us[each] + ROUNDING_US:
            raise WorkerError("CUPTI's times add up to more than the run took")
    return DeviceTimes(
        _with_device_times(trace, event, took_us, [each[4] for each in work], wanted),
        {each: _covered_us(start_us[pieces[each]], end_us[pieces[each]]) for each in whole},
    )


def _on_trace_clock(times_ns: list[int], records: Records) -> Floats:
    # These are too large for floats to hold exactly, so the first reading is subtracted first.
    origin = records.clocks[0][0]
    on_cupti, on_trace = np.array([(ns - origin, wall) for ns, wall in records.clocks], float).T
    since = np.array([ns - origin for ns in times_ns], float)
    times_us: Floats = (since + np.interp(since, on_cupti, on_trace - on_cupti)) / 1e3
    return times_us


def _containing(starts_us: Floats, lengths_us: Floats, times_us: Floats) -> Ints:
    """For each time, the span that holds it, or -1. The spans are in order and do not overlap."""
    index = np.searchsorted(starts_us, times_us, side="right") - 1
    inside = (index >= 0) & (times_us <= (starts_us + lengths_us)[index] + ROUNDING_US)
    return np.where(inside, index, -1)


def _innermost(trace: Trace, times_us: Floats) -> Ints:
    """For each time, the event that was running. A node in a body wins over its owner."""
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
    order = np.argsort(starts_us)
    reached = np.maximum.accumulate(ends_us[order])
    idle = np.maximum(starts_us[order][1:] - reached[:-1], 0).sum()
    return float(reached[-1] - starts_us.min() - idle)


def _with_device_times(
    trace: Trace, event: Ints, took_us: Floats, names: list[str], wanted: NDArray[np.bool_]
) -> Trace:
    spent: dict[int, Counter[str]] = defaultdict(Counter)
    for index in np.flatnonzero(wanted & (event >= 0)).tolist():
        spent[int(trace.event_kernel[event[index]])][names[index]] += round(took_us[index] * 1e3)
    kernels = [
        kernel
        if is_cpu(kernel.provider)
        else replace(
            kernel, from_device=True, device_kernels=[n for n, _ in spent[i].most_common()]
        )
        for i, kernel in enumerate(trace.kernels)
    ]
    device_us = np.bincount(event[event >= 0], took_us[event >= 0], len(trace.event_kernel))
    on_device = np.array([kernel.from_device for kernel in kernels])[trace.event_kernel]
    self_us = np.where(on_device, device_us, trace.event_self_us)
    # The profiler's cost lies on the host, so none of it is to be subtracted from these.
    children = np.where(on_device, 0, trace.event_children)
    return replace(trace, kernels=kernels, event_self_us=self_us, event_children=children)
