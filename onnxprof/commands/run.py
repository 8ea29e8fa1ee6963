"""Records a program's sessions, and then replays the inputs that it gave them."""

import re
import shlex
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from onnxprof.analysis.statistics import settled
from onnxprof.commands.steps.ceilings import measure_with_ceilings
from onnxprof.commands.steps.run import Run
from onnxprof.errors import InputError, NoSessionError
from onnxprof.measure.context import Context
from onnxprof.measure.host import Host, working_host
from onnxprof.measure.machine import describe_machine, host_name
from onnxprof.measure.plan import Plan
from onnxprof.measure.turns import schedule_for
from onnxprof.model.names import Namer
from onnxprof.prepare.planning import CallPlanner
from onnxprof.program.kept import save_kept
from onnxprof.program.launching import Ending, run_program
from onnxprof.program.reading import Description, Setup, read_recorded, why_no_session
from onnxprof.program.settings import first_device, overridden, own_settings, tune_flags
from onnxprof.recorder.describing import MODELS
from onnxprof.results.case import SETTING_AXES, Case
from onnxprof.results.program import KEPT_FOLDER, KEPT_MODEL, Program, Use
from onnxprof.results.recording import Measurement, Recording, Source, new_recording
from onnxprof.results.settings import KEYED, Settings, flag_of, refuse_uses
from onnxprof.sources.naming import name_of
from onnxprof.sources.zoo import sha256

# For each model that is replayed.
DEFAULT_BUDGET_S = 15.0
MOST_REPLAYED = 8
# With this many calls at batch 1, the same samples are also tried in batches of BATCH.
MANY_CALLS, BATCH = 32, 8
# Longer calls than this keep the cores busy by themselves, and batches of them take too long.
BATCHED_CALL_MS = 100.0


def run(run: Run, command: Sequence[str], settings: Settings) -> Recording:
    if not command:
        raise InputError("Give the program after --, as in onnxprof run -- python app.py.")
    recording = new_recording("run", settings)
    script = next((word for word in command[1:] if not word.startswith("-")), command[0])
    with run.saving(recording, f"run-{Path(script).stem}", []) as context:
        _check_before_starting(settings, context)
        folder = Path(tempfile.mkdtemp(dir=context.scratch))
        ending = run_program(command, folder)
        _report(run, recording, context, folder, shlex.join(command), ending)
    return recording


def _check_before_starting(settings: Settings, context: Context) -> None:
    """Whether a provider works can only be told in the program's own environment."""
    if settings.provider or settings.python:
        runtime = Host(settings, context).runtime
        for name in settings.provider:
            runtime.known_name(name)


def replay(run: Run, folder: Path, ending: Ending, settings: Settings) -> Recording:
    """For a block of this process, which was recorded into the folder."""
    refuse_uses(settings, "A replay")
    for name in ("dim", "shape", "value", "inputs", "weights"):
        if getattr(settings, name):
            raise InputError(f"A replay runs the program's own inputs. Drop {flag_of(name)[2:]}.")
    recording = new_recording("run", settings)
    with run.saving(recording, "run", []) as context:
        _report(run, recording, context, folder, "", ending)
    return recording


def _report(
    run: Run, recording: Recording, context: Context, folder: Path, command: str, ending: Ending
) -> None:
    recorded = read_recorded(folder)
    if not recorded.setups:
        failed = bool(ending.status) and not ending.stopped
        how = f"failed with status {ending.status} and " * failed
        raise NoSessionError(
            f"The program {how}opened no session. {why_no_session(folder)}", failed
        )
    if recorded.fault:
        recording.note(f"The recorder met a fault, so counts may be too low: {recorded.fault}.")
    context.progress("Saving the kept inputs", None)
    kept, names, folders = context.scratch / KEPT_FOLDER, Namer(set(), "#"), Namer(set(), "-")
    uses, reasons = [], []
    for setup in recorded.setups:
        name = names.new(_name(setup.description, [each.description for each in recorded.setups]))
        own = kept / folders.new(re.sub(r"[^\w.-]+|^[.-]", "_", name.lower())[:60])
        file, reason = _model_file(setup.description, folder / MODELS, own)
        uses.append(_use(name, setup, own, file))
        reasons.append(reason if uses[-1].calls else "the program never called it")
        if setup.description.relative and file:
            recording.note(
                f"{name} was opened by a relative path before the recording began. It is taken to "
                f"be {file}, which is wrong if the working folder had changed."
            )
        given = setup.description.path or setup.description.temporary
        recording.sources.append(Source(name, given, str(file or "")))
    wall_ms, inside_ms = ending.seconds * 1e3, recorded.inside_s * 1e3
    program = Program(
        command, wall_ms, inside_ms, recorded.recorder_s * 1e3, recorded.side_by_side, uses
    )
    program.status, program.stopped = ending.status, ending.stopped
    recording.machines[host_name()] = describe_machine()
    recording.measurements = [Measurement(Case(use.model)) for use in uses]
    recording.program, program.folder = program, str(context.scratch)
    _save(run, recording, program, kept)
    for index, (setup, reason) in enumerate(zip(recorded.setups, reasons, strict=True)):
        if index >= MOST_REPLAYED:
            reason = reason or f"only the {MOST_REPLAYED} models that took longest are replayed"
        if reason:
            recording.measurements[index] = recording.measurements[index].skipped(reason)
            continue
        try:
            _replay(recording, program, index, setup, context)
        except InputError as error:
            recording.measurements[index] = recording.measurements[index].failed(str(error))


def _save(run: Run, recording: Recording, program: Program, kept: Path) -> None:
    """At once, so that nothing that was recorded is lost if the replay is cut short."""
    if run.folder and kept.exists():
        program.folder = str(run.folder.write(KEPT_FOLDER, kept).parent)
    elif kept.exists():
        run.files.append(kept)
    run.save(recording)


def _name(description: Description, everything: list[Description]) -> str:
    """Different files of one name are told apart by their folders."""
    if path := description.path or description.temporary:
        name, others = name_of(Path(path)), {each.path for each in everything} - {path, ""}
        clashes = any(name_of(Path(other)) == name for other in others)
        return f"{Path(path).parent.name}/{name}" if clashes else name
    return "from bytes" if description.copy else "further models"


def _model_file(description: Description, copies: Path, own: Path) -> tuple[Path | None, str]:
    """The file to replay, or else why there is none."""
    if description.copy and (copies / description.copy).exists():
        return Path(shutil.copytree(copies / description.copy, own), KEPT_MODEL), ""
    if not description.path:
        return None, "there was no room to keep a copy of it"
    path = Path(description.path)
    if not path.is_file() or [path.stat().st_size, path.stat().st_mtime_ns] != description.stamp:
        return None, f"{path} is not the file that the program loaded: it was removed or changed"
    return path, ""


def _use(name: str, setup: Setup, folder: Path, file: Path | None) -> Use:
    counts, own, kept = setup.counts, own_settings(setup), save_kept(setup.classes, folder)
    whole = ("loads", "first_calls", "new_shapes", "overlapped", "crowded", "bound")
    return Use(
        model=name,
        provider=own.provider[0],
        asked=first_device(setup.description.asked),
        threads=own.threads[0],
        spins=own.session_option.get("session.intra_op.allow_spinning") != "0",
        processes=setup.processes,
        calls=sum(each.count for each in setup.classes),
        total_ms=setup.total_s * 1e3,
        failed=sum(each.count for each in setup.classes if each.failed),
        failed_ms=sum(each.total_s for each in setup.classes if each.failed) * 1e3,
        load_ms=counts["load_s"] * 1e3,
        first_ms=counts["first_s"] * 1e3,
        between_ms=counts["between_s"] * 1e3,
        unreplayed=list(setup.description.unreplayed),
        kept=folder.name,
        kept_files=kept.files,
        kept_model=file == folder / KEPT_MODEL,
        covered=kept.covered,
        python="".join(own.python),
        tune_flags=tune_flags(own),
        **{key: int(counts[key]) for key in whole},  # type: ignore[arg-type]
    )


def _replay(
    recording: Recording, program: Program, index: int, setup: Setup, context: Context
) -> None:
    """The model's first case takes the place that was held for it, and any others come last."""
    use, source, own = program.uses[index], recording.sources[index], own_settings(setup)
    settings, notes = _with_inputs(overridden(own, recording.settings), use, setup, context)
    host = working_host(settings, context)
    host.describe_in(recording)
    source.sha256 = sha256(Path(source.file))
    with CallPlanner(source, host) as planner:
        plans = planner.plans()
        plans.sort(key=lambda plan: not _is_own(plan, own, planner))
        batched = _batched(planner, use, plans)
    found = [plan.knowing(plan.measurement.noting(*notes)) for plan in plans + batched]
    held = [plan.measurement for plan in found]
    recording.measurements[index] = held[0]
    recording.measurements += held[1:]
    program.uses[index] = replace(
        use,
        replay=index,
        batched=len(recording.measurements) - 1 if batched else None,
        has_state=planner.inputs.has_state,
        overridden=not _is_own(plans[0], own, planner),
    )
    group = recording.next_group()
    schedule = schedule_for(settings, DEFAULT_BUDGET_S, settled=settled, first_group=group)
    measure_with_ceilings(recording, found, schedule, context, recording.keeper(held))


def _with_inputs(
    settings: Settings, use: Use, setup: Setup, context: Context
) -> tuple[Settings, list[str]]:
    """Without kept values, the shapes that took the most time get generated ones."""
    if use.kept_files:
        return replace(settings, inputs=str(context.scratch / KEPT_FOLDER / use.kept)), []
    longest = max(setup.classes, key=lambda each: (each.shapes is not None, each.total_s))
    if longest.shapes is None:
        raise InputError("No call that the recorder could read was a success.")
    note = f"Its inputs' values could not be kept ({longest.unkept}), so the replay made some up."
    shapes = {name: tuple(shape) for name, shape in longest.shapes.items()}
    return replace(settings, shape=shapes), [note] if shapes else []


def _is_own(plan: Plan, own: Settings, planner: CallPlanner) -> bool:
    settings = planner.host.settings
    axes = [axis.name for axis in SETTING_AXES if getattr(own, axis.name)]
    return (
        all(getattr(plan.case, name) in getattr(own, name) for name in axes)
        and all(getattr(settings, name) == getattr(own, name) for name in (*KEYED, "python"))
        and plan.case.precision == planner.model.precision
        and not settings.batch
    )


def _batched(planner: CallPlanner, use: Use, plans: list[Plan]) -> list[Plan]:
    """Calls that feed each other cannot share a batch."""
    single = len(plans) == 1 and plans[0].case.batch == 1 and plans[0].measurement.may_run
    quick = use.calls >= MANY_CALLS and use.total_ms / use.calls <= BATCHED_CALL_MS
    if not (single and quick and use.kept_files) or planner.inputs.has_state:
        return []
    return [plan for plan in planner.plans([BATCH]) if plan.measurement.may_run]
