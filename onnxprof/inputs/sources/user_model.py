"""Builds the module that `net.py:NAME` names, with example inputs from --shape or --inputs."""

import contextlib
import inspect
from dataclasses import replace
from operator import attrgetter
from pathlib import Path
from typing import Any

import cloudpickle
import numpy as np
import torch

from onnxprof.errors import InputError, choices
from onnxprof.inputs.array_files import has_one_array, read_archive, read_array
from onnxprof.inputs.declared import Declared
from onnxprof.inputs.file_types import NUMPY
from onnxprof.inputs.sample_files import list_files
from onnxprof.inputs.samples import evenly
from onnxprof.inputs.sources.built_module import Built
from onnxprof.inputs.sources.export_job import ExportJob
from onnxprof.inputs.sources.stack_recording import recording_definitions
from onnxprof.inputs.sources.state_dict import load_state, read_state
from onnxprof.inputs.user_code import imported, users_code
from onnxprof.results.case import sides
from onnxprof.text import named

# This many of the user's samples are read to find the axes whose sizes vary.
MAX_SAMPLES = 200
_INTEGERS = "ids?|idx|indices|index|tokens?|labels?|lengths?|positions?|attention_mask"


def build(job: ExportJob) -> Built:
    torch.manual_seed(0)
    with recording_definitions():
        module, weights = _module(Path(job.origin), job.name), "the module's own"
    if job.weights:
        load_state(module, read_state(path := Path(job.weights)), path, job.name)
        weights = f"from {path.name}"
    parameters = inspect.signature(module.forward).parameters.values()
    names = [p.name for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    needed = [p.name for p in parameters if p.name in names and p.default is p.empty]
    samples = _samples(Path(job.inputs), names) if job.inputs else [{}]
    shapes = dict(job.shapes)
    if job.size and not shapes and not job.inputs and len(needed) == 1:
        shapes[needed[0]] = (1, 3, *sides(job.size))
    inputs = _example(samples) | {name: _generated(name, shape) for name, shape in shapes.items()}
    # With one input, or none that has a name, the user may call them anything.
    by_position = not names or (len(inputs) == 1 and len(needed) < 2 and inputs.keys() - names)
    if not by_position:
        for name in shapes.keys() - names:
            raise InputError(f"--shape: {job.name} takes no {name}. {choices(name, names)}")
        inputs = {name: x for name, x in inputs.items() if name in names}
    missing = [] if by_position else [name for name in needed if name not in inputs]
    if missing or not inputs:
        lacking = missing or needed or ["x"]
        flags = " ".join(f"{name}=SHAPE" for name in lacking)
        raise InputError(
            f"{job.name} needs an example of {' and '.join(lacking)}. Add --shape {flags}, with a "
            "SHAPE such as 1x3x224x224, or --inputs with an .npz file."
        )
    free = {name: _varying_axes(name, samples) for name in inputs}
    built = Built(job.name, module, inputs, weights, free_axes=free)
    if by_position:
        built = replace(built, inputs=list(inputs.values()), input_names=list(inputs))
    return _with_integers_if_needed(built.at_size(job.size), list(inputs), set(shapes))


def _module(file: Path, name: str) -> Any:
    code, modules = imported(file)
    # A worker that times the module in PyTorch cannot import the user's files.
    for module in modules:
        cloudpickle.register_pickle_by_value(module)
    try:
        found = attrgetter(name)(code)
    except AttributeError:
        own = [k for k, v in vars(code).items() if getattr(v, "__module__", "") == code.__name__]
        built = [key for key, value in vars(code).items() if isinstance(value, torch.nn.Module)]
        raise InputError(f"{file} has no {name}. {choices(name, {*own, *built})}") from None
    if callable(found) and not isinstance(found, torch.nn.Module):
        try:
            inspect.signature(found).bind()
        except TypeError as error:
            raise InputError(
                f"{name} cannot be called without arguments ({error}). Add a function to {file} "
                "that builds it, and name that."
            ) from error
        with users_code(file, f"Calling {name} in {file}"):
            found = found()
    if not isinstance(found, torch.nn.Module):
        raise InputError(
            f"{name} in {file} gives a value of type {type(found).__name__}. Name a "
            "torch.nn.Module, or a class or a function that makes one."
        )
    return found.cpu()


def _samples(path: Path, names: list[str]) -> list[dict[str, Any]]:
    """Read some of the user's samples, as arrays by input name."""
    files = evenly(list_files(path)[0], MAX_SAMPLES)
    if any(file.suffix.lower() not in NUMPY for file in files):
        raise InputError(f"For a module, --inputs takes .npz or .npy files, and {path} has others.")
    declared = [Declared(name, np.dtype(np.float32), None) for name in names]
    samples = [
        {(names or ["x"])[0]: read_array(file, None)}
        if has_one_array(file)
        else read_archive(file, declared)
        for file in files
    ]
    return [
        {name: x for name, x in sample.items() if x is not None and x.dtype.kind in "fiub"}
        for sample in samples
    ]


def _example(samples: list[dict[str, Any]]) -> dict[str, Any]:
    """Return the largest sample as tensors, with no more rows than an export needs."""
    largest = max(samples, key=lambda sample: sum(x.size for x in sample.values()))
    is_batch = len({x.shape[:1] for x in largest.values() if x.ndim}) == 1
    arrays = {name: x[:2] if is_batch and x.ndim > 1 else x for name, x in largest.items()}
    # numpy's default is float64, and PyTorch's float32.
    return {
        name: torch.as_tensor(x.astype(np.float32) if x.dtype == np.float64 else x)
        for name, x in arrays.items()
    }


def _varying_axes(name: str, samples: list[dict[str, Any]]) -> dict[int, str]:
    sizes = zip(*(sample[name].shape for sample in samples if name in sample), strict=False)
    return {axis: f"{name}_{axis}" for axis, seen in enumerate(sizes) if axis and len({*seen}) > 1}


def _generated(name: str, shape: tuple[int, ...]) -> Any:
    return torch.ones(shape, dtype=torch.int64) if named(name, _INTEGERS) else torch.randn(shape)


def _with_integers_if_needed(built: Built, names: list[str], generated: set[str]) -> Built:
    """--shape gives no type. Make the made-up inputs integers if only that lets the module run."""
    positional, keywords = built.arguments()
    tensors = keywords or dict(zip(names, positional, strict=True))
    whole = {k: torch.ones_like(x).long() if k in generated else x for k, x in tensors.items()}
    for inputs in (tensors, whole) if generated else ():
        copies = {name: x.clone() for name, x in inputs.items()}
        with contextlib.suppress(Exception), torch.no_grad():
            built.module.eval()(**copies) if keywords else built.module.eval()(*copies.values())
            return replace(built, inputs=inputs if keywords else list(inputs.values()))
    return built
