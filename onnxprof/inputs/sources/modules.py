"""The PyTorch module that a model was exported from, as a file that a worker can load."""

from pathlib import Path

from onnxprof.errors import InputError
from onnxprof.inputs.sources import zoo
from onnxprof.results.recording import Source
from onnxprof.runtime.context import Context
from onnxprof.runtime.workers.children import call_in_child
from onnxprof.runtime.workers.process import WorkerError


def module_file(source: Source, weights: str | None, context: Context) -> Path:
    """It is a pickle, and loading one runs code, so it is never kept in the cache of exports."""
    if not source.given:
        return Path(source.file).with_name(zoo.MODULE_FILE)
    if not (path := context.scratch / f"{source.sha256}.pt").exists():
        context.progress(f"Building {source.name} in PyTorch", None)
        name = zoo.spelt(source.given)
        arguments = {"name": name, "weights": weights, "export": source.file, "path": str(path)}
        try:
            call_in_child("onnxprof.inputs.sources.torchvision_model:save_torchvision", arguments)
        except WorkerError as error:
            raise InputError(f"{source.name} could not be built in PyTorch: {error}.") from error
    return path
