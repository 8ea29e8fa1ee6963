"""Loads the weights that --weights names into a PyTorch module, without unpickling any object."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from onnxprof.errors import InputError


def read_state(path: Path) -> dict[str, Any]:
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


def load_state(module: Any, state: dict[str, Any], path: Path, name: str) -> None:
    try:
        module.load_state_dict(state)
    except RuntimeError as error:
        detail = " ".join(str(error).split())[:200]
        raise InputError(
            f"--weights {path} does not fit {name} ({detail}…). Name the model it was saved from."
        ) from error
