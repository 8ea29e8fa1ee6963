"""Reads an ONNX Runtime trace, and finds each event's run, parent node and self time."""

from __future__ import annotations

import math
import zlib
from array import array
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Container
from dataclasses import dataclass, field, replace
from pathlib import Path

import msgspec
import numpy as np
from numpy.typing import NDArray

from onnxprof.runtime.timers.trace import Floats, Ints, Trace, TracedKernel
from onnxprof.runtime.timers.trace_events import SUFFIX, Event, read_events

# The runtime drops events past this count.
EVENT_CAP = 1_000_000


@dataclass
class _EventCollector:
    """Collects a trace's events as they are read, in parallel arrays with a row per node event.

    `keys` lists the distinct kernels, and `key[row]` is the index in `keys` of that row's kernel.
    """

    keys: list[TracedKernel] = field(default_factory=list)
    key_of: dict[tuple[str, str | int, str], int] = field(default_factory=dict)
    key: array[int] = field(default_factory=lambda: array("q"))
    start: array[float] = field(default_factory=lambda: array("d"))
    duration: array[float] = field(default_factory=lambda: array("d"))
    parent: dict[int, int] = field(default_factory=dict)
    run_us: list[float] = field(default_factory=list)
    run_start_us: list[float] = field(default_factory=list)
    run_rows: list[array[int]] = field(default_factory=list)
    # For each thread, the rows that no run or enclosing node has claimed yet.
    pending: dict[int | str, array[int]] = field(default_factory=dict)
    after_body: set[int | str] = field(default_factory=set)
    after_graph: array[int] = field(default_factory=lambda: array("q"))
    run_threads: set[int | str] = field(default_factory=set)
    device_us: dict[int, float] = field(default_factory=dict)
    compiled_rows: dict[str, list[int]] = field(default_factory=dict)
    last_node: int = -1
    shape_hash: array[int] = field(default_factory=lambda: array("q"))
    # The number of elements in each input and output, by a hash that `sizes` has for each row.
    elements: dict[int, list[int]] = field(default_factory=dict)
    sizes: array[int] = field(default_factory=lambda: array("q"))
    # The rows for which `described` gets the event's own shapes.
    wanted: Container[int] = ()
    described: dict[int, TracedKernel] = field(default_factory=dict)
    truncated: bool = False
    # Nodes whose names start with one of these are left out.
    without: tuple[str, ...] = ()

    def read(self, path: Path) -> _EventArrays:
        for count, event in enumerate(read_events(path), 1):
            if event.cat == "Node":
                if event.name.endswith(SUFFIX) and not event.name.startswith(self.without):
                    self._add_node(event)
            elif event.cat == "Kernel":
                self._add_device_kernel(event)
            elif event.name == "SequentialExecutor::Execute":
                self.after_body.add(event.tid)
            elif event.name == "model_run":
                self._end_run(event)
            if count == EVENT_CAP or event.name == "profile_truncated":
                self.truncated = True
        return _EventArrays(self)

    def _append(self, event: Event, identity: tuple[str, str | int, str]) -> int:
        if (key := self.key_of.get(identity)) is None:
            key = self.key_of[identity] = len(self.keys)
            self.keys.append(_describe(event))
        if len(self.key) in self.wanted:
            self.described[len(self.key)] = _describe(event)
        shapes = zlib.crc32(event.args.output_type_shape, zlib.crc32(event.args.input_type_shape))
        if shapes not in self.elements:
            seen = _describe(event)
            self.elements[shapes] = [math.prod(shape) for _, shape in seen.inputs + seen.outputs]
        self.shape_hash.append(zlib.crc32(event.args.input_type_shape))
        self.sizes.append(shapes)
        self.key.append(key)
        self.start.append(event.ts)
        self.duration.append(event.dur)
        return len(self.key) - 1

    def _add_node(self, event: Event) -> None:
        arguments = event.args
        identity = event.name, arguments.node_index, arguments.op_name
        row = self.last_node = self._append(event, identity)
        if (pending := self.pending.get(event.tid)) is None:
            pending = self.pending[event.tid] = array("q")
        # A node that ends straight after a graph was executed is the owner of that body.
        if event.tid in self.after_body:
            self.after_body.remove(event.tid)
            self.after_graph.append(row)
            while pending and self.start[pending[-1]] >= event.ts:
                self.parent[pending.pop()] = row
        pending.append(row)
        if event.name.startswith(arguments.provider):
            self.compiled_rows.setdefault(event.name, []).append(row)

    def _add_device_kernel(self, event: Event) -> None:
        if rows := self.compiled_rows.get(event.args.parent_ort_event_name):
            # A compiled partition's own kernels, written after all the runs.
            earlier = bisect_right(rows, event.ts, key=self.start.__getitem__)
            row = self._append(event, (event.name, "", event.args.ov_node_type))
            self.parent[row] = rows[max(earlier - 1, 0)]
        elif event.args.parent_name and self.last_node >= 0:
            # CUDA kernels come directly after the node that launched them.
            self.device_us[self.last_node] = self.device_us.get(self.last_node, 0) + event.dur

    def _end_run(self, event: Event) -> None:
        self.run_threads.add(event.tid)
        self.after_body.discard(event.tid)
        rows = array("q")
        # A thread that never starts a run belongs to the parallel executor, so it counts too.
        for thread in [t for t in self.pending if t == event.tid or t not in self.run_threads]:
            rows.extend(self.pending.pop(thread))
        self.run_us.append(event.dur)
        self.run_start_us.append(event.ts)
        self.run_rows.append(rows)


def _describe(event: Event) -> TracedKernel:
    arguments = event.args
    inputs, outputs = (
        [item for tensor in msgspec.json.decode(raw) for item in tensor.items()]
        for raw in (arguments.input_type_shape, arguments.output_type_shape)
    )
    return TracedKernel(
        name=event.name.removesuffix(SUFFIX).removeprefix("OV::"),
        op_type=arguments.op_name or arguments.ov_node_type or "Kernel",
        provider=arguments.provider,
        inputs=inputs,
        outputs=outputs,
        implementation=arguments.ov_exec_type,
        from_device=event.cat == "Kernel",
    )


def _growth(elements: list[list[int]], counts: list[int]) -> float | None:
    """Return a kernel's mean size over its first size, if all its tensors that vary do so alike.

    `elements` has the sizes of its tensors for each set of shapes, which ran `counts` times.
    """
    if len(set(map(len, elements))) > 1:
        return None
    sizes = np.array(elements, float)
    varying = sizes[:, np.ptp(sizes, axis=0) > 0]
    if not varying.size or not varying[0].all():
        return None
    factors = varying / varying[0]
    is_alike = np.allclose(factors, factors[:, :1])
    return float(np.average(factors[:, 0], weights=counts)) if is_alike else None


def read_trace(path: Path, most_shapes: int = 0, without: tuple[str, ...] = ()) -> Trace:
    """Read an ONNX Runtime profiler trace file, but for nodes with a name prefix in `without`.

    If the runs have from 2 to `most_shapes` different sets of tensor shapes, `Trace.in_run` also
    gets the kernels, with their shapes, of the first run of each set.
    """
    trace = (rows := _EventCollector(without=without).read(path)).trace()
    firsts = np.unique(trace.run_shapes, return_index=True)[1]
    if not 1 < len(firsts) <= most_shapes:
        return trace
    wanted = set(np.flatnonzero(np.isin(rows.run, firsts)).tolist())
    return _EventCollector(wanted=wanted, without=without).read(path).trace()


class _EventArrays:
    """The collected events as numpy arrays, from which `trace` works out nesting and self times."""

    def __init__(self, columns: _EventCollector) -> None:
        self.columns, self.kernels = columns, list(columns.keys)
        self.kernel: Ints = np.array(columns.key, np.int64)
        self.start, self.duration = np.array(columns.start), np.array(columns.duration)
        self.self_us = self.duration.copy()
        self.children = np.zeros(len(self.start), np.int64)
        self.run = np.full(len(self.start), -1)
        for index, rows in enumerate(columns.run_rows):
            self.run[np.array(rows, np.int64)] = index

    def trace(self) -> Trace:
        gap_us = self._gaps_us()
        self._nest()
        self._add_growth()
        self._use_device_times()
        complete = self.run >= 0
        kernels, position = self._in_starting_order(complete)
        ends = self.start + self.duration
        busy_us = [ends[r[-1]] - self.start[r[0]] if r else 0 for r in self.columns.run_rows]
        # How often a body runs is no matter of shapes, so only the outermost kernels count.
        outer = complete.copy()
        outer[list(self.columns.parent)] = False
        hashes = np.array(self.columns.shape_hash, np.float64)[outer]
        in_run: dict[int, list[TracedKernel]] = defaultdict(lambda: list(kernels))
        for row, seen in self.columns.described.items():
            run_kernels, at = in_run[int(self.run[row])], position[self.kernel[row]]
            run_kernels[at] = replace(run_kernels[at], inputs=seen.inputs, outputs=seen.outputs)
        return Trace(
            kernels=kernels,
            run_us=np.array(self.columns.run_us, np.float64),
            busy_us=np.array(busy_us, np.float64),
            truncated=self.columns.truncated,
            event_kernel=position[self.kernel[complete]],
            event_run=self.run[complete],
            event_self_us=np.maximum(self.self_us[complete], 0),
            event_children=self.children[complete],
            event_gap_us=gap_us[complete],
            run_start_us=np.array(self.columns.run_start_us, np.float64),
            event_start_us=self.start[complete],
            event_whole_us=self.duration[complete],
            run_shapes=np.bincount(self.run[outer], hashes, len(busy_us)).astype(np.int64),
            in_run=dict(in_run),
        )

    def _gaps_us(self) -> Floats:
        """Return the idle µs before each node event, or -1 at a run or subgraph boundary."""
        start, run, parent = self.start, self.run, self.columns.parent
        gap_us = np.concatenate([[-1.0], start[1:] - start[:-1] - self.duration[:-1]])[: len(start)]
        owners = np.full(len(start), -1)
        owners[list(parent)] = list(parent.values())
        gap_us[1:][(run[1:] != run[:-1]) | (owners[1:] != owners[:-1])] = -1
        gap_us[np.array(self.columns.after_graph, np.int64)] = -1
        return gap_us

    def _nest(self) -> None:
        """Link each nested event to its parent node, and subtract its time from the parent's."""
        kernels, kernel, parent = self.kernels, self.kernel, self.columns.parent
        nested: dict[tuple[int, int], int] = {}
        # Owners end after their bodies, so going backwards meets each owner first.
        for row in sorted(parent, key=lambda r: (kernels[kernel[r]].from_device, -r)):
            owner = parent[row]
            identity = (int(kernel[owner]), int(kernel[row]))
            if identity not in nested:
                nested[identity] = len(kernels)
                inner, outer = kernels[identity[1]], kernels[identity[0]]
                provider = inner.provider or outer.provider
                kernels.append(replace(inner, parent=identity[0], provider=provider))
            kernel[row], self.run[row] = nested[identity], self.run[owner]
            self.self_us[owner] -= self.duration[row]
            self.children[owner] += not kernels[kernel[row]].from_device

    def _add_growth(self) -> None:
        """Find how much more or less work the kernels in bodies do than in their first run."""
        seen: dict[int, Counter[int]] = defaultdict(Counter)
        for row in sorted(self.columns.parent):
            seen[int(self.kernel[row])][self.columns.sizes[row]] += 1
        for index, counts in seen.items():
            if len(counts) > 1:
                elements = [self.columns.elements[shapes] for shapes in counts]
                growth = _growth(elements, list(counts.values()))
                self.kernels[index] = replace(self.kernels[index], growth=growth)

    def _use_device_times(self) -> None:
        """Replace host times with device times. A node that launched nothing gets a time of 0."""
        if not (device_us := self.columns.device_us):
            return
        on_device = {self.kernels[self.kernel[row]].provider for row in device_us}
        self.kernels = [
            replace(kernel, from_device=True) if kernel.provider in on_device else kernel
            for kernel in self.kernels
        ]
        self.self_us[np.array([kernel.from_device for kernel in self.kernels])[self.kernel]] = 0
        self.self_us[list(device_us)] = list(device_us.values())

    def _in_starting_order(self, rows: NDArray[np.bool_]) -> tuple[list[TracedKernel], Ints]:
        """Return the kernels of the events in the mask `rows`, ordered by first start time.

        Also return an array that maps an index in `self.kernels` to the index in that list.
        """
        by_start = self.kernel[rows][np.argsort(self.start[rows], kind="stable")]
        used, first = np.unique(by_start, return_index=True)
        order = used[np.argsort(first)]
        position = np.zeros(len(self.kernels), np.int64)
        position[order] = np.arange(len(order))
        ordered = [self.kernels[index] for index in order]
        for index, kernel in enumerate(ordered):
            if kernel.parent is not None:
                ordered[index] = replace(kernel, parent=int(position[kernel.parent]))
        return ordered, position
