"""Where a recorded program's time went, and what only a program shows."""

from collections.abc import Iterator
from pathlib import Path

import pandas as pd

from onnxprof.bench.number_format import duration, factor, number, percent
from onnxprof.bench.statistics import DRIFT, is_busy, per_sample_ratio, round_medians, verdict
from onnxprof.profiler.diagnostics.old_findings import LEAST_EFFECT, WORTHWHILE, Finding
from onnxprof.profiler.tables import Tables, table
from onnxprof.redaction import shell_line
from onnxprof.results import columns
from onnxprof.results.program import FURTHER_MODELS, KEPT_FOLDER, Program, SessionStats
from onnxprof.results.recording import Status
from onnxprof.runtime.devices.providers import provider_named
from onnxprof.text import counted, some

# A replay that is further than this from the recorded time needs an explanation.
MISMATCH = 0.15
# A process that loads one model this many times is taken to rebuild its session.
REBUILT = 3
MANY_CALLS = 20
# Fewer kept calls than this say nothing of how often inputs come again.
LEAST_KEPT = 4
# Something that holds for this share of a model's calls can explain their time.
OFTEN = 0.25
UNEXPLAINED = (
    "The recorder saw nothing that explains this. The machine's speed may have changed, or the "
    "time may depend on values that the kept samples miss."
)


def program_of(tables: Tables) -> Program:
    assert tables.recording.program
    return tables.recording.program


def replayed_ms(tables: Tables, stats: SessionStats) -> float | None:
    estimate = tables.latencies[stats.replay] if stats.replay in tables.measured else None
    # Calls that failed are not replayed, so their own time stands for them.
    return estimate.value * (stats.calls - stats.failed) + stats.failed_ms if estimate else None


def kept_folder(program: Program, stats: SessionStats) -> Path:
    return Path(program.folder, KEPT_FOLDER, stats.kept)


def sessions_table(tables: Tables) -> pd.DataFrame:
    program = program_of(tables)
    rows = [
        {name: getattr(stats, name) for name in columns.SESSIONS if hasattr(stats, name)}
        | {
            "share": stats.total_ms / program.wall_ms,
            "replayed_ms": replayed_ms(tables, stats),
            "inputs": str(kept_folder(program, stats)) if stats.kept_files else None,
        }
        for stats in program.sessions
    ]
    return table(rows, columns.SESSIONS)


def tune_command(tables: Tables) -> str:
    """Empty if no model could be tuned. A program that did not end by itself is not run again."""
    program = program_of(tables)
    replays = zip(program.sessions, tables.measurements, strict=False)
    if not any(
        stats.kept_files and replay.status is not Status.FAILED for stats, replay in replays
    ):
        return ""
    if program.command and not program.status and not program.stopped:
        return f"onnxprof tune --max-drop 1% -- {program.command}"
    folder = f"./{program.folder}" if program.folder.startswith("-") else program.folder
    return shell_line(["onnxprof", "tune", folder]) + " --max-drop 1%"


def _pools(tables: Tables) -> list[SessionStats]:
    """The sessions whose threads want more cores than there are, all at one time."""
    program = program_of(tables)
    cores = max(machine.cores for machine in tables.recording.machines.values())
    called = [stats for stats in program.sessions if stats.calls]
    if program.side_by_side > 1:
        wanted = program.side_by_side * max((stats.threads for stats in called), default=0)
        return [stats for stats in called if stats.threads > 1] if wanted > cores else []
    if not any(stats.spins and stats.threads > 1 for stats in called):
        return [stats for stats in called if stats.threads > cores]
    crowded = [
        stats for stats in called if stats.crowded > OFTEN * stats.calls or stats.threads > cores
    ]
    # The calling thread is one of each pool's threads.
    return (
        crowded
        if sum((stats.threads - 1) * min(stats.loads or 1, 2) for stats in called) >= cores
        else []
    )


def _differences(tables: Tables, stats: SessionStats, gap_ms: float) -> Iterator[str]:
    """How the program's calls differed from the replay's, in ways that can change their time."""
    assert stats.replay is not None
    measurement, program = tables.measurements[stats.replay], program_of(tables)
    if is_busy(measurement):
        yield "other programs disturbed the replay"
        return
    if stats.overridden:
        yield "your options changed the replay's settings"
    if stats.covered < 1 - MISMATCH:
        yield f"the kept samples have the shapes of only {percent(stats.covered)} of its time"
    if stats.unreplayed:
        yield f"the replay lacks the program's {some(stats.unreplayed)}"
    if stats.bound > OFTEN * stats.calls:
        yield "the program bound its buffers, and the replay copies them"
    rounds_ms = round_medians(measurement).values()
    if min(rounds_ms) / (1 + DRIFT) <= stats.total_ms / stats.calls <= max(rounds_ms) * (1 + DRIFT):
        yield (
            f"the machine's speed moves that much, as the replay's rounds took from "
            f"{number(min(rounds_ms))} to {number(max(rounds_ms))} ms a call"
        )
    if gap_ms <= 0:
        return
    extra_ms = stats.first_ms - stats.first_calls * (stats.total_ms - gap_ms) / stats.calls
    if extra_ms > OFTEN * gap_ms:
        yield f"each session's first call is slower, which makes {duration(extra_ms)} of that"
    if stats.overlapped > OFTEN * stats.calls:
        yield f"{percent(stats.overlapped / stats.calls)} of its calls ran beside another"
    if program.side_by_side > 1:
        yield f"up to {program.side_by_side} processes used the runtime at once"
    elif stats in _pools(tables):
        yield "thread pools competed for the cores"
    if stats.new_shapes > max(OFTEN * stats.calls, stats.first_calls):
        yield f"{percent(stats.new_shapes / stats.calls)} of its calls had a new shape"
    if stats.between_ms > MISMATCH * stats.total_ms:
        yield (
            f"the program spent {duration(stats.between_ms / stats.calls)} elsewhere before each "
            "call, and the replay's calls follow each other with warm caches"
        )


def mismatches(tables: Tables) -> Iterator[str]:
    for stats in program_of(tables).sessions:
        again_ms = replayed_ms(tables, stats)
        if again_ms is None or abs(again_ms - stats.total_ms) <= MISMATCH * stats.total_ms:
            continue
        differences = "; ".join(_differences(tables, stats, stats.total_ms - again_ms))
        why = f"What differed: {differences}." if differences else UNEXPLAINED
        yield (
            f"{stats.model} took {duration(stats.total_ms)} in the program and "
            f"{duration(again_ms)} when replayed. {why}"
        )


def _rebuilt(tables: Tables, stats: SessionStats) -> Iterator[Finding]:
    if stats.loads >= REBUILT * stats.processes and stats.model != FURTHER_MODELS:
        extra_ms = stats.load_ms * (1 - stats.processes / stats.loads) / program_of(tables).overlap
        yield Finding(
            "rebuilt_session",
            extra_ms,
            f"Its session was built {stats.loads:,} times for {counted(stats.calls, 'call')}. The "
            f"repeats took {duration(extra_ms)}, which is "
            f"{percent(extra_ms / program_of(tables).wall_ms)} of the program. Build it once and "
            "keep it. Note that set_providers builds it again.",
            case=stats.replay,
            where=stats.model,
        )


def _doctor_flags(stats: SessionStats) -> str:
    return shell_line(
        ["--provider", stats.asked, *(["--python", stats.python] if stats.python else [])]
    )


def _fell_back(tables: Tables, stats: SessionStats) -> Iterator[Finding]:
    if stats.asked not in ("", stats.provider):
        asked, got = (provider_named(name).spelling for name in (stats.asked, stats.provider))
        yield Finding(
            "provider_fell_back",
            stats.total_ms / program_of(tables).overlap,
            f"The program asked for {asked}, but the session fell back to {got}, where its calls "
            f"took {duration(stats.total_ms)}.",
            command=f"onnxprof doctor {_doctor_flags(stats)}",
            case=stats.replay,
            where=stats.model,
        )


def _batch_of_one(tables: Tables, stats: SessionStats) -> Iterator[Finding]:
    if stats.replay not in tables.measured or stats.batched not in tables.measured:
        return
    one, many = tables.measurements[stats.replay], tables.measurements[stats.batched]
    if (cost := per_sample_ratio(one, many)) is None:
        return
    if verdict(cost) != "faster" or (saved := 1 - cost.value) < WORTHWHILE:
        return
    saved_ms = saved * stats.total_ms / program_of(tables).overlap
    text = (
        f"It was called {stats.calls - stats.failed:,} times at batch 1. In the replay, batch "
        f"{many.case.batch} had {factor(cost.inverse())} the throughput, which would save "
        f"{duration(saved_ms)} if the calls can be gathered."
    )
    yield Finding("batch_of_one", saved_ms, text, (), stats.replay, stats.model)


def _repeated_calls(tables: Tables, stats: SessionStats) -> Iterator[Finding]:
    """A program in which every model gets the same inputs again is taken to be a benchmark."""
    program, kept, distinct = program_of(tables), stats.kept_files, stats.distinct_files
    others = [each.distinct_files for each in program.sessions if each is not stats]
    if (
        distinct
        and kept >= max(2 * distinct, LEAST_KEPT)
        and max(others, default=0) >= 2 * distinct
    ):
        repeated_ms = stats.total_ms * (1 - distinct / kept) / program.overlap
        text = (
            f"It is called again on inputs that it has had: {kept:,} kept calls have only "
            f"{counted(distinct, 'different input')}. At that rate the repeats take "
            f"{duration(repeated_ms)}. Keep each result for as long as its input stays."
        )
        yield Finding("repeated_calls", repeated_ms, text, (), stats.replay, stats.model)


def _lost_ms(tables: Tables, stats: SessionStats) -> float | None:
    """How much longer its calls took than in the replay. None if the replay cannot tell that.

    A first call is slow for a reason of its own, so those are left out.
    """
    again_ms = replayed_ms(tables, stats)
    if not again_ms or is_busy(tables.measurements[stats.replay or 0]):
        return None
    first_ms = max(stats.first_ms - again_ms * stats.first_calls / stats.calls, 0)
    return stats.total_ms - first_ms - again_ms


def _changing_shapes(tables: Tables, stats: SessionStats) -> Iterator[Finding]:
    if stats.calls < MANY_CALLS or stats.new_shapes <= stats.calls / 2:
        return
    lost_ms = _lost_ms(tables, stats) or 0
    if lost_ms <= MISMATCH * stats.total_ms or stats.covered < 1 - MISMATCH:
        return
    text = (
        f"{stats.new_shapes:,} of its {stats.calls:,} calls had a new shape"
        f"{', as its cache grows' if stats.has_state else ''}. The runtime plans its memory afresh "
        f"for each. A call took {number(stats.total_ms / stats.calls)} ms, against "
        f"{number((replayed_ms(tables, stats) or 0) / stats.calls)} ms in the replay, "
        "where shapes repeat."
    )
    extra_ms = lost_ms / program_of(tables).overlap
    yield Finding("changing_shapes", extra_ms, text, (), stats.replay, stats.model)


def _competing(tables: Tables) -> Iterator[Finding]:
    program = program_of(tables)
    both = [(stats, ms) for stats in _pools(tables) if (ms := _lost_ms(tables, stats)) is not None]
    total_ms, lost_ms = sum(stats.total_ms for stats, _ in both), sum(ms for _, ms in both)
    alone_ms = sum(replayed_ms(tables, stats) or 0 for stats, _ in both)
    if lost_ms <= max(MISMATCH * alone_ms, WORTHWHILE * program.inside_ms):
        return
    cores = counted(max(machine.cores for machine in tables.recording.machines.values()), "core")
    threads = max(stats.threads for stats, _ in both)
    models = some(stats.model for stats, _ in both)
    if program.side_by_side > 1:
        cause = f"{program.side_by_side} processes ran up to {threads} threads each on {cores}"
        test = "share the cores out with intra_op_num_threads"
    else:
        cause = f"sessions with up to {threads} threads each took turns on {cores}"
        test = "set the config entry session.intra_op.allow_spinning to 0 in each"
    yield Finding(
        "competing_pools",
        lost_ms / program.overlap,
        f"Thread pools compete: {cause}. The calls of {models} took "
        f"{duration(total_ms)} in all, and {duration(alone_ms)} when each was replayed alone. "
        f"To test that, {test} and record again.",
    )


def program_findings(tables: Tables) -> list[Finding]:
    """Their affected times are for the whole program, not for one call."""
    rules = (_rebuilt, _fell_back, _batch_of_one, _repeated_calls, _changing_shapes)
    findings = [
        each for stats in program_of(tables).sessions for r in rules for each in r(tables, stats)
    ]
    findings = [
        x
        for x in findings
        if x.affected_ms >= LEAST_EFFECT * program_of(tables).busy_ms
        or x.cause == "provider_fell_back"
    ]
    return [*findings, *_competing(tables)]
