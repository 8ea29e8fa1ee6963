"""Decides what each axis of each input is: the batch, a sequence, an image's height and so on."""

from dataclasses import dataclass
from typing import Literal

from onnxprof.graph.graph import Graph
from onnxprof.inputs.declared import Declared, forced_sizes, recurrent_batch_axis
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
    """`ranks` are known from the user. Without `trust_names`, equal names may differ in size."""
    dims = {each.name: _dims(each, graph, ranks, trust_names) for each in inputs}
    batch_axes = _batch_axes(dims, graph) if batched else {}
    cached = any(is_cache(name, dims[name]) for name in dims)
    axes = {}
    for each in inputs:
        shape = dims[each.name]
        forced = {
            axis % len(shape): n for axis, n in forced_sizes(graph, each.name)[1].items() if shape
        }
        axes[each.name] = [
            Dimension(
                "batch", *((dim or "batch", None) if not isinstance(dim, int) else ("batch", dim))
            )
            if batch_axes.get(each.name) == index
            else _dimension(each, shape, index, forced.get(index), cached)
            for index, dim in enumerate(shape)
        ]
    return axes


def _dims(each: Declared, graph: Graph, ranks: dict[str, int], trust_names: bool) -> _Dims:
    if each.dims is None:
        return [None] * ranks.get(each.name, forced_sizes(graph, each.name)[0] or 2)
    # Some exporters give every free axis one name, the batch included.
    first = each.dims[0] if each.dims and each.dims.count(each.dims[0]) > 1 else None
    return [
        None if isinstance(dim, str) and (dim == first or not trust_names) else dim
        for dim in each.dims
    ]


def is_cache(name: str, dims: _Dims) -> bool:
    free = any(not isinstance(dim, int) for dim in dims[1:])
    return named(name, _CACHE_INPUT) and len(dims) >= 3 and free


def _batch_axes(dims: dict[str, _Dims], graph: Graph) -> dict[str, int]:
    def may_be_batch(dim: int | str | None) -> bool:
        if not isinstance(dim, str):
            return dim is None
        return not named(dim, _SEQUENCE) and not any(named(dim, p) for _, p in _ROLE_BY_NAME)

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
        elif (
            expected < len(shape) and may_be_batch(dim := shape[expected]) and not (dim and labels)
        ):
            axes[name] = expected
            labels |= {dim} - {None}
    return axes or _fixed_batch_axes(dims, graph)


def _fixed_batch_axes(dims: dict[str, _Dims], graph: Graph) -> dict[str, int]:
    """A fixed axis counts as the batch if all inputs with two or more axes agree on its size."""
    axes = {
        name: recurrent_batch_axis(graph, name) or 0
        for name, shape in dims.items()
        if len(shape) > 1
    }
    sizes = {dims[name][axis] for name, axis in axes.items()}
    size = sizes.pop() if len(sizes) == 1 else None
    return axes if isinstance(size, int) and size > 0 else {}


def _dimension(
    each: Declared, dims: _Dims, index: int, forced: int | None, cached: bool
) -> Dimension:
    """`forced` is the size that the weights require. `cached` is whether the model has a cache."""
    dim = dims[index]
    if isinstance(dim, int):
        return Dimension("fixed", size=dim)
    if forced is not None:
        return Dimension("fixed", size=forced)
    role = next((role for role, pattern in _ROLE_BY_NAME if named(dim or "", pattern)), None)
    if cached and "encoder" not in f"{each.name} {dim}".lower():
        if is_cache(each.name, dims):
            role = "past"
        elif named(each.name, "masks?") and index == len(dims) - 1:
            # A decoder's mask covers the cache too, even where it is named like the new tokens.
            return Dimension("total", dim if role == "total" and dim else "total")
    elif role in ("past", "total"):
        role = "sequence"
    role, label = (role, role) if role else _by_position(each, dims, index, dim or "")
    return Dimension(role, dim or label)


def _by_position(each: Declared, dims: _Dims, index: int, name: str) -> tuple[Role, str]:
    """The role of a free dimension whose name does not settle it, and a label for it."""
    signal = len(dims) == 2 or (len(dims) == 3 and dims[1] == 1)
    real = each.dtype.kind == "f" and not named(each.name, "masks?")
    if signal and real and index == len(dims) - 1:
        return "samples", "samples"
    if named(name, _SEQUENCE):
        return "sequence", "sequence"
    if len(dims) >= 4:
        return _in_picture(dims, index)
    free = [i for i, size in enumerate(dims) if not isinstance(size, int)]
    if len(dims) == 3 and dims[0] == 3 and len(free) == 2 and each.dtype.kind != "i":
        return "image", ("height", "width")[free.index(index)]
    return "sequence", "sequence"


def _in_picture(dims: _Dims, index: int) -> tuple[Role, str]:
    """For a batch of images or volumes, whose channels come either second or last."""
    channels_last = dims[-1] in (1, 3, 4)
    spatial = index - (1 if channels_last else 2)
    if spatial < 0:
        return "channels", "channels"
    label = ("depth", "height", "width")[max(spatial + 5 - len(dims), 0) % 3]
    return "image" if len(dims) == 4 else "volume", label
