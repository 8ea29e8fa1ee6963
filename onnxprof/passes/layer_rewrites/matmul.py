"""Write a layer as a MatMul.

Finds: Sums, distances, resizes and transforms that are linear in their input.
Why it is slow: MatMul has the runtime's best-tuned kernel, and these layers do not.
Example: ReduceMean -> MatMul with a row of ones, Div.
"""

from typing import Any

import numpy as np

from onnxprof.graph.graph import Node
from onnxprof.passes.base import require
from onnxprof.passes.layer_rewrites.layer import Layer, layer_rewrite, passes_in
from onnxprof.profiler.model_context import made_by

# A matrix for a transform grows with the square of its length.
LONGEST = 4096


def _outer(layer: Layer, a: str, b: str) -> tuple[list[str], list[int]]:
    """Rearrange `a` and `b` so that one MatMul computes the broadcast `(a * b).sum(-1)`.

    Return the two MatMul operands, and the permutation that puts the result's axes back in order.
    """
    rank = layer.rank
    require(layer.axes == [rank - 1] and rank > 2 and layer.dtype.kind == "f")
    shapes = [[1] * (rank - layer.seen[x].ndim) + layer.declared(x) for x in (a, b)]
    require(all(layer.seen[x].shape[-1:] == layer.seen[layer.x].shape[-1:] for x in (a, b)))
    rows, columns = (
        [axis for axis in range(rank - 1) if other[axis] == 1 != own[axis]]
        for own, other in (shapes, shapes[::-1])
    )
    require(rows and columns)
    rest = [axis for axis in range(rank - 1) if axis not in (rows[-1], columns[-1])]
    orders = [*rest, columns[-1], rows[-1], rank - 1], [*rest, rows[-1], rank - 1, columns[-1]]
    full = (layer.unsqueeze(x, *range(rank - layer.seen[x].ndim)) for x in (a, b))
    matrices = [layer.squeeze(x, len(rest)) for x in map(layer.transpose, full, orders)]
    return matrices, np.argsort([*rest, rows[-1], columns[-1]]).tolist()


def _squared(layer: Layer, node: Node | None) -> Node | None:
    """If `node` computes `x * x` or `x ** 2`, return the layer that produces `x`, or else None."""
    if not node or node.op not in ("Mul", "Pow"):
        return None
    power = layer.graph.small_values.get(node.inputs[1], np.zeros(()))
    is_square = node.inputs[0] == node.inputs[1] if node.op == "Mul" else power.tolist() in (2, [2])
    return layer.graph.producer.get(node.inputs[0]) if is_square else None


@layer_rewrite(
    "ReduceSum ReduceSumSquare ReduceL2",
    "as a MatMul, without the broadcast before it",
    lambda g, n: made_by(g, n.inputs[0], "Mul", "Sub", "Pow"),
    absorbs=("Mul", "Sub", "Pow"),
)
def broadcast_as_product(layer: Layer) -> str:
    """Compute pairwise distances or dot products without broadcasting. Sub, ReduceL2 -> MatMul."""
    producer = layer.graph.producer[layer.x]
    difference = _squared(layer, producer) if layer.op == "ReduceSum" else producer
    if difference and difference.op == "Sub":
        require(layer.dtype == np.float32)
        matrices, order = _outer(layer, *difference.inputs)
        # Near points lose their digits to the subtraction, so it is done with twice as many.
        a, b = (layer.cast(x, np.float64) for x in matrices)
        rows = layer.reduce("ReduceSumSquare", a, [-1], 1)
        columns = layer.reduce("ReduceSumSquare", b, [-2], 1)
        # The squares are raised by more than the sum can lose, so that it is never below 0.
        terms = layer.cast(layer.sizes(a, -1), np.float64)
        margin = layer("Add", layer("Mul", terms, 4 * np.finfo(np.float64).eps), np.float64(1))
        rows, columns = (layer("Mul", x, margin) for x in (rows, columns))
        a = layer("Concat", a, rows, _ones(layer, rows), axis=-1)
        b = layer("Mul", b, np.float64(-2))
        b = layer("Concat", b, _ones(layer, columns), columns, axis=-2)
        y = layer.cast(layer("MatMul", a, b), layer.dtype)
    else:
        require(producer.op == "Mul" and layer.op == "ReduceSum")
        matrices, order = _outer(layer, *producer.inputs)
        y = layer("MatMul", *matrices)
    y = layer.transpose(layer("Sqrt", y) if layer.op == "ReduceL2" else y, order)
    return layer.unsqueeze(y, -1) if layer["keepdims", 1] else y


def _ones(layer: Layer, like: str) -> str:
    return layer("Expand", np.float64(1), layer("Shape", like))


@layer_rewrite("ReduceSum ReduceMean", "as a MatMul with a row of ones")
def sum_as_product(layer: Layer) -> str:
    """Write a sum or a mean as a MatMul with a row of ones. ReduceMean -> MatMul, Div."""
    axes, x = layer.axes, layer.x
    require(layer.dtype == np.float32 and axes == list(range(axes[0], axes[-1] + 1)))
    layer.only_if_not_empty()
    before, after = layer.sizes(x, 0, axes[0]), layer.sizes(x, axes[-1] + 1)
    count = layer.product_of_sizes(x, axes[0], axes[-1] + 1)
    ones = layer("Expand", layer.number(1), count)
    if axes[-1] == layer.rank - 1:
        y = layer("MatMul", layer.reshape(x, -1, count), layer.unsqueeze(ones, 1))
    else:
        y = layer("MatMul", layer.unsqueeze(ones, 0), layer.reshape(x, before, count, -1))
    if layer.op == "ReduceMean":
        y = layer("Div", y, layer.cast(count, np.float32))
    return layer.reshape(y, before, *[1] * len(axes) * layer["keepdims", 1], after)


@layer_rewrite("Resize", "as one MatMul for each axis")
def resize_as_products(layer: Layer) -> str:
    """Resize by multiplying each axis by an interpolation matrix. Resize -> MatMul, MatMul."""
    x, y = layer.x, layer.original.outputs[0]
    before, after = layer.seen[x].shape, layer.seen[y].shape
    require(layer.dtype == np.float32 and layer.rank > 2 and before[:2] == after[:2])
    require(max(before[2:] + after[2:]) <= LONGEST and layer["axes", None] is None)
    require(layer["coordinate_transformation_mode", ""] != "tf_crop_and_resize")
    require(layer["keep_aspect_ratio_policy", "stretch"] == "stretch")
    sizes = layer.operand(3)
    require(sizes or layer.weight(2)[:2].tolist() == [1, 1])
    layer.only_if_finite()
    # A scale under 1 can leave nothing of a short axis.
    scales = np.ones(layer.rank) if sizes else layer.weight(2)
    layer.only_if_at_least(np.ceil(1 / scales).astype(int).tolist())
    # Resizing the identity matrix gives the matrix that resizes anything.
    for axis in range(2, layer.rank):
        size = layer.sizes(layer.x, axis, axis + 1)
        eye = layer("EyeLike", layer("ConstantOfShape", layer.shape(size, size)))
        how: list[Any]
        if sizes:
            how = [layer.operand(2), layer.shape(size, layer.slice(sizes, 0, axis, axis + 1))]
        else:
            how = [np.array([1, layer.weight(2)[axis]], np.float32)]
        matrix = layer.like(eye, layer.operand(1), *how)
        if axis == layer.rank - 1:
            x = layer("MatMul", x, matrix)
        else:
            flat = layer.reshape(x, *[0] * (axis + 1), -1)
            flat = layer("MatMul", layer("Transpose", matrix), flat)
            x = layer.reshape(flat, *[0] * (axis + 1), layer.sizes(x, axis + 1))
    # This fails if another call also resizes the first two axes.
    return layer("Reshape", x, sizes) if sizes else x


@layer_rewrite("SVMRegressor", "with one MatMul for all its support vectors")
def kernel_as_product(layer: Layer) -> str:
    """Evaluate an SVM's kernel for all support vectors at once. SVMRegressor -> Gemm, Exp, Gemm."""
    count, kind = layer["n_supports", 0], layer["kernel_type", "LINEAR"]
    require(count and layer.rank == 2 and layer.dtype == np.float32 and not layer["one_class", 0])
    require(layer["post_transform", "NONE"] == "NONE")
    support = layer.number(layer["support_vectors", ()]).reshape(count, -1)
    gamma, shift, degree = layer.number(layer["kernel_params", (0, 0, 0)])
    if kind == "RBF":
        # Distances lose fewer digits when they are taken from the middle.
        x, support = layer("Sub", layer.x, support.mean(0)), support - support.mean(0)
        y = layer("Gemm", x, 2 * gamma * support.T, -gamma * (support**2).sum(1))
        squares = layer.reduce("ReduceSumSquare", x, [1], 1)
        y = layer("Exp", layer("Sub", y, layer("Mul", squares, gamma)))
    elif kind == "LINEAR":
        y = layer("MatMul", layer.x, support.T)
    else:
        y = layer("Gemm", layer.x, gamma * support.T, np.full(count, shift))
        y = layer("Tanh", y) if kind == "SIGMOID" else layer("Pow", y, degree)
    weights = layer.number(layer["coefficients", ()]).reshape(count, 1)
    return layer("Gemm", y, weights, layer.number(layer["rho", ()]))


@layer_rewrite("DFT", "as a MatMul")
def transform_as_product(layer: Layer) -> Any:
    """Write a Fourier transform of a fixed length with a matrix. DFT -> MatMul."""
    newer = layer.opset >= 20
    given = layer.weight(2) if newer else layer["axis", 1]
    axis = int(-2 if given is None else given) % layer.rank
    length, parts = (layer.declared(layer.x)[at] for at in (axis, -1))
    size = length if layer.weight(1) is None else int(layer.weight(1).item())
    inverse, onesided = layer["inverse", 0], layer["onesided", 0]
    require(min(length, parts) > 0 and max(length, size) <= LONGEST and not (inverse and onesided))
    units = np.kron(np.eye(length), np.array([[1], [1j]])[:parts])
    spectra = (np.fft.ifft if inverse else np.fft.fft)(units, size)
    spectra = spectra[:, : size // 2 + 1] if onesided else spectra
    matrix = layer.number(np.stack([spectra.real, spectra.imag], -1).reshape(len(units), -1))
    leading = [0] * (layer.rank - 2)
    x = layer.reshape(layer.move(layer.x, layer.rank, axis, -2), *leading, len(units))
    y = layer.reshape(layer("MatMul", x, matrix), *leading, spectra.shape[1], 2)
    return layer.move(y, layer.rank, -2, axis)


PASSES = passes_in(globals())
