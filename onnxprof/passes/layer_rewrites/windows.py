"""Write a convolution or a pool as others that have faster kernels.

Finds: Convolutions and pools that are 1-D or large, and convolutions with few output channels.
Why it is slow: The runtime's best kernels are for small 2-D windows and whole blocks of channels.
Example: 1-D Conv -> Unsqueeze, 2-D Conv, Squeeze.
Leaves alone: Layers with computed weights, automatic padding or a second output.
"""

import itertools
import math
from typing import Any

import numpy as np

from onnxprof.graph.graph import Graph, Node
from onnxprof.graph.op_types import ELEMENTWISE
from onnxprof.passes.base import require
from onnxprof.passes.layer_rewrites.layer import Layer, layer_rewrite, passes_in, weight_shape

POOLS = "MaxPool AveragePool"
# The widest block of channels in the runtime's blocked layout.
BLOCK = 16
# A pool over fewer positions than this gains nothing from being split.
LARGE_WINDOW = 16
# A filter has rank one if its second singular value is no more than rounding, by this share.
RANK_ONE = 1e-6


def kernel_of(graph: Graph, node: Node) -> list[int]:
    """Return a Conv's or pool's kernel shape, or [] if these rewrites cannot handle the layer.

    They cannot handle computed weights, automatic padding or a second output.
    """
    if node.attributes.get("auto_pad", "NOTSET") not in ("NOTSET", "VALID") or node.outputs[1:]:
        return []
    is_pool = node.op in POOLS.split()
    return list(node.attributes["kernel_shape"]) if is_pool else weight_shape(graph, node)[2:]


def _window(layer: Layer, *axes: int | None) -> dict[str, Any]:
    """Return a Conv's or pool's attributes, such as pads and strides, for the spatial `axes` only.

    None in `axes` inserts a new axis of size 1, so `(None, 0)` makes a 1-D window 2-D.
    """
    count = layer.rank - 2
    pads = layer["pads", [0] * 2 * count]

    def along(values: Any, neutral: int) -> Any:
        return values and [neutral if axis is None else values[axis] for axis in axes]

    return {
        "kernel_shape": along(kernel_of(layer.graph, layer.original), 1),
        "pads": along(pads[:count], 0) + along(pads[count:], 0),
        "auto_pad": None,
        "strides": along(layer["strides", None], 1),
        "dilations": along(layer["dilations", None], 1),
        "output_padding": along(layer["output_padding", None], 0),
    }


def _only_if_window_fits(layer: Layer, least_rows: int = 0) -> None:
    """Use the rewrite only in calls where no spatial axis of the input or the output is empty."""
    kernel, count = np.array(kernel_of(layer.graph, layer.original)), layer.rank - 2
    pads = np.reshape(layer["pads", [0] * 2 * count], (2, count)).sum(0)
    least = np.maximum((kernel - 1) * layer["dilations", 1] + 1 - pads, 1)
    layer.only_if_at_least([least_rows, 0, *least.tolist()])


def _with_height(layer: Layer, name: str) -> str | None:
    """Return an [N, C, 1, L] version of the [N, C, L] tensor `name` without reshaping it, or None.

    It is either left from an earlier rewrite, or computed from such tensors by copies of the
    elementwise layers that produce `name`.
    """
    copies_2d, graph = layer.editor.shared, layer.graph
    producer = graph.producer.get(name)
    if name in copies_2d or not producer or producer.op not in ELEMENTWISE | {"BatchNormalization"}:
        return copies_2d.get(name)
    # A tensor that several layers read is only searched once.
    copies_2d[name] = None
    inputs = {x: _with_height(layer, x) for x in graph.dynamic_inputs(producer)}
    if not all(inputs.values()) or producer.outputs[1:] or not inputs:
        return None
    for x in producer.inputs if producer.op != "BatchNormalization" else ():
        if x and x not in inputs and layer.editor.value(x).ndim > 1:
            inputs[x] = layer.unsqueeze(x, -2)
    copies_2d[name] = layer.add_like(producer, *(inputs.get(x, x) for x in producer.inputs))
    return str(copies_2d[name])


@layer_rewrite(
    f"Conv ConvTranspose {POOLS}",
    "over two axes, with a height of 1",
    lambda g, n: len(kernel_of(g, n)) == 1 and "output_shape" not in n.attributes,
)
def line_as_plane(layer: Layer) -> str:
    """Give a 1-D convolution or pool a height of 1. Conv -> Unsqueeze, 2-D Conv, Squeeze."""
    weights = [layer.weight(1)[:, :, None]] if layer.operand(1) else []
    x = _with_height(layer, layer.x) or layer.unsqueeze(layer.x, 2)
    y = layer.like(x, *weights, **_window(layer, None, 0))
    layer.editor.shared |= {layer.x: x, layer.original.outputs[0]: y}
    return layer.squeeze(y, 2)


def _is_large(graph: Graph, node: Node) -> bool:
    kernel = kernel_of(graph, node)
    return len(kernel) > 1 and min(kernel) > 1 and math.prod(kernel) >= LARGE_WINDOW


@layer_rewrite(POOLS, "as one pool for each axis", _is_large)
def pool_by_axis(layer: Layer) -> str:
    """Write a large pool as one for each axis. 9×9 MaxPool -> 9×1 MaxPool, 1×9 MaxPool."""
    _only_if_window_fits(layer)
    x, axes = layer.x, range(layer.rank - 2)
    for axis in axes:
        x = layer.like(x, **_window(layer, *(axis if other == axis else None for other in axes)))
    return x


def _interleaved(layer: Layer, x: str, channels: int, factors: list[int]) -> str:
    """Move neighboring pixels from the channels to their places, as a pixel shuffle does."""
    sizes, count = layer.sizes(x, 2), len(factors)
    x = layer.reshape(x, 0, channels, *factors, sizes)
    x = layer.transpose(x, [0, 1, *(2 + i + at for i in range(count) for at in (count, 0))])
    return layer.reshape(x, 0, 0, layer("Mul", sizes, factors))


def _is_thin(graph: Graph, node: Node) -> bool:
    is_plain = node.attributes.get("group", 1) == max(node.attributes.get("dilations", [1])) == 1
    kernel = kernel_of(graph, node)
    return is_plain and max(kernel, default=0) > 1 and weight_shape(graph, node)[0] <= BLOCK


def _neighbors(kernel: list[int], strides: list[int], shape: tuple[int, ...]) -> list[int]:
    """Choose how many neighboring outputs along each axis to compute as channels.

    `shape` is the layer's output's. Each neighbor widens the kernel by its stride. Measured with
    AVX2, a tap costs as much as 2 + n vectors of 8 channels for n up to 4, and 1.5 n beyond.
    """

    def cost(factors: tuple[int, ...]) -> float:
        taps = np.prod(kernel + (np.array(factors) - 1) * strides)
        pixels = np.prod(-(-np.array(shape[2:]) // factors))
        channels = shape[1] * math.prod(factors)
        return float(taps * pixels * max((2 + -(-channels // 8)) * 8, 1.5 * channels))

    return list(min(itertools.product([1, 2, 4, 8, 16, 32], repeat=len(kernel)), key=cost))


@layer_rewrite("Conv", "with neighboring outputs computed as further channels", _is_thin)
def thin_convolutions(layer: Layer) -> str:
    """Compute neighboring outputs as further channels. Conv to 4 channels -> Conv to 32, shuffle.

    Few channels leave the CPU's vector registers mostly empty. A NaN spreads to those neighbors.
    """
    weight, bias, count = layer.weight(1), layer.weight(2), layer.rank - 2
    kernel, strides = list(weight.shape[2:]), layer["strides", [1] * count]
    factors = _neighbors(kernel, strides, layer.seen[layer.original.outputs[0]].shape)
    require(max(factors) > 1)
    _only_if_window_fits(layer, least_rows=1)
    pads = np.reshape(layer["pads", [0] * 2 * count], (2, -1))
    extra = np.subtract(factors, 1) * strides
    shifts = (np.multiply(at, strides) for at in np.ndindex(*factors))
    wide = [np.pad(weight, [(0, 0), (0, 0), *zip(x, extra - x, strict=True)]) for x in shifts]
    weights = np.stack(wide, 1).reshape(-1, *wide[0].shape[1:])
    biases = [] if bias is None else [bias.repeat(len(wide))]
    window = {
        "pads": np.append(pads[0], pads[1] + extra).tolist(),
        "strides": (extra + strides).tolist(),
    }
    y = layer("Conv", layer.x, weights, *biases, **window)
    y = _interleaved(layer, y, len(weight), factors)
    padded = layer("Add", layer.sizes(layer.x, 2), (pads.sum(0) - kernel + strides).tolist())
    return layer("Slice", y, [0] * count, layer("Div", padded, strides), list(range(2, layer.rank)))


def _is_large_filter(graph: Graph, node: Node) -> bool:
    shape = weight_shape(graph, node)
    return len(shape) == 4 and shape[1] == 1 and _is_large(graph, node)


@layer_rewrite("Conv", "as a separable filter, with one Conv for each axis", _is_large_filter)
def filter_by_axis(layer: Layer) -> str:
    """Split a separable filter, such as a blur, in two. 9×9 Conv -> 9×1 Conv, 1×9 Conv."""
    weight = layer.weight(1)
    left, sizes, right = np.linalg.svd(weight.astype(np.float64))
    require((sizes[..., 1] <= RANK_ONE * sizes[..., 0]).all())
    _only_if_window_fits(layer)
    down = layer.number(left[..., :1] * sizes[..., :1, None])
    across = layer.number(right[..., :1, :])
    x = layer.like(layer.x, down, "", **_window(layer, 0, None))
    return layer.like(x, across, group=len(weight), **_window(layer, None, 1))


PASSES = passes_in(globals())
