"""The `run` command: records a program's ONNX Runtime calls, then profiles its models on them."""

import dataclasses
import math
import tempfile
from collections.abc import Sequence
from pathlib import Path

import oslex
from msgspec.structs import replace

from onnxprof.bench.planners.calls import CallPlanner
from onnxprof.bench.scheduler import profile_schedule
from onnxprof.errors import InputError, NoSessionError
from onnxprof.inputs.sources.zoo import sha256
from onnxprof.passes.jobs import convert
from onnxprof.profiler.experiments import MIN_EFFECT
from onnxprof.profiler.peaks import profile_with_peaks
from onnxprof.profiler.program.launcher import run_program
from onnxprof.profiler.program.process import Ending, interrupts_deferred
from onnxprof.profiler.program.replay_budget import START_S, least_s, replay_pass_s, replay_s
from onnxprof.profiler.program.sessions import (
    RecordedSession,
    overridden,
    read_recorded,
    why_no_session,
)
from onnxprof.report.command_run import Run
from onnxprof.report.kinds.run import exit_summary
from onnxprof.results.case import SETTING_AXES, Case
from onnxprof.results.measurement import Measurement
from onnxprof.results.program import KEPT_FOLDER, SessionStats
from onnxprof.results.recording import RunRecording
from onnxprof.results.settings import KEYED, Settings, flag_of, refuse_load_and_quality_options
from onnxprof.runtime.context import Context
from onnxprof.runtime.deadline import Deadline
from onnxprof.runtime.devices.machine import describe_machine, host_name
from onnxprof.runtime.host import Host, working_host
from onnxprof.runtime.plan import Plan
from onnxprof.tuner.experiments.schedule import add_experiments

# The time for the replays of all the models together.
DEFAULT_BUDGET_S = 20.0
# This much of it is left for writing the report.
REPORT_S = 1.0
# Of a model's time, at most this much goes on running each sample once. Timing it takes this much
# of the rest, and experiments what is left.
SURVEY_SHARE, MEASURING_SHARE = 0.1, 0.7
MAX_REPLAYED = 8
# With this many calls at batch 1, the same samples are also tried in batches of BATCH.
MANY_CALLS, BATCH = 32, 8
# Longer calls than this keep the cores busy by themselves, and batches of them take too long.
BATCHED_CALL_MS = 100.0


def run(run: Run, command: Sequence[str], settings: Settings) -> RunRecording:
    if not command:
        raise InputError("Give the program after --, as in onnxprof run -- python app.py.")
    recording = RunRecording(settings=settings)
    with run.saving(recording, f"run-{script_name(command)}", []) as context:
        # Only the names are checked. Whether a provider works depends on the program's environment.
        if settings.provider or settings.python:
            runtime = Host(settings, context).runtime
            for name in settings.provider:
                runtime.known_name(name)
        folder = Path(tempfile.mkdtemp(dir=context.scratch))
        ending = run_program(command, folder)
        sessions = keep_record(run, recording, context, folder, oslex.join(command), ending)
        _replay_all(recording, sessions, context)
    return recording


def script_name(command: Sequence[str]) -> str:
    return Path(next((word for word in command[1:] if not word.startswith("-")), command[0])).stem


def replay(run: Run, folder: Path, ending: Ending, settings: Settings) -> RunRecording:
    """Profile the models that an `onnxprof.record()` block ran, on the inputs saved in `folder`."""
    refuse_load_and_quality_options(settings, "A replay")
    for name in ("dim", "size", "shape", "value", "inputs", "weights"):
        if getattr(settings, name):
            raise InputError(f"A replay runs the program's own inputs. Remove {flag_of(name)[2:]}.")
    recording = RunRecording(settings=settings)
    with run.saving(recording, "run", []) as context:
        _replay_all(recording, keep_record(run, recording, context, folder, "", ending), context)
    return recording


def keep_record(
    run: Run, recording: RunRecording, context: Context, folder: Path, command: str, ending: Ending
) -> list[RecordedSession]:
    """Copy the sessions and inputs that were captured in `folder` into `recording`, and save it.

    A Ctrl-C takes effect only after the save.
    """
    kept = context.scratch / KEPT_FOLDER
    with interrupts_deferred() as interrupted:
        recorded = read_recorded(folder, kept, context.progress, interrupted)
        recording.program = program = recorded.program
        program.command, program.wall_ms = command, ending.seconds * 1e3
        program.status, program.stopped = ending.status, ending.stopped
        if not recorded.sessions:
            how = f"failed with status {ending.status} and " if program.failed else ""
            why = why_no_session(folder)
            raise NoSessionError(f"The program {how}opened no session. {why}", program.failed)
        if recorded.fault:
            recording.note(
                f"The recording had an error, so counts may be too low: {recorded.fault}."
            )
        for note in recorded.notes:
            recording.note(note)
        recording.machines[host_name()] = describe_machine()
        recording.measurements = [Measurement(Case(stats.model)) for stats in program.sessions]
        recording.sources = [session.source for session in recorded.sessions]
        for source in recording.sources:
            source.sha256 = sha256(Path(source.file)) if source.file else ""
        program.folder = str(context.scratch)
        if run.folder and kept.exists():
            program.folder = str(run.folder.write(KEPT_FOLDER, kept).parent)
        elif kept.exists():
            run.files.append(kept)
        run.save(now=True)
    return recorded.sessions


def _replay_all(recording: RunRecording, sessions: list[RecordedSession], context: Context) -> None:
    """Replay the models, the one that took longest first, for as long as the budget lasts."""
    context.notice(exit_summary(recording))
    settings = recording.settings
    budget_s = math.inf if settings.runs else settings.budget or DEFAULT_BUDGET_S
    deadline = Deadline(clock=context.clock).within(budget_s - min(REPORT_S, budget_s / 4))
    waiting = [session.stats for session in sessions[:MAX_REPLAYED] if not session.no_replay]
    needed_s = math.ceil(REPORT_S + sum(least_s(stats) + START_S for stats in waiting))
    too_long = f"its replay did not fit into the budget; all of them need at least {needed_s} s"
    first = next(iter(waiting), None)
    for index, session in enumerate(sessions):
        reason, seconds = session.no_replay, 0.0
        if index >= MAX_REPLAYED:
            reason = reason or f"only the {MAX_REPLAYED} models that took longest are replayed"
        elif not reason:
            seconds = replay_s(stats := waiting.pop(0), waiting, deadline.left_s)
            # The slowest model may overrun a given budget by its start, and the default freely.
            if stats is first and (not settings.budget or least_s(stats) <= settings.budget):
                seconds = seconds or least_s(stats)
            reason = "" if seconds else f"{too_long}, so raise --budget"
        if reason:
            recording.measurements[index] = recording.measurements[index].skipped(reason)
            continue
        due = Deadline(clock=context.clock).within(seconds)
        try:
            _replay(recording, index, session, context, due)
        except InputError as error:
            recording.measurements[index] = recording.measurements[index].failed(str(error))


def _replay(
    recording: RunRecording, index: int, session: RecordedSession, context: Context, due: Deadline
) -> None:
    """Profile one of a program's models on the inputs that were recorded for it, by `due`.

    The first measurement is stored at `recording.measurements[index]`. Any others are appended.
    """
    program, stats, recorded = recording.program, session.stats, session.stats.config
    assert recorded
    settings, notes = _with_inputs(overridden(recorded, recording.settings), session, context)
    host = working_host(settings, context)
    host.describe_in(recording)
    survey_s = None if settings.runs else SURVEY_SHARE * due.left_s
    pass_s = None if settings.runs else replay_pass_s(stats, due.left_s)
    with CallPlanner(session.source, host, convert, survey_s=survey_s) as planner:
        plans = planner.plans(pass_s=pass_s)
        plans.sort(key=lambda plan: not _runs_as_recorded(plan, recorded, planner))
        has_time = due.left_s > (1 + BATCH) * least_s(stats) and pass_s != 0
        batched = _batched(planner, stats, plans, pass_s) if has_time else []
    seen = {"unread_outputs": stats.unread_outputs, "held_inputs": stats.held_inputs}
    noted_plans = [
        plan.knowing(replace(plan.measurement.noting(*notes), **seen)) for plan in plans + batched
    ]
    held = [plan.measurement for plan in noted_plans]
    recording.measurements[index] = held[0]
    recording.measurements += held[1:]
    program.sessions[index] = replace(
        stats,
        replay=index,
        batched=len(recording.measurements) - 1 if batched else None,
        has_state=planner.inputs.has_state,
        overridden=not _runs_as_recorded(plans[0], recorded, planner),
    )
    matters = stats.total_ms >= MIN_EFFECT * program.busy_ms
    schedule = profile_schedule(settings, DEFAULT_BUDGET_S, recording.next_group())
    if not settings.runs:
        measuring_s = max(due.left_s, 0) * (MEASURING_SHARE if matters else 1)
        schedule = dataclasses.replace(schedule, budget_s=measuring_s, strict=True)
    measured = profile_with_peaks(recording, noted_plans, schedule, context, recording.keeper(held))
    if matters:
        # With --runs, the budget is only for the experiments.
        left_s = min(due.left_s, settings.budget or math.inf)
        add_experiments(recording, noted_plans[:1], measured, program.sessions[index], left_s)


def _with_inputs(
    settings: Settings, session: RecordedSession, context: Context
) -> tuple[Settings, list[str]]:
    """Return settings that replay a session's recorded inputs, and any notes for the user.

    If no input values were saved, the settings give the input shapes that took the most time.
    """
    if session.stats.kept_files:
        return replace(settings, inputs=str(context.scratch / KEPT_FOLDER / session.stats.kept)), []
    longest = max(session.calls, key=lambda calls: (calls.shapes is not None, calls.total_s))
    if longest.shapes is None:
        raise InputError("None of the recorded calls succeeded.")
    note = f"Its inputs could not be saved ({longest.unkept}), so the replay used random inputs."
    shapes = {name: tuple(shape) for name, shape in longest.shapes.items()}
    return replace(settings, shape=shapes), [note] if shapes else []


def _runs_as_recorded(plan: Plan, recorded: Settings, planner: CallPlanner) -> bool:
    settings = planner.host.settings
    axes = [axis.name for axis in SETTING_AXES if getattr(recorded, axis.name)]
    return (
        all(getattr(plan.case, name) in getattr(recorded, name) for name in axes)
        and all(getattr(settings, name) == getattr(recorded, name) for name in (*KEYED, "python"))
        and plan.case.precision == planner.model.precision
        and not settings.batch
    )


def _batched(
    planner: CallPlanner, stats: SessionStats, plans: list[Plan], pass_s: float | None
) -> list[Plan]:
    """Plan an extra replay with a larger batch, if the program made many short calls at batch 1."""
    single = len(plans) == 1 and plans[0].case.batch == 1 and plans[0].measurement.may_run
    quick = stats.calls >= MANY_CALLS and stats.total_ms / stats.calls <= BATCHED_CALL_MS
    pinned = any("free_dimension" in key for key in planner.host.settings.session_option)
    if not (single and quick and stats.kept_files) or pinned or planner.inputs.has_state:
        return []
    return [plan for plan in planner.plans([BATCH], pass_s=pass_s) if plan.measurement.may_run]
