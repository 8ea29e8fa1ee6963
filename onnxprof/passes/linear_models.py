"""Writes the linear operators of `ai.onnx.ml` as standard ones, whose weights can be stacked."""

from collections.abc import Hashable

import numpy as np

from onnxprof.graph.graph import Node
from onnxprof.passes.editor import Editor

_WEIGHTS = ("coefficients", "intercepts", "offset", "scale")
_TRANSFORMS = {"NONE": "Identity", "LOGISTIC": "Sigmoid", "SOFTMAX": "Softmax"}


def linear_model_key(node: Node) -> Hashable | None:
    """Return a key that is equal for linear layers that differ only in weights, or else None."""
    given, transform = node.attributes, node.attributes.get("post_transform", "NONE")
    usable = {
        "Scaler": "offset" in given and "scale" in given,
        "LinearRegressor": transform == "NONE",
        # With one score for two classes, the runtime makes up the other.
        "LinearClassifier": transform in _TRANSFORMS
        and len(given.get("classlabels_ints", ())) == len(given.get("intercepts", ())) > 1,
    }
    if not usable.get(node.op):
        return None
    return repr(sorted((k, len(v) if k in _WEIGHTS else v) for k, v in given.items()))


def standardize(editor: Editor, node: Node) -> None:
    """Replace a Scaler or a linear model, whose input must be 2-D, with standard operators."""
    add = editor.add
    given = {k: np.array(v, np.float32) for k, v in node.attributes.items() if k in _WEIGHTS}
    x = editor.cast(node.inputs[0], np.float32)
    if node.op == "Scaler":
        editor.replace(node, add("Mul", add("Sub", x, given["offset"]), given["scale"]))
        return
    shifts = given.get("intercepts", np.zeros(node.attributes.get("targets", 1), np.float32))
    weights = given["coefficients"].reshape(len(shifts), -1).T
    # A binary classifier from scikit-learn stores its weights twice, with opposite signs.
    if len(shifts) == 2 and np.array_equal(weights[:, 0], -weights[:, 1]):
        products = add("MatMul", add("MatMul", x, weights[:, 1:]), np.array([[-1, 1]], np.float32))
    else:
        products = add("MatMul", x, weights)
    y = add("Add", products, shifts)
    if node.op == "LinearRegressor":
        editor.replace(node, y)
        return
    best = add("ArgMax", y, axis=1, keepdims=0)
    labels = add("Gather", node.attributes["classlabels_ints"], best)
    scores = add(_TRANSFORMS[node.attributes.get("post_transform", "NONE")], y)
    editor.replace_multi(node, [labels, scores])
