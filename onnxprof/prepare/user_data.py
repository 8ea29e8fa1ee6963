"""Reads the user's own inputs: an `.npz` file, or a folder with a file or a test set for each."""

import contextlib
import difflib
import itertools
import re
import zipfile
from collections.abc import Callable, Iterator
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
from onnxprof.text import named

# Beside the samples in a folder, this says how many calls each file stands for.
COUNTS_FILE = "onnxprof-counts.json"
MAX_FILES = 10_000
MAX_ENTRIES = 20 * MAX_FILES
# All the samples are held in memory, and may take this share of what is available.
MEMORY_SHARE = 0.5
_TEST_INPUT = re.compile(r"input_(\d+)\.pb", re.IGNORECASE)
_SEQUENCE_ITEM = re.compile(r"(.*)\[\d+\]")
_MESSAGES: tuple[tuple[Any, Callable[[Any], Any]], ...] = (
    (onnx.TensorProto, numpy_helper.to_array),
    (onnx.SequenceProto, numpy_helper.to_list),
    (
        onnx.OptionalProto,
        lambda proto: (
            numpy_helper.to_optional(proto)
            if proto.HasField("tensor_value") or proto.HasField("sequence_value")
            else None
        ),
    ),
)
_FORMS = "Give an .npz file, or a folder of .npz files or of test_data_set folders."


@dataclass(frozen=True)
class Data:
    """One file or test set: arrays, or lists of arrays, by input name and in the input's type."""

    name: str
    arrays: dict[str, Any]
    calls: float = 1.0
    # The arrays that are no input, such as labels.
    ignored: tuple[str, ...] = ()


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
    entries = (
        [each for each in found if each.is_dir() and _test_inputs(each)]
        or [each for each in found if each.suffix.lower() in (".npz", ".npy")]
        or [each for each in found if each.suffix.lower() == ".pb"]
    )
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
        arrays, ignored = _read(entry, inputs)
        name = entry.name if entry == path else entry.relative_to(path).as_posix()
        found.append(Data(name, arrays, counts.get(name, 1.0), ignored))
        if (arrays.keys() ^ found[0].arrays.keys()) - {x.name for x in inputs if x.optional}:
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


def _read(path: Path, inputs: list[Declared]) -> tuple[dict[str, Any], tuple[str, ...]]:
    by_name = {each.name: each for each in inputs}
    try:
        if path.is_dir() or path.suffix.lower() == ".pb":
            data = _read_test_set(_test_inputs(path) if path.is_dir() else [path], inputs)
        else:
            data = _read_archive(path, inputs)
    except (OSError, ValueError, EOFError, TypeError, zipfile.BadZipFile, DecodeError) as error:
        raise InputError(
            f"--inputs {path} is neither an .npz file of plain arrays nor a test_data_set folder. "
            "Save it with numpy.savez(path, NAME=array)."
        ) from error
    if not data:
        raise InputError(f"--inputs {path} holds no inputs. {_FORMS}")
    missing = [name for name in by_name if name not in data]
    for name in (ignored := tuple(name for name in data if name not in by_name)):
        # A name that is nearly that of a missing input is a slip, and not extra data.
        if len(ignored) == len(data) or difflib.get_close_matches(name, missing):
            raise InputError(
                f"{path} holds {name}, which is not an input. {choices(name, by_name)}"
            )
    return {
        name: [_convert(item, by_name[name], path) for item in value]
        if by_name[name].sequence
        else _with_batch(_convert(value, by_name[name], path), by_name[name])
        for name, value in data.items()
        if name in by_name
    }, ignored


def _with_batch(array: Any, each: Declared) -> Any:
    """One sample is often saved without its batch axis."""
    dims = each.dims or []
    if array.ndim != len(dims) - 1:
        return array
    places = [at for at, dim in enumerate(dims) if isinstance(dim, str) and named(dim, "batch")]
    places += [0] if not isinstance(dims[0], int) or dims[0] == 1 else []
    return np.expand_dims(array, places[0]) if places else array


def _read_archive(path: Path, inputs: list[Declared]) -> dict[str, Any]:
    loaded = np.load(path, allow_pickle=False)
    arrays = {"arr_0": loaded} if isinstance(loaded, np.ndarray) else loaded
    # Arrays that were saved without names are taken in order.
    known = {f"arr_{index}": each.name for index, each in enumerate(inputs)}
    known |= {each.name.lower(): each.name for each in inputs} | {x.name: x.name for x in inputs}
    sequences = {each.name for each in inputs if each.sequence}
    data: dict[str, Any] = {}
    for key in arrays:
        if (item := _SEQUENCE_ITEM.fullmatch(key)) and item[1] in sequences:
            data.setdefault(item[1], []).append(arrays[key])
        elif name := known.get(key) or known.get(key.lower()):
            data[name] = arrays[key]
        else:
            data[key] = None
    return data


def _read_test_set(files: list[Path], inputs: list[Declared]) -> dict[str, Any]:
    """A file's own name for its input counts before its number, which is not always its place."""
    by_name = {each.name: each for each in inputs}
    data: dict[str, Any] = {}
    for file in files:
        position, content = int([*_TEST_INPUT.findall(file.name), 0][0]), file.read_bytes()
        each = inputs[position] if position < len(inputs) else None
        for message, convert in _MESSAGES:
            with contextlib.suppress(DecodeError, ValueError, TypeError, KeyError):
                proto: Any = message.FromString(content)
                own = by_name.get(proto.name, each) if isinstance(proto.name, str) else None
                wanted = {onnx.SequenceProto if own and own.sequence else onnx.TensorProto}
                if message in wanted | ({onnx.OptionalProto} if own and own.optional else set()):
                    if (value := convert(proto)) is not None:
                        data[own.name if own else proto.name or file.name] = value
                    break
        else:
            raise ValueError(file)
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
