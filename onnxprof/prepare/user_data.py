"""Reads the user's own inputs: an `.npz` file, or a folder with a file or a test set for each."""

import itertools
import re
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import msgspec
import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import numpy_helper

from onnxprof.errors import InputError, choices
from onnxprof.measure.machine import available_bytes
from onnxprof.prepare.declared import Declared

# Beside the samples in a folder, this says how many calls each file stands for.
COUNTS_FILE = "onnxprof-counts.json"
MAX_FILES = 10_000
MAX_ENTRIES = 20 * MAX_FILES
# All the samples are held in memory, and may take this share of what is available.
MEMORY_SHARE = 0.5
_TEST_INPUT = re.compile(r"input_(\d+)\.pb", re.IGNORECASE)
_SEQUENCE_ITEM = re.compile(r"(.*)\[\d+\]")
_FORMS = "Give an .npz file, or a folder of .npz files or of test_data_set folders."


@dataclass(frozen=True)
class Data:
    """One file or test set: arrays, or lists of arrays, by input name and in the input's type."""

    name: str
    arrays: dict[str, Any]
    calls: float = 1.0


def _in_order(folder: Path) -> list[Path]:
    """With 2 before 10, and without hidden files such as those that macOS adds."""

    def key(path: Path) -> list[str]:
        return [
            part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", path.name)
        ]

    return sorted((path for path in folder.iterdir() if not path.name.startswith(".")), key=key)


def _walk(folder: Path) -> Iterator[Path]:
    """Samples are often sorted into subfolders, by class or by day."""
    for each in _in_order(folder):
        yield each
        if each.is_dir() and not each.is_symlink():
            yield from _walk(each)


def _test_inputs(folder: Path) -> list[Path]:
    return [file for file in _in_order(folder) if _TEST_INPUT.fullmatch(file.name)]


def _entries(path: Path) -> list[Path]:
    """A file or a folder for each sample."""
    if not path.is_dir() or _test_inputs(path):
        return [path]
    found = list(itertools.islice(_walk(path), MAX_ENTRIES))
    # A model zoo's folder can hold the same samples in both forms.
    entries = [each for each in found if each.is_dir() and _test_inputs(each)] or [
        each for each in found if each.suffix.lower() in (".npz", ".npy")
    ]
    if len(entries) > MAX_FILES or len(found) == MAX_ENTRIES:
        raise InputError(
            f"--inputs {path} is past the limit of {MAX_FILES:,} samples or {MAX_ENTRIES:,} files. "
            "Give a folder with some of them."
        )
    return entries


def input_files(path: Path) -> list[Path]:
    files = [
        f for each in _entries(path) for f in (_test_inputs(each) if each.is_dir() else [each])
    ]
    return files + [path / COUNTS_FILE] * (path / COUNTS_FILE).is_file()


def read_inputs(path: Path, inputs: list[Declared]) -> list[Data]:
    if not (entries := _entries(path)):
        raise InputError(f"--inputs {path} holds no inputs. {_FORMS}")
    counts, found = _counts(path / COUNTS_FILE), []
    room = MEMORY_SHARE * available_bytes()
    for entry in entries:
        arrays = _read(entry, inputs)
        name = entry.name if entry == path else entry.relative_to(path).as_posix()
        found.append(Data(name, arrays, counts.get(name, 1.0)))
        if arrays.keys() != found[0].arrays.keys():
            raise InputError(
                f"{entry} holds {', '.join(arrays)}, but {entries[0].name} holds "
                f"{', '.join(found[0].arrays)}. Give every sample the same inputs."
            )
        room -= sum(getattr(array, "nbytes", 0) for array in arrays.values())
        if room < 0:
            raise InputError(
                f"--inputs {path} takes over half the free memory. Give fewer samples."
            )
    return found


def _counts(path: Path) -> dict[str, float]:
    if not path.is_file():
        return {}
    try:
        positive = dict[str, Annotated[float, msgspec.Meta(gt=0)]]
        return msgspec.json.decode(path.read_bytes(), type=positive)
    except msgspec.DecodeError as error:
        raise InputError(f"{path} is damaged ({error}). Delete it, or record again.") from error


def _read(path: Path, inputs: list[Declared]) -> dict[str, Any]:
    by_name = {each.name: each for each in inputs}
    try:
        data = _read_test_set(path, inputs) if path.is_dir() else _read_archive(path, inputs)
    except (OSError, ValueError, EOFError, TypeError, zipfile.BadZipFile, DecodeError) as error:
        raise InputError(
            f"--inputs {path} is neither an .npz file of plain arrays nor a test_data_set folder. "
            "Save it with numpy.savez(path, NAME=array)."
        ) from error
    if not data:
        raise InputError(f"--inputs {path} holds no inputs. {_FORMS}")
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
    arrays = {"arr_0": loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
    # Arrays that were saved without names are taken in order.
    positional = {f"arr_{index}": each.name for index, each in enumerate(inputs)}
    sequences = {each.name for each in inputs if each.sequence}
    data: dict[str, Any] = {}
    for name, array in arrays.items():
        if (item := _SEQUENCE_ITEM.fullmatch(name)) and item[1] in sequences:
            data.setdefault(item[1], []).append(array)
        else:
            data[positional.get(name, name)] = array
    return data


def _read_test_set(path: Path, inputs: list[Declared]) -> dict[str, Any]:
    names = {each.name for each in inputs}
    data: dict[str, Any] = {}
    for file in _test_inputs(path):
        position = int(_TEST_INPUT.findall(file.name)[0])
        each = inputs[position] if position < len(inputs) else None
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
            converted = (array.astype(str) if text else array).astype(each.dtype, copy=False)
        if text or each.dtype.kind == "f" or np.array_equal(converted, array):
            return converted
    raise InputError(
        f"{each.name} in {path} is {array.dtype}, and its values do not fit the model's "
        f"{each.dtype}. Save it as {each.dtype}."
    )
