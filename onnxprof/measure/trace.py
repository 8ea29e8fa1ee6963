"""A trace once it has been read: its kernels, and the time that each spent in each run."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from onnxprof.model.graph import Graph

# An integer tensor this small is a shape or part of one.
MAX_SHAPE_ELEMENTS = 8

Tensors = list[tuple[str, list[int]]]
Ints = NDArray[np.int64]
Floats = NDArray[np.float64]


@dataclass(frozen=True)
class Traced:
    """A kernel as the trace knows it."""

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
        """The runtime names a partition after the provider that compiled it."""
        return bool(self.provider) and self.name.startswith(self.provider)


@dataclass(frozen=True)
class Averages:
    """Per inference call. Arrays of times have a row for each turn and a column for each kernel."""

    self_us: Floats
    calls: Floats
    nested_calls: Floats
    # In a trace: the usual time between two nodes, and the mean time between two nodes of a body.
    gap_us: Floats = field(default_factory=lambda: np.zeros(0))
    body_gap_us: Floats = field(default_factory=lambda: np.zeros(0))


@dataclass(frozen=True)
class Trace:
    """The complete runs of a trace. The event columns are in the order that events ended."""

    kernels: list[Traced]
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

    def average(self, turns: Sequence[Sequence[int]], trimmed: bool = True) -> Averages:
        """Average each turn over its middle half of runs, which the median latency describes.

        A median for each kernel would not do: durations are whole microseconds.
        """
        turn_of_run = np.full(len(self.run_us), -1)
        for number, runs in enumerate(turns):
            by_time = sorted(runs, key=self.run_us.__getitem__)
            ends = (len(runs) + 1) // 4 if trimmed else 0
            turn_of_run[by_time[ends : len(runs) - ends]] = number
        run_counts = np.bincount(turn_of_run[turn_of_run >= 0], minlength=len(turns))
        used = turn_of_run[self.event_run] >= 0
        turn, kernel = turn_of_run[self.event_run[used]], self.event_kernel[used]
        width = len(self.kernels)
        totals = np.bincount(turn * width + kernel, self.event_self_us[used], len(turns) * width)
        gaps = self.event_gap_us[used]
        gaps_by_turn = [gaps[(turn == index) & (gaps >= 0)] for index in range(len(turns))]
        in_body = np.array([each.parent is not None for each in self.kernels])[kernel] & (gaps >= 0)
        body_gaps = np.bincount(turn[in_body], gaps[in_body], len(turns))
        return Averages(
            self_us=totals.reshape(len(turns), width) / run_counts[:, None],
            calls=np.bincount(kernel, minlength=width) / run_counts.sum(),
            nested_calls=np.bincount(kernel, self.event_children[used], width) / run_counts.sum(),
            gap_us=np.array([_middle_mean(each) for each in gaps_by_turn]),
            body_gap_us=body_gaps / np.maximum(np.bincount(turn[in_body], None, len(turns)), 1),
        )


def _middle_mean(values: Floats) -> float:
    ends = len(values) // 10
    return float(np.sort(values)[ends : len(values) - ends].mean()) if len(values) else 0.0


@dataclass(frozen=True)
class Tracing:
    """The kernels of a case, and their times from either method."""

    kernels: list[Traced]
    averages: Averages
    # The optimised graph, if the runtime could save it, and each provider's groups of nodes.
    graph: Graph | None = None
    partitions: list[tuple[str, list[str]]] | None = None

    def with_turns(self, self_us: Floats) -> Tracing:
        return replace(self, averages=replace(self.averages, self_us=self_us))
