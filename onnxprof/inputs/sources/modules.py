"""Provides the PyTorch module that a model was exported from, as a file for a worker."""

from pathlib import Path

from onnxprof.inputs.sources import zoo
from onnxprof.results.recording import Source
from onnxprof.runtime.context import Context


def module_file(source: Source, weights: str | None, context: Context) -> Path:
    """Return the pickle of a source's module. It is never cached, since loading it runs code."""
    if not source.given:
        return Path(source.file).with_name(zoo.MODULE_FILE)
    if not (path := context.scratch / f"{source.sha256}.pt").exists():
        context.progress(f"Building {source.name} in PyTorch", None)
        failure = f"{source.name} could not be built in PyTorch"
        paths = {"export": source.file, "path": str(path)}
        zoo.call_torchvision("save_torchvision", source.given, weights, failure, **paths)
    return path
