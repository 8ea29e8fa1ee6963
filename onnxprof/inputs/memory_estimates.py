"""Estimates the memory that a call or a conversion needs, before any of it is allocated."""

from collections.abc import Mapping

from onnxprof.graph.graph import tensor_bytes
from onnxprof.graph.liveness import buffers_of, live_bytes
from onnxprof.graph.model import Model
from onnxprof.graph.op_types import ELEMENTWISE, TYPE_CHANGES
from onnxprof.graph.shapes import infer_shapes
from onnxprof.runtime.devices.machine import available_bytes

# The runtime's quantizer peaks at this many times the weights. Any other change holds them twice.
QUANTIZER_COPIES, OTHER_COPIES = 6, 2


def call_bytes(model: Model, inputs: Mapping[str, list[int]]) -> int:
    """Estimate the bytes of weights and activations that one inference call needs.

    Tensors that the runtime may fuse away, or whose shape is unknown, are not counted.
    """
    graph, shapes = model.graph, infer_shapes(model.outline, inputs)
    nodes = [node for node in graph.nodes if not node.owner and not graph.is_static(node)]
    fusing = ELEMENTWISE | TYPE_CHANGES | {"BatchNormalization", "Softmax"}
    sizes = {name: tensor_bytes(tensor) for name, tensor in shapes.items()}
    results = {value.name for value in model.outline.graph.output}
    buffers = buffers_of(nodes, sizes, results, {n: 0 for n in nodes if n.op in fusing})
    return model.weight_bytes + max(live_bytes(buffers, len(nodes)), default=0)


def _why_no_room(needed_bytes: int, what: str, advice: str) -> str | None:
    if needed_bytes <= (available := available_bytes()):
        return None
    return (
        f"{what} would need about {needed_bytes / 1e9:,.1f} GB of memory, and "
        f"{available / 1e9:.1f} GB is available; {advice}"
    )


def why_no_call(needed_bytes: int) -> str | None:
    advice = "use a smaller --batch or --dim"
    return _why_no_room(needed_bytes, "its weights and activations", advice)


def why_no_conversion(model: Model, quantizes: bool) -> str | None:
    needed = model.weight_bytes * (QUANTIZER_COPIES if quantizes else OTHER_COPIES)
    return _why_no_room(needed, "converting it", "convert it on a larger machine")
