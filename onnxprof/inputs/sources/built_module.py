"""Defines `Built`: a PyTorch module with its example inputs, from whichever source."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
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
        """Return a copy whose first image, and any of the same resolution, is resampled."""
        if not size:
            return self
        positional, keywords = self.arguments()
        given = [x for x in (*positional, *keywords.values()) if np.ndim(x) in (4, 5)]
        if not given:
            raise InputError(f"--size needs an image input of 4 or 5 axes. {self.name} has none.")
        # Any other input, such as a cache, keeps its shape.
        resize = partial(_resized, before=_sides_of(given[0]), size=size)
        return replace(self, inputs=tree_map_only(torch.Tensor, resize, keywords or positional))


def _image_axes(image: Any) -> tuple[int, int]:
    *_, width, last = image.shape
    channels_last = last in (1, 3, 4) and last != width and image.shape[1] not in (1, 3, 4)
    return (-3, -2) if channels_last else (-2, -1)


def _sides_of(example: Any) -> list[int]:
    return [example.shape[axis] for axis in _image_axes(example)] if example.ndim > 3 else []


def _resized(example: Any, before: list[int], size: str) -> Any:
    if _sides_of(example) != before:
        return example
    for axis, side in zip(_image_axes(example), sides(size), strict=True):
        example = example.index_select(axis, torch.arange(side) * example.shape[axis] // side)
    return example
