"""Quantize MatMuls to 8 or 4 bits. Those inside an If are quantized without calibration.

Finds: MatMul and Gemm with float weights, on the CPU. `int8_smoothed` also takes 1×1 and 1-D
    convolutions, and `int8_per_token` 1-D ones. `weights_8bit_fine` needs a key-value cache.
Why it is slow: Floats take four times the memory of 8-bit integers, and have slower kernels.
Example: MatMul -> DynamicQuantizeLinear, MatMulInteger for `int8_smoothed`. MatMul -> MatMulNBits
    for the three `weights_` passes.

`int8_smoothed` computes one scale for a layer's input in each call. As in SmoothQuant, channels
with outliers are scaled down, and their weights up. A layer in which one token dwarfs the others
gets a scale for each token.

`int8_per_token` gives every layer a scale for each token, which is more accurate and slower.

`weights_8bit` has a scale for each block of 128 weights.

`weights_8bit_fine` has blocks of 64 and also smooths the outliers. Without samples, it has blocks
of 32 instead.

`weights_4bit` has blocks of 32, and is skipped if 8-bit weights are already over the limit.

Leaves alone: Layers with fewer than 1,024 weights.
"""

import math
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from onnxprof.graph.builder import END
from onnxprof.graph.graph import Graph, Node
from onnxprof.inputs.decoder_io import caches_of
from onnxprof.passes.base import Quantizer
from onnxprof.passes.editor import MICROSOFT, Editor
from onnxprof.passes.quantization import weights
from onnxprof.passes.quantization.calibration import calibrated
from onnxprof.passes.quantization.converters import has_wide_accumulators, in_recent_opset
from onnxprof.passes.quantization.weights import has_float_weights, input_key, with_bias
from onnxprof.profiler.model_context import Match, ModelContext

# Each weight and each activation shares a scale with this many neighbors, by the weights' bits.
BLOCKS = {8: 128, 4: 32}
# A decoder's activations have outliers, and its next token turns on small differences.
# Once they are smoothed, its blocks can be twice this size.
FINE_BLOCK = 32
# With fewer inputs or outputs than this for each position, the conversions outweigh the MatMul.
MIN_WIDTH = 32
# A call's largest value is this many times a typical token's where tokens need their own scales.
UNEVEN = 3.0


def _is_matmul(graph: Graph, node: Node, ranks: tuple[int, ...]) -> bool:
    """Return whether a layer is a float MatMul, or a convolution that can be written as one."""
    if node.op != "Conv":
        return node.op in ("MatMul", "Gemm") and has_float_weights(graph, node)
    if not any(has_float_weights(graph, node, rank) for rank in ranks):
        return False
    outputs, inputs, *kernel = weights.weight_shape(graph, node)
    has_fixed_pads = node.attributes.get("auto_pad", "NOTSET") in ("NOTSET", "VALID")
    plain = has_fixed_pads and node.attributes.get("group", 1) == 1
    wide = min(outputs, inputs * math.prod(kernel)) >= MIN_WIDTH
    return plain and wide and (len(kernel) == 1 or math.prod(kernel) == 1)


def find(context: ModelContext, ranks: tuple[int, ...] = ()) -> Match:
    """Match the float MatMuls, and the convolutions whose weights have one of these ranks."""
    nodes = context.graph.nodes if context.on_cpu else []
    return Match([node for node in nodes if _is_matmul(context.graph, node, ranks)])


def _once(editor: Editor, node: Node, key: Any, make: Callable[[Any], list[Any]]) -> list[Any]:
    """Add the arrays `make(weight)` as constants, only once for each `key` and layer weight.

    Return the weight matrix's row and column counts, followed by the constants' names.
    """
    key = (key, node.inputs[1], node.attributes.get("transB"), node.attributes.get("alpha"))
    if key not in editor.shared:
        weight = weights.grouped(editor, node)[0]
        # It gets a row for each input channel at each position in the kernel.
        weight = weight.transpose(2, 1, 0).reshape(-1, len(weight))
        editor.shared[key] = [*weight.shape, *map(editor.constant, make(weight))]
    return list(editor.shared[key])


def _factors(editor: Editor, node: Node) -> Any:
    """Return a layer's SmoothQuant divisor for each input channel, or None if it has none.

    Dividing by them moves half of the activations' outliers into the weights (Xiao and others,
    2022). Layers inside an If or a Loop cannot be calibrated.
    """
    if "smoothing" not in editor.shared:
        widest: dict[Any, Any] = defaultdict(float)
        for layer in editor.graph.nodes:
            fixed = not layer.owner and not editor.graph.replaceable.intersection(layer.inputs)
            if fixed and _is_matmul(editor.graph, layer, (3, 4)):
                key = input_key(editor, layer)
                by_channel = abs(weights.grouped(editor, layer)).max((0, 1, 3))
                widest[key] = np.maximum(widest[key], by_channel)
        seen = calibrated(editor, widest)
        highest = {key: seen[key].magnitudes.max(0) for key in widest if key in seen}
        editor.shared["smoothing"] = {
            key: np.sqrt(_floored(magnitudes) / _floored(widest[key])).astype(np.float32)
            for key, magnitudes in highest.items()
        }
    return editor.shared["smoothing"].get(input_key(editor, node))


def _floored(values: Any) -> Any:
    """Raise each channel's magnitude to at least half the median over all channels.

    A channel that is small in the calibration samples may be larger on other data.
    """
    return np.maximum(values, max(np.median(values) / 2, 1e-6))


def _smoothed(editor: Editor, x: str, factors: Any) -> str:
    """Divide a tensor's channels by their factors, if there are any."""
    if factors is None:
        return x
    # With one constant for all the MatMuls of one input, the runtime scales that input once.
    if ("factors", x) not in editor.shared:
        editor.shared["factors", x] = editor.constant(1 / factors)
    return editor.add("Mul", x, editor.shared["factors", x])


def _in_8_bits(editor: Editor, node: Node, factors: Any) -> list[str]:
    """Add a layer's weights as int8 constants. Return their name and that of the column scales."""

    def quantized(weight: Any) -> list[Any]:
        weight = weight if factors is None else weight * np.resize(factors, len(weight))[:, None]
        wide = has_wide_accumulators(editor.context.instruction_sets)
        grouped = weight.T[None, ..., None]
        scales = abs(weight).max(0) / 127 if wide else weights.paired_steps(grouped)[0]
        scales = np.maximum(scales, np.float32(1e-32))
        return [np.round(weight / scales).astype(np.int8), scales]

    return _once(editor, node, None if factors is None else node.inputs[0], quantized)[2:]


def per_call(editor: Editor, node: Node) -> str:
    """Add a dynamically quantized int8 copy of a layer, with one scale for its whole input."""
    factors = _factors(editor, node)
    integers, scales = _in_8_bits(editor, node, factors)
    if node.op == "Conv":
        return _convolution(editor, node, factors, integers, scales)
    x = _smoothed(editor, node.inputs[0], factors)
    # The runtime rounds an input once for all its readers, and joins the rest into one kernel.
    x, step, zero = editor.add_multi("DynamicQuantizeLinear", x, outputs=3)
    sums = editor.cast(editor.add("MatMulInteger", x, integers, zero), np.float32)
    return with_bias(editor, node, editor.add("Mul", sums, editor.add("Mul", step, scales)))


def _convolution(editor: Editor, node: Node, factors: Any, integers: str, scales: str) -> str:
    """Add a convolution as an int8 MatMul, by unfolding its input windows (im2col)."""
    kernel, attributes = weights.weight_shape(editor.graph, node)[2:], node.attributes
    axes = list(range(1, len(kernel) + 1))
    x = editor.add("Transpose", node.inputs[0], perm=[0, *(axis + 1 for axis in axes), 1])
    x = _smoothed(editor, x, factors)
    if any(pads := attributes.get("pads", ())):
        x = editor.add("Pad", x, [0, *pads[: len(axes)], 0, 0, *pads[len(axes) :], 0])
    x, step, zero = editor.add_multi("DynamicQuantizeLinear", x, outputs=3)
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
    return editor.add("Transpose", result, perm=[0, len(axes) + 1, *axes])


def per_token(editor: Editor, node: Node) -> str:
    """Add an int8 copy of a layer that has a separate activation scale for each token."""
    if node.op == "Conv":
        return per_call(editor, node)
    x, factors = node.inputs[0], _factors(editor, node)
    weight = _in_8_bits(editor, node, factors)
    if "tiny" not in editor.shared:
        editor.shared["tiny"] = editor.constant(np.float32(1e-30))
    x = _smoothed(editor, x, factors)
    highest = editor.add_in_opset("ReduceMax", editor.add("Abs", x), axes=[-1])
    highest = editor.add("Add", highest, editor.shared["tiny"])
    x = editor.add("Div", x, highest)
    result = editor.add("DynamicQuantizeMatMul", x, *weight, domain=MICROSOFT)
    return with_bias(editor, node, editor.add("Mul", result, highest))


def per_call_or_token(editor: Editor, node: Node) -> str:
    """Add an int8 copy of a layer, with one activation scale or with one for each token.

    Per-token scales are used if calibration shows that some tokens are far larger than the rest.
    """
    if node.op != "Conv" and (factors := _factors(editor, node)) is not None:
        seen = calibrated(editor, ())[input_key(editor, node)]
        calls = np.median((seen.magnitudes / factors).max(1))
        tokens = np.median((abs(seen.values) / factors).max(1))
        if calls > UNEVEN * tokens:
            return per_token(editor, node)
    return per_call(editor, node)


def in_blocks(bits: int, editor: Editor, node: Node, fine: bool = False) -> str:
    """Add a copy of a layer as MatMulNBits, with its weights quantized in blocks to `bits` bits.

    With `fine`, the blocks are smaller, and SmoothQuant is applied to the layer's input.
    """
    x, size, zero = node.inputs[0], FINE_BLOCK if fine else BLOCKS[bits], 2 ** (bits - 1)
    factors = _factors(editor, node) if fine else None
    size *= 1 if factors is None else 2

    def quantized(weight: Any) -> list[Any]:
        weight = weight if factors is None else weight * factors[:, None]
        padded = np.pad(weight.T, [(0, 0), (0, -len(weight) % size)])
        blocks = padded.reshape(len(padded), -1, size)
        # A block's largest value gets the one level that has no opposite.
        scales = np.take_along_axis(blocks, abs(blocks).argmax(2, keepdims=True), 2) / -zero
        levels = np.round(blocks / np.where(scales == 0, 1, scales)) + zero
        levels = levels.clip(0, 2 * zero - 1).astype(np.uint8)
        return [levels if bits == 8 else levels[..., ::2] | levels[..., 1::2] << 4, scales.ravel()]

    rows, columns, *weight = _once(editor, node, None if factors is None else x, quantized)
    sizes = {"K": rows, "N": columns, "bits": bits, "block_size": size, "accuracy_level": 4}
    x = _smoothed(editor, x, factors)
    return with_bias(editor, node, editor.add("MatMulNBits", x, *weight, domain=MICROSOFT, **sizes))


def _apply(quantize: Callable[[Editor, Node], str], editor: Editor, nodes: list[Node]) -> None:
    kernels = "MatMulInteger DynamicQuantizeMatMul MatMulIntegerToFloat MatMulNBits"
    for node in nodes:
        editor.replace(node, quantize(editor, node), kernels)


def _find_in_decoder(context: ModelContext) -> Match:
    return find(context) if caches_of(context.model) else Match([])


def _suits(graph: Graph, node: Node) -> float:
    """Return the fraction of int8's usual speedup to expect: less for a 2-D Conv."""
    return 0.4 if node.op == "Conv" and len(weights.weight_shape(graph, node)) > 3 else 1


def _dynamic(
    key: str, ranks: tuple[int, ...], quantize: Any, gain: float, summary: str
) -> Quantizer:
    """Make a quantizer for MatMuls, and for convolutions whose weights have one of these ranks."""
    matcher, apply = partial(find, ranks=ranks), partial(_apply, quantize)
    return _calibrated(key, matcher, apply, gain=gain, quantize_layer=quantize, summary=summary)


_calibrated = partial(Quantizer, calibrates=True, prepare=in_recent_opset, suits=_suits)
_in_8, _in_4 = (partial(_apply, partial(in_blocks, bits)) for bits in (8, 4))
_in_8_fine = partial(_apply, partial(in_blocks, 8, fine=True))
PASSES = [
    _calibrated(
        "weights_8bit_fine",
        _find_in_decoder,
        _in_8_fine,
        gain=0.5,
        summary="Quantize MatMul weights to 8 bits, in smaller blocks that are more accurate.",
    ),
    _dynamic(
        "int8_per_token",
        (3,),
        per_token,
        gain=0.5,
        summary="Quantize MatMuls to int8, with a scale for each token.",
    ),
    _dynamic(
        "int8_smoothed",
        (3, 4),
        per_call_or_token,
        gain=0.6,
        summary="Quantize MatMuls to int8, after smoothing outliers as in SmoothQuant.",
    ),
    Quantizer(
        "weights_8bit",
        find,
        _in_8,
        finer=("weights_8bit_fine",),
        summary="Quantize MatMul weights to 8 bits.",
    ),
    Quantizer(
        "weights_4bit",
        find,
        _in_4,
        gain=0.15,
        precision="int4",
        finer=("weights_8bit", "weights_8bit_fine"),
        summary="Quantize MatMul weights to 4 bits.",
    ),
]
