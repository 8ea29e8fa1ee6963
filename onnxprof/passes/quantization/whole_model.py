"""A float model, and the lower precisions for the whole of it."""

from functools import partial

from onnxprof.graph.graph import Graph, Node
from onnxprof.graph.op_types import family
from onnxprof.passes.base import Quantizer
from onnxprof.passes.editor import Editor
from onnxprof.passes.quantization import static_int8
from onnxprof.passes.quantization.converters import converted, fold, has_wide_accumulators
from onnxprof.passes.quantization.weights import has_float_weights
from onnxprof.profiler.model_context import Match, ModelContext
from onnxprof.runtime.devices.providers import provider_named


def float_layers(context: ModelContext, *ops: str) -> list[Node]:
    nodes = context.nodes(*ops) if context.model.precision == "fp32" else []
    return [node for node in nodes if has_float_weights(context.graph, node, None)]


def _check_static(context: ModelContext) -> Match:
    """A decoder's tensors vary too much."""
    provider = provider_named(context.measurement.case.provider)
    real = "int8" in provider.precisions and not context.generation
    return Match(
        static_int8.can_quantize(context.graph)
        if real and context.model.precision == "fp32"
        else []
    )


def _check_fine(context: ModelContext) -> Match:
    """Without convolutions, or in the symmetric form, it is the same as the plain one."""
    match, provider = _check_static(context), provider_named(context.measurement.case.provider)
    differs = not provider.int8_recipe and any(node.op == "Conv" for node in match.nodes)
    return match if differs else Match([])


def _check_dynamic(context: ModelContext) -> Match:
    return Match(
        float_layers(context, "MatMul", "Gemm", "LSTM", "Attention") if context.on_cpu else []
    )


def _check_fp16(context: ModelContext) -> Match:
    provider = provider_named(context.measurement.case.provider)
    has = context.machine.instruction_sets
    # A provider that runs on the processor only gains if that computes in fp16.
    computes = provider.asynchronous or "asimdhp" in has or "avx512_fp16" in has
    real = "asimdhp" in has if context.on_cpu else "fp16" in provider.precisions and computes
    return Match(float_layers(context, "Conv", "MatMul", "Gemm") if real else [])


def _convert(recipe: str, editor: Editor, _: list[Node]) -> None:
    context = editor.context
    wide = has_wide_accumulators(context.instruction_sets)
    editor.proto = converted(editor.proto, context.folder, recipe, wide, context.excluded)


def _suits_static(graph: Graph, node: Node) -> float:
    """On MatMuls, static ranges are seldom accurate enough."""
    return 1 if family(node.op) == "Conv" else 0.3


def _suits_dynamic(graph: Graph, node: Node) -> float:
    """For MatMuls, onnxprof's own dynamic quantizers are as fast and more accurate."""
    return 0.2 if node.op in ("MatMul", "Gemm") else 1


PASSES = [
    *(
        Quantizer(
            key,
            find,
            partial(static_int8.fix, fine),
            gain=gain,
            prepare=fold,
            calibrates=True,
            copies_model=True,
            quantize_layer=partial(static_int8.quantize_layer, fine),
            chains=True,
            suits=_suits_static,
        )
        for key, find, fine, gain in (
            ("int8_static", _check_static, False, 0.6),
            ("int8_static_fine", _check_fine, True, 0.45),
        )
    ),
    Quantizer(
        "int8_dynamic",
        _check_dynamic,
        partial(_convert, "dynamic"),
        gain=0.55,
        copies_model=True,
        suits=_suits_dynamic,
    ),
    Quantizer("fp16", _check_fp16, partial(_convert, "fp16"), precision="fp16"),
]
