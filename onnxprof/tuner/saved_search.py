"""Loads a saved tuning run for --resume."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from onnxprof.errors import InputError, choices
from onnxprof.inputs.sources.hashes import check_still_here
from onnxprof.results.recording import Recording, TuneRecording
from onnxprof.results.settings import Settings
from onnxprof.results.shareable import with_secrets
from onnxprof.results.storage import read_recording
from onnxprof.results.tune import Reopening, TuneRequest, TuneResult
from onnxprof.runtime.devices.machine import describe_machine
from onnxprof.text import some
from onnxprof.tuner.fixes import FIXES, cuts_padding
from onnxprof.tuner.pareto_front import points
from onnxprof.tuner.request import make_request
from onnxprof.tuner.user_fixes import check_unchanged


def resumed(
    folder: Path, model: Any, settings: Settings, asked: Mapping[str, Any], take: int | None
) -> TuneRecording:
    """Load the search saved in `folder` to continue it. Refuse any new option but --budget."""
    recording = read_recording(folder)
    if not isinstance(recording, TuneRecording) or not recording.sources[0].given:
        raise InputError(f"{folder} cannot be resumed: only a search over a name or a file can.")
    recording.settings = with_secrets(recording.settings, settings)
    before = replace(recording.settings, budget=settings.budget)
    same_model = model is None or Path(str(model)) == Path(recording.sources[0].given)
    plain = Settings(budget=settings.budget)
    # A function from Python is not saved, so it is passed again.
    same_options = settings in (plain, replace(plain, metric=before.metric), before)
    check_unchanged(recording.request)
    requests = (TuneRequest("throughput"), replace(recording.request, taken=None))
    if not (same_model and same_options and make_request(settings, **asked) in requests):
        raise InputError(
            f"{folder} was started with another model or other options. Give --resume with "
            "nothing but --budget, or start a new run."
        )
    check_still_here(recording)
    check_same_processor(folder, recording)
    reopen([recording], take)
    settings = replace(before, budget=settings.budget or recording.settings.budget)
    return replace(recording, settings=settings, notes=[])


def check_same_processor(folder: Path, recording: Recording) -> None:
    here = describe_machine()
    if any((m.cpu, m.cores) != (here.cpu, here.cores) for m in recording.machines.values()):
        raise InputError(f"{folder} was measured on another processor. Start a new run.")


def reopen(searches: Sequence[TuneRecording], take: int | None) -> None:
    """Clear the searches' final results so that they can continue.

    `take` is the trial that --take chose, numbered consecutively across all the searches.
    """
    numbers, earlier = list[int](), 0
    for search in searches:
        tried = {change.fix for trial in search.trials for change in trial.candidate if change.fix}
        if unknown := sorted(key for key in tried if not FIXES.get(key)):
            raise InputError(f"This onnxprof has no fix {some(unknown)}. Start a new run.")
        own = [earlier + point.number for point in points(search)]
        taken = None if take is None else take - earlier if take in own else search.request.taken
        # What a program's runs showed of padded outputs holds only for the winner that they ran.
        keys = (*search.request.fixes, *(change.fix for change in search.result.winner))
        search.request = replace(search.request, taken=taken, ignores_padding=cuts_padding(keys))
        numbers, earlier = numbers + own, earlier + len(search.trials)
        # A larger budget may have time to validate unproven candidates on more samples.
        search.log.append(Reopening(retries_unproven=take is None))
        search.result = TuneResult()
    if take is not None and take not in numbers:
        raise InputError(
            f"--take {take} is not a trial that can be used. {choices('', map(str, numbers))}"
        )
