"""Reads an ONNX Runtime trace, a line at a time, into columns of self times."""

from __future__ import annotations

from array import array
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

import msgspec
import numpy as np
from numpy.typing import NDArray

from onnxprof.errors import InputError

SUFFIX = "_kernel_time"
# The runtime drops events past this count.
EVENT_CAP = 1_000_000
# A trace that is not one event a line has to be decoded in one piece.
MAX_REFORMATTED_BYTES = 200_000_000
MAX_LINE_BYTES = 16_000_000

Tensors = list[tuple[str, list[int]]]
Ints = NDArray[np.int64]
Floats = NDArray[np.float64]


class _Arguments(msgspec.Struct, gc=False):
    op_name: str = ""
    provider: str = ""
    node_index: str | int = ""
    input_type_shape: msgspec.Raw = msgspec.Raw(b"[]")
    output_type_shape: msgspec.Raw = msgspec.Raw(b"[]")
    parent_name: str = ""
    parent_ort_event_name: str = ""
    ov_node_type: str = ""
    ov_exec_type: str = ""


class _Event(msgspec.Struct, gc=False):
    name: str
    cat: str = ""
    ts: float = 0
    dur: float = 0
    tid: int | str = 0
    args: _Arguments = msgspec.field(default_factory=_Arguments)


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
    # The usual time between two nodes, and the mean time between two nodes of a body.
    gap_us: Floats
    body_gap_us: Floats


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

    def average(self, turns: list[range], trimmed: bool = True) -> Averages:
        """Average each turn over its middle half of runs, which the median latency describes.

        A median for each kernel would not do: durations are whole microseconds.
        """
        turn_of_run = np.full(len(self.run_us), -1)
        for number, runs in enumerate(turns):
            by_time = runs.start + np.argsort(self.run_us[runs.start : runs.stop])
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


@dataclass
class _Columns:
    """Collects events. Each node event is a row; `keys` holds what its rows have in common."""

    keys: list[Traced] = field(default_factory=list)
    key_of: dict[tuple[str, str | int, str], int] = field(default_factory=dict)
    key: array[int] = field(default_factory=lambda: array("q"))
    start: array[float] = field(default_factory=lambda: array("d"))
    duration: array[float] = field(default_factory=lambda: array("d"))
    parent: dict[int, int] = field(default_factory=dict)
    run_us: list[float] = field(default_factory=list)
    run_rows: list[array[int]] = field(default_factory=list)
    # By thread: rows that no run or enclosing node has claimed yet.
    pending: dict[int | str, array[int]] = field(default_factory=dict)
    after_body: set[int | str] = field(default_factory=set)
    after_graph: array[int] = field(default_factory=lambda: array("q"))
    run_threads: set[int | str] = field(default_factory=set)
    device_us: dict[int, float] = field(default_factory=dict)
    compiled_rows: dict[str, list[int]] = field(default_factory=dict)
    last_node: int = -1

    def _append(self, event: _Event, identity: tuple[str, str | int, str]) -> int:
        if (key := self.key_of.get(identity)) is None:
            key = self.key_of[identity] = len(self.keys)
            self.keys.append(_describe(event))
        self.key.append(key)
        self.start.append(event.ts)
        self.duration.append(event.dur)
        return len(self.key) - 1

    def add_node(self, event: _Event) -> None:
        arguments = event.args
        row = self.last_node = self._append(
            event, (event.name, arguments.node_index, arguments.op_name)
        )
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

    def add_device_kernel(self, event: _Event) -> None:
        if rows := self.compiled_rows.get(event.args.parent_ort_event_name):
            # A compiled partition's own kernels, written after all the runs.
            earlier = bisect_right(rows, event.ts, key=self.start.__getitem__)
            row = self._append(event, (event.name, "", event.args.ov_node_type))
            self.parent[row] = rows[max(earlier - 1, 0)]
        elif event.args.parent_name and self.last_node >= 0:
            # CUDA kernels come directly after the node that launched them.
            self.device_us[self.last_node] = self.device_us.get(self.last_node, 0) + event.dur

    def end_run(self, event: _Event) -> None:
        self.run_threads.add(event.tid)
        self.after_body.discard(event.tid)
        rows = array("q")
        # Threads that never start a run are the parallel executor's; others have runs of their own.
        for thread in [t for t in self.pending if t == event.tid or t not in self.run_threads]:
            rows.extend(self.pending.pop(thread))
        self.run_us.append(event.dur)
        self.run_rows.append(rows)


def _describe(event: _Event) -> Traced:
    arguments = event.args
    inputs, outputs = (
        [item for tensor in msgspec.json.decode(raw) for item in tensor.items()]
        for raw in (arguments.input_type_shape, arguments.output_type_shape)
    )
    return Traced(
        name=event.name.removesuffix(SUFFIX).removeprefix("OV::"),
        op_type=arguments.op_name or arguments.ov_node_type or "Kernel",
        provider=arguments.provider,
        inputs=inputs,
        outputs=outputs,
        implementation=arguments.ov_exec_type,
        from_device=event.cat == "Kernel",
    )


def read_trace(path: Path) -> Trace:
    columns = _Columns()
    count, cut_off = 0, False
    for count, event in enumerate(_events(path), 1):  # noqa: B007
        if event.cat == "Node":
            if event.name.endswith(SUFFIX):
                columns.add_node(event)
        elif event.cat == "Kernel":
            columns.add_device_kernel(event)
        elif event.name == "SequentialExecutor::Execute":
            columns.after_body.add(event.tid)
        elif event.name == "model_run":
            columns.end_run(event)
        elif event.name == "profile_truncated":
            cut_off = True
    return _finish(columns, truncated=cut_off or count >= EVENT_CAP)


def _events(path: Path) -> Iterator[_Event]:
    decode = msgspec.json.Decoder(_Event).decode
    with path.open("rb") as file:
        opening, first = file.readline(64), file.readline(MAX_LINE_BYTES).strip()
        if not (opening.rstrip().endswith(b"[") and first.rstrip(b",").endswith(b"}")):
            yield from _reformatted_events(path)
            return
        file.seek(len(opening))
        for number, line in enumerate(file, 2):
            text = line.rstrip(b",\r\n ")
            try:
                yield decode(text)
            except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
                if text.strip() == b"]":
                    return
                if text and file.peek(1):
                    raise InputError(_invalid_line(path, number, text, error)) from error
    yield _Event("profile_truncated")


def _reformatted_events(path: Path) -> list[_Event]:
    if path.stat().st_size > MAX_REFORMATTED_BYTES:
        raise InputError(
            f"{path} is over 200 MB and does not have one event a line. "
            "Give the file as ONNX Runtime wrote it."
        )
    try:
        return msgspec.json.decode(path.read_text(encoding="utf-8-sig"), type=list[_Event])
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise InputError(f"{path} is not an ONNX Runtime trace: {error}.") from error


def _invalid_line(path: Path, number: int, text: bytes, error: Exception) -> str:
    name = text.partition(b'"name" :"')[2].rpartition(b'","args"')[0]
    if b'"' in name or b"\\" in name:
        return (
            f"{path} is invalid JSON at line {number}: the node name "
            f"{name.decode(errors='replace').removesuffix(SUFFIX)} has a quote or backslash, which "
            "ONNX Runtime up to 1.30 does not escape. Record it with 1.31 or later, or profile "
            "the model with onnxprof."
        )
    return f"{path} is damaged at line {number} ({error}). Record the trace again."


def _finish(columns: _Columns, truncated: bool) -> Trace:
    """Place every row in its run and under its parent, and turn durations into self times."""
    start, duration = np.array(columns.start), np.array(columns.duration)
    run = np.full(len(start), -1)
    busy_us = np.zeros(len(columns.run_rows))
    for index, rows in enumerate(columns.run_rows):
        if rows:
            run[np.frombuffer(rows, np.int64)] = index
            busy_us[index] = start[rows[-1]] + duration[rows[-1]] - start[rows[0]]

    kernels = list(columns.keys)
    kernel = np.array(columns.key, np.int64)
    self_us, children = duration.copy(), np.zeros(len(start), np.int64)
    gap_us = np.concatenate([[-1.0], start[1:] - start[:-1] - duration[:-1]])[: len(start)]
    # Only between two nodes of one graph is there nothing but the profiler's own work.
    owners = np.full(len(start), -1)
    owners[list(columns.parent)] = list(columns.parent.values())
    gap_us[1:][(run[1:] != run[:-1]) | (owners[1:] != owners[:-1])] = -1
    gap_us[np.array(columns.after_graph, np.int64)] = -1
    nested: dict[tuple[int, int], int] = {}
    # Owners end after their bodies, so going backwards meets each owner first.
    for row in sorted(columns.parent, key=lambda r: (kernels[kernel[r]].from_device, -r)):
        owner = columns.parent[row]
        identity = (int(kernel[owner]), int(kernel[row]))
        if identity not in nested:
            nested[identity] = len(kernels)
            own, outer = kernels[identity[1]], kernels[identity[0]]
            provider = own.provider or outer.provider
            kernels.append(replace(own, parent=identity[0], provider=provider))
        kernel[row], run[row] = nested[identity], run[owner]
        self_us[owner] -= duration[row]
        children[owner] += not kernels[kernel[row]].from_device

    if columns.device_us:
        # A node on the device that launched nothing, such as a Reshape, cost the device nothing.
        on_device = {kernels[kernel[row]].provider for row in columns.device_us}
        for index, each in enumerate(kernels):
            if each.provider in on_device:
                kernels[index] = replace(each, from_device=True)
        self_us[np.array([each.from_device for each in kernels])[kernel]] = 0
        self_us[list(columns.device_us)] = list(columns.device_us.values())

    complete = run >= 0
    # Number the kernels by when they first started, which puts an owner before its body.
    by_start = kernel[complete][np.argsort(start[complete], kind="stable")]
    used, first = np.unique(by_start, return_index=True)
    order = used[np.argsort(first)]
    position = np.zeros(len(kernels), np.int64)
    position[order] = np.arange(len(order))
    ordered = [kernels[index] for index in order]
    return Trace(
        kernels=[
            k if k.parent is None else replace(k, parent=int(position[k.parent])) for k in ordered
        ],
        run_us=np.array(columns.run_us, np.float64),
        busy_us=busy_us,
        truncated=truncated,
        event_kernel=position[kernel[complete]],
        event_run=run[complete],
        event_self_us=np.maximum(self_us[complete], 0),
        event_children=children[complete],
        event_gap_us=gap_us[complete],
    )
