"""Extracts a few layers into a model of their own, and varies its values and its sizes."""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import helper, numpy_helper

from onnxprof.graph.dependencies import region_inputs
from onnxprof.graph.graph import SMALL_ELEMENTS, Node
from onnxprof.inputs.option_variations import Arrays
from onnxprof.passes.editor import Editor

# Sizes are rounded up to a multiple of this, or to a power of two if that is as near as the factor.
ROUND, NEAR_POWER = 16, 1.35


@dataclass(frozen=True)
class Subgraph:
    # The model without its inputs, which `model` declares from the feed.
    proto: onnx.ModelProto
    feed: Arrays

    def model(self) -> onnx.ModelProto:
        model = deepcopy(self.proto)
        model.graph.input.extend(
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in self.feed.items()
        )
        return model

    def weights(self) -> Arrays:
        """Return the float initializers, except tiny ones such as an epsilon or Resize's scales."""
        arrays = {init.name: numpy_helper.to_array(init) for init in self.proto.graph.initializer}
        return {k: x for k, x in arrays.items() if x.dtype.kind == "f" and x.size > ROUND}

    def with_values(self, values: Arrays) -> "Subgraph":
        proto = deepcopy(self.proto)
        for tensor in (tensor for tensor in proto.graph.initializer if tensor.name in values):
            tensor.CopyFrom(numpy_helper.from_array(values[tensor.name], tensor.name))
        return Subgraph(proto, {name: values.get(name, x) for name, x in self.feed.items()})


def extract(editor: Editor, region: Sequence[Node], seen: Arrays) -> Subgraph:
    """Copy the nodes in `region`, and the constants that they read, into a model of their own.

    `seen` maps each tensor that enters the region to an array observed in a real run.
    """
    graph, inside = editor.graph, set(region)
    waiting = [name for node in region for name in node.reads if name in graph.static]
    constants: dict[str, None] = {}
    while waiting:
        if maker := graph.producer.get(name := waiting.pop()):
            waiting += filter(None, maker.inputs if maker not in inside else ())
            inside.add(maker)
        else:
            constants[name] = None
    outputs = map(helper.make_empty_tensor_value_info, region_outputs(editor, region))
    nodes = [editor.protos[node.name] for node in graph.nodes if node in inside]
    feed = {name: seen[name] for name in region_inputs(graph, region)}
    # A size stays one that does not depend on values.
    shapes = {k: x for k, x in feed.items() if k in graph.shape_only and isinstance(x, np.ndarray)}
    sizes = {name: feed.pop(name) for name, x in shapes.items() if x.dtype.kind == "i"}
    proto = onnx.ModelProto(
        graph=helper.make_graph(nodes, "subgraph", [], list(outputs)),
        ir_version=max(editor.proto.ir_version, 4),
        opset_import=editor.proto.opset_import,
        functions=editor.proto.functions,
    )
    # They are added one by one, since a message of over 2 GB cannot be copied into another.
    for name in (*constants, *sizes):
        # A caller may have set an input that has a default.
        value = seen[name] if name in seen else editor.stored_value(name)
        proto.graph.initializer.append(numpy_helper.from_array(value, name))
    return Subgraph(proto, feed)


def region_outputs(editor: Editor, region: Sequence[Node]) -> list[str]:
    """Return the tensors that a region hands to other layers or to the caller, or else its last."""
    graph, inside = editor.graph, set(region)
    others = (node for node in graph.nodes if node not in inside and node.owner is region[0].owner)
    needed = editor.results | {name for node in others for name in node.reads}
    made = [name for node in region for name in node.outputs if name]
    return [name for name in made if name in needed] or made[-1:]


def random_like(arrays: Arrays) -> Arrays:
    """Return a random stand-in for each large float array, with the same shape and signs."""
    random = np.random.default_rng(0)
    return {
        name: (random.uniform(0.1, 1, x.shape) * np.where(x < 0, -1, 1)).astype(x.dtype)
        for name, x in arrays.items()
        if x.dtype.kind == "f" and x.size > ROUND
    }


def unusual_values(arrays: Arrays) -> str:
    """Describe the unusual floats in `arrays` with a suffix such as "; 3% of them are denormal"."""
    floats = [abs(x) for x in arrays.values() if x.dtype.kind == "f" and x.size]
    if not (size := sum(x.size for x in floats)):
        return ""
    tiny = sum(int(((x > 0) & (x < np.finfo(x.dtype).tiny)).sum()) for x in floats)
    if tiny:
        return f"; {100 * tiny / size:.2g}% of them are denormal"
    largest = [np.nanmax(x) for x in floats if not np.isnan(x).all()]
    return f"; the largest is {max(largest):.2g}" if largest else "; all of them are NaN"


def _rounded(size: int) -> int:
    power = 1 << (size - 1).bit_length()
    return size if size < ROUND else power if power < NEAR_POWER * size else size + -size % ROUND


def with_rounded_sizes(subgraph: Subgraph) -> tuple[Subgraph, Mapping[int, int]]:
    """Round a subgraph's tensor dimensions up to a multiple of 16 or a power of 2, as 250 to 256.

    Return the padded subgraph, which may fail to run, and a map from old sizes to new ones.
    """
    arrays = subgraph.weights() | {k: x for k, x in subgraph.feed.items() if x.dtype.kind == "f"}
    sizes = {n: _rounded(n) for x in arrays.values() if x.size > SMALL_ELEMENTS for n in x.shape}
    sizes = {old: new for old, new in sizes.items() if old != new}
    padded = {
        name: np.pad(x, [(0, sizes.get(n, n) - n) for n in x.shape], "wrap")
        for name, x in arrays.items()
        if sizes.keys() & x.shape
    }
    return subgraph.with_values(padded), sizes
