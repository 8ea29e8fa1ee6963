"""Decides what each axis of each input is: the batch, a sequence, an image's height and so on."""

from dataclasses import dataclass
from typing import Literal

from onnxprof.errors import InputError
from onnxprof.graph.graph import Graph
from onnxprof.inputs.declared import Declared, forced_sizes, recurrent_batch_axis
from onnxprof.results.case import sides
from onnxprof.text import named

Role = Literal[
    "fixed", "batch", "sequence", "past", "total", "image", "volume", "channels", "samples"
]
# For each dimension of an input: its size, its name, or None.
_Dims = list[int | str | None]

# Each pattern matches whole words of a name, as in `text.named`.
_BATCH = "(mini)?batch(size|es)?|^(n|b|bs|bsz|nb)$"
_ROLE_BY_NAME: tuple[tuple[Role, str], ...] = (
    ("sequence", "encoder"),
    ("total", r"total|past[^+]*\+.*|\+.*past"),
    ("past", "past|cached?"),
    ("channels", "n?chan(nel)?s?|^c$"),
    ("image", "height|width|^[hw]$"),
    ("samples", "n?samples|audio"),
)
_SEQUENCE = "seq(uence)?(len(gth)?)?s?|len(gth)?s?|time|(time)?steps?|tokens?|frames?|^[tl]$"
_CACHE_INPUT = "past|(kv|key|value|[kv])_?cache|cache_?(kv|key|value|[kv])"
_FREE_IT = "Export the model with those axes dynamic, or remove --size."
STATE_INPUT = "states?$|^states?|^[hc]_?(0|n|in)?$|^hidden$|^cell$|(kv)?caches?|initial"


@dataclass(frozen=True)
class Dimension:
    role: Role
    # Axes with one label have one size, and `--dim LABEL=N` sets it.
    label: str = ""
    # The size that the file or its weights require.
    size: int | None = None


def assign_dimensions(
    inputs: list[Declared], graph: Graph, ranks: dict[str, int], trust_names: bool, batched: bool
) -> dict[str, list[Dimension]]:
    """Give each axis of each input a role, such as batch, sequence or channels.

    `ranks` has the input ranks known from the user's data or shapes. If `trust_names` is false, the
    model's axis names are ignored, so two axes of one name may get different sizes.
    """
    dims = {declared.name: _dims(declared, graph, ranks, trust_names) for declared in inputs}
    # A map holds one sample.
    tensors = {declared.name: dims[declared.name] for declared in inputs if not declared.keys}
    batch_axes = _batch_axes(tensors, graph) if batched else {}
    has_cache = any(is_cache(name, dims[name]) for name in dims)
    axes = {}
    for declared in inputs:
        name, shape = declared.name, dims[declared.name]
        forced = {axis % len(shape): n for axis, n in forced_sizes(graph, name)[1].items() if shape}
        axes[name] = [
            _batch_dimension(dim)
            if index == batch_axes.get(name)
            else _dimension(declared, shape, index, forced.get(index), has_cache)
            for index, dim in enumerate(shape)
        ]
    return axes


def resolution_sizes(axes: dict[str, list[Dimension]], size: str) -> dict[str, int]:
    """Return the size of each free image axis, by its label, for a resolution such as "480x640"."""
    sizes: dict[str, int] = {}
    for name, input_axes in axes.items():
        for axis, side in zip(_image_axes(input_axes), sides(size), strict=False):
            if axis.size not in (None, side):
                raise InputError(f"{name} has a fixed {axis.size} pixels on one side. {_FREE_IT}")
            if axis.size is None and sizes.setdefault(axis.label, side) != side:
                raise InputError(
                    f"{name} uses one dimension name for its height and width. Give a square "
                    "--size."
                )
    fixed = [[axis.size for axis in input_axes] for input_axes in axes.values()]
    if not sizes and not any(list(sides(size)) in (dims[-2:], dims[-3:-1]) for dims in fixed):
        raise InputError(f"--size {size} needs an input with a dynamic height or width. {_FREE_IT}")
    return sizes


def _image_axes(axes: list[Dimension]) -> list[Dimension]:
    """Return an input's height and width, if it is an image or a video and one of them is free."""
    free = [index for index, axis in enumerate(axes) if axis.role in ("image", "volume")]
    if len(free) >= 2:
        pair = [axes[index] for index in free[-2:]]
    else:
        channels_last = axes[-1:] and axes[-1].size in (1, 3, 4)
        pair = (axes[-3:-1] if channels_last else axes[-2:]) if free and len(axes) >= 4 else []
    return pair[::-1] if pair and named(pair[0].label, "width|^w$") else pair


def _batch_dimension(dim: int | str | None) -> Dimension:
    if isinstance(dim, int):
        return Dimension("batch", "batch", dim)
    return Dimension("batch", dim or "batch")


def _dims(declared: Declared, graph: Graph, ranks: dict[str, int], trust_names: bool) -> _Dims:
    if declared.dims is None:
        return [None] * ranks.get(declared.name, forced_sizes(graph, declared.name)[0] or 2)
    # Some exporters give every free axis one name, the batch included.
    repeated = [dim for dim in declared.dims[:1] if dim in declared.dims[1:]]
    trusted = [dim for dim in declared.dims if trust_names and dim not in repeated]
    return [dim if isinstance(dim, int) or dim in trusted else None for dim in declared.dims]


def is_cache(name: str, dims: _Dims) -> bool:
    free = any(not isinstance(dim, int) for dim in dims[1:])
    return named(name, _CACHE_INPUT) and len(dims) >= 3 and free


def _batch_axes(dims: dict[str, _Dims], graph: Graph) -> dict[str, int]:
    def may_be_batch(dim: int | str | None) -> bool:
        if not isinstance(dim, str):
            return dim is None
        other_roles = (_SEQUENCE, *(pattern for _, pattern in _ROLE_BY_NAME))
        return not labels and not any(named(dim, pattern) for pattern in other_roles)

    axes = {
        name: index
        for name, shape in dims.items()
        for index, dim in reversed(list(enumerate(shape)))
        if isinstance(dim, str) and named(dim, _BATCH)
    }
    labels = {dims[name][axis] for name, axis in axes.items()}
    for name, shape in dims.items():
        if name in axes or not shape:
            continue
        expected = recurrent_batch_axis(graph, name) or 0
        # A state is usually [layers, batch, features].
        if len(shape) == 3 and isinstance(shape[0], int) and named(name, STATE_INPUT):
            expected = 1
        if shared := [index for index, dim in enumerate(shape) if dim in labels]:
            axes[name] = shared[0]
        elif expected < len(shape) and may_be_batch(shape[expected]):
            axes[name] = expected
            labels |= {shape[expected]} - {None}
    return axes or _fixed_batch_axes(dims, graph)


def _fixed_batch_axes(dims: dict[str, _Dims], graph: Graph) -> dict[str, int]:
    """Return {input name: batch axis} for a model whose batch size is a constant, or else {}.

    All inputs of rank 2 or more must declare the same size on that axis.
    """
    axes = {
        name: recurrent_batch_axis(graph, name) or 0
        for name, shape in dims.items()
        if len(shape) > 1
    }
    sizes = {dims[name][axis] for name, axis in axes.items()}
    size = sizes.pop() if len(sizes) == 1 else None
    return axes if isinstance(size, int) and size > 0 else {}


def _dimension(
    declared: Declared, dims: _Dims, index: int, forced: int | None, has_cache: bool
) -> Dimension:
    """Decide the role, such as sequence or channels, of an input's non-batch axis `index`.

    `forced` is the size that a layer's weights require of the axis, if any.
    """
    dim = dims[index]
    if isinstance(dim, int) or forced is not None:
        return Dimension("fixed", size=dim if isinstance(dim, int) else forced)
    role = next((role for role, pattern in _ROLE_BY_NAME if named(dim or "", pattern)), None)
    if has_cache and "encoder" not in f"{declared.name} {dim}".lower():
        if is_cache(declared.name, dims):
            role = "past"
        elif named(declared.name, "masks?") and index == len(dims) - 1:
            # A decoder's mask covers the cache too, even where it is named like the new tokens.
            return Dimension("total", dim if role == "total" and dim else "total")
    elif role in ("past", "total"):
        role = "sequence"
    role, label = (role, role) if role else _by_position(declared, dims, index, dim or "")
    return Dimension(role, dim or label)


def _by_position(declared: Declared, dims: _Dims, index: int, name: str) -> tuple[Role, str]:
    """Guess a dynamic axis's role and label, such as an image's height, from its position."""
    signal = len(dims) == 2 or (len(dims) == 3 and dims[1] == 1)
    real = declared.dtype.kind == "f" and not named(declared.name, "masks?")
    if signal and real and index == len(dims) - 1:
        return "samples", "samples"
    if named(name, _SEQUENCE):
        return "sequence", "sequence"
    if len(dims) >= 4:
        return _in_image(dims, index)
    free = [i for i, size in enumerate(dims) if not isinstance(size, int)]
    if len(dims) == 3 and dims[0] == 3 and len(free) == 2 and declared.dtype.kind != "i":
        return "image", ("height", "width")[free.index(index)]
    return "sequence", "sequence"


def _in_image(dims: _Dims, index: int) -> tuple[Role, str]:
    """Return the role and label of an axis of a 2D or 3D image input, channels-first or -last."""
    channels_last = dims[-1] in (1, 3, 4)
    spatial = index - (1 if channels_last else 2)
    if spatial < 0:
        return "channels", "channels"
    label = ("depth", "height", "width")[max(spatial + 5 - len(dims), 0) % 3]
    return "image" if len(dims) == 4 else "volume", label
