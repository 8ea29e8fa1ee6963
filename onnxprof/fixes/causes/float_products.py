"""Matrix products with float weights, and the ways to compute them in 8 or 4 bits."""

import math
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from onnxprof.fixes.editing import MICROSOFT, Editor
from onnxprof.fixes.fix import Fix, Safety, Scene, Seen
from onnxprof.measure.worker.arrays import load_arrays
from onnxprof.model.graph import Graph, Node
from onnxprof.prepare.precision import has_wide_accumulators
from onnxprof.prepare.samples import evenly
from onnxprof.prepare.wiring import caches_of

# Each weight and each activation shares a scale with this many neighbours, by the weights' bits.
BLOCKS = {8: 128, 4: 32}
# A decoder's activations have outliers, and its next token turns on small differences.
# Once they are smoothed, its blocks can be twice this size.
FINE_BLOCK = 32
# Smaller products gain nothing.
LEAST_WEIGHTS = 1024
MOST_CALIBRATION_CALLS = 32

Product = Callable[[Editor, Node], str]


def has_float_weights(graph: Graph, node: Node, rank: int | None = 2) -> bool:
    kind, shape = graph.constants.get(graph.origin(node.inputs[1], "Transpose"), ("", []))
    if kind != "float" or rank not in (None, len(shape)) or node.attributes.get("transA"):
        return False
    return node.inputs[0] not in graph.static and (not rank or math.prod(shape) >= LEAST_WEIGHTS)


def see(scene: Scene) -> Seen:
    nodes = scene.nodes("MatMul", "Gemm") if scene.on_cpu else []
    return Seen([node for node in nodes if has_float_weights(scene.graph, node)])


def _weight(editor: Editor, node: Node) -> Any:
    """With a row for each input channel."""
    weight = editor.value(node.inputs[1]) * np.float32(node.attributes.get("alpha", 1))
    return weight.T if node.attributes.get("transB") else weight


def _once(editor: Editor, node: Node, key: Any, make: Callable[[Any], list[Any]]) -> list[Any]:
    """Constants made from a weight, which a merged decoder's two branches then still share."""
    key = (key, node.inputs[1], node.attributes.get("transB"), node.attributes.get("alpha"))
    if key not in editor.shared:
        weight = _weight(editor, node)
        editor.shared[key] = [*weight.shape, *map(editor.constant, make(weight))]
    return list(editor.shared[key])


def _with_bias(editor: Editor, node: Node, result: str) -> str:
    if len(node.inputs) < 3 or not (bias := node.inputs[2]):
        return result
    if (beta := node.attributes.get("beta", 1)) != 1:
        bias = editor.add("Mul", bias, np.float32(beta))
    return str(editor.add("Add", result, bias))


def _smoothing(editor: Editor) -> dict[str, Any]:
    """For each product's input, factors that move half of its channels' outliers into the weights.

    This is the method of SmoothQuant (Xiao and others, 2022). A body's tensors cannot be read.
    """
    if "smoothing" not in editor.shared:
        widest: dict[str, Any] = {}
        for node in editor.graph.nodes:
            if (
                node.op in ("MatMul", "Gemm")
                and not node.owner
                and has_float_weights(editor.graph, node)
            ):
                own = abs(_weight(editor, node)).max(axis=1)
                widest[node.inputs[0]] = np.maximum(widest.get(node.inputs[0], 0), own)
        editor.shared["smoothing"] = {
            name: np.sqrt(_floored(highest) / _floored(widest[name])).astype(np.float32)
            for name, highest in _highest(editor, {k: len(v) for k, v in widest.items()}).items()
        }
    return dict(editor.shared["smoothing"])


def _floored(values: Any) -> Any:
    """A channel that was quiet in a few samples may not be so in others."""
    return np.maximum(values, max(np.median(values) / 2, 1e-6))


def _highest(editor: Editor, widths: dict[str, int]) -> dict[str, Any]:
    if not widths or not editor.bench.samples:
        return {}
    rows = (editor.add("Reshape", editor.add("Abs", x), [-1, n]) for x, n in widths.items())
    session = editor.session([editor.add_in_opset("ReduceMax", each, axes=[0]) for each in rows])
    feeds = (
        load_arrays(Path(file)) for file in evenly(editor.bench.samples, MOST_CALIBRATION_CALLS)
    )
    found = zip(*(session.run(None, feed) for feed in feeds), strict=True)
    highest = (np.nan_to_num(np.max(each, axis=0)[0], posinf=0, neginf=0) for each in found)
    return dict(zip(widths, highest, strict=True))


def _smoothed(editor: Editor, x: str, factors: Any) -> str:
    if factors is None:
        return x
    # With one constant for all the products of one input, the runtime scales that input once.
    if ("factors", x) not in editor.shared:
        editor.shared["factors", x] = editor.constant(1 / factors)
    return str(editor.add("Mul", x, editor.shared["factors", x]))


def per_token(editor: Editor, node: Node) -> str:
    """The runtime's kernel has one scale for all its input, so each row is scaled to fit first."""
    x, top = node.inputs[0], 127 if has_wide_accumulators(editor.bench.instruction_sets) else 63
    factors = _smoothing(editor).get(x)

    def quantised(weight: Any) -> list[Any]:
        weight = weight if factors is None else weight * factors[:, None]
        scales = np.maximum(abs(weight).max(axis=0), 1e-30) / np.float32(top)
        return [np.round(weight / scales).astype(np.int8), scales]

    _, _, *weight = _once(editor, node, None if factors is None else x, quantised)
    if "tiny" not in editor.shared:
        editor.shared["tiny"] = editor.constant(np.float32(1e-30))
    x = _smoothed(editor, x, factors)
    highest = editor.add_in_opset("ReduceMax", editor.add("Abs", x), axes=[-1])
    highest = editor.add("Add", highest, editor.shared["tiny"])
    result = editor.add(
        "DynamicQuantizeMatMul", editor.add("Div", x, highest), *weight, domain=MICROSOFT
    )
    return _with_bias(editor, node, editor.add("Mul", result, highest))


def in_blocks(bits: int, editor: Editor, node: Node, fine: bool = False) -> str:
    x, size, zero = node.inputs[0], FINE_BLOCK if fine else BLOCKS[bits], 2 ** (bits - 1)
    factors = _smoothing(editor).get(x) if fine else None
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
    return _with_bias(
        editor,
        node,
        editor.add(
            "MatMulNBits", _smoothed(editor, x, factors), *weight, domain=MICROSOFT, **sizes
        ),
    )


def _lowering(key: str, precision: str, product: Product, main: str, **more: Any) -> Fix:
    def cure(editor: Editor, nodes: list[Node]) -> None:
        for node in nodes:
            editor.replace(node, product(editor, node), main)

    return Fix(
        key, more.pop("see", see), safety=Safety.LOSSY, cure=cure, lowers_to=precision, **more
    )


FIXES = [
    _lowering(
        "weights_8bit_fine",
        "int8",
        partial(in_blocks, 8, fine=True),
        "MatMulNBits",
        see=lambda scene: see(scene) if caches_of(scene.model) else Seen([]),
        calibrates=True,
    ),
    _lowering(
        "int8_per_token",
        "int8",
        per_token,
        "DynamicQuantizeMatMul",
        calibrates=True,
        imitate=per_token,
    ),
    _lowering(
        "weights_8bit",
        "int8",
        partial(in_blocks, 8),
        "MatMulNBits",
        coarser_than=("weights_8bit_fine",),
    ),
    _lowering(
        "weights_4bit",
        "int4",
        partial(in_blocks, 4),
        "MatMulNBits",
        coarser_than=("weights_8bit", "weights_8bit_fine"),
        stake=lambda times: times.layers / 2,
    ),
]
