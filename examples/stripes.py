"""Makes a model for the guides, which tells in which of four directions an image's stripes run.

It writes model.onnx and samples.npz into the current folder, and downloads nothing.
"""

from itertools import pairwise

import numpy as np
import onnx
import onnxruntime as ort
from onnx import helper, numpy_helper

SIDE, CLASSES, CHANNELS = 48, 4, (1, 32, 64, 64, 64)


def images(count, seed):
    """Noisy stripes, and the direction of each."""
    random = np.random.default_rng(seed)
    labels = random.integers(CLASSES, size=count)
    angle = (labels * np.pi / CLASSES + random.normal(0, 0.05, count))[:, None, None, None]
    down, across = np.mgrid[:SIDE, :SIDE]
    stripes = np.sin(across * np.cos(angle) + down * np.sin(angle))
    return (stripes + random.normal(0, 0.3, stripes.shape)).astype(np.float32), labels


def network(last):
    """Random convolutions, and then a MatMul with the matrix `last`."""
    random, nodes, weights, x = np.random.default_rng(0), [], {"last": last}, "x"
    for number, (before, after) in enumerate(pairwise(CHANNELS)):
        name = f"conv{number + 1}"
        weights[f"{name}.w"] = random.normal(0, (4.5 * before) ** -0.5, (after, before, 3, 3))
        nodes.append(helper.make_node("Conv", [x, f"{name}.w"], [name], name, pads=[1] * 4))
        nodes.append(helper.make_node("Relu", [name], [x := f"relu{number + 1}"], x))
    nodes.append(helper.make_node("GlobalAveragePool", [x], ["pool"], "pool"))
    nodes.append(helper.make_node("Flatten", ["pool"], ["features"], "flatten"))
    nodes.append(helper.make_node("MatMul", ["features", "last"], ["logits"], "classify"))
    ends = {"x": ["batch", 1, SIDE, SIDE], "logits": ["batch", last.shape[1]]}
    first, result = (helper.make_tensor_value_info(k, 1, shape) for k, shape in ends.items())
    tensors = [numpy_helper.from_array(v.astype(np.float32), k) for k, v in weights.items()]
    graph = helper.make_graph(nodes, "stripes", [first], [result], tensors)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


if __name__ == "__main__":
    x, y = images(200, seed=1)
    untrained = network(np.eye(CHANNELS[-1])).SerializeToString()
    (features,) = ort.InferenceSession(untrained).run(None, {"x": x})
    # Only the last layer is trained, by ridge regression.
    gram = features.T @ features + np.eye(CHANNELS[-1])
    onnx.save(network(np.linalg.solve(gram, features.T @ np.eye(CLASSES)[y])), "model.onnx")
    x, y = images(1600, seed=2)
    np.savez("samples.npz", x=x, y=y)
