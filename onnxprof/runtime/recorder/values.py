"""Converts a program's inputs to arrays, and writes one call's inputs to a sample file.

The file has a line of JSON that describes each array, and then the arrays' bytes. That is much
faster to write than an `.npz`, so it slows the recorded program less.
"""

from __future__ import annotations

import ctypes
import json
import math
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.format import descr_to_dtype, dtype_to_descr

# ONNX's numbers for the element types that numpy has.
_TYPES = dict(enumerate("f4 u1 i1 u2 i2 i4 i8 O ? f2 f8 u4 u8".split(), 1))
# A checksum reads about this many of an input's values, so that it costs microseconds.
CHECKSUM_VALUES = 512


class Pointer(NamedTuple):
    """A tensor that was given to an `IOBinding` as a raw memory address."""

    shape: tuple[int, ...]
    element_type: Any
    address: int
    # False where the memory is a device's, or was copied there and may since have been freed.
    readable: bool


def shape_of(value: Any) -> tuple[int, ...]:
    shape = getattr(value, "shape", None)
    if shape is not None:
        # An OrtValue's is a method, which only a tensor may be asked for.
        return (tuple(shape()) if value.is_tensor() else ()) if callable(shape) else tuple(shape)
    if isinstance(value, (list, tuple)):
        return (len(value), *(shape_of(value[0]) if value else ()))
    return (len(value),) if isinstance(value, dict) else ()


def addresses(value: Any) -> range:
    """Return the range of memory addresses that a tensor may occupy, or an empty one if unknown.

    Every element is assumed to take 8 bytes, so the range can be too long.
    """
    if isinstance(value, np.ndarray):
        start = value.ctypes.data
    elif isinstance(value, Pointer):
        start = value.address
    elif hasattr(value, "is_tensor") and value.has_value() and value.is_tensor():
        start = value.data_ptr()
    else:
        return range(0)
    return range(start, start + 8 * math.prod(shape_of(value)))


def apart_from(feed: Any, outputs: list[range]) -> dict[str, Any]:
    """Return the feed with a copy of each input whose memory overlaps one of the outputs."""
    apart = dict(feed)
    for name, value in feed.items():
        own = addresses(value)
        shared = any(own.start < output.stop and output.start < own.stop for output in outputs)
        if shared and getattr(value, "readable", True):
            apart[name] = _array(value).copy()
    return apart


def _array(value: Any) -> Any:
    if isinstance(value, Pointer):
        if not value.readable:
            raise TypeError("its inputs were bound by their addresses on a device")
        dtype = np.dtype(_TYPES.get(value.element_type, value.element_type))
        size = math.prod(value.shape) * dtype.itemsize
        return np.frombuffer(ctypes.string_at(value.address, size), dtype).reshape(value.shape)
    if isinstance(value, dict):
        columns = [list(value), list(value.values())]
        return np.asarray(np.rec.fromarrays(columns, formats=None, names="key,value"))
    return np.asarray(value.numpy() if hasattr(value, "is_tensor") else value)


def arrays_of(feed: Any, sequences: list[str]) -> dict[str, Any]:
    """Convert a feed to numpy arrays by name. Item I of a sequence is named `NAME[I]`."""
    arrays = {}
    for name, value in feed.items():
        if name in sequences and value is not None:
            arrays.update({f"{name}[{i}]": _array(item) for i, item in enumerate(value)})
        elif value is not None:
            arrays[name] = _array(value)
    return {k: a.astype(str) if a.dtype.kind == "O" else a for k, a in arrays.items()}


def checksum(feed: Any) -> int:
    """Return a quick checksum of some of a feed's values, or 0 if they cannot be read."""
    try:
        arrays = arrays_of(feed, [])
    except (AttributeError, TypeError, ValueError):
        return 0
    # An odd step does not stay in one column of an array whose width is a power of 2.
    parts = (array.flat[:: array.size // CHECKSUM_VALUES | 1] for array in arrays.values())
    return sum(zlib.crc32(part.tobytes()) for part in parts)


def write_sample(path: Path, arrays: dict[str, Any]) -> None:
    with path.open("wb") as file:
        header = [(name, dtype_to_descr(a.dtype), a.shape) for name, a in arrays.items()]
        file.write(json.dumps(header).encode() + b"\n")
        for array in arrays.values():
            file.write(np.ascontiguousarray(array).reshape(-1).view("u1").data)


def read_sample(path: Path) -> dict[str, Any]:
    """Read a sample file. Raise `ValueError` if the program died while it was being written."""
    with path.open("rb") as file:
        return {
            name: np.fromfile(file, descr_to_dtype(dtype), math.prod(shape)).reshape(shape)
            for name, dtype, shape in json.loads(file.readline())
        }
