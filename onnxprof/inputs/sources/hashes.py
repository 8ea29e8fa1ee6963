"""Checks that a resumed run has the same models and data that it began with."""

from pathlib import Path

from onnxprof.errors import InputError
from onnxprof.graph.file import weight_files
from onnxprof.inputs.sample_files import input_files
from onnxprof.inputs.sources.export_job import module_in_file
from onnxprof.inputs.sources.hub import is_hub
from onnxprof.inputs.sources.zoo import is_model_name, sha256
from onnxprof.results.recording import Recording, Source
from onnxprof.results.settings import Settings


def check_still_here(recording: Recording) -> None:
    given = [source.given for source in recording.sources]
    for path in filter(None, [*given, recording.settings.inputs]):
        file = found[0] if (found := module_in_file(path)) else Path(path)
        if not is_model_name(path) and not is_hub(path) and not file.exists():
            raise InputError(f"{path} is not here. Resume from the folder where the run started.")


def same_sources(saved: list[Source], current: list[Source], settings: Settings) -> list[Source]:
    """Hash each current model's weights and inputs, and refuse any that changed since `saved`."""
    for source in current:
        files = list(weight_files(Path(source.file)).values())
        files += input_files(Path(settings.inputs)) if settings.inputs else []
        source.data_sha256 = [sha256(file) for file in files]
    for old, new in zip(saved, current, strict=False):
        if (old.sha256, old.data_sha256) != (new.sha256, new.data_sha256):
            raise InputError(
                f"{old.given}, its weights or its --inputs have changed since it was measured. "
                "Start a new run."
            )
        old.file, old.exports = new.file, new.exports
    return current
