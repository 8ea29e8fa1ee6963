"""Builds a torchvision classifier, with pretrained or realistic random weights, and exports it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import torchvision
from torchvision.models import get_model
from torchvision.transforms.functional import pil_modes_mapping

from onnxprof.errors import InputError, choices
from onnxprof.inputs.sources.torch_export import export_module, save_module

SEED = 0
# Not the export's batch of 2, so that the check also covers the dynamic axis.
CHECK_BATCH = 3
STATISTICS_BATCH = 8


def export_torchvision(name: str, weights: str | None, path: str) -> None:
    module, size, description = _built(name, weights)
    export_module(module, [torch.randn(CHECK_BATCH, 3, size, size)], Path(path), description)


def save_torchvision(name: str, weights: str | None, export: str, path: str) -> None:
    save_module(_built(name, weights)[0], {}, Path(export), Path(path))


def preprocessing(name: str, weights: str | None) -> dict[str, Any]:
    """Return the preprocessing that a model's weights expect, as `Preprocessing`'s fields."""
    published = torchvision.models.get_model_weights(name)
    stated = published.__members__.get((weights or "").rpartition(".")[2].upper())
    chosen = stated or next(iter(published))
    steps = chosen.transforms()
    return {
        "resize": steps.resize_size,
        "crop": (steps.crop_size * 2)[:2],
        "resample": pil_modes_mapping[steps.interpolation],
        "scale": 1 / 255,
        "mean": steps.mean,
        "std": steps.std,
        "origin": f"torchvision's {chosen.name}",
        # Other weights were not trained on those classes.
        "classes": chosen.meta["categories"] if stated else [],
        "rounds": True,
    }


def _built(name: str, weights: str | None) -> tuple[Any, int, str]:
    """Build a model reproducibly. Return it, its image size, and a description of its weights."""
    known = torchvision.models.list_models(module=torchvision.models)
    if name not in known:
        raise InputError(
            f"{name} is neither a file nor a torchvision model. {choices(name, known)}"
        )
    torch.manual_seed(SEED)
    published = torchvision.models.get_model_weights(name)
    # The first weights are the original ones, for the size that the architecture was built for.
    chosen = next(iter(published))
    if weights and Path(weights).is_file():
        module, description = _with_state(name, Path(weights)), f"from {Path(weights).name}"
    elif weights:
        members = published.__members__
        if (chosen := members.get(weights.rpartition(".")[2].upper())) is None:
            raise InputError(f"--weights {weights} is not for {name}. {choices(weights, members)}")
        module, description = _downloaded(name, chosen), f"torchvision's {chosen.name}"
    else:
        module, description = get_model(name), "random (seeded)"
    size = getattr(module, "image_size", chosen.transforms().crop_size[0])
    if not weights:
        _make_realistic(module, size)
    return module, size, description


def _downloaded(name: str, weights: Any) -> Any:
    try:
        return get_model(name, weights=weights, progress=False)
    except OSError as error:
        raise InputError(
            f"Could not download {weights.url} ({error}). Fetch it yourself and pass the file to "
            "--weights, or leave --weights out to use random ones."
        ) from error


def _make_realistic(module: Any, size: int) -> None:
    """Give a randomly initialized module nonzero biases and real BatchNorm statistics.

    Fresh weights give outputs from 1e-14 to 1e7, and the runtime drops all-zero biases.
    """
    norms = [m for m in module.modules() if isinstance(m, torch.nn.modules.batchnorm._BatchNorm)]
    with torch.no_grad():
        for parameter in module.parameters():
            if not parameter.any():
                parameter.normal_(std=0.02)
        module.eval()
        for norm in norms:
            norm.momentum = 1.0
            norm.train()
        if norms:
            module(torch.randn(STATISTICS_BATCH, 3, size, size))


def _read_state(path: Path) -> dict[str, Any]:
    try:
        if path.suffix.lower() == ".safetensors":
            from safetensors.torch import load_file

            state = load_file(path)
        else:
            state = torch.load(path, map_location="cpu", weights_only=True)
        # Training scripts wrap the state in a checkpoint, and DataParallel prefixes its keys.
        inner = (state[k] for k in ("state_dict", "model", "model_state_dict") if k in state)
        state = next((part for part in inner if isinstance(part, Mapping)), state)
        return {key.removeprefix("module."): value.detach() for key, value in state.items()}
    except Exception as error:
        raise InputError(
            f"--weights {path} is not a plain state dict or safetensors file. Pickled objects are "
            "never loaded: save it with torch.save(model.state_dict(), path)."
        ) from error


def _with_state(name: str, path: Path) -> Any:
    state = _read_state(path)
    module = get_model(name)
    # A fine-tuned classifier has its own number of classes, which its last bias gives away.
    last = next(reversed(module.state_dict()))
    if last in state and state[last].shape != module.state_dict()[last].shape:
        module = get_model(name, num_classes=len(state[last]))
    try:
        module.load_state_dict(state)
    except RuntimeError as error:
        detail = " ".join(str(error).split())[:200]
        raise InputError(
            f"--weights {path} does not fit {name} ({detail}…). Name the model it was saved from."
        ) from error
    return module
