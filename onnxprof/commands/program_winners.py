"""Saves the result of tuning a program: each model's best version, best.py and the timings."""

import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import oslex
from msgspec import structs

from onnxprof.report.command_run import Run
from onnxprof.results.program_validation import MODELS_FOLDER, Edit
from onnxprof.results.recording import ProgramTuneRecording
from onnxprof.results.tune import Outcome
from onnxprof.tuner.program.export import HEADING, Swap, best_module, launch_line
from onnxprof.tuner.program.models import ProgramModel

_APPLY = "import best\nbest.apply()  # Before the program opens its models."


def save_winners(
    run: Run,
    recording: ProgramTuneRecording,
    models: Sequence[ProgramModel],
    scratch: Path,
    swaps: list[Swap] | None = None,
) -> None:
    """Move the files of a program's tuned models into the result, and write best.py to use them.

    `swaps` lists the model replacements that passed validation. If None, all are saved.
    """
    command, validation = recording.program.command, recording.validation
    if swaps is None:
        swaps = [swap for model in models if model.changes and (swap := model.swap()).changes]
    if reason := next(filter(None, (swap.original.why_outdated() for swap in swaps)), ""):
        # The winners were timed together, so none of them stands without the others.
        swaps, validation.before_s, validation.after_s = [], [], []
        for model in (model for model in models if model.changes):
            model.drop(reason, Outcome.FAILED)
    by_name, lasting = {model.name: model for model in models}, []
    for swap in swaps:
        model = by_name[swap.original.name]
        folder = Path(MODELS_FOLDER, model.stats.kept)
        for file in model.files if swap.file else ():
            (scratch / folder).mkdir(parents=True, exist_ok=True)
            shutil.move(file, scratch / folder)
        file_name = swap.file and (folder / Path(swap.file).name).as_posix()
        lasting.append(replace(swap, file=file_name))
        edit = Edit(model.name, swap.original.path, model.stats.opened_at, file_name, swap.edits())
        validation.edits.append(edit)
    run.files += [scratch / MODELS_FOLDER] if (scratch / MODELS_FOLDER).exists() else []
    hashes = (source.sha256 for source in recording.sources if source.sha256)
    validation.module = best_module(HEADING, lasting, hashes, scratch)
    _add_searches(recording, models)
    run.save(now=True)
    best = (run.folder.path if run.folder else Path()) / "best.py"
    validation.launch = launch_line(oslex.split(command), best) if command else _APPLY


def _add_searches(recording: ProgramTuneRecording, models: Sequence[ProgramModel]) -> None:
    """Add each model's tuning trials, and its timings before and after tuning, to the recording."""
    edited = {edit.model for edit in recording.validation.edits}
    for index, model in enumerate(models):
        search = model.recording
        if model.changes and model.name not in edited:
            model.drop("it was not validated on the program", Outcome.INCONCLUSIVE)
        recording.searches += [search] if search.measurements else []
        recording.machines |= search.machines
        if search.result.default is None:
            reason = model.left_alone or "its search did not end"
            recording.measurements[index] = recording.measurements[index].skipped(reason)
            continue
        recording.measurements[index] = search.measurements[search.result.default]
        recording.program.sessions[index] = structs.replace(model.stats, replay=index)
        if search.result.best is not None and model.changes:
            recording.measurements.append(search.measurements[search.result.best])
        elif model.left_alone:
            # A setting that won on the whole program still applies to it.
            how = (
                "gets only the settings that all models get"
                if model.name in edited
                else "is left as it is"
            )
            recording.note(f"{model.name} {how}: {model.left_alone}.")
