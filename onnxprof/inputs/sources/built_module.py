"""Defines `Built`: a PyTorch module with its example inputs, from whichever source."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

from onnxprof.errors import InputError
from onnxprof.results.case import sides


@dataclass(frozen=True)
class Built:
    """A PyTorch module with example inputs, ready to be exported."""

    name: str
    module: Any
    # Positional arguments, or keyword arguments among which may be flags that are no tensors.
    inputs: Sequence[Any] | Mapping[str, Any]
    # Words for where its weights come from.
    weights: str
    input_names: Sequence[str] = ()
    # For each input by name, the axes other than the batch that may have any size, with a name.
    free_axes: Mapping[str, Mapping[int, str]] = field(default_factory=dict)
    # Use the TorchScript exporter, at a fixed batch size. Only it exports torchvision's detectors.
    # It takes data-dependent branches for constants, so it is never a fallback for other models.
    by_tracing: bool = False

    def arguments(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Return the positional and the keyword arguments, with arrays turned into tensors."""
        if not isinstance(given := self.inputs, Mapping):
            return tuple(map(torch.as_tensor, given)), {}
        order = [key for key in inspect.signature(self.module.forward).parameters if key in given]
        return (), {
            name: torch.as_tensor(given[name]) if np.ndim(given[name]) else given[name]
            for name in dict.fromkeys([*order, *given])
        }

    def at_size(self, size: str | None) -> "Built":
        """Return a copy whose image inputs are resampled to a resolution such as "480x640"."""
        if not size:
            return self
        positional, keywords = self.arguments()
        if not any(map(_is_image, [*positional, *keywords.values()])):
            raise InputError(f"--size needs an image input of 4 or 5 axes. {self.name} has none.")
        inputs = tree_map_only(torch.Tensor, lambda x: _resized(x, size), keywords or positional)
        return replace(self, inputs=inputs)


def _is_image(example: Any) -> bool:
    return np.ndim(example) in (4, 5)


def _resized(example: Any, size: str) -> Any:
    if not _is_image(example):
        return example
    channels_last = example.shape[-1] in (1, 3, 4) and example.shape[1] not in (1, 3, 4)
    for axis, side in zip((-3, -2) if channels_last else (-2, -1), sides(size), strict=True):
        example = example.index_select(axis, torch.arange(side) * example.shape[axis] // side)
    return example
