"""The `tune` command for a program: tunes its models, validates the winners, and saves them."""

import math
import shutil
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import oslex
from msgspec import structs

from onnxprof.commands.program_winners import save_winners
from onnxprof.commands.run import keep_record, script_name
from onnxprof.errors import InputError
from onnxprof.profiler.program.process import Ending, interrupts_deferred
from onnxprof.report.command_run import Run
from onnxprof.results.case import USE_AXES, Case
from onnxprof.results.measurement import Measurement
from onnxprof.results.program import KEPT_FOLDER
from onnxprof.results.program_validation import ProgramValidation
from onnxprof.results.recording import ProgramTuneRecording, RunRecording
from onnxprof.results.settings import Settings, flag_of
from onnxprof.results.shareable import with_secrets
from onnxprof.results.storage import PROFILE_FILE, read_recording
from onnxprof.results.tune import Outcome, TuneRequest
from onnxprof.runtime.context import Context
from onnxprof.runtime.deadline import Deadline
from onnxprof.runtime.devices.machine import describe_machine
from onnxprof.tuner.fixes import cuts_padding
from onnxprof.tuner.policy import POLICY
from onnxprof.tuner.program.models import ProgramModel, choose, search_models
from onnxprof.tuner.program.runner import MAX_PRINTED_BYTES, ProgramRun, Runner
from onnxprof.tuner.program.validation import ProgramValidator, Unrepeatable, whole_program_options
from onnxprof.tuner.program.written_files import read_files
from onnxprof.tuner.request import make_request
from onnxprof.tuner.saved_search import check_same_processor, reopen
from onnxprof.tuner.user_fixes import check_unchanged

DEFAULT_BUDGET_S = 300.0
# Copying the winners, and drawing and writing the result.
CLOSING_S = 4.0
# Taking longer than the budget by this share gets a note.
OVERRUN = 0.1
_OF_ONE_MODEL = ["batch", "size", "dim", "shape", "value", "inputs", "weights", "labels"]
_OF_ONE_MODEL += [axis.name for axis in USE_AXES]
_LIMITS = {"max_p95_ms": "--max-p95", "max_p99_ms": "--max-p99", "max_memory_mb": "--max-memory"}
UNCHECKED = "the program was not run with it, so --check has not passed"
# Why a program was not run with its winners, unless the user allowed that.
NO_RERUN = "--rerun was not given"
RECORDED_EARLIER = "the program was recorded earlier"


@dataclass(frozen=True)
class Block:
    """A `with onnxprof.record()` block that has ended, and the folder it was recorded into."""

    folder: Path
    ending: Ending


# A program to tune: its command, or what was recorded of it.
Tunable = Sequence[str] | Block | RunRecording


def saved_program(path: Path, resuming: bool = False) -> RunRecording | None:
    """Read the recorded program at a path. Return None if the path is not a saved result.

    A result without a program is an error, except when `resuming`.
    """
    file = path / PROFILE_FILE if path.is_dir() else path
    if file.name != PROFILE_FILE or not file.is_file():
        return None
    recording = read_recording(file)
    if not isinstance(recording, RunRecording):
        if resuming:
            return None
        raise InputError(
            f"{path} is a result without a program. Give the folder of onnxprof run, or "
            "continue a search with --resume."
        )
    if (file.parent / KEPT_FOLDER).is_dir():
        recording.program.folder = str(file.parent)
    return recording


def _request(settings: Settings, asked: Mapping[str, Any]) -> TuneRequest:
    """Build the tuning request for a program. Reject flags that apply only to a single model."""
    flags = [flag_of(name) for name in _OF_ONE_MODEL if getattr(settings, name)]
    flags += [flag for name, flag in _LIMITS.items() if asked.get(name) is not None]
    flags += ["--goal capacity"] * (str(asked["goal"]).lower() == "capacity")
    if flags:
        raise InputError(f"A program is tuned for its time on its own calls. Remove {flags[0]}.")
    return structs.replace(make_request(settings, **asked), goal="latency")


def tune_program(
    run: Run,
    target: Tunable,
    settings: Settings,
    asked: Mapping[str, Any],
    check: str | None = None,
    rerun: bool = False,
) -> RunRecording:
    """Tune the models that a program uses. `target` is its command line, or a recording of it.

    A command is run only once, unless `rerun` or `check` is given or the user agrees at a prompt.
    If that run fails or is stopped, its recording is returned and nothing is tuned.
    """
    request, recording = _request(settings, asked), RunRecording(settings=settings)
    command = target if isinstance(target, Sequence) else ()
    if check is not None and not (command and check.strip()):
        raise InputError("--check takes a command that tests a program, which must follow --.")
    if rerun and not command:
        raise InputError("--rerun runs a program again. Give one after --, or remove --rerun.")
    if not target:
        raise InputError("Give the program after --, as in onnxprof tune -- python app.py.")
    used = [Path(target.program.folder, KEPT_FOLDER)] if isinstance(target, RunRecording) else []
    name = script_name(command) if command else "program"
    with run.saving(recording, f"tune-{name}", used) as context:
        results = [run.folder.path] if run.folder else []
        runner, first = Runner(command, check or "", context, results), None
        if isinstance(target, RunRecording):
            _copy_program(recording, target)
        elif isinstance(target, Block):
            keep_record(run, recording, context, target.folder, "", target.ending)
        elif not (first := _first_run(run, recording, runner, context)):
            return recording
        limits = check or "", request.max_error, request.max_drop
        validation = ProgramValidation(*limits, replayed_only=RECORDED_EARLIER)
        recording = ProgramTuneRecording(**structs.asdict(recording), validation=validation)
        run.recording, models, validator = recording, _models(recording, request, context), None
        runner.left_alone = {source.sha256 for source in recording.sources if source.sha256}
        try:
            chosen = choose(models)
            if first and chosen and (rerun or check or _user_allows_reruns(run, first)):
                validator = _start_reruns(run, recording, runner, first, models)
            elif first:
                validation.replayed_only, validation.needs_rerun = NO_RERUN, True
            if validator:
                _search_and_validate(run, recording, chosen, validator)
            else:
                search_models(chosen, _deadline(run, settings))
                for model in chosen if check else ():
                    model.keep_exact_only(UNCHECKED, Outcome.NOT_PROVEN)
        finally:
            with interrupts_deferred():
                _note_runs(run, recording, runner)
                swaps = validator.accepted if validator else None
                save_winners(run, recording, models, context.scratch, swaps)
    return recording


def resume_program(
    run: Run,
    folder: Path,
    saved: RunRecording,
    settings: Settings,
    asked: Mapping[str, Any],
    take: int | None,
) -> RunRecording:
    """Resume a program's saved searches on its recorded calls. The program itself is not run."""
    if not isinstance(saved, ProgramTuneRecording) or not saved.searches:
        raise InputError(f"{folder} has no search to resume. Run onnxprof tune {folder}.")
    before = with_secrets(saved.settings, settings)
    before = structs.replace(before, budget=settings.budget or before.budget)
    plain = structs.replace(Settings(budget=settings.budget), metric=before.metric)
    same_options = settings in (Settings(budget=settings.budget), plain, before)
    narrowed = any(value is not None for name, value in asked.items() if name != "goal")
    if narrowed or not same_options:
        raise InputError(
            f"{folder} was started with other options. Give --resume with nothing but --budget "
            "and --take, or start a new run."
        )
    check_same_processor(folder, saved)
    check_unchanged(saved.searches[0].request)
    searches = {search.sources[0].name: search for search in saved.searches}
    winners_before = {name: search.result.winner for name, search in searches.items()}
    reopen(saved.searches, take)
    limits = saved.validation.check, saved.validation.max_error, saved.validation.max_drop
    validation = ProgramValidation(*limits, "--resume does not run the program")
    # The saved result stays as it is until there is a whole new one.
    recording = ProgramTuneRecording(settings=before, validation=validation)
    draft = RunRecording(settings=before)
    with run.saving(recording, "tune-program", [], folder) as context:
        _copy_program(draft, saved)
        request = saved.searches[0].request
        request = structs.replace(request, taken=None, ignores_padding=cuts_padding(request.fixes))
        request = structs.replace(request, max_error=validation.max_error)
        models = _models(draft, request, context)
        # A model for which there was no time gets its first search now.
        chosen = [model for model in choose(models) if model.name in searches or take is None]
        if lost := [model for model in models if model.name in searches and model not in chosen]:
            raise InputError(f"{lost[0].name} cannot be resumed: {lost[0].left_alone}.")
        for model in (model for model in chosen if model.name in searches):
            model.resume(searches[model.name])
        search_models(chosen, _deadline(run, before))
        for model in chosen if saved.validation.check else ():
            is_new = model.changes != winners_before.get(model.name)
            if is_new and not model.recording.request.taken:
                model.keep_exact_only(UNCHECKED, Outcome.NOT_PROVEN)
        with interrupts_deferred():
            _copy_program(recording, saved)
            save_winners(run, recording, models, context.scratch)
    return recording


def _deadline(run: Run, settings: Settings) -> Deadline:
    if settings.runs and not settings.budget:
        return Deadline()
    return Deadline(run.started_s + (settings.budget or DEFAULT_BUDGET_S)).less(CLOSING_S)


def _models(recording: RunRecording, request: TuneRequest, context: Context) -> list[ProgramModel]:
    indices = range(len(recording.program.sessions))
    return [ProgramModel(recording, index, request, context) for index in indices]


def _note_runs(run: Run, recording: ProgramTuneRecording, runner: Runner) -> None:
    """Store the program's run count in `recording`, with notes on truncated output and overtime."""
    settings, validation = recording.settings, recording.validation
    overrun = -_deadline(run, settings).left_s / (settings.budget or DEFAULT_BUDGET_S)
    validation.runs, validation.ended_early = runner.runs, not runner.ended_unchanged
    if runner.printed_more and runner.runs > 1:
        megabytes = MAX_PRINTED_BYTES / 1e6
        recording.note(f"Only the first {megabytes:g} MB of its output were compared.")
    if overrun > OVERRUN:
        recording.note(f"This took {overrun:.0%} longer than --budget.")


def _copy_program(recording: RunRecording, earlier: RunRecording) -> None:
    """Copy the program and the models of an earlier recording, without its measurements."""
    if not Path(earlier.program.folder, KEPT_FOLDER).is_dir():
        raise InputError(
            f"That result has no {KEPT_FOLDER} folder, which tuning needs. Record it again."
        )
    program = earlier.program
    sessions = [structs.replace(stats, replay=None, batched=None) for stats in program.sessions]
    recording.program = structs.replace(program, sessions=sessions)
    recording.sources = list(map(structs.replace, earlier.sources))
    recording.measurements = [Measurement(Case(stats.model)) for stats in sessions]


def _first_run(
    run: Run, recording: RunRecording, runner: Runner, context: Context
) -> ProgramRun | None:
    """Run the user's program with its original models, record it, then run the --check command.

    Return None if the program failed or was stopped. A failed check raises `InputError`.
    """
    if not shutil.which(runner.command[0]):
        raise InputError(
            f"Cannot start {oslex.quote(runner.command[0])}: it is not a program. Give the whole "
            "command after --, as in -- python app.py."
        )
    folder = Path(tempfile.mkdtemp(dir=context.scratch))
    ending, first = runner.record(folder)
    keep_record(run, recording, context, folder, oslex.join(runner.command), ending)
    if ending.status or ending.stopped:
        reason = f"the program {'was stopped' if ending.stopped else 'failed'}"
        recording.measurements = [pending.skipped(reason) for pending in recording.measurements]
        return None
    if (first := runner.checked(first)).check_failure:
        said = f" ({first.last_error})" if first.last_error else ""
        raise InputError(
            f"On the unchanged program, --check {first.check_failure}{said}. Make it pass first."
        )
    return first


def _user_allows_reruns(run: Run, first: ProgramRun) -> bool:
    """Ask the user whether the program may be run again. The wait does not use up the budget."""
    effects = [f"  - {line}" for line in first.effects.lines()]
    lines = [
        *(["That run of the program:", *effects] if effects else []),
        f"{'This list may be incomplete' if effects else 'That run was not seen to touch anything'}"
        ", since what native code such as a database driver does cannot be seen.",
        "Further runs would time it with the faster models, and compare its output. That takes "
        f"up to {POLICY.most_runs} runs. Each repeats what the program does, and with the faster "
        "models its answers can differ.",
        "Is it safe to run again (--rerun)?",
    ]
    asked_s = time.perf_counter()
    allowed = run.ask("\n".join(lines))
    run.started_s += time.perf_counter() - asked_s
    return allowed


def _start_reruns(
    run: Run,
    recording: ProgramTuneRecording,
    runner: Runner,
    first: ProgramRun,
    models: list[ProgramModel],
) -> ProgramValidator | None:
    """Run the unchanged program a second time, and return a `ProgramValidator` for later runs.

    Return None if the second run behaved differently from the first.
    """
    program, validation, settings = recording.program, recording.validation, recording.settings
    forced = bool(models[0].recording.request.fixes)
    pinned = settings.threads or settings.session_option or forced
    options = [] if pinned else list(whole_program_options(program, describe_machine().cores))
    first, deadline = replace(first, files=read_files(first.effects)), _deadline(run, settings)
    validator = ProgramValidator(
        runner, models, validation, deadline, first, options, settings.runs, forced
    )
    validation.replayed_only = ""
    try:
        validator.repeat()
    except Unrepeatable as error:
        validation.replayed_only = str(error)
        recording.note(text := f"The runs were stopped after the second: {error}.")
        run.notice(text)
        return None
    return validator


def _search_and_validate(
    run: Run, recording: RunRecording, chosen: list[ProgramModel], validator: ProgramValidator
) -> None:
    """Tune each model, reserving enough time to then rerun the program with the tuned models."""
    deadline, needed_s = validator.deadline, validator.needed_s()
    until, sees_all_answers = deadline.less(needed_s), validator.sees_all_answers()
    if until.left_s < POLICY.least_search_s / 2:
        # Without a search, the runs that have been made would be for nothing.
        until = Deadline(deadline.clock() + POLICY.least_search_s)
        over_s = POLICY.least_search_s + needed_s - deadline.left_s
        validator.deadline = deadline.less(-over_s)
        text = (
            f"--budget is about {over_s:.0f} s too short for a search and the program's runs, so "
            "this takes longer."
        )
        run.notice(text)
        recording.note(text)
    elif chosen[0].recording.request.allows_loss and sees_all_answers and until.left_s < math.inf:
        until = until.less(POLICY.second_try_share * until.left_s)
    search_models(chosen, until, ignores_padding=sees_all_answers)
    try:
        validator.validate()
        if validator.may_try_again:
            # The time that was held back for runs goes to the changes that are still untried.
            until = validator.deadline.less(validator.needed_s())
            for model in sorted(chosen, key=lambda model: -model.calls_ms):
                model.search_further(until)
            if any(model.changes for model in chosen):
                validator.validate()
    except Unrepeatable as error:
        recording.note(f"The runs were stopped: {error}.")
