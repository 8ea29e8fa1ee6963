"""Matrix products with float weights, and the ways to compute them in 8 or 4 bits.

A convolution with a kernel of one position, or along one axis, is such a product too.
"""

import math
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from onnxprof.graph.graph import Graph, Node
from onnxprof.inputs.decoder_io import caches_of
from onnxprof.passes.base import Quantizer
from onnxprof.passes.editor import MICROSOFT, Editor
from onnxprof.passes.quantization.calibration import calibrated
from onnxprof.passes.quantization.converters import has_wide_accumulators, in_recent_opset
from onnxprof.passes.quantization.weights import (
    grouped,
    has_float_weights,
    input_key,
    paired_steps,
    weight_shape,
    with_bias,
)
from onnxprof.profiler.model_context import Match, ModelContext

# Each weight and each activation shares a scale with this many neighbours, by the weights' bits.
BLOCKS = {8: 128, 4: 32}
# A decoder's activations have outliers, and its next token turns on small differences.
# Once they are smoothed, its blocks can be twice this size.
FINE_BLOCK = 32
# With fewer inputs or outputs than this for each position, the conversions outweigh the product.
LEAST_WIDTH = 32
# A call's largest value is this many times a typical token's where tokens need their own scales.
UNEVEN = 3.0
END = np.iinfo(np.int64).max

Product = Callable[[Editor, Node], str]


def find(context: ModelContext) -> Match:
    nodes = context.nodes("MatMul", "Gemm") if context.on_cpu else []
    return Match([node for node in nodes if has_float_weights(context.graph, node)])


def _is_product(graph: Graph, node: Node, ranks: tuple[int, ...]) -> bool:
    if node.op != "Conv":
        return node.op in ("MatMul", "Gemm") and has_float_weights(graph, node)
    if not any(has_float_weights(graph, node, rank) for rank in ranks):
        return False
    outputs, inputs, *kernel = weight_shape(graph, node)
    plain = node.attributes.get("group", 1) == 1 and node.attributes.get("auto_pad", "NOTSET") in (
        "NOTSET",
        "VALID",
    )
    wide = min(outputs, inputs * math.prod(kernel)) >= LEAST_WIDTH
    return plain and wide and (len(kernel) == 1 or math.prod(kernel) == 1)


def _with_convolutions(context: ModelContext, ranks: tuple[int, ...]) -> Match:
    nodes = context.graph.nodes if context.on_cpu else []
    return Match([node for node in nodes if _is_product(context.graph, node, ranks)])


def _weight(editor: Editor, node: Node) -> Any:
    """With a row for each input channel, at each position in the kernel."""
    weight = grouped(editor, node)[0]
    return weight.transpose(2, 1, 0).reshape(-1, len(weight))


def _once(editor: Editor, node: Node, key: Any, make: Callable[[Any], list[Any]]) -> list[Any]:
    """Constants made from a weight, which a merged decoder's two branches then still share."""
    key = (key, node.inputs[1], node.attributes.get("transB"), node.attributes.get("alpha"))
    if key not in editor.shared:
        weight = _weight(editor, node)
        editor.shared[key] = [*weight.shape, *map(editor.constant, make(weight))]
    return list(editor.shared[key])


def _factors(editor: Editor, node: Node) -> Any:
    """What to divide its input's channels by, which moves half of their outliers into the weights.

    This is the method of SmoothQuant (Xiao and others, 2022). A body's tensors cannot be read.
    """
    if "smoothing" not in editor.shared:
        widest: dict[Any, Any] = defaultdict(float)
        for each in editor.graph.nodes:
            fixed = not each.owner and not editor.graph.replaceable.intersection(each.inputs)
            if fixed and _is_product(editor.graph, each, (3, 4)):
                key = input_key(editor, each)
                widest[key] = np.maximum(widest[key], abs(grouped(editor, each)).max((0, 1, 3)))
        seen = calibrated(editor, widest)
        highest = {
            k: np.maximum(seen[k].highest, -seen[k].lowest).max(0) for k in widest if k in seen
        }
        editor.shared["smoothing"] = {
            key: np.sqrt(_floored(reach) / _floored(widest[key])).astype(np.float32)
            for key, reach in highest.items()
        }
    return editor.shared["smoothing"].get(input_key(editor, node))


def _floored(values: Any) -> Any:
    """A channel that was quiet in a few samples may not be so in others."""
    return np.maximum(values, max(np.median(values) / 2, 1e-6))


def _smoothed(editor: Editor, x: str, factors: Any) -> str:
    if factors is None:
        return x
    # With one constant for all the products of one input, the runtime scales that input once.
    if ("factors", x) not in editor.shared:
        editor.shared["factors", x] = editor.constant(1 / factors)
    return str(editor.add("Mul", x, editor.shared["factors", x]))


def _in_8_bits(editor: Editor, node: Node, factors: Any) -> list[str]:
    """The integers, and a scale for each column."""

    def quantised(weight: Any) -> list[Any]:
        weight = weight if factors is None else weight * np.resize(factors, len(weight))[:, None]
        wide = has_wide_accumulators(editor.context.instruction_sets)
        scales = abs(weight).max(0) / 127 if wide else paired_steps(weight.T[None, ..., None])[0]
        scales = np.maximum(scales, np.float32(1e-32))
        return [np.round(weight / scales).astype(np.int8), scales]

    return _once(editor, node, None if factors is None else node.inputs[0], quantised)[2:]


def per_call(editor: Editor, node: Node) -> str:
    """With one scale for all its input, which is found in each call."""
    factors = _factors(editor, node)
    integers, scales = _in_8_bits(editor, node, factors)
    if node.op == "Conv":
        return _convolution(editor, node, factors, integers, scales)
    x = _smoothed(editor, node.inputs[0], factors)
    # The runtime rounds an input once for all its readers, and joins the rest into one kernel.
    x, step, zero = editor.add("DynamicQuantizeLinear", x, outputs=3)
    sums = editor.add("Cast", editor.add("MatMulInteger", x, integers, zero), to=1)
    return with_bias(editor, node, editor.add("Mul", sums, editor.add("Mul", step, scales)))


def _convolution(editor: Editor, node: Node, factors: Any, integers: str, scales: str) -> str:
    """With its channels last, and each position's neighbours beside it."""
    kernel, attributes = weight_shape(editor.graph, node)[2:], node.attributes
    axes = list(range(1, len(kernel) + 1))
    x = editor.add("Transpose", node.inputs[0], perm=[0, *(axis + 1 for axis in axes), 1])
    x = _smoothed(editor, x, factors)
    if any(pads := attributes.get("pads", ())):
        x = editor.add("Pad", x, [0, *pads[: len(axes)], 0, 0, *pads[len(axes) :], 0])
    x, step, zero = editor.add("DynamicQuantizeLinear", x, outputs=3)
    strides, gap = attributes.get("strides", [1] * len(axes)), attributes.get("dilations", [1])[0]
    if kernel[0] > 1 or max(strides) > 1:
        bounds = ((at * gap, (at + 1 - kernel[0]) * gap or END) for at in range(kernel[0]))
        shifted = [
            editor.add("Slice", x, [start] * len(axes), [end] * len(axes), axes, strides)
            for start, end in bounds
        ]
        x = editor.add("Concat", *shifted, axis=-1)
    inputs = (x, integers, step, scales, zero, "", *node.inputs[2:])
    result = editor.add("MatMulIntegerToFloat", *inputs, domain=MICROSOFT)
    return str(editor.add("Transpose", result, perm=[0, len(axes) + 1, *axes]))


def per_token(editor: Editor, node: Node) -> str:
    """The runtime's kernel has one scale for all its input, so each row is scaled to fit first."""
    if node.op == "Conv":
        return per_call(editor, node)
    x, factors = node.inputs[0], _factors(editor, node)
    weight = _in_8_bits(editor, node, factors)
    if "tiny" not in editor.shared:
        editor.shared["tiny"] = editor.constant(np.float32(1e-30))
    x = _smoothed(editor, x, factors)
    highest = editor.add_in_opset("ReduceMax", editor.add("Abs", x), axes=[-1])
    highest = editor.add("Add", highest, editor.shared["tiny"])
    result = editor.add(
        "DynamicQuantizeMatMul", editor.add("Div", x, highest), *weight, domain=MICROSOFT
    )
    return with_bias(editor, node, editor.add("Mul", result, highest))


def per_call_or_token(editor: Editor, node: Node) -> str:
    """In a few layers of a transformer, one token's values dwarf those of all the others."""
    if node.op != "Conv" and (factors := _factors(editor, node)) is not None:
        seen = calibrated(editor, ())[input_key(editor, node)]
        calls, tokens = (
            np.median((abs(each) / factors).max(1))
            for each in (np.maximum(seen.highest, -seen.lowest), seen.values)
        )
        if calls > UNEVEN * tokens:
            return per_token(editor, node)
    return per_call(editor, node)


def in_blocks(bits: int, editor: Editor, node: Node, fine: bool = False) -> str:
    x, size, zero = node.inputs[0], FINE_BLOCK if fine else BLOCKS[bits], 2 ** (bits - 1)
    factors = _factors(editor, node) if fine else None
    size *= 1 if factors is None else 2

    def quantised(weight: Any) -> list[Any]:
        weight = weight if factors is None else weight * factors[:, None]
        padded = np.pad(weight.T, [(0, 0), (0, -len(weight) % size)])
        blocks = padded.reshape(len(padded), -1, size)
        # A block's largest value gets the one level that has no opposite.
        scales = np.take_along_axis(blocks, abs(blocks).argmax(2, keepdims=True), 2) / -zero
        levels = np.round(blocks / np.where(scales == 0, 1, scales)) + zero
        levels = levels.clip(0, 2 * zero - 1).astype(np.uint8)
        return [levels if bits == 8 else levels[..., ::2] | levels[..., 1::2] << 4, scales.ravel()]

    rows, columns, *weight = _once(editor, node, None if factors is None else x, quantised)
    sizes = {"K": rows, "N": columns, "bits": bits, "block_size": size, "accuracy_level": 4}
    return with_bias(
        editor,
        node,
        editor.add(
            "MatMulNBits", _smoothed(editor, x, factors), *weight, domain=MICROSOFT, **sizes
        ),
    )


def _replace(quantize: Product, main: str, editor: Editor, nodes: list[Node]) -> None:
    for node in nodes:
        chief = "MatMulIntegerToFloat" if node.op == "Conv" else main
        editor.replace(node, quantize(editor, node), chief)


def _suits(graph: Graph, node: Node) -> float:
    """A 2-D convolution must change its layout to become a MatMul."""
    return 0.4 if node.op == "Conv" and len(weight_shape(graph, node)) > 3 else 1


_calibrated = partial(Quantizer, calibrates=True, prepare=in_recent_opset, suits=_suits)
PASSES = [
    _calibrated(
        "weights_8bit_fine",
        lambda context: find(context) if caches_of(context.model) else Match([]),
        partial(_replace, partial(in_blocks, 8, fine=True), "MatMulNBits"),
        gain=0.5,
    ),
    _calibrated(
        "int8_per_token",
        lambda context: _with_convolutions(context, (3,)),
        partial(_replace, per_token, "DynamicQuantizeMatMul"),
        gain=0.5,
        quantize_layer=per_token,
    ),
    _calibrated(
        "int8_smoothed",
        lambda context: _with_convolutions(context, (3, 4)),
        partial(_replace, per_call_or_token, "MatMulInteger DynamicQuantizeMatMul"),
        gain=0.6,
        quantize_layer=per_call_or_token,
    ),
    Quantizer(
        "weights_8bit",
        find,
        partial(_replace, partial(in_blocks, 8), "MatMulNBits"),
        finer=("weights_8bit_fine",),
    ),
    Quantizer(
        "weights_4bit",
        find,
        partial(_replace, partial(in_blocks, 4), "MatMulNBits"),
        gain=0.15,
        precision="int4",
        finer=("weights_8bit", "weights_8bit_fine"),
    ),
]
