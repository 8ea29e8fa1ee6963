"""Opens a saved search so that it can go on."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from onnxprof.errors import InputError, choices
from onnxprof.inputs.sources.hashes import check_still_here
from onnxprof.passes.registry import RULES
from onnxprof.results.recording import Recording
from onnxprof.results.settings import Settings
from onnxprof.results.shareable import with_secrets
from onnxprof.results.storage import read_recording
from onnxprof.results.tune import Outcome, Search, Trial
from onnxprof.runtime.devices.machine import describe_machine
from onnxprof.tune.pareto_front import points
from onnxprof.tune.request import search_for

_LIMITS = ("max_p95_ms", "max_error", "max_drop", "max_p99_ms", "max_memory_mb")
_ASKED = ("goal", *_LIMITS, "fixes", "only_layers", "skip_layers", "ignores_padding")


def resumed(
    folder: Path, model: Any, settings: Settings, asked: Mapping[str, Any], take: int | None
) -> Recording:
    """With its trials, but without its conclusion. Only the budget may be another."""
    recording = read_recording(folder)
    recording.settings = with_secrets(recording.settings, settings)
    saved = recording.search
    if not saved or not recording.sources[0].given:
        raise InputError(f"{folder} cannot be resumed: only a search over a name or a file can.")
    if not all(trial.change for trial in saved.trials) or not (
        saved.trials or recording.interrupted
    ):
        raise InputError(
            f"{folder} is from a release that did not save its trials. Start a new run."
        )
    search = as_asked(saved)
    before = replace(recording.settings, budget=settings.budget)
    same_model = model is None or Path(str(model)) == Path(recording.sources[0].given)
    plain = Settings(budget=settings.budget)
    # A function from Python is not saved, so it is passed again.
    same_options = settings in (plain, replace(plain, metric=before.metric), before)
    if not (
        same_model
        and same_options
        and search_for(settings, **asked) in (Search("throughput"), search)
    ):
        raise InputError(
            f"{folder} was started with another model or other options. Give --resume with "
            "nothing but --budget, or start a new run."
        )
    check_still_here(recording)
    check_same_processor(folder, recording)
    (search,) = reopened([saved], take)
    settings = replace(before, budget=settings.budget or recording.settings.budget)
    return replace(recording, search=search, settings=settings, notes=[])


def as_asked(saved: Search) -> Search:
    """The goal and the limits of a search, without what it found."""
    return Search(**{name: getattr(saved, name) for name in _ASKED})


def check_same_processor(folder: Path, recording: Recording) -> None:
    here = describe_machine()
    if any((x.cpu, x.cores) != (here.cpu, here.cores) for x in recording.machines.values()):
        raise InputError(f"{folder} was measured on another processor. Start a new run.")


def reopened(searches: Sequence[Search], take: int | None) -> list[Search]:
    """The searches without their conclusions. `take` counts through the trials of them all."""
    result, numbers, earlier = [], list[int](), 0
    for saved in searches:
        search = as_asked(saved)
        search.trials = [trial for trial in saved.trials if trial.status is not Outcome.NOT_TRIED]
        # What a program's runs showed of padded outputs holds only for the winner that they ran.
        search.ignores_padding = any(
            RULES[key].cuts_padding
            for key in (*saved.fixes, *(x.rule for x in saved.winner if x.rule))
        )
        own = [earlier + point.number for point in points(search)]
        if take is None:
            # A larger budget may have time to validate these on more samples.
            search.trials = [trial for trial in search.trials if not _lacked_samples(trial)]
        else:
            search.taken = take - earlier if take in own else saved.taken
        result.append(search)
        numbers, earlier = numbers + own, earlier + len(saved.trials)
    if take is not None and take not in numbers:
        raise InputError(
            f"--take {take} is no trial that can be taken. {choices('', map(str, numbers))}"
        )
    return result


def _lacked_samples(trial: Trial) -> bool:
    return trial.status is Outcome.NOT_PROVEN and not (trial.refuted or trial.taken_out)
