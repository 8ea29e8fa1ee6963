"""Graphs around operators that the runtime can expand into several kernels."""

import numpy as np
import onnx

from tests.graphs import Net

CHANNELS, SIZE = 16, 8


def _group_norm(net, x, name):
    weights = (net.weight(CHANNELS) for _ in range(2))
    return net.add("GroupNormalization", x, *weights, name=name, num_groups=4)


def _plain(op, **attributes):
    return lambda net, x, name: net.add(op, x, name=name, **attributes)


def _scaled(op):
    return lambda net, x, name: net.add(op, x, net.weight(SIZE), name=name)


OPERATORS = {
    **{op: _plain(op) for op in "Gelu HardSwish Mish Swish Celu Softplus Softsign Selu".split()},
    **{op: _plain(op) for op in "Shrink ThresholdedRelu MeanVarianceNormalization".split()},
    "Gelu-tanh": _plain("Gelu", approximate="tanh"),
    "GroupNormalization": _group_norm,
    "LayerNormalization": _scaled("LayerNormalization"),
    "RMSNormalization": _scaled("RMSNormalization"),
    "CastLike": lambda net, x, name: net.add("CastLike", x, x, name=name),
    "CenterCropPad": lambda net, x, name: net.add(
        "CenterCropPad", x, net.constant([SIZE, SIZE]), name=name, axes=[2, 3]
    ),
    "Attention": lambda net, x, name: net.add("Attention", x, x, x, name=name),
}


def around(names, kind=np.float32):
    """Put each operator after a MatMul, after itself, between convolutions and beside another."""
    net = Net()
    x = net.input("x", [1, CHANNELS, SIZE, SIZE])
    for name in names:
        add = OPERATORS[name]
        x = add(net, net.add("Add", net.dense(x, SIZE, SIZE), net.weight(SIZE)), f"{name}.dense")
        x = add(net, x, f"{name}.again")
        if kind != np.float64:
            x = net.conv(x, CHANNELS, CHANNELS)
            x = net.conv(add(net, x, f"{name}.conv"), CHANNELS, CHANNELS)
        x = net.add("Add", add(net, x, f"{name}.left"), net.add("Mish", x, name=f"{name}.right"))
    model = net.model(opset=24)
    element_type = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(kind))
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.elem_type = element_type
    for tensor in model.graph.initializer:
        if (array := onnx.numpy_helper.to_array(tensor)).dtype == np.float32:
            tensor.CopyFrom(onnx.numpy_helper.from_array(array.astype(kind), tensor.name))
    return model
