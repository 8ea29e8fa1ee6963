"""Every layer rewrite, on random layers of each operator that it takes."""

import contextlib
import functools
import math
from collections import defaultdict
from itertools import chain
from random import Random

import numpy as np
import pytest
from onnx import helper

from onnxprof.errors import NothingToFix
from onnxprof.graph.op_types import REDUCTIONS
from onnxprof.inputs.samples import evenly
from onnxprof.passes.layer_rewrites.layer import LayerMatcher
from onnxprof.passes.registry import PASSES
from tests import graphs
from tests.passes.exactness import differences
from tests.passes.fixing import error, fixed

ML = "ai.onnx.ml"
# For each rewrite and operator.
MAX_MODELS = 30
SELDOM_MATCHED = ("filter_by_axis", "resize_as_repeats", "thin_convolutions")


class Drawn(graphs.Net):
    """A random model. The sizes of its free axes differ between its two calls."""

    def __init__(self, random, opset):
        super().__init__()
        self.random, self.opset, self.feeds, self.dtype = random, opset, ({}, {}), np.float32

    def one(self, *choices):
        return self.random.choice(choices)

    def some(self, count, low, high):
        return [self.random.randint(low, high) for _ in range(count)]

    def tensor(self, *shape, positive=False):
        """Add an input with random values. A size that is text is free."""
        name = f"x{len(self.inputs)}"
        for call, feed in enumerate(self.feeds):
            sizes = [n if isinstance(n, int) else 7 + ord(n[0]) % 3 + 3 * call for n in shape]
            values = self._random.standard_normal(sizes) * 3
            feed[name] = (abs(values) + 0.1 if positive else values).astype(self.dtype)
        return self.input(name, shape, helper.np_dtype_to_tensor_dtype(np.dtype(self.dtype)))

    def any_tensor(self, least=1):
        rank = self.random.randint(least, 4)
        return self.tensor(*(self.one(name, 3, 1) for name in "abcd"[:rank])), rank

    def reduce(self, op, x, axes):
        keep = self.one(0, 1)
        if self.opset >= (13 if op == "ReduceSum" else 18):
            return self.add(op, x, self.constant(axes), keepdims=keep)
        return self.add(op, x, axes=axes, keepdims=keep)


def window(net, op):
    count, groups = net.one(1, 2, 3), net.one(1, 1, 2, 6, 8)
    kernel = net.one([1] * count, [4] * count, net.some(count, 1, 3))
    x = net.tensor("n", groups * (inputs := net.one(1, 2, 8)), *"abc"[:count])
    plain = net.one(True, False, False)
    pads = [net.random.randint(0, size - 1) for size in kernel * 2]
    given = {} if plain else {"strides": net.some(count, 1, 3), "pads": pads}
    if "Pool" in op:
        more = {"count_include_pad": net.one(0, 1)} if op == "AveragePool" else {}
        return net.add(op, x, kernel_shape=kernel, ceil_mode=net.one(0, 1), **given, **more)
    outputs = net.one(1, 4)
    if op == "Conv":
        given["dilations"], shape = net.some(count, 1, 2), (groups * outputs, inputs)
    else:
        given["output_padding"] = [net.one(0, s - 1) for s in given.get("strides", [1] * count)]
        shape = groups * inputs, outputs
    bias = [net.weight(groups * outputs)] * net.one(0, 1)
    # The weights are a product of one filter for each axis, as those of a blur are.
    filters = [
        net._random.standard_normal((*shape, *np.where(at, kernel, 1))) for at in np.eye(count)
    ]
    weight = net.one(net.weight(*shape, *kernel), net.constant(math.prod(filters), "f"))
    y = net.add(op, x, weight, *bias, group=groups, **given)
    # What lies between two convolutions may be rewritten with them.
    z = net.add("Mul", net.add("Relu", y), net.weight(groups * outputs, *[1] * count))
    return net.add("Conv", net.add("Add", y, z), net.weight(2, groups * outputs, *[1] * count))


def matmul(net, op):
    net.dtype = net.one(np.float32, np.float32, np.float64, *[np.int32] * (op == "MatMul"))
    if op != "MatMul":
        net.opset = max(net.opset, 12)
        more = {"equation": "ik,kj->ij"} if op == "Einsum" else {}
        return net.add(op, net.tensor("a", 3), net.tensor(3, "b"), **more)
    x = net.tensor(*net.one([], ["a"], ["b", "a"], [2, 1, "a"]), 3)
    if net.dtype is np.float32 and net.one(True, False, False):
        places = net.add("Cast", x, to=graphs.INT64)
        return net.dense(
            net.add("OneHot", places, net.constant(3), net.constant([0, 1], "f")), 3, 5
        )
    if net.dtype is np.float32 and net.one(True, False):
        return net.add(op, x, net.weight(3, 5))
    return net.add(op, x, net.tensor(*net.one([3], [3, "c"], ["b", 3, 2])))


def reduction(net, op):
    if op in ("ReduceSum", "ReduceSumSquare", "ReduceL2") and net.one(True, False):
        shapes = net.one(
            [("a", 1, 5), (1, "b", 5)],
            [("c", 5), ("a", "b", 1, 5)],
            [(1, "n", "a", 5), ("b", "n", 1, 5)],
        )
        x = net.add(net.one("Mul", "Sub"), *(net.tensor(*shape) for shape in shapes))
        square = net.one(None, ("Mul", x, x), ("Pow", x, net.constant(2, "f")))
        return net.reduce(op, net.add(*square) if square else x, [net.one(-1, -1, 1)])
    net.dtype = net.one(np.float32, np.float32, np.float64)
    x, rank = net.any_tensor()
    x = net.add("Abs", x) if op == "ReduceLogSum" else x
    axes = net.random.sample(range(rank), net.random.randint(1, rank))
    return net.reduce(op, x, [axis - net.one(0, rank) for axis in axes])


def along_an_axis(net, op):
    x, rank = net.any_tensor()
    axis = net.random.randrange(-rank, rank)
    if op in ("TopK", "ArgMax", "ArgMin") and (rising := net.one("", "Sqrt", "Softmax", "Sigmoid")):
        how = {"axis": net.one(axis, 0)} if rising == "Softmax" else {}
        x = net.add(rising, net.add("Abs", x), **how)
    if op == "CumSum":
        return net.add(op, x, net.constant(axis), exclusive=net.one(0, 1), reverse=net.one(0, 1))
    if op == "TopK":
        how = {"axis": axis, "largest": net.one(0, 1)}
        net.nodes.append(helper.make_node(op, [x, net.constant([1])], ["v", "i"], "top", **how))
        return net.add("Add", "v", net.add("Cast", "i", to=graphs.FLOAT))
    if op.startswith("Arg"):
        return net.add("Cast", net.add(op, x, axis=axis, keepdims=net.one(0, 1)), to=graphs.FLOAT)
    return net.add(op, x, axis=axis, **({"p": net.one(1, 2)} if op == "LpNormalization" else {}))


def resize(net, op):
    count = net.one(1, 2, 2, 3)
    x = net.tensor(2, 3, *"abc"[:count])
    how = {
        "mode": net.one("nearest", "linear", *["cubic"] * (count == 2)),
        "coordinate_transformation_mode": net.one("half_pixel", "align_corners", "asymmetric"),
    }
    empty = net.constant([], "f") if net.opset < 13 else ""
    if net.one(True, False):
        return net.add(op, x, empty, empty, net.constant([2, 3, *net.some(count, 2, 19)]), **how)
    scales = [1, 1, *(net.one(0.5, 1, 1.7, 2, 2, 3) for _ in range(count))]
    return net.add(op, x, empty, net.constant(scales, "f"), **how)


def transform(net, op):
    net.opset, parts, inverse = net.one(17, 20), net.one(1, 2), net.one(0, 1)
    x, axis = net.tensor("n", 6, 5, parts), net.one(1, 2)
    size = net.one("", net.constant(4), net.constant(8))
    how = {"inverse": inverse, "onesided": int(parts == 1 and not inverse and net.one(0, 1))}
    if net.opset < 20:
        return net.add(op, x, size, axis=axis, **how)
    return net.add(op, x, size, net.constant(axis), **how)


def transpose(net, op):
    shape = ["a", 2, 3, "b", 1, 4][: net.one(4, 5, 6)]
    return net.add(op, net.tensor(*shape), perm=net.random.sample(range(len(shape)), len(shape)))


def power(net, op):
    exponent = net.one(2, 4, 7, -1, -0.5, 0.5, 1.5, 0.75, 0.3)
    return net.add(op, net.tensor("a", 3, positive=exponent % 1), net.constant(exponent, "f"))


def normalisation(net, op):
    if op == "LRN":
        return net.add(op, net.tensor("n", 6, "a", 2), size=net.one(3, 5), alpha=0.3)
    return net.norm(net.tensor("n", 4, *net.one([], ["a"], ["a", 2])), 4)


def binary(net, op):
    net.dtype = net.one(np.float32, np.float64 if op != "PRelu" else np.float32)
    operands = [net.tensor("a", "b", 3), net.tensor(*net.one([3], [1, 1, 3], ["b", 1]))]
    return net.add(op, *operands[:: net.one(1, 1 if op == "PRelu" else -1)])


def unary(net, op):
    net.opset = max(net.opset, 18) if op == "Mish" else net.opset
    net.dtype = np.float32 if op in ("Mish", "Softplus") else np.float64
    return net.add(op, net.tensor("a", 4, positive=op == "Sqrt"))


def _moved(net, x):
    """Add one random move of a tensor of rank 3, which keeps that rank."""
    ints, axis = net.constant, net.one(0, 1, 2)
    return net.one(
        lambda: net.add("Transpose", x, perm=net.random.sample(range(3), 3)),
        lambda: net.add("Slice", x, ints([-1]), ints([-99]), ints([axis]), ints([-net.one(1, 2)])),
        lambda: net.add("Concat", x, net.add("Neg", x), x, axis=axis),
        lambda: net.add("Gather", x, ints([0, -1, 0]), axis=axis),
        lambda: net.add("Tile", x, ints(net.some(3, 1, 2))),
        lambda: net.add("Pad", x, ints([0, 0, 1, 0, 1, 0]), mode=net.one("edge", "constant")),
        lambda: net.add("ScatterND", x, ints([[0]]), net.add("Gather", x, ints([-1]))),
        lambda: net.add("Reshape", x, net.add("Gather", net.add("Shape", x), ints([2, 0, 1]))),
    )()


def moves(net, op):
    x = net.tensor(net.one(2, "n"), 3, 4)
    for _ in range(net.one(1, 2, 4)):
        x = _moved(net, x)
    return x


def cut(net, op):
    if net.one(True, False):
        return moves(net, op)
    x = y = net.tensor("n", "tokens", 6)
    for _ in range(net.one(1, 3)):
        y = net.one(
            lambda y: net.add("Add", net.dense(y, 6, 6), net.weight(6)),
            lambda y: net.add("Mul", net.add("Relu", y), x),
            lambda y: net.add("Sub", y, net.add("ReduceMean", y, axes=[net.one(-1, 1)])),
            lambda y: net.add("Softmax", y, axis=1),
        )(y)
    net.opset, axis = 13, net.one(1, -1, 0)
    if op == "Gather":
        return net.add(op, y, net.constant(net.one(0, -1, [2, 0])), axis=axis)
    return net.add(op, y, *(net.constant([n]) for n in (*net.one((0, 2), (-1, 99)), axis)))


def elements(net, op):
    x, axis = net.tensor(2, "points", 5), net.one(0, 1)
    shape = net.one([1, 3, 1], [2, 3, 1]) if axis else [3, 1, 1]
    scores = net.add("Abs", net.add("Sign", net.add("Relu", net.tensor(*shape))))
    sizes = [2, 3, 5] if axis else [3, net.feeds[0][x].shape[1], 5]
    places = net.add("Expand", net.add("Cast", scores, to=graphs.INT64), net.constant(sizes))
    return net.add(op, x, places, axis=axis)


def support_vectors(net, op):
    numbers = [net._random.standard_normal(size).tolist() for size in (12, 4, 1)]
    how = dict(zip(("support_vectors", "coefficients", "rho"), numbers, strict=True))
    how |= {"kernel_type": net.one("RBF", "LINEAR", "POLY", "SIGMOID"), "n_supports": 4}
    return net.add(op, net.tensor("n", 3), domain=ML, kernel_params=[0.1, 0.5, 3.0], **how)


BUILDERS = {
    op: build
    for build, ops in {
        window: "Conv ConvTranspose MaxPool AveragePool",
        matmul: "MatMul Gemm Einsum",
        reduction: " ".join(sorted(REDUCTIONS)),
        along_an_axis: "Softmax LogSoftmax ArgMax ArgMin TopK CumSum LpNormalization",
        resize: "Resize",
        transform: "DFT",
        moves: "Concat Pad Tile",
        cut: "Slice Gather",
        elements: "GatherElements",
        support_vectors: "SVMRegressor",
        transpose: "Transpose",
        power: "Pow",
        normalisation: "LRN BatchNormalization",
        binary: "Add Sub Mul Div Min Max PRelu",
        unary: "Softplus Mish Sqrt Exp Tanh",
    }.items()
    for op in ops.split()
}


KEYS = [key for key in PASSES if isinstance(PASSES[key].find, LayerMatcher)]


@functools.cache
def rewritten(key):
    """Return random models by operator, each with its rewritten copy and its two calls."""
    written, ops = defaultdict(list), sorted(PASSES[key].find.ops & BUILDERS.keys())
    assert ops, f"add to BUILDERS a function that draws a layer for {key}"
    for seed in range(300 if key in SELDOM_MATCHED else 80):
        random = Random(seed)
        op = random.choice(ops)
        if len(written.get(op, ())) == MAX_MODELS:
            continue
        net = Drawn(random, random.choice([11, 13, 18]))
        result = BUILDERS[op](net, op)
        model = net.model(result, opset=net.opset, kinds=[net.inputs[0].type.tensor_type.elem_type])
        model.opset_import.add(domain=ML, version=1)
        with contextlib.suppress(NothingToFix):
            if changed := fixed(key, model, net.feeds[:1]):
                written[op].append((model, changed, net.feeds))
    assert sum(map(len, written.values())) >= 3
    return written


@pytest.mark.parametrize("key", KEYS)
def test_a_rewrite_keeps_the_outputs_of_random_layers(key):
    for model, changed, feeds in chain(*rewritten(key).values()):
        assert error(model, changed, *feeds) < 1e-4


@pytest.mark.e2e
@pytest.mark.parametrize("key", [key for key in KEYS if PASSES[key].effect.is_exact])
def test_a_rewrite_keeps_the_outputs_at_any_size_and_scale(key):
    written = rewritten(key)
    chosen = chain(*(evenly(cases, 10 // len(written) + 1) for cases in written.values()))
    assert not differences([(model, changed, feeds[0]) for model, changed, feeds in chosen])
