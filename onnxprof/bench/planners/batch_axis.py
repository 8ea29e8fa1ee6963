"""Makes a fixed batch size dynamic, and checks that samples in a batch do not affect each other."""

import copy
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper

from onnxprof.bench.output_check import is_random
from onnxprof.graph.graph import Graph, Node
from onnxprof.graph.model import Model
from onnxprof.graph.names import Namer
from onnxprof.graph.shapes import infer_shapes
from onnxprof.inputs.workload import Workload
from onnxprof.runtime.output_error import flatten
from onnxprof.runtime.workers.script.difference import relative_error

# Shapes are inferred at a batch this many times as large. It is an unlikely size for anything else.
BATCH_FACTOR = 7
# Each pass gets past at least one more Reshape in a row.
MAX_PASSES = 400
# Relative error by precision. Batched kernels add in another order, and quantizing amplifies that.
TOLERANCE = {"fp32": 1e-3, "fp16": 2e-2}
QUANTIZED_TOLERANCE = 5e-2
# Dynamic quantization scales by the whole batch, so its samples do affect each other a little.
# A sample must then be this much nearer to its own result than to another sample's.
DYNAMIC_NEARNESS = 0.5


def free_batch(model: Model, workload: Workload, batch: int) -> Callable[[onnx.ModelProto], None]:
    """Return a graph edit that changes the model's fixed batch size, `batch`, to a dynamic one."""
    targets = _reshape_targets(model, workload, batch)
    freed = _outline_with(model, targets)
    shapes = [infer_shapes(freed, workload.shapes(size)) for size in (batch, batch * BATCH_FACTOR)]

    def edit(proto: onnx.ModelProto) -> None:
        del proto.graph.value_info[:]
        _set_targets(proto, model.graph, targets)
        for value in proto.graph.input:
            dims = value.type.tensor_type.shape.dim
            if (axis := workload.batch_axes.get(value.name)) is not None and dims:
                dims[axis].dim_param = "batch"
        for value in proto.graph.output:
            _free_output(value, batch, *(known.get(value.name, ("", []))[1] for known in shapes))

    return edit


def _free_output(value: onnx.ValueInfoProto, batch: int, old: list[int], new: list[int]) -> None:
    """Mark as dynamic each axis of an output that changes with the batch size.

    `old` and `new` are the output's inferred shapes at `batch` and at a larger batch size.
    """
    dims = value.type.tensor_type.shape.dim
    inferred = len(old) == len(new) == len(dims)
    for axis, dim in enumerate(dims):
        if inferred and (old[axis], new[axis]) == (batch, batch * BATCH_FACTOR):
            dim.dim_param = "batch"
        elif not inferred or old[axis] != new[axis]:
            dim.ClearField("dim_value")


def _outline_with(model: Model, targets: Mapping[Node, list[int]]) -> onnx.ModelProto:
    outline = copy.deepcopy(model.outline)
    _set_targets(outline, model.graph, targets)
    return outline


def _set_targets(proto: onnx.ModelProto, graph: Graph, targets: Mapping[Node, list[int]]) -> None:
    """Give each Reshape its target shape in a new constant, since the old one may be shared."""
    namer = Namer({*graph.producer, *graph.constants}, "_")
    by_key = {node.key: target for node, target in targets.items()}
    for node in proto.graph.node:
        if node.op_type == "Reshape" and node.name in by_key:
            name = node.input[1] = namer.new("batch_shape")
            tensor = numpy_helper.from_array(np.array(by_key[node.name], np.int64), name)
            proto.graph.initializer.append(tensor)
            if proto.ir_version < 4:
                # These versions want every initializer listed as an input.
                info = onnx.helper.make_tensor_value_info(name, tensor.data_type, tensor.dims)
                proto.graph.input.append(info)


def _reshape_targets(model: Model, workload: Workload, batch: int) -> dict[Node, list[int]]:
    """Return new target shapes, with -1 for the batch, for Reshapes that hard-code its size."""
    before = infer_shapes(model.outline, workload.shapes(batch))
    waiting = {
        node: before[node.outputs[0]][1]
        for node in model.graph.nodes
        if node.op == "Reshape" and node.owner is None and len(node.inputs) == 2
        if node.inputs[1] in model.graph.static
        if node.inputs[0] in before and node.outputs[0] in before
    }
    targets: dict[Node, list[int]] = {}
    for _ in range(MAX_PASSES):
        # A Reshape that the batch has not reached yet keeps its old result, so that no wrong
        # shape is inferred from it.
        outline = _outline_with(model, waiting | targets)
        after = infer_shapes(outline, workload.shapes(batch * BATCH_FACTOR))
        reached = [n for n in waiting if after.get(n.inputs[0]) not in (None, before[n.inputs[0]])]
        if not reached:
            break
        for node in reached:
            old, new = before[node.inputs[0]][1], after[node.inputs[0]][1]
            targets[node] = _with_free_axis(old, new, waiting.pop(node))
    return targets


def _with_free_axis(old: list[int], new: list[int], target: list[int]) -> list[int]:
    """Return a Reshape's `target` shape, with -1 on the axis that must grow with the batch size.

    `old` and `new` are the Reshape's input shapes at two batch sizes.
    """
    axis = next((i for i, (a, b) in enumerate(zip(old, new, strict=False)) if a != b), 0)
    outer = math.prod(old[:axis])
    spans = ((math.prod(target[:i]), math.prod(target[: i + 1])) for i in range(len(target)))
    reaching = (i for i, (start, end) in enumerate(spans) if start == outer or end > outer)
    free = next(reaching, len(target) - 1)
    return [-1 if i == free else size for i, size in enumerate(target)]


def take(arrays: Mapping[str, Any], axes: Mapping[str, int], samples: list[int]) -> dict[str, Any]:
    """Return the given samples of each input, taken along its batch axis."""

    def part(name: str, value: Any) -> Any:
        if isinstance(value, list):
            return [part(name, item) for item in value]
        return np.take(value, samples, axes[name]) if name in axes else value

    return {name: part(name, value) for name, value in arrays.items()}


def why_not_batched(
    model: Model, together: Mapping[str, Any], apart: list[dict[str, Any]]
) -> str | None:
    """Explain how a batch's outputs differ from those of its parts run separately, or give None."""
    is_dynamic = any(node.op.startswith("DynamicQuantize") for node in model.graph.nodes)
    together, apart = flatten(together), [flatten(part) for part in apart]
    if any(part.keys() != together.keys() for part in apart):
        return "it returns a different number of outputs"
    batched = False
    for name, whole in together.items():
        parts = [part[name] for part in apart]
        pieces = _split(whole, parts)
        if pieces is None:
            return f"{name} has the shape {list(whole.shape)}, not {len(parts)} times one part's"
        batched |= pieces[0] is not whole
        if is_random(model):
            continue
        for index, (piece, part) in enumerate(zip(pieces, parts, strict=True)):
            allowed = TOLERANCE.get(model.precision, QUANTIZED_TOLERANCE)
            if is_dynamic:
                allowed = max(allowed, DYNAMIC_NEARNESS * relative_error(parts[index - 1], part))
            if (error := relative_error(piece, part)) > allowed:
                return f"its samples affect each other: {name} is off by {error:.1%} in a batch"
    return None if batched else "none of its outputs grows with the batch"


def _split(whole: Any, parts: list[Any]) -> list[Any] | None:
    shape = parts[0].shape
    if any(part.shape != shape for part in parts) or whole.ndim != len(shape):
        return None
    grown = [axis for axis, size in enumerate(shape) if whole.shape[axis] != size]
    if not grown:
        return [whole] * len(parts)
    if len(grown) == 1 and whole.shape[grown[0]] == shape[grown[0]] * len(parts):
        return np.split(whole, len(parts), grown[0])
    return None


def follows_samples(
    model: Model, before: Mapping[str, Any], after: Mapping[str, Any], order: list[int]
) -> bool:
    """Tell whether permuting the input batch by `order` permuted some output's rows likewise."""
    allowed = TOLERANCE.get(model.precision, QUANTIZED_TOLERANCE)
    after = flatten(after)
    return is_random(model) or any(
        relative_error(after[name], np.take(array, order, axis)) <= allowed
        for name, array in flatten(before).items()
        for axis, size in enumerate(array.shape)
        if size == len(order) and name in after and after[name].shape == array.shape
    )
