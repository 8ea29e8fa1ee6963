"""Convert a whole fp32 model to int8.

Finds: `int8_static` takes convolutions, MatMuls and the elementwise layers between them, with
    ranges from your samples. `int8_static_fine` leaves the elementwise layers in float, so that
    every channel can have a factor of its own. `int8_dynamic` is the runtime's dynamic quantizer,
    for MatMul, Gemm, LSTM and Attention.
Why it is slow: Floats take more memory than integers, and have slower kernels.
Example: Conv, Relu -> DequantizeLinear, Conv, QuantizeLinear, which runs as one integer kernel. The
    static passes calibrate once, and share that. Each tensor's range is clipped to minimize its
    quantization error, and ends where the activation function after it saturates. Channels whose
    ranges differ widely are rescaled by factors that fold into the weights (cross-layer
    equalization). Each bias is adjusted for the mean error of its rounded weights (bias
    correction).
Leaves alone: The static passes leave masks, settings, the small layers at the end and the bodies of
    an If in float, and are not tried with `--generate`.
"""

from collections.abc import Callable
from functools import partial

from onnxprof.graph.graph import Graph, Node
from onnxprof.graph.op_types import family
from onnxprof.passes.base import Quantizer
from onnxprof.passes.quantization import static_int8
from onnxprof.passes.quantization.converters import dynamic_int8, fold
from onnxprof.passes.quantization.weights import has_float_weights
from onnxprof.profiler.model_context import Match, ModelContext
from onnxprof.runtime.devices.providers import provider_named


def float_layers(context: ModelContext, *ops: str) -> list[Node]:
    """Return the layers of these types that have float weights, if the model is in fp32."""
    nodes = context.nodes(*ops) if context.model.precision == "fp32" else []
    return [node for node in nodes if has_float_weights(context.graph, node, None)]


def _find_static(context: ModelContext) -> Match:
    """Match the layers that static int8 can quantize.

    Nothing matches in text generation, where activations vary too much for fixed ranges.
    """
    provider = provider_named(context.measurement.case.provider)
    real = "int8" in provider.precisions and not context.generation
    usable = real and context.model.precision == "fp32"
    return Match(static_int8.can_quantize(context.graph) if usable else [])


def _find_fine(context: ModelContext) -> Match:
    """Find the layers to quantize, if `int8_static_fine` and `int8_static` differ on this model."""
    match, provider = _find_static(context), provider_named(context.measurement.case.provider)
    differs = not provider.int8_recipe and any(node.op == "Conv" for node in match.nodes)
    return match if differs else Match([])


def _find_dynamic(context: ModelContext) -> Match:
    nodes = float_layers(context, "MatMul", "Gemm", "LSTM", "Attention")
    return Match(nodes if context.on_cpu else [])


def _suits_static(graph: Graph, node: Node) -> float:
    """Return the fraction of static int8's speedup to expect: low, except for convolutions.

    Static ranges are seldom accurate enough for MatMuls.
    """
    return 1 if family(node.op) == "Conv" else 0.3


def _suits_dynamic(graph: Graph, node: Node) -> float:
    """Return the fraction of dynamic int8's speedup to expect: low for MatMul and Gemm.

    For those, `int8_smoothed` is more accurate.
    """
    return 0.2 if node.op in ("MatMul", "Gemm") else 1


def _static(
    key: str, find: Callable[[ModelContext], Match], fine: bool, gain: float, summary: str
) -> Quantizer:
    return Quantizer(
        key,
        find,
        partial(static_int8.apply, fine),
        gain=gain,
        prepare=fold,
        summary=summary,
        calibrates=True,
        copies_model=True,
        quantize_layer=partial(static_int8.quantize_layer, fine),
        chains=True,
        suits=_suits_static,
    )


PASSES = [
    _static(
        "int8_static",
        _find_static,
        fine=False,
        gain=0.6,
        summary="Quantize weights and activations to int8, with calibration.",
    ),
    _static(
        "int8_static_fine",
        _find_fine,
        fine=True,
        gain=0.45,
        summary="Quantize to int8, but keep elementwise layers in float.",
    ),
    Quantizer(
        "int8_dynamic",
        _find_dynamic,
        dynamic_int8,
        gain=0.55,
        copies_model=True,
        suits=_suits_dynamic,
        summary="Quantize to int8 with ONNX Runtime's dynamic quantizer.",
    ),
]
