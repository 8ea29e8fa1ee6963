"""A GRU in float, which none of the runtime's quantisers takes. A Scan of int8 products does."""

from typing import Any

import numpy as np
import onnx
from onnx import helper

from onnxprof.graph.graph import Graph, Node
from onnxprof.passes.base import Effect, Pass, Screening
from onnxprof.passes.editor import MICROSOFT, Editor
from onnxprof.passes.quantization.converters import DYNAMIC_OPSET, has_wide_accumulators
from onnxprof.profiler.model_context import Match, ModelContext

# In a smaller state, each step's extra nodes cost more than its product saves.
LEAST_STATE = 64


def _is_plain(graph: Graph, node: Node) -> bool:
    weights, lengths = node.inputs[1:4], node.inputs[4:5]
    attributes = node.attributes
    usual = set(attributes.get("activations", ())[::2]) <= {b"Sigmoid"}
    usual = usual and set(attributes.get("activations", ())[1::2]) <= {b"Tanh"}
    return (
        usual
        and all(graph.is_fixed(name) for name in weights if name)
        and graph.constants.get(weights[0], ("float",))[0] == "float"
        and not (any(lengths) or "clip" in attributes or attributes.get("layout"))
        and attributes.get("hidden_size", 0) >= LEAST_STATE
    )


def find(context: ModelContext) -> Match:
    nodes = context.nodes("GRU") if context.on_cpu and context.opset >= DYNAMIC_OPSET else []
    return Match([node for node in nodes if _is_plain(context.graph, node)])


def _product(editor: Editor, x: str, weight: Any, bias: Any) -> str:
    top = 127 if has_wide_accumulators(editor.context.instruction_sets) else 63
    scales = np.maximum(abs(weight).max(1), 1e-30) / np.float32(top)
    integers = np.round(weight.T / scales).astype(np.int8)
    return str(editor.add("DynamicQuantizeMatMul", x, integers, scales, "", bias, domain=MICROSOFT))


def _step(editor: Editor, node: Node, weight: Any, bias: Any) -> onnx.GraphProto:
    """From the state and the input's products. The gates are update, reset and new."""
    size, add = weight.shape[1], editor.add
    state, fresh = editor.new_name("state"), editor.new_name("input")

    def gates(x: str, first: int, end: int) -> str:
        return str(add("Slice", x, [first * size], [end * size], [1]))

    reset_last = node.attributes.get("linear_before_reset")
    rows = slice(3 * size if reset_last else 2 * size)
    old = _product(editor, state, weight[rows], bias[rows])
    both = add("Sigmoid", add("Add", gates(fresh, 0, 2), gates(old, 0, 2)))
    update, reset = gates(both, 0, 1), gates(both, 1, 2)
    if reset_last:
        kept = add("Mul", reset, gates(old, 2, 3))
    else:
        kept = _product(editor, add("Mul", reset, state), weight[2 * size :], bias[2 * size :])
    new = add("Tanh", add("Add", gates(fresh, 2, 3), kept))
    following = add("Add", new, add("Mul", update, add("Sub", state, new)))
    nodes = editor.take(node, add("Identity", following), copy := editor.new_name("result"))
    inputs, outputs = (
        [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in names]
        for names in ((state, fresh), (following, copy))
    )
    return helper.make_graph(nodes, "step", inputs, outputs)


def apply(editor: Editor, nodes: list[Node]) -> None:
    for node in nodes:
        x, first, second, biases, _, start = (*node.inputs, "", "", "")[:6]
        inner, outer = editor.value(second), editor.value(first)
        size = inner.shape[2]
        bias = editor.value(biases) if biases else np.zeros((len(inner), 6 * size), np.float32)
        steps = [_step(editor, node, w, b[3 * size :]) for w, b in zip(inner, bias, strict=True)]
        scans = []
        for way, step in enumerate(steps):
            if start:
                state = editor.add("Gather", start, np.int64(way))
            else:
                batch = editor.add("Gather", editor.add("Shape", x), [1])
                state = editor.add("ConstantOfShape", editor.add("Concat", batch, [size], axis=0))
            back = [int(way or node.attributes.get("direction") == "reverse")]
            fresh = _product(editor, x, outer[way], bias[way, : 3 * size])
            ways: Any = {"scan_input_directions": back, "scan_output_directions": back}
            scans.append(
                editor.add("Scan", state, fresh, outputs=2, body=step, num_scan_inputs=1, **ways)
            )
        last, every = (
            editor.add(
                "Concat",
                *(editor.add_in_opset("Unsqueeze", y, axes=[axis]) for y in parts),
                axis=axis,
            )
            for axis, parts in enumerate(zip(*scans, strict=True))
        )
        editor.replace_each(node, [every, last], "Scan")


PASSES = [
    Pass(
        "int8_gru",
        find,
        apply,
        Effect.LOSSY,
        screening=Screening("as a Scan of int8 products", on_layers=True),
    )
]
