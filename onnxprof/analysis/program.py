"""Where a recorded program's time went, and what only a program shows."""

import shlex
from collections.abc import Iterator
from pathlib import Path

import pandas as pd

from onnxprof.analysis.findings import WORTHWHILE, Finding
from onnxprof.analysis.statistics import DRIFT, is_busy, per_sample_ratio, round_medians, verdict
from onnxprof.analysis.tables import Tables, table
from onnxprof.analysis.wording import duration, factor, number, percent
from onnxprof.measure.providers import provider_named
from onnxprof.results import columns
from onnxprof.results.program import KEPT_FOLDER, KEPT_MODEL, Program, Use
from onnxprof.text import counted, some

# A replay that is further than this from the recorded time needs an explanation.
MISMATCH = 0.15
# A process that loads one model this many times is taken to rebuild its session.
REBUILT = 3
MANY_CALLS = 20
# Something that holds for this share of a model's calls can explain their time.
OFTEN = 0.25
UNEXPLAINED = (
    "The recorder saw nothing that explains this. The machine's speed may have changed, or the "
    "time may depend on values that the kept samples miss."
)


def program_of(tables: Tables) -> Program:
    assert tables.recording.program
    return tables.recording.program


def replayed_ms(tables: Tables, use: Use) -> float | None:
    estimate = tables.latencies[use.replay] if use.replay in tables.measured else None
    # Calls that failed are not replayed, so their own time stands for them.
    return estimate.value * (use.calls - use.failed) + use.failed_ms if estimate else None


def kept_folder(program: Program, use: Use) -> Path:
    return Path(program.folder, KEPT_FOLDER, use.kept)


def sessions_table(tables: Tables) -> pd.DataFrame:
    program = program_of(tables)
    rows = [
        {name: getattr(use, name) for name in columns.SESSIONS if hasattr(use, name)}
        | {
            "share": use.total_ms / program.wall_ms,
            "replayed_ms": replayed_ms(tables, use),
            "inputs": str(kept_folder(program, use)) if use.kept_files else None,
        }
        for use in program.uses
    ]
    return table(rows, columns.SESSIONS)


def tune_command(tables: Tables, use: Use) -> str:
    """Empty if the model or its inputs were not kept."""
    folder = kept_folder(program_of(tables), use)
    source = next(each for each in tables.recording.sources if each.name == use.model)
    if not use.kept_files or not source.file:
        return ""
    model = str(folder / KEPT_MODEL) if use.kept_model else source.file
    words = ["onnxprof", "tune", model, "--goal", "latency", "--inputs", str(folder)]
    return f"{shlex.join(words)} {use.tune_flags}".strip()


def _pools(tables: Tables) -> list[Use]:
    """The uses whose threads want more cores than there are, all at one time."""
    program = program_of(tables)
    cores = max(machine.cores for machine in tables.recording.machines.values())
    called = [use for use in program.uses if use.calls]
    if program.side_by_side > 1:
        wanted = program.side_by_side * max((use.threads for use in called), default=0)
        return [use for use in called if use.threads > 1] if wanted > cores else []
    if not any(use.spins and use.threads > 1 for use in called):
        return [use for use in called if use.threads > cores]
    crowded = [use for use in called if use.crowded > OFTEN * use.calls or use.threads > cores]
    # The calling thread is one of each pool's threads.
    return (
        crowded
        if sum((use.threads - 1) * min(use.loads or 1, 2) for use in called) >= cores
        else []
    )


def _differences(tables: Tables, use: Use, gap_ms: float) -> Iterator[str]:
    """How the program's calls differed from the replay's, in ways that can change their time."""
    assert use.replay is not None
    measurement, program = tables.measurements[use.replay], program_of(tables)
    slower = gap_ms > 0
    if use.overridden:
        yield "your options changed the replay's settings"
    if use.covered < 1 - MISMATCH:
        yield f"the kept samples have the shapes of only {percent(use.covered)} of its time"
    if use.unreplayed:
        yield f"the replay lacks the program's {some(use.unreplayed)}"
    if use.bound > OFTEN * use.calls:
        yield "the program bound its buffers, and the replay copies them"
    if not slower and is_busy(measurement):
        yield "other programs disturbed the replay"
    rounds_ms = round_medians(measurement).values()
    if min(rounds_ms) / (1 + DRIFT) <= use.total_ms / use.calls <= max(rounds_ms) * (1 + DRIFT):
        yield (
            f"the machine's speed moves that much, as the replay's rounds took from "
            f"{number(min(rounds_ms))} to {number(max(rounds_ms))} ms a call"
        )
    if not slower:
        return
    extra_ms = use.first_ms - use.first_calls * (use.total_ms - gap_ms) / use.calls
    if extra_ms > OFTEN * gap_ms:
        yield f"each session's first call is slower, which makes {duration(extra_ms)} of that"
    if use.overlapped > OFTEN * use.calls:
        yield f"{percent(use.overlapped / use.calls)} of its calls ran beside another"
    if program.side_by_side > 1:
        yield f"up to {program.side_by_side} processes used the runtime at once"
    elif use in _pools(tables):
        yield "thread pools competed for the cores"
    if use.new_shapes > max(OFTEN * use.calls, use.first_calls):
        yield f"{percent(use.new_shapes / use.calls)} of its calls had a new shape"
    if use.between_ms > MISMATCH * use.total_ms:
        yield (
            f"the program spent {duration(use.between_ms / use.calls)} elsewhere before each "
            "call, and the replay's calls follow each other with warm caches"
        )


def mismatches(tables: Tables) -> Iterator[str]:
    for use in program_of(tables).uses:
        again_ms = replayed_ms(tables, use)
        if again_ms is None or abs(again_ms - use.total_ms) <= MISMATCH * use.total_ms:
            continue
        found = "; ".join(_differences(tables, use, use.total_ms - again_ms))
        why = f"What differed: {found}." if found else UNEXPLAINED
        yield (
            f"{use.model} took {duration(use.total_ms)} in the program and "
            f"{duration(again_ms)} when replayed. {why}"
        )


def _rebuilt(tables: Tables, use: Use) -> Iterator[Finding]:
    if use.loads >= REBUILT * use.processes:
        extra_ms = use.load_ms * (1 - use.processes / use.loads)
        yield Finding(
            "rebuilt_session",
            extra_ms,
            f"Its session was built {use.loads:,} times for {counted(use.calls, 'call')}. The "
            f"repeats took {duration(extra_ms)}, which is "
            f"{percent(extra_ms / program_of(tables).wall_ms)} of the program. Build it once and "
            "keep it. Note that set_providers builds it again.",
            case=use.replay,
            where=use.model,
        )


def _doctor_flags(use: Use) -> str:
    return shlex.join(["--provider", use.asked, *(["--python", use.python] if use.python else [])])


def _fell_back(tables: Tables, use: Use) -> Iterator[Finding]:
    if use.asked not in ("", use.provider):
        asked, got = (provider_named(name).spelling for name in (use.asked, use.provider))
        yield Finding(
            "provider_fell_back",
            use.total_ms,
            f"The program asked for {asked}, but the session fell back to {got}, where its calls "
            f"took {duration(use.total_ms)}.",
            command=f"onnxprof doctor {_doctor_flags(use)}",
            case=use.replay,
            where=use.model,
        )


def _batch_of_one(tables: Tables, use: Use) -> Iterator[Finding]:
    if use.replay not in tables.measured or use.batched not in tables.measured:
        return
    one, many = tables.measurements[use.replay], tables.measurements[use.batched]
    if (cost := per_sample_ratio(one, many)) is None:
        return
    saved = 1 - cost.value if verdict(cost) == "faster" else 0
    calls = use.calls - use.failed
    lead = f"It was called {calls:,} times at batch 1. In the replay, batch {many.case.batch}"
    advice = "so batching is not shown to help here."
    if saved >= WORTHWHILE:
        advice = f"which would save {duration(saved * use.total_ms)} if the calls can be gathered."
    text = f"{lead} had {factor(cost.inverse())} the throughput, {advice}"
    yield Finding("batch_of_one", saved * use.total_ms, text, (), use.replay, use.model)


def _changing_shapes(tables: Tables, use: Use) -> Iterator[Finding]:
    if use.calls < MANY_CALLS or use.new_shapes <= use.calls / 2:
        return
    text = f"{use.new_shapes:,} of its {use.calls:,} calls had a new shape"
    text += ", as its cache grows." if use.has_state else "."
    text += " The runtime plans its memory afresh for each."
    again_ms = replayed_ms(tables, use) or use.total_ms
    if again_ms != use.total_ms and use.covered >= 1 - MISMATCH:
        text += (
            f" A call took {number(use.total_ms / use.calls)} ms, against "
            f"{number(again_ms / use.calls)} ms in the replay, where shapes repeat."
        )
    yield Finding(
        "changing_shapes", max(use.total_ms - again_ms, 0), text, (), use.replay, use.model
    )


def _competing(tables: Tables) -> Iterator[Finding]:
    program = program_of(tables)
    both = [(use, ms) for use in _pools(tables) if (ms := replayed_ms(tables, use))]
    total_ms, alone_ms = sum(use.total_ms for use, _ in both), sum(ms for _, ms in both)
    # A first call is slow for a reason of its own.
    first_ms = sum(max(use.first_ms - ms * use.first_calls / use.calls, 0) for use, ms in both)
    if total_ms - first_ms - alone_ms <= max(MISMATCH * alone_ms, WORTHWHILE * program.inside_ms):
        return
    cores = counted(max(machine.cores for machine in tables.recording.machines.values()), "core")
    threads = max(use.threads for use, _ in both)
    if program.side_by_side > 1:
        cause = f"{program.side_by_side} processes ran up to {threads} threads each on {cores}"
        test = "share the cores out with intra_op_num_threads"
    else:
        cause = f"sessions with up to {threads} threads each took turns on {cores}"
        test = "set the config entry session.intra_op.allow_spinning to 0 in each"
    yield Finding(
        "competing_pools",
        total_ms - first_ms - alone_ms,
        f"Thread pools compete: {cause}. The calls of {some(use.model for use, _ in both)} took "
        f"{duration(total_ms)}, and {duration(alone_ms)} when each was replayed alone. To test "
        f"that, {test} and record again.",
    )


def program_findings(tables: Tables) -> list[Finding]:
    """Their stakes are for the whole program, not for one call."""
    rules = (_rebuilt, _fell_back, _batch_of_one, _changing_shapes)
    found = [each for use in program_of(tables).uses for r in rules for each in r(tables, use)]
    return [*found, *_competing(tables)]
