"""Turns whatever the user gave as a model into an ONNX file."""

import copy
import hashlib
import os
import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx
from msgspec.structs import replace

from onnxprof.errors import InputError
from onnxprof.extras import require_extra
from onnxprof.graph.file import weight_files
from onnxprof.graph.model import save_whole
from onnxprof.inputs.sources import zoo
from onnxprof.inputs.sources.export_job import CHECK_INPUTS, MODULE_FILE, job_for, needs_export
from onnxprof.inputs.sources.exports import call_exporter, check_export, export_all, new_file
from onnxprof.inputs.sources.file_names import decoders_among, name_of, onnx_files
from onnxprof.inputs.sources.hub import download, hub_files, is_hub
from onnxprof.results.recording import Source
from onnxprof.results.settings import Settings
from onnxprof.runtime.context import Context
from onnxprof.runtime.devices.providers import is_pytorch
from onnxprof.text import some


def resolve(
    models: Sequence[Any], settings: Settings, context: Context, examples: Any = None
) -> list[Source]:
    """Return an ONNX file for each model, checking the arguments before any export starts."""
    if not models:
        raise InputError("Name a model: a torchvision name such as resnet18, or an .onnx file.")
    models = [file for model in models for file in expanded(model, settings)]
    _check_arguments(models, settings, examples)
    exported = _exported([str(model) for model in models if needs_export(model)], settings, context)
    sources = [
        exported[str(model)]
        if needs_export(model)
        else _resolve(model, settings, context, examples)
        for model in models
    ]
    return _with_distinct_names(sources)


def _check_arguments(models: list[Any], settings: Settings, examples: Any) -> None:
    named = [model for model in models if isinstance(model, str | os.PathLike)]
    for path in (Path(m) for m in named if not needs_export(m) and not is_hub(m)):
        if path.suffix.lower() == ".py":
            raise InputError(
                f"{path} is Python code. Name a module in it as {path}:NAME, or profile the "
                f"program with onnxprof run -- python {path}."
            )
        if not path.is_file():
            problem = "is a folder with no .onnx file" if path.is_dir() else "does not exist"
            raise InputError(f"{path} {problem}. Give an .onnx file or a torchvision name.")
        weight_files(path)
    protos = ["an ONNX model" for model in models if isinstance(model, onnx.ModelProto)]
    for provider in filter(is_pytorch, settings.provider):
        if others := [model for model in named if not needs_export(model)] + protos:
            raise InputError(
                f"--provider {provider} runs a PyTorch module, and {others[0]} has none. Give a "
                "torchvision name or FILE.py:NAME, or in Python pass the torch.nn.Module."
            )
    if examples is not None and len(named) + len(protos) == len(models):
        raise InputError("example_inputs is for a torch.nn.Module. Give data with inputs=FILE.npz.")
    if settings.weights and not any(needs_export(m) and not is_hub(m) for m in named):
        raise InputError(
            "--weights is for torchvision names and FILE.py:NAME. Other models have their own."
        )
    for model in filter(needs_export, named) if settings.generate else ():
        raise InputError(
            f"--generate needs an ONNX decoder with a key-value cache, and {model} would be "
            "exported without one. Give such a file, or remove --generate."
        )


def _exported(models: list[str], settings: Settings, context: Context) -> dict[str, Source]:
    """Export each model at each --size. Return the sources by the text that named them."""
    jobs = {model: job_for(model, settings, context) for model in models}
    sizes = settings.size or [""]
    sized = [replace(job, size=size or None) for job in jobs.values() for size in sizes]
    paths = iter(export_all(sized, context))
    return {
        model: _source(job.name, model, {size: next(paths) for size in sizes})
        for model, job in jobs.items()
    }


def _source(name: str, given: str, exports: Mapping[str, Path]) -> Source:
    first, files = next(iter(exports.values())), {size: str(p) for size, p in exports.items()}
    return Source(name, given, str(first), zoo.sha256(first), exports=files)


def resolve_each(
    models: Sequence[Any], settings: Settings, context: Context, examples: Any = None
) -> list[Source]:
    """Return one ONNX file per item of `models`. Refuse a folder or repository with several."""
    expansions = [expanded(model, settings) for model in models]
    for model, files in zip(models, expansions, strict=True):
        if len(files) > 1:
            raise InputError(f"{model} holds {len(files)} models. Name one: {some(files, 8)}.")
        is_onnx = isinstance(model, str | os.PathLike | onnx.ModelProto)
        if len(settings.size) > 1 and (needs_export(files[0]) or not is_onnx):
            raise InputError("For a PyTorch model, this command takes only one --size.")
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


def _resolve(model: Any, settings: Settings, context: Context, examples: Any) -> Source:
    if is_hub(model):
        context.progress(f"Fetching {model}", None)
        name, given = name_of(path := download(model, bool(settings.generate))), model
    elif isinstance(model, str | os.PathLike):
        path = Path(model)
        name, given = name_of(path), str(path)
    elif isinstance(model, onnx.ModelProto):
        # Saving with external data would empty the caller's own object.
        path = new_file(context.scratch)
        save_whole(copy.deepcopy(model), path)
        name, given = model.graph.name or "model", ""
    else:
        sizes = settings.size or [""]
        exports = {size: _export_object(model, examples, size, context) for size in sizes}
        for path in exports.values() if any(map(is_pytorch, settings.provider)) else ():
            keep_module(model, examples, path)
        return _source(type(model).__name__, "", exports)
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


def _built(module: Any, examples: Any) -> Any:
    from onnxprof.inputs.sources.built_module import Built

    inputs = examples if isinstance(examples, tuple | list | Mapping) else [examples]
    return Built(type(module).__name__, module, inputs, "the module's own")


def _export_object(model: Any, examples: Any, size: str, context: Context) -> Path:
    """Export a module that was passed from Python, in this process."""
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
    path = new_file(context.scratch)
    export_module(_built(model, examples).at_size(size), path)
    check_export(path, type(model).__name__, context)
    return path


def keep_module(module: Any, examples: Any, export: Path) -> None:
    """Pickle a PyTorch module beside its ONNX file `export`, so that PyTorch can be timed too."""
    from onnxprof.inputs.sources.torch_export import save_module

    save_module(_built(module, examples), export, export.with_name(MODULE_FILE))


def example_inputs(source: Source, sizes: Sequence[str]) -> str | None:
    """Return the file of inputs that a module was passed with, or None for any other source."""
    path = source.file_at(sizes).with_name(CHECK_INPUTS)
    return str(path) if not source.given and path.exists() else None


def is_torchvision(source: Source) -> bool:
    return bool(source.exports) and zoo.is_model_name(source.given)


def module_file(source: Source, settings: Settings, context: Context) -> Path:
    """Return the path of the pickled PyTorch module that a model was exported from.

    The pickle is never cached, since loading one can run arbitrary code.
    """
    export, size = source.file_at(settings.size), next(iter(settings.size), None)
    if not source.given:
        return export.with_name(MODULE_FILE)
    # Different modules can have the same export.
    key = hashlib.sha256(repr((source.given, size)).encode()).hexdigest()
    if not (path := context.scratch / f"{key}.pt").exists():
        job = replace(job_for(source.given, settings, context), size=size)
        context.progress(f"Building {source.name} in PyTorch", None)
        failure = f"{source.name} could not be built in PyTorch"
        call_exporter("pickle", [job], lambda: failure, export=str(export), path=str(path))
    return path
