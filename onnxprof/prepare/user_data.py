"""Reads the user's own inputs: an `.npz` file, or a folder of ONNX test data."""

import re
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import numpy_helper

from onnxprof.errors import InputError, choices
from onnxprof.prepare.declared import Declared


def input_files(path: Path) -> list[Path]:
    return sorted(path.glob("**/input_*.pb")) if path.is_dir() else [path]


def read_inputs(path: Path, inputs: list[Declared]) -> dict[str, Any]:
    """Arrays, or lists of arrays, by input name and in the input's own type."""
    by_name = {each.name: each for each in inputs}
    try:
        data = _read_folder(path, inputs) if path.is_dir() else _read_archive(path, inputs)
    except InputError:
        raise
    except (OSError, ValueError, EOFError, TypeError, zipfile.BadZipFile, DecodeError) as error:
        raise InputError(
            f"--inputs {path} is neither an .npz file of plain arrays nor a test_data_set folder. "
            "Save it with numpy.savez(path, NAME=array)."
        ) from error
    if not data:
        raise InputError(
            f"--inputs {path} holds no inputs. Give an .npz or a test_data_set folder."
        )
    for name in data:
        if name not in by_name:
            raise InputError(
                f"{path} holds {name}, which is not an input. {choices(name, by_name)}"
            )
    return {
        name: [_convert(item, by_name[name], path) for item in value]
        if by_name[name].sequence
        else _convert(value, by_name[name], path)
        for name, value in data.items()
    }


def _read_archive(path: Path, inputs: list[Declared]) -> dict[str, Any]:
    loaded = np.load(path, allow_pickle=False)
    data = {"arr_0": loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
    # Arrays that were saved without names are taken in order.
    positional = {f"arr_{index}": each.name for index, each in enumerate(inputs)}
    return {positional.get(name, name): array for name, array in data.items()}


def _read_folder(path: Path, inputs: list[Declared]) -> dict[str, Any]:
    if (path / "test_data_set_0").is_dir():
        path = path / "test_data_set_0"
    names = {each.name for each in inputs}
    data: dict[str, Any] = {}
    for file in path.iterdir():
        if not (match := re.fullmatch(r"input_(\d+)\.pb", file.name)):
            continue
        each = inputs[int(match[1])] if int(match[1]) < len(inputs) else None
        if each and each.sequence:
            data[each.name] = numpy_helper.to_list(onnx.SequenceProto.FromString(file.read_bytes()))
        else:
            tensor = onnx.TensorProto.FromString(file.read_bytes())
            name = tensor.name if tensor.name in names or not each else each.name
            data[name or file.name] = numpy_helper.to_array(tensor)
    return data


def _convert(array: Any, each: Declared, path: Path) -> Any:
    """numpy's defaults, float64 and int64, are rarely what a model declares."""
    text = array.dtype.kind in "OUS"
    if text == (each.dtype.kind == "O"):
        with np.errstate(all="ignore"):
            converted = (array.astype(str) if text else array).astype(each.dtype)
        if text or each.dtype.kind == "f" or np.array_equal(converted, array):
            return converted
    raise InputError(
        f"{each.name} in {path} is {array.dtype}, and its values do not fit the model's "
        f"{each.dtype}. Save it as {each.dtype}."
    )
