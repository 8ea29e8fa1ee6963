"""Reads the shapes of a model's convolutions and MatMuls."""

from collections.abc import Mapping
from math import prod

from onnxprof.graph.graph import Graph, Node, Tensor
from onnxprof.profiler.opbench.shapes import Convolution, Entry, MatMulShape, Shape, Sizes
from onnxprof.results.case import Case

# The input that holds each operator's second operand.
_SECOND = {"Conv": 1, "ConvInteger": 1, "QLinearConv": 3, "FusedConv": 1, "ConvTranspose": 1}
_SECOND |= {"MatMul": 1, "Gemm": 1, "MatMulInteger": 1, "QLinearMatMul": 3}


def suite_name(case: Case) -> str:
    return " ".join(filter(None, [case.model, case.phase, case.size, *case.dim_sizes]))


def extract_entries(
    name: str, graph: Graph, layers: list[Node], shapes: Mapping[str, Tensor], batch: int
) -> list[Entry]:
    """Return one benchmark `Entry` for each distinct shape and type among a model's `layers`.

    An entry is named after the first layer that has its shape.
    """
    entries: dict[object, Entry] = {}
    for layer in layers:
        shape = _shape(graph, layer, shapes, batch)
        dtype = _dtype(graph, layer, shapes)
        new = Entry(name, layer.name, shape, batch=batch, dtype=dtype)
        entries.setdefault((shape or layer.op, dtype), new).layers.append(layer.name)
    return list(entries.values())


def _dtype(graph: Graph, layer: Node, shapes: Mapping[str, Tensor]) -> str:
    feeding = [graph.producer[name].op for name in layer.inputs[:2] if name in graph.producer]
    if layer.op.startswith("QLinear") or feeding == ["DequantizeLinear"] * 2:
        return "int8"
    if layer.op.endswith("Integer"):
        return "int8-int32"
    return "fp16" if shapes.get(layer.inputs[0], [""])[0] == "float16" else "fp32"


def _shape(graph: Graph, layer: Node, shapes: Mapping[str, Tensor], batch: int) -> Shape | None:
    if layer.op not in _SECOND:
        return None
    names = (layer.inputs[0], layer.inputs[_SECOND[layer.op]], layer.outputs[0])
    if not all(name in shapes and prod(shapes[name][1]) for name in names):
        return None
    first, second, result = (tuple(shapes[name][1]) for name in names)
    if "Conv" in layer.op:
        return _convolution(layer, first, second, result)
    left = first[::-1] if layer.attributes.get("transA") else first
    right = second[::-1] if layer.attributes.get("transB") else second
    left, right = (1, *left) if len(left) == 1 else left, (*right, 1) if len(right) == 1 else right
    return MatMulShape(batch, left, right, names[1] in graph.static)


def _convolution(layer: Node, data: Sizes, weight: Sizes, result: Sizes) -> Convolution | None:
    transposed = layer.op == "ConvTranspose"
    data, result = (result, data) if transposed else (data, result)
    axes, attributes = len(data) - 2, layer.attributes
    stride = tuple(attributes.get("strides", [1] * axes))
    dilation = tuple(attributes.get("dilations", [1] * axes))
    pads = tuple(attributes.get("pads", [0] * 2 * axes))
    if (mode := attributes.get("auto_pad", "")).startswith("SAME"):
        per_axis = zip(result[2:], stride, dilation, weight[2:], data[2:], strict=True)
        totals = [max((out - 1) * s + d * (k - 1) + 1 - size, 0) for out, s, d, k, size in per_axis]
        less, more = [total // 2 for total in totals], [total - total // 2 for total in totals]
        pads = (*less, *more) if mode == "SAME_UPPER" else (*more, *less)
    steps = stride, pads, dilation, attributes.get("group", 1)
    shape = Convolution(data[0], data[1], result[1], data[2:], weight[2:], *steps, transposed)
    return shape if shape.output == result else None
