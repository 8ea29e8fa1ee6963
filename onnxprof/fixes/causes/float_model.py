"""A float model, and the lower precisions that the runtime's own tools and options give."""

from functools import partial

import numpy as np

from onnxprof.fixes.causes.float_products import has_float_weights
from onnxprof.fixes.editing import Editor
from onnxprof.fixes.fix import Fix, Safety, Scene, Seen, Times
from onnxprof.measure.providers import provider_named
from onnxprof.model.graph import Node
from onnxprof.model.op_types import family, is_heavy
from onnxprof.prepare.precision import converted, has_wide_accumulators


def _in_fp32(scene: Scene, *ops: str) -> list[Node]:
    nodes = scene.nodes(*ops) if scene.model.precision == "fp32" else []
    return [node for node in nodes if has_float_weights(scene.graph, node, None)]


def _see_static(scene: Scene) -> Seen:
    """The calibrator cannot read the tensors inside a body, and a decoder's vary too much."""
    nodes = _in_fp32(scene, "Conv", "MatMul", "Gemm") if scene.on_cpu and not scene.loop else []
    return Seen([node for node in nodes if not node.owner])


def _see_dynamic(scene: Scene) -> Seen:
    return Seen(_in_fp32(scene, "MatMul", "Gemm", "LSTM", "Attention") if scene.on_cpu else [])


def _see_fp16(scene: Scene) -> Seen:
    provider = provider_named(scene.measurement.case.provider)
    real = (
        "asimdhp" in scene.machine.instruction_sets
        if scene.on_cpu
        else "fp16" in provider.precisions
    )
    return Seen(_in_fp32(scene, "Conv", "MatMul", "Gemm") if real else [])


def _see_bf16(scene: Scene) -> Seen:
    """The CPU provider has bf16 kernels for Arm alone, where the instruction set has this name."""
    real = scene.on_cpu and "bf16" in scene.machine.instruction_sets
    return Seen(_in_fp32(scene, "MatMul", "Gemm") if real else [])


def _convolutions(times: Times) -> float:
    return sum(ms for op, ms in times.by_op_type.items() if family(op) == "Conv")


def _with_followers(editor: Editor, names: list[str]) -> set[str]:
    """A layer only stays in float if its result is not quantised before the next heavy layer."""
    spared, tensors = set(names), set[str]()
    for node in editor.graph.nodes:
        if node.name in spared or (tensors.intersection(node.inputs[:1]) and not is_heavy(node.op)):
            spared.add(node.name)
            # Past an addition, the tensor belongs to a residual path that many layers share.
            tensors.update(node.outputs if node.op != "Add" else ())
    return spared


def _convert(recipe: str, editor: Editor, _: list[Node]) -> None:
    bench = editor.bench
    wide = has_wide_accumulators(bench.instruction_sets)
    if recipe == "static":
        asked = bench.int8_recipe.startswith("static")
        recipe = bench.int8_recipe if asked else "static-full" if wide else "static"
    spared = _with_followers(editor, bench.spared)
    editor.proto = converted(editor.proto, bench.folder, recipe, wide, bench.samples, spared)


def _imitate_static(editor: Editor, node: Node) -> str:
    """With its input and its weights rounded to 8 bits, but still in float."""
    weight = editor.value(node.inputs[1])
    own = 0 if node.op == "Conv" or node.attributes.get("transB") else weight.ndim - 1
    axes = tuple(axis for axis in range(weight.ndim) if axis != own)
    step = np.maximum(abs(weight).max(axis=axes, keepdims=True), 1e-30) / 127
    x = editor.add(
        "DequantizeLinear", *editor.add("DynamicQuantizeLinear", node.inputs[0], outputs=3)
    )
    return editor.add_like(node, x, np.round(weight / step) * step, *node.inputs[2:])


_lowering = partial(Fix, safety=Safety.LOSSY)
FIXES = [
    _lowering(
        "int8_static",
        _see_static,
        cure=partial(_convert, "static"),
        stake=_convolutions,
        lowers_to="int8",
        calibrates=True,
        imitate=_imitate_static,
    ),
    _lowering("int8_dynamic", _see_dynamic, cure=partial(_convert, "dynamic"), lowers_to="int8"),
    _lowering("fp16", _see_fp16, cure=partial(_convert, "fp16"), lowers_to="fp16"),
    _lowering(
        "bf16",
        _see_bf16,
        options={"mlas.enable_gemm_fastmath_arm64_bfloat16": "1"},
        lowers_to="bf16",
    ),
]
