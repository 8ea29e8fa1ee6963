"""Turns whatever the user gave as a model into an ONNX file."""

import os
import shutil
import sys
import tempfile
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from filelock import FileLock
from msgspec.structs import replace

from onnxprof.errors import InputError
from onnxprof.extras import require_extra
from onnxprof.graph.file import external_files, read_model
from onnxprof.graph.model import save_whole
from onnxprof.inputs.sources import zoo
from onnxprof.inputs.sources.file_names import decoders_among, name_of, onnx_files
from onnxprof.inputs.sources.hub import download, hub_files, is_hub
from onnxprof.results.recording import Source
from onnxprof.results.settings import Settings
from onnxprof.runtime.context import Context
from onnxprof.runtime.devices.providers import is_pytorch
from onnxprof.runtime.session_config import SessionConfig
from onnxprof.runtime.workers.process import Interpreter, WorkerError
from onnxprof.runtime.workers.script.difference import relative_error
from onnxprof.runtime.workers.untimed import UntimedWorker
from onnxprof.text import some

EXPORT_TOLERANCE = 1e-3


def resolve(
    models: Sequence[Any], settings: Settings, context: Context, examples: Any = None
) -> list[Source]:
    """Return an ONNX file for each model, checking the arguments before any export starts."""
    if not models:
        raise InputError("Name a model: a torchvision name such as resnet18, or an .onnx file.")
    models = [file for model in models for file in expanded(model, settings)]
    for model in models:
        if isinstance(model, str | os.PathLike) and not _is_name(model) and not is_hub(model):
            path = Path(model)
            if not path.is_file():
                problem = "is a folder with no .onnx file" if path.is_dir() else "does not exist"
                raise InputError(f"{path} {problem}. Give an .onnx file or a torchvision name.")
            external_files(read_model(path), path)
    files = [m for m in models if isinstance(m, str | os.PathLike | onnx.ModelProto)]
    for provider in filter(is_pytorch, settings.provider):
        if others := [file for file in files if not _is_name(file)]:
            which = "an ONNX model" if isinstance(others[0], onnx.ModelProto) else others[0]
            raise InputError(
                f"--provider {provider} runs a PyTorch module, and {which} has none. Give a "
                "torchvision name, or in Python pass the torch.nn.Module with example_inputs."
            )
    if examples is not None and len(files) == len(models):
        raise InputError("example_inputs is for a torch.nn.Module. Give data with inputs=FILE.npz.")
    if settings.weights and not any(map(_is_name, models)):
        raise InputError("--weights is for torchvision names. An .onnx file has its own weights.")
    return _with_distinct_names([_resolve(model, settings, context, examples) for model in models])


def resolve_each(
    models: Sequence[Any], settings: Settings, context: Context, examples: Any = None
) -> list[Source]:
    """Return one ONNX file per item of `models`. Refuse a folder or repository with several."""
    expansions = [expanded(model, settings) for model in models]
    for model, files in zip(models, expansions, strict=True):
        if len(files) > 1:
            raise InputError(f"{model} holds {len(files)} models. Name one: {some(files, 8)}.")
    return resolve([files[0] for files in expansions], settings, context, examples)


def expanded(model: Any, settings: Settings) -> list[Any]:
    """Expand a folder or a repository into its models, or with `--generate` into its decoder."""
    if is_hub(model):
        files = hub_files(model)
    elif isinstance(model, str | os.PathLike) and Path(model).is_dir():
        files = list(map(str, onnx_files(Path(model))))
    else:
        return [model]
    return (decoders_among(files) if settings.generate else files) or [model]


def _is_name(model: Any) -> bool:
    return isinstance(model, str) and zoo.is_model_name(model)


def _resolve(model: Any, settings: Settings, context: Context, examples: Any) -> Source:
    if _is_name(model):
        name, given = zoo.spelt(model), model
        path = _cached_export(name, settings.weights, context)
    elif is_hub(model):
        context.progress(f"Downloading {model}", None)
        name, given = name_of(path := download(model, bool(settings.generate))), model
    elif isinstance(model, str | os.PathLike):
        path = Path(model)
        name, given = name_of(path), str(path)
    else:
        path = Path(tempfile.mkdtemp(dir=context.scratch)) / "model.onnx"
        name, given = _save_object(model, examples, path, context), ""
        if any(map(is_pytorch, settings.provider)):
            keep_module(model, examples, path)
    if settings.generate and name.lower().startswith("decoder"):
        name = name_of(path.with_name("model.onnx"))
    return Source(name, given, str(path), zoo.sha256(path))


def _with_distinct_names(sources: list[Source]) -> list[Source]:
    """Name sources by their paths where different files, such as two model.onnx, share a name."""
    files = Counter(name for name, _ in {(source.name, source.file) for source in sources})
    return [
        replace(source, name=source.given or f"{source.name}#{position}")
        if files[source.name] > 1
        else source
        for position, source in enumerate(sources, 1)
    ]


def _save_object(model: Any, examples: Any, path: Path, context: Context) -> str:
    if isinstance(model, onnx.ModelProto):
        # Saving with external data would empty the caller's own object.
        copy = onnx.ModelProto()
        copy.CopyFrom(model)
        save_whole(copy, path)
        return model.graph.name or "model"
    if "torch" not in sys.modules or not isinstance(model, sys.modules["torch"].nn.Module):
        raise InputError(
            f"A model is a name, a path, an onnx.ModelProto or a torch.nn.Module, not a "
            f"{type(model).__name__}."
        )
    if examples is None:
        raise InputError("A torch.nn.Module needs example_inputs: a tensor, a tuple or a dict.")
    require_extra("torch", "Exporting a module")
    from onnxprof.inputs.sources.torch_export import export_module

    context.progress(f"Exporting {type(model).__name__}", None)
    several = isinstance(examples, tuple | list | Mapping)
    export_module(model, examples if several else [examples], path, "the module's own")
    _check_export(path, context)
    return type(model).__name__


def keep_module(module: Any, examples: Any, export: Path) -> None:
    """Pickle a PyTorch module beside its ONNX file `export`, so that PyTorch can be timed too."""
    from onnxprof.inputs.sources.torch_export import save_module

    keywords = examples if isinstance(examples, Mapping) else {}
    save_module(module, keywords, export, export.with_name(zoo.MODULE_FILE))


def example_inputs(source: Source) -> str | None:
    """Return the file of inputs that a module was exported with, or None for any other source."""
    path = Path(source.file).with_name(zoo.CHECK_INPUTS)
    return str(path) if not source.given and path.exists() else None


def _cached_export(name: str, weights: str | None, context: Context) -> Path:
    path = zoo.cache_path(name, weights)
    if path.is_file():
        return path
    context.progress(f"Exporting {name}, which is done once", None)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with (
            FileLock(path.with_name(".lock")),
            tempfile.TemporaryDirectory(dir=path.parent, prefix=".export") as folder,
        ):
            if not path.is_file():
                made = Path(folder) / path.name
                failure = f"{name} could not be exported"
                zoo.call_torchvision("export_torchvision", name, weights, failure, path=str(made))
                _check_export(made, context)
                # The model goes last: its presence is what marks the export as complete.
                for file in sorted(made.parent.glob(f"{made.name}*"), reverse=True):
                    shutil.move(file, path.parent)
    except OSError as error:
        raise InputError(
            f"Cannot write the export to {path.parent}: {error.strerror}. "
            "Set ONNXPROF_MODELS to another folder."
        ) from error
    return path


def _check_export(path: Path, context: Context) -> None:
    names = [value.name for value in read_model(path).graph.input]
    inputs, expected = (
        list(np.load(path.with_name(file)).values())
        for file in (zoo.CHECK_INPUTS, zoo.CHECK_OUTPUTS)
    )
    config = SessionConfig(path.absolute(), session_options={"intra_op_num_threads": "1"})
    try:
        with UntimedWorker(Interpreter(), context.scratch) as worker:
            outputs = worker.outputs(config, dict(zip(names, inputs, strict=False)))
    except WorkerError as error:
        raise InputError(f"The runtime cannot run the exported model: {error}.") from error
    for actual, wanted in zip(outputs.values(), expected, strict=False):
        difference = relative_error(actual, wanted) if actual.shape == wanted.shape else np.inf
        if difference > EXPORT_TOLERANCE:
            raise InputError(
                f"The exported model's output differs from PyTorch's by {difference:.2g}, so it is "
                "not measured. Export it yourself and pass the .onnx file."
            )


def module_file(source: Source, weights: str | None, context: Context) -> Path:
    """Return the path of the pickled PyTorch module that a model was exported from.

    The pickle is never cached, since loading one can run arbitrary code.
    """
    if not source.given:
        return Path(source.file).with_name(zoo.MODULE_FILE)
    if not (path := context.scratch / f"{source.sha256}.pt").exists():
        context.progress(f"Building {source.name} in PyTorch", None)
        failure = f"{source.name} could not be built in PyTorch"
        paths = {"export": source.file, "path": str(path)}
        zoo.call_torchvision("save_torchvision", source.given, weights, failure, **paths)
    return path
