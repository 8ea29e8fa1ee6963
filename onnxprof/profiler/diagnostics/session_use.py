"""How a program opens and calls its sessions.

Finds: `rebuilt_session` reports a model that one process loads three times or more, and
`provider_fell_back` a session that lacks the provider it asked for. `batch_of_one` reports calls
that would gain 5% from batching, and `repeated_calls` inputs that come again. `changing_shapes`
reports calls that new shapes slow down, and `competing_pools` sessions that are slower together
than alone. Most are reported if they affect at least 3% of the program.
Why it is slow: The program pays many times for what it needs once, or its sessions share too few
cores.
Example: A `predict` function that creates an `InferenceSession` each time that it is called.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace

from onnxprof.bench.number_format import duration, factor_text, number, percent
from onnxprof.bench.statistics import is_busy, per_sample_ratio, verdict
from onnxprof.profiler.diagnostic import WORTHWHILE, Finding, ResultDiagnostic, Role
from onnxprof.profiler.experiments import MIN_EFFECT
from onnxprof.profiler.program.tables import MISMATCH, crowded_sessions, replayed_ms
from onnxprof.profiler.tables import Tables
from onnxprof.redaction import shell_line
from onnxprof.results.program import FURTHER_MODELS, SessionStats
from onnxprof.results.recording import RunRecording
from onnxprof.runtime.devices.providers import provider_named
from onnxprof.text import counted, some

# A process that loads one model this many times is taken to rebuild its session.
REBUILT = 3
# In fewer calls than this, most shapes are new in any program.
MANY_CALLS = 20
# Fewer kept calls than this say nothing of how often inputs come again.
MIN_KEPT = 4


def _rebuilt(tables: Tables[RunRecording], stats: SessionStats) -> Iterator[Finding]:
    program = tables.recording.program
    if stats.loads >= REBUILT * stats.processes and stats.model != FURTHER_MODELS:
        extra_ms = stats.load_ms * (1 - stats.processes / stats.loads) / program.overlap
        yield Finding(
            extra_ms,
            f"Its InferenceSession was created {stats.loads:,} times for "
            f"{counted(stats.calls, 'call')}. The repeats took {duration(extra_ms)}, which is "
            f"{percent(extra_ms / program.wall_ms)} of the program. Create it once and reuse it. "
            "Note that set_providers also recreates it.",
        )


def _fell_back(tables: Tables[RunRecording], stats: SessionStats) -> Iterator[Finding]:
    if stats.asked not in ("", stats.provider):
        asked, got = (provider_named(name).spelling for name in (stats.asked, stats.provider))
        python = ["--python", stats.python] if stats.python else []
        yield Finding(
            stats.total_ms / tables.recording.program.overlap,
            f"The program asked for {asked}, but the session fell back to {got}, where its calls "
            f"took {duration(stats.total_ms)}.",
            command=shell_line(["onnxprof", "doctor", "--provider", stats.asked, *python]),
        )


def _batch_of_one(tables: Tables[RunRecording], stats: SessionStats) -> Iterator[Finding]:
    if stats.replay not in tables.measured or stats.batched not in tables.measured:
        return
    one, many = tables.measurements[stats.replay], tables.measurements[stats.batched]
    cost = per_sample_ratio(one, many)
    if cost and verdict(cost) == "faster" and (saved := 1 - cost.value) >= WORTHWHILE:
        saved_ms = saved * stats.total_ms / tables.recording.program.overlap
        yield Finding(
            saved_ms,
            f"It was called {stats.calls - stats.failed:,} times at batch 1. Timed outside the "
            f"program, batch {many.case.batch} had {factor_text(cost.inverse())} the throughput. "
            f"Batching the calls, if the program can, would save {duration(saved_ms)}.",
        )


def _repeated_calls(tables: Tables[RunRecording], stats: SessionStats) -> Iterator[Finding]:
    program, kept, distinct = tables.recording.program, stats.kept_files, stats.distinct_files
    # A program in which every model gets the same inputs again is taken to be a benchmark.
    others = (other.distinct_files for other in program.sessions if other is not stats)
    others_vary = max(others, default=0) >= 2 * distinct
    if distinct and kept >= max(2 * distinct, MIN_KEPT) and others_vary:
        repeated_ms = stats.total_ms * (1 - distinct / kept) / program.overlap
        yield Finding(
            repeated_ms,
            f"It is called repeatedly with the same inputs: {kept:,} recorded calls have only "
            f"{counted(distinct, 'different input')}. At that rate the repeats take "
            f"{duration(repeated_ms)}. Cache each result until its input changes.",
        )


def _lost_ms(tables: Tables[RunRecording], stats: SessionStats) -> float | None:
    """Return how much longer a model's calls took in the user's program than when timed alone.

    Return None if that is unknown. The extra time of each session's first call is left out.
    """
    replay_ms = replayed_ms(tables, stats)
    if not replay_ms or is_busy(tables.measurements[stats.replay or 0]):
        return None
    first_ms = max(stats.first_ms - replay_ms * stats.first_calls / stats.calls, 0)
    return stats.total_ms - first_ms - replay_ms


def _changing_shapes(tables: Tables[RunRecording], stats: SessionStats) -> Iterator[Finding]:
    if stats.calls < MANY_CALLS or stats.new_shapes <= stats.calls / 2:
        return
    lost_ms = _lost_ms(tables, stats) or 0
    if lost_ms <= MISMATCH * stats.total_ms or stats.covered < 1 - MISMATCH:
        return
    text = (
        f"{stats.new_shapes:,} of its {stats.calls:,} calls had a new "
        f"shape{', as its cache grows' if stats.has_state else ''}. The runtime plans its memory "
        f"again for each new shape. A call took {number(stats.total_ms / stats.calls)} ms, against "
        f"{number((replayed_ms(tables, stats) or 0) / stats.calls)} ms when replayed outside the "
        "program, where shapes repeat."
    )
    yield Finding(lost_ms / tables.recording.program.overlap, text)


def _competing(tables: Tables[RunRecording]) -> Iterator[Finding]:
    program = tables.recording.program
    losses = ((stats, _lost_ms(tables, stats)) for stats in crowded_sessions(tables))
    crowded = [(stats, ms) for stats, ms in losses if ms is not None]
    total_ms, lost_ms = sum(stats.total_ms for stats, _ in crowded), sum(ms for _, ms in crowded)
    alone_ms = sum(replayed_ms(tables, stats) or 0 for stats, _ in crowded)
    if lost_ms <= max(MISMATCH * alone_ms, WORTHWHILE * program.inside_ms):
        return
    cores = counted(max(machine.cores for machine in tables.recording.machines.values()), "core")
    threads = max(stats.threads for stats, _ in crowded)
    models = some(stats.model for stats, _ in crowded)
    if program.side_by_side > 1:
        cause = f"{program.side_by_side} processes ran up to {threads} threads each on {cores}"
        test = "divide the cores among the processes with intra_op_num_threads"
    else:
        cause = f"sessions with up to {threads} threads each shared {cores}"
        test = "set the config entry session.intra_op.allow_spinning to 0 in each"
    yield Finding(
        lost_ms / program.overlap,
        f"Thread pools compete: {cause}. The calls of {models} took "
        f"{duration(total_ms)} in all, and {duration(alone_ms)} when each was replayed alone. "
        f"To test that, {test} and record again.",
    )


def _of_sessions(
    key: str,
    explain: Callable[[Tables[RunRecording], SessionStats], Iterator[Finding]],
    role: Role = Role.OBSERVATION,
    least_share: float = MIN_EFFECT,
) -> ResultDiagnostic:
    """Make a diagnostic that calls `explain` on each session of a recorded program.

    Findings that affect less than `least_share` of the program's time are dropped.
    """

    def findings(tables: Tables[RunRecording]) -> Iterator[Finding]:
        for stats in tables.recording.program.sessions:
            for finding in explain(tables, stats):
                if finding.affected_ms >= least_share * tables.recording.program.busy_ms:
                    yield replace(finding, case=stats.replay, where=stats.model)

    return ResultDiagnostic(key, findings, of_program=True, role=role)


DIAGNOSTICS = [
    _of_sessions("rebuilt_session", _rebuilt),
    _of_sessions("provider_fell_back", _fell_back, least_share=0),
    _of_sessions("batch_of_one", _batch_of_one, Role.CAUSE),
    _of_sessions("repeated_calls", _repeated_calls, Role.CAUSE),
    _of_sessions("changing_shapes", _changing_shapes),
    ResultDiagnostic("competing_pools", _competing, of_program=True),
]
