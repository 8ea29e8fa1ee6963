"""Describes one export of a PyTorch model to ONNX. Nothing here imports torch."""

import hashlib
import os
import re
from importlib.metadata import version
from pathlib import Path
from typing import Literal

from msgspec import Struct
from platformdirs import user_cache_path

from onnxprof.errors import InputError
from onnxprof.extras import require_extra
from onnxprof.inputs.sources import hub, zoo
from onnxprof.results.settings import Settings
from onnxprof.runtime.context import Context

# Raise this when `torch_export.py` would write a different model.
EXPORT_RECIPE = 3
WEIGHTS_KEY = "onnxprof.weights"
EXPORTERS = ("torch", "torchvision", "onnxscript")
# Beside a new export: inputs, and what PyTorch computed from them.
CHECK_INPUTS, CHECK_OUTPUTS = "inputs.npz", "expected.npz"
# Beside the export of a module that is to be measured too.
MODULE_FILE = "module.pt"


class ExportJob(Struct, frozen=True):
    # The model is built by the file `{kind}_model.py`.
    kind: Literal["torchvision", "timm", "transformers", "user"]
    name: str
    # The folder of a hub repository's files, or the user's Python file.
    origin: str = ""
    weights: str | None = None
    # The resolution as HEIGHTxWIDTH. Without one, the model's usual size.
    size: str | None = None
    # For the user's module, where its example inputs come from.
    shapes: dict[str, tuple[int, ...]] = {}
    inputs: str | None = None


def module_in_file(model: object) -> tuple[Path, str] | None:
    """Split `net.py:NAME` into the file and the name. Return None for any other model."""
    text = str(model) if isinstance(model, str | os.PathLike) else ""
    match = re.fullmatch(r"(.+\.py):([\w.]+)", text, re.IGNORECASE)
    return (Path(match[1]), match[2]) if match else None


def needs_export(model: object) -> bool:
    """Return whether a model is named by text that stands for PyTorch code, and not for a file."""
    is_name = isinstance(model, str) and zoo.is_model_name(model)
    return is_name or hub.is_repository(model) or bool(module_in_file(model))


def job_for(model: str, settings: Settings, context: Context) -> ExportJob:
    """Describe the export of a name, a hub repository or `net.py:NAME`, at its usual size.

    A repository's files are downloaded now.
    """
    if found := module_in_file(model):
        file, name = found
        if not file.is_file():
            raise InputError(f"{file} does not exist. Check the path.")
        if settings.weights and not Path(settings.weights).is_file():
            raise InputError(f"--weights {settings.weights} does not exist. Check the path.")
        if settings.size and settings.inputs:
            raise InputError(
                "Your --inputs have their own resolution. Remove them, or remove --size."
            )
        require_extra("torch", f"Exporting {model}")
        examples = settings.shape, settings.inputs
        return ExportJob("user", name, str(file), settings.weights, None, *examples)
    if hub.is_hub(model):
        context.progress(f"Fetching {model}", None)
        library, folder = hub.download_weights(model)
        return ExportJob(library, hub.repository_name(model), str(folder))
    purpose = f"{model} is not a file, and exporting a torchvision model"
    require_extra("torch", purpose, "Give the path of an .onnx file, if you meant one.")
    return ExportJob("torchvision", zoo.normalized(model), weights=settings.weights)


def cache_path(job: ExportJob) -> Path:
    """Return where an export is kept, named with a hash of everything that decides its content."""
    weights = (job.weights or "").upper()
    if job.weights and Path(job.weights).is_file():
        weights = zoo.sha256(Path(job.weights))
    elif job.weights and not re.fullmatch(r"(\w+_Weights\.)?\w+", job.weights):
        raise InputError(f"--weights {job.weights} does not exist. Check the path.")
    # The name of a repository's folder is its commit.
    more = [version(job.kind), Path(job.origin).name] if job.origin else []
    facts = EXPORT_RECIPE, [*map(version, EXPORTERS), *more], weights
    key = hashlib.sha256(repr(facts).encode()).hexdigest()[:12]
    usual = "models" if Path("models").is_dir() else user_cache_path("onnxprof") / "models"
    folder = Path(os.environ.get("ONNXPROF_MODELS", usual))
    stem = "-".join(filter(None, [job.name, job.size, key]))
    # A repository's export has its config files beside it, so it needs a folder of its own.
    return folder / stem / "model.onnx" if job.origin else folder / f"{stem}.onnx"
