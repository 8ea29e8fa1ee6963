"""Writes a kernel's shapes and its operator as a reader of the model would know them."""

from collections.abc import Iterable

from onnxprof.graph.op_types import ELEMENTWISE, QUANTIZING, family
from onnxprof.profiler.kinds import CONTROL_FLOW
from onnxprof.results.measurement import Kernel


def dims_text(shape: Iterable[int] | None) -> str:
    return "×".join(map(str, shape or ())) or "scalar"


def shapes_of(kernel: Kernel) -> tuple[list[list[int]], list[list[int]]]:
    """Return the input and output shapes in the user's model, or else those that were traced."""
    if kernel.layer_outputs:
        return kernel.layer_inputs, kernel.layer_outputs
    return [shape for _, shape in kernel.inputs], [shape for _, shape in kernel.outputs]


def shape_text(kernel: Kernel) -> str:
    """Describe the size of a kernel's work, as in `1×16×56×56 → 1×32×28×28, filter 3×3`."""
    inputs, outputs = shapes_of(kernel)
    # The first input of these is only a condition or a count, or is not a tensor.
    if not inputs or not outputs or kernel.kind == CONTROL_FLOW or "Sequence" in kernel.op_type:
        return ""
    op, settings = (kernel.layer_types or [kernel.op_type])[0], kernel.attributes
    first, result = dims_text(inputs[0]), dims_text(outputs[0])
    weights = [shape for _, shape in kernel.weights]
    parts = [first if first == result else f"{first} → {result}"]
    if op in ("MatMul", "Gemm", "FusedMatMul") and (second := inputs[1:] or weights):
        operands = ((inputs[0], "transA"), (second[0], "transB"))
        transposed = ([*x[:-2], *x[:-3:-1]] if settings.get(flag) else x for x, flag in operands)
        parts = [" @ ".join(map(dims_text, transposed))]
    elif op == "Einsum":
        parts = [", ".join(map(dims_text, inputs)), str(settings.get("equation", ""))]
    elif op in ELEMENTWISE and len(inputs) == 2 and all(inputs) and inputs[0] != inputs[1]:
        parts = [f"{first} with {dims_text(inputs[1])}"]
    is_conv = family(op) in ("Conv", "ConvTranspose")
    window = settings.get("kernel_shape") or (is_conv and weights and weights[0][2:])
    if window and kernel.kind != "pointwise conv":
        parts.append(f"{'filter' if is_conv else 'window'} {dims_text(window)}")
    parts.append(str(settings.get("mode", "")))
    if max(settings.get("dilations") or [1]) > 1:
        parts.append(f"dilation {max(settings['dilations'])}")
    parts[0] = f"e.g. {parts[0]}" if kernel.shapes_vary else parts[0]
    dtypes = [dtype for dtype, _ in kernel.inputs[:1] if dtype != "float"]
    return ", ".join(filter(None, [*parts, *dtypes]))


def computed_types(kernel: Kernel) -> list[str]:
    """Return the types of a kernel's layers, without those that only quantize for the others."""
    return [op for op in kernel.layer_types if op not in QUANTIZING] or kernel.layer_types


def operator_text(kernel: Kernel) -> str:
    """Return the user's name for what a kernel computes, such as SiLU for a QuickGelu kernel."""
    types = computed_types(kernel)
    # Exporters write SiLU as these two layers, and the runtime fuses them again.
    if sorted(types) == ["Mul", "Sigmoid"]:
        return "SiLU"
    is_new_fusion = len(types) > 1 and family(types[0]) != family(kernel.op_type)
    return kernel.op_type if not types or is_new_fusion else types[0]
