"""Opens an ONNX file without its external weights, or says what the file is instead."""

import contextlib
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
_IMPOSTORS = (
    (0, _POINTER, "a Git LFS pointer, not the model. Run git lfs pull"),
    (0, b"PK\x03\x04", f"a zip archive, such as a PyTorch checkpoint, not ONNX. {_EXPORT}"),
    (0, b"\x80", f"a pickle, such as a PyTorch checkpoint, not ONNX. {_EXPORT}"),
    (8, b'{"', f"a safetensors file, which has weights but no graph. {_EXPORT}"),
    (4, b"ORTM", "in ONNX Runtime's .ort format. Give the .onnx file that it was made from"),
    (4, b"TFL3", "a TensorFlow Lite model. Convert it to ONNX first"),
    (0, b"GGUF", "a GGUF model, not ONNX. Export the original to ONNX"),
    (0, b"\x1f\x8b", "compressed with gzip. Unpack it first"),
    (0, b"<", "a web page, not ONNX. Download the raw file"),
    (0, b"[", "text, not ONNX. If it is a trace, use onnxprof report"),
    (0, b"{", "text, not ONNX. If it is a saved result, use onnxprof report"),
)


def read_model(path: Path) -> onnx.ModelProto:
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
    for offset, magic, what in _IMPOSTORS:
        if head[offset:].startswith(magic):
            raise InputError(f"{path} is {what}.")
    if path.stat().st_size > MAX_MODEL_BYTES:
        raise InputError(f"{path} is over ONNX's limit of 2 GiB. Save it with external data.")
    # Every ONNX writer starts with the IR version, which is field 1.
    if head.startswith(b"\x08"):
        raise InputError(f"{path} is truncated or damaged. Export or download the model again.")
    raise InputError(f"{path} is not an ONNX model. Give an .onnx file or a torchvision name.")


def bodies(node: onnx.NodeProto) -> Iterator[tuple[str, onnx.GraphProto]]:
    for attribute in node.attribute:
        if attribute.type == onnx.AttributeProto.GRAPH:
            yield attribute.name, attribute.g


def graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    """The graph, then every If, Loop and Scan body inside it."""
    yield graph
    for node in graph.node:
        for _, body in bodies(node):
            yield from graphs(body)


def tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    for graph in graphs(model.graph):
        yield from graph.initializer
        for node in graph.node:
            yield from (each.t for each in node.attribute if each.HasField("t"))


def external_sizes(model: onnx.ModelProto, path: Path) -> dict[str, int]:
    """Each external data location that the model names, and the bytes that it must have."""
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
    """Each external data location that the model names, and the file that it is."""
    needed = external_sizes(model, path)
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


def relocate(model: onnx.ModelProto, locations: dict[str, str]) -> None:
    for tensor in tensors(model):
        for item in tensor.external_data:
            if item.key == "location":
                item.value = locations[item.value]


def load_external(model: onnx.ModelProto, folder: Path) -> None:
    """onnx's own loader refuses hard links, which caches and `cp -l` make."""
    for tensor in tensors(model):
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            entry = onnx.external_data_helper.ExternalDataInfo(tensor)
            with (folder / entry.location).open("rb") as file:
                file.seek(entry.offset or 0)
                tensor.raw_data = file.read(entry.length or -1)
            tensor.ClearField("data_location")
            del tensor.external_data[:]


def densify(model: onnx.ModelProto, path: Path) -> bool:
    """Write out sparse initializers, as the runtime does when it loads. Says if there were any."""
    sparse_weights = [
        (graph, each) for graph in graphs(model.graph) for each in graph.sparse_initializer
    ]
    for graph, sparse in sparse_weights:
        values, places = (
            onnx.numpy_helper.to_array(t, str(path.parent)) for t in (sparse.values, sparse.indices)
        )
        if math.prod(sparse.dims) * values.itemsize > MAX_MODEL_BYTES:
            raise InputError(f"{sparse.values.name} in {path} is over 2 GiB when dense. Split it.")
        dense = np.zeros(sparse.dims, values.dtype)
        dense.flat[places if places.ndim == 1 else np.ravel_multi_index(places.T, dense.shape)] = (
            values
        )
        graph.initializer.append(onnx.numpy_helper.from_array(dense, sparse.values.name))
    for graph, _ in sparse_weights:
        del graph.sparse_initializer[:]
    return bool(sparse_weights)
