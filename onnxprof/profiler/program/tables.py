"""Builds the table of a program's sessions, and explains why a replay's time can differ."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import pandas as pd

from onnxprof.bench.number_format import duration, number, percent
from onnxprof.bench.statistics import DRIFT, is_busy, round_medians
from onnxprof.profiler.tables import Tables, table
from onnxprof.results import columns
from onnxprof.results.program import KEPT_FOLDER, Function, Program, SessionStats, Stack
from onnxprof.results.recording import RunRecording
from onnxprof.runtime.recorder.stack_sampler import CALL, IMPORTING, LOAD
from onnxprof.text import some

# A replay that is further than this from the recorded time needs an explanation.
MISMATCH = 0.15
# Something that holds for this share of a model's calls can explain their time.
OFTEN = 0.25
UNEXPLAINED = (
    "The recorder saw nothing that explains this. The machine's speed may have changed, or the "
    "time may depend on values that the recorded inputs do not include."
)


def replayed_ms(tables: Tables[RunRecording], stats: SessionStats) -> float | None:
    """Return a program's total time in one model, if each call were as fast as when timed alone."""
    estimate = tables.latencies[stats.replay] if stats.replay in tables.measured else None
    # Calls that failed are not replayed, so their own time stands for them.
    return estimate.value * (stats.calls - stats.failed) + stats.failed_ms if estimate else None


def sessions_table(tables: Tables[RunRecording]) -> pd.DataFrame:
    program = tables.recording.program
    kept = Path(program.folder, KEPT_FOLDER)
    rows = [
        {name: getattr(stats, name) for name in columns.SESSIONS if hasattr(stats, name)}
        | {
            "share": stats.total_ms / program.wall_ms,
            "replayed_ms": replayed_ms(tables, stats),
            "inputs": str(kept / stats.kept) if stats.kept_files else None,
        }
        for stats in program.sessions
    ]
    return table(rows, columns.SESSIONS)


def crowded_sessions(tables: Tables[RunRecording]) -> list[SessionStats]:
    """Return the sessions whose thread pools together need more cores than there are."""
    program = tables.recording.program
    cores = max(machine.cores for machine in tables.recording.machines.values())
    called = [stats for stats in program.sessions if stats.calls]
    if program.side_by_side > 1:
        wanted = program.side_by_side * max((stats.threads for stats in called), default=0)
        return [stats for stats in called if stats.threads > 1] if wanted > cores else []
    if not any(stats.spins and stats.threads > 1 for stats in called):
        return [stats for stats in called if stats.threads > cores]
    # The calling thread is one of each pool's threads.
    if sum((stats.threads - 1) * min(stats.loads or 1, 2) for stats in called) < cores:
        return []
    return [s for s in called if s.crowded > OFTEN * s.calls or s.threads > cores]


def _differences(tables: Tables[RunRecording], stats: SessionStats, gap_ms: float) -> Iterator[str]:
    """Yield reasons why a model's calls took another time in the program than when timed alone."""
    assert stats.replay is not None
    measurement, program = tables.measurements[stats.replay], tables.recording.program
    if is_busy(measurement):
        yield "other programs disturbed the replay"
        return
    if stats.overridden:
        yield "your options changed the replay's settings"
    if stats.covered < 1 - MISMATCH:
        yield (
            f"the recorded inputs cover the shapes of only {percent(stats.covered)} of the model's "
            "time"
        )
    if stats.unreplayed:
        yield f"the replay lacks the program's {some(stats.unreplayed)}"
    if stats.bound > OFTEN * stats.calls:
        yield "the program uses I/O binding, and the replay copies its buffers"
    rounds_ms = round_medians(measurement).values()
    if min(rounds_ms) / (1 + DRIFT) <= stats.total_ms / stats.calls <= max(rounds_ms) * (1 + DRIFT):
        yield (
            f"the machine's speed varies that much, since repeated timings of the replay gave from "
            f"{number(min(rounds_ms))} to {number(max(rounds_ms))} ms a call"
        )
    if gap_ms <= 0:
        return
    extra_ms = stats.first_ms - stats.first_calls * (stats.total_ms - gap_ms) / stats.calls
    if extra_ms > OFTEN * gap_ms:
        yield (
            f"each session's first call is slower, which explains {duration(extra_ms)} of the "
            "difference"
        )
    if stats.overlapped > OFTEN * stats.calls:
        yield f"{percent(stats.overlapped / stats.calls)} of its calls overlapped with another call"
    if program.side_by_side > 1:
        yield f"up to {program.side_by_side} processes used the runtime at once"
    elif stats in crowded_sessions(tables):
        yield "thread pools competed for the cores"
    if stats.new_shapes > max(OFTEN * stats.calls, stats.first_calls):
        yield f"{percent(stats.new_shapes / stats.calls)} of its calls had a new shape"
    if stats.between_ms > MISMATCH * stats.total_ms:
        yield (
            f"the program spent {duration(stats.between_ms / stats.calls)} elsewhere before each "
            "call, and the replay's calls follow each other with warm caches"
        )


def mismatches(tables: Tables[RunRecording]) -> Iterator[str]:
    """Explain each model that ran much faster or slower in the program than when timed alone."""
    for stats in tables.recording.program.sessions:
        replay_ms = replayed_ms(tables, stats)
        if replay_ms is None or abs(replay_ms - stats.total_ms) <= MISMATCH * stats.total_ms:
            continue
        differences = "; ".join(_differences(tables, stats, stats.total_ms - replay_ms))
        why = f"What differed: {differences}." if differences else UNEXPLAINED
        yield (
            f"{stats.model} took {duration(stats.total_ms)} in the program and "
            f"{duration(replay_ms)} when its calls were replayed outside the program. {why}"
        )


def outside(program: Program) -> list[Stack]:
    """Return the sampled stacks in which the program was not loading or calling a model."""
    return [stack for stack in program.stacks if stack.work not in (CALL, LOAD)]


def functions_of(program: Program, stack: Stack) -> list[Function]:
    """Return a stack's functions, outermost first. A whole import counts as one function."""
    functions = [program.functions[index] for index in stack.functions]
    if stack.work in IMPORTING:
        functions.append(Function(f"import {stack.name}".strip(), "", 0, ""))
    return functions


def functions_table(tables: Tables[RunRecording]) -> pd.DataFrame:
    program = tables.recording.program
    self_ms, total_ms = defaultdict[Function, float](float), defaultdict[Function, float](float)
    for stack in outside(program):
        functions = functions_of(program, stack) or [Function("(others)", "", 0, "")]
        self_ms[functions[-1]] += stack.ms
        for function in dict.fromkeys(functions):
            total_ms[function] += stack.ms
    rows = [
        {"function": function.name, "file": function.file or None, "line": function.line or None}
        | {"self_ms": self_ms[function], "total_ms": total_ms[function]}
        for function in sorted(total_ms, key=lambda key: (-self_ms[key], -total_ms[key]))
    ]
    return table(rows, columns.FUNCTIONS)
