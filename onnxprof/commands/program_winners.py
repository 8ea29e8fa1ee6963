"""Saves the result of tuning a program: each model's best version, best.py and the timings."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import oslex
from msgspec import structs

from onnxprof.report.command_run import Run
from onnxprof.results.program_validation import MODELS_FOLDER, Edit
from onnxprof.results.recording import ProgramTuneRecording
from onnxprof.results.tune import EXACT_FOLDER, Candidate, Outcome
from onnxprof.tuner import code_change_file
from onnxprof.tuner.program.export import HEADING, Swap, best_module, copy_files, launch_line
from onnxprof.tuner.program.models import ProgramModel

_APPLY = "import best\nbest.apply()  # Before the program opens its models."


def save_winners(
    run: Run,
    recording: ProgramTuneRecording,
    models: Sequence[ProgramModel],
    scratch: Path,
    swaps: list[Swap] | None = None,
) -> None:
    """Copy the files of a program's tuned models into the result, and write best.py to use them.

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
    by_name = {model.name: model for model in models}
    hashes = [source.sha256 for source in recording.sources if source.sha256]
    tuned = {by_name[swap.original.name]: swap for swap in swaps}
    if any(model.lossy_changes for model in tuned):
        run.files += _exact_folder(list(tuned), hashes, scratch / EXACT_FOLDER)
    lasting = [
        _copy_to_result(model, model.changes, swap, scratch) for model, swap in tuned.items()
    ]
    for model, swap in zip(tuned, lasting, strict=True):
        edit = Edit(model.name, swap.original.path, model.stats.opened_at, swap.file, swap.edits())
        validation.edits.append(edit)
    run.files += [scratch / MODELS_FOLDER] if (scratch / MODELS_FOLDER).exists() else []
    validation.module = best_module(HEADING, lasting, hashes, scratch)
    _add_searches(recording, models)
    winners = {model.name: model.winner for model in models if model.winner}
    run.files += code_change_file.for_program(winners, scratch)
    run.save(now=True)
    best = (run.folder.path if run.folder else Path()) / "best.py"
    validation.launch = launch_line(oslex.split(command), best) if command else _APPLY


def _copy_to_result(model: ProgramModel, candidate: Candidate, swap: Swap, root: Path) -> Swap:
    """Copy a candidate's files to their place under `root`, and return `swap` with that path."""
    if not swap.file:
        return swap
    folder = Path(MODELS_FOLDER, model.stats.kept)
    copy_files(model.files_of(candidate), root / folder)
    return replace(swap, file=(folder / Path(swap.file).name).as_posix())


def _exact_folder(models: Sequence[ProgramModel], hashes: list[str], folder: Path) -> list[Path]:
    """Write a best.py with only the changes that keep the outputs. Return [] if there are none."""
    exact = {model: model.exact_changes for model in models if model.exact_changes}
    if not exact:
        return []
    folder.mkdir()
    swaps = [_copy_to_result(model, x, model.swap(x), folder) for model, x in exact.items()]
    (folder / "best.py").write_text(best_module(HEADING, swaps, hashes, folder), encoding="utf-8")
    return [folder]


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
            how = "is left as it is"
            if model.name in edited:
                how = "gets only the settings that all models get"
            recording.note(f"{model.name} {how}: {model.left_alone}.")
