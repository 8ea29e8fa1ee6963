"""Saves and loads inputs and outputs as `.npz` files, to pass them between processes.

A tensor is stored under `tensor NAME`, and item I of a sequence under `I NAME`. A long vector that
repeats one number is stored as that number, under `LENGTHx NAME`. A map is an array of records,
with the fields `key` and `value`.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np


def save_arrays(path: Path | str, values: Mapping[str, Any]) -> None:
    flat: dict[str, Any] = {}
    for name, value in values.items():
        if isinstance(value := storable(value), list):
            flat |= {f"{index} {name}": item for index, item in enumerate(value)}
        elif value is not None and value.strides == (0,) and len(value) > 1:
            flat[f"{len(value)}x {name}"] = value[:1]
        elif value is not None:
            flat[f"tensor {name}"] = value
    np.savez(path, **flat)


def load_arrays(path: Path | str) -> dict[str, Any]:
    values: dict[str, Any] = {}
    with np.load(path) as file:
        for key in file.files:
            position, name = key.split(" ", 1)
            array = file[key]
            array = array.astype(object) if array.dtype.kind == "U" else array
            if array.dtype.names:
                values[name] = dict(array.tolist())
            elif position == "tensor":
                values[name] = array
            elif position.endswith("x"):
                values[name] = array.repeat(int(position[:-1]))
            else:
                values.setdefault(name, []).append(array)
    return values


def as_records(entries: Mapping[Any, Any]) -> Any:
    columns = [list(entries), list(entries.values())]
    return np.asarray(np.rec.fromarrays(columns, formats=None, names="key,value"))


def storable(value: Any) -> Any:
    """Convert an input or output to what `.npz` can hold: an array, a list of arrays, or None."""
    if isinstance(value, list) and value and isinstance(value[0], dict):
        # A sequence of maps, as classifiers return, is a table with a row for each sample.
        return np.asarray([list(row.values()) for row in value])
    if isinstance(value, dict):
        return as_records(value)
    if value is None or isinstance(value, list):
        return value and [storable(np.asarray(item)) for item in value]
    array = np.asarray(value)
    return array.astype(str) if array.dtype.kind == "O" else array
