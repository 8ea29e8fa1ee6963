"""The contents of a runtime trace: its kernels, and the time that each took in each run."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from onnxprof.graph.graph import Graph
from onnxprof.results.measurement import Measurement, Timing
from onnxprof.runtime.devices.providers import is_cpu, provider_named

# An integer tensor this small is a shape or part of one.
MAX_SHAPE_ELEMENTS = 8

Tensors = list[tuple[str, list[int]]]
Ints = NDArray[np.int64]
Floats = NDArray[np.float64]


@dataclass(frozen=True)
class TracedKernel:
    """One kernel of a trace, with the types and shapes of its inputs and outputs."""

    name: str
    op_type: str
    provider: str
    inputs: Tensors
    outputs: Tensors
    # The index of the If, Loop, Scan or compiled partition that ran it.
    parent: int | None = None
    implementation: str = ""
    from_device: bool = False
    device_kernels: Sequence[str] = ()
    # In a loop's body, its mean work over that of its first run, whose shapes are given above. It
    # is None if its shapes change in a way that one factor cannot describe.
    growth: float | None = 1.0

    @property
    def shape_arithmetic(self) -> bool:
        return bool(self.outputs) and all(
            kind in ("int64", "int32", "bool")
            and len(shape) <= 1
            and sum(shape) <= MAX_SHAPE_ELEMENTS
            for kind, shape in self.outputs
        )

    @property
    def compiled(self) -> bool:
        """Whether this is a compiled partition, which the runtime names after its provider."""
        return bool(self.provider) and self.name.startswith(self.provider)


@dataclass(frozen=True)
class Averages:
    """Each kernel's mean time and number of executions per inference call.

    `self_us` has a column for each kernel, and a row for each turn (a batch of consecutive calls).
    """

    self_us: Floats
    calls: Floats
    nested_calls: Floats
    # In a trace: the usual time between two nodes, and the mean time between two nodes of a body.
    gap_us: Floats = field(default_factory=lambda: np.zeros(0))
    body_gap_us: Floats = field(default_factory=lambda: np.zeros(0))


@dataclass(frozen=True)
class Trace:
    """A parsed profiler trace: the kernels and node events of each inference run that finished.

    The `event_*` arrays have one item per node event, in the order in which the events ended.
    """

    kernels: list[TracedKernel]
    run_us: Floats
    # From each run's first kernel starting to its last one ending.
    busy_us: Floats
    truncated: bool
    event_kernel: Ints
    event_run: Ints
    event_self_us: Floats
    event_children: Ints
    event_gap_us: Floats
    # When each run and each event started, and each event's length with its bodies.
    run_start_us: Floats
    event_start_us: Floats
    event_whole_us: Floats
    # Runs whose kernels had the same shapes have the same number here.
    run_shapes: Ints
    # The kernels as they were in particular runs, where those were asked for.
    in_run: dict[int, list[TracedKernel]]

    def average(
        self, turns: Sequence[Sequence[int]], trimmed: bool = True, weights: Sequence[float] = (1,)
    ) -> Averages:
        """Return each kernel's mean time in each turn, which is a list of run indices.

        If `trimmed`, a turn's fastest and slowest quarter of runs are left out. Medians would be
        too coarse, as durations are whole microseconds. If the runs cycle through several input
        samples, `weights` has a weight for each sample, and no run is left out.
        """
        turn_of_run = np.full(len(self.run_us), -1)
        for number, runs in enumerate(turns):
            by_time = sorted(runs, key=self.run_us.__getitem__)
            ends = (len(runs) + 1) // 4 if trimmed and len(weights) == 1 else 0
            turn_of_run[by_time[ends : len(runs) - ends]] = number
        run_weight = np.resize(np.array(weights, float), len(self.run_us))
        counted = turn_of_run >= 0
        run_counts = np.bincount(turn_of_run[counted], run_weight[counted], len(turns))
        used = counted[self.event_run]
        turn, kernel = turn_of_run[self.event_run[used]], self.event_kernel[used]
        width, weight = len(self.kernels), run_weight[self.event_run[used]]
        self_us = self.event_self_us[used] * weight
        totals = np.bincount(turn * width + kernel, self_us, len(turns) * width)
        children = self.event_children[used] * weight
        gaps = self.event_gap_us[used]
        gaps_by_turn = [gaps[(turn == index) & (gaps >= 0)] for index in range(len(turns))]
        has_owner = np.array([traced.parent is not None for traced in self.kernels])
        in_body = has_owner[kernel] & (gaps >= 0)
        body_gaps = np.bincount(turn[in_body], gaps[in_body], len(turns))
        return Averages(
            self_us=totals.reshape(len(turns), width) / run_counts[:, None],
            calls=np.bincount(kernel, weight, width) / run_counts.sum(),
            nested_calls=np.bincount(kernel, children, width) / run_counts.sum(),
            gap_us=np.array(list(map(_middle_mean, gaps_by_turn))),
            body_gap_us=body_gaps / np.maximum(np.bincount(turn[in_body], None, len(turns)), 1),
        )

    def least_us(self, runs: Sequence[int], weights: Sequence[float]) -> Floats:
        """Return each kernel's quickest time in these runs, which cycle through input samples."""
        width, chosen = len(self.kernels), np.array(runs)
        cells = self.event_run * width + self.event_kernel
        by_run = np.bincount(cells, self.event_self_us, len(self.run_us) * width).reshape(-1, width)
        of_samples = (chosen[chosen % len(weights) == sample] for sample in range(len(weights)))
        least: Floats = np.dot(weights, [by_run[rows].min(axis=0) for rows in of_samples])
        return least


def _middle_mean(values: Floats) -> float:
    ends = len(values) // 10
    return float(np.sort(values)[ends : len(values) - ends].mean()) if len(values) else 0.0


@dataclass(frozen=True)
class Tracing:
    """A model's kernels and their measured times, from timestamp nodes or a profiler trace."""

    kernels: list[TracedKernel]
    averages: Averages
    # The optimized graph, if the runtime could save it, and each provider's groups of nodes.
    graph: Graph | None = None
    partitions: list[tuple[str, list[str]]] | None = None
    # With many samples: a row of kernel times for the quickest one, and a row for the slowest.
    extremes_us: Floats | None = None


# What a kernel timer returns at its end: the updated measurement, and any kernel times.
Finished = tuple[Measurement, Tracing | None]


def extreme_samples(measurement: Measurement) -> tuple[int, int] | None:
    """Return the indices of the fastest and slowest input sample, or None if there is just one."""
    times_ms = measurement.samples_ms()
    return (int(np.argmin(times_ms)), int(np.argmax(times_ms))) if times_ms else None


# Nodes that each wait for the device fill the run, but for the copies at its ends. Launches
# covered a third of a public CUDA run, and under 1% on WebGPU.
WAITING_COVERAGE = 0.7
# Left-over device work shows up in the first read of the outputs, and not in the second.
UNFINISHED_SHARE = 0.1


def plain_timing(kernels: list[TracedKernel]) -> Timing | None:
    """Return "device" if a kernel was timed on a device, "host" if all ran on the CPU, or None."""
    if any(kernel.from_device for kernel in kernels):
        return "device"
    return "host" if all(is_cpu(kernel.provider) for kernel in kernels if kernel.provider) else None


def classify_timing(kernels: list[TracedKernel], busy_us: float, run_us: float) -> Timing:
    """Classify an imported trace's node times as "host", "device", "synchronised" or "launch".

    "synchronised" means that each node waited for the device, so that the nodes fill the run.
    "launch" means that the times only cover queuing the work.
    """
    asynchronous = any(provider_named(kernel.provider).asynchronous for kernel in kernels)
    waits = not asynchronous and busy_us >= WAITING_COVERAGE * run_us
    return plain_timing(kernels) or ("synchronised" if waits else "launch")


def device_finished(check: Mapping[str, float]) -> bool:
    """Return whether the device had finished its work when `run_with_iobinding` returned.

    `check` has the ms of a call and of two reads of its outputs. Unfinished work slows the first.
    """
    return check["first_read_ms"] - check["second_read_ms"] <= UNFINISHED_SHARE * check["call_ms"]
