"""Makes a model for a guide: convolutions with group normalization, laid out as TensorFlow does.

It writes model.onnx into the current folder, and downloads nothing.
"""

import numpy as np
import onnx
from onnx import helper, numpy_helper

SIDE, GROUPS = 56, 32
# The output channels and the kernel size of each block.
BLOCKS = ((64, 3), (128, 1), (64, 1), (128, 1))
nodes, weights = [], []


def layer(name, op, *inputs, **attributes):
    """Add a node, and return the name of its output. Inputs that are no names become weights."""
    names = [x if isinstance(x, str) else f"{name}.{at}" for at, x in enumerate(inputs)]
    for key, x in zip(names, inputs, strict=True):
        if not isinstance(x, str):
            kind = np.int64 if isinstance(x, list) else np.float32
            weights.append(numpy_helper.from_array(np.asarray(x, kind), key))
    nodes.append(helper.make_node(op, names, [f"{name}:0"], name, **attributes))
    return f"{name}:0"


def group_norm(scope, x, channels, random):
    x = layer(f"{scope}/to_nhwc", "Transpose", x, perm=[0, 2, 3, 1])
    x = layer(f"{scope}/split", "Reshape", x, [0, SIDE, SIDE, GROUPS, -1])
    x = layer(f"{scope}/center", "Sub", x, layer(f"{scope}/mean", "ReduceMean", x, axes=[1, 2, 4]))
    squares = layer(f"{scope}/square", "Mul", x, x)
    variance = layer(f"{scope}/variance", "ReduceMean", squares, axes=[1, 2, 4])
    deviation = layer(f"{scope}/sqrt", "Sqrt", layer(f"{scope}/epsilon", "Add", variance, 1e-5))
    x = layer(f"{scope}/divide", "Div", x, deviation)
    x = layer(f"{scope}/merge", "Reshape", x, [0, SIDE, SIDE, channels])
    x = layer(f"{scope}/scale", "Mul", x, random.normal(1, 0.1, channels))
    return layer(f"{scope}/shift", "Add", x, random.normal(0, 0.1, channels))


def network():
    random, x, before = np.random.default_rng(0), "image", 3
    for number, (after, size) in enumerate(BLOCKS, 1):
        block = f"block{number}"
        kernel = random.normal(0, (before * size**2) ** -0.5, (after, before, size, size))
        x = layer(f"{block}/to_nchw", "Transpose", x, perm=[0, 3, 1, 2])
        x = layer(f"{block}/conv", "Conv", x, kernel, pads=[size // 2] * 4)
        x = layer(f"{block}/relu", "Relu", group_norm(f"{block}/norm", x, after, random))
        before = after
    features = layer("pool", "ReduceMean", x, axes=[1, 2], keepdims=0)
    ends = {"image": ["batch", SIDE, SIDE, 3], features: ["batch", before]}
    first, result = (helper.make_tensor_value_info(k, 1, shape) for k, shape in ends.items())
    graph = helper.make_graph(nodes, "group_norm", [first], [result], weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


if __name__ == "__main__":
    onnx.save(network(), "model.onnx")
