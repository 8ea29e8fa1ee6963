"""The `tune` command: picks what to tune, and for one model runs the search and writes best.py."""

import math
import os
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from msgspec import structs

from onnxprof.bench.metrics.playback import save_playback
from onnxprof.bench.planners import planner_for
from onnxprof.bench.planners.base import Planner
from onnxprof.commands.tune_program import Tunable, resume_program, saved_program, tune_program
from onnxprof.errors import InputError
from onnxprof.graph.file import is_ort_format
from onnxprof.inputs.decoder_io import generation_for
from onnxprof.inputs.sources.hashes import same_sources
from onnxprof.inputs.sources.model_files import keep_module, resolve_each
from onnxprof.passes.jobs import convert
from onnxprof.passes.quantization.overflow import needs_wide_sums
from onnxprof.redaction import is_secret
from onnxprof.report.command_run import Run, stem
from onnxprof.results.case import Case
from onnxprof.results.recording import Recording, Source, TuneRecording
from onnxprof.results.settings import Settings
from onnxprof.results.tune import EXACT_FOLDER
from onnxprof.runtime.context import Context
from onnxprof.runtime.deadline import Deadline
from onnxprof.runtime.devices.providers import CPU, TORCH, is_pytorch, short_name
from onnxprof.runtime.host import working_host
from onnxprof.runtime.literals import BESIDE
from onnxprof.runtime.plan import Plan
from onnxprof.runtime.session_config import config_for, fixes_threads
from onnxprof.tuner import code_change_file, pytorch
from onnxprof.tuner.model import Winner, tune_model
from onnxprof.tuner.policy import POLICY
from onnxprof.tuner.program import export
from onnxprof.tuner.program.swap_checks import content_hash, usable_cores
from onnxprof.tuner.request import check_one_workload, make_request
from onnxprof.tuner.saved_search import resumed
from onnxprof.tuner.scope import check_patterns
from onnxprof.tuner.trial_log import TrialLog

# A language model takes longer to convert, to check and to call.
DEFAULT_BUDGET_S, GENERATING_BUDGET_S = 120.0, 420.0
# The share of the budget after which a slow start is announced.
START_SHARE = 0.33
SLOW_START = "The model is slow to start, so timing the original alone may overrun --budget."
# Unless it is asked for, PyTorch is only timed if the time left is this many times what it needs.
PYTORCH_ROOM = 2.5


def tune_any(
    run: Run,
    model: Any,
    program: Tunable | None,
    settings: Settings,
    asked: Mapping[str, Any],
    check: str | None,
    rerun: bool,
    resume: Path | None,
    take: int | None,
    examples: Any = None,
) -> Recording:
    """Tune a model or a program, or resume a saved search, depending on the arguments.

    `model` may also be the result folder of `onnxprof run`, in which case its program is tuned.
    """
    if isinstance(model, str | os.PathLike) and model and not resume:
        program = saved_program(Path(model))
    if program is not None or check is not None or rerun:
        if resume or take is not None:
            raise InputError(
                "--resume and --take work on a saved search, and run no program. Give them with "
                "nothing but its folder, as in onnxprof tune --resume FOLDER --take 3."
            )
        return tune_program(run, program or (), settings, asked, check, rerun)
    if resume and (saved := saved_program(resume, resuming=True)):
        return resume_program(run, resume, saved, settings, asked, take)
    return tune(run, model, settings, asked, examples, resume, take)


def tune(
    run: Run,
    model: Any,
    settings: Settings,
    asked: Mapping[str, Any],
    examples: Any = None,
    resume: Path | None = None,
    take: int | None = None,
) -> TuneRecording:
    """Tune one model, and add the tuned model and best.py to the result folder.

    `asked` holds the tuning options, such as the goal, as keyword arguments for `make_request`.
    """
    if take is not None and not resume:
        raise InputError("--take needs the search that made that trial. Give --resume FOLDER.")
    if resume:
        recording = resumed(resume, model, settings, asked, take)
        model, settings = recording.sources[0].given, recording.settings
    elif model is None:
        raise InputError(
            "Name a model: a torchvision name such as resnet18, or an .onnx file. Or give a "
            "program after --."
        )
    else:
        recording = TuneRecording(settings=settings, request=make_request(settings, **asked))
    budget_s = settings.budget or (GENERATING_BUDGET_S if settings.generate else DEFAULT_BUDGET_S)
    # With a number of calls and no budget, everything is tried however long that takes.
    is_unlimited = settings.runs and not settings.budget
    deadline = Deadline(math.inf if is_unlimited else run.started_s + budget_s)
    log = TrialLog(recording.log, lambda: run.save(now=True))
    with run.saving(recording, f"tune-{stem(model)}", [model], resume) as plain:
        context = _with_best_in_progress(plain, log, deadline, budget_s)
        with _warn_if_start_is_slow(
            recording, context, deadline.less((1 - START_SHARE) * budget_s)
        ):
            # Callers are only added at the end, to the setting that has won.
            others = tuple(name for name in settings.provider if not is_pytorch(name))
            host = working_host(structs.replace(settings, workers=(), provider=others), context)
            sources = resolve_each([model], settings, context, examples)
            if is_ort_format(Path(sources[0].file)):
                raise InputError(
                    f"{model} is in .ort format. Tune the .onnx file it was made from."
                )
            recording.sources = same_sources(recording.sources, sources, settings)
            host.describe_in(recording)
            survey_s = POLICY.survey_share * budget_s
            with planner_for(sources[0], host, convert, survey_s=survey_s) as planner:
                originals = _originals(planner, sources[0])
                check_one_workload(planner)
                check_patterns(planner.model.graph, recording.request)
                torch_providers = _pytorch_providers(recording, model, examples, deadline)
                searching = deadline.less(min(pytorch.seconds_for(torch_providers), budget_s / 2))
                winner = tune_model(recording, planner, log, searching, budget_s)
        if winner:
            _export_winner(run, recording, winner, originals, fixes_threads(settings))
            if playback := save_playback(winner.scored, winner.plan.source, context.scratch):
                run.files += playback.files
                recording.note(playback.sentence)
            if torch_providers:
                pytorch.time_against_pytorch(recording, winner.plan, torch_providers, deadline)
    return recording


def _pytorch_providers(
    recording: TuneRecording, model: Any, examples: Any, deadline: Deadline
) -> list[str]:
    """Return the PyTorch providers to time the model against.

    These are the ones in --provider. By default it is `torch`, if the model came from PyTorch and
    the time budget allows.
    """
    settings, source = recording.settings, recording.sources[0]
    if asked := [short_name(name) for name in settings.provider if is_pytorch(name)]:
        return asked
    is_module = not source.given and examples is not None
    if not source.exports or settings.python:
        return []
    if deadline.left_s < PYTORCH_ROOM * pytorch.SECONDS:
        recording.note("To time it against PyTorch too, raise --budget or add --provider torch.")
        return []
    try:
        if is_module:
            keep_module(model, examples, Path(source.file))
    except InputError as error:
        recording.note(str(error))
        return []
    return [TORCH.name]


def _with_best_in_progress(
    context: Context, log: TrialLog, deadline: Deadline, budget_s: float
) -> Context:
    """Return a context whose progress messages also name the best candidate so far."""

    def progress(text: str, _: float | None) -> None:
        if best := " + ".join(change.name for change in log.best):
            text = f"{text}. Best so far: {log.speed_up:.2f}× with {best}"
        context.progress(text, min(max(1 - deadline.left_s / budget_s, 0), 1))

    return replace(context, progress=progress)


@contextmanager
def _warn_if_start_is_slow(
    recording: TuneRecording, context: Context, due: Deadline
) -> Iterator[None]:
    """While the block runs, warn the user if the untuned model is still not timed at `due`."""
    known = recording.next_group()

    def warn() -> None:
        if recording.next_group() == known and not recording.notes:
            context.notice(SLOW_START)

    timer = threading.Timer(min(max(due.left_s, 0), threading.TIMEOUT_MAX), warn)
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


def _originals(planner: Planner, source: Source) -> dict[str, export.Original]:
    """Return each untuned model's path and hashes, keyed by the best.py function that opens it."""
    models = {"session": planner.model}
    if planner.host.settings.generate:
        models |= generation_for(planner.model, planner.host.context.scratch).companions
    known, is_given, originals = {Path(source.file): source.sha256}, bool(source.given), {}
    for function, model in models.items():
        digest = known.get(model.source) or content_hash(model.source)
        originals[function] = export.original_of(model.name, model.source, is_given, digest)
    return originals


def _export_winner(
    run: Run,
    recording: TuneRecording,
    winner: Winner,
    originals: Mapping[str, export.Original],
    fixed_threads: bool,
) -> None:
    """Add the tuned model to the result, and a best.py that opens it with the tuned settings."""
    for original in originals.values():
        if reason := original.why_outdated():
            raise InputError(f"{reason}, so the result is invalid. Run onnxprof tune again.")
    run.files += winner.files
    if exact := recording.result.exact:
        plan, folder = winner.subject.plan(exact), winner.subject.context.scratch / EXACT_FOLDER
        files = winner.subject.validator.files(plan)
        module = _opening_code(plan, files, originals, fixed_threads)["module"]
        export.copy_files(files, folder)
        (folder / "best.py").write_text(module, encoding="utf-8")
        run.files.append(folder)
    cpus = 0 if fixed_threads else usable_cores(logical=True)
    run.files += code_change_file.for_model(winner, originals["session"].file, cpus)
    code = _opening_code(winner.plan, winner.files, originals, fixed_threads)
    recording.conclude(changed_model=bool(winner.files), **code)


def _opening_code(
    plan: Plan, files: list[Path], originals: Mapping[str, export.Original], fixed_threads: bool
) -> dict[str, Any]:
    """Return the `code`, `module` and `settings` of a `TuneResult`, for a model in these files."""
    original = originals["session"]
    file, folder = ("best.onnx", files[-1].parent) if files else ("", Path())
    model = Path(f"{BESIDE}{file}") if file else original.file
    config = replace(plan.config, model=model, data_folder=None)
    cores, cpus = (0, 0) if fixed_threads else (usable_cores(), usable_cores(logical=True))
    code = config.code(cpus)

    hashes = {function: opened.hashes for function, opened in originals.items()}
    hashes["session"] = export.file_hashes(file, folder) if file else original.hashes
    digests = (digest for files in hashes.values() for digest in files.values())
    heading = export.with_keyed_cache(config, digests).module(cores)
    if workers := plan.case.workers:
        line = f"WORKERS = {workers}  # Call the one session from this many threads."
        code, heading = f"{code}\n{line}", f"{heading}\n\n{line}\n"
    wide_sums = needs_wide_sums(plan)
    secrets = [name for name, text in config.env.items() if is_secret(name, text)]
    checks = {
        function: {"hashes": files, "needs_wide_sums": wide_sums, "secret_variables": secrets}
        for function, files in hashes.items()
    }
    # A program is taken to open the model with the runtime's defaults.
    threads = None if fixed_threads else plan.host.machine.cores
    plain = config_for(Case("", CPU.name, threads=threads, opt="all"), model, Settings(), ())
    swap = export.Swap(original, plain, config, file, wide_sums, fixed_threads=fixed_threads)
    module = export.best_module(heading, [swap] if swap.changes else [], (), folder, checks)
    return {"code": code, "module": module, "settings": config.as_data(cpus)}
