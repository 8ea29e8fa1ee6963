"""Infers the types and shapes of a model's tensors."""

import contextlib
import copy
from collections.abc import Iterator, Mapping

import onnx
from onnx import helper, shape_inference

from onnxprof.graph.file import graphs
from onnxprof.graph.graph import Tensor, type_name

# An element type, and a shape in which -1 is a free size. The shape is None if the rank is unknown.
Type = tuple[str, list[int] | None]


def shape_of(types: Mapping[str, Type], name: str) -> list[int] | None:
    """Return a tensor's shape, in which -1 is a free size, or None if its rank is unknown."""
    return types[name][1] if name in types else None


def infer_shapes(
    outline: onnx.ModelProto,
    inputs: Mapping[str, list[int]],
    seen: Mapping[str, Tensor] | None = None,
) -> dict[str, Tensor]:
    """Infer tensor shapes from these input shapes, and return those that are fully known.

    `seen` has shapes that were observed in a real run, which fill the gaps in inference.
    """
    model, seen = copy.deepcopy(outline), seen or {}
    for value in model.graph.input:
        if value.name in inputs and value.type.HasField("tensor_type"):
            element_type = value.type.tensor_type.elem_type
            value.type.CopyFrom(helper.make_tensor_type_proto(element_type, inputs[value.name]))
    for graph in graphs(model.graph):
        forget_shapes(graph)
        results = {value.name for value in graph.output}
        for name in (name for node in graph.node for name in node.output):
            if name in seen and name not in results:
                kind = getattr(onnx.TensorProto, seen[name][0].upper(), 0)
                graph.value_info.append(helper.make_tensor_value_info(name, kind, seen[name][1]))
    with contextlib.suppress(shape_inference.InferenceError, onnx.checker.ValidationError):
        model = shape_inference.infer_shapes(model, data_prop=True)
    shapes = {
        name: (kind, shape)
        for name, (kind, shape) in _declared(model)
        if shape is not None and min(shape, default=0) >= 0
    }
    return shapes | dict(seen)


def forget_shapes(graph: onnx.GraphProto) -> None:
    """Drop the stored shapes of intermediate tensors and outputs, which may not fit new inputs."""
    del graph.value_info[:]
    for value in graph.output:
        if value.type.HasField("tensor_type"):
            value.type.tensor_type.ClearField("shape")


def infer_types(outline: onnx.ModelProto) -> dict[str, Type]:
    """Return the types and shapes that hold for any inputs. Unknown tensors are left out."""
    with contextlib.suppress(shape_inference.InferenceError, onnx.checker.ValidationError):
        outline = shape_inference.infer_shapes(outline)
    return dict(_declared(outline))


def _declared(model: onnx.ModelProto) -> Iterator[tuple[str, Type]]:
    """Yield the name, type and shape of every tensor for which the model declares a type."""
    for graph in graphs(model.graph):
        for value in (*graph.input, *graph.value_info, *graph.output):
            if (tensor := value.type.tensor_type).elem_type:
                sizes = [d.dim_value if d.HasField("dim_value") else -1 for d in tensor.shape.dim]
                shape = sizes if tensor.HasField("shape") else None
                yield value.name, (type_name(tensor.elem_type), shape)
        yield from ((t.name, (type_name(t.data_type), list(t.dims))) for t in graph.initializer)


def sure_types(outline: onnx.ModelProto) -> dict[str, Type]:
    """Infer types and shapes, ignoring the sizes stored for intermediate tensors and outputs.

    Those sizes are stale if an input's dimension was made dynamic after the export.
    """
    model = copy.deepcopy(outline)
    for graph in graphs(model.graph):
        for value in (*graph.value_info, *graph.output):
            for dim in value.type.tensor_type.shape.dim:
                dim.Clear()
    return infer_types(model)
