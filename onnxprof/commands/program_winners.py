"""Hands over the winners of a program's models."""

import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import oslex
from msgspec import structs

from onnxprof.report.command_run import Run
from onnxprof.results.program import Program
from onnxprof.results.program_validation import MODELS_FOLDER, Edit
from onnxprof.results.recording import ProgramTuneRecording
from onnxprof.results.tune import Outcome
from onnxprof.tuner.program.export import HEADING, Swap, best_module, launch_line
from onnxprof.tuner.program.models import ProgramModel

_APPLY = "import best\nbest.apply()  # Before the program opens its models."


def winners(models: Sequence[ProgramModel]) -> list[Swap]:
    return [swap for each in models if each.changes and (swap := each.swap()).changes]


def hand_over(
    run: Run,
    recording: ProgramTuneRecording,
    models: Sequence[ProgramModel],
    swaps: list[Swap],
    scratch: Path,
) -> None:
    """Move the winners' files to their lasting places, and write best.py for them."""
    program, proof = recording.program, recording.validation
    by_name = {model.name: model for model in models}
    if reason := next(filter(None, (swap.original.why_outdated() for swap in swaps)), ""):
        # The winners were timed together, so none of them stands without the others.
        swaps, proof.before_s, proof.after_s = [], [], []
        for model in (model for model in models if model.changes):
            model.drop(reason, Outcome.FAILED)
    lasting = []
    for swap in swaps:
        model = by_name[swap.original.name]
        folder = Path(MODELS_FOLDER, model.stats.kept)
        for file in model.files if swap.file else ():
            (scratch / folder).mkdir(parents=True, exist_ok=True)
            shutil.move(file, scratch / folder)
        file_name = swap.file and (folder / Path(swap.file).name).as_posix()
        lasting.append(replace(swap, file=file_name))
        proof.edits.append(
            Edit(model.name, swap.original.path, model.stats.opened_at, file_name, swap.edits())
        )
    run.files += [scratch / MODELS_FOLDER] if (scratch / MODELS_FOLDER).exists() else []
    hashes = (source.sha256 for source in recording.sources if source.sha256)
    proof.module = best_module(HEADING, lasting, hashes, scratch)
    _list_cases(recording, program, models, {each.model for each in proof.edits})
    run.save(now=True)
    best = (run.folder.path if run.folder else Path()) / "best.py"
    proof.launch = launch_line(oslex.split(program.command), best) if program.command else _APPLY


def _list_cases(
    recording: ProgramTuneRecording,
    program: Program,
    models: Sequence[ProgramModel],
    changed: set[str],
) -> None:
    """Each model's case as the program had it, and after all of those the winners."""
    for index, model in enumerate(models):
        own = model.recording
        if model.changes and model.name not in changed:
            model.drop("it was not proved on the program", Outcome.INCONCLUSIVE)
        recording.searches += [own] if own.measurements else []
        recording.machines |= own.machines
        if own.result.default is None:
            reason = model.left_alone or "its search did not end"
            recording.measurements[index] = recording.measurements[index].skipped(reason)
            continue
        recording.measurements[index] = own.measurements[own.result.default]
        program.sessions[index] = structs.replace(model.stats, replay=index)
        if own.result.best is not None and model.changes:
            recording.measurements.append(own.measurements[own.result.best])
        elif model.left_alone:
            recording.note(f"{model.name} is left as it is: {model.left_alone}.")
