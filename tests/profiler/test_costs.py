import pytest

from onnxprof.graph.graph import Node
from onnxprof.profiler.costs import Cost, layer_cost


def cost(op, inputs, output, **attributes):
    names = tuple("" if shape is None else f"x{i}" for i, shape in enumerate(inputs))
    shapes = {
        n: ("float", shape) for n, shape in zip((*names, "y"), (*inputs, output), strict=True)
    }
    return layer_cost(Node("n", "n", op, names, ("y",), attributes), shapes)


@pytest.mark.parametrize(
    ("op", "inputs", "output", "attributes", "macs"),
    [
        # Outputs x (input channels / groups) x taps.
        ("Conv", [[2, 8, 5, 5], [6, 4, 3, 3]], [2, 6, 3, 3], {"group": 2}, 108 * 4 * 9),
        ("Conv", [[1, 2, 9], [3, 2, 4]], [1, 3, 6], {}, 18 * 2 * 4),
        ("Conv", [[1, 1, 4, 4, 4], [2, 1, 2, 2, 2]], [1, 2, 3, 3, 3], {}, 54 * 8),
        ("QLinearConv", [[1, 2, 3, 3], [], [], [4, 2, 1, 1]], [1, 4, 3, 3], {}, 36 * 2),
        # Inputs x output channels x taps, whatever the stride.
        ("ConvTranspose", [[1, 4, 3, 3], [4, 2, 2, 2]], [1, 2, 6, 6], {}, 36 * 2 * 4),
        ("MatMul", [[5, 2, 3], [3, 4]], [5, 2, 4], {}, 40 * 3),
        ("Gemm", [[3, 2], [3, 4]], [2, 4], {"transA": 1}, 8 * 3),
        # With both, the first axis is the one that is summed over.
        ("FusedMatMul", [[3, 5, 2], [5, 3, 4]], [5, 2, 4], {"transA": 1, "transBatchA": 1}, 40 * 3),
        ("FusedMatMul", [[2, 5, 3], [5, 3, 4]], [5, 2, 4], {"transBatchA": 1}, 40 * 3),
        ("Einsum", [[5, 2, 3], [5, 3, 4]], [5, 2, 4], {"equation": "...ij,...jk->...ik"}, 120),
        # Heads x queries x keys x head size, for the scores and again for the values.
        ("Attention", [[1, 2, 5, 4], [1, 2, 7, 4], [1, 2, 7, 4]], [1, 2, 5, 4], {}, 2 * 280),
        # Steps x batch x four gates x hidden x (input + hidden).
        ("LSTM", [[7, 2, 3], [1, 20, 3], [1, 20, 5]], [7, 1, 2, 5], {}, 14 * 20 * 8),
    ],
)
def test_multiply_adds(op, inputs, output, attributes, macs):
    assert cost(op, inputs, output, **attributes).macs == macs


def test_flops():
    # Two for each multiply-add, and one for each bias.
    assert cost("Gemm", [[2, 3], [3, 4], [4]], [2, 4]) == Cost(24, 48 + 8)
    # QGemm's third input is a zero point, and its seventh is the bias.
    quantized = [[2, 3], [], [], [3, 4], [], []]
    assert cost("QGemm", quantized, [2, 4]) == Cost(24, 48)
    assert cost("QGemm", [*quantized, [4]], [2, 4]) == Cost(24, 48 + 8)
    assert cost("MaxPool", [[1, 1, 4, 4]], [1, 1, 2, 2], kernel_shape=[2, 2]) == Cost(0, 16)
    assert cost("Add", [[3, 1], [4]], [3, 4]) == Cost(0, 12)
    assert cost("ReduceSum", [[3, 4]], [3]) == Cost(0, 12)
    assert cost("Transpose", [[3, 4]], [4, 3]) == Cost(0, 0)


def test_what_has_no_known_cost_or_no_shape_is_unknown_and_not_free():
    assert cost("Frobnicate", [[3]], [3]) == Cost(None, None)
    assert layer_cost(Node("n", "n", "Conv", ("x", "w"), ("y",), {}), {}) == Cost(None, None)
