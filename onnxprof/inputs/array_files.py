"""Reads numpy's and ONNX's files of arrays, and gives an array its input's type."""

import contextlib
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import numpy_helper

from onnxprof.errors import InputError
from onnxprof.graph.file import is_lfs_pointer
from onnxprof.inputs.declared import Declared
from onnxprof.inputs.file_types import is_supported, unsupported_file

_SEQUENCE_ITEM = re.compile(r"(.*)\[\d+\]")
_DAMAGE = (OSError, ValueError, EOFError, TypeError, KeyError, NotImplementedError)
OBJECTS = (
    "holds Python objects, which are never loaded. Save text as array.astype(str), and arrays of "
    "different shapes in a file each"
)


@contextlib.contextmanager
def reading(path: Path, form: str) -> Iterator[None]:
    """Turn a failure to read a file into a message. `form` says what it should have been."""
    if is_lfs_pointer(path):
        raise InputError(f"{path} is a Git LFS pointer, not the data. Run git lfs pull.")
    try:
        yield
    except InputError:
        raise
    except (*_DAMAGE, zipfile.BadZipFile, zlib.error, DecodeError) as error:
        if not is_supported(path):
            raise InputError(unsupported_file(path)) from error
        raise InputError(f"{path} is damaged, or is not {form}.") from error


def _numpy(path: Path) -> Any:
    return reading(
        path, "an .npz or .npy file. Copy it again, or save it with numpy.savez(path, NAME=array)"
    )


def _unless_objects(load: Callable[[], Any]) -> Any:
    """None for an array that only pickle could read."""
    try:
        return load()
    except ValueError as error:
        if "Object arrays" not in str(error):
            raise
        return None


def has_one_array(path: Path) -> bool:
    """Whether it holds a single array, without a name that numpy gave it a key for."""
    if path.suffix.lower() in (".npy", ".pb"):
        return True
    with _numpy(path):
        if not zipfile.is_zipfile(path):
            return True
        with zipfile.ZipFile(path) as archive:
            return archive.namelist() == ["arr_0.npy"]


def read_archive(path: Path, inputs: list[Declared]) -> dict[str, Any]:
    """By input name where a key is one, in any letter case. Keyless arrays are taken in order."""
    known = {f"arr_{index}": each.name for index, each in enumerate(inputs)}
    known |= {each.name.lower(): each.name for each in inputs} | {x.name: x.name for x in inputs}
    sequences = {each.name for each in inputs if each.sequence}
    data: dict[str, Any] = {}
    with _numpy(path), np.load(path, allow_pickle=False) as arrays:
        for key in arrays:
            array = _unless_objects(lambda key=key: arrays[key])  # type: ignore[misc]
            name = known.get(key) or known.get(key.lower(), key)
            if (item := _SEQUENCE_ITEM.fullmatch(key)) and item[1] in sequences:
                data.setdefault(item[1], []).append(array)
            else:
                data[key if name in arrays else name] = array
    return data


def own_name(path: Path) -> str:
    """What an ONNX file of a tensor, a sequence or an optional value calls it."""
    for message in (onnx.TensorProto, onnx.SequenceProto) if path.suffix.lower() == ".pb" else ():
        with contextlib.suppress(DecodeError):
            if isinstance(name := message.FromString(path.read_bytes()).name, str) and name:
                return name
    return ""


def read_array(path: Path, declared: Declared | None) -> Any:
    """None for Python objects, and for an optional value that is absent."""
    if path.suffix.lower() != ".pb":
        with _numpy(path), path.open("rb") as file:
            loaded = _unless_objects(lambda: np.load(file, allow_pickle=False))
            is_archive = isinstance(loaded, np.lib.npyio.NpzFile)
            return _unless_objects(lambda: loaded["arr_0"]) if is_archive else loaded
    with reading(path, "an ONNX tensor. Copy it again, or save it with onnx.save_tensor"):
        content = path.read_bytes()
        try:
            if declared and declared.sequence:
                return numpy_helper.to_list(onnx.SequenceProto.FromString(content))
            return numpy_helper.to_array(onnx.TensorProto.FromString(content))
        except (*_DAMAGE, DecodeError):
            if not (declared and declared.optional):
                raise
        optional = onnx.OptionalProto.FromString(content)
        is_there = optional.HasField("tensor_value") or optional.HasField("sequence_value")
        return numpy_helper.to_optional(optional) if is_there else None


def converted(array: Any, each: Declared, path: Path) -> Any:
    """numpy's defaults, float64 and int64, are rarely what a model declares."""

    def refusal(problem: str) -> InputError:
        return InputError(f"{each.name} in {path} {problem}.")

    if not isinstance(array, np.ndarray):
        raise refusal(OBJECTS)
    if array.dtype.names:
        raise refusal(
            f"is a structured array, with the fields {', '.join(array.dtype.names)}. Save each "
            "input as a plain array"
        )
    if array.dtype == ml_dtypes.bfloat16:
        array = array.astype(np.float32)
    if array.dtype.kind == "V":
        raise refusal("is raw bytes, which is how numpy saves bfloat16. Save it as float32")
    if each.dtype.kind == "O" and array.dtype.kind in "OUS":
        try:
            return np.frompyfunc(_text, 1, 1)(array.reshape(-1)).reshape(array.shape)
        except UnicodeDecodeError:
            raise refusal("holds bytes that are not UTF-8. Decode them first") from None
    if each.dtype.kind != "O" and array.dtype.kind in "fiub":
        with np.errstate(all="ignore"):
            result = array.astype(each.dtype, copy=False)
        overflows = (np.isinf(result) & np.isfinite(array)).any()
        if not overflows if each.dtype.kind == "f" else np.array_equal(result, array):
            return result
        if overflows:
            raise refusal(
                f"has values up to {np.abs(array[np.isfinite(array)]).max():g}, too large for the "
                f"model's {each.dtype}. Scale them as the model expects, or clip them"
            )
    wanted = "str" if each.dtype.kind == "O" else each.dtype
    raise refusal(
        f"is {array.dtype}, and its values do not fit the model's {wanted}. Save it as {wanted}"
    )


def _text(value: Any) -> str:
    return value.decode() if isinstance(value, bytes) else str(value)
