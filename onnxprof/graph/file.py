"""Opens an ONNX file without its external weights, or says what the file is instead."""

import contextlib
import functools
import math
import os
import zipfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from onnxprof.errors import InputError
from onnxprof.text import some

# Protocol buffers cannot hold more. Larger models keep their weights in external data.
MAX_MODEL_BYTES = 2**31 - 1
_EXPORT = "Export it with torch.onnx.export, or pass it as --weights with a torchvision name"
_POINTER, MAX_POINTER_BYTES = b"version https://git-lfs", 1024
_OTHER_FORMATS = (
    (0, _POINTER, "a Git LFS pointer, not the model. Run git lfs pull"),
    (0, b"PK\x03\x04", f"a zip archive, such as a PyTorch checkpoint, not ONNX. {_EXPORT}"),
    (0, b"\x80", f"a pickle, such as a PyTorch checkpoint, not ONNX. {_EXPORT}"),
    (8, b'{"', f"a safetensors file, which has weights but no graph. {_EXPORT}"),
    (4, b"ORTM", "in .ort format, which can be profiled but not changed. Give its .onnx file"),
    (4, b"TFL3", "a TensorFlow Lite model. Convert it to ONNX first"),
    (0, b"GGUF", "a GGUF model, not ONNX. Export the original to ONNX"),
    (0, b"\x1f\x8b", "compressed with gzip. Unpack it first"),
    (0, b"<", "a web page, not ONNX. Download the raw file"),
    (0, b"[", "text, not ONNX. If it is a trace, use onnxprof report"),
    (0, b"{", "text, not ONNX. If it is a saved result, use onnxprof report"),
)


def is_ort_format(path: Path) -> bool:
    """Return whether a file is in ONNX Runtime's own format, whatever its name."""
    with contextlib.suppress(OSError), path.open("rb") as file:
        return file.read(8)[4:] == b"ORTM"
    return False


def read_model(path: Path) -> onnx.ModelProto:
    """Read an ONNX file without its external data, or raise an `InputError` that says why not."""
    try:
        with path.open("rb") as file:
            head = file.read(32)
        if not head:
            raise InputError(f"{path} is empty. Export or download the model again.")
        model = onnx.ModelProto()
        if path.stat().st_size <= MAX_MODEL_BYTES:
            model = onnx.load(path, format="protobuf", load_external_data=False)
    except DecodeError:
        pass
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    if model.HasField("graph") and model.graph.output:
        return model
    with contextlib.suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        if inside := [name for name in archive.namelist() if name.lower().endswith(".onnx")]:
            raise InputError(f"{path} is a zip archive that holds {some(inside)}. Unpack it first.")
    for offset, magic, what in _OTHER_FORMATS:
        if head[offset:].startswith(magic):
            raise InputError(f"{path} is {what}.")
    if path.stat().st_size > MAX_MODEL_BYTES:
        raise InputError(f"{path} is over ONNX's limit of 2 GiB. Save it with external data.")
    # Every ONNX writer starts with the IR version, which is field 1.
    if head.startswith(b"\x08"):
        raise InputError(f"{path} is truncated or damaged. Export or download the model again.")
    raise InputError(f"{path} is not an ONNX model. Give an .onnx file or a torchvision name.")


def bodies(node: onnx.NodeProto) -> Iterator[tuple[str, onnx.GraphProto]]:
    """Yield each subgraph of an If, Loop or Scan, with the name of its attribute."""
    for attribute in node.attribute:
        if attribute.type == onnx.AttributeProto.GRAPH:
            yield attribute.name, attribute.g


def graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    """Yield the graph, and then every If, Loop and Scan body inside it."""
    yield graph
    for node in graph.node:
        for _, body in bodies(node):
            yield from graphs(body)


def all_nodes(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    """Return the nodes of a graph and of all the bodies inside it."""
    return [node for scope in graphs(graph) for node in scope.node]


def tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    """Yield every tensor that the model stores, as an initializer or as an attribute."""
    for graph in graphs(model.graph):
        yield from graph.initializer
        for node in graph.node:
            yield from (attribute.t for attribute in node.attribute if attribute.HasField("t"))


def external_sizes(model: onnx.ModelProto, path: Path) -> dict[str, int]:
    """Return each external data location that the model names, with the bytes that it needs."""
    needed: dict[str, int] = {}
    for tensor in tensors(model):
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            entry = {item.key: item.value for item in tensor.external_data}
            end = sum(int(entry[k]) for k in ("offset", "length") if entry.get(k, "").isdigit())
            location = entry.get("location", "")
            needed[location] = max(needed.get(location, 0), end)
    for location in needed:
        if Path(location).is_absolute() or os.path.normpath(location).startswith(".."):
            raise InputError(
                f"{path} names external data outside its own folder ({location}), which ONNX "
                "forbids. Save the model again with its data beside it."
            )
    return needed


def is_lfs_pointer(file: Path) -> bool:
    return file.stat().st_size < MAX_POINTER_BYTES and file.read_bytes().startswith(_POINTER)


def external_files(model: onnx.ModelProto, path: Path) -> dict[str, Path]:
    """Return the file for each external data location, after checking that it is complete."""
    return _complete_files(external_sizes(model, path), path)


def _complete_files(needed: dict[str, int], path: Path) -> dict[str, Path]:
    for location, size in needed.items():
        file = path.parent / location
        if not file.is_file():
            raise InputError(
                f"{path} keeps its weights in {location}, which is missing. "
                "Put that external data file in the model's folder."
            )
        if is_lfs_pointer(file):
            raise InputError(f"{file} is a Git LFS pointer, not the weights. Run git lfs pull.")
        if file.stat().st_size < size:
            raise InputError(
                f"{file} is truncated: it has {file.stat().st_size:,} bytes and the model needs "
                f"{size:,}. Copy that external data file again."
            )
    return {location: path.parent / location for location in needed}


def weight_files(path: Path) -> dict[str, Path]:
    """Check that a model file can be used, and return its external data files by location."""
    if is_ort_format(path):
        return {}
    status = path.stat()
    needed = _cached_external_sizes(path, status.st_ino, status.st_mtime_ns, status.st_size)
    return _complete_files(needed, path)


@functools.lru_cache(maxsize=64)
def _cached_external_sizes(path: Path, *_: int) -> dict[str, int]:
    """Parse a file only once while it is unchanged, since that takes seconds for a large one."""
    return external_sizes(read_model(path), path)


def relocate(model: onnx.ModelProto, locations: dict[str, str]) -> None:
    """Point the model's external data from each old location to the new one."""
    for tensor in tensors(model):
        for item in tensor.external_data:
            if item.key == "location":
                item.value = locations[item.value]


def load_external(model: onnx.ModelProto, folder: Path) -> None:
    """Read the external data into the model. onnx's own loader would refuse hard links."""
    for tensor in tensors(model):
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            entry = onnx.external_data_helper.ExternalDataInfo(tensor)
            with (folder / entry.location).open("rb") as file:
                file.seek(entry.offset or 0)
                tensor.raw_data = file.read(entry.length or -1)
            tensor.ClearField("data_location")
            del tensor.external_data[:]


def densify(model: onnx.ModelProto, path: Path) -> bool:
    """Make sparse initializers dense, as the runtime does, and return whether there were any."""
    scopes = [graph for graph in graphs(model.graph) if graph.sparse_initializer]
    for graph in scopes:
        for sparse in graph.sparse_initializer:
            name = sparse.values.name
            values = onnx.numpy_helper.to_array(sparse.values, str(path.parent))
            indices = onnx.numpy_helper.to_array(sparse.indices, str(path.parent))
            if math.prod(sparse.dims) * values.itemsize > MAX_MODEL_BYTES:
                raise InputError(f"{name} in {path} is over 2 GiB when dense. Split it.")
            dense = np.zeros(sparse.dims, values.dtype)
            flat = indices if indices.ndim == 1 else np.ravel_multi_index(indices.T, dense.shape)
            dense.flat[flat] = values
            graph.initializer.append(onnx.numpy_helper.from_array(dense, name))
        del graph.sparse_initializer[:]
    return bool(scopes)
