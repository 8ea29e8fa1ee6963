"""Opens a saved search so that it can go on."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from onnxprof.analysis.front import points
from onnxprof.engine.resuming import check_still_here
from onnxprof.errors import InputError, choices
from onnxprof.measure.devices.machine import describe_machine
from onnxprof.results.recording import Recording
from onnxprof.results.search import Outcome, Search
from onnxprof.results.settings import Settings
from onnxprof.results.storage import read_recording
from onnxprof.search.asking import search_for

_LIMITS = ("max_p95_ms", "max_error", "max_drop", "max_p99_ms", "max_memory_mb")
_ASKED = ("goal", *_LIMITS, "fixes", "only_layers", "skip_layers", "ignores_padding")


def resumed(
    folder: Path, model: Any, settings: Settings, asked: Mapping[str, Any], take: int | None
) -> Recording:
    """With its trials, but without its conclusion. Only the budget may be another."""
    recording = read_recording(folder)
    saved = recording.search
    if not saved or not recording.sources[0].given:
        raise InputError(f"{folder} cannot be resumed: only a search over a name or a file can.")
    if not all(trial.change for trial in saved.trials) or not (
        saved.trials or recording.interrupted
    ):
        raise InputError(
            f"{folder} is from a release that did not save its trials. Start a new run."
        )
    search = Search(**{name: getattr(saved, name) for name in _ASKED})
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
    here = describe_machine()
    if any(
        (each.cpu, each.cores) != (here.cpu, here.cores) for each in recording.machines.values()
    ):
        raise InputError(f"{folder} was measured on another processor. Start a new run.")
    search.trials = [trial for trial in saved.trials if trial.status is not Outcome.NOT_TRIED]
    if take is not None and take not in (numbers := [point.number for point in points(search)]):
        raise InputError(
            f"--take {take} is no trial that can be taken. {choices('', map(str, numbers))}"
        )
    search.taken = take
    settings = replace(before, budget=settings.budget or recording.settings.budget)
    return replace(recording, search=search, settings=settings, notes=[])
