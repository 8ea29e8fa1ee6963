"""A float model, and the lower precisions for the whole of it."""

from functools import partial

from onnxprof.graph.graph import Node
from onnxprof.graph.op_types import family
from onnxprof.passes.base import Match, ModelContext, Rule, Safety, Times
from onnxprof.passes.editor import Editor
from onnxprof.passes.quantization import static_int8
from onnxprof.passes.quantization.converters import converted, fold, has_wide_accumulators
from onnxprof.passes.quantization.weights import has_float_weights
from onnxprof.runtime.devices.providers import provider_named


def _in_fp32(context: ModelContext, *ops: str) -> list[Node]:
    nodes = context.nodes(*ops) if context.model.precision == "fp32" else []
    return [node for node in nodes if has_float_weights(context.graph, node, None)]


def _check_static(context: ModelContext) -> Match:
    """A decoder's tensors vary too much."""
    provider = provider_named(context.measurement.case.provider)
    real = "int8" in provider.precisions and not context.generation
    return Match(
        static_int8.can_lower(context.graph) if real and context.model.precision == "fp32" else []
    )


def _check_fine(context: ModelContext) -> Match:
    """Without convolutions, or in the symmetric form, it is the same as the plain one."""
    match, provider = _check_static(context), provider_named(context.measurement.case.provider)
    differs = not provider.int8_recipe and any(node.op == "Conv" for node in match.nodes)
    return match if differs else Match([])


def _check_dynamic(context: ModelContext) -> Match:
    return Match(_in_fp32(context, "MatMul", "Gemm", "LSTM", "Attention") if context.on_cpu else [])


def _check_fp16(context: ModelContext) -> Match:
    provider = provider_named(context.measurement.case.provider)
    has = context.machine.instruction_sets
    # A provider that runs on the processor only gains if that computes in fp16.
    computes = provider.asynchronous or "asimdhp" in has or "avx512_fp16" in has
    real = "asimdhp" in has if context.on_cpu else "fp16" in provider.precisions and computes
    return Match(_in_fp32(context, "Conv", "MatMul", "Gemm") if real else [])


def _check_bf16(context: ModelContext) -> Match:
    """The CPU provider has bf16 kernels for Arm alone, where the instruction set has this name."""
    real = context.on_cpu and "bf16" in context.machine.instruction_sets
    return Match(_in_fp32(context, "MatMul", "Gemm") if real else [])


def _convolutions(times: Times) -> float:
    return sum(ms for op, ms in times.by_op_type.items() if family(op) == "Conv")


def _convert(recipe: str, editor: Editor, _: list[Node]) -> None:
    context = editor.context
    wide = has_wide_accumulators(context.instruction_sets)
    editor.proto = converted(editor.proto, context.folder, recipe, wide, context.excluded)


_lowering = partial(Rule, safety=Safety.LOSSY)
RULES = [
    *(
        _lowering(
            key,
            check,
            fix=partial(static_int8.fix, fine),
            affected_ms=_convolutions,
            lowers_to="int8",
            calibrates=True,
            prepare=fold,
            lower_one=partial(static_int8.lower_one, fine),
            chains=True,
        )
        for key, check, fine in (
            ("int8_static", _check_static, False),
            ("int8_static_fine", _check_fine, True),
        )
    ),
    _lowering("int8_dynamic", _check_dynamic, fix=partial(_convert, "dynamic"), lowers_to="int8"),
    _lowering("fp16", _check_fp16, fix=partial(_convert, "fp16"), lowers_to="fp16"),
    _lowering(
        "bf16",
        _check_bf16,
        options={"mlas.enable_gemm_fastmath_arm64_bfloat16": "1"},
        all_or_none=True,
        lowers_to="bf16",
    ),
]
