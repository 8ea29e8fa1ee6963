"""The shape of every tensor, given the shapes of the inputs."""

import contextlib
from collections.abc import Mapping

import onnx
from onnx import helper, shape_inference

from onnxprof.graph.file import graphs
from onnxprof.graph.graph import Tensor, type_name

# An element type, and a shape in which -1 is a free size. The shape is None if the rank is unknown.
Type = tuple[str, list[int] | None]


def infer_shapes(
    outline: onnx.ModelProto,
    inputs: Mapping[str, list[int]],
    seen: Mapping[str, Tensor] | None = None,
) -> dict[str, Tensor]:
    """Fully known shapes only. `seen` are shapes from a real run, which carry inference further."""
    model = onnx.ModelProto()
    model.CopyFrom(outline)
    seen = seen or {}
    for value in model.graph.input:
        if value.name in inputs and value.type.HasField("tensor_type"):
            element_type = value.type.tensor_type.elem_type
            value.type.CopyFrom(helper.make_tensor_type_proto(element_type, inputs[value.name]))
    for graph in graphs(model.graph):
        forget_shapes(graph)
        results = {value.name for value in graph.output}
        graph.value_info.extend(
            helper.make_tensor_value_info(
                name, getattr(onnx.TensorProto, seen[name][0].upper(), 0), seen[name][1]
            )
            for node in graph.node
            for name in node.output
            if name in seen and name not in results
        )
    with contextlib.suppress(shape_inference.InferenceError, onnx.checker.ValidationError):
        model = shape_inference.infer_shapes(model, data_prop=True)
    shapes: dict[str, Tensor] = {}
    for graph in graphs(model.graph):
        for value in (*graph.input, *graph.value_info, *graph.output):
            tensor = value.type.tensor_type
            sizes = _sizes(tensor)
            if tensor.HasField("shape") and min(sizes, default=0) >= 0:
                shapes[value.name] = (type_name(tensor.elem_type), sizes)
        shapes |= {t.name: (type_name(t.data_type), list(t.dims)) for t in graph.initializer}
    return shapes | dict(seen)


def forget_shapes(graph: onnx.GraphProto) -> None:
    """Drop the shapes that the exporter recorded for results, which hold for its inputs only."""
    del graph.value_info[:]
    for value in graph.output:
        if value.type.HasField("tensor_type"):
            value.type.tensor_type.ClearField("shape")


def infer_types(outline: onnx.ModelProto) -> dict[str, Type]:
    """What holds for any inputs. A tensor of which nothing is known is left out."""
    with contextlib.suppress(shape_inference.InferenceError, onnx.checker.ValidationError):
        outline = shape_inference.infer_shapes(outline)
    types: dict[str, Type] = {}
    for graph in graphs(outline.graph):
        for value in (*graph.input, *graph.value_info, *graph.output):
            if (tensor := value.type.tensor_type).elem_type:
                known = tensor.HasField("shape")
                types[value.name] = (type_name(tensor.elem_type), _sizes(tensor) if known else None)
        types |= {t.name: (type_name(t.data_type), list(t.dims)) for t in graph.initializer}
    return types


def sure_types(outline: onnx.ModelProto) -> dict[str, Type]:
    """The same without the exporter's sizes, which are stale where an input was freed later."""
    model = onnx.ModelProto()
    model.CopyFrom(outline)
    for graph in graphs(model.graph):
        for value in (*graph.value_info, *graph.output):
            for dim in value.type.tensor_type.shape.dim:
                dim.Clear()
    return infer_types(model)


def _sizes(tensor: onnx.TypeProto.Tensor) -> list[int]:
    return [dim.dim_value if dim.HasField("dim_value") else -1 for dim in tensor.shape.dim]
