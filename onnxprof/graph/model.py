"""Opens a model so that workers can load it. The user's file is only ever read."""

import copy
import os
import tempfile
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx

from onnxprof.graph import file as onnx_file
from onnxprof.graph.functions import inline_functions
from onnxprof.graph.graph import Graph, is_small, read_graph, sort_nodes, tensor_bytes, type_name
from onnxprof.graph.names import name_nodes, name_tensors
from onnxprof.graph.source_lines import saved_lines

PRECISIONS = {"float": "fp32", "float16": "fp16", "double": "fp64", "bfloat16": "bf16"}
INTEGER_OPS = frozenset(
    "QuantizeLinear DynamicQuantizeLinear QLinearConv QLinearMatMul ConvInteger MatMulInteger "
    "QGemm MatMulIntegerToFloat DynamicQuantizeMatMul DynamicQuantizeLSTM QAttention".split()
)


@dataclass(frozen=True)
class Model:
    """A model file that workers can load, with its graph but without its weights' values."""

    name: str
    # The file that it was opened from, and the one that workers load: the same, or a named copy.
    source: Path
    path: Path
    # Where a copy's external data is.
    data_folder: Path | None
    external: dict[str, Path]
    graph: Graph
    # The model without its weights' values.
    outline: onnx.ModelProto

    @property
    def weight_bytes(self) -> int:
        return sum(map(tensor_bytes, self.graph.constants.values()))

    @property
    def precision(self) -> str:
        """Return the file's precision, judged by its operators and then by its weights."""
        ops = {node.op for node in self.graph.nodes}
        if ops & INTEGER_OPS:
            return "int8"
        if "MatMulNBits" in ops:
            bits = (n.attributes.get("bits", 4) for n in self.graph.nodes if n.op == "MatMulNBits")
            return f"int{next(bits)}"
        sizes: Counter[str] = Counter()
        for tensor in self.graph.constants.values():
            sizes[tensor[0]] += tensor_bytes(tensor) * (tensor[0] in PRECISIONS)
        # A model without weights goes by its inputs.
        sizes.update(type_name(v.type.tensor_type.elem_type) for v in self.outline.graph.input)
        return PRECISIONS[max(PRECISIONS, key=sizes.__getitem__)]

    @property
    def loads_as_given(self) -> bool:
        """Return whether the runtime can load the original file, and not only onnxprof's copy.

        It cannot if layer names repeat, or if an external data file is a symlink.
        """
        names = [node.name for node in self.graph.nodes if node.key != node.name]
        linked = any(file.is_symlink() for file in self.external.values())
        return not linked and not any("#" in name for name in names)

    def metadata(self, key: str) -> str:
        return next((item.value for item in self.outline.metadata_props if item.key == key), "")


def open_model(
    path: Path, name: str, scratch: Path, edit: Callable[[onnx.ModelProto], None] | None = None
) -> Model:
    """Open an ONNX file as a `Model`, inlining its functions and naming any unnamed layers.

    `edit` may change the `ModelProto` further. A changed model is saved as a copy in `scratch`.
    """
    original = onnx_file.read_model(path)
    proto = inline_functions(original)
    external = onnx_file.external_files(proto, path)
    sparse = onnx_file.densify(proto, path)
    shown = name_nodes(proto.graph)
    renamed = name_tensors(proto.graph)
    if edit:
        edit(proto)
    run_path, data_folder = path.absolute(), None
    linked = any(file.is_symlink() for file in external.values())
    if shown or renamed or edit or linked or sparse or proto is not original:
        run_path, data_folder = _write_copy(proto, external, scratch)
    outline = _emptied(proto)
    sort_nodes(outline.graph)
    graph = read_graph(outline, shown, saved_lines(path))
    return Model(name, path, run_path, data_folder, external, graph, outline)


def without_weights(proto: onnx.ModelProto) -> onnx.ModelProto:
    """Return a copy of a model in which the large tensors have no values."""
    return _emptied(copy.deepcopy(proto))


def _emptied(proto: onnx.ModelProto) -> onnx.ModelProto:
    for tensor in onnx_file.tensors(proto):
        if not is_small(tensor):
            for values in ("raw_data", "float_data", "double_data", "int32_data", "int64_data"):
                tensor.ClearField(values)
    # Parsing it again is what frees the weights' memory.
    return onnx.ModelProto.FromString(proto.SerializeToString())


def _write_copy(
    proto: onnx.ModelProto, external: dict[str, Path], scratch: Path
) -> tuple[Path, Path | None]:
    """Save a copy that shares the original's external data, and return its path and data folder."""
    path = Path(tempfile.mkdtemp(dir=scratch)) / "model.onnx"
    data_folder = None
    if external:
        real = {location: file.resolve() for location, file in external.items()}
        data_folder = Path(os.path.commonpath([file.parent for file in real.values()]))
        moved = {old: file.relative_to(data_folder).as_posix() for old, file in real.items()}
        onnx_file.relocate(proto, moved)
        # New runtimes are told the folder and refuse links. Old ones follow links, and only those.
        for location in set(moved.values()) if os.name == "posix" else ():
            (path.parent / location).parent.mkdir(parents=True, exist_ok=True)
            (path.parent / location).symlink_to(data_folder / location)
    path.write_bytes(proto.SerializeToString())
    return path, data_folder


def load_whole(model: Model) -> onnx.ModelProto:
    """Load a model as a `ModelProto` with all its weights and its original layer names."""
    return read_whole(**load_arguments(model))


def load_arguments(model: Model) -> dict[str, Any]:
    """Return keyword arguments with which another process can load the model by `read_whole`."""
    return {
        "path": str(model.path),
        "data_folder": str(model.data_folder or model.path.parent),
        "names": {node.key: node.name for node in model.graph.nodes if node.key != node.name},
    }


def read_whole(path: str, data_folder: str, names: dict[str, str]) -> onnx.ModelProto:
    proto = onnx_file.read_model(Path(path))
    onnx_file.load_external(proto, Path(data_folder))
    for node in onnx_file.all_nodes(proto.graph):
        node.name = names.get(node.name, node.name)
    return proto


def drop_inputs(model: onnx.ModelProto, names: set[str]) -> None:
    """Remove the initializers `names` from the graph's inputs.

    The IR version is raised to at least 4, since older ones need every initializer to be an input.
    """
    inputs = [value for value in model.graph.input if value.name not in names]
    del model.graph.input[:]
    model.graph.input.extend(inputs)
    model.ir_version = max(model.ir_version, 4)


def save_whole(proto: onnx.ModelProto, path: Path) -> list[Path]:
    """Save a model, with its weights in `PATH.data` if one file cannot hold them."""
    weight_bytes = sum(len(tensor.raw_data) for tensor in onnx_file.tensors(proto))
    data = path.with_name(path.name + ".data")
    large = weight_bytes > 1.9e9
    onnx.save(proto, path, format="protobuf", save_as_external_data=large, location=data.name)
    return [data, path] if large else [path]
