"""Opens a model with every layer named, or as it is if the runtime cannot load that copy."""

import tempfile
from dataclasses import replace
from pathlib import Path

from onnxprof.errors import InputError
from onnxprof.graph.file import is_ort_format
from onnxprof.graph.model import Model, open_model
from onnxprof.results.case import Case
from onnxprof.runtime.devices.providers import CPU
from onnxprof.runtime.host import Host
from onnxprof.runtime.workers.process import WorkerError
from onnxprof.runtime.workers.untimed import UntimedWorker

ORIGINAL_RAN = (
    "The runtime refused the copy in which onnxprof names every layer, so your file ran as it is. "
    "Some kernels may not be matched to their layers."
)


def loadable_model(
    path: Path, name: str, host: Host, worker: UntimedWorker
) -> tuple[Model, list[str]]:
    """Open a model file, and return it with any notes for the user on how that was done."""
    if is_ort_format(path):
        return _from_ort_format(path, name, host, worker), []
    model = open_model(path, name, host.context.scratch)
    original = replace(model, path=path.absolute(), data_folder=None)

    def loads(candidate: Model) -> bool:
        try:
            worker.load(host.config(candidate, Case(name, CPU.name)))
        except WorkerError as error:
            # A crash or a hang says nothing about the copy, and is reported with the model's cases.
            return not error.recoverable
        return True

    if model.path != original.path and not loads(model) and loads(original):
        return original, [ORIGINAL_RAN]
    return model, []


def _from_ort_format(path: Path, name: str, host: Host, worker: UntimedWorker) -> Model:
    """Open an .ort file by way of its graph as ONNX. The file itself is what will run."""
    model = open_model(as_onnx(path, name, host, worker), name, host.context.scratch)
    return replace(model, source=path, path=path.absolute(), data_folder=None)


def as_onnx(path: Path, name: str, host: Host, worker: UntimedWorker) -> Path:
    """Have the runtime write an .ort file's graph as ONNX, and return that file."""
    saved = Path(tempfile.mkdtemp(dir=host.context.scratch)) / "model.onnx"
    try:
        worker.save_graph(host.config(path.absolute(), Case(name, opt="none")), saved)
    except WorkerError as error:
        raise InputError(
            f"The runtime cannot load {path}. Convert it again with onnxruntime "
            f"{host.runtime.version}, or give its .onnx file. It says: {error}"
        ) from error
    return saved
