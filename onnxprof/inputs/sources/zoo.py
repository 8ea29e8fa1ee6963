"""Torchvision model names, and the cache of their exports. Nothing here imports torch."""

import hashlib
import os
import re
from importlib.metadata import version
from pathlib import Path
from typing import Any

from platformdirs import user_cache_path

from onnxprof.errors import InputError
from onnxprof.extras import require_extra
from onnxprof.runtime.workers.children import call_in_child
from onnxprof.runtime.workers.process import WorkerError

# Raise this when `torch_export.py` would write a different model.
EXPORT_RECIPE = 1
WEIGHTS_KEY = "onnxprof.weights"
EXPORTERS = ("torch", "torchvision", "onnxscript")
# Beside a new export: inputs, and what PyTorch computed from them.
CHECK_INPUTS, CHECK_OUTPUTS = "inputs.npz", "expected.npz"
# Beside the export of a module that is to be measured too.
MODULE_FILE = "module.pt"


def is_model_name(text: str) -> bool:
    """Return whether the text can only be a torchvision name, as opposed to a path."""
    return bool(re.fullmatch(r"[\w-]+", text)) and not Path(text).is_file()


def spelt(name: str) -> str:
    """Return a model's name as torchvision spells it."""
    return name.lower().replace("-", "_")


def is_export(given: str, path: Path) -> bool:
    """Return whether the user named a torchvision model, which was then exported to `path`."""
    return bool(re.fullmatch(r"[\w-]+", given)) and path.name != given


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def cache_path(name: str, weights: str | None) -> Path:
    """Return the cache path of a model's ONNX export, named with a hash of the export settings."""
    purpose = f"{name} is not a file, and exporting a torchvision model"
    require_extra("torch", purpose, "Give the path of an .onnx file, if you meant one.")
    versions = [version(package) for package in EXPORTERS]
    weights_key = (weights or "").upper()
    if weights and Path(weights).is_file():
        weights_key = sha256(Path(weights))
    elif weights and not re.fullmatch(r"(\w+_Weights\.)?\w+", weights):
        raise InputError(f"--weights {weights} does not exist. Check the path.")
    key = hashlib.sha256(repr((EXPORT_RECIPE, versions, weights_key)).encode()).hexdigest()
    usual = "models" if Path("models").is_dir() else user_cache_path("onnxprof") / "models"
    return Path(os.environ.get("ONNXPROF_MODELS", usual)) / f"{name}-{key[:12]}.onnx"


def call_torchvision(
    function: str, name: str, weights: str | None, failure: str, **paths: str
) -> Any:
    """Call a function of `torchvision_model.py` in a child process, which imports torch.

    `failure` starts the error message if the child fails.
    """
    arguments = {"name": spelt(name), "weights": weights, **paths}
    try:
        return call_in_child(f"{__package__}.torchvision_model:{function}", arguments)
    except WorkerError as error:
        raise InputError(f"{failure}: {error}.") from error
